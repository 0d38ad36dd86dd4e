//! Routed experts: choosing them, and their three products.
//!
//! The first job computes the hidden rows, expert by expert. In the second, a piece owns some columns of the output
//! and goes through all experts in order, so no two threads add to one value and the order of sums is fixed.

use std::ops::Range;

use hearth_quant::{Activation, Mixing, Route, Stack};

use crate::memory::{Grid, addresses};
use crate::panel::{Strip, WIDTH};
use crate::product::{Input, Task, piece, task_rows, task_tokens};
use crate::rows::update;
use crate::simd::{Vector, dispatch};
use crate::{Kernels, Level, with_scratch};

/// Fills `routes` with a token's experts of the highest `rank`, best first and the first of equals.
pub fn route(token: u32, rank: &[f32], weights: &[f32], mixing: Mixing, routes: &mut [Route]) {
    for (expert, &value) in rank.iter().enumerate() {
        let mut at = expert.min(routes.len());
        while at > 0 && value > routes[at - 1].factor {
            at -= 1;
        }
        if at < routes.len() {
            routes.copy_within(at..routes.len() - 1, at + 1);
            routes[at] = Route { token, expert: expert as u32, factor: value };
        }
    }
    routes.iter_mut().for_each(|route| route.factor = weights[route.expert as usize]);
    if mixing == Mixing::Softmax {
        let max = routes.iter().fold(f32::MIN, |max, route| max.max(route.factor));
        routes.iter_mut().for_each(|route| route.factor = (route.factor - max).exp());
    }
    if mixing != Mixing::Plain {
        let sum = routes.iter().map(|route| route.factor).sum::<f32>();
        routes.iter_mut().for_each(|route| route.factor /= if sum == 0.0 { 1.0 } else { sum });
    }
}

/// Routes in the order of their experts, cut into the batches that tasks take.
#[derive(Default)]
pub(crate) struct Batches {
    routes: Vec<Route>,
    /// Each route's row of the input, and its hidden row.
    tokens: Vec<u32>,
    places: Vec<u32>,
    /// An expert and some of its routes.
    batches: Vec<(usize, Range<usize>)>,
}

impl Batches {
    fn fill(&mut self, routes: &[Route]) {
        routes.clone_into(&mut self.routes);
        self.routes.sort_unstable_by_key(|route| u64::from(route.expert) << 32 | u64::from(route.token));
        self.tokens.clear();
        self.tokens.extend(self.routes.iter().map(|route| route.token));
        self.places.extend(self.places.len() as u32..routes.len() as u32);
        self.batches.clear();
        let mut start = 0;
        for batch in
            self.routes.chunk_by(|a, b| a.expert == b.expert).flat_map(|all| all.chunks(task_tokens(all.len())))
        {
            self.batches.push((batch[0].expert as usize, start..start + batch.len()));
            start += batch.len();
        }
    }

    /// Some rows of a batch's matrix, and none past the last batch.
    fn weights<'a>(&self, stack: &'a Stack, batch: usize, rows: &Range<usize>) -> &'a [u8] {
        let bytes = stack.format.bytes(stack.cols);
        self.batches.get(batch).map_or(&[], |(expert, _)| &stack.matrix(*expert)[rows.start * bytes..rows.end * bytes])
    }

    /// Adds the biases of those rows, if there are any, to each token's products.
    fn add_bias(&self, level: Level, stack: &Stack, batch: usize, rows: &Range<usize>, strips: &mut [Strip]) {
        let Some(bias) = stack.bias(self.batches[batch].0) else { return };
        strips.iter_mut().for_each(|strip| level.add(&mut strip[..rows.len()], &bias[rows.clone()]));
    }
}

