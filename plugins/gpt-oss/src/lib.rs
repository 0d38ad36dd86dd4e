//! gpt-oss: attention with sinks and, in every other layer, a window; experts with biases and a limited activation.

mod dialect;

use hearth_plugin::{Attention, Builder, Dialect, Experts, Family, Function, Graph, Header, Heads, Layer, Meta, Moe};
use hearth_plugin::{Pairing, Result, Rope, Trunk};

hearth_plugin::export!(GptOss);

const PATTERN: &str = "attention.sliding_window_pattern";

struct GptOss;

impl Family for GptOss {
    const NAME: &str = "gpt-oss";
    const ARCHITECTURES: &[&str] = &["gpt-oss"];

    fn graph(header: &Header) -> Result<Graph> {
        let (trunk, heads, moe) = (Trunk::read(header)?, Heads::read(header)?, Moe::require(header)?);
        let (width, window) = (trunk.width, header.size("attention.sliding_window")?);
        // The makers do not round YaRN's ramp, and the first files do not say so.
        let mut stated = header.clone();
        stated.metadata.entry("gpt-oss.rope.scaling.yarn_truncate".into()).or_insert(Meta::Bool(false));
        let rope = Rope::read(&stated, heads.size, Pairing::Halves)?;
        // An array, or the distance between full layers.
        let windowed: Vec<bool> = match header.size_or(PATTERN, 2) {
            Ok(period) => (1..=trunk.layers).map(|number| number % period != 0).collect(),
            Err(_) => header.per_layer(PATTERN, trunk.layers)?,
        };

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone());
        for (index, &windowed) in windowed.iter().enumerate().take(trunk.layers) {
            let layer = header.layer(index);
            let [q, k, v] = heads.project(&layer, trunk.norm(&layer, "attn_norm", x)?, [width, heads.width()])?;
            let sinks = Some(layer.weight("attn_sinks", [heads.count])?);
            let attention = Attention { window: windowed.then_some(window), sinks, ..heads.attention() };
            let mixed = q.rope(rope.clone()).attend(k.rope(rope.clone()), v, attention);
            x = x + layer.linear("attn_output", mixed, [heads.width(), width])?;

            let normed = trunk.norm(&layer, "post_attention_norm", x)?;
            let logits = moe.router(&layer, normed, width)?;
            x = x + normed.experts(logits, logits, experts(&moe, &layer, width)?);
        }
        Ok(g.finish(trunk.logits(x), trunk.context, vec![]))
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }
}

fn experts(moe: &Moe, layer: &Layer, width: usize) -> Result<Experts> {
    let bias = |name, rows| layer.tensor(&format!("ffn_{name}_exps.bias"), [rows, moe.count]);
    Ok(Experts {
        activation: Function::QuickGelu,
        limit: Some(7.0),
        up_offset: Some(1.0),
        biases: Some([bias("gate", moe.hidden)?, bias("up", moe.hidden)?, bias("down", width)?].into()),
        ..moe.experts(layer, width)?
    })
}
