//! A model as data: a list of ops, each of which gives one row of `f32` values per token.
//!
//! The set grows only by addition. A new field is left out of the wire form while it has its default, and unknown
//! fields are refused, so an older daemon names what it lacks instead of computing something else.

use serde::{Deserialize, Serialize};

use crate::{Ngrams, Pooling, Selection, SparseAttention};

/// The position of an op in [`Graph::ops`], standing for its result.
pub type Id = usize;

/// A model's computation, from token ids to logits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Graph {
    /// Each op reads earlier ones only. The first is the embedding and the last gives the logits.
    pub ops: Vec<Op>,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    /// Tensors that are left out on purpose. Any other unused tensor is an error.
    pub ignored: Vec<String>,
    /// The model's own way of guessing ahead. A daemon may leave it out, so its tensors are among the ignored.
    /// Where there is none, it asks [`Family::draft`](crate::Family::draft).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<crate::Draft>,
}

/// A tensor of the file, or some rows of each of its matrices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Weight {
    /// The tensor's name.
    pub tensor: String,
    /// The rows that are meant, where not all are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<std::ops::Range<usize>>,
    /// The same for columns, in whole blocks. The daemon copies those, so they suit small matrices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<std::ops::Range<usize>>,
}

impl Weight {
    /// A part of a tensor that stacks several matrices, such as gate and up.
    pub fn rows(&self, rows: std::ops::Range<usize>) -> Weight {
        Weight { rows: Some(rows), ..self.clone() }
    }

    /// The part of a matrix that reads one of several joined inputs.
    pub fn columns(&self, columns: std::ops::Range<usize>) -> Weight {
        Weight { columns: Some(columns), ..self.clone() }
    }
}

/// One operation on each token's row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum Op {
    /// The token's row of `table`.
    Embed { table: Weight },
    /// In a [`Draft`](crate::Draft), the hidden state that led to the token.
    Hidden,
    /// All values of `weight`, the same for every token.
    Constant { weight: Weight },
    /// `weight · x`.
    Linear { x: Id, weight: Weight },
    /// `x / √(mean(x²) + epsilon)` over each run of `size` values, times `weight`, which repeats to fill the row.
    RmsNorm { x: Id, size: usize, epsilon: f32, weight: Option<Weight> },
    /// Of each run of `period` values, the `len` that begin at `start`.
    Slice { x: Id, start: usize, len: usize, period: usize },
    /// `function(x)`.
    Apply { x: Id, function: Function },
    /// `factor · x`.
    Scale { x: Id, factor: f32 },
    /// `a + b`. Where `b` is narrower, each of its values serves an equal run of `a`.
    Add { a: Id, b: Id },
    /// `a ⊙ b`, with `b` spread as for [`Op::Add`].
    Mul { a: Id, b: Id },
    /// Rotary position embedding, at the position `lag` before the token's.
    Rope {
        x: Id,
        with: Rope,
        #[serde(default, skip_serializing_if = "is_zero")]
        lag: usize,
    },
    /// Causal attention over the sequence so far.
    Attention { q: Id, k: Id, v: Id, with: Attention },
    /// A causal convolution of each channel with its row of `taps`. The last tap meets the current token, and
    /// `gap` tokens lie between two taps.
    Conv {
        x: Id,
        taps: Weight,
        #[serde(default, skip_serializing_if = "is_zero")]
        gap: usize,
    },
    /// Linear attention by the gated delta rule.
    DeltaRule { q: Id, k: Id, v: Id, log_decay: Id, beta: Id, with: DeltaRule },
    /// The experts with the highest `rank` (the first of equals), applied to `x` and summed by their `weights`.
    Experts { x: Id, rank: Id, weights: Id, with: Experts },
    /// `x + amount`.
    Offset { x: Id, amount: f32 },
    /// `x`, held between `low` and `high`.
    Clamp { x: Id, low: f32, high: f32 },
    /// Each run of `len` values, `count` times over.
    Repeat { x: Id, count: usize, len: usize },
    /// The sum of each `count` consecutive runs of `len` values.
    Sum { x: Id, count: usize, len: usize },
    /// A square of logits, row after row, as a matrix whose rows and columns each sum to about 1.
    Sinkhorn { x: Id, with: Sinkhorn },
    /// Cuts `x` into runs as long as a row of `weight`. Each run is multiplied with its equal share of the rows.
    GroupedLinear { x: Id, weight: Weight },
    /// One row for each block of tokens.
    Pool { x: Id, scores: Option<Id>, with: Pooling },
    /// The blocks of tokens that matter most to `q`. Without `weights`, one for each head, all are 1.
    Select { q: Id, k: Id, weights: Option<Id>, with: Selection },
    /// Causal attention to a few rows. `chosen` is an [`Op::Select`].
    SparseAttention { q: Id, k: Id, v: Option<Id>, pooled: Option<Id>, chosen: Option<Id>, with: SparseAttention },
    /// Some rows of `table`, one after another. The table stays in the file, however large it is.
    LookUp { table: Weight, with: Ngrams },
    /// How often the token's row of `table` holds each whole number below `count`.
    Tally { table: Weight, count: usize },
    /// Cuts `x` into runs as long as a row of `weight`, and multiplies each with all of it.
    LinearEach { x: Id, weight: Weight },
    /// In a [`Draft`](crate::Draft), attention to the keys and values that the model's [`Op::Attention`] `of` saw at its
    /// last token. `with` has the head size and the window of that.
    Recall { q: Id, of: Id, with: Attention },
}

