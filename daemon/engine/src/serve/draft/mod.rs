//! Guesses at a reply's next tokens. `docs/drafting.md` has the rules.
//!
//! A guess never chooses a token. It only lets a step compute the logits that follow it, which are used if the sampler
//! chooses that same token.

mod costs;
mod lookup;

use std::collections::VecDeque;

pub use costs::Costs;
use costs::Offer;
use lookup::Lookup;

use crate::runner::{FEW, Result};

/// The chance that a draft block's first, second or a later guess is right, until the text shows its own.
const BLOCK_PRIORS: [f64; 3] = [0.75, 0.65, 0.6];
/// A guess is judged by how far its logit leads the next. For each class, the least lead and the chance at first.
const LEADS: [(f32, f64); 6] = [(0.0, 0.3), (0.25, 0.45), (0.5, 0.55), (1.0, 0.7), (2.0, 0.85), (4.0, 0.95)];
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
    by_lead: [Odds; LEADS.len()],
    /// The draft block's last guesses that no token has tested yet, each with the indices of its two odds.
    untested: VecDeque<(u32, [usize; 2])>,
    /// Tokens since it last guessed.
    rested: usize,
    /// The next tokens.
    pub guesses: Vec<u32>,
    /// For each, and for those that the draft block could add, the chance that it is right if those before it are.
    chances: Vec<f64>,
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
            by_lead: LEADS.map(|(_, chance)| Odds::new(chance)),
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
        if let Some((token, [place, lead])) = self.untested.pop_front() {
            let right = tokens.last() == Some(&token);
            self.block[place].count(right);
            self.by_lead[lead].count(right);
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
        (self.guesses, self.chances) = found.into_iter().take(most).unzip();

        let odds = (0..reach.min(most).min(FEW - 1)).map(|index| self.block[index.min(self.block.len() - 1)].chance());
        // The other guesses cost nothing to make.
        let gain = |chances: &[f64]| in_a_row(chances).take(4).sum::<f64>();
        let (odds, other) = (Vec::from_iter(odds), gain(&self.chances));
        if gain(&odds) > if self.rested >= BLOCK_TRIAL && other < 1.0 { 0.0 } else { 1.25 * other } {
            // A guess that proves doubtful need not be checked, so making one is worth more than its odds say.
            (self.guesses, self.chances) = (vec![], odds.into_iter().map(f64::sqrt).collect());
        }
    }

    fn offer(&self) -> Offer {
        Offer { chances: in_a_row(&self.chances).collect(), ready: self.guesses.len() }
    }

    /// Whether the draft block is to have a try, whatever its odds.
    fn is_due(&self) -> bool {
        self.rested >= BLOCK_TRIAL && self.guesses.len() < self.chances.len()
    }

    /// Takes the draft block's next guess.
    fn add(&mut self, (token, lead): (u32, f32)) {
        let (index, class) = (self.guesses.len(), LEADS.iter().rposition(|&(least, _)| lead >= least).unwrap_or(0));
        // A try is checked too, since the cost of that may have changed as well.
        self.chances[index] = if self.is_due() { 1.0 } else { self.by_lead[class].chance() };
        self.guesses.push(token);
        self.untested.truncate(index);
        self.untested.push_back((token, [index.min(self.block.len() - 1), class]));
        self.rested = 0;
    }
}

/// For each guess, the chance that it is right along with those before it.
fn in_a_row(chances: &[f64]) -> impl Iterator<Item = f64> {
    chances.iter().scan(1.0, |all, chance| Some(*all * chance).inspect(|&now| *all = now))
}

