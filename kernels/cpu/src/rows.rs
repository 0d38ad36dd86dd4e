//! Arithmetic on one row, in place, on the calling thread.

use std::f32::consts::LOG2_E;

use hearth_quant::{Activation, Function};

use crate::Level;
use crate::panel::{F32, Float};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// Replaces each vector `$x` of a row, given the vectors at the same place in other rows.
macro_rules! update {
    ($V:ty, $x:ident in $row:expr $(, $other:ident in $others:expr)* => $value:expr) => {{
        let row: &mut [f32] = $row;
        $(let $other: &[f32] = &$others[..row.len()];)*
        let whole = row.len() / <$V>::LANES * <$V>::LANES;
        for at in (0..whole).step_by(<$V>::LANES) {
            let $x = <$V>::load(&row[at..]);
            $(let $other = <$V>::load(&$other[at..]);)*
            $value.store(&mut row[at..]);
        }
        if whole < row.len() {
            let $x = $crate::rows::load_some::<$V>(&row[whole..]);
            $(let $other = $crate::rows::load_some::<$V>(&$other[whole..]);)*
            $crate::rows::store_some($value, &mut row[whole..]);
        }
    }};
}
pub(crate) use update;

#[inline(always)]
pub(crate) fn load_some<V: Vector>(from: &[f32]) -> V {
    F32::load_some(bytemuck::cast_slice(from))
}

/// Stores to fewer values than a vector has.
#[inline(always)]
pub(crate) fn store_some<V: Vector>(vector: V, to: &mut [f32]) {
    let mut all = [0.0; MAX_LANES];
    vector.store(&mut all);
    to.copy_from_slice(&all[..to.len()]);
}

/// The dot product of `a` and the start of `b`.
#[inline(always)]
pub(crate) fn dot<V: Vector>(a: &[f32], b: &[f32]) -> f32 {
    let (a, b) = (a.chunks_exact(2 * V::LANES), b[..a.len()].chunks_exact(2 * V::LANES));
    let (mut even, mut odd) = (V::zero(), V::zero());
    for (a, b) in a.remainder().chunks(V::LANES).zip(b.remainder().chunks(V::LANES)) {
        even = load_some::<V>(a).fma(load_some(b), even);
    }
    for (a, b) in a.zip(b) {
        even = V::load(a).fma(V::load(b), even);
        odd = V::load(&a[V::LANES..]).fma(V::load(&b[V::LANES..]), odd);
    }
    even.add(odd).sum()
}

/// `top · σ(slope · x)`.
#[inline(always)]
fn logistic<V: Vector>(top: V, x: V, slope: f32) -> V {
    top.div(x.mul(V::splat(-slope * LOG2_E)).exp2().add(V::splat(1.0)))
}

#[inline(always)]
fn apply<V: Vector>(function: Function, row: &mut [f32]) {
    let one = V::splat(1.0);
    match function {
        Function::Sigmoid => update!(V, x in row => logistic(one, x, 1.0)),
        Function::Silu => update!(V, x in row => logistic(x, x, 1.0)),
        // (1 + tanh y) / 2 = σ(2y), and the slope is 2√(2/π).
        Function::Gelu => update!(V, x in row => logistic(x, x.mul(x).fma(V::splat(0.044715), one).mul(x), 1.595_769)),
        Function::QuickGelu => update!(V, x in row => logistic(x, x, 1.702)),
        Function::Tanh => update!(V, x in row => logistic(V::splat(2.0), x, 2.0).sub(one)),
        Function::Exp => update!(V, x in row => x.mul(V::splat(LOG2_E)).exp2()),
        Function::Abs => row.iter_mut().for_each(|x| *x = x.abs()),
        Function::Root => row.iter_mut().for_each(|x| *x = x.abs().sqrt().copysign(*x)),
        // Models take it of a few values for each token.
        Function::Softplus => row.iter_mut().for_each(|x| *x = x.max(0.0) + (-x.abs()).exp().ln_1p()),
    }
}

impl Level {
    /// `function(row)`.
    pub fn apply(self, row: &mut [f32], function: Function) {
        dispatch!(self, V => apply::<V>(function, row));
    }

    /// Replaces `gates` by the hidden values.
    pub(crate) fn activate(self, gates: &mut [f32], ups: &[f32], activation: Activation) {
        dispatch!(self, V => {
            let limit = activation.limit.unwrap_or(f32::INFINITY);
            let [low, high, offset] = [V::splat(-limit), V::splat(limit), V::splat(activation.up_offset)];
            if activation.limit.is_some() {
                update!(V, gate in gates => high.min(gate));
            }
            self.apply(gates, activation.function);
            update!(V, gate in gates, up in ups => gate.mul(high.min(low.max(up)).add(offset)));
        });
    }