fn is_zero(number: &usize) -> bool {
    *number == 0
}

/// A softmax of each row, plus `epsilon`. Then columns and rows in turn, `2 · iterations − 1` times in all, are each
/// divided by their sum plus `epsilon`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sinkhorn {
    /// Rows in the square.
    pub size: usize,
    /// How often the columns are divided.
    pub iterations: usize,
    /// Keeps the divisions finite.
    pub epsilon: f32,
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Function {
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x · σ(x)`.
    Silu,
    /// GELU by its tanh approximation.
    Gelu,
    /// GELU by its sigmoid approximation, `x · σ(1.702 x)`.
    QuickGelu,
    /// `ln(1 + eˣ)`.
    Softplus,
    /// The hyperbolic tangent.
    Tanh,
    /// `eˣ`.
    Exp,
    /// `|x|`.
    Abs,
    /// `√|x|`, with the sign of `x`.
    Root,
}

/// Turns pairs of values in each head by angles that grow with the token's position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rope {
    /// Values in a head. The first `2 · frequencies.len()` of them turn.
    pub head_size: usize,
    /// Which values form a pair.
    pub pairing: Pairing,
    /// Radians per position, for each pair.
    pub frequencies: Vec<f32>,
    /// A divisor for each frequency.
    pub divisors: Option<Weight>,
    /// A factor on the turned values.
    pub amplitude: f32,
}

/// The two values that form pair `i` of `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pairing {
    /// `i` and `i + n`.
    Halves,
    /// `2i` and `2i + 1`.
    Neighbours,
}

/// Softmax attention. Query head `h` reads key head `h / (heads / kv_heads)`; keys and values have one size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// Values in a head.
    pub head_size: usize,
    /// The factor on the scores.
    pub scale: f32,
    /// How many tokens a query sees, itself included, where not all.
    pub window: Option<usize>,
    /// For each query head, an unscaled score that joins the softmax and has no value.
    pub sinks: Option<Weight>,
}

/// Per value head `h`, with key head `h % key_heads` and a matrix `S` that starts at zero:
/// `S ← exp(log_decay) · S`; `S ← S + beta · k · (v − Sᵀk)ᵀ`; the result is `Sᵀq / √head_size`.
/// First `q` and `k` are divided, per head, by `√(Σ squares + epsilon)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeltaRule {
    /// Values in a head of `q`, `k` and `v`. `log_decay` and `beta` have one value for each value head; or
    /// `log_decay` has `head_size` for each, one for each row of `S`.
    pub head_size: usize,
    /// Keeps the division of `q` and `k` finite.
    pub epsilon: f32,
}

