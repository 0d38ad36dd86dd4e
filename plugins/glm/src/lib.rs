//! GLM 5.3 Flash: most layers are recurrent and the others attend sparsely, all on several residual streams.

mod delta;
mod latent;
mod spelling;

use delta::Delta;
use hearth_plugin::Function::Sigmoid;
use hearth_plugin::{
    Builder, Calls, Connection, Dialect, Draft, Encoding, Family, Graph, Header, Layer, Result, Sampling, SharedMoe,
    Streams, Thinking, Trunk, Value, Words, refuse,
};
use latent::Latent;
use spelling::{Tensors, key};

hearth_plugin::export!(Glm);

struct Glm {
    trunk: Trunk,
    streams: Streams,
    delta: Delta,
    latent: Latent,
    moe: SharedMoe,
}

impl Family for Glm {
    const NAME: &str = "glm";
    const ARCHITECTURES: &[&str] = &["glm5-next", "glm5next"];

    fn graph(header: &Header) -> Result<Graph> {
        let model = Glm::read(header)?;
        let Glm { trunk, streams, .. } = &model;

        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone()).repeat(streams.count, trunk.width);
        for index in 0..trunk.layers {
            let (layer, tensors) = (header.layer(index), Tensors { header, index });
            x = streams.around(trunk, x, &model.connection(&tensors, "attn")?, |x| {
                let x = trunk.norm(&layer, "attn_norm", x)?;
                // The layouts disagree on the key that tells the two kinds apart.
                match tensors.find("attn_q_a") {
                    Some(_) => model.latent.apply(trunk, &tensors, x),
                    None => model.delta.apply(&g, trunk, &tensors, x),
                }
            })?;
            x = streams.around(trunk, x, &model.connection(&tensors, "ffn")?, |x| {
                model.feed_forward(&tensors, &layer, trunk.norm(&layer, "ffn_norm", x)?)
            })?;
        }
        let mean = x.sum(streams.count, trunk.width) * (streams.count as f32).recip();
        Ok(g.finish(trunk.logits(mean), trunk.context, trunk.draft_tensors.clone()))
    }

    fn draft(header: &Header, graph: Graph, file: &Header) -> Result<Option<Draft>> {
        let model = Glm::read(header)?;
        let (trunk, tensors) = (&model.trunk, Tensors { header: file, index: model.trunk.layers });
        let drafted = trunk.with_draft(file, graph, |layer, x| {
            let x = x + model.latent.apply(trunk, &tensors, trunk.norm(layer, "attn_norm", x)?)?;
            Ok(x + model.feed_forward(&tensors, layer, trunk.norm(layer, "ffn_norm", x)?)?)
        });
        Ok(drafted?.draft)
    }

    fn dialect(header: &Header) -> Dialect {
        let known = matches!(header.tokenizer("ggml.pre"), "glm4" | "glm5");
        // The official template has no switch, so the daemon closes the thinking in the prompt.
        let switch = header.chat_template().contains("enable_thinking").then(|| "enable_thinking".into());
        Dialect {
            encoding: known.then(|| Encoding::Bytes(Words { whole: true, ..Words::customary(r"\p{L}", 3) })),
            // A turn has no end of its own: the model begins the next one.
            stop_tokens: ["<|endoftext|>", "<|user|>", "<|observation|>"].map(String::from).into(),
            thinking: Some(Thinking {
                open: "<think>".into(),
                close: "</think>".into(),
                switch,
                ..Thinking::default()
            }),
            calls: Some(Calls::key_value()),
            sampling: Sampling { temperature: Some(1.0), top_p: Some(0.95), ..Sampling::default() },
            ..Dialect::default()
        }
    }
}

impl Glm {
    fn read(header: &Header) -> Result<Glm> {
        let trunk = Trunk::read(header)?;
        if header.get_or("expert_gating_func", 2_usize)? != 2 || header.get_or("expert_group_count", 1_usize)? > 1 {
            refuse!("only sigmoid routing without groups of experts is supported");
        }
        let limits = ["swiglu_clamp_exp", "swiglu_clamp_shexp"].map(|name| key(header, name));
        Ok(Glm {
            streams: Streams {
                count: header.size(key(header, "hyper_connection.count"))?,
                iterations: header.size(key(header, "hyper_connection.sinkhorn_iterations"))?,
                epsilon: header.get(key(header, "hyper_connection.epsilon"))?,
            },
            delta: Delta::read(header)?,
            latent: Latent::read(header)?,
            moe: SharedMoe::read(header, trunk.layers, limits)?,
            trunk,
        })
    }

    fn connection(&self, layer: &Tensors, sublayer: &str) -> Result<Connection> {
        let (all, coefficients) = (self.streams.count * self.trunk.width, self.streams.coefficients());
        Ok(Connection {
            matrix: layer.get(&format!("hc_{sublayer}_fn"), [all, coefficients])?,
            base: layer.get(&format!("hc_{sublayer}_base"), [coefficients])?,
            scale: layer.get(&format!("hc_{sublayer}_scale"), [3])?,
        })
    }

    fn feed_forward<'g>(&self, tensors: &Tensors, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (&Tensors { header, index }, width) = (tensors, self.trunk.width);
        if tensors.find("ffn_gate_inp").is_none() {
            return self.moe.dense(layer, index, "", x, [width, header.size("feed_forward_length")?]);
        }
        let routed = self.moe.routed;
        let weights = routed.router(layer, x, width)?.apply(Sigmoid);
        let rank = weights.bias(tensors.get("exp_probs_b.bias", [routed.count])?);
        self.moe.apply(layer, index, x, width, [rank, weights])
    }
}
