//! Shares the card with other programs. When what they hold changes much, the models are loaded again under a new
//! budget: running requests end first, later ones wait, and the prompt cache and the use counts carry over.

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

/// What has been seen of the card.
#[derive(Default)]
pub struct Watch {
    /// When to look next, while a card is open.
    pub due: Option<Instant>,
    /// Whether the present machine's budget has been given up.
    pub outdated: bool,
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
        for resident in self.residents.iter_mut().filter(|resident| !resident.retiring) {
            // An idle model comes back for the time that it had left.
            let left =
                resident.expires(self.settings.of(&resident.model.name)).map(|at| at.saturating_duration_since(now));
            let request =
                Request { keep_alive: left.or(resident.keep_alive), ..Request::new(resident.model.clone(), vec![]) };
            let (load, events) = Sequence::new(request, u64::MAX, 0);
            self.shared.waiting.fetch_add(1, Relaxed);
            self.queue.push_front(load);
            self.watch.reloads.push(events);
            resident.retiring = true;
        }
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
}
