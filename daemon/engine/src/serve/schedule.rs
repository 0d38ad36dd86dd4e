//! Decides how many tokens each sequence gets in the next step, and where a prompt's reading is cut for a snapshot.
//! Plain arithmetic: it sees neither a device nor a clock.

use super::Boundaries;
use super::cache::{Ending, Found};
use crate::runner::FEW;
use crate::state::PAGE;

/// Seconds of a pass that no other chat waits for. It is all that a hang-up can lose.
const PASS: f64 = 10.0;
/// Seconds that passes may keep other chats waiting. Those then get as long for themselves.
pub const STALL: f64 = 0.9;
/// The depth at which attention makes a token cost twice as much. It is a guess, which measured rates correct.
const DOUBLING: f64 = 16384.0;

/// What a sequence could use in the next step.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// Tokens up to its next cut: 1 when it is writing, and 0 when it cannot run.
    pub tokens: usize,
    /// The position of the first of them.
    pub start: usize,
    /// The number of the last step that it had a part in.
    pub last_step: u64,
}

/// One model's measured speed, and the balance between its readers and writers.
pub struct Schedule {
    /// Work a second, in tokens at depth 0.
    rate: f64,
    /// The smallest pass worth its fixed cost.
    least: usize,
    /// Seconds that writers have lost to passes and not yet got back.
    owed: f64,
    repaying: bool,
}

fn work(start: usize, tokens: usize) -> f64 {
    tokens as f64 * (1.0 + (start as f64 + tokens as f64 / 2.0) / DOUBLING)
}

/// The inverse of [`work`].
fn tokens_for(start: usize, work: f64) -> usize {
    let depth = DOUBLING + start as f64;
    ((depth * depth + 2.0 * DOUBLING * work).sqrt() - depth) as usize
}

impl Schedule {
    /// Until the first pass is measured, the device counts as a slow one of its kind.
    pub fn new(on_card: bool) -> Schedule {
        let (rate, least) = if on_card { (2500.0, 256) } else { (60.0, 2 * FEW) };
        Schedule { rate, least, owed: 0.0, repaying: false }
    }

    /// The tokens for each demand. `most` bounds a pass, and `rivals` says whether other models have work too.
    pub fn plan(&self, demands: &[Demand], most: impl FnOnce() -> usize, rivals: bool) -> Vec<usize> {
        let (mut readers, mut writers): (Vec<_>, Vec<_>) = (0..demands.len())
            .filter(|&index| demands[index].tokens > 0)
            .partition(|&index| demands[index].tokens > FEW);
        let (mut shares, mut room) = (vec![0; demands.len()], FEW);
        if !readers.is_empty() && (writers.is_empty() || !self.repaying) {
            readers.sort_by_key(|&index| demands[index].tokens);
            let shortest = demands[readers[0]];
            let soon_writing = readers.len() > 1 && work(shortest.start, shortest.tokens) < self.rate * STALL;
            let alone = writers.is_empty() && !rivals && !soon_writing;
            let mut budget = self.rate * if alone { PASS } else { (STALL - self.owed).max(STALL / 2.0) };
            // Writers ride along, which costs next to nothing.
            let most = most().max(FEW);
            room = writers.iter().map(|&index| demands[index].tokens).sum::<usize>().min(most / 2);
            let mut left = most - room;
            // Readers share equally, and what a short one does not need goes to the longer ones.
            for (place, &index) in readers.iter().enumerate() {
                let (Demand { tokens, start, .. }, sharing) = (demands[index], readers.len() - place);
                let in_time =
                    tokens_for(start, budget.max(0.0) / sharing as f64).max(self.least.div_ceil(readers.len()));
                let limit = in_time.min(left.div_ceil(sharing));
                shares[index] = if limit == 0 { 0 } else { tokens.div_ceil(tokens.div_ceil(limit)) };
                budget -= work(start, shares[index]);
                left -= shares[index];
            }
        }
        writers.sort_by_key(|&index| demands[index].last_step);
        for index in writers {
            shares[index] = demands[index].tokens.min(room);
            room -= shares[index];
        }
        shares
    }

