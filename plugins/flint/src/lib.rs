//! Flint: attention with sinks, most of it in a window, and sigmoid-routed experts beside a shared one.

mod dialect;

use hearth_plugin::{Attention, Builder, Dialect, Family, Graph, Header, Heads, Layer, Mixing, Moe, Pairing, Result};
use hearth_plugin::{Rope, Trunk, Value};

hearth_plugin::export!(Flint);

struct Flint {
    trunk: Trunk,
    heads: Heads,
    moe: Moe,
    mixing: Mixing,
    /// The factor on the routed experts' sum.
    routed_scale: f32,
    /// Values inside the shared expert.
    shared: usize,
}

impl Family for Flint {
    const NAME: &str = "flint";
    const ARCHITECTURES: &[&str] = &["flint"];

    fn graph(header: &Header) -> Result<Graph> {
        let model = Flint::read(header)?;
        let Flint { trunk, heads, .. } = &model;
        let (rope, window) =
            (Rope::read(header, heads.size, Pairing::Halves)?, header.size("attention.sliding_window")?);
        let windowed: Vec<bool> = header.per_layer("attention.sliding_window_pattern", trunk.layers)?;
        let turned: Vec<bool> = header.per_layer("attention.rope_pattern", trunk.layers)?;
        let dense_layers: usize = header.get("leading_dense_block_count")?;

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone());
        for index in 0..trunk.layers {
            let layer = header.layer(index);
            let qkv = heads.project(&layer, trunk.norm(&layer, "attn_norm", x)?, [trunk.width, heads.width()])?;
            let sinks = Some(layer.weight("attn_sinks", [heads.count])?);
            let attention = Attention { window: windowed[index].then_some(window), sinks, ..heads.attention() };
            x = x + heads.attend_normed(trunk, &layer, qkv, turned[index].then_some(&rope), attention)?;

            let normed = trunk.norm(&layer, "ffn_norm", x)?;
            x = x + match index < dense_layers {
                true => layer.swiglu("", normed, [trunk.width, header.size("feed_forward_length")?])?,
                false => model.experts(&layer, normed)?,
            };
        }
        Ok(g.finish(trunk.logits(x), trunk.context, vec![]))
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }
}

impl Flint {
    fn read(header: &Header) -> Result<Flint> {
        Moe::expect_sigmoid(header)?;
        let scale = header.get_or("expert_weights_scale", 1.0)?;
        Ok(Flint {
            trunk: Trunk::read(header)?,
            heads: Heads::read(header)?,
            moe: Moe::require(header)?,
            mixing: if header.get("expert_weights_norm")? { Mixing::Normalized } else { Mixing::Plain },
            // Files write 0 for none.
            routed_scale: if scale == 0.0 { 1.0 } else { scale },
            shared: header.size("expert_shared_feed_forward_length")?,
        })
    }

    fn experts<'g>(&self, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let shared = layer.swiglu("_shexp", x, [self.trunk.width, self.shared])?;
        Ok(self.moe.apply_sigmoid(layer, x, self.trunk.width, self.mixing)? * self.routed_scale + shared)
    }
}
