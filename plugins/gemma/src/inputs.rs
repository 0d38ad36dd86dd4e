//! The smallest sizes feed each layer an embedding of its own, from a large table that is read by row.

use hearth_plugin::Function::Gelu;
use hearth_plugin::{Builder, Hash, Header, Layer, Ngrams, Result, Trunk, Value};

/// A token's embeddings for all layers.
pub struct Inputs<'g> {
    all: Value<'g>,
    /// Values for one layer.
    size: usize,
}

impl<'g> Inputs<'g> {
    /// From the token and its scaled embedding `x`, in a model that has them.
    pub fn of(g: &'g Builder, header: &Header, trunk: &Trunk, x: Value<'g>) -> Result<Option<Self>> {
        const KEY: &str = "embedding_length_per_layer_input";
        if header.get_or(KEY, 0_usize)? == 0 {
            return Ok(None);
        }
        let size = header.size(KEY)?;
        let (all, tokens) =
            (size * trunk.layers, header.tensors[&trunk.embedding.tensor].shape.get(1).map_or(1, |&n| n));
        let by_id =
            Ngrams { multipliers: vec![1], boundary: 0, hashes: vec![Hash { tokens: 1, rows: 0..tokens as u64 }] };
        let own = g.look_up(header.weight("per_layer_token_embd", [all, tokens])?, by_id);
        let projected = x.linear(header.weight("per_layer_model_proj", [trunk.width, all])?);
        let projected = projected * (trunk.width as f32).sqrt().recip();
        let projected = projected.rms_norm(size, header.weight("per_layer_proj_norm", [size])?, trunk.epsilon);
        Ok(Some(Inputs { all: (projected + own * (size as f32).sqrt()) * 0.5_f32.sqrt(), size }))
    }

    /// The residual `x`, with what it takes of this layer's embedding.
    pub fn add(&self, trunk: &Trunk, layer: &Layer, index: usize, x: Value<'g>) -> Result<Value<'g>> {
        let (size, width) = (self.size, trunk.width);
        let own = self.all.slice(index * size..(index + 1) * size, trunk.layers * size);
        let gated = layer.linear("inp_gate", x, [width, size])?.apply(Gelu) * own;
        Ok(x + trunk.norm(layer, "post_norm", layer.linear("proj", gated, [size, width])?)?)
    }
}
