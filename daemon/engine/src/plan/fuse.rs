//! The planner: turns checked ops into steps, by three patterns.
//!
//! 1. An op on one row becomes an expression in the front of each step that reads it.
//! 2. Element-wise arithmetic on a result that nothing else reads moves into the end of the step that makes it.
//! 3. Products with one input share a step.

use hearth_plugin::{Id, Op, Weight};
use hearth_quant::{Activation, Function, Mixing};

use super::check::{Checked, Invalid};
use super::{
    Attention, Binary, Buffer, Conv, DeltaRule, End, Experts, Expr, Lookup, Plan, Pool, Role, Select, Sparse, Stance,
    Step, Term, Vector, View, weights,
};

/// A larger expression is stored, which bounds recursion and repeated work.
const MOST_TERMS: usize = 12;

impl Checked<'_> {
    /// The steps that lead from the result of one cut to that of a later one, or to the logits.
    pub fn plan(&self, from: Id, to: Option<Id>) -> Result<Plan, Invalid> {
        let to = to.unwrap_or(self.ops.len() - 1);
        let mut readers = vec![vec![]; self.ops.len()];
        for id in from + 1..=to {
            self.ops[id].inputs().into_iter().for_each(|input| readers[input].push(id));
        }
        let values = vec![None; self.ops.len()];
        let mut planner = Planner { graph: self, readers, values, steps: vec![], widths: vec![], writers: vec![] };
        let input = planner.result(from, false);
        planner.writers[input] = None;
        (from + 1..=to).try_for_each(|id| planner.add(id)).map_err(Invalid)?;

        let last = planner.expr(to).map_err(Invalid)?;
        let output = match last.term {
            Term::Load { buffer, .. } if planner.widths[buffer] == last.width => buffer,
            _ => planner.store(to, last),
        };
        Ok(Plan { steps: planner.steps, widths: planner.widths, input, output })
    }

    /// Adds to a plan the steps of the ops `ids`, whose other inputs are `known`. Returns the rows of `results`.
    pub(super) fn extend<const N: usize>(
        &self,
        plan: &mut Plan,
        known: &[(Id, Expr)],
        ids: &[Id],
        results: [Id; N],
    ) -> Result<[Expr; N], String> {
        let (mut readers, mut values) = (vec![vec![]; self.ops.len()], vec![None; self.ops.len()]);
        ids.iter().for_each(|&id| self.ops[id].inputs().into_iter().for_each(|input| readers[input].push(id)));
        known.iter().for_each(|(id, expr)| values[*id] = Some(Value { expr: expr.clone(), open: false }));
        let (steps, widths) = (std::mem::take(&mut plan.steps), std::mem::take(&mut plan.widths));
        let mut planner = Planner { graph: self, readers, values, writers: vec![None; widths.len()], steps, widths };
        ids.iter().try_for_each(|&id| planner.add(id))?;
        let results = results.into_iter().map(|id| planner.expr(id)).collect::<Result<Vec<_>, _>>()?;
        (plan.steps, plan.widths) = (planner.steps, planner.widths);
        Ok(results.try_into().expect("one for each"))
    }
}

#[derive(Clone)]
struct Value {
    expr: Expr,
    /// It is the whole result of a step that has an end.
    open: bool,
}

struct Planner<'a> {
    graph: &'a Checked<'a>,
    /// For each op, those that read it.
    readers: Vec<Vec<Id>>,
    values: Vec<Option<Value>>,
    steps: Vec<Step>,
    widths: Vec<usize>,
    /// For each buffer, the step that writes it.
    writers: Vec<Option<usize>>,
}

