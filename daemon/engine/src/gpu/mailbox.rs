//! Mapped memory through which the card hands misses to the CPU and gets the results back.

use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use hearth_gpu::mail::{Answer, Post};
use hearth_gpu::{Device, HostBuffer, Launch, Source, Stream};

use super::cache::Layer;
use crate::runner::{FEW, Result};

/// The longest pass in which the CPU takes a share. Beyond it, every expert has enough tokens to be worth sending.
pub const SHARED_PASS: usize = 2048;

/// Offsets in the mailbox.
#[derive(Clone, Copy)]
pub struct Places {
    /// A pass's chosen experts, and their factors.
    pub ids: usize,
    pub factors: usize,
    /// Rows of `f32` in either direction.
    pub to_cpu: usize,
    pub from_cpu: usize,
    layers: usize,
    end: usize,
}

/// A layer's posts, and its answer in a cache line of its own.
const LAYER: usize = (FEW + 1) * size_of::<Post>();

impl Places {
    pub fn posts(&self, layer: usize) -> usize {
        self.layers + layer * LAYER
    }

    pub fn answer(&self, layer: usize) -> usize {
        self.posts(layer) + FEW * size_of::<Post>()
    }
}

pub struct Mailbox {
    memory: HostBuffer,
    pub places: Places,
}

impl Mailbox {
    pub fn places(layers: &[Layer]) -> Places {
        let most = |of: fn(&Layer) -> usize| 4 * SHARED_PASS * layers.iter().map(of).max().unwrap_or(0);
        let (choices, rows) = (most(|layer| layer.used), most(Layer::width));
        let (to_cpu, first) = (2 * choices, 2 * (choices + rows));
        let end = first + layers.len().max(1) * LAYER;
        Places { ids: 0, factors: choices, to_cpu, from_cpu: to_cpu + rows, layers: first, end }
    }

    pub fn new(device: &Device, layers: &[Layer]) -> Result<Mailbox> {
        let places = Mailbox::places(layers);
        Ok(Mailbox { memory: device.alloc_host(places.end)?, places })
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// # Safety
    /// The card must not touch these values meanwhile, and no other view of them may be in use.
    #[allow(clippy::mut_from_ref, reason = "the memory is the driver's, and the caller keeps views apart")]
    pub unsafe fn view<T: Pod>(&self, offset: usize, len: usize) -> &mut [T] {
        assert!(offset + len * size_of::<T>() <= self.places.end);
        // SAFETY: in bounds and aligned, as all places are multiples of 128; exclusive by the caller's word.
        unsafe { std::slice::from_raw_parts_mut(self.memory.host().cast::<u8>().add(offset).cast(), len) }
    }

    fn flag(&self, offset: usize) -> &AtomicU32 {
        assert!(offset < self.places.end);
        // SAFETY: in bounds and aligned, and both sides only ever touch a flag whole.
        unsafe { AtomicU32::from_ptr(self.memory.host().cast::<u8>().add(offset).cast()) }
    }

    /// A token's post, once the card has made it in the step with this ticket.
    pub fn post(&self, layer: usize, token: usize, ticket: u32) -> Option<Post> {
        let offset = self.places.posts(layer) + token * size_of::<Post>();
        let marked = |flag: usize| self.flag(offset + flag).load(Acquire) == ticket;
        // SAFETY: the tickets are written last, and the post not again before the next step.
        (marked(offset_of!(Post, ticket)) && marked(offset_of!(Post, row_ticket)))
            .then(|| unsafe { self.view(offset, 1)[0] })
    }

    pub fn answer(&self, layer: usize, ticket: u32) {
        self.flag(self.places.answer(layer)).store(ticket, Release);
    }

    /// Whether a kernel gave up waiting for this layer's answer. Asking resets it.
    pub fn was_late(&self, layer: usize) -> bool {
        self.flag(self.places.answer(layer) + offset_of!(Answer, late)).swap(0, Acquire) != 0
    }

    /// Whether a running kernel and the host see each other's flags. Some drivers show a write only at their next call,
    /// do not start a launch before then, or return from it, or from the copies that `meanwhile` queues, only when it has
    /// ended.
    pub fn probe(&self, stream: &Stream, meanwhile: impl FnOnce() -> Result<()>) -> Result<bool> {
        let (ticket, patience) = (u32::MAX, Duration::from_millis(100));
        let text = format!(
            "#include \"mail.cuh\"
KERNEL(1) probe(Post* post, Answer* answer) {{
    announce(&post->row_ticket, {ticket}u), announce(&post->ticket, {ticket}u), await(answer, {ticket}u, {});\n}}",
            patience.as_nanos()
        );
        let kernel = stream.device().compile(&[Source::new("probe", text)])?.remove(0);
        let [post, answer] = [self.places.posts(0), self.places.answer(0)].map(|offset| self.address() + offset as u64);
        // As in a step, a graph goes on after the kernel that waits.
        let launch = |_| stream.launch(&kernel, Launch::new([1; 3], 1), &[&post, &answer]);
        let graph = stream.capture(|| (0..3).try_for_each(launch))?;
        stream.replay(&graph)?;
        let start = Instant::now();
        while self.post(0, 0, ticket).is_none() && start.elapsed() < patience {
            std::thread::yield_now();
        }
        let seen = self.post(0, 0, ticket).is_some();
        meanwhile()?;
        self.answer(0, ticket);
        stream.sync()?;
        Ok(!self.was_late(0) && seen)
    }
}