/// Decides how many guesses of each drafter join a step of `sure` tokens, and has the draft block make them for as long as
/// one more promises to pay. `ask` gives its guess and that guess's lead, for a drafter's index and its guesses so far.
/// Also returns how many it made.
pub fn settle(
    costs: &mut Costs,
    sure: usize,
    drafters: &mut [&mut Drafter],
    mut ask: impl FnMut(usize, &[u32]) -> Result<(u32, f32)>,
) -> Result<(Vec<usize>, usize)> {
    let (mut offers, mut made) = (Vec::from_iter(drafters.iter().map(|drafter| drafter.offer())), 0);
    for (index, drafter) in drafters.iter_mut().enumerate() {
        while drafter.is_due() || costs.best(sure, &offers, made)[index] > drafter.guesses.len() {
            drafter.add(ask(index, &drafter.guesses)?);
            (offers[index], made) = (drafter.offer(), made + 1);
        }
        offers[index].chances.truncate(drafter.guesses.len());
    }
    Ok((costs.choose(sure, &offers, made), made))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubtful_guesses_are_left_out_once_their_lead_has_shown_it() {
        let (mut drafter, mut costs, mut text, mut checked) = (Drafter::new(), Costs::new(), vec![0], [0; 2]);
        while text.len() < 3000 {
            drafter.guess(&text, &[], FEW, FEW);
            // Each fifth guess is wrong, with a lead that the priors trust.
            let ask = |_, before: &[u32]| {
                let at = (text.len() + before.len()) as u32;
                Ok(if at.is_multiple_of(5) { (u32::MAX, 2.0) } else { (at, 1.0) })
            };
            let count = settle(&mut costs, 1, &mut [&mut drafter], ask).unwrap().0[0];
            let right = drafter.guesses[..count].iter().take_while(|&&guess| guess != u32::MAX).count();
            checked = [checked[0] + right, checked[1] + count - right];
            for _ in 0..=right {
                text.push(text.len() as u32);
                drafter.follow(&text);
            }
        }
        assert!(checked[0] > 2200 && checked[1] < 100, "{checked:?} of 2,400 and 600");
    }

    /// The speed of a model's second to fourth reply against that without guesses, where a further token adds `slope`
    /// to a step, and a wrong one `wrong` more. The first step of each size takes long, as on a card.
    fn early_speedup(slope: f64, wrong: f64, seed: u64) -> f64 {
        let (mut costs, mut random, mut tried, mut time) =
            (Costs::new(), fastrand::Rng::with_seed(seed), [false; FEW], 0.0);
        let mut normal = move || (0..12).map(|_| random.f32()).sum::<f32>() - 6.0;
        for reply in 0..4 {
            let (mut drafter, mut text) = (Drafter::new(), vec![0]);
            costs.record(64, 8.0);
            while text.len() < 256 {
                drafter.guess(&text, &[], 256 - text.len(), FEW);
                // The right token leads the best other one four times in five.
                let ask = |_, before: &[u32]| {
                    let (lead, at) = (1.1 + 1.3 * normal(), (text.len() + before.len()) as u32);
                    Ok(if lead > 0.0 { (at, lead) } else { (u32::MAX, (0.4 * normal()).abs().min(-lead)) })
                };
                let (counts, made) = settle(&mut costs, 1, &mut [&mut drafter], ask).unwrap();
                let right = drafter.guesses[..counts[0]].iter().take_while(|&&guess| guess != u32::MAX).count();
                let first = if std::mem::replace(&mut tried[counts[0]], true) { 0.0 } else { 4.0 };
                let usual = 1.0 + slope * counts[0] as f64 + wrong * (counts[0] - right) as f64;
                let (step, making) = (usual * (1.0 + 0.3 * slope * f64::from(normal())) + first, 0.09 * made as f64);
                costs.record(1 + counts[0], step);
                costs.record_block(made, making);
                time += if reply > 0 { step + making } else { 0.0 };
                for _ in 0..=right {
                    text.push(text.len() as u32);
                    drafter.follow(&text);
                }
            }
        }
        3.0 * 256.0 / time
    }

    #[test]
    fn first_replies_gain_although_the_first_step_of_each_size_is_slow() {
        for (slope, wrong, least) in [(0.18, 0.0, 1.7), (0.4, 0.25, 1.2)] {
            let mean = (0..20).map(|seed| early_speedup(slope, wrong, seed)).sum::<f64>() / 20.0;
            assert!(mean > least, "slope {slope}: {mean}");
        }
    }
}
