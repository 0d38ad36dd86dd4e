//! Latent attention without positions: one stored row serves all heads as key and value. An indexer chooses the blocks
//! of tokens that it sees.

use hearth_plugin::{Attention, Header, Pooling, Result, Selection, SparseAttention, Trunk, Value, refuse};

use crate::spelling::{Tensors, key};

pub struct Latent {
    heads: usize,
    query_rank: usize,
    /// Values in a stored row, and in a head's key and value as they would be if it were expanded.
    latent: usize,
    key_size: usize,
    value_size: usize,
    index_heads: usize,
    index_size: usize,
    index_epsilon: f32,
    /// Tokens that the indexer chooses.
    budget: usize,
}

impl Latent {
    pub fn read(header: &Header) -> Result<Latent> {
        if header.get_or(key(header, "rope.dimension_count"), 0_usize)? > 0 {
            refuse!("latent attention with RoPE is not supported");
        }
        if !header.get_or("attention.indexer.kpool_select_tail", true)? {
            refuse!("an indexer that hides the unfinished block is not supported");
        }
        Ok(Latent {
            heads: header.size("attention.head_count")?,
            query_rank: header.size("attention.q_lora_rank")?,
            latent: header.size("attention.kv_lora_rank")?,
            key_size: header.size(key(header, "attention.key_length_mla"))?,
            value_size: header.size(key(header, "attention.value_length_mla"))?,
            index_heads: header.size("attention.indexer.head_count")?,
            index_size: header.size("attention.indexer.key_length")?,
            index_epsilon: header.get_or("attention.layer_norm_epsilon", 1e-6)?,
            budget: header.size("attention.indexer.top_k")?,
        })
    }

    pub fn apply<'g>(&self, trunk: &Trunk, layer: &Tensors, x: Value<'g>) -> Result<Value<'g>> {
        let (&Latent { heads, query_rank, latent, key_size, value_size, .. }, width) = (self, trunk.width);
        let compress = |matrix, norm, size| -> Result<_> {
            Ok(x.linear(layer.get(matrix, [width, size])?).rms_norm(size, layer.get(norm, [size])?, trunk.epsilon))
        };
        let query = compress("attn_q_a", "attn_q_a_norm", query_rank)?;
        let stored = compress("attn_kv_a_mqa", "attn_kv_a_norm", latent)?;
        let (chosen, span) = self.choose(layer, x, width, query)?;

        // Each head's query moves into the latent space, and its result out of it.
        let q = query.linear(layer.get("attn_q_b", [query_rank, heads * key_size])?);
        let q = q.grouped_linear(layer.get("attn_k_b", [key_size, latent, heads])?);
        let scale = (key_size as f32).sqrt().recip();
        let attention = Attention { head_size: latent, scale, window: None, sinks: None };
        let mixed = q.attend_blocks(stored, None, chosen, SparseAttention { attention, span });
        let values = mixed.grouped_linear(layer.get("attn_v_b", [latent, value_size, heads])?);
        Ok(values.linear(layer.get("attn_output", [heads * value_size, width])?))
    }

    /// The chosen blocks, and the tokens in each.
    fn choose<'g>(&self, layer: &Tensors, x: Value<'g>, width: usize, query: Value<'g>) -> Result<(Value<'g>, usize)> {
        let (header, heads, size) = (layer.header, self.index_heads, self.index_size);
        let shares = |own: Vec<bool>| !own[layer.index] && layer.find("nextn.eh_proj").is_none();
        if header.per_layer("attention.indexer.types", layer.index + 1).is_ok_and(shares) {
            refuse!("layer {} shares another's indexer, which is not supported", layer.index);
        }
        // Not every file has the key.
        let places = layer.find("indexer_compressor_ape").and_then(|(_, shape)| shape.get(1).copied());
        let span = header.size_or(key(header, "attention.indexer.kpool"), places.unwrap_or(1))?;

        let k = x.linear(layer.get("indexer.attn_k", [width, size])?);
        let centred = k + k.sum(size, 1) * -(size as f32).recip();
        let k = centred.rms_norm(size, layer.get("indexer.k_norm", [size])?, self.index_epsilon);
        let k = k.bias(layer.get("indexer.k_norm.bias", [size])?);
        let scores = x.linear(layer.get("indexer_compressor_gate", [width, size])?);
        let bias = Some(layer.get("indexer_compressor_ape", [size, span])?);
        let k = k.pool(scores, Pooling { span, overlap: false, bias });

        let q = query.linear(layer.get("indexer.attn_q_b", [self.query_rank, heads * size])?);
        let weights = x.linear(layer.get("indexer.proj", [width, heads])?);
        Ok((q.select(k, weights, Selection { span, count: self.budget / span }), span))
    }
}
