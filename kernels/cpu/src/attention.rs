//! Softmax attention over pages of `f16` keys and values, with a running maximum and sum.
//!
//! A page holds, for each key head, blocks of 128 tokens. A block is panels in the order in which they are read:
//! the keys of 32 tokens each, transposed, and then 32 columns each of all values. A piece of work takes the queries
//! of some tokens that share a key head, and where that makes too few pieces, only a stretch of the context.
//! A block that is kept in 8 bits ([`packed`]) is turned into `f16` before it is read.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use hearth_quant::{Heads, Kv, kv};

use crate::memory::Grid;
use crate::panel::{self, F16, Panels, ROWS, Strip, WIDTH};
use crate::product::piece;
use crate::rows::{load_some, update};
use crate::simd::{MAX_LANES, Vector, dispatch};
use crate::{Kernels, packed, with_scratch};

/// Tokens in a block.
pub(crate) const BLOCK: usize = 128;
/// Queries that share one reading of the keys and values.
const QUERIES: usize = 96;
/// Pieces that are enough for any number of threads. It is fixed because cutting the context changes the rounding.
const PIECES: usize = 64;
/// How far prefetches run ahead within a page.
const LEAD_BYTES: usize = 8 << 10;

pub(crate) type Halves = [u16; WIDTH];

/// One sequence's keys and values in one layer.
pub struct Past<'a> {
    /// Each of [`page_bytes`], aligned for `u16`, for all positions up to the last new one. Positions wrap
    /// around, so with a window, room for [`ring_tokens`] is enough.
    pub pages: &'a [*mut [u8]],
    /// Tokens in a page: a multiple of 128.
    pub page_tokens: usize,
    /// The position of the first new token.
    pub start: usize,
    /// How the pages keep them.
    pub kv: Kv,
}

// SAFETY: only `attend` follows the pointers, under its own contract.
unsafe impl Sync for Past<'_> {}

/// Bytes for the keys and values of `tokens`, a multiple of 128.
pub fn page_bytes(with: &Heads, tokens: usize, kv: Kv) -> usize {
    assert!(tokens.is_multiple_of(BLOCK));
    with.kv_heads * tokens / BLOCK * block_strips(with, kv) * size_of::<Halves>()
}

/// The tokens in a ring for this window: what the oldest query sees of the past, and a block of new ones.
pub fn ring_tokens(window: usize) -> usize {
    (window.max(2) - 1).next_multiple_of(BLOCK) + BLOCK
}

fn key_strips(with: &Heads) -> usize {
    BLOCK / WIDTH * with.size
}

fn block_strips(with: &Heads, kv: Kv) -> usize {
    assert!(kv == Kv::F16 || with.size.is_multiple_of(kv::RUN));
    kv.bytes(key_strips(with) + with.size.div_ceil(WIDTH) * BLOCK) / 2
}

impl Past<'_> {
    fn block(&self, with: &Heads, head: usize, block: usize) -> *mut [Halves] {
        let (blocks, strips) = (self.page_tokens / BLOCK, block_strips(with, self.kv));
        let (page, start) = (self.pages[block / blocks % self.pages.len()], (head * blocks + block % blocks) * strips);
        assert!((start + strips) * size_of::<Halves>() <= page.len());
        std::ptr::slice_from_raw_parts_mut(page.cast::<Halves>().wrapping_add(start), strips)
    }
}

impl Kernels {
    /// Appends the rows of `k` and `v` to a sequence, and attends with those of `q`.
    ///
    /// # Safety
    /// The pages are valid, and nobody else writes to them or uses those that get new rows meanwhile.
    pub unsafe fn attend(&mut self, with: &Heads, past: &Past, inputs: [&[f32]; 3], out: &mut [f32]) {
        let widths = [with.heads, with.kv_heads, with.kv_heads].map(|heads| heads * with.size);
        let (tokens, room) = (out.len() / widths[0], past.pages.len() * past.page_tokens);
        // In a ring, new rows must not replace those that the first query still sees.
        let wraps = past.start + tokens > room;
        assert!(!wraps || with.window.is_some_and(|window| ring_tokens(window) <= room));
        let round = if wraps { BLOCK } else { tokens.max(1) };
        for index in 0..tokens.div_ceil(round) {
            let run = piece(index, round, tokens);
            let cut = |width: usize| run.start * width..run.end * width;
            let [q, k, v] = std::array::from_fn(|input| &inputs[input][cut(widths[input])]);
            let past = Past { start: past.start + run.start, ..*past };
            // SAFETY: as promised by the caller.
            unsafe {
                self.append(with, &past, k, v);
                self.recall(with, &past, q, &mut out[cut(widths[0])]);
            }
        }
    }

