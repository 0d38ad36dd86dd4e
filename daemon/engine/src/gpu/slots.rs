//! The expert cache's policy: which expert has which slot. It knows no device.
//!
//! Experts are ranked by use counts that decay. A few slots are kept empty, so that an expert that just missed can be
//! on its way at once and be there for the next token; the least used experts make room for them between steps.

use std::collections::BTreeSet;
use std::ops::Range;

/// An expert's index among those of all layers.
pub type Expert = usize;

/// Tokens of a sequence after which a use counts half, in the recent count and in the lasting one.
const HALF_LIVES: [f32; 2] = [16.0, 1024.0];
/// The lasting count's weight. It decides among experts that have not been used lately.
const LASTING: f32 = 1.0 / 256.0;
/// The uses by which an expert that missed must lead the one that it would displace.
const MARGIN: f32 = 0.5;
/// One slot in this many is kept empty.
const RESERVE: usize = 128;
/// At most one in this many is a spare. Twice as many cost a small model 2 points of hits.
const MOST_SPARES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Absent,
    Loading(usize),
    Resident(usize),
}

struct Slot {
    range: Range<usize>,
    class: usize,
    holder: Option<Expert>,
    /// The number of leases that overlap it.
    blocked: usize,
}

/// The experts of one size, which compete for the slots of that size.
#[derive(Default)]
struct Class {
    bytes: usize,
    experts: Vec<Expert>,
    /// Slots that no lease overlaps.
    usable: usize,
    empty: BTreeSet<usize>,
    /// The spares that it is asked for, and those that it has lent.
    asked: usize,
    lent: usize,
    /// The score of the best expert that last had to go.
    bar: f32,
}

impl Class {
    fn all_fit(&self) -> bool {
        self.usable >= self.experts.len()
    }

    /// The spares that it can still lend.
    fn to_lend(&self) -> usize {
        if self.all_fit() { 0 } else { self.asked.min(self.usable / MOST_SPARES).saturating_sub(self.lent) }
    }

    /// The slots to keep empty.
    fn reserve(&self) -> usize {
        if self.all_fit() { 0 } else { self.usable.div_ceil(RESERVE) + self.to_lend() }
    }
}

pub struct Slots {
    slots: Vec<Slot>,
    classes: Vec<Class>,
    class_of: Vec<usize>,
    places: Vec<Place>,
    counts: Vec<[f32; 2]>,
    residents: usize,
    /// Experts that came or went since the card was last told.
    pub changed: BTreeSet<Expert>,
}

impl Slots {
    /// Covers `room` bytes with at most `most` slots, so that each size of expert has the same share resident in any
    /// part of it.
    pub fn new(sizes: &[usize], room: usize, most: usize) -> Slots {
        let (mut classes, mut class_of) = (Vec::<Class>::new(), vec![]);
        for (expert, &bytes) in sizes.iter().enumerate() {
            let class = classes.iter().position(|class| class.bytes == bytes).unwrap_or_else(|| {
                classes.push(Class { bytes, ..Class::default() });
                classes.len() - 1
            });
            classes[class].experts.push(expert);
            class_of.push(class);
        }
        let (mut slots, mut end) = (vec![], 0);
        while slots.len() < most.min(sizes.len()) {
            let share = |class: &Class| class.usable as f64 / class.experts.len() as f64;
            let neediest = classes.iter_mut().enumerate().min_by(|a, b| share(a.1).total_cmp(&share(b.1)));
            let Some((index, class)) = neediest.filter(|(_, class)| end + class.bytes <= room) else { break };
            class.usable += 1;
            class.empty.insert(slots.len());
            slots.push(Slot { range: end..end + class.bytes, class: index, holder: None, blocked: 0 });
            end += class.bytes;
        }
        let (places, counts) = (vec![Place::Absent; sizes.len()], vec![[0.0; 2]; sizes.len()]);
        Slots { slots, classes, class_of, places, counts, residents: 0, changed: BTreeSet::new() }
    }

    /// Where the expert is, if it is ready to be read.
    pub fn offset(&self, expert: Expert) -> Option<usize> {
        match self.places[expert] {
            Place::Resident(slot) => Some(self.slots[slot].range.start),
            _ => None,
        }
    }

    pub fn all_resident(&self) -> bool {
        self.residents == self.places.len()
    }

    /// Whether every expert has a slot to go to.
    pub fn all_fit(&self) -> bool {
        self.classes.iter().all(Class::all_fit)
    }

    pub fn resident_bytes(&self) -> usize {
        self.slots.iter().filter(|slot| slot.holder.is_some()).map(|slot| slot.range.len()).sum()
    }

    fn score(&self, expert: Expert) -> f32 {
        self.counts[expert][0] + LASTING * self.counts[expert][1]
    }

