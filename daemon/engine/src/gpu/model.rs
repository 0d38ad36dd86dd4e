//! A model on the card, and its two kinds of step.

use std::collections::HashMap;
use std::sync::Arc;

use hearth_gpu::mail::Post;
use hearth_gpu::{Event, Graph, Stream};

use super::arena::Lease;
use super::cache::Cache;
use super::card::{Allocation, Card};
use super::delivery::Delivery;
use super::frame::{Bases, Frame};
use super::lower::{Program, Task};
use super::misses::Misses;
use super::pass::Staging;
use crate::logits::Logits;
use crate::runner::{Error, FEW, Result};
use crate::state::{Kind, Part};
use crate::status::CardStatus;

pub struct Model {
    pub(super) stream: Stream,
    pub(super) cache: Cache,
    pub(super) misses: Misses,
    pub(super) delivery: Delivery,
    /// The body and the head for one token, and the same for several.
    pub(super) few: [[Program; 2]; 2],
    /// The addresses of their buffers.
    pub(super) buffers: [Vec<u64>; 2],
    pub(super) pass: Program,
    pub(super) bases: Bases,
    /// Writing steps, by their tokens and parts.
    pub(super) graphs: HashMap<(usize, usize), Graph>,
    /// Whether kernels can wait for the host's flags.
    pub(super) flags: bool,
    pub(super) ticket: u32,
    pub(super) answered: Event,
    /// Values and maxima of more logits than the card publishes at once.
    pub(super) gathered: [Vec<f32>; 2],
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
        self.cache.reclaim();
        self.delivery.set_rows(&self.misses.pool, tokens, row);
        let wanted: Vec<usize> = Part::output_rows(parts).collect();
        self.gathered.iter_mut().for_each(Vec::clear);
        if tokens > FEW {
            self.read(parts, tokens, &wanted)?;
        } else {
            self.write(parts, tokens)?;
            if wanted.len() == tokens {
                return Ok(self.delivery.logits(tokens));
            }
            self.gather(wanted.iter().copied());
        }
        let [values, maxima] = &self.gathered;
        Ok(Logits { values, maxima, ..self.delivery.logits(0) })
    }

    fn gather(&mut self, rows: impl Iterator<Item = usize>) {
        for row in rows.map(|row| self.delivery.logits(FEW).row(row)) {
            self.gathered[0].extend(row.values);
            self.gathered[1].extend(row.maxima);
        }
    }

    /// Queues the head on the rows that the body for a few tokens leaves.
    fn head(
        stream: &Stream,
        program: &Program,
        buffers: &[u64],
        delivery: &Delivery,
        bases: Bases,
        tokens: usize,
    ) -> Result<()> {
        let frame = Frame { stream, bases, buffers, tokens, parts: 0 };
        program.tasks.iter().try_for_each(|task| task.queue(&frame))?;
        delivery.publish(&frame, buffers[program.output])
    }

    /// A step of a few tokens.
    fn write(&mut self, parts: &[Part], tokens: usize) -> Result<()> {
        self.ticket = self.ticket % (u32::MAX - 1) + 1;
        let (cache, misses, stream) = (&mut self.cache, &mut self.misses, &self.stream);
        let ticket = if cache.slots.all_resident() { 0 } else { self.ticket };
        self.delivery.describe(misses.orders(ticket), parts, || cache.patches(), &mut self.bases)?;
        let [body, head] = &self.few[usize::from(tokens > 1)];
        let frame = Frame { stream, bases: self.bases, buffers: &self.buffers[0], tokens, parts: parts.len() };
        let begin = || self.delivery.begin(&frame, frame.buffers[body.input]);
        let end = || Model::head(stream, head, &self.buffers[1], &self.delivery, frame.bases, tokens);
        let mut waiter = Waiter { cache, misses, stream, tokens, ticket, posts: vec![] };

        if ticket == 0 || self.flags && waiter.cache.all_pinned() {
            if !self.graphs.contains_key(&(tokens, parts.len())) {
                let all = || {
                    begin()
                        .and_then(|()| body.tasks.iter().try_for_each(|task| task.queue(&frame)))
                        .and_then(|()| end())
                };
                self.graphs.insert((tokens, parts.len()), stream.capture(all)?);
            }
            stream.replay(&self.graphs[&(tokens, parts.len())])?;
            for layer in 0..if ticket == 0 { 0 } else { waiter.cache.layers.len() } {
                waiter.serve(layer, None)?;
            }
        } else {
            begin()?;
            for task in &body.tasks {
                match task {
                    Task::Up(up) => {
                        up.launch(&frame, 0..1)?;
                        stream.record(&self.answered)?;
                        up.launch(&frame, 1..usize::MAX)?;
                    }
                    Task::Answer(layer) => waiter.serve(*layer, Some(&self.answered))?,
                    task => task.queue(&frame)?,
                }
            }
            end()?;
        }

        match ticket {
            0 => misses.counts[0] += cache.layers.iter().map(|layer| (tokens * layer.used) as u64).sum::<u64>(),
            _ => cache.age(),
        }
        stream.sync()?;
        if (0..cache.layers.len()).filter(|&layer| misses.mailbox.was_late(layer)).count() > 0 {
            self.flags = false;
            return Err(Error::Unfit(
                "the GPU gave up waiting for the CPU's experts; from now on it will not have to wait".into(),
            ));
        }
        Ok(())
    }

    /// A pass over many tokens, and the head for the `wanted` ones.
    fn read(&mut self, parts: &[Part], tokens: usize, wanted: &[usize]) -> Result<()> {
        let (cache, misses, stream) = (&mut self.cache, &mut self.misses, &self.stream);
        let (offsets, bytes) = self.pass.layout(tokens, parts.len());
        let scratch = cache.lease(bytes)?;
        if cache.slots.all_fit() {
            cache.fill(usize::MAX)?;
        }
        let mut staging = None;
        if !cache.slots.all_resident() {
            let [least, most] = Staging::bytes(&cache.layers, tokens);
            let room = cache.arena.ledger().largest_gap();
            staging = Some(Staging::new(cache.lease(room.clamp(least, most))?, cache)?);
        }
        self.delivery.describe(misses.orders(0), parts, || cache.patches(), &mut self.bases)?;

        let buffers: Vec<u64> = offsets.into_iter().map(|offset| scratch.address() + offset as u64).collect();
        let frame = Frame { stream, bases: self.bases, buffers: &buffers, tokens, parts: parts.len() };
        self.delivery.begin(&frame, buffers[self.pass.input])?;
        for task in &self.pass.tasks {
            match task {
                Task::Experts(experts) => experts.run(&frame, cache, misses, staging.as_mut())?,
                task => task.queue(&frame)?,
            }
        }
        for rows in wanted.chunks(FEW) {
            let (head, bytes) = (&self.few[usize::from(rows.len() > 1)][1], self.pass.output_bytes);
            for (index, &row) in rows.iter().enumerate() {
                let from = buffers[self.pass.output] + (row * bytes) as u64;
                self.stream.copy(self.buffers[1][head.input] + (index * bytes) as u64, from, bytes)?;
            }
            Model::head(&self.stream, head, &self.buffers[1], &self.delivery, self.bases, rows.len())?;
            self.stream.sync()?;
            self.gather(0..rows.len());
        }
        Ok(self.stream.sync()?)
    }

    /// The longest pass that leaves room for its own pages and for experts in transit.
    pub fn max_tokens(&self) -> usize {
        let room = self.cache.arena.ledger().largest_gap();
        let [page, block] = self.pass.state;
        let needs = |tokens: usize| {
            let state = (tokens / crate::state::PAGE + 1) * page + block;
            self.pass.layout(tokens, FEW).1 + Staging::bytes(&self.cache.layers, tokens)[1].min(room / 3) + state
        };
        let longest = self.delivery.most_tokens().min(super::knob("PASS", 16384.0) as usize);
        let lengths = std::iter::successors(Some(longest), |&tokens| Some(tokens * 3 / 4).filter(|&less| less > FEW));
        lengths.into_iter().find(|&tokens| needs(tokens) <= room).unwrap_or(FEW)
    }

    pub fn bytes(&self, kind: Kind) -> usize {
        self.pass.state[kind as usize]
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
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        _ = self.stream.sync();
    }
}