impl Planner<'_> {
    fn add(&mut self, id: Id) -> Result<(), String> {
        let file = self.graph.file;
        let step = match &self.graph.ops[id] {
            Op::Embed { .. } | Op::Constant { .. } => return Ok(()),
            Op::Linear { .. } if self.values[id].is_some() => return Ok(()),
            Op::Linear { x, .. } => {
                let mut products = vec![];
                for reader in self.readers[*x].clone() {
                    if let Op::Linear { weight, .. } = &self.graph.ops[reader] {
                        products.push((weights::matrix(file, weight)?, self.end(reader)));
                    }
                }
                Step::Products { x: self.expr(*x)?, products }
            }
            Op::Attention { q, k, v, with } => {
                self.attention(id, *q, [self.expr(*k)?, self.expr(*v)?], with, Role::Whole)?
            }
            Op::Recall { q, of, with } => {
                let width = self.graph.recalled_width(*of, with)?;
                let rows = Expr { width, term: Term::Constant(vec![0.0; width].into()) };
                self.attention(id, *q, [rows.clone(), rows], with, Role::Recall)?
            }
            Op::LinearEach { x, weight } => {
                let matrix = weights::repeated(file, weight, self.graph.widths[*x])?;
                Step::Products { x: self.expr(*x)?, products: vec![(matrix, self.end(id))] }
            }
            Op::GroupedLinear { x, weight } => {
                Step::Products { x: self.expr(*x)?, products: vec![(weights::joined(file, weight)?, self.end(id))] }
            }
            Op::Conv { x, taps, gap } => {
                let taps = with_gaps(&weights::vector(file, taps)?, self.graph.widths[id], *gap);
                Step::Conv(Conv { x: self.view(*x)?, taps, end: self.end(id) })
            }
            Op::Pool { x, scores, with } => Step::Pool(Pool {
                x: self.view(*x)?,
                scores: scores.map(|scores| self.view(scores)).transpose()?,
                bias: self.vector(&with.bias)?,
                span: with.span,
                blocks: 1 + usize::from(with.overlap),
                out: self.result(id, false),
            }),
            Op::Select { q, k, weights, with } => Step::Select(Select {
                weights: weights.map(|weights| self.view(weights)).transpose()?,
                q: self.expr(*q)?,
                k: self.expr(*k)?,
                span: with.span,
                count: with.count,
                context: self.graph.context,
                role: Role::Whole,
                out: self.result(id, false),
            }),
            Op::SparseAttention { q, k, v, pooled, chosen, with } => Step::Sparse(Sparse {
                q: self.expr(*q)?,
                k: self.expr(*k)?,
                v: v.map(|v| self.expr(v)).transpose()?,
                pooled: pooled.map(|pooled| self.expr(pooled)).transpose()?,
                chosen: chosen.map(|chosen| self.view(chosen)).transpose()?,
                head_size: with.attention.head_size,
                scale: with.attention.scale,
                window: with.attention.window,
                sinks: self.vector(&with.attention.sinks)?,
                span: with.span,
                role: Role::Whole,
                out: self.result(id, false),
            }),
            op @ (Op::LookUp { .. } | Op::Tally { .. }) => {
                Step::Lookup { lookup: Lookup::new(file, op, self.graph.table.rows)?, out: self.result(id, false) }
            }
            Op::DeltaRule { q, k, v, log_decay, beta, with } => Step::DeltaRule(DeltaRule {
                q: self.view(*q)?,
                k: self.view(*k)?,
                v: self.view(*v)?,
                log_decay: self.view(*log_decay)?,
                beta: self.view(*beta)?,
                head_size: with.head_size,
                epsilon: with.epsilon,
                out: self.result(id, false),
            }),
            Op::Experts { x, rank, weights: factors, with } => Step::Experts(Experts {
                rank: self.view(*rank)?,
                weights: self.view(*factors)?,
                x: self.expr(*x)?,
                used: with.used,
                mixing: mixing(with.mixing),
                scales: self.vector(&with.scales)?,
                activation: Activation {
                    function: function(with.activation),
                    limit: with.limit,
                    up_offset: with.up_offset.unwrap_or(0.0),
                },
                gate: weights::experts(file, with, 0)?,
                up: weights::experts(file, with, 1)?,
                down: weights::experts(file, with, 2)?,
                paged: self.graph.paged,
                end: self.end(id),
            }),
            _ => return self.add_row_op(id),
        };
        self.steps.push(step);
        Ok(())
    }

    fn attention(
        &mut self,
        id: Id,
        q: Id,
        [k, v]: [Expr; 2],
        with: &hearth_plugin::Attention,
        role: Role,
    ) -> Result<Step, String> {
        let &hearth_plugin::Attention { head_size, scale, window, ref sinks } = with;
        // A ring does not grow, so there is little to save.
        let kv = if window.is_some() { hearth_quant::Kv::F16 } else { self.graph.kv };
        let (q, sinks, out) = (self.expr(q)?, self.vector(sinks)?, self.result(id, false));
        Ok(Step::Attention(Attention { q, k, v, head_size, scale, window, sinks, kv, role, out }))
    }

    fn add_row_op(&mut self, id: Id) -> Result<(), String> {
        let inputs = self.graph.ops[id].inputs();
        let mut operands = inputs.iter().map(|&input| self.expr(input)).collect::<Result<Vec<_>, _>>()?;

        if let Some((place, buffer)) = self.absorbing_end(id, &operands) {
            let value = operands[place].clone();
            operands[place] = self.end_of(buffer).value.clone();
            self.end_of(buffer).value = self.row_expr(id, operands)?;
            self.values[id] = Some(Value { expr: value, open: true });
            return Ok(());
        }

        let expr = self.row_expr(id, operands)?;
        let feeds_row_op = self.readers[id].iter().any(|&reader| is_row_op(&self.graph.ops[reader]));
        let is_copy = matches!(&expr.term, Term::Load { .. } | Term::Slice { .. }) && expr.terms() <= 2;
        // Each block of a step's kernel computes its whole front.
        let is_costly = !feeds_row_op && expr.has_sum() && expr.terms() > 4;
        // Stored here, a ranking does not come between the experts and a shared expert that can run beside them.
        let routes = |&reader: &Id| match self.graph.ops[reader] {
            Op::Experts { rank, weights, .. } => id == rank || id == weights,
            _ => false,
        };
        let is_needed = !matches!(expr.term, Term::Load { .. }) && self.readers[id].iter().any(routes);
        let is_shared = self.readers[id].len() > 1 && feeds_row_op && !is_copy;
        if expr.terms() > MOST_TERMS || is_shared || is_costly || is_needed {
            self.store(id, expr);
        } else {
            self.values[id] = Some(Value { expr, open: false });
        }
        Ok(())
    }

    /// The operand of an element-wise op whose step can compute that op too, and its buffer.
    fn absorbing_end(&mut self, id: Id, operands: &[Expr]) -> Option<(usize, Buffer)> {
        let op = &self.graph.ops[id];
        if !matches!(
            op,
            Op::Apply { .. }
                | Op::Scale { .. }
                | Op::Offset { .. }
                | Op::Clamp { .. }
                | Op::Add { .. }
                | Op::Mul { .. }
        ) {
            return None;
        }
        let (place, buffer) = op.inputs().into_iter().enumerate().find_map(|(place, input)| {
            let Some(Value { expr, open: true }) = &self.values[input] else { return None };
            let buffer = expr.reads()[0];
            let ready = |other: &Expr| {
                other.is_pointwise() && other.reads().iter().all(|&read| self.writers[read] < self.writers[buffer])
            };
            let others_ready = operands.iter().enumerate().all(|(index, other)| index == place || ready(other));
            let sole = self.readers[input].len() == 1 && expr.width == self.graph.widths[id];
            (sole && others_ready).then_some((place, buffer))
        })?;
        (self.end_of(buffer).value.terms() <= MOST_TERMS).then_some((place, buffer))
    }

    fn row_expr(&self, id: Id, operands: Vec<Expr>) -> Result<Expr, String> {
        let width = self.graph.widths[id];
        let mut operands = operands.into_iter().map(Box::new);
        let mut next = || operands.next().expect("one operand for each input");
        let x = next();
        let term = match self.graph.ops[id] {
            Op::RmsNorm { size, epsilon, ref weight, .. } => match self.vector(weight)? {
                Some(weight) if weight.len() > size => Term::Binary {
                    a: Box::new(Expr { width, term: Term::RmsNorm { x, size, epsilon, weight: None } }),
                    b: Box::new(Expr { width, term: Term::Constant(weight) }),
                    op: Binary::Mul,
                },
                weight => Term::RmsNorm { x, size, epsilon, weight },
            },
            Op::Slice { start, len, period, .. } => match x.term {
                Term::Load { buffer, start: first } if period == x.width => Term::Load { buffer, start: first + start },
                Term::Constant(values) => {
                    Term::Constant(values.chunks(period).flat_map(|run| &run[start..][..len]).copied().collect())
                }
                _ => Term::Slice { x, start, len, period },
            },
            Op::Apply { function: named, .. } => Term::Apply { x, function: function(named) },
            Op::Scale { factor, .. } => Term::Scale { x, factor },
            Op::Add { .. } => Term::Binary { a: x, b: next(), op: Binary::Add },
            Op::Mul { .. } => Term::Binary { a: x, b: next(), op: Binary::Mul },
            Op::Offset { amount, .. } => Term::Offset { x, amount },
            Op::Clamp { low, high, .. } => Term::Clamp { x, low, high },
            Op::Repeat { count, len, .. } => Term::Repeat { x, count, len },
            Op::Sum { count, len, .. } => Term::Sum { x, count, len },
            Op::Sinkhorn { with, .. } => Term::Sinkhorn { x, with },
            Op::Rope { ref with, lag, .. } => {
                let frequencies = match self.vector(&with.divisors)? {
                    Some(divisors) => with.frequencies.iter().zip(&*divisors).map(|(f, divisor)| f / divisor).collect(),
                    None => with.frequencies.as_slice().into(),
                };
                Term::Rope {
                    x,
                    head_size: with.head_size,
                    pairing: with.pairing,
                    frequencies,
                    amplitude: with.amplitude,
                    lag: lag as isize - isize::from(self.graph.stance == Stance::Behind),
                }
            }
            _ => unreachable!("not an op on one row"),
        };
        Ok(Expr { width, term })
    }

    fn expr(&self, id: Id) -> Result<Expr, String> {
        match (&self.values[id], &self.graph.ops[id]) {
            (Some(value), _) => Ok(value.expr.clone()),
            (None, Op::Constant { weight }) => {
                let term = Term::Constant(weights::vector(self.graph.file, weight)?);
                Ok(Expr { width: self.graph.widths[id], term })
            }
            (None, _) => unreachable!("only the residual crosses a cut"),
        }
    }

    fn view(&mut self, id: Id) -> Result<View, String> {
        Ok(match self.expr(id)? {
            Expr { width, term: Term::Load { buffer, start } } => View { buffer, start, width },
            expr => View { width: expr.width, start: 0, buffer: self.store(id, expr) },
        })
    }

    fn vector(&self, weight: &Option<Weight>) -> Result<Option<Vector>, String> {
        weight.as_ref().map(|weight| weights::vector(self.graph.file, weight)).transpose()
    }

    fn store(&mut self, id: Id, value: Expr) -> Buffer {
        let out = self.result(id, false);
        self.steps.push(Step::Store { value, out });
        out
    }

    /// A buffer for the op's result, which the next step writes.
    fn result(&mut self, id: Id, open: bool) -> Buffer {
        let (buffer, width) = (self.widths.len(), self.graph.widths[id]);
        self.widths.push(width);
        self.writers.push(Some(self.steps.len()));
        self.values[id] = Some(Value { expr: Expr { width, term: Term::Load { buffer, start: 0 } }, open });
        buffer
    }

    fn end(&mut self, id: Id) -> End {
        End { value: Expr { width: self.graph.widths[id], term: Term::Result }, out: self.result(id, true) }
    }

    fn end_of(&mut self, buffer: Buffer) -> &mut End {
        let end = self.writers[buffer].and_then(|step| match &mut self.steps[step] {
            Step::Products { products, .. } => products.iter_mut().map(|(_, end)| end).find(|end| end.out == buffer),
            Step::Conv(Conv { end, .. }) | Step::Experts(Experts { end, .. }) => Some(end),
            _ => None,
        });
        end.expect("an open value comes from a step with an end")
    }
}

