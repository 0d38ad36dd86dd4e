//! Products of stored matrices with rows of activations.
//!
//! The unit of work is a [`Task`]: up to 32 rows of weights and up to 512 tokens. Few tokens are multiplied as the
//! weights stream past ([`stream`]); for more, the weights are first unpacked into the cache ([`tile`]).

mod float;
mod formats;
mod input;
mod stream;
mod tile;

use std::cell::Cell;
use std::ops::Range;
use std::sync::LazyLock;

use hearth_quant::{Format, Matrix};
pub(crate) use input::Input;

use crate::memory::{Grid, LINE, addresses, find_pages, prefetch_far, prefetch_near};
use crate::panel::{BF16, F16, F32, Strip, WIDTH};
use crate::simd::{Integers, Vector, dispatch};
use crate::{Kernels, Level, with_scratch};

/// The most tokens in a task. Unpacking is then a fiftieth of the work.
const MAX_TOKENS: usize = 512;
/// The most tokens for which streaming beats unpacking, on Zen 5 at all levels.
const FEW: usize = 12;
/// Bytes of weights in a streaming task: short enough that threads end together. On Zen 5, half and twice as
/// many both lose 8%.
const TASK_BYTES: usize = 32 << 10;
/// How far prefetches run ahead of a stream. On Zen 5, half as far loses 13% and further gains nothing.
const LEAD_BYTES: usize = 8 << 10;

pub(crate) struct Task<'a> {
    pub format: Format,
    /// Whole rows, at most [`WIDTH`].
    pub weights: &'a [u8],
    pub input: &'a Input<'a>,
    /// Rows of the input.
    pub tokens: &'a [u32],
    /// The addresses of the weights that this thread is likely to need next, if any.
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

    /// Begins to read the weights in order, `step` bytes at a time.
    #[inline(always)]
    fn stream(&self, step: usize) -> Stream {
        // Where the thread's last task expected this one, which is then already on its way.
        thread_local!(static EXPECTED: Cell<usize> = const { Cell::new(0) });
        let (own, near) = (addresses(self.weights), *NEAR);
        let lead = LEAD_BYTES.next_multiple_of(step).min(own.len());
        // Prefetching what is already there costs less than an address that is not mapped.
        let next = if self.next.is_empty() { own.end - lead } else { self.next.start };
        let stream = Stream { own: own.clone(), next, lead, near };
        if EXPECTED.replace(self.next.start) != own.start {
            find_pages(own.clone());
            stream.prefetch(own.start, lead);
        }
        find_pages(self.next.start..self.next.end + self.next.len());
        stream
    }
}

/// Whether streams prefetch into the first-level cache. On Zen 5 that is 6% faster; Intel's cores can await few lines
/// there, and three times as many at the second level.
static NEAR: LazyLock<bool> = LazyLock::new(crate::host::is_amd);

struct Stream {
    own: Range<usize>,
    next: usize,
    lead: usize,
    near: bool,
}

impl Stream {
    #[inline(always)]
    fn prefetch(&self, address: usize, bytes: usize) {
        let lines = (0..bytes.div_ceil(LINE)).map(|line| address + line * LINE);
        if self.near { lines.for_each(prefetch_near) } else { lines.for_each(prefetch_far) }
    }

    /// The address to prefetch from while the weights from `offset` on are read.
    #[inline(always)]
    fn ahead(&self, offset: usize) -> usize {
        let address = self.own.start + offset + self.lead;
        if address < self.own.end { address } else { self.next + (address - self.own.end) }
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
        self.grouped_products(x, 1, products);
    }

    /// The same where a row of `x` is `groups` runs, each of which meets its share of a matrix's rows.
    pub fn grouped_products(&mut self, x: &[f32], groups: usize, products: Vec<(&Matrix, &mut [f32])>) {
        let Some(cols) = products.first().map(|(matrix, _)| matrix.cols) else { return };
        let (level, count) = (self.pool.level(), x.len() / cols / groups);
        let input = Input::new(&self.pool, &mut self.spans, x, cols, products.iter().map(|(matrix, _)| matrix.format));
        let runs: Vec<u32> = (0..count * groups).map(|at| (at % count * groups + at / count) as u32).collect();
        let (step, mut tasks, mut targets) = (task_tokens(count), 0, Vec::with_capacity(products.len()));
        for (matrix, out) in products {
            assert!(matrix.cols == cols && out.len() == count * matrix.rows);
            let rows = task_rows(matrix.row_bytes(), count);
            targets.push((tasks, rows, matrix, Grid::new(out, matrix.rows)));
            tasks += groups * (matrix.rows / groups).div_ceil(rows);
        }
        let find = |task: usize| {
            let (first, rows, matrix, out) = &targets[targets.partition_point(|target| target.0 <= task) - 1];
            let (share, bytes) = (matrix.rows / groups, matrix.row_bytes());
            let (group, index) = ((task - first) / share.div_ceil(*rows), (task - first) % share.div_ceil(*rows));
            let rows = piece(index, *rows, share);
            let rows = group * share + rows.start..group * share + rows.end;
            (matrix.format, &matrix.data[rows.start * bytes..rows.end * bytes], rows, out, &runs[group * count..])
        };
        self.pool.run(tasks * count.div_ceil(step), &|index| {
            let ((format, weights, rows, out, runs), own) = (find(index % tasks), piece(index / tasks, step, count));
            let (tokens, next) = (&runs[own.clone()], addresses(find((index + 1) % tasks).1));
            with_scratch(tokens.len(), |strips: &mut [Strip]| {
                Task { format, weights, input: &input, tokens, next }.run(level, strips);
                for (token, strip) in own.zip(strips) {
                    // SAFETY: no other task has both these tokens and these rows.
                    unsafe { out.part(token, rows.clone()) }.copy_from_slice(&strip[..rows.len()]);
                }
            });
        });
    }
}
