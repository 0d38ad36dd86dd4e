//! Shares the card with other programs. When what they hold changes much, the models are loaded again under a new
//! budget: requests wait meanwhile, and the prompt cache and the use counts carry over.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::sequence::Sequence;
use super::worker::Worker;
use super::{Events, Request};
use crate::machine::Fit;

/// The time from one look at the card to the next.
const LOOK: Duration = Duration::from_millis(if cfg!(test) { 2 } else { 2000 });
/// Memory must stay free for this many looks before it is taken, since a game frees some between its levels.
const LOOSE_LOOKS: u32 = 30;
/// What a program that keeps growing is first spared, beyond the usual margin.
const SPARED: usize = 512 << 20;

/// What has been seen of the card.
#[derive(Default)]
pub struct Watch {
    /// When to look next, while a card is open.
    pub due: Option<Instant>,
    /// Whether the present machine's budget has been given up.
    pub outdated: bool,
    /// What the next budget leaves beyond the usual margin.
    pub spared: usize,
    loose_looks: u32,
    /// The last change, and the time that must pass before the next.
    changed: Option<(Instant, Duration)>,
    /// Keeps the requests to load from counting as abandoned.
    reloads: Vec<Events>,
}

impl Watch {
    /// Takes a look's result, and says whether to change the budget.
    fn wants_change(&mut self, fit: Fit, now: Instant) -> bool {
        self.loose_looks = if fit == Fit::Loose { self.loose_looks + 1 } else { 0 };
        let rested = self.changed.is_none_or(|(then, rest)| now >= then + rest);
        if !rested || fit != Fit::Tight && self.loose_looks < LOOSE_LOOKS {
            return false;
        }
        // Changes that follow each other closely become ever rarer, so that no neighbour can keep the models reloading.
        let recent = self.changed.filter(|&(then, rest)| now < then + 2 * rest + LOOSE_LOOKS * LOOK);
        // And each gives up twice as much, since nothing says how much the neighbour wants.
        let more = self.spared.saturating_mul(2).saturating_add(SPARED);
        self.spared = if fit == Fit::Tight && recent.is_some() { more } else { 0 };
        (self.changed, self.loose_looks) = (Some((now, recent.map_or(LOOK, |(_, rest)| 2 * rest))), 0);
        true
    }
}

impl Worker {
    pub fn watch_card(&mut self) {
        let now = Instant::now();
        let Some((machine, _)) = self.machine.as_ref().filter(|_| !self.residents.is_empty()) else {
            return self.watch.due = None;
        };
        if self.watch.due.is_some_and(|due| now < due) || self.machine_is_stale() {
            return;
        }
        machine.sweep();
        let Some(fit) = machine.fit() else { return self.watch.due = None };
        self.watch.due = Some(now + LOOK);
        let cramped =
            self.residents.iter().any(|it| it.runner.crowded() || it.runner.placed().cpu_layers || it.is_narrowed());
        if !self.watch.wants_change(if fit == Fit::Loose && !cramped { Fit::Right } else { fit }, now) {
            return;
        }
        let cause = if fit == Fit::Tight { "need more" } else { "have given back some" };
        log::info!("other programs {cause} of the GPU's memory: loading the models again");
        self.watch.outdated = true;
        self.watch.reloads.clear();
        let mut first = vec![];
        for resident in &mut self.residents {
            if !resident.retiring && !resident.model.gguf.is_withdrawn() {
                // An idle model comes back for the time that it had left.
                let left = resident.expires(self.settings.of(&resident.model.name));
                let keep_alive = left.map(|at| at.saturating_duration_since(now)).or(resident.keep_alive);
                let request = Request { keep_alive, ..Request::new(resident.model.clone(), vec![]) };
                let (load, events) = Sequence::new(request, u64::MAX, 0);
                self.watch.reloads.push(events);
                first.push(load);
                // Running requests pause where experts can pay for the change. Else their state may not fit any more.
                let experts = resident.runner.status().card.map_or(0, |card| card.expert_bytes);
                if fit == Fit::Tight && experts.saturating_sub(self.watch.spared) >= 2 * SPARED {
                    self.counters.parked += resident.sequences.len() as u64;
                    first.extend(resident.evacuate(&mut self.cache));
                }
            }
            resident.retiring = true;
        }
        self.shared.waiting.fetch_add(first.len(), Relaxed);
        first.into_iter().rev().for_each(|sequence| self.queue.push_front(sequence));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The looks at which the budget changes.
    fn changes(looks: u32, fit: impl Fn(u32) -> Fit) -> Vec<u32> {
        let (mut watch, start) = (Watch::default(), Instant::now());
        (0..looks).filter(|&look| watch.wants_change(fit(look), start + look * LOOK)).collect()
    }

    #[test]
    fn it_yields_at_once_grows_slowly_and_tires_of_a_restless_neighbour() {
        assert_eq!(changes(1000, |look| if look % 400 == 7 { Fit::Tight } else { Fit::Right }), [7, 407, 807]);
        assert_eq!(changes(40, |_| Fit::Loose), [LOOSE_LOOKS - 1]);
        assert!(changes(1000, |look| if look % 20 == 0 { Fit::Right } else { Fit::Loose }).is_empty());
        assert_eq!(changes(1000, |_| Fit::Tight), [0, 1, 3, 7, 15, 31, 63, 127, 255, 511]);
    }

    #[test]
    fn a_neighbour_that_keeps_growing_is_spared_ever_more() {
        let (mut watch, start) = (Watch::default(), Instant::now());
        let spared = [0, 1, 3, 7, 1000].map(|look| {
            assert!(watch.wants_change(Fit::Tight, start + look * LOOK));
            watch.spared >> 20
        });
        assert_eq!(spared, [0, 512, 1536, 3584, 0]);
    }
}