    pub fn touch(&mut self, expert: Expert) {
        self.counts[expert] = self.counts[expert].map(|count| count + 1.0);
    }

    pub fn lasting_counts(&self) -> Vec<f32> {
        self.counts.iter().map(|counts| counts[1]).collect()
    }

    pub fn set_lasting_counts(&mut self, counts: &[f32]) {
        if counts.len() == self.counts.len() {
            self.counts = counts.iter().map(|&count| [0.0, if count.is_finite() { count } else { 0.0 }]).collect();
        }
    }

    /// Whether an expert that missed is worth its bytes on the link.
    pub fn deserves_slot(&self, expert: Expert) -> bool {
        let bar = self.classes[self.class_of[expert]].bar + MARGIN;
        self.places[expert] == Place::Absent && self.score(expert) > bar
    }

    /// The index of the best of `experts` that could have a slot now.
    pub fn most_urgent(&self, experts: &[Expert]) -> Option<usize> {
        let possible =
            (0..experts.len()).filter(|&index| !self.classes[self.class_of[experts[index]]].empty.is_empty());
        possible.max_by(|&a, &b| self.score(experts[a]).total_cmp(&self.score(experts[b])))
    }

    /// Gives an absent expert an empty slot, if there is one, and returns its offset.
    pub fn admit(&mut self, expert: Expert) -> Option<usize> {
        if self.places[expert] != Place::Absent {
            return None;
        }
        let slot = self.classes[self.class_of[expert]].empty.pop_first()?;
        self.slots[slot].holder = Some(expert);
        self.places[expert] = Place::Loading(slot);
        Some(self.slots[slot].range.start)
    }

    /// Says that `count` spares are wanted beside each of these experts.
    pub fn plan_spares(&mut self, beside: impl Iterator<Item = Expert>, count: usize) {
        self.classes.iter_mut().for_each(|class| class.asked = 0);
        beside.for_each(|expert| self.classes[self.class_of[expert]].asked += count);
    }

    /// An empty slot of this expert's size, as a spare.
    pub fn lend(&mut self, like: Expert) -> Option<usize> {
        let class = Some(&mut self.classes[self.class_of[like]]).filter(|class| class.to_lend() > 0)?;
        class.empty.pop_first().inspect(|_| class.lent += 1)
    }

    pub fn take_back(&mut self, spare: usize) {
        let class = &mut self.classes[self.slots[spare].class];
        class.lent -= 1;
        class.empty.insert(spare);
    }

    /// Makes a spare the slot of the expert that it holds, unless that has one.
    pub fn adopt(&mut self, spare: usize, expert: Expert) -> bool {
        let absent = self.places[expert] == Place::Absent;
        if absent {
            self.classes[self.slots[spare].class].lent -= 1;
            (self.slots[spare].holder, self.places[expert]) = (Some(expert), Place::Loading(spare));
            self.arrived(expert);
        }
        absent
    }

    pub fn start_of(&self, slot: usize) -> usize {
        self.slots[slot].range.start
    }

    /// An admitted expert's bytes are on the card.
    pub fn arrived(&mut self, expert: Expert) {
        if let Place::Loading(slot) = self.places[expert] {
            self.places[expert] = Place::Resident(slot);
            self.residents += 1;
            self.changed.insert(expert);
        }
    }

    /// Ends a step of so many `tokens` a sequence: counts decay, and the least used experts leave until the reserve is whole.
    pub fn age(&mut self, tokens: f32) {
        let kept = HALF_LIVES.map(|half_life| 0.5f32.powf(tokens / half_life));
        // The floor keeps counts from becoming subnormal, which is slow.
        self.counts.iter_mut().for_each(|counts| *counts = [0, 1].map(|i| counts[i] * kept[i] + 1e-30));
        for index in 0..self.classes.len() {
            let class = &self.classes[index];
            let short = class.reserve().saturating_sub(class.empty.len());
            let leaving = self.best(class, short, -1.0, |place| matches!(place, Place::Resident(_)));
            let bar = leaving.last().map_or(class.bar * kept[0], |&expert| self.score(expert));
            self.classes[index].bar = bar;
            leaving.into_iter().for_each(|expert| self.evict(expert));
        }
    }

    /// The best absent experts for the empty slots beyond the reserve, the best last.
    pub fn wanted(&self) -> Vec<Expert> {
        let of_class = |class: &Class| {
            self.best(class, class.empty.len().saturating_sub(class.reserve()), 1.0, |place| place == Place::Absent)
        };
        let mut wanted: Vec<Expert> = self.classes.iter().flat_map(of_class).collect();
        wanted.sort_by(|&a, &b| self.score(a).total_cmp(&self.score(b)));
        wanted
    }

