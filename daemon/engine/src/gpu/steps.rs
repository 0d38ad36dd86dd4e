//! The two kinds of step: writing a few tokens, and reading many.

use hearth_gpu::mail::{Orders, Post};
use hearth_gpu::{Event, Stream};

use super::cache::Cache;
use super::frame::Frame;
use super::lower::{Program, Task};
use super::misses::Misses;
use super::model::Model;
use super::pass::Helper;
use super::staging::Staging;
use crate::plan::Cost;
use crate::runner::{Error, FEW, Result};
use crate::state::Part;

/// Admissions on the link at once while writing: enough to keep it busy, and few enough to stay the most urgent ones.
const COPIES_UNDER_WAY: usize = 3;

/// Queues a program's tasks, each by `run`.
fn queue(program: &Program, frame: &Frame, mut run: impl FnMut(&Task) -> Result<()>) -> Result<()> {
    program.tasks.iter().try_for_each(|(task, cost)| {
        run(task)?;
        if task.is_work() { frame.stamp(*cost) } else { Ok(()) }
    })
}

fn queue_head(head: &Program, frame: &Frame) -> Result<()> {
    for (task, cost) in &head.tasks {
        task.queue(frame)?;
        frame.stamp(Cost { kind: Cost::HEAD, ..*cost })?;
    }
    Ok(())
}

impl Model {
    /// A step of a few tokens, of the model or of its draft block.
    pub(super) fn write(&mut self, parts: &[Part], tokens: usize, guess: bool) -> Result<()> {
        let (cache, misses, stream, stamps) = (&mut self.cache, &mut self.misses, &self.stream, self.stamps.as_ref());
        let own = self.guesser.as_ref().map_or(cache.layers.len(), |guesser| guesser.layers.start);
        let several = usize::from(tokens > 1);
        let ([body, head], buffers, delivery, layers) = match self.guesser.as_mut().filter(|_| guess) {
            Some(guesser) => (&guesser.programs, &guesser.buffers, &mut guesser.delivery, guesser.layers.clone()),
            None => (&self.few[several], &self.buffers[several], &mut self.delivery, 0..own),
        };
        let ticket = if cache.slots.all_resident() { 0 } else { self.ticket };
        let orders = misses.orders(&cache.layers, tokens, ticket);
        delivery.describe(orders, parts, || cache.patches(misses.spares()), &mut self.bases)?;
        let frame = Frame { stream, bases: self.bases, buffers: &buffers[0], tokens, parts: parts.len(), stamps };
        let queue_step = |run: &mut dyn FnMut(&Task) -> Result<()>| {
            delivery.begin(&frame, frame.buffers[body.input])?;
            queue(body, &frame, run)?;
            queue_head(head, &Frame { buffers: &buffers[1], ..frame })
        };
        let mut waiter = Waiter { cache, misses, stream, tokens, ticket, posts: vec![] };
        let mut timed = None;

        if ticket == 0 || self.flags && waiter.cache.all_pinned() {
            let capture = || stream.capture(|| queue_step(&mut |task| task.queue(&frame)));
            match stamps {
                Some(_) => stream.replay(timed.insert(capture()?))?,
                None => stream.replay(self.graphs.get([tokens, if guess { 0 } else { parts.len() }], capture)?)?,
            }
            for layer in layers.clone().filter(|_| ticket != 0) {
                waiter.serve(layer, None)?;
            }
        } else {
            queue_step(&mut |task| match task {
                Task::Posted => Ok(stream.record(&self.answered)?),
                Task::Answer(layer) => waiter.serve(*layer, Some(&self.answered)),
                task => task.queue(&frame),
            })?;
        }

        match ticket {
            0 => misses.counts[0] += cache.layers[layers].iter().map(|layer| (tokens * layer.used) as u64).sum::<u64>(),
            _ if guess => {}
            _ => cache.age(tokens as f32 / parts.len() as f32),
        }
        stream.sync()?;
        self.check_answers()
    }

    /// Fails the step if a kernel gave up waiting for the CPU.
    fn check_answers(&mut self) -> Result<()> {
        if (0..self.cache.layers.len()).filter(|&layer| self.misses.mailbox.was_late(layer)).count() > 0 {
            self.flags = false;
            self.card.flags_failed.store(true, std::sync::atomic::Ordering::Relaxed);
            return Err(Error::Unfit(
                "the GPU gave up waiting for the CPU's experts; from now on it will not have to wait".into(),
            ));
        }
        Ok(())
    }

    /// A pass over many tokens, and the head for the `wanted` ones.
    pub(super) fn read(&mut self, parts: &[Part], tokens: usize, wanted: &[usize]) -> Result<()> {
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
        self.delivery.describe(Orders::default(), parts, || cache.patches(0), &mut self.bases)?;

        let buffers: Vec<u64> = offsets.into_iter().map(|offset| scratch.address() + offset as u64).collect();
        let stamps = self.stamps.as_ref();
        let frame = Frame { stream, bases: self.bases, buffers: &buffers, tokens, parts: parts.len(), stamps };
        self.delivery.begin(&frame, buffers[self.pass.input])?;
        let ticket = (self.flags && cache.all_pinned()).then_some(self.ticket);
        std::thread::scope(|scope| {
            let mut helper =
                misses.shares_pass(tokens).then_some(Helper { scope, idle: Some(misses), busy: None, ticket });
            queue(&self.pass, &frame, |task| match task {
                Task::Experts(experts) => experts.run(&frame, cache, helper.as_mut(), staging.as_mut()),
                task => task.queue(&frame),
            })
        })?;
        for rows in wanted.chunks(FEW) {
            let (several, bytes) = (usize::from(rows.len() > 1), self.pass.output_bytes);
            let (head, own) = (&self.few[several][1], &self.buffers[several][1]);
            for (index, &row) in rows.iter().enumerate() {
                let from = buffers[self.pass.output] + (row * bytes) as u64;
                self.stream.copy(own[head.input] + (index * bytes) as u64, from, bytes)?;
            }
            let (stream, buffers, stamps) = (&self.stream, own, self.stamps.as_ref());
            let frame = Frame { stream, bases: self.bases, buffers, tokens: rows.len(), parts: 0, stamps };
            queue_head(head, &frame)?;
            self.stream.sync()?;
            self.gather(0..rows.len());
        }
        self.stream.sync()?;
        self.check_answers()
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
            self.cache.admit(COPIES_UNDER_WAY)?;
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