    /// `factor · row`.
    pub fn scale(self, row: &mut [f32], factor: f32) {
        dispatch!(self, V => update!(V, x in row => x.mul(V::splat(factor))));
    }

    /// `row`, held between `low` and `high`.
    pub fn clamp(self, row: &mut [f32], low: f32, high: f32) {
        dispatch!(self, V => update!(V, x in row => V::splat(high).min(V::splat(low).max(x))));
    }

    /// Writes the sum of each `count` consecutive runs of `len` values to `out`.
    pub fn sum_runs(self, row: &[f32], count: usize, len: usize, out: &mut [f32]) {
        for (runs, out) in row.chunks(count * len).zip(out.chunks_mut(len)) {
            if let [sum] = out {
                *sum = runs.iter().sum();
            } else {
                out.copy_from_slice(&runs[..len]);
                runs[len..].chunks(len).for_each(|run| self.add(out, run));
            }
        }
    }

    /// `row + other`. Where `other` is narrower, each of its values serves an equal run.
    pub fn add(self, row: &mut [f32], other: &[f32]) {
        dispatch!(self, V => combine::<V, false>(row, other));
    }

    /// `row ⊙ other`, with `other` spread as for [`Level::add`].
    pub fn mul(self, row: &mut [f32], other: &[f32]) {
        dispatch!(self, V => combine::<V, true>(row, other));
    }

    /// `row + a ⊙ b`.
    pub fn add_product(self, row: &mut [f32], a: &[f32], b: &[f32]) {
        dispatch!(self, V => update!(V, x in row, a in a, b in b => a.fma(b, x)));
    }

    /// `x / √(mean(x²) + epsilon)` over each run of `size` values, times the `size` values of `weight`.
    pub fn rms_norm(self, row: &mut [f32], size: usize, epsilon: f32, weight: Option<&[f32]>) {
        dispatch!(self, V => for run in row.chunks_exact_mut(size) {
            let factor = V::splat((dot::<V>(run, run) / size as f32 + epsilon).sqrt().recip());
            match weight {
                Some(weight) => update!(V, x in run, weight in weight => x.mul(factor).mul(weight)),
                None => update!(V, x in run => x.mul(factor)),
            }
        });
    }

    /// Turns the first `n` pairs of each head, given `n` cosines and then `n` sines. Pair `i` is the values `i` and
    /// `i + n`, or with `neighbours` `2i` and `2i + 1`.
    pub fn rotate(self, row: &mut [f32], head_size: usize, turns: &[f32], neighbours: bool) {
        let (cosines, sines) = turns.split_at(turns.len() / 2);
        let turn =
            |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        dispatch!(self, _V => for head in row.chunks_exact_mut(head_size) {
            let turns = cosines.iter().zip(sines);
            if neighbours {
                head.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], by)| turn(a, b, by));
            } else {
                let (low, high) = head.split_at_mut(sines.len());
                low.iter_mut().zip(high).zip(turns).for_each(|((a, b), by)| turn(a, b, by));
            }
        });
    }
}

/// Takes a softmax of each of a square's rows of `size`, and adds `epsilon`. Then divides columns and rows in turn by
/// their sum plus `epsilon`, the columns `iterations` times and the rows once less.
pub fn sinkhorn(square: &mut [f32], size: usize, iterations: usize, epsilon: f32) {
    for row in square.chunks_mut(size) {
        let top = row.iter().copied().fold(f32::MIN, f32::max);
        let sum: f32 = row.iter().map(|x| (x - top).exp()).sum();
        row.iter_mut().for_each(|x| *x = (*x - top).exp() / sum + epsilon);
    }
    for [apart, step] in [[1, size], [size, 1]].into_iter().cycle().take(2 * iterations - 1) {
        for line in 0..size {
            let places = (0..size).map(|i| line * apart + i * step);
            let sum = places.clone().map(|at| square[at]).sum::<f32>() + epsilon;
            places.for_each(|at| square[at] /= sum);
        }
    }
}

#[inline(always)]
fn combine<V: Vector, const MUL: bool>(row: &mut [f32], other: &[f32]) {
    if other.len() == row.len() {
        return update!(V, a in row, b in other => if MUL { a.mul(b) } else { a.add(b) });
    }
    for (run, &b) in row.chunks_exact_mut(row.len() / other.len()).zip(other) {
        update!(V, a in run => if MUL { a.mul(V::splat(b)) } else { a.add(V::splat(b)) });
    }
}
