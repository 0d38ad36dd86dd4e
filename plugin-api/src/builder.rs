//! Writes a [`Graph`] as ordinary expressions. The daemon checks all shapes when it loads the result.

use std::cell::RefCell;
use std::ops::{Add, Mul};

use crate::{
    Attention, DeltaRule, Draft, Experts, Function, Graph, Id, Ngrams, Op, Pooling, Rope, Selection, Sinkhorn,
    SparseAttention, Weight,
};

/// Collects ops in the order in which they are written.
#[derive(Default)]
pub struct Builder {
    ops: RefCell<Vec<Op>>,
}

/// An op's result. `+` and `*` work between values, and with a number.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    builder: &'g Builder,
    id: Id,
}

impl Builder {
    /// The token's row of `table`. A graph begins with it.
    pub fn embed(&self, table: Weight) -> Value<'_> {
        self.push(Op::Embed { table })
    }

    /// See [`Op::Hidden`]. A draft has it next after the embedding.
    pub fn hidden(&self) -> Value<'_> {
        self.push(Op::Hidden)
    }

    /// All values of `weight`, the same for every token.
    pub fn constant(&self, weight: Weight) -> Value<'_> {
        self.push(Op::Constant { weight })
    }

    /// See [`Op::LookUp`].
    pub fn look_up(&self, table: Weight, with: Ngrams) -> Value<'_> {
        self.push(Op::LookUp { table, with })
    }

    /// See [`Op::Tally`].
    pub fn tally(&self, table: Weight, count: usize) -> Value<'_> {
        self.push(Op::Tally { table, count })
    }

    /// The graph that ends in `logits`; see [`Graph`] for the other two.
    pub fn finish(&self, logits: Value, context: usize, ignored: Vec<String>) -> Graph {
        Graph { ops: self.ops.borrow()[..=logits.id].to_vec(), context, ignored, draft: None }
    }

    /// The draft that ends in `logits`; see [`Draft`] for the other two.
    pub fn finish_draft(&self, hidden: Id, carry: Value, logits: Value) -> Draft {
        Draft { ops: self.ops.borrow()[..=logits.id].to_vec(), hidden, carry: carry.id }
    }

    fn push(&self, op: Op) -> Value<'_> {
        let mut ops = self.ops.borrow_mut();
        ops.push(op);
        Value { builder: self, id: ops.len() - 1 }
    }
}

impl<'g> Value<'g> {
    /// See [`Op::Linear`].
    pub fn linear(self, weight: Weight) -> Self {
        self.builder.push(Op::Linear { x: self.id, weight })
    }

    /// See [`Op::GroupedLinear`].
    pub fn grouped_linear(self, weight: Weight) -> Self {
        self.builder.push(Op::GroupedLinear { x: self.id, weight })
    }

    /// See [`Op::LinearEach`].
    pub fn linear_each(self, weight: Weight) -> Self {
        self.builder.push(Op::LinearEach { x: self.id, weight })
    }

    /// See [`Op::Clamp`].
    pub fn clamp(self, low: f32, high: f32) -> Self {
        self.builder.push(Op::Clamp { x: self.id, low, high })
    }

    /// See [`Op::Repeat`].
    pub fn repeat(self, count: usize, len: usize) -> Self {
        self.builder.push(Op::Repeat { x: self.id, count, len })
    }

    /// See [`Op::Sum`].
    pub fn sum(self, count: usize, len: usize) -> Self {
        self.builder.push(Op::Sum { x: self.id, count, len })
    }

    /// See [`Op::Sinkhorn`].
    pub fn sinkhorn(self, with: Sinkhorn) -> Self {
        self.builder.push(Op::Sinkhorn { x: self.id, with })
    }

    /// See [`Op::RmsNorm`].
    pub fn rms_norm(self, size: usize, weight: impl Into<Option<Weight>>, epsilon: f32) -> Self {
        self.builder.push(Op::RmsNorm { x: self.id, size, epsilon, weight: weight.into() })
    }

    /// The values in `range` of each run of `period`.
    pub fn slice(self, range: std::ops::Range<usize>, period: usize) -> Self {
        self.builder.push(Op::Slice { x: self.id, start: range.start, len: range.len(), period })
    }

