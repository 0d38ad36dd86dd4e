//! Learns what each further token adds to a writing step, and from that how many guesses are worth a step's time.
//! Plain arithmetic: it sees neither a device nor a clock.

use crate::runner::FEW;

/// What a further token is taken to add at first, in steps of one token.
const PRIOR: f64 = 0.25;
/// The same for a guess of the draft block.
const BLOCK_PRIOR: f64 = 0.1;
/// Of the steps that could go either way, one in this many tries the next best length or none: costs may change.
const TRIAL: u32 = 24;
/// After this many comparisons the prior counts for little.
const SETTLED: u32 = 16;

/// One sequence's guesses.
pub struct Offer {
    /// For each, the chance that it is right along with those before it.
    pub chances: Vec<f64>,
    /// How many of them are there. The draft block has yet to make the others.
    pub ready: usize,
}

/// One model's measured costs. A step's time also moves with its depth, the expert cache and other programs, so only
/// steps that follow each other are compared.
pub struct Costs {
    /// The logarithm of the factor by which the time grows from `n` tokens to one more, at `n - 1`.
    growth: [f64; FEW - 1],
    /// The last step's tokens, and the logarithm of its seconds.
    last: Option<(usize, f64)>,
    /// The time of a guess of the draft block, in steps of one token.
    block: f64,
    /// The sizes of steps that have run, by bit. The first of each takes long, as a card captures it.
    known: u32,
    compared: u32,
    choices: u32,
}

impl Costs {
    pub fn new() -> Costs {
        let growth = std::array::from_fn(|index| (1.0 + PRIOR / (1.0 + PRIOR * index as f64)).ln());
        Costs { growth, last: None, block: BLOCK_PRIOR, known: 0, compared: 0, choices: 0 }
    }

    /// The time of a step of `tokens`, in steps of one token.
    pub fn of(&self, tokens: usize) -> f64 {
        self.growth[..tokens - 1].iter().sum::<f64>().exp()
    }

    /// Learns from a step of any size.
    pub fn record(&mut self, tokens: usize, seconds: f64) {
        let (size, known) = (if tokens <= FEW { 1 << tokens } else { 0 }, self.known);
        self.known |= size;
        let now = (known & size != 0).then(|| (tokens, seconds.max(1e-9).ln()));
        let Some((a, b)) = std::mem::replace(&mut self.last, now).zip(now).filter(|(a, b)| a.0 != b.0) else { return };
        let (short, long) = if a.0 < b.0 { (a, b) } else { (b, a) };
        let between = &mut self.growth[short.0 - 1..long.0 - 1];
        // A freak counts in part.
        let error = (long.1 - short.1 - between.iter().sum::<f64>()).clamp(-0.4, 0.4);
        self.compared = (self.compared + 1).min(SETTLED);
        let change = error / f64::from(self.compared + 2) / between.len() as f64;
        between.iter_mut().for_each(|growth| *growth = (*growth + change).max(0.01));
    }

    /// Learns from the guesses that the draft block made for the last step.
    pub fn record_block(&mut self, guesses: usize, seconds: f64) {
        let Some((tokens, step)) = self.last.filter(|_| guesses > 0) else { return };
        let price = seconds / guesses as f64 * self.of(tokens) / step.exp();
        self.block += (price.min(2.0 * self.block) - self.block) / 8.0;
    }

    /// How many guesses of each offer should join a step of `sure` tokens, for which the draft block has `made` some.
    pub fn best(&self, sure: usize, offers: &[Offer], made: usize) -> Vec<usize> {
        self.ranked(sure, offers, made).swap_remove(0)
    }

    /// The same, but now and then the next best or none.
    pub fn choose(&mut self, sure: usize, offers: &[Offer], made: usize) -> Vec<usize> {
        let mut ranked = self.ranked(sure, offers, made);
        let open = ranked.len() > 1 && offers.iter().any(|offer| offer.chances.first() > Some(&0.4));
        self.choices = self.choices.wrapping_add(open.into());
        let period = if self.compared < SETTLED { TRIAL / 4 } else { TRIAL };
        match open.then_some(self.choices % (2 * period)) {
            Some(0) if ranked[0].iter().any(|&count| count > 0) => vec![0; offers.len()],
            Some(turn) if turn.is_multiple_of(period) => ranked.swap_remove(1),
            _ => ranked.swap_remove(0),
        }
    }

    /// Each number of the likeliest guesses as the offers' shares, the fastest first.
    fn ranked(&self, sure: usize, offers: &[Offer], made: usize) -> Vec<Vec<usize>> {
        let mut likeliest: Vec<(f64, usize)> = vec![];
        for (index, offer) in offers.iter().enumerate() {
            likeliest.extend(offer.chances.iter().map(|&chance| (chance, index)));
        }
        likeliest.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut shares, mut gain, mut price) = (vec![0; offers.len()], sure as f64, self.block * made as f64);
        let mut all = vec![(gain / (self.of(sure) + price), shares.clone())];
        for (tokens, (chance, index)) in (sure + 1..=FEW).zip(likeliest) {
            shares[index] += 1;
            (gain, price) = (gain + chance, price + self.block * f64::from(shares[index] > offers[index].ready));
            all.push((gain / (self.of(tokens) + price), shares.clone()));
        }
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        all.into_iter().map(|(_, shares)| shares).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ready(chances: &[f64]) -> Offer {
        Offer { chances: chances.into(), ready: chances.len() }
    }

    /// The speed, against that without guesses, on a noisy and drifting device where a further token adds `slope`.
    fn speedup(costs: &mut Costs, slope: f64, chance: f64) -> f64 {
        let chances: Vec<f64> = (1..FEW as i32).map(|count| chance.powi(count)).collect();
        let (mut random, mut tokens, mut time) = (fastrand::Rng::with_seed(0), 0.0, 0.0);
        for step in 0..3000 {
            let count = costs.choose(1, &[ready(&chances)], 0)[0];
            let cost = 1.0 + slope * count as f64;
            costs.record(1 + count, cost * (1.0 + f64::from(step) / 1000.0) * (0.9 + 0.2 * random.f64()));
            // The first half is for learning that the device has changed.
            if step == 1500 {
                (tokens, time) = (0.0, 0.0);
            }
            (tokens, time) = (tokens + 1.0 + chances[..count].iter().sum::<f64>(), time + cost);
        }
        tokens / time
    }

    #[test]
    fn the_length_follows_chance_and_cost_down_to_none() {
        let mut costs = Costs::new();
        for (slope, chance) in [(0.1, 0.9), (1.1, 0.8), (0.2, 0.8), (0.6, 0.8), (0.3, 0.1), (0.05, 0.6)] {
            let speed =
                |count: i32| (0..=count).map(|n| f64::powi(chance, n)).sum::<f64>() / (1.0 + slope * f64::from(count));
            let (best, got) = ((0..FEW as i32).map(speed).fold(0.0, f64::max), speedup(&mut costs, slope, chance));
            assert!(got > 0.95 * best, "slope {slope}, chance {chance}: {got} of {best}");
        }
    }

    #[test]
    fn the_room_in_a_step_goes_to_the_likeliest_guesses() {
        let offers = [ready(&[0.95, 0.9, 0.85, 0.8]), ready(&[]), ready(&[0.88, 0.1])];
        assert_eq!(Costs::new().choose(5, &offers, 0), [2, 0, 1]);
        assert_eq!(Costs::new().choose(FEW, &offers, 0), [0; 3]);
    }
}