    /// Learns from a step that was planned so.
    pub fn record(&mut self, demands: &[Demand], shares: &[usize], seconds: f64) {
        if shares.iter().sum::<usize>() > FEW {
            let done: f64 = demands.iter().zip(shares).map(|(demand, &share)| work(demand.start, share)).sum();
            let measured = done / seconds.max(1e-6);
            // A short pass is mostly fixed cost: it can show that the device is fast, but hardly that it is slow.
            self.rate = measured.max(self.rate + (measured - self.rate) * seconds.min(1.0));
        }
        let read = demands.iter().zip(shares).any(|(demand, &share)| demand.tokens > FEW && share > 0);
        let writers = demands.iter().any(|demand| (1..=FEW).contains(&demand.tokens));
        self.stall(if !writers {
            -self.owed
        } else if read {
            seconds
        } else {
            -seconds
        });
    }

    /// Counts seconds for which writers were kept waiting. A freak, such as a kernel's compilation, counts in part.
    pub fn stall(&mut self, seconds: f64) {
        self.owed = (self.owed + seconds).clamp(0.0, 3.0 * STALL);
        self.repaying = self.owed > if self.repaying { 0.0 } else { STALL / 2.0 };
    }

    /// Whether writers have the device to themselves.
    pub fn is_repaying(&self) -> bool {
        self.repaying
    }
}

/// A position at which a step must end, so that the fixed state can be copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cut {
    pub at: usize,
    /// Whether other conversations are expected to go on from there.
    pub shared: bool,
}

/// Tokens that a snapshot must save some later request to be worth an extra pass. On a card that pass may have to
/// bring all experts over PCIe again.
pub fn worth_a_pass(on_card: bool) -> usize {
    if on_card { 1024 } else { 32 }
}

