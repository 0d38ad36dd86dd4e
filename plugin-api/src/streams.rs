//! Manifold-constrained hyper-connections (Xie et al., 2025): the residual is several streams. A sublayer reads a mix
//! of them and writes to each, and they pass it through a doubly stochastic matrix.

use crate::Function::Sigmoid;
use crate::{Builder, Result, Sinkhorn, Trunk, Value, Weight};

/// The settings that all sublayers share.
#[derive(Clone, Copy)]
pub struct Streams {
    /// The number of streams.
    pub count: usize,
    /// Rounds of balancing the matrix.
    pub iterations: usize,
    /// Keeps each stream's share above zero.
    pub epsilon: f32,
}

/// The weights that turn the streams into coefficients, as `scale · (matrix · rms(streams)) + base`.
pub struct Connection {
    /// `[all streams' values, coefficients]`.
    pub matrix: Weight,
    /// One value for each coefficient.
    pub base: Weight,
    /// One value for each kind of coefficient: reading, writing and passing.
    pub scale: Weight,
}

impl Streams {
    /// The number of a sublayer's coefficients.
    pub fn coefficients(&self) -> usize {
        self.count * (2 + self.count)
    }

    /// The streams after `sublayer`.
    pub fn around<'g>(
        &self,
        trunk: &Trunk,
        x: Value<'g>,
        connection: &Connection,
        sublayer: impl FnOnce(Value<'g>) -> Result<Value<'g>>,
    ) -> Result<Value<'g>> {
        let (Streams { count, iterations, epsilon }, width) = (*self, trunk.width);
        let kinds = [0..count, count..2 * count, 2 * count..self.coefficients()];
        let [read, write, pass] = self.logits(trunk, x, connection, kinds);
        let y = sublayer(self.mix(x, read, width))?;
        let passed = x.repeat(count, width) * pass.sinkhorn(Sinkhorn { size: count, iterations, epsilon });
        Ok(passed.sum(count, count * width) + y.repeat(count, width) * (write.apply(Sigmoid) * 2.0))
    }

    /// A mix of the streams by a connection that only reads.
    pub fn read<'g>(&self, trunk: &Trunk, x: Value<'g>, connection: &Connection) -> Value<'g> {
        let [read] = self.logits(trunk, x, connection, std::array::from_fn(|_| 0..self.count));
        self.mix(x, read, trunk.width)
    }

    fn mix<'g>(&self, x: Value<'g>, logits: Value<'g>, width: usize) -> Value<'g> {
        (x * (logits.apply(Sigmoid) + self.epsilon)).sum(self.count, width)
    }

    fn logits<'g, const N: usize>(
        &self,
        trunk: &Trunk,
        x: Value<'g>,
        Connection { matrix, base, scale }: &Connection,
        kinds: [std::ops::Range<usize>; N],
    ) -> [Value<'g>; N] {
        let (g, all): (&Builder, _) = (x.builder(), kinds[N - 1].end);
        let raw = x.rms_norm(self.count * trunk.width, None, trunk.epsilon).linear(matrix.clone());
        let (base, scale) = (g.constant(base.clone()), g.constant(scale.clone()));
        std::array::from_fn(|kind| {
            let part = |of: Value<'g>| of.slice(kinds[kind].clone(), all);
            part(raw) * scale.slice(kind..kind + 1, N) + part(base)
        })
    }
}
