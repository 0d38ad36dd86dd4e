//! Qwen4's hyper-connections: the residual is several streams, and gates stand in the place of the layer norms.

use hearth_plugin::Function::{Sigmoid, Silu};
use hearth_plugin::{Header, Layer, Result, Trunk, Value, Weight};

pub struct Streams {
    pub count: usize,
    /// Values inside the gate that reads them.
    rank: usize,
}

impl Streams {
    pub fn read(header: &Header) -> Result<Streams> {
        Ok(Streams { count: header.size("hyper_connection.count")?, rank: header.size("hyper_connection.low_rank")? })
    }

    /// The streams after `sublayer`, whose connection's tensors begin with `name`.
    pub fn around<'g>(
        &self,
        trunk: &Trunk,
        layer: &Layer,
        name: &str,
        x: Value<'g>,
        sublayer: impl FnOnce(Value<'g>) -> Result<Value<'g>>,
    ) -> Result<Value<'g>> {
        let (&Streams { count, rank }, all) = (self, self.count * trunk.width);
        let [norm, down, up, inject, stacked] =
            ["norm", "down", "up", "inject", "down_inject"].map(|part| format!("{name}_{part}"));
        let [down, inject] = layer.pair(&stacked, [(&down, rank), (&inject, count)], |rows| [all, rows])?;

        let normed = x.rms_norm(trunk.width, layer.weight(&norm, [all])?, trunk.epsilon);
        let y = sublayer(self.mix(trunk, normed, down, layer.weight(&up, [rank, all])?))?;
        let shares = self.averaged(normed.linear(inject)).apply(Sigmoid) * 2.0;
        Ok(x + y.repeat(count, trunk.width) * shares)
    }

    /// The logits, by one more read, whose tensors begin with `name`.
    pub fn logits<'g>(&self, header: &Header, trunk: &Trunk, name: &str, x: Value<'g>) -> Result<Value<'g>> {
        let (rank, all) = (self.rank, self.count * trunk.width);
        let [norm, down, up] = ["norm", "down", "up"].map(|part| format!("{name}_{part}"));
        let (down, up) = (header.weight(&down, [all, rank])?, header.weight(&up, [rank, all])?);
        let normed = x.rms_norm(trunk.width, header.weight(&norm, [all])?, trunk.epsilon);
        Ok(self.mix(trunk, normed, down, up).linear(trunk.output.clone()))
    }

    fn mix<'g>(&self, trunk: &Trunk, normed: Value<'g>, down: Weight, up: Weight) -> Value<'g> {
        let gate = self.averaged(normed.linear(down)).apply(Silu).linear(up).apply(Sigmoid);
        self.averaged((gate * normed).sum(self.count, trunk.width))
    }

    fn averaged<'g>(&self, sum: Value<'g>) -> Value<'g> {
        sum * (self.count as f32).recip()
    }
}
