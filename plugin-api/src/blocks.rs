//! The blocks that most families have in common, under GGUF's usual keys and tensor names.

use crate::{Attention, Experts, Function, Header, Layer, Mixing, Result, Rope, Value, Weight, refuse};

/// Far above any model's, and low enough that a corrupt file cannot ask for much memory.
pub(crate) const MAX_HEAD_SIZE: usize = 4096;

/// What every decoder has around its layers.
pub struct Trunk {
    /// The number of layers, without draft layers.
    pub layers: usize,
    /// Values in the residual stream.
    pub width: usize,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    /// The epsilon of its norms.
    pub epsilon: f32,
    /// The token table.
    pub embedding: Weight,
    /// The norm before the head.
    pub output_norm: Weight,
    /// The head: the token table again, where the two are tied.
    pub output: Weight,
    /// The tensors of the draft (multi-token prediction) layers, which follow the others.
    pub draft_tensors: Vec<String>,
}

impl Trunk {
    /// Reads it from a file.
    pub fn read(header: &Header) -> Result<Trunk> {
        Trunk::with_norm(header, "output_norm", 1)
    }

    /// The same where the norm before the head has another name, and spans several streams.
    pub fn with_norm(header: &Header, norm: &str, streams: usize) -> Result<Trunk> {
        let (blocks, drafts) = (header.size("block_count")?, header.get_or("nextn_predict_layers", 0)?);
        if drafts >= blocks || blocks > header.tensors.len() {
            let tensors = header.tensors.len();
            refuse!("block_count is {blocks}, with {drafts} draft layers, in a file of {tensors} tensors");
        }
        // Some files declare a draft layer that they neither hold nor count.
        let first = header.layer(blocks - drafts).names();
        let drafts = if first.is_empty() || first.iter().any(|name| name.contains(".nextn.")) { drafts } else { 0 };
        let width = header.size("embedding_length")?;
        let vocabulary = header.tensors.get("token_embd.weight").and_then(|table| table.shape.get(1).copied());
        let table = [width, vocabulary.unwrap_or(1)];
        let embedding = header.weight("token_embd", table)?;
        Ok(Trunk {
            layers: blocks - drafts,
            width,
            context: header.size("context_length")?,
            epsilon: header.get("attention.layer_norm_rms_epsilon")?,
            output_norm: header.weight(norm, [streams * width])?,
            output: header.optional_weight("output", table)?.unwrap_or_else(|| embedding.clone()),
            embedding,
            draft_tensors: (blocks - drafts..blocks).flat_map(|index| header.layer(index).names()).collect(),
        })
    }

    /// The RMS norm of the residual stream by a layer's weight `name`.
    pub fn norm<'g>(&self, layer: &Layer, name: &str, x: Value<'g>) -> Result<Value<'g>> {
        Ok(x.rms_norm(self.width, layer.weight(name, [self.width])?, self.epsilon))
    }

    /// The final norm and the head.
    pub fn logits<'g>(&self, x: Value<'g>) -> Value<'g> {
        x.rms_norm(self.width, self.output_norm.clone(), self.epsilon).linear(self.output.clone())
    }
}

/// The heads of grouped-query attention.
#[derive(Clone, Copy)]
pub struct Heads {
    /// Query heads.
    pub count: usize,
    /// Key and value heads.
    pub kv_count: usize,
    /// Values in a head.
    pub size: usize,
}

impl Heads {
    /// Reads them from a file.
    pub fn read(header: &Header) -> Result<Heads> {
        let count = header.size("attention.head_count")?;
        let kv_count = header.size_or("attention.head_count_kv", count)?;
        let size = header.size_or("attention.key_length", header.size("embedding_length")? / count)?;
        Heads::new(count, kv_count, [size, header.size_or("attention.value_length", size)?])
    }

