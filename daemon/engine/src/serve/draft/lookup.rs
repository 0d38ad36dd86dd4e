//! Guesses that a text goes on as it did the last time that it ended like this.

use std::collections::HashMap;

use super::Odds;

/// Matches count as equally good from this length on.
const LONGEST: usize = 32;
/// How many of the latest places with the same two tokens are compared.
const CANDIDATES: usize = 48;
/// For matches from these lengths on, the chance that the next token agrees too, until the text shows its own.
const PRIORS: [(usize, f64); 6] = [(2, 0.25), (3, 0.35), (4, 0.5), (6, 0.65), (10, 0.8), (20, 0.9)];

/// An index of one sequence. Every token tests its guess, whether or not a step did, so its odds cost nothing to learn.
pub struct Lookup {
    /// For two tokens, the last position that follows them. For each position, the previous such one, or 0.
    latest: HashMap<[u32; 2], u32>,
    earlier: Vec<u32>,
    /// The position that the next token is guessed from, and how many tokens before it match. None do below 2.
    source: usize,
    matched: usize,
    odds: [Odds; PRIORS.len()],
}

fn class(matched: usize) -> Option<usize> {
    PRIORS.iter().rposition(|&(from, _)| from <= matched)
}

impl Lookup {
    pub fn new() -> Lookup {
        let odds = PRIORS.map(|(_, chance)| Odds::new(chance));
        Lookup { latest: HashMap::new(), earlier: vec![0; 2], source: 0, matched: 0, odds }
    }

    /// Takes in the whole text, after each token that is written.
    pub fn follow(&mut self, tokens: &[u32]) {
        let end = tokens.len();
        if let Some(class) = class(self.matched) {
            self.odds[class].count(tokens[self.source] == tokens[end - 1]);
        }
        for at in self.earlier.len()..=end {
            self.earlier.push(self.latest.insert([tokens[at - 2], tokens[at - 1]], at as u32).unwrap_or(0));
        }
        // After an edit, a copy most likely goes on near where it left off.
        let expected = self.source + 1;
        let places = std::iter::successors(Some(end), |&at| Some(self.earlier[at] as usize).filter(|&at| at > 0));
        let near = (expected.saturating_sub(4)..expected + 8).filter(|&at| at < end);
        let matched =
            |at: usize| (1..=at.min(LONGEST)).take_while(|back| tokens[at - back] == tokens[end - back]).count();
        let candidates = places.skip(1).take(CANDIDATES).chain(near).map(|at| (matched(at), at));
        let best = candidates.max_by_key(|&(matched, at)| (matched, std::cmp::Reverse(at.abs_diff(expected))));
        (self.matched, self.source) = best.filter(|&(matched, _)| matched >= 2).unwrap_or((0, expected));
    }

    /// The next tokens, each with its chance if those before it are right.
    pub fn guesses(&self, tokens: &[u32]) -> impl Iterator<Item = (u32, f64)> {
        let source = if self.matched == 0 { &[] } else { &tokens[self.source..] };
        let chances = (self.matched..).map_while(class).map(|class| self.odds[class].chance());
        source.iter().copied().cycle().zip(chances)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each token from `from` on, whether it was guessed, and the chance that the guess was given.
    fn outcomes(text: &[u32], from: usize) -> Vec<(bool, f64)> {
        let mut lookup = Lookup::new();
        let outcome = |end| {
            lookup.follow(&text[..end]);
            lookup.guesses(&text[..end]).next().map_or((false, 0.0), |(token, chance)| (token == text[end], chance))
        };
        (from..text.len()).map(outcome).collect()
    }

    #[test]
    fn a_copy_is_picked_up_two_tokens_after_each_edit() {
        let mut random = fastrand::Rng::with_seed(1);
        let original: Vec<u32> = (0..2000).map(|_| random.u32(..1000)).collect();
        let edited =
            (0..2000).flat_map(|at| if at % 100 == 50 { vec![5000 + at, 6000] } else { vec![original[at as usize]] });
        let text: Vec<u32> = original.iter().copied().chain(edited).collect();
        assert_eq!(outcomes(&text, 2000).iter().filter(|(right, _)| !right).count(), 2 + 20 * 4);
    }

    #[test]
    fn a_period_is_continued_past_the_end() {
        let (mut lookup, text) = (Lookup::new(), [9, 1, 2, 1, 2]);
        lookup.follow(&text);
        assert_eq!(Vec::from_iter(lookup.guesses(&text).take(5).map(|(token, _)| token)), [1, 2, 1, 2, 1]);
    }

    #[test]
    fn guesses_that_are_never_right_lose_their_chance() {
        let text: Vec<u32> = (0..40).flat_map(|round| [1, 2, 100 + round]).collect();
        let last = outcomes(&text, 1)[text.len() - 2];
        assert!(!last.0 && last.1 > 0.0 && last.1 < 0.05, "{last:?}");
    }
}
