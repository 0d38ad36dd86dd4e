//! Kimi Delta Attention (Kimi Team, 2025): a gated delta rule in which each channel of the keys has its own decay.

use hearth_plugin::Function::{Abs, Exp, Sigmoid, Silu, Softplus};
use hearth_plugin::{Builder, DeltaRule, Header, Result, Trunk, Value};

use crate::spelling::{Tensors, key};

pub struct Delta {
    heads: usize,
    head_size: usize,
    taps: usize,
    /// The least logarithm of a decay, if there is one.
    lower_bound: Option<f32>,
}

impl Delta {
    pub fn read(header: &Header) -> Result<Delta> {
        Ok(Delta {
            heads: header.size("attention.head_count")?,
            head_size: header.size(key(header, "kda.head_dim"))?,
            taps: header.size(key(header, "ssm.conv_kernel"))?,
            lower_bound: header.optional(key(header, "kda.gate_lower_bound"))?,
        })
    }

    pub fn apply<'g>(&self, g: &'g Builder, trunk: &Trunk, layer: &Tensors, x: Value<'g>) -> Result<Value<'g>> {
        let (&Delta { heads, head_size, taps, .. }, width) = (self, trunk.width);
        let inner = heads * head_size;
        let convolved = |name: &str| -> Result<_> {
            let projected = x.linear(layer.get(&format!("attn_{name}"), [width, inner])?);
            Ok(projected.conv(layer.get(&format!("ssm_conv1d_{name}"), [taps, inner])?).apply(Silu))
        };
        let low_rank = |name: &str| -> Result<_> {
            let narrow = x.linear(layer.get(&format!("ssm_{name}_a"), [width, head_size])?);
            Ok(narrow.linear(layer.get(&format!("ssm_{name}_b"), [head_size, inner])?))
        };

        let rate = match layer.find("kda_a_log") {
            Some(_) => g.constant(layer.get("kda_a_log", [heads])?).apply(Exp),
            // Under this one name, some files hold the rate and others its negative.
            None => g.constant(layer.get("ssm_a", [heads])?).apply(Abs),
        };
        let step = low_rank("f")?.bias(layer.get("ssm_dt.bias", [inner])?);
        let log_decay = match self.lower_bound {
            Some(bound) => (step * rate).apply(Sigmoid) * bound,
            None => step.apply(Softplus) * rate * -1.0,
        };
        let beta = x.linear(layer.get("ssm_beta", [width, heads])?).apply(Sigmoid);
        let gate = low_rank("g")?.apply(Sigmoid);

        let (q, k, v) = (convolved("q")?, convolved("k")?, convolved("v")?);
        let recalled = q.delta_rule(k, v, log_decay, beta, DeltaRule { head_size, epsilon: 1e-6 });
        let gated = recalled.rms_norm(head_size, layer.get("ssm_norm", [head_size])?, trunk.epsilon) * gate;
        Ok(gated.linear(layer.get("attn_output", [inner, width])?))
    }
}
