//! Gemma's two kinds of attention, which differ in their heads and their rotation.

use hearth_plugin::{Attention, Header, Heads, Id, Layer, Pairing, Result, Rope, Trunk, Value, refuse};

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
        heads.attend_normed(trunk, layer, [q, k, v], Some(&self.ropes[usize::from(windowed)]), self.attention(index))
    }

    /// The layer of the `model` whose keys and values a draft's layer reads: the last of its kind.
    pub fn source(&self, index: usize, model: &Attentions) -> Result<usize> {
        let (Heads { kv_count, size, .. }, windowed) = self.layers[index];
        let last = model.layers.iter().enumerate().rfind(|(_, layer)| layer.1 == windowed);
        match last {
            Some((source, (heads, _))) if (heads.kv_count, heads.size) == (kv_count, size) => Ok(source),
            _ => {
                refuse!("its layer {index} reads {kv_count} key heads of {size} values, which the model does not have")
            }
        }
    }

    /// A draft's attention, to the keys and values of the model's op `of`.
    pub fn recall<'g>(&self, trunk: &Trunk, layer: &Layer, index: usize, x: Value<'g>, of: Id) -> Result<Value<'g>> {
        let (heads, windowed) = self.layers[index];
        let q = layer.linear("attn_q", x, [trunk.width, heads.width()])?;
        let q = q.rms_norm(heads.size, layer.weight("attn_q_norm", [heads.size])?, trunk.epsilon);
        let mixed = q.rope(self.ropes[usize::from(windowed)].clone()).recall(of, self.attention(index));
        layer.linear("attn_output", mixed, [heads.width(), trunk.width])
    }

    fn attention(&self, index: usize) -> Attention {
        let (heads, windowed) = self.layers[index];
        Attention { scale: 1.0, window: windowed.then_some(self.window), ..heads.attention() }
    }
}
