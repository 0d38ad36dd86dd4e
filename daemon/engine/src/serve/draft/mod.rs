//! Guesses at a reply's next tokens. `docs/drafting.md` has the rules.
//!
//! A guess never chooses a token. It only lets a step compute the logits that follow it, which are used if the sampler
//! chooses that same token.

mod costs;
mod lookup;

use std::collections::VecDeque;

pub use costs::Costs;
use lookup::Lookup;

use crate::runner::{FEW, Result};

/// The chance that a draft block's first, second or a later guess is right, until the text shows its own.
const BLOCK_PRIORS: [f64; 3] = [0.75, 0.65, 0.6];
/// Its odds are learned only by running it, so it gets a try after this many tokens without one.
const BLOCK_TRIAL: usize = 96;

/// The chance that some kind of guess is right, by the last few dozen.
#[derive(Clone, Copy)]
struct Odds {
    right: f64,
    all: f64,
}

impl Odds {
    fn new(chance: f64) -> Odds {
        Odds { right: 3.0 * chance, all: 3.0 }
    }

    fn count(&mut self, right: bool) {
        *self = Odds { right: 0.97 * self.right + f64::from(right), all: 0.97 * self.all + 1.0 };
    }

    fn chance(&self) -> f64 {
        self.right / self.all
    }
}

/// One reply's guesses.
pub struct Drafter {
    lookup: Lookup,
    /// The odds of a token that spells what a constraint forces: one with more to follow, and the last, which the model
    /// may join with what comes next.
    forced: [Odds; 2],
    /// The first forced token that was last offered, and whether it was the last too.
    offered: Option<(u32, bool)>,
    block: [Odds; BLOCK_PRIORS.len()],
    /// The draft block's last guesses that no token has tested yet, each with the index of its odds.
    untested: VecDeque<(u32, usize)>,
    /// Tokens since it last guessed.
    rested: usize,
    /// The next tokens. There are none while the draft block has yet to make them.
    pub guesses: Vec<u32>,
    /// For each, the chance that it is right along with those before it.
    pub chances: Vec<f64>,
}

impl Drafter {
    pub fn new() -> Drafter {
        let forced = [0.95, 0.6].map(Odds::new);
        let (block, untested) = (BLOCK_PRIORS.map(Odds::new), VecDeque::new());
        Drafter {
            lookup: Lookup::new(),
            forced,
            offered: None,
            block,
            untested,
            rested: 0,
            guesses: vec![],
            chances: vec![],
        }
    }

    /// Takes in the whole text, after each token that is written.
    pub fn follow(&mut self, tokens: &[u32]) {
        self.lookup.follow(tokens);
        if let Some((token, last)) = self.offered.take() {
            self.forced[usize::from(last)].count(tokens.last() == Some(&token));
        }
        self.rested += 1;
        if let Some((token, index)) = self.untested.pop_front() {
            let right = tokens.last() == Some(&token);
            self.block[index].count(right);
            self.untested.retain(|_| right);
        }
    }

    /// Makes up to `most` guesses at what follows the text. `forced` spells what a constraint leaves no choice about.
    /// Where a draft block could make up to `reach` better ones, only their chances are set.
    pub fn guess(&mut self, tokens: &[u32], forced: &[u32], most: usize, reach: usize) {
        let mut found: Vec<(u32, f64)> = self.lookup.guesses(tokens).take(FEW).collect();
        if found.iter().zip(forced).any(|(found, &forced)| found.0 != forced) {
            found.clear();
        }
        for (index, &token) in forced.iter().enumerate().take(FEW) {
            let chance = self.forced[usize::from(index + 1 == forced.len())].chance();
            match found.get_mut(index) {
                Some((_, known)) => *known = known.max(chance),
                None => found.push((token, chance)),
            }
        }
        self.offered = forced.first().map(|&token| (token, forced.len() == 1));
        let mut all = 1.0;
        let with_those_before = |(token, chance): (u32, f64)| {
            all *= chance;
            (token, all)
        };
        (self.guesses, self.chances) = found.into_iter().take(most).map(with_those_before).unzip();

        let odds = (0..reach.min(most).min(FEW - 1)).map(|index| self.block[index.min(self.block.len() - 1)].chance());
        let mut chances = Vec::from_iter(odds.scan(1.0, |all, chance| Some(*all * chance).inspect(|&now| *all = now)));
        // The other guesses cost nothing to make.
        let gain = |chances: &[f64]| chances.iter().take(4).sum::<f64>();
        let due = self.rested >= BLOCK_TRIAL && gain(&self.chances) < 1.0;
        chances.iter_mut().take(due.into()).for_each(|chance| *chance = 1.0);
        if gain(&chances) > if due { 0.0 } else { 1.25 * gain(&self.chances) } {
            (self.guesses, self.chances) = (vec![], chances);
        }
    }

    /// The chances of its guesses, and whether the draft block has yet to make them.
    pub fn offer(&self) -> (&[f64], bool) {
        (&self.chances, self.guesses.is_empty())
    }

    /// Has the draft block make `count` guesses at what follows `token`, unless there are others. `step` gives its
    /// guess after a token that follows so many guesses. Returns how many it made.
    pub fn make(
        &mut self,
        count: usize,
        mut token: u32,
        mut step: impl FnMut(u32, usize) -> Result<u32>,
    ) -> Result<usize> {
        if count == 0 || !self.guesses.is_empty() {
            return Ok(0);
        }
        (self.untested, self.rested) = (VecDeque::new(), 0);
        for index in 0..count {
            token = step(token, index)?;
            self.guesses.push(token);
            self.untested.push_back((token, index.min(self.block.len() - 1)));
        }
        Ok(count)
    }
}