    /// See [`Op::Apply`].
    pub fn apply(self, function: Function) -> Self {
        self.builder.push(Op::Apply { x: self.id, function })
    }

    /// Adds `bias`, where there is one.
    pub fn bias(self, bias: impl Into<Option<Weight>>) -> Self {
        bias.into().map_or(self, |bias| self + self.builder.constant(bias))
    }

    /// See [`Rope`].
    pub fn rope(self, with: Rope) -> Self {
        self.rope_behind(with, 0)
    }

    /// The same at the position `lag` before the token's.
    pub fn rope_behind(self, with: Rope, lag: usize) -> Self {
        self.builder.push(Op::Rope { x: self.id, with, lag })
    }

    /// Attends with these queries; see [`Attention`].
    pub fn attend(self, k: Self, v: Self, with: Attention) -> Self {
        self.builder.push(Op::Attention { q: self.id, k: k.id, v: v.id, with })
    }

    /// Attends with these queries; see [`Op::Recall`].
    pub fn recall(self, of: Id, with: Attention) -> Self {
        self.builder.push(Op::Recall { q: self.id, of, with })
    }

    /// See [`Pooling`].
    pub fn pool(self, scores: impl Into<Option<Self>>, with: Pooling) -> Self {
        self.builder.push(Op::Pool { x: self.id, scores: id_of(scores), with })
    }

    /// Chooses blocks with these queries; see [`Selection`].
    pub fn select(self, k: Self, weights: impl Into<Option<Self>>, with: Selection) -> Self {
        self.builder.push(Op::Select { q: self.id, k: k.id, weights: id_of(weights), with })
    }

    /// Attends to the tokens of the chosen blocks; see [`SparseAttention`].
    pub fn attend_blocks(self, k: Self, v: impl Into<Option<Self>>, chosen: Self, with: SparseAttention) -> Self {
        let (q, k, v, chosen) = (self.id, k.id, id_of(v), Some(chosen.id));
        self.builder.push(Op::SparseAttention { q, k, v, pooled: None, chosen, with })
    }

    /// Attends to a window of `rows` and to any `pooled` ones; see [`SparseAttention`].
    pub fn attend_pooled(self, rows: Self, pooled: Option<Self>, chosen: Option<Self>, with: SparseAttention) -> Self {
        let (pooled, chosen) = (id_of(pooled), id_of(chosen));
        self.builder.push(Op::SparseAttention { q: self.id, k: rows.id, v: None, pooled, chosen, with })
    }

    /// See [`Op::Conv`].
    pub fn conv(self, taps: Weight) -> Self {
        self.dilated_conv(taps, 1)
    }

    /// The same with a tap on every `dilation`-th token.
    pub fn dilated_conv(self, taps: Weight, dilation: usize) -> Self {
        self.builder.push(Op::Conv { x: self.id, taps, gap: dilation.saturating_sub(1) })
    }

    /// Queries the recurrent matrix; see [`DeltaRule`].
    pub fn delta_rule(self, k: Self, v: Self, log_decay: Self, beta: Self, with: DeltaRule) -> Self {
        self.builder.push(Op::DeltaRule { q: self.id, k: k.id, v: v.id, log_decay: log_decay.id, beta: beta.id, with })
    }

    /// See [`Op::Experts`].
    pub fn experts(self, rank: Self, weights: Self, with: Experts) -> Self {
        self.builder.push(Op::Experts { x: self.id, rank: rank.id, weights: weights.id, with })
    }

    pub(crate) fn builder(self) -> &'g Builder {
        self.builder
    }
}

fn id_of<'g>(value: impl Into<Option<Value<'g>>>) -> Option<Id> {
    value.into().map(|value| value.id)
}

impl Add<f32> for Value<'_> {
    type Output = Self;

    fn add(self, amount: f32) -> Self {
        self.builder.push(Op::Offset { x: self.id, amount })
    }
}

impl Add for Value<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.builder.push(Op::Add { a: self.id, b: other.id })
    }
}

impl Mul for Value<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.builder.push(Op::Mul { a: self.id, b: other.id })
    }
}

impl Mul<f32> for Value<'_> {
    type Output = Self;

    fn mul(self, factor: f32) -> Self {
        if factor == 1.0 { self } else { self.builder.push(Op::Scale { x: self.id, factor }) }
    }
}
