//! What a step has to read and compute, to compare its time with.

use hearth_quant::sparse::{Blocks, Reach};

use super::{Attention, Role, Select, Sparse, Step};

/// A step's needs for one token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// The kind of work.
    pub kind: &'static str,
    /// Bytes of weights and state.
    pub bytes: f64,
    /// Multiplications and additions.
    pub operations: f64,
    /// Bytes and operations for each earlier token that it sees, and the most that it sees.
    pub per_position: [f64; 2],
    /// See `per_position`.
    pub window: usize,
}

impl Cost {
    /// The kind of all steps of the head.
    pub const HEAD: &str = "head";

    /// Work that needs nothing worth counting.
    pub fn none(kind: &'static str) -> Cost {
        Cost { kind, ..Cost::default() }
    }

    /// Bytes and operations for a token with `depth` tokens before it.
    pub fn at(&self, depth: usize) -> [f64; 2] {
        let seen = depth.min(self.window) as f64;
        [self.bytes + seen * self.per_position[0], self.operations + seen * self.per_position[1]]
    }
}

impl Step {
    /// What it needs for one token.
    pub fn cost(&self) -> Cost {
        let of = |kind, bytes: usize, products: usize| Cost {
            bytes: bytes as f64,
            operations: 2.0 * products as f64,
            ..Cost::none(kind)
        };
        match self {
            Step::Attention(Attention { role: Role::Append, .. })
            | Step::Select(Select { role: Role::Append, .. })
            | Step::Sparse(Sparse { role: Role::Append, .. }) => Cost::none("other"),
            Step::Store { .. } | Step::Pool(_) | Step::Lookup { .. } => Cost::none("other"),
            Step::Select(step) => Cost {
                per_position: [step.k.width, step.q.width].map(|width| 2.0 * width as f64 / step.span as f64),
                window: usize::MAX,
                ..Cost::none("selection")
            },
            Step::Sparse(step) => {
                // Beside blocks, a window's few rows are not counted.
                let Reach { span, window, blocks, chosen } = step.reach();
                let rows = if blocks == Blocks::Pooled { (span as f64).recip() } else { 1.0 };
                Cost {
                    per_position: [2 * step.row_width(), 4 * step.q.width].map(|each| rows * each as f64),
                    window: if blocks == Blocks::Hidden { window } else { chosen.map(|chosen| chosen * span) }
                        .unwrap_or(usize::MAX),
                    ..Cost::none("attention")
                }
            }
            Step::Products { products, .. } => {
                let matrices = || products.iter().map(|(matrix, _)| matrix);
                of("dense products", matrices().map(|m| m.data.len()).sum(), matrices().map(|m| m.rows * m.cols).sum())
            }
            Step::Attention(step) => Cost {
                per_position: [step.kv.bytes(2 * step.k.width) as f64, 4.0 * step.q.width as f64],
                window: step.window.unwrap_or(usize::MAX),
                ..Cost::none("attention")
            },
            Step::Conv(step) => of("convolution", 12 * step.taps.len(), step.taps.len()),
            Step::DeltaRule(step) => {
                of("delta rule", 8 * step.v.width * step.head_size, 3 * step.v.width * step.head_size)
            }
            Step::Experts(step) => {
                let bytes: usize = [&step.gate, &step.up, &step.down].iter().map(|stack| stack.matrix_bytes()).sum();
                of("experts", step.used * bytes, step.used * 3 * step.gate.rows * step.gate.cols)
            }
        }
    }
}