    /// Appends the rows of `k` and `v` to a sequence.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    pub unsafe fn append(&self, with: &Heads, past: &Past, k: &[f32], v: &[f32]) {
        let (pool, level, size) = (&*self.pool, self.pool.level(), with.size);
        let tokens = k.len() / (with.kv_heads * size);
        let (first_block, end) = (past.start / BLOCK, past.start + tokens);
        let new_blocks = end.div_ceil(BLOCK) - first_block;
        pool.run(with.kv_heads * new_blocks, &|index| {
            let (head, block) = (index / new_blocks, first_block + index % new_blocks);
            // SAFETY: the caller lends the pages, and this block of this head is this piece's alone.
            let strips = unsafe { &mut *past.block(with, head, block) };
            dispatch!(level, V => for position in past.start.max(block * BLOCK)..end.min((block + 1) * BLOCK) {
                let at = ((position - past.start) * with.kv_heads + head) * size;
                let (key, value) = (&k[at..][..size], &v[at..][..size]);
                match past.kv {
                    Kv::F16 => append::<V>(key, value, position % BLOCK, strips),
                    Kv::Q8 => packed::append(key, value, position % BLOCK, strips),
                }
            });
        });
    }

    /// Attends with the rows of `q`, for one token or more whose keys and values are all there.
    ///
    /// # Safety
    /// The pages are valid, and nobody writes to them meanwhile.
    pub unsafe fn recall(&mut self, with: &Heads, past: &Past, q: &[f32], out: &mut [f32]) {
        let (pool, level, size, group) = (&*self.pool, self.pool.level(), with.size, with.heads / with.kv_heads);
        let tokens = q.len() / (with.heads * size);
        let end = past.start + tokens;
        let (queries, record) = (tokens * group, size.div_ceil(WIDTH) + 1);
        let (tile_len, tiles) = (QUERIES.min(queries), queries.div_ceil(QUERIES));
        let oldest = seen(with, past.start).start / BLOCK;
        let blocks = end.div_ceil(BLOCK) - oldest;
        let stretch = blocks.div_ceil(PIECES.div_ceil(tiles * with.kv_heads)).max(2);
        let stretches = blocks.div_ceil(stretch);
        let tile =
            |index: usize| Tile { with, past, head: index / tiles, queries: piece(index % tiles, QUERIES, queries) };
        let out = Grid::new(out, size);
        let finish = |tile: &Tile, query: usize, records: &[Strip]| {
            // SAFETY: each query is finished once.
            let out = unsafe { out.part(tile.row(tile.queries.start + query), 0..size) };
            let sink = with.sinks.map(|sinks| sinks[tile.row(tile.queries.start + query) % with.heads] * LOG2_E);
            let records = records[query * record..].chunks(tile_len * record).map(|records| &records[..record]);
            dispatch!(level, V => merge::<V>(records, sink, out));
        };
        let scan = |tile: &Tile, blocks: Range<usize>, records: &mut [Strip]| {
            let expanded = if past.kv == Kv::Q8 { block_strips(with, Kv::F16) } else { 0 };
            with_scratch(tile_len * size, |scaled| {
                with_scratch(
                    expanded,
                    |halves| dispatch!(level, V => tile.scan::<V>(q, blocks, scaled, halves, records)),
                );
            });
        };

        let pieces = tiles * with.kv_heads;
        if stretches == 1 {
            return pool.run(pieces, &|index| {
                with_scratch(tile_len * record, |records| {
                    let tile = tile(index);
                    scan(&tile, oldest..oldest + blocks, records);
                    (0..tile.queries.len()).for_each(|query| finish(&tile, query, records));
                });
            });
        }
        let (width, records) = (tile_len * record, self.between.take(pieces * stretches * tile_len * record));
        let grid = Grid::new(records, width);
        pool.run(pieces * stretches, &|index| {
            let blocks = piece(index % stretches, stretch, blocks);
            // SAFETY: each piece has its own row.
            let records = unsafe { grid.part(index, 0..width) };
            scan(&tile(index / stretches), oldest + blocks.start..oldest + blocks.end, records);
        });
        pool.run(pieces * tile_len, &|index| {
            let (tile, query) = (tile(index / tile_len), index % tile_len);
            if query < tile.queries.len() {
                finish(&tile, query, &records[index / tile_len * stretches * width..][..stretches * width]);
            }
        });
    }
}

