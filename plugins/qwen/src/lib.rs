//! Qwen3, and the hybrids from Qwen3.5 on, in which most layers are gated delta nets. Both come dense or with experts.
//! Qwen4 (and Qwen3.8-Flash-Next) adds several residual streams, sparse attention and an n-gram memory.

mod delta_net;
mod dialect;
mod indexer;
mod ngrams;
mod streams;

use delta_net::DeltaNet;
use hearth_plugin::Function::{Sigmoid, Silu};
use hearth_plugin::{
    Builder, Dialect, Draft, Family, Graph, Header, Heads, Layer, Moe, Pairing, Result, Rope, SparseAttention, Trunk,
    Value,
};
use indexer::Indexer;
use ngrams::Memory;
use streams::Streams;

hearth_plugin::export!(Qwen);

struct Qwen {
    trunk: Trunk,
    heads: Heads,
    rope: Rope,
    /// Only in the hybrids, which also gate their attention.
    delta_net: Option<DeltaNet>,
    /// These only in Qwen4.
    streams: Option<Streams>,
    indexer: Option<Indexer>,
    moe: Option<Moe>,
    /// Values inside the dense block: the only one, or the expert that all tokens share. 0 where there is none.
    hidden: usize,
}

impl Family for Qwen {
    const NAME: &str = "qwen";
    const ARCHITECTURES: &[&str] = &["qwen4exp", "qwen35moe", "qwen35", "qwen3moe", "qwen3"];

    fn graph(header: &Header) -> Result<Graph> {
        let model = Qwen::read(header)?;
        let g = Builder::default();
        let logits = match &model.streams {
            Some(streams) => model.on_streams(&g, header, streams)?,
            None => model.on_residual(&g, header)?,
        };
        Ok(g.finish(logits, model.trunk.context, model.trunk.draft_tensors.clone()))
    }

    fn draft(header: &Header, graph: Graph, file: &Header) -> Result<Option<Draft>> {
        let model = Qwen::read(header)?;
        let (trunk, g, layer) = (&model.trunk, Builder::default(), file.layer(model.trunk.layers));
        let Some(streams) = &model.streams else {
            let drafted = trunk.with_draft(file, graph, |layer, x| {
                let x = x + model.attention(layer, trunk.norm(layer, "attn_norm", x)?)?;
                Ok(x + model.feed_forward(layer, trunk.norm(layer, "post_attention_norm", x)?)?)
            });
            return Ok(drafted?.draft);
        };
        let Some(x) = trunk.draft_input(&g, &layer, streams.count)? else { return Ok(None) };
        let x = streams.around(trunk, &layer, "hc_attn", x, |x| model.attention(&layer, x))?;
        let x = streams.around(trunk, &layer, "hc_ffn", x, |x| model.feed_forward(&layer, x))?;
        let logits = streams.logits(file, trunk, &format!("blk.{}.nextn.hc_head", trunk.layers), x)?;
        let [_, hidden] = graph.last_norm(trunk.width)?;
        Ok(Some(g.finish_draft(hidden, x, logits)))
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }
}

impl Qwen {
    fn read(header: &Header) -> Result<Qwen> {
        let streams = (header.architecture() == "qwen4exp").then(|| Streams::read(header)).transpose()?;
        let (trunk, gating) = match &streams {
            Some(streams) => (Trunk::with_norm(header, "output_hc_norm", streams.count)?, Sigmoid),
            None => (Trunk::read(header)?, Silu),
        };
        let (heads, moe) = (Heads::read(header)?, Moe::read(header)?);
        let hybrid = streams.is_some() || header.architecture().starts_with("qwen35");
        let indexed = header.optional::<usize>("attention.indexer.top_k")?.is_some();
        Ok(Qwen {
            heads,
            // The hybrids give each pair one of an image's three axes. In text, all three are the token's position.
            rope: Rope::read(header, heads.size, Pairing::Halves)?,
            delta_net: hybrid.then(|| DeltaNet::read(header, trunk.layers, gating)).transpose()?,
            streams,
            indexer: indexed.then(|| Indexer::read(header)).transpose()?,
            moe,
            hidden: match moe {
                Some(_) if hybrid => header.size("expert_shared_feed_forward_length")?,
                Some(_) => 0,
                None => header.size("feed_forward_length")?,
            },
            trunk,
        })
    }

