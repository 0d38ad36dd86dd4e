//! Products of stored matrices with rows of activations.
//!
//! The unit of work is a [`Task`]: up to 32 rows of weights and up to 256 tokens. Few tokens are multiplied as the
//! weights stream past ([`stream`]); for more, the weights are first unpacked into the cache ([`tile`]).

mod float;
mod formats;
mod input;
mod stream;
mod tile;

use std::ops::Range;

use hearth_quant::{Format, Matrix};
pub(crate) use input::Input;

use crate::memory::{Grid, addresses};
use crate::panel::{BF16, F16, F32, Strip, WIDTH};
use crate::simd::{Integers, Vector, dispatch};
use crate::{Kernels, Level, with_scratch};

/// The most tokens in a task. Unpacking is then a fiftieth of the work, and their activations fit the L2 cache.
pub(crate) const MAX_TOKENS: usize = 256;
/// The most tokens for which streaming beats unpacking.
const FEW: usize = 8;
/// Bytes of weights in a streaming task: short enough that threads end together.
const TASK_BYTES: usize = 32 << 10;
/// How far prefetches run ahead of a stream.
const LEAD_BYTES: usize = 4 << 10;

pub(crate) struct Task<'a> {
    pub format: Format,
    /// Whole rows, at most [`WIDTH`].
    pub weights: &'a [u8],
    pub input: &'a Input<'a>,
    /// Rows of the input.
    pub tokens: &'a [u32],
    /// The addresses of the weights that this thread is likely to need next.
    pub next: Range<usize>,
}

type Kernel = fn(&Task, &mut [Strip]);

impl Task<'_> {
    /// Writes each token's products to the start of its strip, and anything to the rest.
    pub fn run(&self, level: Level, out: &mut [Strip]) {
        let out = &mut out[..self.tokens.len()];
        match self.format {
            Format::F32 => dispatch!(level, V => float::product::<V, F32>(self, out)),
            Format::F16 => dispatch!(level, V => float::product::<V, F16>(self, out)),
            Format::BF16 => dispatch!(level, V => float::product::<V, BF16>(self, out)),
            format => {
                dispatch!(level, V => formats::kernel::<V>(format)(self, out), plain => float::decoded(self, out))
            }
        }
    }

    #[inline(always)]
    fn row_bytes(&self) -> usize {
        self.format.bytes(self.input.cols)
    }

    /// For each row, where it starts among the weights and the address to prefetch from while it is read.
    #[inline(always)]
    fn stream(&self) -> impl Iterator<Item = (usize, usize)> {
        let (row_bytes, own, next) = (self.row_bytes(), addresses(self.weights), self.next.start);
        let (len, lead) = (own.len(), LEAD_BYTES.next_multiple_of(row_bytes).min(own.len()));
        let ahead = move |at: usize| if at < len { own.start + at } else { next + (at - len) };
        (0..len / row_bytes).map(move |row| (row * row_bytes, ahead(row * row_bytes + lead)))
    }
}

fn quantized<V: Integers, D: formats::Decoder>(task: &Task, out: &mut [Strip]) {
    match task.tokens.len() {
        1 => stream::product::<V, D, 1>(task, out),
        ..=FEW => stream::product::<V, D, FEW>(task, out),
        _ => tile::product::<V, D::Coding>(task, tile::unpack::<V, D>, out),
    }
}

/// Rows in each task of a matrix: a power of two.
pub(crate) fn task_rows(row_bytes: usize, tokens: usize) -> usize {
    if tokens > FEW { WIDTH } else { 1 << (TASK_BYTES / row_bytes).clamp(2, WIDTH).ilog2() }
}

/// Piece `index` of `len` things in pieces of `step`, which is empty past the end.
#[inline]
pub(crate) fn piece(index: usize, step: usize, len: usize) -> Range<usize> {
    len.min(index * step)..len.min((index + 1) * step)
}

/// The length of as few and as equal pieces as hold `tokens` in tasks.
pub(crate) fn task_tokens(tokens: usize) -> usize {
    tokens.div_ceil(tokens.div_ceil(MAX_TOKENS).max(1)).max(1)
}

impl Kernels {
    /// Multiplies each matrix with each row of `x`, into the rows that come with it.
    pub fn products(&mut self, x: &[f32], products: Vec<(&Matrix, &mut [f32])>) {
        let Some(cols) = products.first().map(|(matrix, _)| matrix.cols) else { return };
        let (level, count) = (self.pool.level(), x.len() / cols);
        let input = Input::new(&self.pool, &mut self.spans, x, cols, products.iter().map(|(matrix, _)| matrix.format));
        let tokens: Vec<u32> = (0..count as u32).collect();
        let (step, mut tasks, mut targets) = (task_tokens(count), 0, Vec::with_capacity(products.len()));
        for (matrix, out) in products {
            assert!(matrix.cols == cols && out.len() == count * matrix.rows);
            let rows = task_rows(matrix.row_bytes(), count);
            targets.push((tasks, rows, matrix, Grid::new(out, matrix.rows)));
            tasks += matrix.rows.div_ceil(rows);
        }
        let find = |task: usize| {
            let (first, rows, matrix, out) = &targets[targets.partition_point(|target| target.0 <= task) - 1];
            let (rows, bytes) = (piece(task - first, *rows, matrix.rows), matrix.row_bytes());
            (matrix.format, &matrix.data[rows.start * bytes..rows.end * bytes], rows, out)
        };
        self.pool.run(tasks * count.div_ceil(step), &|index| {
            let (format, weights, rows, out) = find(index % tasks);
            let (tokens, next) = (&tokens[piece(index / tasks, step, count)], addresses(find((index + 1) % tasks).1));
            with_scratch(tokens.len(), |strips: &mut [Strip]| {
                Task { format, weights, input: &input, tokens, next }.run(level, strips);
                for (&token, strip) in tokens.iter().zip(strips) {
                    // SAFETY: no other task has both these tokens and these rows.
                    unsafe { out.part(token as usize, rows.clone()) }.copy_from_slice(&strip[..rows.len()]);
                }
            });
        });
    }
}
