//! A model on the card: what it holds, and what the runner asks of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hearth_gpu::{Event, Stream};

use super::arena::Lease;
use super::cache::Cache;
use super::card::{Allocation, Card};
use super::delivery::Delivery;
use super::frame::Bases;
use super::graphs::Graphs;
use super::guess::Guesser;
use super::lookups::Lookups;
use super::lower::Program;
use super::lower_head::Outlet;
use super::misses::Misses;
use super::staging::Staging;
use super::stamps::Stamps;
use crate::logits::Logits;
use crate::plan::Cost;
use crate::runner::{Error, FEW, Result};
use crate::state::{Kind, Part};
use crate::status::CardStatus;

pub struct Model {
    pub(super) stream: Stream,
    pub(super) cache: Cache,
    pub(super) misses: Misses,
    pub(super) delivery: Delivery,
    pub(super) outlet: Outlet,
    pub(super) lookups: Lookups,
    /// The body and the head for one token, and the same for several.
    pub(super) few: [[Program; 2]; 2],
    /// The addresses of their buffers.
    pub(super) buffers: [[Vec<u64>; 2]; 2],
    pub(super) pass: Program,
    pub(super) guesser: Option<Guesser>,
    pub(super) bases: Bases,
    /// Writing steps. A guess counts as having no parts.
    pub(super) graphs: Graphs,
    /// What follows those that have tentative parts.
    pub(super) keeping: Graphs,
    /// Whether kernels can wait for the host's flags, in this step and at all.
    pub(super) flags: bool,
    pub(super) flags_work: bool,
    pub(super) ticket: u32,
    pub(super) answered: Event,
    /// Values and maxima of more logits than the card publishes at once.
    pub(super) gathered: [Vec<f32>; 2],
    pub(super) stamps: Option<Stamps>,
    pub(super) dense: Allocation,
    pub(super) card: Arc<Card>,
}