/// The positions that a query sees.
#[inline(always)]
fn seen(with: &Heads, position: usize) -> Range<usize> {
    with.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
}

/// Stores one token's key and value, held to the range of `f16`.
#[inline(always)]
fn append<V: Vector>(key: &[f32], value: &[f32], slot: usize, block: &mut [Halves]) {
    let (keys, values) = block.split_at_mut(BLOCK / WIDTH * key.len());
    let (low, high) = (V::splat(-65504.0), V::splat(65504.0));
    let keys = &mut keys[slot / WIDTH * key.len()..][..key.len()];
    for at in (0..key.len()).step_by(V::LANES) {
        high.min(low.max(load_some(&value[at..]))).store_f16(&mut values[at / WIDTH * BLOCK + slot][at % WIDTH..]);
        let mut halves = [0; MAX_LANES];
        high.min(low.max(load_some(&key[at..]))).store_f16(&mut halves);
        keys[at..].iter_mut().zip(&halves[..V::LANES]).for_each(|(strip, &half)| strip[slot % WIDTH] = half);
    }
}

/// Some of the queries that read one key head, counted by token and then by query head.
struct Tile<'a> {
    with: &'a Heads<'a>,
    past: &'a Past<'a>,
    head: usize,
    queries: Range<usize>,
}

/// A query's record is its weighted sum of values, and then a strip with a vector of partial sums of the weights and,
/// here, the binary logarithm of what all weights are divided by.
const PEAK: usize = MAX_LANES;

impl Tile<'_> {
    /// A query's place among the heads of all tokens.
    #[inline(always)]
    fn row(&self, query: usize) -> usize {
        let group = self.with.heads / self.with.kv_heads;
        query / group * self.with.heads + self.head * group + query % group
    }

    /// Makes each query's record for these blocks. `halves` has room for one as `f16`, unless they are that already.
    #[inline(always)]
    fn scan<V: Vector>(
        &self,
        q: &[f32],
        blocks: Range<usize>,
        scaled: &mut [f32],
        halves: &mut [Halves],
        records: &mut [Strip],
    ) {
        let (with, size, count) = (self.with, self.with.size, self.queries.len());
        let (columns, group) = (size.div_ceil(WIDTH), with.heads / with.kv_heads);
        let mut sees = [const { 0..0 }; QUERIES];
        records.fill([0.0; WIDTH]);
        for (index, query) in self.queries.clone().enumerate() {
            let (to, from) = (&mut scaled[index * size..][..size], &q[self.row(query) * size..]);
            update!(V, _old in to, q in from => q.mul(V::splat(with.scale * LOG2_E)));
            sees[index] = seen(with, self.past.start + query / group);
            records[index * (columns + 1) + columns][PEAK] = f32::MIN;
        }
        let passes = count.div_ceil(ROWS);
        let rows = count.div_ceil(passes);
        let mut scores = Scores([[[0.0; WIDTH]; BLOCK / WIDTH]; ROWS]);
        for block in blocks.start.max(sees[0].start / BLOCK)..blocks.end.min(sees[count - 1].end.div_ceil(BLOCK)) {
            // SAFETY: `attend`'s caller lends the pages, and nothing writes to them in this job.
            let kept = unsafe { &*self.past.block(with, self.head, block) };
            let strips: &[[u8; 2 * WIDTH]] = bytemuck::cast_slice(match self.past.kv {
                Kv::F16 => kept,
                Kv::Q8 => {
                    packed::expand::<V>(kept, key_strips(with), halves);
                    halves
                }
            });
            let (keys, values) = strips.split_at(key_strips(with));
            let [key_bytes, strip_bytes] = [keys.len(), 1].map(|strips| self.past.kv.bytes(strips * WIDTH));
            let inside = |position: usize| position.saturating_sub(block * BLOCK).min(BLOCK);
            // One pass over a block prefetches just ahead. Several each prefetch their part of the next block.
            let (bytes, last) = (size_of_val(kept), sees[count - 1].end.div_ceil(BLOCK) - 1);
            let target = match (passes, self.past.kv) {
                (1, Kv::F16) => strips.as_ptr().addr() + LEAD_BYTES,
                _ => self.past.block(with, self.head, last.min(block + 1)).addr(),
            };
            for (pass, first) in (0..count).step_by(rows).enumerate() {
                let sees = &sees[first..count.min(first + rows)];
                let ahead = |offset| (target + (pass * bytes + offset) / passes, strip_bytes.div_ceil(passes));
                let (start, end) = (inside(sees[0].start), inside(sees[sees.len() - 1].end));
                if start >= end {
                    continue;
                }
                let records = &mut records[first * (columns + 1)..];
                let queries = std::array::from_fn(|t| &scaled[(first + t).min(count - 1) * size..][..size]);
                let keys = Panels { strips: keys, count: end.div_ceil(WIDTH), stride: size, ahead: ahead(0) };
                panel::multiply::<V, F16>(
                    queries,
                    sees.len(),
                    &keys,
                    scores.0.as_flattened_mut(),
                    BLOCK / WIDTH,
                    false,
                );
                for ((sees, scores), record) in sees.iter().zip(&mut scores.0).zip(records.chunks_mut(columns + 1)) {
                    weigh::<V>(scores.as_flattened_mut(), inside(sees.start)..inside(sees.end), record);
                }
                let weights = std::array::from_fn(|t| &scores.0[t].as_flattened()[start..end]);
                let values =
                    Panels { strips: &values[start..], count: columns, stride: BLOCK, ahead: ahead(key_bytes) };
                panel::multiply::<V, F16>(weights, sees.len(), &values, records, columns + 1, true);
            }
        }
    }
}