    fn on_residual<'g>(&self, g: &'g Builder, header: &Header) -> Result<Value<'g>> {
        let trunk = &self.trunk;
        let ffn_norm = if self.delta_net.is_some() { "post_attention_norm" } else { "ffn_norm" };
        let mut x = g.embed(trunk.embedding.clone());
        for index in 0..trunk.layers {
            let layer = header.layer(index);
            x = x + self.mixer(g, &layer, index, trunk.norm(&layer, "attn_norm", x)?)?;
            x = x + self.feed_forward(&layer, trunk.norm(&layer, ffn_norm, x)?)?;
        }
        Ok(trunk.logits(x))
    }

    fn on_streams<'g>(&self, g: &'g Builder, header: &Header, streams: &Streams) -> Result<Value<'g>> {
        let (trunk, memory) = (&self.trunk, Memory::read(header)?);
        let mut x = g.embed(trunk.embedding.clone()).repeat(streams.count, trunk.width);
        for index in 0..trunk.layers {
            let layer = header.layer(index);
            if let Some(memory) = memory.as_ref().filter(|memory| memory.layers.contains(&index)) {
                x = memory.apply(g, trunk, &layer, x, streams.count)?;
            }
            x = streams.around(trunk, &layer, "hc_attn", x, |x| self.mixer(g, &layer, index, x))?;
            x = streams.around(trunk, &layer, "hc_ffn", x, |x| self.feed_forward(&layer, x))?;
        }
        streams.logits(header, trunk, "output_hc", x)
    }

    fn mixer<'g>(&self, g: &'g Builder, layer: &Layer, index: usize, x: Value<'g>) -> Result<Value<'g>> {
        match &self.delta_net {
            Some(net) if net.in_layer[index] => net.apply(g, &self.trunk, layer, x),
            _ => self.attention(layer, x),
        }
    }

    fn attention<'g>(&self, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (width, inner, size) = (self.trunk.width, self.heads.width(), self.heads.size);
        let place = |x: Value<'g>, norm| -> Result<_> {
            Ok(x.rms_norm(size, layer.weight(norm, [size])?, self.trunk.epsilon).rope(self.rope.clone()))
        };
        let attend = |q, k, v| -> Result<_> {
            let (q, k, attention) = (place(q, "attn_q_norm")?, place(k, "attn_k_norm")?, self.heads.attention());
            let Some(indexer) = &self.indexer else { return Ok(q.attend(k, v, attention)) };
            let with = SparseAttention { attention, span: indexer.selection.span };
            Ok(q.attend_blocks(k, v, indexer.choose(&self.trunk, layer, x)?, with))
        };
        let mixed = if self.delta_net.is_some() {
            // Each head's query is followed by its gate.
            let [both, k, v] = self.heads.project(layer, x, [width, 2 * inner])?;
            attend(both.slice(0..size, 2 * size), k, v)? * both.slice(size..2 * size, 2 * size).apply(Sigmoid)
        } else {
            let [q, k, v] = self.heads.project(layer, x, [width, inner])?;
            attend(q, k, v)?
        };
        layer.linear("attn_output", mixed, [inner, width])
    }

    fn feed_forward<'g>(&self, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (width, hidden) = (self.trunk.width, self.hidden);
        let Some(moe) = self.moe else { return layer.swiglu("", x, [width, hidden]) };
        if hidden == 0 {
            return moe.apply(layer, x, width);
        }
        let gate = layer.linear("ffn_gate_inp_shexp", x, [width, 1])?.apply(Sigmoid);
        let shared = layer.swiglu("_shexp", x, [width, hidden])?;
        Ok(moe.apply(layer, x, width)? + shared * gate)
    }
}
