//! Evaluates expressions, one token's row at a time.

use hearth_cpu::{Level, Pool, Scratch, with_scratch};
use hearth_plugin::Pairing;

use crate::plan::{Binary, Buffer, End, Expr, Plan, Step, Term, Vector, View};
use crate::state::Part;

/// Some of the buffers' values, and the place of the first among all.
pub type Stretch<'a> = (usize, &'a [f32]);

/// What a step can read.
pub struct Rows<'a> {
    pub level: Level,
    pub tokens: usize,
    pub offsets: &'a [usize],
    pub widths: &'a [usize],
    /// All but the buffers that the step writes.
    pub rest: Vec<Stretch<'a>>,
    pub turns: &'a Turns,
}

impl<'a> Rows<'a> {
    fn buffer(&self, buffer: Buffer) -> &'a [f32] {
        let start = self.tokens * self.offsets[buffer];
        let (first, values) = self.rest[self.rest.partition_point(|stretch| stretch.0 <= start) - 1];
        &values[start - first..][..self.tokens * self.widths[buffer]]
    }

    pub fn view(&self, view: View, token: usize) -> &'a [f32] {
        &self.buffer(view.buffer)[token * self.widths[view.buffer] + view.start..][..view.width]
    }

    /// An expression's rows for all tokens, computed into `scratch` unless they are a buffer.
    pub fn all(&self, pool: &Pool, expr: &Expr, scratch: &'a mut Scratch) -> &'a [f32] {
        match expr.term {
            Term::Load { buffer, .. } if self.widths[buffer] == expr.width => self.buffer(buffer),
            _ => {
                let out = scratch.take(self.tokens * expr.width);
                self.store(pool, expr, out);
                out
            }
        }
    }

    pub fn store(&self, pool: &Pool, expr: &Expr, out: &mut [f32]) {
        pool.rows(out, expr.width, &|token, row| self.evaluate(expr, token, &[], row));
    }

    /// Replaces a step's results with what its end makes of them.
    pub fn finish(&self, pool: &Pool, end: &End, out: &mut [f32]) {
        if !matches!(end.value.term, Term::Result) {
            pool.rows(out, end.value.width, &|token, row| {
                with_scratch(row.len(), |result| {
                    result.copy_from_slice(row);
                    self.evaluate(&end.value, token, result, row);
                });
            });
        }
    }

    pub fn evaluate(&self, expr: &Expr, token: usize, result: &[f32], out: &mut [f32]) {
        let level = self.level;
        match &expr.term {
            Term::Load { .. } | Term::Result | Term::Constant(_) => {
                self.lend(expr, token, result, |row| out.copy_from_slice(row));
            }
            Term::Slice { x, start, len, period } => self.lend(x, token, result, |row| {
                for (to, from) in out.chunks_mut(*len).zip(row.chunks(*period)) {
                    to.copy_from_slice(&from[*start..][..*len]);
                }
            }),
            Term::RmsNorm { x, size, epsilon, weight } => {
                self.evaluate(x, token, result, out);
                level.rms_norm(out, *size, *epsilon, weight.as_deref());
            }
            Term::Apply { x, function } => {
                self.evaluate(x, token, result, out);
                level.apply(out, *function);
            }
            Term::Scale { x, factor } => {
                self.evaluate(x, token, result, out);
                level.scale(out, *factor);
            }
            Term::Binary { a, b, op } => {
                self.evaluate(a, token, result, out);
                self.lend(b, token, result, |b| match op {
                    Binary::Add => level.add(out, b),
                    Binary::Mul => level.mul(out, b),
                });
            }
            Term::Offset { x, amount } => {
                self.evaluate(x, token, result, out);
                level.add(out, &[*amount]);
            }
            Term::Clamp { x, low, high } => {
                self.evaluate(x, token, result, out);
                level.clamp(out, *low, *high);
            }
            Term::Repeat { x, count, len } => self.lend(x, token, result, |row| {
                for (index, to) in out.chunks_mut(*len).enumerate() {
                    to.copy_from_slice(&row[index / count * len..][..*len]);
                }
            }),
            Term::Sum { x, count, len } => self.lend(x, token, result, |row| level.sum_runs(row, *count, *len, out)),
            Term::Sinkhorn { x, with } => {
                self.evaluate(x, token, result, out);
                hearth_cpu::sinkhorn(out, with.size, with.iterations, with.epsilon);
            }
            Term::Rope { x, head_size, pairing, frequencies, amplitude, lag } => {
                self.evaluate(x, token, result, out);
                let turns = self.turns.get(frequencies, (amplitude.to_bits(), *lag), token);
                level.rotate(out, *head_size, turns, *pairing == Pairing::Neighbours);
            }
        }
    }

    /// Shows `work` an expression's row, without a copy where it is already in memory.
    pub fn lend(&self, expr: &Expr, token: usize, result: &[f32], work: impl FnOnce(&[f32])) {
        match &expr.term {
            &Term::Load { buffer, start } => work(self.view(View { buffer, start, width: expr.width }, token)),
            Term::Result => work(result),
            Term::Constant(values) => work(values),
            _ => with_scratch(expr.width, |row| {
                self.evaluate(expr, token, result, row);
                work(row);
            }),
        }
    }
}

/// The cosines and sines for the tokens of a step, which all layers with the same rotation share.
pub struct Turns(Vec<Table>);

/// The bits of a rotation's amplitude, and its lag.
type Variant = (u32, isize);

struct Table {
    frequencies: Vector,
    variant: Variant,
    rows: Vec<f32>,
}

impl Turns {
    pub fn new(plan: &Plan) -> Turns {
        let (mut turns, mut exprs) = (Turns(vec![]), plan.steps.iter().flat_map(Step::exprs).collect::<Vec<_>>());
        while let Some(expr) = exprs.pop() {
            exprs.extend(expr.operands());
            if let Term::Rope { frequencies, amplitude, lag, .. } = &expr.term
                && let variant = (amplitude.to_bits(), *lag)
                && turns.find(frequencies, variant).is_none()
            {
                turns.0.push(Table { frequencies: frequencies.clone(), variant, rows: vec![] });
            }
        }
        turns
    }

    pub fn fill(&mut self, pool: &Pool, parts: &[Part]) {
        let positions: Vec<_> = parts.iter().flat_map(|part| part.start..part.start + part.tokens.len()).collect();
        for Table { frequencies, variant, rows } in &mut self.0 {
            let (pairs, amplitude, lag) = (frequencies.len(), f32::from_bits(variant.0), variant.1 as f32);
            rows.resize(positions.len() * 2 * pairs, 0.0);
            pool.rows(rows, 2 * pairs, &|token, row| {
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) = ((positions[token] as f32 - lag) * frequency).sin_cos();
                    (row[pair], row[pairs + pair]) = (cos * amplitude, sin * amplitude);
                }
            });
        }
    }

    fn find(&self, frequencies: &[f32], variant: Variant) -> Option<&Table> {
        let bits = bytemuck::cast_slice::<f32, u32>;
        self.0.iter().find(|it| it.variant == variant && bits(&it.frequencies) == bits(frequencies))
    }

    fn get(&self, frequencies: &[f32], variant: Variant, token: usize) -> &[f32] {
        let table = self.find(frequencies, variant).expect("each of the plan's rotations has a table");
        &table.rows[token * 2 * frequencies.len()..][..2 * frequencies.len()]
    }
}