/// The host's part in a writing step.
struct Waiter<'a> {
    cache: &'a mut Cache,
    misses: &'a mut Misses,
    stream: &'a Stream,
    tokens: usize,
    ticket: u32,
    posts: Vec<Post>,
}

impl Waiter<'_> {
    /// Waits for a layer's posts, through `event` or else their flags, and serves them. The CPU and its memory are idle
    /// until then, so that is when experts are admitted.
    fn serve(&mut self, layer: usize, event: Option<&Event>) -> Result<()> {
        self.misses.pool.wake();
        self.posts.clear();
        for spin in 1u32.. {
            if event.map_or(Ok(true), Event::is_done)? {
                let missing = self.posts.len()..self.tokens;
                self.posts.extend(missing.map_while(|token| self.misses.mailbox.post(layer, token, self.ticket)));
            }
            if self.posts.len() == self.tokens {
                break;
            }
            self.cache.admit(super::knob("DEPTH", 3.0) as usize)?;
            std::hint::spin_loop();
            // A faulty kernel shows here, as an error or as a step that ended without posting.
            if spin % (1 << 16) == 0
                && self.stream.is_done()?
                && self.misses.mailbox.post(layer, self.tokens - 1, self.ticket).is_none()
            {
                return Err(Error::Lost("a step ended without routing its tokens".into()));
            }
        }
        self.misses.serve(self.cache, layer, &self.posts, self.ticket);
        Ok(())
    }
}
