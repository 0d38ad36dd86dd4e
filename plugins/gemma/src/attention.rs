//! Gemma's two kinds of attention, which differ in their heads and their rotation.

use hearth_plugin::{Attention, Header, Heads, Id, Layer, Pairing, Result, Rope, Trunk, Value, refuse};

/// The attention of all layers.
pub struct Attentions {
    /// Each layer's heads, and whether it has the window.
    layers: Vec<(Heads, bool)>,
    window: usize,
    /// From this layer on, each takes the keys and values of the last earlier one of its kind.
    first_shared: usize,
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
            first_shared: layers.saturating_sub(header.get_or("attention.shared_kv_layers", 0)?),
            // In full layers, huge divisors stop all but the fastest pairs.
            ropes: [
                Rope::read(header, sizes[0][0], Pairing::Halves)?,
                Rope::local(header, sizes[1][0], Pairing::Halves)?,
            ],
        })
    }

    /// `latest` has the last keys and values that a full layer has made, and those of one with the window.
    pub fn apply<'g>(
        &self,
        trunk: &Trunk,
        layer: &Layer,
        index: usize,
        x: Value<'g>,
        latest: &mut [Option<[Value<'g>; 2]>; 2],
    ) -> Result<Value<'g>> {
        let (heads, windowed) = self.layers[index];
        let (q_shape, k_shape) = ([trunk.width, heads.width()], [trunk.width, heads.kv_count * heads.size]);
        let latest = &mut latest[usize::from(windowed)];
        let q = if index < self.first_shared {
            let [q, k, v] = match [layer.optional_weight("attn_k", k_shape)?, layer.optional_weight("attn_v", k_shape)?]
            {
                // One projection serves both, and they part at their norms.
                [Some(weight), None] => {
                    let (q, both) = (layer.linear("attn_q", x, q_shape)?, x.linear(weight));
                    [q, both, both]
                }
                _ => heads.project(layer, x, q_shape)?,
            };
            *latest =
                Some([self.place(trunk, layer, index, "attn_k_norm", k)?, v.rms_norm(heads.size, None, trunk.epsilon)]);
            q
        } else {
            layer.linear("attn_q", x, q_shape)?
        };
        let Some([k, v]) = *latest else { refuse!("layer {index} shares keys, but no layer of its kind has made any") };
        let mixed = self.place(trunk, layer, index, "attn_q_norm", q)?.attend(k, v, self.attention(index));
        layer.linear("attn_output", mixed, [heads.width(), trunk.width])
    }

    /// What some files hold of keys and values for the layers that share another's.
    pub fn unused(&self, header: &Header) -> Vec<String> {
        let names = (self.first_shared..self.layers.len()).flat_map(|index| header.layer(index).names());
        names.filter(|name| name.contains(".attn_k") || name.contains(".attn_v")).collect()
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
        let inner = self.layers[index].0.width();
        let q = layer.linear("attn_q", x, [trunk.width, inner])?;
        let mixed = self.place(trunk, layer, index, "attn_q_norm", q)?.recall(of, self.attention(index));
        layer.linear("attn_output", mixed, [inner, trunk.width])
    }

    /// Queries or keys, normed by the weight `norm` and turned.
    fn place<'g>(&self, trunk: &Trunk, layer: &Layer, index: usize, norm: &str, x: Value<'g>) -> Result<Value<'g>> {
        let (Heads { size, .. }, windowed) = self.layers[index];
        Ok(x.rms_norm(size, layer.weight(norm, [size])?, trunk.epsilon).rope(self.ropes[usize::from(windowed)].clone()))
    }

    fn attention(&self, index: usize) -> Attention {
        let (heads, windowed) = self.layers[index];
        Attention { scale: 1.0, window: windowed.then_some(self.window), ..heads.attention() }
    }
}
