//! Kolibri 1: attention that turns its heads only where it has a window, a norm after each branch, and experts that are
//! chosen by their biased logits.

use hearth_plugin::{Attention, Builder, Dialect, Encoding, Experts, Family, Function, Graph, Header, Heads, Mixing};
use hearth_plugin::{Moe, Pairing, Result, Rope, Trunk, Words, refuse};

hearth_plugin::export!(Kolibri);

struct Kolibri;

impl Family for Kolibri {
    const NAME: &str = "kolibri";
    const ARCHITECTURES: &[&str] = &["kolibri1"];

    fn graph(header: &Header) -> Result<Graph> {
        let (trunk, heads, moe) = (Trunk::read(header)?, Heads::read(header)?, Moe::require(header)?);
        let (width, shared) = (trunk.width, header.size("expert_shared_feed_forward_length")?);
        let (rope, window) =
            (Rope::read(header, heads.size, Pairing::Halves)?, header.size("attention.sliding_window")?);
        let windowed: Vec<bool> = header.per_layer("attention.sliding_window_pattern", trunk.layers)?;
        let mixing = if header.get_or("expert_weights_norm", false)? { Mixing::Normalized } else { Mixing::Plain };
        // Early converters wrote 5 for the same routing.
        let gating: usize = header.get("expert_gating_func")?;
        if ![2, 5].contains(&gating) {
            refuse!("expert_gating_func is {gating}, and only 2 and 5, a sigmoid, are supported");
        }

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone());
        for (index, &windowed) in windowed.iter().enumerate().take(trunk.layers) {
            let layer = header.layer(index);
            let qkv = heads.project(&layer, trunk.norm(&layer, "attn_norm", x)?, [width, heads.width()])?;
            let attention = Attention { window: windowed.then_some(window), ..heads.attention() };
            let mixed = heads.attend_normed(&trunk, &layer, qkv, windowed.then_some(&rope), attention)?;
            x = x + trunk.norm(&layer, "post_attention_norm", mixed)?;

            let normed = trunk.norm(&layer, "ffn_norm", x)?;
            let shared = layer.swiglu("_shexp", normed, [width, shared])?;
            let logits = moe.router(&layer, normed, width)?;
            let rank = logits.bias(layer.tensor("exp_probs_b.bias", [moe.count])?);
            let experts = Experts { mixing, ..moe.experts(&layer, width)? };
            let routed = normed.experts(rank, logits.apply(Function::Sigmoid), experts);
            x = x + trunk.norm(&layer, "post_ffw_norm", routed + shared)?;
        }
        Ok(g.finish(trunk.logits(x), trunk.context, vec![]))
    }

    fn dialect(header: &Header) -> Dialect {
        let known = ["qwen2", "kolibri1"].contains(&header.tokenizer("ggml.pre"));
        Dialect {
            encoding: known.then(|| Encoding::Bytes(Words::customary(r"\p{L}", 1))),
            stop_tokens: ["<|im_end|>", "<|endoftext|>"].map(String::from).into(),
            ..Dialect::customary(header)
        }
    }
}
