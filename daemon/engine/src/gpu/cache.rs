//! Keeps the card's experts in step with the policy of [`Slots`]: copies them in, and tells the kernels where they are.

use std::collections::VecDeque;
use std::sync::Arc;

use hearth_cpu::Pool;
use hearth_gpu::Event;
use hearth_quant::{Activation, Stack};

use super::arena::{ALIGN, Arena, Lease};
use super::dense::Dense;
use super::frame::Operand;
use super::link::Link;
use super::pins::Pins;
use super::slots::{Expert, Slots};
use super::spares::{SPARES, Spares};
use crate::paging;
use crate::plan::{Plan, Step};
use crate::runner::{Error, Result};

/// One layer's routed experts.
#[derive(Clone)]
pub struct Layer {
    /// Gate, up and down.
    pub stacks: [Stack; 3],
    /// Their places in a slot.
    pub offsets: [usize; 3],
    pub slot_bytes: usize,
    pub used: usize,
    pub activation: Activation,
    /// Their biases on the card, where they have any.
    pub biases: Option<[Operand; 3]>,
    /// Whether some of them may have to come from disk.
    pub paged: bool,
    /// The index of its first expert among those of all layers.
    pub first: Expert,
    /// The offset of its `Directory` in the dense allocation.
    pub directory: usize,
}

impl Layer {
    pub fn all_of(plans: &[&Plan], dense: &mut Dense) -> Vec<Layer> {
        let mut layers: Vec<Layer> = vec![];
        for step in plans.iter().flat_map(|plan| &plan.steps) {
            let Step::Experts(step) = step else { continue };
            let (stacks, mut end) = ([step.gate.clone(), step.up.clone(), step.down.clone()], 0);
            let offsets = stacks.each_ref().map(|stack| {
                let offset = usize::next_multiple_of(end, 128);
                end = offset + stack.matrix_bytes();
                offset
            });
            let biases = stacks.iter().flat_map(|stack| &stack.biases).map(|biases| dense.place_vector(biases));
            let mut layer = Layer {
                biases: Vec::from_iter(biases).try_into().ok(),
                stacks,
                offsets,
                slot_bytes: (end + 16).next_multiple_of(ALIGN),
                used: step.used,
                paged: step.paged,
                activation: step.activation,
                first: layers.last().map_or(0, |last| last.first + last.count()),
                directory: 0,
            };
            layer.directory = dense.reserve(layer.directory_bytes());
            layers.push(layer);
        }
        layers
    }

    pub fn count(&self) -> usize {
        self.stacks[0].count
    }

    pub fn width(&self) -> usize {
        self.stacks[0].cols
    }

    pub fn directory_bytes(&self) -> usize {
        8 * (self.count() + 4 + SPARES)
    }

    /// Whether an expert can be sent without the CPU's help.
    pub fn is_pinned(&self, pins: &Pins, expert: usize) -> bool {
        self.stacks.iter().all(|stack| pins.cover(stack.matrix(expert)))
    }

    /// The addresses of its stacks for kernels, and how many of the first experts they can fetch, 16 bytes at a time.
    fn fetchable(&self, pins: &Pins) -> [u64; 4] {
        let [gate, up, down] = self.stacks.each_ref().map(|stack| {
            let (address, bytes) = pins.reach(&stack.data);
            let aligned = (address as usize | stack.stride | stack.matrix_bytes()).is_multiple_of(16);
            (address, if aligned { (bytes + stack.stride - stack.matrix_bytes()) / stack.stride } else { 0 })
        });
        [gate.0, up.0, down.0, gate.1.min(up.1).min(down.1) as u64]
    }

    /// Starts to read those of `experts` that are on disk.
    pub fn fetch(&self, pool: &Pool, experts: impl IntoIterator<Item = usize>) {
        if self.paged {
            paging::fetch(pool, self.stacks.each_ref(), experts);
        }
    }