    /// Heads with keys and values of these sizes, for a model whose layers differ.
    pub fn new(count: usize, kv_count: usize, [size, value_size]: [usize; 2]) -> Result<Heads> {
        if count * size == 0 || !count.is_multiple_of(kv_count) || size > MAX_HEAD_SIZE || value_size != size {
            refuse!("{count} heads on {kv_count}, with keys of {size} and values of {value_size}, are not supported");
        }
        Ok(Heads { count, kv_count, size })
    }

    /// Values in all query heads.
    pub fn width(&self) -> usize {
        self.count * self.size
    }

    /// Full attention with the usual scale.
    pub fn attention(&self) -> Attention {
        Attention { head_size: self.size, scale: (self.size as f32).sqrt().recip(), window: None, sinks: None }
    }

    /// Queries, keys and values by `attn_q`, `attn_k` and `attn_v`, or by the three stacked as `attn_qkv`.
    /// `shape` is that of `attn_q`.
    pub fn project<'g>(&self, layer: &Layer, x: Value<'g>, shape: [usize; 2]) -> Result<[Value<'g>; 3]> {
        let ([width, q], kv) = (shape, self.kv_count * self.size);
        let all = q + 2 * kv;
        if layer.optional_weight("attn_qkv", [width, all])?.is_some() {
            let qkv = layer.linear("attn_qkv", x, [width, all])?;
            return Ok([0..q, q..q + kv, q + kv..all].map(|part| qkv.slice(part, all)));
        }
        let q = layer.linear("attn_q", x, shape)?;
        Ok([q, layer.linear("attn_k", x, [width, kv])?, layer.linear("attn_v", x, [width, kv])?])
    }

    /// Attention in which each head of the queries and keys is normed, by `attn_q_norm` and `attn_k_norm`, and then
    /// perhaps turned. Ends with `attn_output`.
    pub fn attend_normed<'g>(
        &self,
        trunk: &Trunk,
        layer: &Layer,
        [q, k, v]: [Value<'g>; 3],
        rope: Option<&Rope>,
        with: Attention,
    ) -> Result<Value<'g>> {
        let place = |x: Value<'g>, norm| -> Result<_> {
            let x = x.rms_norm(self.size, layer.weight(norm, [self.size])?, trunk.epsilon);
            Ok(rope.map_or(x, |rope| x.rope(rope.clone())))
        };
        let mixed = place(q, "attn_q_norm")?.attend(place(k, "attn_k_norm")?, v, with);
        layer.linear("attn_output", mixed, [self.width(), trunk.width])
    }
}

/// Routed SwiGLU experts, of which a token uses those with the highest router logits, mixed by a softmax over these.
/// That equals a softmax over all whose chosen terms are divided by their sum.
#[derive(Clone, Copy)]
pub struct Moe {
    /// Experts in a layer.
    pub count: usize,
    /// How many a token uses.
    pub used: usize,
    /// Values inside an expert.
    pub hidden: usize,
}

impl Moe {
    /// Reads it from a file that has experts.
    pub fn read(header: &Header) -> Result<Option<Moe>> {
        let count @ 1.. = header.get_or("expert_count", 0_usize)? else { return Ok(None) };
        let used = header.size("expert_used_count")?;
        if used > count {
            refuse!("expert_used_count is {used}, of {count} experts");
        }
        let hidden = match header.get_or("expert_feed_forward_length", 0)? {
            0 => header.size("feed_forward_length")?,
            hidden => hidden,
        };
        Ok(Some(Moe { count, used, hidden }))
    }

    /// Reads it from a file that must have experts.
    pub fn require(header: &Header) -> Result<Moe> {
        header.size("expert_count")?;
        Ok(Moe::read(header)?.expect("the file has experts"))
    }

    /// Refuses a file that names another function on the router's logits than a sigmoid.
    pub fn expect_sigmoid(header: &Header) -> Result<()> {
        match header.get_or("expert_gating_func", 2_usize)? {
            2 => Ok(()),
            other => refuse!("expert_gating_func is {other}, and only 2, a sigmoid, is supported"),
        }
    }

