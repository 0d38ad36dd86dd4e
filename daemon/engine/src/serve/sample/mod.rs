//! Chooses a token from a row of logits.
//!
//! A row is a megabyte, and on a GPU it arrives cold. So everything here starts from the maxima of the row's runs and
//! reads only the runs that can change the outcome. The result is still exact.

mod scores;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use scores::{Change, Scores};

use super::{EngineError, Logprobs, Sampling};
use crate::logits::{RUN, Row};

/// One reply's settings, history and random numbers.
pub struct Sampler {
    settings: Sampling,
    /// For each run, its tokens whose logits are changed.
    changes: Vec<Vec<Change>>,
    /// The runs in which a logit may be raised, so that their maximum bounds nothing.
    raised: Vec<usize>,
    /// The tokens under the repeat penalty, oldest first.
    recent: VecDeque<u32>,
    random: fastrand::Rng,
}

impl Sampler {
    /// All token ids must be below `vocabulary`.
    pub fn new(settings: Sampling, prompt: &[u32], vocabulary: usize) -> Sampler {
        let mut sampler = Sampler {
            random: settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            changes: vec![vec![]; vocabulary.div_ceil(RUN)],
            raised: vec![],
            recent: VecDeque::new(),
            settings,
        };
        for (token, bias) in std::mem::take(&mut sampler.settings.logit_bias) {
            sampler.change(token, bias > 0.0).offset = bias;
        }
        for &token in &prompt[prompt.len().saturating_sub(sampler.settings.repeat_last)..] {
            sampler.remember(token);
        }
        sampler
    }

    /// Chooses the next token among those that `mask` allows.
    pub fn choose(&mut self, row: Row, mask: Option<&[u32]>) -> Result<u32, EngineError> {
        let Sampling { temperature, top_k, top_p, min_p, repeat_penalty, .. } = self.settings;
        let mut scores = Scores::new(row)?.changed(&self.changes, &self.raised, repeat_penalty, mask);
        let limited = temperature > 0.0 && (1..row.values.len()).contains(&top_k);
        let best = scores.best(if limited { top_k } else { 1 });
        let (Some(&(first, top)), Some(&(_, last))) = (best.first(), best.last()) else {
            return Err(EngineError::Constraint("no token is allowed".into()));
        };
        if temperature == 0.0 || top_k == 1 || !top.is_finite() {
            return Ok(first);
        }
        // Each filter keeps the logits from some floor up. That of top-p depends on a sum over the whole row, but
        // whether one token clears it is mostly plain from a few runs: so draw first, and draw again if it does not.
        let kept = if limited { last } else { f32::MIN };
        let mut floor = kept.max(top + min_p.ln());
        loop {
            let (token, logit) = scores.draw(top, floor, temperature, &mut self.random);
            if top_p >= 1.0 || logit == top || scores.share_above_is_under(top_p, logit, top, kept) {
                return Ok(token);
            }
            floor = logit.next_up();
        }
    }

    /// Takes note of a token of the reply.
    pub fn accept(&mut self, token: u32) {
        let Sampling { presence_penalty, frequency_penalty, .. } = self.settings;
        if presence_penalty != 0.0 || frequency_penalty != 0.0 {
            let change = self.change(token, presence_penalty < 0.0 || frequency_penalty < 0.0);
            change.offset -= frequency_penalty + if change.written { 0.0 } else { presence_penalty };
            change.written = true;
        }
        self.remember(token);
    }

    fn remember(&mut self, token: u32) {
        if self.settings.repeat_penalty == 1.0 {
            return;
        }
        self.change(token, self.settings.repeat_penalty < 1.0).recent += 1;
        self.recent.push_back(token);
        if self.recent.len() > self.settings.repeat_last
            && let Some(oldest) = self.recent.pop_front()
        {
            self.change(oldest, false).recent -= 1;
        }
    }

    fn change(&mut self, token: u32, raises: bool) -> &mut Change {
        let (run, index) = (token as usize / RUN, token as usize % RUN);
        if raises && !self.raised.contains(&run) {
            self.raised.push(run);
        }
        let changes = &mut self.changes[run];
        let place = changes.iter().position(|change| change.index == index).unwrap_or_else(|| {
            changes.push(Change { index, ..Change::default() });
            changes.len() - 1
        });
        &mut changes[place]
    }
}

/// The model's own log-probabilities of `token` and of the `top` likeliest tokens.
pub fn logprobs(row: Row, token: u32, top: usize) -> Result<Logprobs, EngineError> {
    let mut scores = Scores::new(row)?;
    let best = scores.best(top.max(1));
    let log_total = best[0].1 + scores.total(best[0].1).ln();
    Ok(Logprobs {
        // JSON has no infinity.
        chosen: (row.values[token as usize] - log_total).max(f32::MIN),
        top: best.into_iter().take(top).map(|(token, logit)| (token, logit - log_total)).collect(),
    })
}

impl Sampling {
    /// Refuses values that have no meaning.
    pub(super) fn check(&self) -> Result<(), EngineError> {
        let rules = [
            ("temperature", "0 or more", (0.0..f32::INFINITY).contains(&self.temperature)),
            ("top_p", "from 0 to 1", (0.0..=1.0).contains(&self.top_p)),
            ("min_p", "from 0 to 1", (0.0..=1.0).contains(&self.min_p)),
            ("repeat_penalty", "more than 0", self.repeat_penalty > 0.0 && self.repeat_penalty.is_finite()),
            ("presence_penalty", "finite", self.presence_penalty.is_finite()),
            ("frequency_penalty", "finite", self.frequency_penalty.is_finite()),
            ("logit_bias", "below infinity", self.logit_bias.iter().all(|&(_, bias)| bias < f32::INFINITY)),
        ];
        match rules.into_iter().find(|&(_, _, holds)| !holds) {
            Some((setting, range, _)) => Err(EngineError::Sampling { setting, range }),
            None => Ok(()),
        }
    }
}