    /// Queues the copy of one of its experts to a slot.
    pub fn send(&self, link: &mut Link, expert: usize, slot: u64) -> Result<()> {
        (0..3).try_for_each(|i| link.send(slot + self.offsets[i] as u64, self.stacks[i].matrix(expert)))
    }
}

pub struct Cache {
    // Dropped first, as it waits for the copies into the arena.
    pub link: Link,
    pub layers: Vec<Layer>,
    pub slots: Slots,
    spares: Spares,
    pub arena: Arc<Arena>,
    dense: u64,
    /// Whether residency stays as it was at the start.
    fixed: bool,
    /// Experts that missed and deserve a slot.
    missed: Vec<Expert>,
    /// How many of them may be copied in this step and in the next, in thirds. Those that the card fetches count too.
    credit: [isize; 2],
    /// Experts for the slots that are empty anyway, the best last.
    wanted: Vec<Expert>,
    /// Copies under way, and events for more of them.
    under_way: VecDeque<(Event, Expert)>,
    events: Vec<Event>,
    /// What was pinned when the card was last told.
    pinned_bytes: usize,
    all_pinned: bool,
    pub admissions: u64,
}

impl Cache {
    pub fn new(link: Link, layers: Vec<Layer>, slots: Slots, arena: Arc<Arena>, dense: u64, fixed: bool) -> Cache {
        let (missed, under_way, events) = Default::default();
        Cache {
            link,
            spares: Spares::new(layers.len()),
            credit: [0; 2],
            layers,
            missed,
            wanted: slots.wanted(),
            slots,
            arena,
            dense,
            fixed,
            under_way,
            events,
            pinned_bytes: 0,
            all_pinned: false,
            admissions: 0,
        }
    }

    fn locate(&self, expert: Expert) -> (usize, usize) {
        let layer = self.layers.partition_point(|layer| layer.first <= expert) - 1;
        (layer, expert - self.layers[layer].first)
    }

    /// A layer's experts that are not on the card.
    pub fn absent(&self, layer: usize) -> Vec<usize> {
        let layer = &self.layers[layer];
        (0..layer.count()).filter(|expert| self.slots.offset(layer.first + expert).is_none()).collect()
    }

    /// Whether no miss can have to wait for the disk.
    pub fn all_pinned(&self) -> bool {
        self.all_pinned
    }

    /// Takes room from the experts.
    pub fn lease(&mut self, bytes: usize) -> Result<Lease> {
        let lease = self.arena.lease(bytes).ok_or(Error::Full)?;
        if self.slots.loading_into(&lease.range()) {
            self.link.stream().sync()?;
            self.settle()?;
        }
        self.spares.recall(&mut self.slots);
        self.slots.block(&lease.range());
        Ok(lease)
    }

    /// Notes the copies that have ended.
    fn settle(&mut self) -> Result<()> {
        while self.under_way.front().map_or(Ok(false), |(event, _)| event.is_done())? {
            let (event, expert) = self.under_way.pop_front().expect("it was just looked at");
            self.slots.arrived(expert);
            self.events.push(event);
        }
        Ok(())
    }

    /// Takes back the room of leases that have ended.
    pub fn reclaim(&mut self) {
        let returned = std::mem::take(&mut self.arena.ledger().returned);
        returned.iter().for_each(|range| self.slots.unblock(range));
        if !returned.is_empty() {
            self.wanted = self.slots.wanted();
        }
    }

