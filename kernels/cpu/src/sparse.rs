//! Softmax attention in which each token has its own list of `f16` rows, which all its heads see.
//!
//! A piece of work takes one token's heads for one key head, and where that makes too few pieces, only a stretch of
//! the list. The queries are transposed once, so that scores and their softmax run across the heads.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hearth_quant::Heads;

use crate::memory::prefetch_far;
use crate::panel::{self, F16, F32, Panels, ROWS, Strip, WIDTH};
use crate::product::piece;
use crate::rows::update;
use crate::simd::{Vector, dispatch};
use crate::{Kernels, Level, with_scratch};

/// Rows that are gathered at a time.
const KEYS: usize = 96;
/// Pieces that are enough for any number of threads. It is fixed because cutting a list changes the rounding.
const PIECES: usize = 32;

/// Gives a token's row by its place in that token's list: each head's key, and then each head's value if they differ.
pub type Lists<'a> = dyn Fn(usize, usize) -> &'a [u16] + Sync + 'a;

impl Kernels {
    /// Attends with each row of `q` to as many rows as `counts` gives it. Heads are multiples of 32 values, and the
    /// window is the lists' concern.
    pub fn attend_lists(&mut self, with: &Heads, q: &[f32], counts: &[usize], lists: &Lists, out: &mut [f32]) {
        let (pool, level, group) = (&*self.pool, self.pool.level(), with.heads / with.kv_heads);
        let (width, units) = (group * with.size, counts.len() * with.kv_heads);
        let longest = counts.iter().max().map_or(1, |count| count.div_ceil(KEYS));
        let stretch = longest.div_ceil(PIECES.div_ceil(units)) * KEYS;
        let stretches = (longest * KEYS).div_ceil(stretch);
        let scan = |unit: usize, index: usize, out: &mut [f32], logs: &mut [f32]| {
            let (token, head) = (unit / with.kv_heads, unit % with.kv_heads);
            let sinks = with.sinks.filter(|_| index == 0).map(|sinks| &sinks[head * group..][..group]);
            let scan = Scan { with, head, sinks, q: &q[unit * width..][..width], row: &|place| lists(token, place) };
            with_scratch(scan.room(), |room| {
                dispatch!(level, V => scan.run::<V>(piece(index, stretch, counts[token]), room, out, logs));
            });
        };
        if stretches == 1 {
            return pool.rows(out, width, &|unit, out| with_scratch(group, |logs| scan(unit, 0, out, logs)));
        }
        let record = width + group;
        let records: &mut [f32] = self.between.take(units * stretches * record);
        pool.rows(records, record, &|index, record| {
            let (out, logs) = record.split_at_mut(width);
            scan(index / stretches, index % stretches, out, logs);
        });
        pool.rows(out, with.size, &|index, out| {
            let (head, own) = (index % group, records[index / group * stretches * record..].chunks(record));
            let own = own.take(stretches).map(|record| (record[width + head], &record[head * with.size..]));
            let peak = own.clone().fold(f32::MIN, |peak, (log, _)| peak.max(log));
            let total: f32 = own.clone().map(|(log, _)| (log - peak).exp2()).sum();
            out.fill(0.0);
            dispatch!(level, V => for (log, values) in own.clone() {
                let factor = V::splat((log - peak).exp2() / total);
                update!(V, sum in out, value in values => value.fma(factor, sum));
            });
        });
    }
}

impl Level {
    /// Stores a multiple of 16 values as `f16`, held to its range.
    pub fn store_halves(self, row: &[f32], to: &mut [u16]) {
        dispatch!(self, V => for at in (0..row.len()).step_by(V::LANES) {
            V::splat(65504.0).min(V::splat(-65504.0).max(V::load(&row[at..]))).store_f16(&mut to[at..]);
        });
    }
}

/// The heads of one token that read one key head.
struct Scan<'a> {
    with: &'a Heads<'a>,
    head: usize,
    sinks: Option<&'a [f32]>,
    q: &'a [f32],
    row: &'a dyn Fn(usize) -> &'a [u16],
}

