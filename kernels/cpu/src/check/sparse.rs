//! Sparse attention and its selection against the plain reference.

use hearth_quant::Heads;
use hearth_quant::random::values;
use hearth_quant::sparse::{self, scatter, whole_values};

use super::Checker;
use crate::{KeyPage, Query};

impl Checker {
    pub(super) fn sparse_attention(&mut self) {
        let sinks = values(40, 1);
        for (heads, kv_heads, size, kinds, sinks, counts) in
            [(40, 1, 512, 1, Some(&sinks[..]), vec![290, 1]), (6, 2, 96, 2, None, Vec::from_iter((1..200).step_by(11)))]
        {
            let with = Heads { heads, kv_heads, size, scale: 24.0 / (size as f32).sqrt(), window: None, sinks };
            let (width, q) = (kinds * kv_heads * size, values(counts.len() * heads * size, 2));
            let (rows, place) =
                (values(300 * width, 3), |token: usize, index: usize| (token + 7 * index) % 300 * width);
            let one = |(token, q): (usize, &[f32])| {
                sparse::attention(&with, q, (0..counts[token]).map(|index| &rows[place(token, index)..][..width]))
            };
            let want: Vec<_> = q.chunks(heads * size).enumerate().flat_map(one).collect();
            self.case(format!("sparse attention, heads of {size}"), &want, &|kernels, out| {
                let mut halves = vec![0; rows.len()];
                kernels.pool.level().store_halves(&rows, &mut halves);
                kernels.attend_lists(&with, &q, &counts, &|token, index| &halves[place(token, index)..][..width], out);
            });
        }
    }

    pub(super) fn selection(&mut self) {
        let (layout, heads, count) = (KeyPage { size: 32, keys: 48 }, 7, 20);
        let (keys, q, weights) =
            (whole_values(400 * 32, 1), whole_values(40 * heads * 32, 2), whole_values(40 * heads, 3));
        let queries = q.chunks(heads * 32).zip(weights.chunks(heads)).zip((0..).step_by(10));
        let queries: Vec<_> = queries.map(|((q, weights), keys)| Query { q, weights: Some(weights), keys }).collect();
        let one = |(query, weights): (&Query, _)| sparse::select(query.q, weights, &keys[..query.keys * 32], count);
        let mut want: Vec<_> = queries.iter().zip(weights.chunks(heads)).flat_map(one).collect();
        scatter(&mut want);
        self.case("selection".into(), &want, &|kernels, out| {
            // Keys that were never stored hold NaN.
            let mut pages = vec![vec![u16::MAX; layout.halves()]; 9];
            for (index, key) in keys.chunks(32).enumerate() {
                layout.store(kernels.pool.level(), key, index % layout.keys, &mut pages[index / layout.keys]);
            }
            kernels.select(layout, &Vec::from_iter(pages.iter().map(Vec::as_slice)), &queries, out);
            scatter(out);
        });
    }
}