/// Where to take snapshots of a prompt of `len` tokens, in order.
pub fn cuts(len: usize, hints: &Boundaries, found: Found, on_card: bool) -> Vec<Cut> {
    let worth = worth_a_pass(on_card);
    // The same prompt again must read one token for its logits, so the last snapshot lies one before the end, at the
    // cost of a writing step. A card reads a short text so fast that, until it does come again, the free one will do.
    let unlikely = on_card && len <= PAGE && hints.messages.is_empty() && found.common + 1 < len;
    let end = hints.stable.filter(|&at| at < len).unwrap_or(if unlikely { len } else { len - 1 });
    let last_message = hints.messages.iter().copied().rfind(|&at| at + 4 * FEW < len);
    let mut candidates = [
        (hints.system, worth, true),
        ((found.ending == Ending::Fork).then_some(found.common), worth, true),
        (last_message, 4 * worth, false),
    ];
    candidates.sort_by_key(|&(at, _, shared)| (at, !shared));
    let (mut cuts, mut previous) = (vec![], found.cached);
    for (at, gain, shared) in candidates {
        let Some(at) = at.filter(|&at| at > previous && at <= end) else { continue };
        if at - previous >= gain || shared && len - at <= FEW {
            cuts.push(Cut { at, shared });
            previous = at;
        }
    }
    cuts.extend((end > previous).then_some(Cut { at: end, shared: false }));
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device with a fixed cost for each pass. Returns each step's shares and seconds, until all prompts are read.
    fn simulate(mut demands: Vec<Demand>, rate: f64, most: usize) -> Vec<(Vec<usize>, f64)> {
        let (mut schedule, mut steps) = (Schedule { rate, ..Schedule::new(true) }, vec![]);
        while demands.iter().any(|demand| demand.tokens > 1) {
            let shares = schedule.plan(&demands, || most, false);
            let total: usize = shares.iter().sum();
            assert!((1..=most).contains(&total) && demands.iter().zip(&shares).all(|(d, &share)| share <= d.tokens));
            let reading: f64 = demands.iter().zip(&shares).map(|(demand, &share)| work(demand.start, share)).sum();
            let seconds = if total > FEW { 0.05 + reading / rate } else { 0.01 };
            schedule.record(&demands, &shares, seconds);
            for (demand, &share) in demands.iter_mut().zip(&shares).filter(|(_, share)| **share > 0) {
                let last_step = steps.len() as u64 + 1;
                *demand = Demand { tokens: (demand.tokens - share).max(1), start: demand.start + share, last_step };
            }
            steps.push((shares, seconds));
        }
        steps
    }

    fn wanting(tokens: &[usize]) -> Vec<Demand> {
        tokens.iter().map(|&tokens| Demand { tokens, ..Demand::default() }).collect()
    }

    #[test]
    fn a_lone_prompt_is_read_in_few_even_passes() {
        let passes = |rate, most| simulate(wanting(&[33_000]), rate, most).into_iter();
        assert_eq!(passes(40_000.0, 16_384).map(|(shares, _)| shares[0]).collect::<Vec<_>>(), [11_000; 3]);
        assert_eq!(passes(40_000.0, 100_000).count(), 1);
        assert!(passes(1000.0, 100_000).all(|(_, seconds)| (5.0..10.1).contains(&seconds)));
    }

    #[test]
    fn prompts_that_arrive_together_are_read_together() {
        assert_eq!(simulate(wanting(&[64, 1, 300, 64]), 2500.0, 4096)[0].0, [64, 1, 300, 64]);
    }

    #[test]
    fn writers_never_wait_a_second_and_get_their_share() {
        for seed in 0..30 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut tokens = vec![1; random.usize(1..12)];
            let writers = tokens.len();
            tokens.extend((0..random.usize(..4)).map(|_| random.usize(2..9000)).chain([60_000]));
            let steps = simulate(wanting(&tokens), random.u32(3000..20_000).into(), random.usize(500..20_000));
            let (mut stalled, mut reading, mut writing, mut turns) = (0.0, 0.0, 0.0, vec![0; writers]);
            for (shares, seconds) in steps {
                if shares.iter().sum::<usize>() > FEW {
                    (stalled, reading) = (stalled + seconds, reading + seconds);
                } else {
                    (stalled, writing) = (0.0, writing + seconds);
                }
                assert!(stalled <= 1.0, "seed {seed}: {stalled}");
                turns.iter_mut().zip(shares).for_each(|(turns, share)| *turns += share);
            }
            assert!((reading - writing).abs() < 1.0, "seed {seed}: {reading} and {writing}");
            let (fewest, most) = (turns.iter().min().unwrap(), turns.iter().max().unwrap());
            assert!(fewest * 2 > *most, "seed {seed}: {turns:?}");
        }
    }

    #[test]
    fn cuts_are_made_only_where_they_pay() {
        let at = |len, hints: &Boundaries, (cached, common, ending), on_card| -> Vec<usize> {
            cuts(len, hints, Found { cached, common, ending }, on_card).iter().map(|cut| cut.at).collect()
        };
        let (raw, cold) = (Boundaries::default(), (0, 0, Ending::Exhausted));
        let chat = |system| Boundaries { system: Some(system), messages: vec![system, 8990], stable: Some(8996) };
        assert_eq!(at(64, &raw, cold, true), [64]);
        assert_eq!(at(64, &raw, (0, 63, Ending::Exhausted), true), [63]);
        assert_eq!(at(9000, &raw, cold, true), [8999]);
        assert_eq!(at(9000, &raw, (8999, 8999, Ending::Exhausted), true), [0; 0]);
        assert_eq!(at(9000, &chat(8000), cold, true), [8000, 8996]);
        assert_eq!(at(9000, &chat(100), cold, true), [8996]);
        assert_eq!(at(9000, &chat(100), cold, false), [100, 8996]);
        assert_eq!(at(9000, &chat(8000), (0, 5000, Ending::Fork), true), [5000, 8000, 8996]);
        assert_eq!(at(9000, &raw, (2000, 5000, Ending::Rewrite), true), [8999]);
        assert_eq!(at(1, &Boundaries { system: Some(7), messages: vec![9], stable: Some(0) }, cold, false), [0; 0]);
    }
}
