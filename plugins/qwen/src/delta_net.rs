//! The gated delta net (Yang, Kautz and Hatamizadeh, 2024): a recurrent layer in the place of attention.

use hearth_plugin::Function::{Sigmoid, Silu, Softplus};
use hearth_plugin::{Builder, DeltaRule, Function, Header, Layer, Result, Trunk, Value, refuse};

pub struct DeltaNet {
    /// For each layer, whether it has one.
    pub in_layer: Vec<bool>,
    key_heads: usize,
    value_heads: usize,
    head_size: usize,
    taps: usize,
    /// The function on the gate of its result.
    gating: Function,
}

impl DeltaNet {
    pub fn read(header: &Header, layers: usize, gating: Function) -> Result<DeltaNet> {
        let interval = header.size_or("full_attention_interval", 4)?;
        let regular = (1..=layers).map(|number| number % interval != 0).collect();
        let in_layer: Vec<bool> = header.get_or("attention.recurrent_layers", regular)?;
        if in_layer.len() < layers {
            refuse!("attention.recurrent_layers covers {} of {layers} layers", in_layer.len());
        }
        Ok(DeltaNet {
            in_layer,
            key_heads: header.size("ssm.group_count")?,
            value_heads: header.size("ssm.time_step_rank")?,
            head_size: header.size("ssm.state_size")?,
            taps: header.size("ssm.conv_kernel")?,
            gating,
        })
    }

    pub fn apply<'g>(&self, g: &'g Builder, trunk: &Trunk, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let (&Trunk { width, epsilon, .. }, &DeltaNet { value_heads, head_size, .. }) = (trunk, self);
        let (keys, values) = (self.key_heads * head_size, value_heads * head_size);
        let channels = 2 * keys + values;

        let project = |stacked, parts| -> Result<_> {
            Ok(layer.pair(stacked, parts, |rows| [width, rows])?.map(|weight| x.linear(weight)))
        };
        let [qkv, gate] = project("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)])?;
        let [beta, alpha] = project("ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)])?;
        let beta = beta.apply(Sigmoid);
        let step = alpha.bias(layer.tensor("ssm_dt.bias", [value_heads])?);
        // The file holds −exp(A_log).
        let log_decay = step.apply(Softplus) * g.constant(layer.tensor("ssm_a", [value_heads])?);

        let qkv = qkv.conv(layer.weight("ssm_conv1d", [self.taps, channels])?).apply(Silu);
        let [q, k, v] = [0..keys, keys..2 * keys, 2 * keys..channels].map(|part| qkv.slice(part, channels));
        let recalled = q.delta_rule(k, v, log_decay, beta, DeltaRule { head_size, epsilon });
        let gated =
            recalled.rms_norm(head_size, layer.weight("ssm_norm", [head_size])?, epsilon) * gate.apply(self.gating);
        layer.linear("ssm_out", gated, [values, width])
    }
}
