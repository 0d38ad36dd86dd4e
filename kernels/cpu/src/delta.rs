//! The gated delta rule, token by token.
//!
//! The columns of a head's matrix do not affect each other, so it is stored as panels of 32 columns, and one panel
//! stays in the first-level cache for a run of tokens. A single pass over it applies a token's update, answers its
//! query, and recalls what the matrix holds for the next token's key.

use std::f32::consts::LOG2_E;

use hearth_quant::Delta;

use crate::memory::{Grid, LINE, prefetch_far};
use crate::panel::{Strip, WIDTH};
use crate::rows::{dot, load_some, store_some, update};
use crate::simd::{Vector, dispatch};
use crate::{Kernels, with_scratch};

/// Tokens in a run.
const RUN: usize = 16;
/// Rows that are prepared for a token: its query and key at unit length and, where each key value has its own decay,
/// those decays and the key times them.
const UNITS: usize = 4;

/// Values in a sequence's state, which starts at zero.
pub fn delta_state_len(with: &Delta) -> usize {
    with.heads * with.size * with.size.next_multiple_of(WIDTH)
}

impl Kernels {
    /// Advances one sequence's `state`, unless the tokens are `tentative`.
    /// `inputs` gives a token's `[q, k, v, log_decay, beta]`.
    pub fn delta_rule<'a>(
        &mut self,
        with: &Delta,
        tentative: bool,
        state: &mut [f32],
        inputs: &(dyn Fn(usize) -> [&'a [f32]; 5] + Sync),
        out: &mut [f32],
    ) {
        let (level, size, width) = (self.pool.level(), with.size, with.heads * with.size);
        let inputs: Vec<_> = (0..out.len() / width).map(inputs).collect();
        let head_len = delta_state_len(with) / with.heads;
        let (state, out) = (Grid::new(state, head_len), Grid::new(out, width));
        self.pool.run(with.heads, &|head| {
            // SAFETY: a head's state is its piece's alone.
            let state = unsafe { state.part(head, 0..head_len) };
            with_scratch(UNITS * RUN * size + if tentative { head_len } else { 0 }, |scratch| {
                let (units, copy) = scratch.split_at_mut(UNITS * RUN * size);
                copy.copy_from_slice(&state[..copy.len()]);
                let state = if tentative { copy } else { state }.as_chunks_mut().0;
                for first in (0..inputs.len()).step_by(RUN) {
                    let mut outs: [&mut [f32]; RUN] = Default::default();
                    for (token, row) in (first..inputs.len()).zip(&mut outs) {
                        // SAFETY: and so are its columns.
                        *row = unsafe { out.part(token, head * size..(head + 1) * size) };
                    }
                    let (run, outs) = (&inputs[first..], &mut outs);
                    match with.decays_by_key {
                        true => dispatch!(level, V => advance::<V, true>(with, head, state, run, units, outs)),
                        false => dispatch!(level, V => advance::<V, false>(with, head, state, run, units, outs)),
                    }
                }
            });
        });
    }
}

/// Takes a run off the start of `inputs`.
#[inline(always)]
fn advance<V: Vector, const BY_KEY: bool>(
    with: &Delta,
    head: usize,
    state: &mut [Strip],
    inputs: &[[&[f32]; 5]],
    units: &mut [f32],
    outs: &mut [&mut [f32]],
) {
    let (size, mut decays) = (with.size, [0.0; RUN]);
    let (run, coming) = inputs.split_at(RUN.min(inputs.len()));
    for (t, &[q, k, _, log_decay, _]) in run.iter().enumerate() {
        for (which, (x, length)) in [(q, (size as f32).sqrt().recip()), (k, 1.0)].into_iter().enumerate() {
            let x = &x[head % with.key_heads * size..][..size];
            let factor = V::splat(length / (dot::<V>(x, x) + with.epsilon).sqrt());
            update!(V, _old in &mut units[(UNITS * t + which) * size..][..size], x in x => x.mul(factor));
        }
        decays[t] = if BY_KEY { 1.0 } else { log_decay[head].exp() };
        if BY_KEY {
            let (key, rest) = units[(UNITS * t + 1) * size..].split_at_mut(size);
            let (own, decayed) = rest[..2 * size].split_at_mut(size);
            update!(V, _old in &mut *own, x in log_decay[head * size..] => x.mul(V::splat(LOG2_E)).exp2());
            update!(V, _old in decayed, key in key, decay in own => key.mul(decay));
        }
    }
    let unit = |t: usize, which: usize| &units[(UNITS * t + which) * size..][..size];
    let recalling = |t: usize| unit(t, if BY_KEY { 3 } else { 1 });
    for (index, panel) in state.chunks_exact_mut(size).enumerate() {
        for left in (0..WIDTH).step_by(2 * V::LANES) {
            let columns = [left, left + V::LANES];
            let mut known = [V::zero(); 2];
            for (strip, &k) in panel.iter().zip(recalling(0)) {
                for half in 0..2 {
                    known[half] = V::load(&strip[columns[half]..]).fma(V::splat(k), known[half]);
                }
            }
            for (t, &[_, _, v, _, beta]) in run.iter().enumerate() {
                // Rows lie too far apart for the hardware to prefetch them.
                let key = head % with.key_heads * size;
                let coming = coming.get(t).map(|[q, k, v, ..]| [&q[key..], &k[key..], &v[head * size..]]);
                for row in coming.iter().flatten().copied().chain([&*outs[t]]) {
                    columns.iter().for_each(|column| prefetch_far(row.as_ptr().addr() + 4 * (index * WIDTH + column)));
                }
                let (decay, v) = (V::splat(decays[t]), &v[head * size..][..size]);
                let places = [size.min(index * WIDTH + left), size.min(index * WIDTH + left + V::LANES)];
                let (mut change, mut answer) = ([V::zero(); 2], [V::zero(); 2]);
                for half in 0..2 {
                    change[half] =
                        load_some::<V>(&v[places[half]..]).sub(known[half].mul(decay)).mul(V::splat(beta[head]));
                }
                known = [V::zero(); 2];
                let (q, k, own, next) = (unit(t, 0), unit(t, 1), unit(t, 2), recalling((t + 1).min(run.len() - 1)));
                for (i, strip) in panel[..size].iter_mut().enumerate() {
                    let decay = if BY_KEY { V::splat(own[i]) } else { decay };
                    for half in 0..2 {
                        prefetch_far(strip.as_ptr().addr() + size * size_of::<Strip>() + half * LINE);
                        let value = V::splat(k[i]).fma(change[half], V::load(&strip[columns[half]..]).mul(decay));
                        value.store(&mut strip[columns[half]..]);
                        answer[half] = value.fma(V::splat(q[i]), answer[half]);
                        known[half] = value.fma(V::splat(next[i]), known[half]);
                    }
                }
                for (answer, place) in answer.into_iter().zip(places) {
                    match &mut outs[t][place..] {
                        out if out.len() >= V::LANES => answer.store(out),
                        out => store_some(answer, out),
                    }
                }
            }
        }
    }
}