    /// Applies a layer's router and experts to `x`, of `width` values.
    pub fn apply<'g>(&self, layer: &Layer, x: Value<'g>, width: usize) -> Result<Value<'g>> {
        let logits = self.router(layer, x, width)?;
        Ok(x.experts(logits, logits, self.experts(layer, width)?))
    }

    /// The same with each logit's sigmoid as its weight. Any `exp_probs_b` is added to that for the choice alone.
    pub fn apply_sigmoid<'g>(&self, layer: &Layer, x: Value<'g>, width: usize, mixing: Mixing) -> Result<Value<'g>> {
        let weights = self.router(layer, x, width)?.apply(Function::Sigmoid);
        let rank = weights.bias(layer.bias("exp_probs_b", self.count)?);
        Ok(x.experts(rank, weights, Experts { mixing, ..self.experts(layer, width)? }))
    }

    /// A layer's router logits.
    pub fn router<'g>(&self, layer: &Layer, x: Value<'g>, width: usize) -> Result<Value<'g>> {
        layer.linear("ffn_gate_inp", x, [width, self.count])
    }

    /// A layer's experts, for a family that routes or mixes in its own way. Gate and up may be stacked, gate first.
    pub fn experts(&self, layer: &Layer, width: usize) -> Result<Experts> {
        let Moe { count, used, hidden } = *self;
        let parts = [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)];
        let [gate, up] = layer.pair("ffn_gate_up_exps", parts, |rows| [width, rows, count])?;
        let down = layer.weight("ffn_down_exps", [hidden, width, count])?;
        Ok(Experts::swiglu(used, [gate, up, down]))
    }
}

impl Layer<'_> {
    /// Two weights, each given by its name and rows, which the file may hold one after the other as `stacked`.
    pub fn pair<const N: usize>(
        &self,
        stacked: &str,
        [(first, a), (second, b)]: [(&str, usize); 2],
        shape: impl Fn(usize) -> [usize; N],
    ) -> Result<[Weight; 2]> {
        Ok(match self.optional_weight(stacked, shape(a + b))? {
            Some(both) => [both.rows(0..a), both.rows(a..a + b)],
            None => [self.weight(first, shape(a))?, self.weight(second, shape(b))?],
        })
    }

    /// `weight · x`, plus the bias of the same name where there is one. `shape` is `[in, out]`.
    pub fn linear<'g>(&self, name: &str, x: Value<'g>, shape: [usize; 2]) -> Result<Value<'g>> {
        Ok(x.linear(self.weight(name, shape)?).bias(self.bias(name, shape[1])?))
    }

    /// `down · (silu(gate · x) ⊙ up · x)` by `ffn_gate`, `ffn_up` and `ffn_down`, each followed by `suffix`.
    pub fn swiglu<'g>(&self, suffix: &str, x: Value<'g>, sizes: [usize; 2]) -> Result<Value<'g>> {
        self.glu(Function::Silu, suffix, x, sizes)
    }

    /// The same with any function on the gate. `sizes` are the width and the hidden width.
    pub fn glu<'g>(&self, function: Function, suffix: &str, x: Value<'g>, sizes: [usize; 2]) -> Result<Value<'g>> {
        self.gated(|gate, up| gate.apply(function) * up, suffix, x, sizes)
    }

    /// The same with any way to `join` gate and up.
    pub fn gated<'g>(
        &self,
        join: impl Fn(Value<'g>, Value<'g>) -> Value<'g>,
        suffix: &str,
        x: Value<'g>,
        [width, hidden]: [usize; 2],
    ) -> Result<Value<'g>> {
        let gate = self.linear(&format!("ffn_gate{suffix}"), x, [width, hidden])?;
        let up = self.linear(&format!("ffn_up{suffix}"), x, [width, hidden])?;
        self.linear(&format!("ffn_down{suffix}"), join(gate, up), [hidden, width])
    }
}
