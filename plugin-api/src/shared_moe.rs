//! Routed experts beside ones that all tokens share, with limits on the gate and up of both.

use crate::{Experts, Function, Header, Layer, Mixing, Moe, Result, Value};

/// Its settings. The family computes the router's scores.
pub struct SharedMoe {
    /// The routed experts.
    pub routed: Moe,
    /// Values inside the shared ones, which a file stores as one.
    shared: usize,
    mixing: Mixing,
    scale: f32,
    /// Each layer's limit in the routed experts, and in the others. 0 is none.
    limits: [Vec<f32>; 2],
}

impl SharedMoe {
    /// Reads it from a file, whose limits for routed and for shared experts have the keys `limits`.
    pub fn read(header: &Header, layers: usize, limits: [&str; 2]) -> Result<SharedMoe> {
        let routed = Moe::require(header)?;
        Ok(SharedMoe {
            routed,
            shared: routed.hidden * header.size_or("expert_shared_count", 1)?,
            mixing: if header.get_or("expert_weights_norm", true)? { Mixing::Normalized } else { Mixing::Plain },
            scale: header.get("expert_weights_scale")?,
            limits: [header.per_layer(limits[0], layers)?, header.per_layer(limits[1], layers)?],
        })
    }

    /// The shared experts of layer `index`, plus the routed ones with the highest `rank` by their `weights`.
    pub fn apply<'g>(
        &self,
        layer: &Layer,
        index: usize,
        x: Value<'g>,
        width: usize,
        [rank, weights]: [Value<'g>; 2],
    ) -> Result<Value<'g>> {
        let shared = self.dense(layer, index, "_shexp", x, [width, self.shared])?;
        let experts =
            Experts { mixing: self.mixing, limit: self.limit(0, index), ..self.routed.experts(layer, width)? };
        Ok(x.experts(rank, weights, experts) * self.scale + shared)
    }

    /// [`Layer::swiglu`] with the limit of the shared experts.
    pub fn dense<'g>(
        &self,
        layer: &Layer,
        index: usize,
        suffix: &str,
        x: Value<'g>,
        sizes: [usize; 2],
    ) -> Result<Value<'g>> {
        let limit = self.limit(1, index).unwrap_or(f32::MAX);
        let gated = |gate: Value<'g>, up: Value<'g>| {
            gate.clamp(f32::MIN, limit).apply(Function::Silu) * up.clamp(-limit, limit)
        };
        layer.gated(gated, suffix, x, sizes)
    }

    fn limit(&self, kind: usize, index: usize) -> Option<f32> {
        // A draft block has the last layer's, where the file gives it none.
        self.limits[kind].get(index).or(self.limits[kind].last()).copied().filter(|&limit| limit > 0.0)
    }
}
