//! A row of logits after bias, penalties and mask, worked out one run at a time and only on demand.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::logits::{RUN, Row, maximum};
use crate::serve::EngineError;

/// Mask words in a run.
const WORDS: usize = RUN / 32;

/// A weight under `e` to this power counts as none: a million of them would not change a sum of `f32`s that holds 1.
const NEGLIGIBLE: f32 = -31.0;

/// What is done to one token's logit.
#[derive(Clone, Default)]
pub struct Change {
    /// The token's place in its run.
    pub index: usize,
    /// The sum of its bias and its presence and frequency penalties.
    pub offset: f32,
    /// Whether the reply holds it.
    pub written: bool,
    /// How often it occurs within the repeat penalty's reach.
    pub recent: usize,
}

pub struct Scores<'a> {
    values: &'a [f32],
    /// No score in a run is above its bound. After [`Scores::best`], no bound is above the best score.
    bounds: Vec<f32>,
    changes: &'a [Vec<Change>],
    repeat_penalty: f32,
    mask: Option<&'a [u32]>,
}

impl<'a> Scores<'a> {
    pub fn new(row: Row<'a>) -> Result<Scores<'a>, EngineError> {
        if !maximum(row.maxima).is_finite() {
            return Err(EngineError::NotFinite);
        }
        Ok(Scores { values: row.values, bounds: row.maxima.to_vec(), changes: &[], repeat_penalty: 1.0, mask: None })
    }

    pub fn changed(
        mut self,
        changes: &'a [Vec<Change>],
        raised: &[usize],
        repeat_penalty: f32,
        mask: Option<&'a [u32]>,
    ) -> Scores<'a> {
        raised.iter().for_each(|&run| self.bounds[run] = f32::INFINITY);
        if let Some(mask) = mask {
            let mut runs = mask.chunks(WORDS);
            for bound in &mut self.bounds {
                if runs.next().is_none_or(|words| words.iter().all(|&word| word == 0)) {
                    *bound = f32::NEG_INFINITY;
                }
            }
        }
        Scores { changes, repeat_penalty, mask, ..self }
    }

    /// The `count` best tokens with their scores, in order, and the lower id first among equals.
    pub fn best(&mut self, count: usize) -> Vec<(u32, f32)> {
        // With the most promising runs first, the bar is soon too high for nearly all others.
        let mut order: Vec<_> = self.bounds.iter().zip(0u32..).map(|(&bound, run)| Reverse(rank(bound, run))).collect();
        if count < order.len() {
            order.select_nth_unstable(count - 1);
        }
        let (mut best, mut bar) = (BinaryHeap::new(), f32::MIN);
        for Reverse(ranked) in order {
            let (run, bound) = unrank(ranked);
            if bound < bar {
                continue;
            }
            let scores = self.run(run as usize);
            self.bounds[run as usize] = maximum(&scores);
            for (token, score) in (run * RUN as u32..).zip(scores) {
                if score >= bar {
                    best.push(Reverse(rank(score, token)));
                    if best.len() > count {
                        best.pop();
                    }
                    bar = best.peek().filter(|_| best.len() == count).map_or(bar, |worst| unrank(worst.0).1);
                }
            }
        }
        best.into_sorted_vec().into_iter().map(|ranked| unrank(ranked.0)).collect()
    }

    /// Draws a token with a score of `floor` or more, by rejection: a run is picked by the most weight that it could
    /// have, and once read it counts with the weight that it has.
    pub fn draw(&self, top: f32, floor: f32, temperature: f32, random: &mut fastrand::Rng) -> (u32, f32) {
        let scale = Scale { top, floor, factor: temperature.recip().min(f32::MAX) };
        let mut runs = self.ceilings(scale);
        loop {
            let mut point = random.f64() * runs.iter().map(|(_, weight)| weight).sum::<f64>();
            let Some(place) = land(&mut point, runs.iter().map(|&(_, weight)| weight)) else { continue };
            let run = runs[place].0;
            let scores = self.run(run);
            let weights = scale.weights(scores);
            if let Some(index) = land(&mut point, weights.into_iter().map(f64::from)) {
                return ((run * RUN + index) as u32, scores[index]);
            }
            runs[place].1 = sum(weights);
        }
    }

