//! Learns what each further token adds to a writing step, and from that how many guesses are worth a step's time.
//! Plain arithmetic: it sees neither a device nor a clock.

use crate::runner::FEW;

/// What a further token is taken to add at first, in steps of one token.
const PRIOR: f64 = 0.25;
/// The same for a guess of the draft block.
const BLOCK_PRIOR: f64 = 0.15;
/// Of the steps that could go either way, one in this many tries the next best length or none: costs may change.
const TRIAL: u32 = 24;
/// After this many comparisons the prior counts for little.
const SETTLED: u32 = 8;

/// One model's measured costs. A step's time also moves with its depth, the expert cache and other programs, so only
/// steps that follow each other are compared.
pub struct Costs {
    /// The logarithm of the factor by which the time grows from `n` tokens to one more, at `n - 1`.
    growth: [f64; FEW - 1],
    /// The last step's tokens, and the logarithm of its seconds.
    last: Option<(usize, f64)>,
    /// The time of a guess of the draft block, in steps of one token.
    block: f64,
    compared: u32,
    choices: u32,
}

impl Costs {
    pub fn new() -> Costs {
        let growth = std::array::from_fn(|index| (1.0 + PRIOR / (1.0 + PRIOR * index as f64)).ln());
        Costs { growth, last: None, block: BLOCK_PRIOR, compared: 0, choices: 0 }
    }

    /// The time of a step of `tokens`, in steps of one token.
    pub fn of(&self, tokens: usize) -> f64 {
        self.growth[..tokens - 1].iter().sum::<f64>().exp()
    }

    /// Learns from a step of any size.
    pub fn record(&mut self, tokens: usize, seconds: f64) {
        let now = (tokens <= FEW).then(|| (tokens, seconds.max(1e-9).ln()));
        let Some((a, b)) = std::mem::replace(&mut self.last, now).zip(now).filter(|(a, b)| a.0 != b.0) else { return };
        let (short, long) = if a.0 < b.0 { (a, b) } else { (b, a) };
        let between = &mut self.growth[short.0 - 1..long.0 - 1];
        // A freak, such as the first step of its size, counts in part.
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

    /// How many guesses of each sequence should join a step of `sure` tokens. `chances` has, for each guess, the chance
    /// that it is right along with those before it. It also says whether the draft block has yet to make them.
    pub fn choose(&mut self, sure: usize, chances: &[(&[f64], bool)]) -> Vec<usize> {
        let mut likeliest: Vec<(f64, usize)> = vec![];
        for (index, (own, _)) in chances.iter().enumerate() {
            likeliest.extend(own.iter().map(|&chance| (chance, index)));
        }
        likeliest.sort_by(|a, b| b.0.total_cmp(&a.0));
        likeliest.truncate(FEW.saturating_sub(sure));
        let rate = |count: usize| {
            let (gain, price) = likeliest[..count]
                .iter()
                .fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + self.block * f64::from(chances[it.1].1)));
            (sure as f64 + gain) / (self.of(sure + count) + price)
        };
        let mut counts: Vec<usize> = (0..=likeliest.len()).collect();
        counts.sort_by(|&a, &b| rate(b).total_cmp(&rate(a)));
        let open = likeliest.first().is_some_and(|&(chance, _)| chance > 0.4);
        self.choices = self.choices.wrapping_add(open.into());
        let mut shares = vec![0; chances.len()];
        let period = if self.compared < SETTLED { TRIAL / 4 } else { TRIAL };
        let count = match open.then_some(self.choices % (2 * period)) {
            Some(0) if counts[0] > 0 => 0,
            Some(turn) if turn.is_multiple_of(period) => counts[1],
            _ => counts[0],
        };
        likeliest[..count].iter().for_each(|&(_, index)| shares[index] += 1);
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The speed, against that without guesses, on a noisy and drifting device where a further token adds `slope`.
    fn speedup(costs: &mut Costs, slope: f64, chance: f64) -> f64 {
        let chances: Vec<f64> = (1..FEW as i32).map(|count| chance.powi(count)).collect();
        let (mut random, mut tokens, mut time) = (fastrand::Rng::with_seed(0), 0.0, 0.0);
        for step in 0..3000 {
            let count = costs.choose(1, &[(&chances, false)])[0];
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
        let chances: [(&[f64], bool); 3] = [(&[0.95, 0.9, 0.85, 0.8], false), (&[], false), (&[0.88, 0.1], false)];
        assert_eq!(Costs::new().choose(5, &chances), [2, 0, 1]);
        assert_eq!(Costs::new().choose(FEW, &chances), [0; 3]);
    }
}
