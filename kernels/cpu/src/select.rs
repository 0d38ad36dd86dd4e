//! Chooses the keys that score highest with a token's small heads.
//!
//! A page holds its keys as `f16` panels of 32, transposed.

use bytemuck::cast_slice;

use crate::memory::Grid;
use crate::panel::{self, F16, Panels, ROWS, Strip, WIDTH};
use crate::product::piece;
use crate::rows::update;
use crate::simd::{Vector, dispatch};
use crate::{Kernels, Level, with_scratch};

/// Tokens that share one reading of the keys.
const TOKENS: usize = 32;
/// Pages in a piece of work.
const PAGES: usize = 4;

/// The layout of the keys in a page.
#[derive(Clone, Copy)]
pub struct KeyPage {
    /// Values in a key: a multiple of 16.
    pub size: usize,
    /// Keys in a page.
    pub keys: usize,
}

impl KeyPage {
    /// The halves in a page.
    pub fn halves(&self) -> usize {
        self.size * self.keys.next_multiple_of(WIDTH)
    }

    /// Stores a key in a page.
    pub fn store(&self, level: Level, key: &[f32], slot: usize, page: &mut [u16]) {
        with_scratch(self.size, |halves| {
            level.store_halves(key, halves);
            let strips = page[slot / WIDTH * WIDTH * self.size..].chunks_mut(WIDTH);
            strips.zip(halves).for_each(|(strip, half)| strip[slot % WIDTH] = *half);
        });
    }
}

/// What one token chooses by.
pub struct Query<'a> {
    /// Its heads.
    pub q: &'a [f32],
    /// One for each head, or else all are 1.
    pub weights: Option<&'a [f32]>,
    /// How many keys it can choose from.
    pub keys: usize,
}

impl Kernels {
    /// Fills a row of `out` for each query, as [`hearth_quant::sparse::select`] does.
    pub fn select(&mut self, layout: KeyPage, pages: &[&[u16]], queries: &[Query], out: &mut [f32]) {
        let (pool, level, count) = (&*self.pool, self.pool.level(), out.len() / queries.len());
        for (queries, out) in queries.chunks(TOKENS).zip(out.chunks_mut(TOKENS * count)) {
            let used = queries.iter().map(|query| query.keys.div_ceil(layout.keys)).max().unwrap_or(0);
            let width = used * layout.keys;
            let scores: &mut [f32] = self.between.take(queries.len() * width + 1);
            let grid = Grid::new(scores, width);
            pool.run(if width > count { used.div_ceil(PAGES) } else { 0 }, &|index| {
                with_scratch((ROWS + 1) * layout.keys.div_ceil(WIDTH), |room| {
                    for (page, (token, query)) in piece(index, PAGES, used)
                        .flat_map(|page| queries.iter().enumerate().map(move |query| (page, query)))
                    {
                        // SAFETY: this page's columns are this piece's alone.
                        let scores = unsafe { grid.part(token, page * layout.keys..(page + 1) * layout.keys) };
                        let next = pages[(page + 1).min(used - 1)].as_ptr().addr();
                        dispatch!(level, V => score::<V>(layout, pages[page], next, query, room, scores));
                    }
                });
            });
            pool.rows(out, count, &|token, out| best(&scores[token * width..][..queries[token].keys], out));
        }
    }
}

/// Keys that were never stored get any score.
#[inline(always)]
fn score<V: Vector>(layout: KeyPage, page: &[u16], next: usize, query: &Query, room: &mut [Strip], out: &mut [f32]) {
    let (size, count) = (layout.size, layout.keys.div_ceil(WIDTH));
    let (sums, products) = room.split_at_mut(count);
    let keys = Panels { strips: cast_slice(page), count, stride: size, ahead: (next, 2 * WIDTH) };
    sums.fill([0.0; WIDTH]);
    for (first, heads) in (0..).step_by(ROWS).zip(query.q.chunks(ROWS * size)) {
        let rows = std::array::from_fn(|head| &heads[(head * size).min(heads.len() - size)..][..size]);
        panel::multiply::<V, F16>(rows, heads.len() / size, &keys, products, count, false);
        for (head, products) in (first..).zip(products.chunks(count).take(heads.len() / size)) {
            let weight = V::splat(query.weights.map_or(1.0, |weights| weights[head]));
            let (sums, products) = (sums.as_flattened_mut(), products.as_flattened());
            update!(V, sum in sums, x in products => x.max(V::zero()).fma(weight, sum));
        }
    }
    out.copy_from_slice(&sums.as_flattened()[..out.len()]);
}

fn best(scores: &[f32], out: &mut [f32]) {
    let (chosen, spare) = out.split_at_mut(scores.len().min(out.len()));
    spare.fill(-1.0);
    with_scratch(scores.len() + 1, |order: &mut [u64]| {
        // Numbers that ascend as the scores descend, each with its key's in the low half.
        for (key, (entry, score)) in order.iter_mut().zip(scores).enumerate() {
            let bits = (score + 0.0).to_bits();
            *entry = u64::from(if bits >> 31 == 0 { bits ^ 0x7fff_ffff } else { bits }) << 32 | key as u64;
        }
        order[scores.len()] = u64::MAX;
        let (best, ..) = order.select_nth_unstable(chosen.len());
        best.sort_unstable_by_key(|&entry| entry as u32);
        chosen.iter_mut().zip(best).for_each(|(to, entry)| *to = *entry as u32 as f32);
    });
}