fn is_row_op(op: &Op) -> bool {
    let is_product = matches!(op, Op::Linear { .. } | Op::GroupedLinear { .. } | Op::LinearEach { .. });
    op.state().is_none() && !is_product && !matches!(op, Op::Experts { .. } | Op::Recall { .. })
}

/// Each channel's taps, with zeros for the tokens between them.
fn with_gaps(taps: &[f32], channels: usize, gap: usize) -> Vector {
    let own = taps.chunks(taps.len() / channels);
    let tap = |own: &[f32], at: usize| if at.is_multiple_of(gap + 1) { own[at / (gap + 1)] } else { 0.0 };
    own.flat_map(|own| (0..own.len() * (gap + 1) - gap).map(move |at| tap(own, at))).collect()
}

fn function(function: hearth_plugin::Function) -> Function {
    match function {
        hearth_plugin::Function::Sigmoid => Function::Sigmoid,
        hearth_plugin::Function::Silu => Function::Silu,
        hearth_plugin::Function::Gelu => Function::Gelu,
        hearth_plugin::Function::QuickGelu => Function::QuickGelu,
        hearth_plugin::Function::Softplus => Function::Softplus,
        hearth_plugin::Function::Tanh => Function::Tanh,
        hearth_plugin::Function::Exp => Function::Exp,
        hearth_plugin::Function::Abs => Function::Abs,
        hearth_plugin::Function::Root => Function::Root,
    }
}

fn mixing(mixing: hearth_plugin::Mixing) -> Mixing {
    match mixing {
        hearth_plugin::Mixing::Softmax => Mixing::Softmax,
        hearth_plugin::Mixing::Normalized => Mixing::Normalized,
        hearth_plugin::Mixing::Plain => Mixing::Plain,
    }
}
