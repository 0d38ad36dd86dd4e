//! Qwen3, and the hybrids from Qwen3.5 on, in which most layers are gated delta nets. Both come dense or with experts.

mod delta_net;
mod dialect;

use delta_net::DeltaNet;
use hearth_plugin::Function::Sigmoid;
use hearth_plugin::{Builder, Dialect, Family, Graph, Header, Heads, Layer, Moe, Pairing, Result, Rope, Trunk, Value};

hearth_plugin::export!(Qwen);

struct Qwen {
    trunk: Trunk,
    heads: Heads,
    rope: Rope,
    /// Only in the hybrids, which also gate their attention.
    delta_net: Option<DeltaNet>,
    moe: Option<Moe>,
    /// Values inside the dense block: the only one, or the expert that all tokens share. 0 where there is none.
    hidden: usize,
}

impl Family for Qwen {
    const NAME: &str = "qwen";
    const ARCHITECTURES: &[&str] = &["qwen35moe", "qwen35", "qwen3moe", "qwen3"];

    fn graph(header: &Header) -> Result<Graph> {
        let model = Qwen::read(header)?;
        let trunk = &model.trunk;
        let ffn_norm = if model.delta_net.is_some() { "post_attention_norm" } else { "ffn_norm" };

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone());
        for index in 0..trunk.layers {
            let layer = header.layer(index);
            let normed = trunk.norm(&layer, "attn_norm", x)?;
            x = x + match &model.delta_net {
                Some(net) if net.in_layer[index] => net.apply(&g, trunk, &layer, normed)?,
                _ => model.attention(&layer, normed)?,
            };
            x = x + model.feed_forward(&layer, trunk.norm(&layer, ffn_norm, x)?)?;
        }
        Ok(g.finish(trunk.logits(x), trunk.context, trunk.draft_tensors.clone()))
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }
}

impl Qwen {
    fn read(header: &Header) -> Result<Qwen> {
        let (trunk, heads, moe) = (Trunk::read(header)?, Heads::read(header)?, Moe::read(header)?);
        let hybrid = header.architecture().starts_with("qwen35");
        Ok(Qwen {
            heads,
            // The hybrids give each pair one of an image's three axes. In text, all three are the token's position.
            rope: Rope::read(header, heads.size, Pairing::Halves)?,
            delta_net: hybrid.then(|| DeltaNet::read(header, trunk.layers)).transpose()?,
            moe,
            hidden: match moe {
                Some(_) if hybrid => header.size("expert_shared_feed_forward_length")?,
                Some(_) => 0,
                None => header.size("feed_forward_length")?,
            },
            trunk,
        })
    }

    fn attention<'g>(&self, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (width, inner, size) = (self.trunk.width, self.heads.width(), self.heads.size);
        let place = |x: Value<'g>, norm| -> Result<_> {
            Ok(x.rms_norm(size, layer.weight(norm, [size])?, self.trunk.epsilon).rope(self.rope.clone()))
        };
        let attend = |q, k, v| -> Result<_> {
            Ok(place(q, "attn_q_norm")?.attend(place(k, "attn_k_norm")?, v, self.heads.attention()))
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