#[repr(align(64))]
struct Scores([[Strip; BLOCK / WIDTH]; ROWS]);

/// Turns a block's scores into weights, which are zero outside `seen`, and brings the record to their scale.
#[inline(always)]
fn weigh<V: Vector>(scores: &mut [f32], seen: Range<usize>, record: &mut [Strip]) {
    let mask = |scores: &mut [f32], value: f32| {
        if seen.len() < BLOCK {
            scores[..seen.start].fill(value);
            scores[seen.end..].fill(value);
        }
    };
    let (scores, Some((state, sums))) = (&mut scores[..BLOCK], record.split_last_mut()) else { return };
    mask(scores, f32::MIN);
    let mut peaks = V::splat(f32::MIN);
    for scores in scores.chunks_exact(V::LANES) {
        peaks = V::load(scores).max(peaks);
    }
    // Weights may grow to 2⁸ before the scale follows, which makes that rare.
    let (peak, mut total) = (peaks.largest(), V::load(state));
    if peak > state[PEAK] + 8.0 {
        let factor = V::splat(state[PEAK] - peak).exp2();
        update!(V, sum in sums.as_flattened_mut() => sum.mul(factor));
        (total, state[PEAK]) = (total.mul(factor), peak);
    }
    for scores in scores.chunks_exact_mut(V::LANES) {
        V::load(scores).sub(V::splat(state[PEAK])).exp2().store(scores);
    }
    mask(scores, 0.0);
    for weights in scores.chunks_exact(V::LANES) {
        total = total.add(V::load(weights));
    }
    total.store(state);
}

/// Joins a query's records for all stretches of the context.
#[inline(always)]
fn merge<'a, V: Vector>(records: impl Iterator<Item = &'a [Strip]> + Clone, sink: Option<f32>, out: &mut [f32]) {
    let last = out.len().div_ceil(WIDTH);
    let peak = records.clone().fold(sink.unwrap_or(f32::MIN), |peak, record| peak.max(record[last][PEAK]));
    let mut total = sink.map_or(0.0, |sink| (sink - peak).exp2());
    out.fill(0.0);
    for record in records {
        let factor = V::splat(record[last][PEAK] - peak).exp2();
        total += V::load(&record[last]).mul(factor).sum();
        update!(V, sum in out, value in record.as_flattened() => value.fma(factor, sum));
    }
    update!(V, sum in out => sum.mul(V::splat(total.recip())));
}
