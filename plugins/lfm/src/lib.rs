//! LFM2 and LFM2.5 with experts: most layers mix tokens by a short gated convolution, and the others by attention.

mod dialect;

use hearth_plugin::{Builder, Dialect, Family, Graph, Header, Heads, Layer, Mixing, Moe, Pairing, Result, Rope};
use hearth_plugin::{Trunk, Value};

hearth_plugin::export!(Lfm);

struct Lfm;

impl Family for Lfm {
    const NAME: &str = "lfm";
    const ARCHITECTURES: &[&str] = &["lfm2moe"];

    fn graph(header: &Header) -> Result<Graph> {
        // In spite of its name, this is the last norm.
        let (trunk, moe) = (Trunk::with_norm(header, "token_embd_norm", 1)?, Moe::require(header)?);
        let (width, count) = (trunk.width, header.size("attention.head_count")?);
        let size = header.size_or("attention.key_length", width / count)?;
        let (rope, taps) = (Rope::read(header, size, Pairing::Halves)?, header.size("shortconv.l_cache")?);
        let kv_counts: Vec<usize> = header.per_layer("attention.head_count_kv", trunk.layers)?;
        let dense_layers = header.get_or("leading_dense_block_count", 0)?;
        Moe::expect_sigmoid(header)?;

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone());
        for (index, &kv_count) in kv_counts.iter().enumerate().take(trunk.layers) {
            let layer = header.layer(index);
            let normed = trunk.norm(&layer, "attn_norm", x)?;
            x = x + if kv_count == 0 {
                convolution(&layer, normed, width, taps)?
            } else {
                let heads = Heads::new(count, kv_count, [size; 2])?;
                let qkv = heads.project(&layer, normed, [width, heads.width()])?;
                heads.attend_normed(&trunk, &layer, qkv, Some(&rope), heads.attention())?
            };
            let normed = trunk.norm(&layer, "ffn_norm", x)?;
            x = x + match index < dense_layers {
                true => layer.swiglu("", normed, [width, header.size("feed_forward_length")?])?,
                false => moe.apply_sigmoid(&layer, normed, width, Mixing::Normalized)?,
            };
        }
        Ok(g.finish(trunk.logits(x), trunk.context, vec![]))
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }
}

/// A convolution of each channel, with a gate before it and one after.
fn convolution<'g>(layer: &Layer, x: Value<'g>, width: usize, taps: usize) -> Result<Value<'g>> {
    let all = layer.linear("shortconv.in_proj", x, [width, 3 * width])?;
    let [before, after, values] = [0, 1, 2].map(|part| all.slice(part * width..(part + 1) * width, 3 * width));
    let mixed = (before * values).conv(layer.weight("shortconv.conv", [taps, width])?) * after;
    layer.linear("shortconv.out_proj", mixed, [width, width])
}