    /// Before a step: the words of the directories that have changed, as pairs of address and value. Each
    /// layer gets `spares` spares.
    pub fn patches(&mut self, spares: usize) -> Result<Vec<[u64; 2]>> {
        self.settle()?;
        self.spares.provide(&mut self.slots, &self.layers, if self.pinned_bytes > 0 { spares } else { 0 });
        let mut patches = vec![];
        let entry = |layer: &Layer, index: usize| self.dense + (layer.directory + 8 * index) as u64;
        for expert in std::mem::take(&mut self.slots.changed) {
            let ((layer, index), offset) = (self.locate(expert), self.slots.offset(expert));
            patches.push([entry(&self.layers[layer], index), offset.map_or(0, |offset| self.arena.address(offset))]);
        }
        for (layer, index, offset) in self.spares.changes(&self.slots) {
            let (layer, address) = (&self.layers[layer], offset.map_or(0, |offset| self.arena.address(offset)));
            patches.push([entry(layer, layer.count() + 4 + index), address]);
        }
        let pins = self.link.pins();
        if std::mem::replace(&mut self.pinned_bytes, pins.pinned_bytes()) != self.pinned_bytes {
            self.all_pinned = self.layers.iter().flat_map(|layer| &layer.stacks).all(|stack| pins.cover(&stack.data));
            for layer in &self.layers {
                let words = layer.fetchable(pins).into_iter().zip(layer.count()..);
                patches.extend(words.map(|(word, index)| [entry(layer, index), word]));
            }
        }
        Ok(patches)
    }

    /// Notes that the card is fetching a layer's expert into its `index`th spare.
    pub fn fetched(&mut self, layer: usize, index: usize, expert: Expert) {
        self.admissions += u64::from(self.spares.filled(&mut self.slots, layer, index, expert));
        self.credit[1] -= 3;
    }

    /// Counts a use in a writing step.
    pub fn used(&mut self, expert: Expert, missed: bool) {
        self.slots.touch(expert);
        // To admit more than this share of the misses gains few hits, and keeps the link from the misses themselves.
        self.credit[1] += isize::from(missed);
        if missed && !self.fixed && self.slots.deserves_slot(expert) && !self.missed.contains(&expert) {
            self.missed.push(expert);
        }
    }

    /// After a writing step's last routing. Until the step has ended, nothing may be admitted.
    pub fn age(&mut self, tokens: f32) {
        if !self.fixed {
            self.credit = [self.credit[1], 0];
            self.slots.age(tokens);
            self.missed.retain(|&expert| self.slots.deserves_slot(expert));
            self.wanted = self.slots.wanted();
        }
    }

    /// Starts to copy one wanted expert, unless `depth` are under way.
    pub fn admit(&mut self, depth: usize) -> Result<()> {
        if self.under_way.len() >= depth {
            return self.settle();
        }
        let urgent = (self.credit[0] > 0).then(|| self.slots.most_urgent(&self.missed)).flatten();
        let next = urgent.map(|index| self.missed.swap_remove(index)).inspect(|_| self.credit[0] -= 3);
        if let Some(expert) = next.or_else(|| self.wanted.pop())
            && self.start(expert)?
        {
            let event = self.events.pop().map_or_else(|| self.link.stream().device().event(), Ok)?;
            self.link.stream().record(&event)?;
            self.under_way.push_back((event, expert));
        }
        Ok(())
    }

    /// Queues an expert's copy, if it is absent and has a slot to go to.
    fn start(&mut self, expert: Expert) -> Result<bool> {
        let Some(offset) = self.slots.admit(expert) else { return Ok(false) };
        let (layer, index) = self.locate(expert);
        self.admissions += 1;
        let layer = &self.layers[layer];
        layer.fetch(self.link.pool(), [index]);
        layer.send(&mut self.link, index, self.arena.address(offset))?;
        if layer.paged {
            layer.stacks.iter().for_each(|stack| paging::release(stack.matrix(index)));
        }
        Ok(true)
    }

    /// Copies up to `most` wanted experts in, and waits for them. Returns whether any is still wanted.
    pub fn fill(&mut self, most: usize) -> Result<bool> {
        self.reclaim();
        let mut arriving = vec![];
        for expert in self.wanted.split_off(self.wanted.len().saturating_sub(most)) {
            arriving.extend(self.start(expert)?.then_some(expert));
        }
        self.link.stream().sync()?;
        arriving.into_iter().for_each(|expert| self.slots.arrived(expert));
        self.settle().map(|()| !self.wanted.is_empty())
    }

    pub fn set_uses(&mut self, uses: &[f32]) {
        if !self.fixed {
            self.slots.set_lasting_counts(uses);
            self.wanted = self.slots.wanted();
        }
    }
}
