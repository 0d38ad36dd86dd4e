//! Measures what guessing ahead costs and gains.

use std::time::Instant;

use serde::Serialize;

use super::Sequence;
use crate::runner::{FEW, Result, Runner};
use crate::serve::draft::{Costs, Drafter, settle};
use crate::state::PAGE;

/// Drafting near the start of a sequence.
#[derive(Serialize)]
pub struct Drafts {
    /// Whether the model's own draft block is loaded.
    pub block: bool,
    /// The time of steps of 2, 4 and 8 tokens, guesses included, in steps of one token.
    pub steps: [f64; 3],
    /// Greedy writing of new text, and then of text that the prompt holds.
    pub texts: [Drafted; 2],
}

/// One text. Speeds are in tokens a second.
#[derive(Serialize)]
pub struct Drafted {
    /// `new` or `repeated`.
    pub text: &'static str,
    /// Without guesses.
    pub plain: f64,
    /// With them.
    pub drafted: f64,
    /// The share of the checked guesses that were right.
    pub acceptance: Option<f64>,
    /// Tokens written in a step.
    pub per_step: f64,
}

/// Measures with the model's own `text` and replies of `tokens`, if it can be drafted and has the context.
pub fn measure(runner: &mut Runner, text: &[u32], tokens: usize) -> Result<Option<Drafts>> {
    if !runner.can_guess() || runner.context() < text.len() + 4 * (tokens + FEW) {
        return Ok(None);
    }
    // Sizes take turns, so that all meet the same expert cache.
    let (mut sequence, mut times, mut costs) = (Sequence::new(runner)?, [const { vec![] }; FEW], Costs::new());
    for len in [1, 2, 1, 4, 1, FEW, 1, 3].into_iter().cycle() {
        let Some(ids) = text.get(sequence.done..sequence.done + len) else { break };
        let started = Instant::now();
        sequence.verify(ids, |_| len)?;
        times[len - 1].push(started.elapsed().as_secs_f64());
        costs.record(len, started.elapsed().as_secs_f64());
    }
    drop(sequence);
    let median = |len: usize| {
        times[len - 1].sort_by(f64::total_cmp);
        times[len - 1][times[len - 1].len() / 2]
    };
    let [one, steps @ ..] = [1, 2, 4, FEW].map(median);

    let mut compare = |text, prompt: &[u32]| -> Result<_> {
        let (ids, plain) = write(runner, prompt, tokens, None)?;
        let (_, drafted) = write(runner, prompt, tokens, Some(&mut costs))?;
        Ok((ids, Drafted { text, plain: plain.drafted, ..drafted }))
    };
    let (ids, new) = compare("new", &text[..2])?;
    let (_, repeated) = compare("repeated", &[&ids[..], &ids, &ids[..FEW.min(ids.len())]].concat())?;
    Ok(Some(Drafts { block: runner.has_draft_block(), steps: steps.map(|step| step / one), texts: [new, repeated] }))
}

/// The prompt with its reply, which is drafted if there are `costs`.
fn write(
    runner: &mut Runner,
    prompt: &[u32],
    count: usize,
    mut costs: Option<&mut Costs>,
) -> Result<(Vec<u32>, Drafted)> {
    let (mut sequence, mut ids, mut drafter) = (Sequence::new(runner)?, prompt.to_vec(), Drafter::new());
    for piece in prompt[..prompt.len() - 1].chunks(sequence.runner.max_tokens()) {
        sequence.step(piece, |runner, parts| runner.run(parts).map(drop))?;
    }
    let (started, mut steps, mut guessed) = (Instant::now(), 0, 0);
    while ids.len() < prompt.len() + count {
        let (done, began, mut tried, mut made) = (sequence.done, Instant::now(), vec![ids[ids.len() - 1]], 0);
        if let Some(costs) = &mut costs {
            let reach = if sequence.runner.has_draft_block() { sequence.pages.len() * PAGE - done } else { 0 };
            drafter.guess(&ids, &[], FEW, reach);
            let ask = |_, before: &[u32]| sequence.guess(*before.last().unwrap_or(&tried[0]), before.len());
            let counts;
            (counts, made) = settle(costs, 1, &mut [&mut drafter], ask)?;
            tried.extend(&drafter.guesses[..counts[0]]);
        }
        let making = began.elapsed().as_secs_f64();
        sequence.verify(&tried, |best| {
            let right = tried[1..].iter().zip(best).take_while(|(guess, token)| guess == token).count();
            for &token in &best[..=right] {
                ids.push(token);
                drafter.follow(&ids);
            }
            right + 1
        })?;
        if let Some(costs) = &mut costs {
            costs.record(tried.len(), began.elapsed().as_secs_f64() - making);
            costs.record_block(made, making);
        }
        (steps, guessed) = (steps + 1, guessed + tried.len() - 1);
    }
    let written = (ids.len() - prompt.len()) as f64;
    let (speed, steps) = (written / started.elapsed().as_secs_f64(), f64::from(steps));
    let acceptance = (guessed > 0).then(|| (written - steps) / guessed as f64);
    Ok((ids, Drafted { text: "", plain: speed, drafted: speed, acceptance, per_step: written / steps }))
}

impl Sequence<'_> {
    /// Runs a token and some guesses. `judge` gets the likeliest token after each, and says how many of them stand.
    fn verify(&mut self, tokens: &[u32], judge: impl FnOnce(&[u32]) -> usize) -> Result<()> {
        let stand = self.step(tokens, |runner, parts| {
            (parts[0].outputs, parts[0].tentative) = (tokens.len(), tokens.len() > 1);
            let logits = runner.run(parts)?;
            let stand = judge(&Vec::from_iter((0..tokens.len()).map(|row| logits.row(row).best())));
            if std::mem::take(&mut parts[0].tentative) {
                parts[0].tokens = &parts[0].tokens[..stand];
                runner.keep(parts)?;
            }
            Ok(stand)
        })?;
        self.done -= tokens.len() - stand;
        Ok(())
    }

    fn guess(&mut self, token: u32, index: usize) -> Result<(u32, f32)> {
        let done = self.done;
        self.done += index;
        let guess = self.step(&[token], |runner, parts| {
            runner.guess(&mut parts[0], index > 0).map(|list| (list.best(), list.lead()))
        });
        self.done = done;
        guess
    }
}