impl Kernels {
    /// Writes to each row of `out` the sum of `factor · down · activation(gate · x, up · x)` over that token's
    /// routes, which may come in any order. A token without routes gets zeros.
    pub fn experts(
        &mut self,
        stacks: [&Stack; 3],
        activation: Activation,
        x: &[f32],
        routes: &[Route],
        out: &mut [f32],
    ) {
        let [gate, up, down] = stacks;
        let (pool, level, tokens) = (&*self.pool, self.pool.level(), x.len() / gate.cols);
        assert!((up.cols, up.rows, down.cols, out.len()) == (gate.cols, gate.rows, gate.rows, tokens * down.rows));
        self.batches.fill(routes);
        let all = &self.batches;
        let Some(most) = all.batches.iter().map(|(_, routes)| routes.len()).max() else { return out.fill(0.0) };

        let (up_step, down_step) =
            (task_rows(2 * gate.format.bytes(gate.cols), most), task_rows(down.format.bytes(down.cols), most));
        let (up_pieces, down_pieces) = (gate.rows.div_ceil(up_step), down.rows.div_ceil(down_step));
        let up_rows = |index: usize| (index / up_pieces, piece(index % up_pieces, up_step, gate.rows));
        let down_rows = |index: usize| piece(index, down_step, down.rows);

        let input = Input::new(pool, &mut self.spans, x, gate.cols, [gate.format, up.format].into_iter());
        let hidden = self.between.take(routes.len() * gate.rows);
        let grid = Grid::new(hidden, gate.rows);
        let first_pieces = all.batches.len() * up_pieces;
        let second_start = |thread| {
            let share = pool.share(down_pieces, thread);
            addresses(all.weights(down, 0, &(down_rows(share.start).start..down_rows(share.end).start)))
        };
        let first_half = |index: usize| {
            let ((batch, rows), (next_batch, next_rows)) = (up_rows(index), up_rows(index + 1));
            let places = all.batches[batch].1.clone();
            let (input, tokens) = (&input, &all.tokens[places.clone()]);
            with_scratch(2 * tokens.len(), |strips: &mut [Strip]| {
                let (gates, ups) = strips.split_at_mut(tokens.len());
                let (weights, next) = (all.weights(gate, batch, &rows), all.weights(up, batch, &rows));
                Task { format: gate.format, weights, input, tokens, next: addresses(next) }.run(level, gates);
                let (weights, next) = match pool.ends_share(first_pieces, index) {
                    Some(thread) => (next, all.weights(down, 0, &down_rows(pool.share(down_pieces, thread).start))),
                    None => (next, all.weights(gate, next_batch, &next_rows)),
                };
                Task { format: up.format, weights, input, tokens, next: addresses(next) }.run(level, ups);
                // What lies past the rows is arbitrary, and might be slow to compute with.
                gates.iter_mut().chain(&mut *ups).for_each(|strip| strip[rows.len()..].fill(0.0));
                all.add_bias(level, gate, batch, &rows, gates);
                all.add_bias(level, up, batch, &rows, ups);
                level.activate(gates.as_flattened_mut(), ups.as_flattened(), activation);
                for (place, strip) in places.zip(gates) {
                    // SAFETY: no other piece has both this batch and these rows.
                    unsafe { grid.part(place, rows.clone()) }.copy_from_slice(&strip[..rows.len()]);
                }
            });
        };
        pool.run_before(first_pieces, &first_half, &second_start);

        let input = Input::new(pool, &mut self.spans, hidden, down.cols, [down.format].into_iter());
        let grid = Grid::new(out, down.rows);
        pool.run(down_pieces, &|index| {
            let rows = down_rows(index);
            with_scratch(tokens + most, |strips: &mut [Strip]| {
                strips.fill([0.0; WIDTH]);
                let (sums, strips) = strips.split_at_mut(tokens);
                for (batch, (_, places)) in all.batches.iter().enumerate() {
                    let next = match all.weights(down, batch + 1, &rows) {
                        [] if pool.ends_share(down_pieces, index).is_some() => 0..0,
                        [] => addresses(all.weights(down, 0, &down_rows(index + 1))),
                        next => addresses(next),
                    };
                    let (weights, tokens) = (all.weights(down, batch, &rows), &all.places[places.clone()]);
                    Task { format: down.format, weights, input: &input, tokens, next }.run(level, strips);
                    all.add_bias(level, down, batch, &rows, &mut strips[..tokens.len()]);
                    dispatch!(level, V => for (route, strip) in all.routes[places.clone()].iter().zip(&*strips) {
                        let factor = V::splat(route.factor);
                        update!(V, sum in &mut sums[route.token as usize], value in strip => value.fma(factor, sum));
                    });
                }
                for (token, sum) in sums.iter().enumerate() {
                    // SAFETY: these columns are this piece's alone.
                    unsafe { grid.part(token, rows.clone()) }.copy_from_slice(&sum[..rows.len()]);
                }
            });
        });
    }
}
