//! Compressed attention: all heads share one row as key and value. They see a window of tokens, and the past through
//! rows that each pool a block of tokens: all of the large blocks, or those small ones that an indexer chooses.

use hearth_plugin::{
    Attention, Header, Layer, Pairing, Pooling, Result, Rope, Selection, SparseAttention, Trunk, Value, refuse,
};

/// Blocks of this many tokens overlap, and have an indexer.
const SMALL_BLOCK: usize = 4;

pub struct Compressed {
    heads: usize,
    size: usize,
    query_rank: usize,
    window: usize,
    /// The results of the heads are narrowed in this many groups, each to `output_rank` values.
    groups: usize,
    output_rank: usize,
    /// For each layer, the tokens in a block. 0 where it has only the window.
    spans: Vec<usize>,
    /// Radians per position in the layers without blocks, and in the others.
    frequencies: [Vec<f32>; 2],
    index_heads: usize,
    index_size: usize,
    chosen: usize,
}

impl Compressed {
    pub fn read(header: &Header, layers: usize) -> Result<Compressed> {
        let size = header.size("attention.key_length")?;
        let index_size = header.size("attention.indexer.key_length")?;
        if size > 4096 || index_size > size {
            refuse!("heads of {size} values, with an indexer's of {index_size}, are not supported");
        }
        // Early converters use the second key.
        let base = header.optional("attention.compress_rope_freq_base")?;
        let base = base.map_or_else(|| header.get("rope.freq_base_swa"), Ok)?;
        // Only its frequencies are YaRN's: the amplitude stays 1.
        let far = Rope::with_base(header, index_size, Pairing::Neighbours, base)?.frequencies;
        let near_base = f64::from(header.get::<f32>("rope.freq_base")?);
        let near = (0..far.len()).map(|pair| near_base.powf(-(pair as f64) / far.len() as f64) as f32).collect();
        Ok(Compressed {
            heads: header.size("attention.head_count")?,
            size,
            query_rank: header.size("attention.q_lora_rank")?,
            window: header.size("attention.sliding_window")?,
            groups: header.size("attention.output_group_count")?,
            output_rank: header.size("attention.output_lora_rank")?,
            spans: header.per_layer("attention.compress_ratios", layers)?,
            frequencies: [near, far],
            index_heads: header.size("attention.indexer.head_count")?,
            index_size,
            chosen: header.size("attention.indexer.top_k")?,
        })
    }

    pub fn apply<'g>(&self, trunk: &Trunk, layer: &Layer, index: usize, x: Value<'g>) -> Result<Value<'g>> {
        let (&Compressed { heads, size, query_rank, groups, .. }, &Trunk { width, epsilon, .. }) = (self, trunk);
        // A draft block has only the window.
        let span = self.spans.get(index).copied().unwrap_or(0);
        let rope = self.rope(span, size);

        let query = layer.linear("attn_q_a", x, [width, query_rank])?;
        let query = query.rms_norm(query_rank, layer.weight("attn_q_a_norm", [query_rank])?, epsilon);
        let q = layer.linear("attn_q_b", query, [query_rank, heads * size])?.rms_norm(size, None, epsilon);
        let kv = layer.linear("attn_kv", x, [width, size])?;
        let kv = kv.rms_norm(size, layer.weight("attn_kv_a_norm", [size])?, epsilon);

        let pooled = (span > 0).then(|| self.compress(trunk, layer, "attn", x, span, size)).transpose()?;
        let chosen = (span == SMALL_BLOCK).then(|| self.choose(trunk, layer, x, query)).transpose()?;
        let attention = Attention {
            head_size: size,
            scale: (size as f32).sqrt().recip(),
            window: Some(self.window),
            sinks: Some(layer.weight("attn_sinks", [heads])?),
        };
        let with = SparseAttention { attention, span: span.max(1) };
        let mixed = q.rope(rope.clone()).attend_pooled(kv.rope(rope.clone()), pooled, chosen, with);

        // The rows were turned as keys, so as values they have to be turned back.
        let back = Rope { frequencies: rope.frequencies.iter().map(|frequency| -frequency).collect(), ..rope };
        let (cols, rank) = (heads * size / groups, self.output_rank);
        let narrow = layer.weight("attn_output_a", [cols, groups * rank]);
        let narrow = narrow.or_else(|error| layer.weight("attn_output_a", [cols, rank, groups]).map_err(|_| error))?;
        layer.linear("attn_output_b", mixed.rope(back).grouped_linear(narrow), [groups * rank, width])
    }

    /// A row of `size` values for each block, which stands at its first token.
    fn compress<'g>(
        &self,
        trunk: &Trunk,
        layer: &Layer,
        owner: &str,
        x: Value<'g>,
        span: usize,
        size: usize,
    ) -> Result<Value<'g>> {
        let [values, scores, bias, norm] =
            ["kv", "gate", "ape", "norm"].map(|part| format!("{owner}_compressor_{part}"));
        let overlap = span == SMALL_BLOCK;
        let both = if overlap { 2 * size } else { size };
        let [values, scores] = [values, scores].map(|name| layer.linear(&name, x, [trunk.width, both]));
        let pooled = values?.pool(scores?, Pooling { span, overlap, bias: Some(layer.weight(&bias, [both, span])?) });
        let normed = pooled.rms_norm(size, layer.weight(&norm, [size])?, trunk.epsilon);
        Ok(normed.rope_behind(self.rope(span, size), span - 1))
    }

    fn choose<'g>(&self, trunk: &Trunk, layer: &Layer, x: Value<'g>, query: Value<'g>) -> Result<Value<'g>> {
        let (heads, size, span) = (self.index_heads, self.index_size, SMALL_BLOCK);
        let k = self.compress(trunk, layer, "indexer", x, span, size)?;
        let q = layer.linear("indexer.attn_q_b", query, [self.query_rank, heads * size])?;
        let weights = layer.linear("indexer.proj", x, [trunk.width, heads])?;
        Ok(q.rope(self.rope(span, size)).select(k, weights, Selection { span, count: self.chosen }))
    }

    /// It is a head's last pairs that turn. Those before them stand still.
    fn rope(&self, span: usize, head_size: usize) -> Rope {
        let turning = &self.frequencies[usize::from(span > 0)];
        let frequencies = [&vec![0.0; head_size / 2 - turning.len()], &turning[..]].concat();
        Rope { head_size, pairing: Pairing::Neighbours, frequencies, divisors: None, amplitude: 1.0 }
    }
}