impl Scan<'_> {
    /// Strips for the queries, scores, peaks, sums and factors; for a few keys; and for all values.
    fn sizes(&self) -> [usize; 7] {
        let (size, panels) = (self.with.size, (self.q.len() / self.with.size).div_ceil(WIDTH));
        [panels * size, panels * KEYS, panels, panels, panels, ROWS * size / WIDTH, KEYS * size / WIDTH / 2]
    }

    fn room(&self) -> usize {
        self.sizes().iter().sum()
    }

    /// Gives each head's result over these places of the list, and the binary logarithm of its sum of weights.
    #[inline(always)]
    fn run<V: Vector>(&self, places: Range<usize>, mut room: &mut [Strip], out: &mut [f32], logs: &mut [f32]) {
        let (size, heads) = (self.with.size, logs.len());
        let (panels, columns) = (heads.div_ceil(WIDTH), size / WIDTH);
        let [queries, scores, peaks, sums, factors, keys, values] =
            self.sizes().map(|len| room.split_off_mut(..len).expect("the room is the sum of the sizes"));
        let [peaks, sums, factors, keys] = [peaks, sums, factors, keys].map(|strips| strips.as_flattened_mut());
        let values: &mut [[u16; WIDTH]] = cast_slice_mut(values);
        queries.fill([0.0; WIDTH]);
        for (head, q) in self.q.chunks(size).enumerate() {
            let strips = queries[head / WIDTH * size..].iter_mut();
            strips.zip(q).for_each(|(strip, q)| strip[head % WIDTH] = q * self.with.scale * LOG2_E);
        }
        peaks.fill(f32::MIN);
        sums.fill(0.0);
        for (head, sink) in self.sinks.into_iter().flatten().enumerate() {
            (peaks[head], sums[head]) = (sink * LOG2_E, 1.0);
        }
        out.fill(0.0);

        for first in places.clone().step_by(KEYS) {
            let count = KEYS.min(places.end - first);
            let mut rows: [&[u16]; KEYS] = [&[]; KEYS];
            for (index, row) in rows[..count].iter_mut().enumerate() {
                *row = &(self.row)(first + index)[self.head * size..];
                prefetch_far(row.as_ptr().addr());
            }
            let to_value = rows[0].len() - (self.with.kv_heads - self.head) * size;
            for (index, rows) in (0..).step_by(ROWS).zip(rows[..count].chunks(ROWS)) {
                for (at, (row, key)) in rows.iter().zip(keys.chunks_mut(size)).enumerate() {
                    for column in (0..size).step_by(V::LANES) {
                        V::load_f16(cast_slice(&row[column..])).store(&mut key[column..]);
                    }
                    for (column, strip) in row[to_value..][..size].as_chunks().0.iter().enumerate() {
                        values[column * KEYS + index + at] = *strip;
                    }
                }
                let keys = std::array::from_fn(|at| &keys[at * size..][..size]);
                let queries = near::<F32>(cast_slice(queries), panels, size);
                panel::multiply::<V, F32>(keys, rows.len(), &queries, &mut scores[index * panels..], panels, false);
            }

            let scores = &mut scores.as_flattened_mut()[..count * panels * WIDTH];
            for lane in (0..heads).step_by(V::LANES) {
                let old = V::load(&peaks[lane..]);
                let mut peak = old;
                for key in scores.chunks(panels * WIDTH) {
                    peak = V::load(&key[lane..]).max(peak);
                }
                let factor = old.sub(peak).exp2();
                let mut sum = V::load(&sums[lane..]).mul(factor);
                for key in scores.chunks_mut(panels * WIDTH) {
                    let weight = V::load(&key[lane..]).sub(peak).exp2();
                    weight.store(&mut key[lane..]);
                    sum = sum.add(weight);
                }
                peak.store(&mut peaks[lane..]);
                sum.store(&mut sums[lane..]);
                factor.store(&mut factors[lane..]);
            }

            let (mut weights, values) = ([[0.0; KEYS]; ROWS], near::<F16>(cast_slice(values), columns, KEYS));
            for (first, out) in (0..).step_by(ROWS).zip(out.chunks_mut(ROWS * size)) {
                for (head, (weights, out)) in (first..).zip(weights.iter_mut().zip(out.chunks_mut(size))) {
                    weights.iter_mut().zip(scores.chunks(panels * WIDTH)).for_each(|(to, key)| *to = key[head]);
                    update!(V, sum in out => sum.mul(V::splat(factors[head])));
                }
                let weights = weights.each_ref().map(|weights| &weights[..count]);
                panel::multiply::<V, F16>(weights, out.len() / size, &values, cast_slice_mut(out), columns, true);
            }
        }
        for (head, out) in out.chunks_mut(size).enumerate() {
            // A stretch may lie past the end of a short list.
            let share = if sums[head] == 0.0 { 0.0 } else { sums[head].recip() };
            update!(V, sum in out => sum.mul(V::splat(share)));
            logs[head] = peaks[head] + sums[head].log2();
        }
    }
}

/// Panels that need no prefetching.
#[inline(always)]
fn near<E: panel::Float>(strips: &[E::Strip], count: usize, stride: usize) -> Panels<'_, E> {
    Panels { strips, count, stride, ahead: (strips.as_ptr().addr(), 0) }
}
