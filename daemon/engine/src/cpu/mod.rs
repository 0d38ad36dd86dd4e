//! Runs a plan on the CPU. The arithmetic is `hearth_cpu`'s; here are the buffers, the state's layout and the order.

mod guess;
mod rows;
mod sparse;
mod steps;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

pub use guess::Guesser;
use hearth_cpu::{Kernels, Pool, Scratch};
use hearth_quant::Route;
use rows::{Rows, Turns};

use crate::plan::{Cost, Plan, Step, Vector};
use crate::state::{PAGE, Part};

/// A plan that is ready to run. Its state lies at the start of each region's part in RAM.
pub struct Segment {
    plan: Plan,
    /// Each buffer's offset and the size of all, in values per token: without tentative parts, and with them.
    layouts: [(Vec<usize>, usize); 2],
    /// The last step's tokens, and the first row of each of its tentative parts.
    tried: (usize, Vec<usize>),
    /// Each step's bytes in a page and in the block.
    state: Vec<[Range<usize>; 2]>,
    page_bytes: usize,
    block_bytes: usize,
    buffers: Scratch,
    /// The same for the steps that are redone.
    kept: Scratch,
    turns: Turns,
    work: Work,
    /// While there is a list, each step adds its time to it.
    pub timings: Option<Vec<(Cost, f64)>>,
}

/// What steps work with.
struct Work {
    pool: Arc<Pool>,
    kernels: Kernels,
    /// A step's inputs, where they are expressions.
    inputs: [Scratch; 3],
    routes: Vec<Route>,
}

impl Segment {
    /// Lays out the plan's buffers and state.
    pub fn new(mut plan: Plan, pool: Arc<Pool>) -> Segment {
        let (mut totals, mut state) = ([0; 2], vec![]);
        for step in &mut plan.steps {
            let bytes = match step {
                Step::Attention(step) => match step.window {
                    Some(window) => {
                        [0, hearth_cpu::page_bytes(&step.heads(), hearth_cpu::ring_tokens(window), step.kv)]
                    }
                    None => [hearth_cpu::page_bytes(&step.heads(), PAGE, step.kv), 0],
                },
                Step::DeltaRule(step) => [0, 4 * hearth_cpu::delta_state_len(&step.shape())],
                Step::Conv(step) => {
                    step.taps = by_age(&step.taps, step.x.width);
                    [0, 4 * (step.taps.len() - step.x.width)]
                }
                Step::Pool(step) => [0, step.ring_bytes()],
                Step::Select(step) => [2 * step.page().halves(), 0],
                Step::Sparse(step) => step.state_bytes(),
                Step::Lookup { lookup, .. } => [0, lookup.history_bytes()],
                Step::Store { .. } | Step::Products { .. } | Step::Experts(_) => [0, 0],
            };
            state.push([0, 1].map(|kind| totals[kind]..totals[kind] + bytes[kind]));
            totals = [0, 1].map(|kind| totals[kind] + bytes[kind].next_multiple_of(64));
        }
        let [page_bytes, block_bytes] = totals;
        let work = Work { kernels: Kernels::new(pool.clone()), pool, inputs: Default::default(), routes: vec![] };
        let (layouts, turns) =
            ([plan.lives(), plan.tentative_lives()].map(|lives| plan.layout(&lives)), Turns::new(&plan));
        Segment {
            plan,
            layouts,
            tried: (0, vec![]),
            kept: Scratch::default(),
            state,
            page_bytes,
            block_bytes,
            buffers: Scratch::default(),
            turns,
            work,
            timings: None,
        }
    }

    /// Bytes of RAM that it needs in each page.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// Bytes of RAM that it needs in each block.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// What the last layer with experts chose in the last step.
    #[cfg(test)]
    pub fn routes(&self) -> &[Route] {
        &self.work.routes
    }

    /// Takes a row for each token of the parts, in order, and gives one. A plan without state needs no parts.
    pub fn run(&mut self, parts: &mut [Part], input: &[f32]) -> &[f32] {
        let tokens = input.len() / self.plan.widths[self.plan.input];
        self.tried = (tokens, Part::tentative_rows(parts).collect());
        let (offsets, width) = &self.layouts[usize::from(!self.tried.1.is_empty())];
        let place = |buffer: usize| tokens * offsets[buffer]..tokens * (offsets[buffer] + self.plan.widths[buffer]);
        let (all, output) = (tokens * width, place(self.plan.output));
        self.buffers.take(all)[place(self.plan.input)].copy_from_slice(input);
        self.run_steps(parts, tokens, |_| true);
        &self.buffers.take(all)[output]
    }

    /// See [`Runner::keep`](crate::Runner::keep).
    pub fn keep(&mut self, parts: &mut [Part]) {
        let ((tried, firsts), (offsets, width)) = (&self.tried, &self.layouts[1]);
        let tokens = parts.iter().map(|part| part.tokens.len()).sum();
        let (from, to) = (self.buffers.take::<f32>(tried * width), self.kept.take(tokens * width));
        for buffer in self.plan.redone_buffers() {
            let (row, mut at) = (self.plan.widths[buffer], tokens * offsets[buffer]);
            for (part, first) in parts.iter().zip(firsts) {
                let rows = &from[tried * offsets[buffer] + first * row..][..part.tokens.len() * row];
                to[at..][..rows.len()].copy_from_slice(rows);
                at += rows.len();
            }
        }
        std::mem::swap(&mut self.buffers, &mut self.kept);
        self.run_steps(parts, tokens, Step::is_redone);
        std::mem::swap(&mut self.buffers, &mut self.kept);
    }

    fn run_steps(&mut self, parts: &mut [Part], tokens: usize, chosen: fn(&Step) -> bool) {
        let Segment { plan, work, .. } = self;
        let (offsets, width) = &self.layouts[usize::from(!self.tried.1.is_empty())];
        let place = |buffer: usize| tokens * offsets[buffer]..tokens * (offsets[buffer] + plan.widths[buffer]);
        let buffers = self.buffers.take(tokens * width);
        self.turns.fill(&work.pool, parts);
        for (step, state) in plan.steps.iter().zip(&self.state).filter(|(step, _)| chosen(step)) {
            let (outs, rest) = carve(buffers, step.writes().into_iter().map(place).collect());
            let rows =
                Rows { level: work.pool.level(), tokens, offsets, widths: &plan.widths, rest, turns: &self.turns };
            let started = Instant::now();
            work.run(step, &rows, parts, state, outs);
            self.timings.iter_mut().for_each(|timings| timings.push((step.cost(), started.elapsed().as_secs_f64())));
        }
    }
}

/// Taps as one row of channels for each age, so that a convolution is a sum of products of rows.
fn by_age(taps: &[f32], channels: usize) -> Vector {
    let len = taps.len() / channels;
    (0..taps.len()).map(|at| taps[at % channels * len + at / channels]).collect()
}

/// Splits off `places` for writing, and returns them with the stretches around them and where those start.
fn carve(mut values: &mut [f32], places: Vec<Range<usize>>) -> (Vec<&mut [f32]>, Vec<rows::Stretch<'_>>) {
    let mut order: Vec<_> = (0..places.len()).collect();
    order.sort_by_key(|&index| places[index].start);
    let (mut outs, mut rest): (Vec<_>, _) = (places.iter().map(|_| &mut [][..]).collect(), vec![]);
    let mut at = 0;
    for index in order {
        let (before, from) = values.split_at_mut(places[index].start - at);
        (outs[index], values) = from.split_at_mut(places[index].len());
        rest.push((at, &*before));
        at = places[index].end;
    }
    rest.push((at, values));
    (outs, rest)
}
