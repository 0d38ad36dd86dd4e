//! Qwen4's indexer: a few small heads choose the blocks of tokens that attention sees.

use hearth_plugin::{Header, Layer, Pairing, Pooling, Result, Rope, Selection, Trunk, Value};

pub struct Indexer {
    pub selection: Selection,
    heads: usize,
    rope: Rope,
}

impl Indexer {
    pub fn read(header: &Header) -> Result<Indexer> {
        // Some converters write 0 for every layer of the trunk, which the released models' 4 then stands in for.
        let ratios: Vec<usize> = header.get_or("attention.compress_ratios", vec![])?;
        let span = ratios.into_iter().find(|&ratio| ratio > 0).unwrap_or(4);
        Ok(Indexer {
            selection: Selection { span, count: header.size("attention.indexer.top_k")? / span },
            heads: header.size("attention.indexer.head_count")?,
            rope: Rope::read(header, header.size("attention.indexer.key_length")?, Pairing::Halves)?,
        })
    }

    pub fn choose<'g>(&self, trunk: &Trunk, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (size, span) = (self.rope.head_size, self.selection.span);
        let norm = |x: Value<'g>, name| Ok(x.rms_norm(size, layer.weight(name, [size])?, trunk.epsilon));
        let q = layer.linear("indexer.q_proj", x, [trunk.width, self.heads * size])?;
        let k = layer.linear("indexer.k_proj", x, [trunk.width, size])?;
        let k = k.pool(None, Pooling { span, overlap: false, bias: None });
        // A block's key stands at its first token.
        let k = norm(k, "indexer.k_norm")?.rope_behind(self.rope.clone(), span - 1);
        Ok(norm(q, "indexer.q_norm")?.rope(self.rope.clone()).select(k, None, self.selection.clone()))
    }
}
