//! Guesses at a reply's next tokens. `docs/drafting.md` has the rules.
//!
//! A guess never chooses a token. It only lets a step compute the logits that follow it, which are used if the sampler
//! chooses that same token.

mod costs;
mod lookup;

pub use costs::Costs;
use lookup::Lookup;

use crate::runner::FEW;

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
    /// The next tokens.
    pub guesses: Vec<u32>,
    /// For each, the chance that it is right along with those before it.
    pub chances: Vec<f64>,
}

impl Drafter {
    pub fn new() -> Drafter {
        let forced = [0.95, 0.6].map(Odds::new);
        Drafter { lookup: Lookup::new(), forced, offered: None, guesses: vec![], chances: vec![] }
    }

    /// Takes in the whole text, after each token that is written.
    pub fn follow(&mut self, tokens: &[u32]) {
        self.lookup.follow(tokens);
        if let Some((token, last)) = self.offered.take() {
            self.forced[usize::from(last)].count(tokens.last() == Some(&token));
        }
    }

    /// Makes up to `most` guesses at what follows the text. `forced` spells what a constraint leaves no choice about.
    pub fn guess(&mut self, tokens: &[u32], forced: &[u32], most: usize) {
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
    }
}
