//! Llama and the models that share its layer: Mistral, Mixtral, SmolLM and GraniteMoe.

mod dialect;
mod import;

use hearth_plugin::{Attention, Builder, Checkpoint, Dialect, Family, Graph, Header, Heads, Layer, Moe, Pairing};
use hearth_plugin::{Import, Result, Rope, Trunk, Value, refuse};

hearth_plugin::export!(Llama);

struct Llama {
    trunk: Trunk,
    heads: Heads,
    attention: Attention,
    rope: Rope,
    moe: Option<Moe>,
    /// Values inside the dense block: the only one, or the expert that all tokens share. 0 where there is none.
    hidden: usize,
}

impl Family for Llama {
    const NAME: &str = "llama";
    const ARCHITECTURES: &[&str] = &["llama", "granitemoe"];

    fn graph(header: &Header) -> Result<Graph> {
        let model = Llama::read(header)?;
        let trunk = &model.trunk;
        let (embedding_scale, residual_scale) = (scale(header, "embedding_scale")?, scale(header, "residual_scale")?);

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone()) * embedding_scale.unwrap_or(1.0);
        let branch = residual_scale.unwrap_or(1.0);
        for index in 0..trunk.layers {
            let layer = header.layer(index);
            x = x + model.attention(&layer, trunk.norm(&layer, "attn_norm", x)?)? * branch;
            x = x + model.feed_forward(&layer, trunk.norm(&layer, "ffn_norm", x)?)? * branch;
        }
        let logits = trunk.logits(x) * scale(header, "logit_scale")?.map_or(1.0, f32::recip);
        Ok(g.finish(logits, trunk.context, vec![]))
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }

    fn import(checkpoint: &Checkpoint) -> Result<Option<Import>> {
        import::plan(checkpoint)
    }
}

impl Llama {
    fn read(header: &Header) -> Result<Llama> {
        let (heads, moe) = (Heads::read(header)?, Moe::read(header)?);
        let usual = heads.attention();
        Ok(Llama {
            trunk: Trunk::read(header)?,
            heads,
            attention: Attention { scale: scale(header, "attention.scale")?.unwrap_or(usual.scale), ..usual },
            // Converters reorder the rows of q and k for this.
            rope: Rope::read(header, heads.size, Pairing::Neighbours)?,
            moe,
            hidden: match moe {
                Some(_) => header.get_or("expert_shared_feed_forward_length", 0)?,
                None => header.size("feed_forward_length")?,
            },
        })
    }

    fn attention<'g>(&self, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (width, inner) = (self.trunk.width, self.heads.width());
        let [q, k, v] = self.heads.project(layer, x, [width, inner])?;
        let mixed = q.rope(self.rope.clone()).attend(k.rope(self.rope.clone()), v, self.attention.clone());
        layer.linear("attn_output", mixed, [inner, width])
    }

    fn feed_forward<'g>(&self, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (width, hidden) = (self.trunk.width, self.hidden);
        let Some(moe) = self.moe else { return layer.swiglu("", x, [width, hidden]) };
        if hidden == 0 {
            return moe.apply(layer, x, width);
        }
        let shared = layer.swiglu("_shexp", x, [width, hidden])?;
        Ok(moe.apply(layer, x, width)? + shared)
    }
}

/// One of Granite's multipliers. Files write 0 for none.
fn scale(header: &Header, key: &str) -> Result<Option<f32>> {
    match header.get_or(key, 0.0)? {
        0.0 => Ok(None),
        scale @ f32::MIN_POSITIVE.. => Ok(Some(scale)),
        scale => refuse!("{key} is {scale}, not a positive factor"),
    }
}