    /// Of a class's experts in some places, the `count` with the highest `sign · score`, the lowest of them last.
    fn best(&self, class: &Class, count: usize, sign: f32, among: impl Fn(Place) -> bool) -> Vec<Expert> {
        if count == 0 {
            return vec![];
        }
        let candidates = class.experts.iter().filter(|&&expert| among(self.places[expert]));
        let mut ranked: Vec<(f32, Expert)> = candidates.map(|&expert| (sign * self.score(expert), expert)).collect();
        if count <= ranked.len() {
            // Equal scores are ordered by a hash, which spreads them over the layers.
            let spread = |expert: Expert| (expert as u32).wrapping_mul(0x9e37_79b9);
            ranked.select_nth_unstable_by(count - 1, |a, b| b.0.total_cmp(&a.0).then(spread(a.1).cmp(&spread(b.1))));
        }
        ranked.into_iter().take(count).map(|(_, expert)| expert).collect()
    }

    fn evict(&mut self, expert: Expert) {
        let slot = match std::mem::replace(&mut self.places[expert], Place::Absent) {
            Place::Resident(slot) => slot,
            _ => unreachable!("only resident experts are evicted"),
        };
        self.residents -= 1;
        self.changed.insert(expert);
        self.slots[slot].holder = None;
        self.classes[self.slots[slot].class].empty.insert(slot);
    }

    fn overlapping(&self, range: &Range<usize>) -> Range<usize> {
        let first = self.slots.partition_point(|slot| slot.range.end <= range.start);
        first..self.slots.partition_point(|slot| slot.range.start < range.end)
    }

    /// Whether an expert is on its way into `range`.
    pub fn loading_into(&self, range: &Range<usize>) -> bool {
        let mut holders = self.slots[self.overlapping(range)].iter().filter_map(|slot| slot.holder);
        holders.any(|expert| matches!(self.places[expert], Place::Loading(_)))
    }

    /// Clears `range` for a lease. No expert may be on its way there, and no spare be lent.
    pub fn block(&mut self, range: &Range<usize>) {
        for index in self.overlapping(range) {
            if let Some(expert) = self.slots[index].holder {
                self.evict(expert);
            }
            self.slots[index].blocked += 1;
            let class = &mut self.classes[self.slots[index].class];
            class.usable -= usize::from(class.empty.remove(&index));
        }
    }

    pub fn unblock(&mut self, range: &Range<usize>) {
        for index in self.overlapping(range) {
            self.slots[index].blocked -= 1;
            if self.slots[index].blocked == 0 {
                let class = &mut self.classes[self.slots[index].class];
                class.usable += 1;
                class.empty.insert(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(slots: &mut Slots) {
        for expert in slots.wanted() {
            slots.admit(expert).expect("a wanted expert has a slot");
            slots.arrived(expert);
        }
    }

    fn step(slots: &mut Slots, used: impl Iterator<Item = Expert>) {
        for expert in used {
            slots.touch(expert);
            if slots.deserves_slot(expert) && slots.admit(expert).is_some() {
                slots.arrived(expert);
            }
        }
        slots.age(1.0);
    }

    #[test]
    fn the_experts_in_use_become_resident() {
        let mut slots = Slots::new(&[[100; 64], [160; 64]].concat(), 4200, usize::MAX);
        fill(&mut slots);
        for hot in [50..74, 116..128, 0..12] {
            (0..40).for_each(|_| step(&mut slots, hot.clone()));
            assert!(hot.clone().all(|expert| slots.offset(expert).is_some()), "{hot:?}");
        }
    }

    #[test]
    fn no_expert_lies_under_a_lease_or_another_expert() {
        let sizes = [[100; 32], [160; 32]].concat();
        let (mut slots, mut random) = (Slots::new(&sizes, 10_000, usize::MAX), fastrand::Rng::with_seed(2));
        let mut leases: Vec<Range<usize>> = vec![];
        for _ in 0..500 {
            if leases.len() < 4 {
                let start = random.usize(..9000);
                leases.push(start..start + random.usize(1..1000));
                slots.block(leases.last().unwrap());
            } else {
                slots.unblock(&leases.swap_remove(random.usize(..4)));
            }
            step(&mut slots, (0..8).map(|_| random.usize(..64)));
            fill(&mut slots);
            let taken: Vec<_> = (0..64).filter_map(|e| slots.offset(e).map(|at| at..at + sizes[e])).collect();
            for (index, range) in taken.iter().enumerate() {
                assert!(taken[..index].iter().chain(&leases).all(|o| o.end <= range.start || range.end <= o.start));
            }
        }
        leases.iter().for_each(|lease| slots.unblock(lease));
        fill(&mut slots);
        assert!(slots.all_resident());
    }
}