impl Model {
    /// Runs a step on `row(i)`, the incoming row of its `i`th token.
    pub fn run<'a>(&mut self, parts: &[Part], row: &(dyn Fn(usize) -> &'a [u8] + Sync)) -> Result<Logits<'_>> {
        let tokens = parts.iter().map(|part| part.tokens.len()).sum();
        if tokens > self.delivery.most_tokens() {
            return Err(Error::Full);
        }
        // 0 and the largest number mean something else.
        self.ticket = self.ticket % (u32::MAX - 1) + 1;
        self.flags = self.flags_work && !self.card.flags_failed.load(Relaxed) && !self.card.is_pinning();
        self.cache.reclaim();
        self.delivery.set_rows(&self.misses.pool, tokens, row);
        self.lookups.fill(&self.misses.pool, parts);
        let wanted: Vec<usize> = Part::output_rows(parts).collect();
        self.gathered.iter_mut().for_each(Vec::clear);
        if tokens > FEW {
            self.read(parts, tokens, &wanted)?;
        } else {
            self.write(parts, tokens, false)?;
            if wanted.len() == tokens {
                return Ok(self.outlet.logits(tokens));
            }
            self.gather(wanted.iter().copied());
        }
        let [values, maxima] = &self.gathered;
        Ok(Logits { values, maxima, ..self.outlet.logits(0) })
    }

    pub(super) fn gather(&mut self, rows: impl Iterator<Item = usize>) {
        for row in rows.map(|row| self.outlet.logits(FEW).row(row)) {
            self.gathered[0].extend(row.values);
            self.gathered[1].extend(row.maxima);
        }
    }

    /// The longest pass that leaves room for its own pages and for experts in transit.
    pub fn max_tokens(&self) -> usize {
        let room = self.cache.arena.ledger().largest_gap();
        let [page, block] = self.pass.state;
        let needs = |tokens: usize| {
            let state = (tokens / crate::state::PAGE + 1) * page + block;
            let [least, most] = Staging::bytes(&self.cache.layers, tokens);
            self.pass.layout(tokens, FEW).1 + (room / 3).clamp(least, most) + state
        };
        let longest = self.delivery.most_tokens();
        let lengths = std::iter::successors(Some(longest), |&tokens| Some(tokens * 3 / 4).filter(|&less| less > FEW));
        lengths.into_iter().find(|&tokens| needs(tokens) <= room).unwrap_or(FEW)
    }

    pub fn bytes(&self, kind: Kind) -> usize {
        self.pass.state[kind as usize]
    }

    /// Bytes that it needs at the end of each block's part in RAM.
    pub fn host_block_bytes(&self) -> usize {
        self.lookups.history_bytes()
    }

    pub fn alloc(&mut self, kind: Kind) -> Result<Lease> {
        let lease = self.cache.lease(self.bytes(kind))?;
        if kind == Kind::Block {
            self.stream.fill(lease.address(), 0, self.bytes(kind))?;
            self.stream.sync()?;
        }
        Ok(lease)
    }

    pub fn copy(&self, from: &Lease, to: &Lease) -> Result<()> {
        self.stream.copy(to.address(), from.address(), from.range().len().min(to.range().len()))?;
        Ok(self.stream.sync()?)
    }

    /// Uses a quiet moment to bring experts in. Returns whether there are more.
    pub fn tidy(&mut self) -> Result<bool> {
        // A few milliseconds' worth, since a request may come at any time.
        self.cache.fill(32)
    }

    /// Has the next step timed.
    pub fn start_timing(&mut self) -> Result<()> {
        let tasks = self.few[0].iter().chain([&self.pass]).map(|program| program.tasks.len());
        self.stamps = Some(Stamps::new(&self.stream, tasks.sum::<usize>() + 8)?);
        Ok(())
    }

    pub fn timings(&mut self) -> Result<Vec<(Cost, f64)>> {
        self.stamps.take().map_or(Ok(vec![]), |stamps| stamps.read(&self.stream))
    }

    /// Bytes a second that a copy within the card reads and writes.
    pub fn bandwidth(&mut self) -> Result<f64> {
        let half = (self.cache.arena.ledger().largest_gap() / 512 * 256).min(256 << 20);
        let (room, device) = (self.cache.lease(2 * half)?, self.stream.device());
        let marks = [device.timed_event()?, device.timed_event()?];
        for mark in &marks {
            (0..4).try_for_each(|_| self.stream.copy(room.address(), room.address() + half as u64, half))?;
            self.stream.record(mark)?;
        }
        Ok(8.0 * half as f64 / marks[1].since(&marks[0])?.as_secs_f64())
    }

    pub fn crowded(&self) -> bool {
        !self.cache.slots.all_fit()
    }

    pub fn uses(&self) -> Vec<f32> {
        self.cache.slots.lasting_counts()
    }

    pub fn set_uses(&mut self, uses: &[f32]) {
        self.cache.set_uses(uses);
    }

    pub fn status(&self) -> CardStatus {
        let (cache, [hits, cpu_misses, link_misses]) = (&self.cache, self.misses.counts);
        let mark = |expert| if cache.slots.offset(expert).is_some() { '1' } else { '0' };
        CardStatus {
            name: self.card.device.info().name.clone(),
            budget_bytes: self.card.budget,
            held_bytes: self.dense.bytes() + cache.arena.bytes(),
            dense_bytes: self.dense.bytes(),
            expert_bytes: cache.slots.resident_bytes(),
            state_bytes: cache.arena.ledger().leased(),
            pinned_bytes: cache.link.pins().pinned_bytes(),
            host_driven: !(cache.slots.all_resident() || self.flags && cache.all_pinned()),
            residency: cache
                .layers
                .iter()
                .map(|layer| (layer.first..).take(layer.count()).map(mark).collect())
                .collect(),
            hits,
            cpu_misses,
            link_misses,
            admissions: cache.admissions,
            miss_bandwidths: self.misses.bandwidths(),
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        _ = self.stream.sync();
    }
}