/// Routed experts, each `down · (activation(gate · x) ⊙ up · x)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    /// How many a token uses.
    pub used: usize,
    /// How the chosen experts' weights become factors.
    pub mixing: Mixing,
    /// The function on the gate.
    pub activation: Function,
    /// `[width, hidden, experts]`.
    pub gate: Weight,
    /// `[width, hidden, experts]`.
    pub up: Weight,
    /// `[hidden, width, experts]`.
    pub down: Weight,
    /// Holds the gate to at most this before its activation, and up to within ± this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<f32>,
    /// Added to up, after the limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub up_offset: Option<f32>,
    /// Added to the products of gate, up and down, before all else. Each is `[its rows, experts]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub biases: Option<Box<[Weight; 3]>>,
    /// For each expert, a factor on its result that takes no part in the mixing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scales: Option<Weight>,
}

impl Experts {
    /// Plain SwiGLU experts, mixed by a softmax, of which other kinds change a few fields.
    pub fn swiglu(used: usize, [gate, up, down]: [Weight; 3]) -> Experts {
        let (mixing, activation) = (Mixing::Softmax, Function::Silu);
        Experts { used, mixing, activation, gate, up, down, limit: None, up_offset: None, biases: None, scales: None }
    }
}

/// How the chosen experts' weights become factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixing {
    /// A softmax over the chosen ones.
    Softmax,
    /// Divided by their sum.
    Normalized,
    /// As they are.
    Plain,
}

/// What an op remembers of a sequence. It follows from the op, so a plugin cannot declare it wrongly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Rows that grow with the sequence.
    Rows,
    /// The rows of only this many last tokens.
    Ring(usize),
    /// A block of fixed size, which cannot be rewound.
    Fixed,
}

impl Op {
    /// The results that it reads.
    pub fn inputs(&self) -> Vec<Id> {
        match *self {
            Op::Hidden | Op::Embed { .. } | Op::Constant { .. } | Op::LookUp { .. } | Op::Tally { .. } => vec![],
            Op::Linear { x, .. }
            | Op::RmsNorm { x, .. }
            | Op::Slice { x, .. }
            | Op::Apply { x, .. }
            | Op::Scale { x, .. }
            | Op::Rope { x, .. }
            | Op::Conv { x, .. }
            | Op::Offset { x, .. }
            | Op::Clamp { x, .. }
            | Op::Repeat { x, .. }
            | Op::Sum { x, .. }
            | Op::Sinkhorn { x, .. }
            | Op::GroupedLinear { x, .. }
            | Op::LinearEach { x, .. }
            | Op::Recall { q: x, .. } => vec![x],
            Op::Pool { x, scores, .. } => [x].into_iter().chain(scores).collect(),
            Op::Select { q, k, weights, .. } => [q, k].into_iter().chain(weights).collect(),
            Op::SparseAttention { q, k, v, pooled, chosen, .. } => {
                [q, k].into_iter().chain(v).chain(pooled).chain(chosen).collect()
            }
            Op::Add { a, b } | Op::Mul { a, b } => vec![a, b],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
            Op::DeltaRule { q, k, v, log_decay, beta, .. } => vec![q, k, v, log_decay, beta],
            Op::Experts { x, rank, weights, .. } => vec![x, rank, weights],
        }
    }

    /// What it keeps from token to token.
    pub fn state(&self) -> Option<State> {
        match self {
            Op::Attention { with, .. } => Some(with.window.map_or(State::Rows, State::Ring)),
            Op::SparseAttention { pooled: None, with, .. } => {
                Some(with.attention.window.map_or(State::Rows, State::Ring))
            }
            Op::SparseAttention { .. } | Op::Select { .. } => Some(State::Rows),
            Op::Conv { .. } | Op::DeltaRule { .. } | Op::Pool { .. } | Op::LookUp { .. } => Some(State::Fixed),
            _ => None,
        }
    }
}
