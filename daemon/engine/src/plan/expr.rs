//! Arithmetic on one token's row, computed where it is needed instead of being stored.

use std::sync::Arc;

use hearth_plugin::{Pairing, Sinkhorn};
use hearth_quant::Function;

/// An index into [`Plan::widths`](super::Plan::widths).
pub type Buffer = usize;

/// A small weight, decoded when the model loads.
pub type Vector = Arc<[f32]>;

/// Consecutive columns of a buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    /// The buffer.
    pub buffer: Buffer,
    /// The first column.
    pub start: usize,
    /// The number of columns.
    pub width: usize,
}

/// A row of `width` values for each token.
#[derive(Clone, Debug)]
pub struct Expr {
    /// Values in the row.
    pub width: usize,
    /// How they are computed.
    pub term: Term,
}

/// The ways to compute a row. Each means what the [`Op`](hearth_plugin::Op) of that name means.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "as in the ops")]
pub enum Term {
    /// Columns of a buffer, from `start` on.
    Load {
        buffer: Buffer,
        start: usize,
    },
    /// In an [`End`](super::End), what the step itself computed.
    Result,
    Constant(Vector),
    /// The weight has `size` values.
    RmsNorm {
        x: Box<Expr>,
        size: usize,
        epsilon: f32,
        weight: Option<Vector>,
    },
    Slice {
        x: Box<Expr>,
        start: usize,
        len: usize,
        period: usize,
    },
    Apply {
        x: Box<Expr>,
        function: Function,
    },
    Scale {
        x: Box<Expr>,
        factor: f32,
    },
    /// Where `b` is narrower, each of its values serves an equal run of `a`.
    Binary {
        a: Box<Expr>,
        b: Box<Expr>,
        op: Binary,
    },
    /// The divisors are already in the frequencies.
    Rope {
        x: Box<Expr>,
        head_size: usize,
        pairing: Pairing,
        frequencies: Vector,
        amplitude: f32,
        lag: isize,
    },
    Offset {
        x: Box<Expr>,
        amount: f32,
    },
    Clamp {
        x: Box<Expr>,
        low: f32,
        high: f32,
    },
    Repeat {
        x: Box<Expr>,
        count: usize,
        len: usize,
    },
    Sum {
        x: Box<Expr>,
        count: usize,
        len: usize,
    },
    Sinkhorn {
        x: Box<Expr>,
        with: Sinkhorn,
    },
}

/// Element-wise arithmetic on two rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binary {
    /// The sum.
    Add,
    /// The product.
    Mul,
}

impl Expr {
    /// The expressions that it is computed from.
    pub fn operands(&self) -> Vec<&Expr> {
        match &self.term {
            Term::Load { .. } | Term::Result | Term::Constant(_) => vec![],
            Term::RmsNorm { x, .. }
            | Term::Slice { x, .. }
            | Term::Apply { x, .. }
            | Term::Scale { x, .. }
            | Term::Offset { x, .. }
            | Term::Clamp { x, .. }
            | Term::Repeat { x, .. }
            | Term::Sum { x, .. }
            | Term::Sinkhorn { x, .. }
            | Term::Rope { x, .. } => vec![x],
            Term::Binary { a, b, .. } => vec![a, b],
        }
    }

    /// The number of terms in it.
    pub fn terms(&self) -> usize {
        1 + self.operands().into_iter().map(Expr::terms).sum::<usize>()
    }

    /// The values that have to be found for a token before any column: one for each run of a norm, and the like.
    pub fn norms(&self) -> usize {
        let own = match self.term {
            Term::RmsNorm { size, .. } => self.width / size,
            Term::Sum { len: 1, .. } | Term::Sinkhorn { .. } => self.width,
            _ => 0,
        };
        own + self.operands().into_iter().map(Expr::norms).sum::<usize>()
    }

    /// Whether each value can be computed alone: it holds no norm, sum or rotation.
    pub fn is_pointwise(&self) -> bool {
        !matches!(self.term, Term::RmsNorm { .. } | Term::Rope { .. } | Term::Sum { .. } | Term::Sinkhorn { .. })
            && self.operands().into_iter().all(Expr::is_pointwise)
    }

    /// Whether some of its values cost several of an operand's.
    pub fn has_sum(&self) -> bool {
        matches!(self.term, Term::Sum { .. }) || self.operands().into_iter().any(Expr::has_sum)
    }

    /// The buffers that it reads, some perhaps twice.
    pub fn reads(&self) -> Vec<Buffer> {
        match self.term {
            Term::Load { buffer, .. } => vec![buffer],
            _ => self.operands().into_iter().flat_map(Expr::reads).collect(),
        }
    }
}
