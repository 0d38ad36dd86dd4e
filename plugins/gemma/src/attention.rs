//! Gemma's two kinds of attention, which differ in their heads and their rotation.

use hearth_plugin::{Attention, Header, Heads, Layer, Pairing, Result, Rope, Trunk, Value};

/// The attention of all layers.
pub struct Attentions {
    /// Each layer's heads, and whether it has the window.
    layers: Vec<(Heads, bool)>,
    window: usize,
    /// For full layers, and for those with the window.
    ropes: [Rope; 2],
}

impl Attentions {
    pub fn read(header: &Header, layers: usize) -> Result<Attentions> {
        let sizes = |suffix| -> Result<_> {
            let size = |name| header.size(&format!("attention.{name}_length{suffix}"));
            Ok([size("key")?, size("value")?])
        };
        let sizes = [sizes("")?, sizes("_swa")?];
        let windowed: Vec<bool> = header.per_layer("attention.sliding_window_pattern", layers)?;
        let counts = header.per_layer("attention.head_count", layers)?;
        let kv_counts = header.per_layer("attention.head_count_kv", layers)?;
        let layer = |index: usize| {
            let heads = Heads::new(counts[index], kv_counts[index], sizes[usize::from(windowed[index])])?;
            Ok((heads, windowed[index]))
        };
        Ok(Attentions {
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            window: header.size("attention.sliding_window")?,
            // In full layers, huge divisors stop all but the fastest pairs.
            ropes: [
                Rope::read(header, sizes[0][0], Pairing::Halves)?,
                Rope::local(header, sizes[1][0], Pairing::Halves)?,
            ],
        })
    }

    pub fn apply<'g>(&self, trunk: &Trunk, layer: &Layer, index: usize, x: Value<'g>) -> Result<Value<'g>> {
        let (heads, windowed) = self.layers[index];
        let (q_shape, k_shape) = ([trunk.width, heads.width()], [trunk.width, heads.kv_count * heads.size]);
        let [q, k, v] = match [layer.optional_weight("attn_k", k_shape)?, layer.optional_weight("attn_v", k_shape)?] {
            // One projection serves both, and they part at their norms.
            [Some(weight), None] => {
                let (q, both) = (layer.linear("attn_q", x, q_shape)?, x.linear(weight));
                [q, both, both]
            }
            _ => heads.project(layer, x, q_shape)?,
        };
        let v = v.rms_norm(heads.size, None, trunk.epsilon);
        let attention = Attention { scale: 1.0, window: windowed.then_some(self.window), ..heads.attention() };
        heads.attend_normed(trunk, layer, [q, k, v], Some(&self.ropes[usize::from(windowed)]), attention)
    }
}
