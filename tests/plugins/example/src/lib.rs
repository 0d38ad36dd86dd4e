//! A plain decoder: attention with RoPE, then SwiGLU.

use hearth_plugin::{Builder, Dialect, Encoding, Family, Graph, Header, Heads, Pairing, Result, Rope, Trunk, Words};

hearth_plugin::export!(Plain);

struct Plain;

impl Family for Plain {
    const NAME: &str = "example";
    const ARCHITECTURES: &[&str] = &["plain"];

    fn graph(header: &Header) -> Result<Graph> {
        let (trunk, heads) = (Trunk::read(header)?, Heads::read(header)?);
        let (width, hidden) = (trunk.width, header.size("feed_forward_length")?);
        let rope = Rope::read(header, heads.size, Pairing::Neighbours)?;

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone());
        for index in 0..trunk.layers {
            let layer = header.layer(index);
            let [q, k, v] = heads.project(&layer, trunk.norm(&layer, "attn_norm", x)?, [width, heads.width()])?;
            let mixed = q.rope(rope.clone()).attend(k.rope(rope.clone()), v, heads.attention());
            x = x + layer.linear("attn_output", mixed, [heads.width(), width])?;
            x = x + layer.swiglu("", trunk.norm(&layer, "ffn_norm", x)?, [width, hidden])?;
        }
        Ok(g.finish(trunk.logits(x), trunk.context, vec![]))
    }

    fn dialect(header: &Header) -> Dialect {
        Dialect { encoding: Some(Encoding::Bytes(Words::customary(r"\p{L}", 3))), ..Dialect::customary(header) }
    }
}
