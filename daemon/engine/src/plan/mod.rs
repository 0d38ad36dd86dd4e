//! A graph as fused steps over buffers: the form that every device runs.
//!
//! Ops on a single row (norms, rotations, element-wise arithmetic) get no step of their own. They become
//! [`Expr`]essions in the front or the end of a step that has real work to do.

mod bounds;
mod check;
mod cost;
mod draft;
mod expr;
mod fuse;
mod lookup;
mod sparse;
mod undo;
mod weights;

use std::ops::RangeInclusive;

pub use bounds::Bounds;
pub use check::{Checked, Invalid};
pub use cost::Cost;
pub use draft::{Drafting, Guess, Stance};
pub use expr::{Binary, Buffer, Expr, Term, Vector, View};
use hearth_quant::{Activation, Kv, Matrix, Mixing, Stack};
pub use lookup::Lookup;
pub use sparse::{Pool, Select, Sparse};

/// A stretch of a model that takes one row per token and gives one.
pub struct Plan {
    /// What to run, in order.
    pub steps: Vec<Step>,
    /// The width of each buffer. A buffer holds one row of `f32` for each token and is written once.
    pub widths: Vec<usize>,
    /// Where the caller puts the incoming rows.
    pub input: Buffer,
    /// Where the outgoing rows end up.
    pub output: Buffer,
}

/// Work that a device does in one go.
pub enum Step {
    /// An expression that several steps read, or that one needs in memory.
    Store {
        /// What to compute.
        value: Expr,
        /// Where it goes.
        out: Buffer,
    },
    /// All products with one input.
    Products {
        /// The input. Where it is wider than a matrix's rows, see [`hearth_plugin::Op::GroupedLinear`].
        x: Expr,
        /// Each matrix, and what becomes of its product.
        products: Vec<(Matrix, End)>,
    },
    /// See [`hearth_plugin::Attention`].
    Attention(Attention),
    /// See [`hearth_plugin::Op::Conv`].
    Conv(Conv),
    /// See [`hearth_plugin::DeltaRule`].
    DeltaRule(DeltaRule),
    /// See [`hearth_plugin::Op::Experts`].
    Experts(Experts),
    /// See [`hearth_plugin::Pooling`].
    Pool(Pool),
    /// See [`hearth_plugin::Selection`].
    Select(Select),
    /// See [`hearth_plugin::SparseAttention`].
    Sparse(Sparse),
    /// Rows that the host makes from token ids.
    Lookup {
        /// How it makes them.
        lookup: Lookup,
        /// Where they go.
        out: Buffer,
    },
}

/// What a step does with its result before storing it.
pub struct End {
    /// Reads [`Term::Result`] at its own column only, and holds no norm and no rotation.
    pub value: Expr,
    /// Where it goes.
    pub out: Buffer,
}

/// How much of its work a step does that keeps rows and then looks at them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// All.
    Whole,
    /// It only keeps the new rows, and leaves its output as it is.
    Append,
    /// It only attends, to rows that another step has kept. Its `k` and `v` tell nothing but their width.
    Recall,
}

/// Appends `k` and `v` to each sequence's rows, then attends.
#[allow(missing_docs, reason = "as in the op")]
pub struct Attention {
    pub q: Expr,
    pub k: Expr,
    pub v: Expr,
    pub head_size: usize,
    pub scale: f32,
    pub window: Option<usize>,
    pub sinks: Option<Vector>,
    /// How its rows are kept.
    pub kv: Kv,
    pub role: Role,
    pub out: Buffer,
}

/// Convolves, and keeps each sequence's last inputs.
#[allow(missing_docs, reason = "as in the op")]
pub struct Conv {
    pub x: View,
    /// Each channel's taps in turn, the oldest token's first.
    pub taps: Vector,
    pub end: End,
}

/// Updates each sequence's recurrent matrices, and queries them.
#[allow(missing_docs, reason = "as in the op")]
pub struct DeltaRule {
    pub q: View,
    pub k: View,
    pub v: View,
    pub log_decay: View,
    pub beta: View,
    pub head_size: usize,
    pub epsilon: f32,
    pub out: Buffer,
}

/// Routes each token and sums its experts.
#[allow(missing_docs, reason = "as in the op")]
pub struct Experts {
    pub x: Expr,
    pub rank: View,
    pub weights: View,
    pub used: usize,
    pub mixing: Mixing,
    pub scales: Option<Vector>,
    pub activation: Activation,
    pub gate: Stack,
    pub up: Stack,
    pub down: Stack,
    /// Whether some of them may have to come from disk.
    pub paged: bool,
    pub end: End,
}