    /// Whether, among the scores of `floor` or more, those above `score` hold less than `share` of the probability.
    pub fn share_above_is_under(&self, share: f32, score: f32, top: f32, floor: f32) -> bool {
        let (all, higher) = (Scale { top, floor, factor: 1.0 }, Scale { top, floor: score.next_up(), factor: 1.0 });
        let above: f64 = self.weights(higher).sum();
        let needed = above / f64::from(share);
        let mut runs = self.ceilings(all);
        runs.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
        let (mut known, mut unknown) = (0.0, runs.iter().map(|(_, weight)| weight).sum::<f64>());
        for (run, ceiling) in runs {
            if known > needed || known + unknown <= needed {
                break;
            }
            known += sum(all.weights(self.run(run)));
            unknown -= ceiling;
        }
        known > needed
    }

    /// The sum of `exp(score - top)`.
    pub fn total(&self, top: f32) -> f32 {
        self.weights(Scale { top, floor: f32::MIN, factor: 1.0 }).sum::<f64>() as f32
    }

    /// The weight of each run that has any.
    fn weights(&self, scale: Scale) -> impl Iterator<Item = f64> {
        self.ceilings(scale).into_iter().map(move |(run, _)| sum(scale.weights(self.run(run))))
    }

    /// The runs that may have any weight, each with the most that it could have.
    fn ceilings(&self, scale: Scale) -> Vec<(usize, f64)> {
        let reached = self.bounds.iter().enumerate().filter(|&(_, &bound)| bound >= scale.floor);
        let ceilings = reached.map(|(run, &bound)| (run, RUN as f64 * f64::from(scale.weight(bound))));
        ceilings.filter(|&(_, ceiling)| ceiling > 0.0).collect()
    }

    fn run(&self, run: usize) -> [f32; RUN] {
        let values = &self.values[run * RUN..self.values.len().min((run + 1) * RUN)];
        let mut scores = [f32::NEG_INFINITY; RUN];
        scores[..values.len()].copy_from_slice(values);
        for change in self.changes.get(run).into_iter().flatten() {
            let score = &mut scores[change.index];
            if change.recent > 0 {
                *score = if *score > 0.0 { *score / self.repeat_penalty } else { *score * self.repeat_penalty };
            }
            *score += change.offset;
        }
        if let Some(mask) = self.mask {
            for (word, scores) in (run * WORDS..).zip(scores.chunks_mut(32)) {
                let word = mask.get(word).copied().unwrap_or(0);
                for (bit, score) in scores.iter_mut().enumerate() {
                    *score = if word & (1 << bit) == 0 { f32::NEG_INFINITY } else { *score };
                }
            }
        }
        scores
    }
}

/// Turns scores into weights: `exp(factor · (score - top))` from `floor` up, and none below.
#[derive(Clone, Copy)]
struct Scale {
    top: f32,
    floor: f32,
    factor: f32,
}

impl Scale {
    /// Has neither branch nor call, so that loops over it become vector code. The relative error is under 10⁻⁵.
    #[inline(always)]
    fn weight(self, score: f32) -> f32 {
        const ROUND: f32 = 12_582_912.0; // 1.5 · 2²³: adding it leaves a whole number in the low bits
        let x = (score - self.top) * self.factor;
        let rounded = x * std::f32::consts::LOG2_E + ROUND;
        let r = x - (rounded - ROUND) * std::f32::consts::LN_2;
        let series = 1.0 + r * (1.0 + r * (1.0 / 2.0 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0)))));
        let weight = f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23));
        if (score >= self.floor) & (x > NEGLIGIBLE) { weight } else { 0.0 }
    }

    fn weights(self, mut scores: [f32; RUN]) -> [f32; RUN] {
        scores.iter_mut().for_each(|score| *score = self.weight(*score));
        scores
    }
}

fn sum(weights: [f32; RUN]) -> f64 {
    let add = |lanes: [f32; 8], next: &[f32; 8]| std::array::from_fn(|lane| lanes[lane] + next[lane]);
    weights.as_chunks().0.iter().fold([0.0; 8], add).into_iter().map(f64::from).sum()
}

/// With the weights laid end to end, which one `point` lies in. It is left as the distance into that one.
fn land(point: &mut f64, mut weights: impl Iterator<Item = f64>) -> Option<usize> {
    weights.position(|weight| {
        let inside = *point < weight;
        *point -= if inside { 0.0 } else { weight };
        inside
    })
}

/// A score and an id as one integer that orders by score, and puts the lower id higher.
fn rank(score: f32, id: u32) -> i64 {
    (i64::from(flip(score.to_bits() as i32)) << 32) | i64::from(!id)
}

fn unrank(ranked: i64) -> (u32, f32) {
    (!(ranked as u32), f32::from_bits(flip((ranked >> 32) as i32) as u32))
}

fn flip(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}
