//! Gemma 4: layers with a window between full ones with larger heads, a norm after each branch, and in some sizes
//! routed experts beside the dense block.

mod assistant;
mod attention;
mod dialect;
mod inputs;

use attention::Attentions;
use hearth_plugin::Function::{Gelu, Tanh};
use hearth_plugin::{Builder, Dialect, Draft, Experts, Family, Graph, Header, Layer, Moe, Result, Trunk, Value};
use inputs::Inputs;

hearth_plugin::export!(Gemma);

struct Gemma;

impl Family for Gemma {
    const NAME: &str = "gemma";
    const ARCHITECTURES: &[&str] = &["gemma4"];

    fn graph(header: &Header) -> Result<Graph> {
        let (trunk, moe) = (Trunk::read(header)?, Moe::read(header)?);
        let attentions = Attentions::read(header, trunk.layers)?;

        let g = Builder::default();
        let x = g.embed(trunk.embedding.clone()) * (trunk.width as f32).sqrt();
        let (inputs, mut latest) = (Inputs::of(&g, header, &trunk, x)?, [None; 2]);
        let x = layers(&g, header, &trunk, moe, inputs, x, |layer, index, x| {
            attentions.apply(&trunk, layer, index, x, &mut latest)
        })?;
        let logits = match header.get_or("final_logit_softcapping", 0_f32)? {
            0.0 => trunk.logits(x),
            cap => (trunk.logits(x) * cap.recip()).apply(Tanh) * cap,
        };
        Ok(g.finish(logits, trunk.context, attentions.unused(header)))
    }

    fn draft(header: &Header, graph: Graph, file: &Header) -> Result<Option<Draft>> {
        (file.architecture() == "gemma4-assistant").then(|| assistant::draft(header, &graph, file)).transpose()
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }
}

/// All layers, of the model or of its draft. `attend` gets a layer, its index and its normed input.
fn layers<'g>(
    g: &'g Builder,
    header: &Header,
    trunk: &Trunk,
    moe: Option<Moe>,
    inputs: Option<Inputs<'g>>,
    mut x: Value<'g>,
    mut attend: impl FnMut(&Layer, usize, Value<'g>) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let hidden: Vec<usize> = header.per_layer("feed_forward_length", trunk.layers)?;
    for (index, &hidden) in hidden.iter().enumerate().take(trunk.layers) {
        let layer = header.layer(index);
        let mixed = attend(&layer, index, trunk.norm(&layer, "attn_norm", x)?)?;
        x = x + trunk.norm(&layer, "post_attention_norm", mixed)?;

        // The router comes first, so that the dense block's last product can run beside the experts.
        let logits = moe.map(|moe| router(&moe, trunk, &layer, x)).transpose()?;
        let mut y = layer.glu(Gelu, "", trunk.norm(&layer, "ffn_norm", x)?, [trunk.width, hidden])?;
        if let Some((moe, logits)) = moe.zip(logits) {
            let scales = Some(layer.tensor("ffn_down_exps.scale", [moe.count])?);
            let experts = Experts { activation: Gelu, scales, ..moe.experts(&layer, trunk.width)? };
            let routed = trunk.norm(&layer, "pre_ffw_norm_2", x)?.experts(logits, logits, experts);
            y = trunk.norm(&layer, "post_ffw_norm_1", y)? + trunk.norm(&layer, "post_ffw_norm_2", routed)?;
        }
        x = x + trunk.norm(&layer, "post_ffw_norm", y)?;
        x = inputs.as_ref().map_or(Ok(x), |inputs| inputs.add(trunk, &layer, index, x))?;
        x = layer.optional_weight("layer_output_scale", [1])?.map_or(x, |scale| x * g.constant(scale));
    }
    Ok(x)
}

/// The router's logits, from a norm of its own.
fn router<'g>(moe: &Moe, trunk: &Trunk, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
    let normed = x.rms_norm(trunk.width, layer.tensor("ffn_gate_inp.scale", [trunk.width])?, trunk.epsilon);
    Ok(moe.router(layer, normed, trunk.width)? * (trunk.width as f32).sqrt().recip())
}
