//! DeepSeek V4 Flash: compressed attention and experts in every layer, on several residual streams.

mod attention;
mod dialect;

use attention::Compressed;
use hearth_plugin::Function::{Root, Softplus};
use hearth_plugin::{
    Builder, Connection, Dialect, Draft, Family, Graph, Header, Layer, Result, SharedMoe, Streams, Trunk, Value, refuse,
};

hearth_plugin::export!(DeepSeek);

struct DeepSeek {
    trunk: Trunk,
    streams: Streams,
    attention: Compressed,
    moe: SharedMoe,
    /// In this many first layers, a table gives each token id its experts.
    hashed: usize,
    vocabulary: usize,
}

impl Family for DeepSeek {
    const NAME: &str = "deepseek";
    const ARCHITECTURES: &[&str] = &["deepseek4"];

    fn graph(header: &Header) -> Result<Graph> {
        let model = DeepSeek::read(header)?;
        let DeepSeek { trunk, streams, .. } = &model;
        let g = Builder::default();
        let mut x = g.embed(trunk.embedding.clone()).repeat(streams.count, trunk.width);
        for index in 0..trunk.layers {
            x = model.layer(&g, header, index, x)?;
        }
        let x = model.read_streams(header, x)?;

        // Only images are routed by these.
        let for_images = header.tensors.keys().filter(|name| name.ends_with(".exp_probs_b_vl.bias"));
        Ok(g.finish(trunk.logits(x), trunk.context, for_images.chain(&trunk.draft_tensors).cloned().collect()))
    }

    fn draft(header: &Header, graph: Graph, file: &Header) -> Result<Option<Draft>> {
        let (model, g) = (DeepSeek::read(header)?, Builder::default());
        let (DeepSeek { trunk, streams, .. }, layer) = (&model, file.layer(model.trunk.layers));
        let Some(x) = trunk.draft_input(&g, &layer, streams.count)? else { return Ok(None) };
        let x = model.layer(&g, file, trunk.layers, x)?;
        let logits = trunk.draft_norm(&layer, model.read_streams(file, x)?)?.linear(trunk.output.clone());
        let [_, hidden] = graph.last_norm(streams.count * trunk.width)?;
        Ok(Some(g.finish_draft(hidden, x, logits)))
    }

    fn dialect(header: &Header) -> Dialect {
        dialect::dialect(header)
    }
}

impl DeepSeek {
    fn read(header: &Header) -> Result<DeepSeek> {
        let trunk = Trunk::read(header)?;
        if header.get_or("expert_gating_func", 4_usize)? != 4 {
            refuse!("only routing by the root of a softplus is supported");
        }
        let has_both = header.metadata.contains_key("deepseek4.swiglu_clamp_shexp");
        let limits = ["swiglu_clamp_exp", if has_both { "swiglu_clamp_shexp" } else { "swiglu_clamp_exp" }];
        Ok(DeepSeek {
            streams: Streams {
                count: header.size("hyper_connection.count")?,
                iterations: header.size("hyper_connection.sinkhorn_iterations")?,
                epsilon: header.get("hyper_connection.epsilon")?,
            },
            attention: Compressed::read(header, trunk.layers)?,
            moe: SharedMoe::read(header, trunk.layers, limits)?,
            hashed: header.get("hash_layer_count")?,
            vocabulary: header.tensors[&trunk.embedding.tensor].shape.get(1).copied().unwrap_or(1),
            trunk,
        })
    }

    fn layer<'g>(&self, g: &'g Builder, header: &Header, index: usize, x: Value<'g>) -> Result<Value<'g>> {
        let (DeepSeek { trunk, streams, .. }, layer) = (self, header.layer(index));
        let own = |sublayer| self.connection(header, &format!("blk.{index}.hc_{sublayer}"), streams.coefficients(), 3);
        let x = streams.around(trunk, x, &own("attn")?, |x| {
            self.attention.apply(trunk, &layer, index, trunk.norm(&layer, "attn_norm", x)?)
        })?;
        streams.around(trunk, x, &own("ffn")?, |x| self.experts(g, &layer, index, trunk.norm(&layer, "ffn_norm", x)?))
    }

    fn read_streams<'g>(&self, header: &Header, x: Value<'g>) -> Result<Value<'g>> {
        Ok(self.streams.read(&self.trunk, x, &self.connection(header, "output_hc", self.streams.count, 1)?))
    }

    fn connection(&self, header: &Header, name: &str, coefficients: usize, kinds: usize) -> Result<Connection> {
        Ok(Connection {
            matrix: header.weight(&format!("{name}_fn"), [self.streams.count * self.trunk.width, coefficients])?,
            base: header.weight(&format!("{name}_base"), [coefficients])?,
            scale: header.weight(&format!("{name}_scale"), [kinds])?,
        })
    }

    fn experts<'g>(&self, g: &'g Builder, layer: &Layer, index: usize, x: Value<'g>) -> Result<Value<'g>> {
        let (routed, width) = (self.moe.routed, self.trunk.width);
        let scores = routed.router(layer, x, width)?.apply(Softplus).apply(Root);
        let routing = if index < self.hashed {
            // An expert that is listed twice counts twice, and the one that fills its place not at all.
            let listed = g.tally(layer.weight("ffn_gate_tid2eid", [routed.used, self.vocabulary])?, routed.count);
            [listed, scores * listed]
        } else {
            [scores.bias(layer.tensor("exp_probs_b.bias", [routed.count])?), scores]
        };
        self.moe.apply(layer, index, x, width, routing)
    }
}