impl Step {
    /// Its expressions, in front and at the end.
    pub fn exprs(&self) -> Vec<&Expr> {
        match self {
            Step::Store { value, .. } => vec![value],
            Step::Products { x, products } => products.iter().map(|(_, end)| &end.value).chain([x]).collect(),
            Step::Attention(step) => vec![&step.q, &step.k, &step.v],
            Step::Conv(step) => vec![&step.end.value],
            Step::DeltaRule(_) | Step::Pool(_) | Step::Lookup { .. } => vec![],
            Step::Select(step) => vec![&step.q, &step.k],
            Step::Sparse(step) => [&step.q, &step.k].into_iter().chain(&step.v).chain(&step.pooled).collect(),
            Step::Experts(step) => vec![&step.x, &step.end.value],
        }
    }

    /// The buffers that it reads, some perhaps twice.
    pub fn reads(&self) -> Vec<Buffer> {
        let views = match self {
            Step::Conv(step) => vec![&step.x],
            Step::DeltaRule(step) => vec![&step.q, &step.k, &step.v, &step.log_decay, &step.beta],
            Step::Experts(step) => vec![&step.rank, &step.weights],
            Step::Pool(step) => step.scores.iter().chain([&step.x]).collect(),
            Step::Select(step) => step.weights.iter().collect(),
            Step::Sparse(step) => step.chosen.iter().collect(),
            _ => vec![],
        };
        self.exprs().into_iter().flat_map(Expr::reads).chain(views.into_iter().map(|view| view.buffer)).collect()
    }

    /// The buffers that it writes.
    pub fn writes(&self) -> Vec<Buffer> {
        match self {
            Step::Store { out, .. }
            | Step::Lookup { out, .. }
            | Step::Pool(Pool { out, .. })
            | Step::Select(Select { out, .. })
            | Step::Sparse(Sparse { out, .. })
            | Step::Attention(Attention { out, .. })
            | Step::DeltaRule(DeltaRule { out, .. }) => {
                vec![*out]
            }
            Step::Products { products, .. } => products.iter().map(|(_, end)| end.out).collect(),
            Step::Conv(Conv { end, .. }) | Step::Experts(Experts { end, .. }) => vec![end.out],
        }
    }
}

impl Plan {
    /// Bytes of the matrices that every token reads.
    pub fn dense_bytes(&self) -> usize {
        let bytes = |step: &Step| match step {
            Step::Products { products, .. } => products.iter().map(|(matrix, _)| matrix.data.len()).sum(),
            _ => 0,
        };
        self.steps.iter().map(bytes).sum()
    }

    /// For each buffer, the steps during which it holds its rows.
    pub fn lives(&self) -> Vec<RangeInclusive<usize>> {
        let mut lives = vec![0..=0; self.widths.len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.writes().into_iter().for_each(|buffer| lives[buffer] = index..=index);
            step.reads().into_iter().for_each(|buffer| lives[buffer] = *lives[buffer].start()..=index);
        }
        lives[self.output] = *lives[self.output].start()..=usize::MAX;
        lives
    }

    /// Places the buffers in one area. Returns each one's offset and the area's size, in values per token: for `n`
    /// tokens, a buffer's rows lie together from `n · offset` on.
    pub fn layout(&self, lives: &[RangeInclusive<usize>]) -> (Vec<usize>, usize) {
        pack(lives, &Vec::from_iter(self.widths.iter().map(|width| width.next_multiple_of(16))))
    }
}

/// Offsets at which areas of these sizes never overlap while both live, and the size of all.
pub fn pack(lives: &[RangeInclusive<usize>], sizes: &[usize]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&area| lives[area].start());
    let (mut offsets, mut live, mut total) = (vec![0; sizes.len()], Vec::<usize>::new(), 0);
    for area in order {
        live.retain(|&other| lives[other].end() >= lives[area].start());
        let (mut at, mut place) = (0, 0);
        while place < live.len() && offsets[live[place]] < at + sizes[area] {
            at = offsets[live[place]] + sizes[live[place]];
            place += 1;
        }
        offsets[area] = at;
        live.insert(place, area);
        total = total.max(at + sizes[area]);
    }
    (offsets, total)
}
