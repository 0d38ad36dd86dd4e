//! Pins a file's mapping in place, in steps and in the background, so that the card can read experts from it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use bytes::Bytes;
use hearth_gpu::{Device, Registration};

/// Bytes pinned at a time. The driver holds other calls up meanwhile, for about 10 ms.
const STEP: usize = 256 << 20;

/// A stretch of a mapping that is pinned as one.
struct Step {
    // Declared first, so that it is dropped while the mapping is still there.
    pin: OnceLock<Registration>,
    bytes: Bytes,
}

impl Step {
    fn span(&self) -> Range<usize> {
        span(&self.bytes)
    }
}

fn span(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr() as usize..bytes.as_ptr() as usize + bytes.len()
}

/// The pinned parts of one model's files.
pub struct Pins {
    /// In the order of their addresses.
    steps: Arc<[Step]>,
    /// The most that will be pinned.
    pub planned: usize,
    stop: Arc<AtomicBool>,
    worker: Option<JoinHandle<()>>,
}

impl Pins {
    /// Starts to pin at most `limit` bytes: the parts of `mappings` that hold any of `wanted`.
    pub fn start(device: &Device, mappings: &[Bytes], wanted: &[&[u8]], limit: usize) -> Pins {
        let cut = |all: &Bytes| {
            Vec::from_iter((0..all.len()).step_by(STEP).map(|at| all.slice(at..all.len().min(at + STEP))))
        };
        let needed =
            |step: &Bytes| wanted.iter().map(|w| span(w)).any(|w| w.start < span(step).end && span(step).start < w.end);
        let mut planned = 0;
        let allowed = |step: &Bytes| {
            planned + step.len() <= limit && {
                planned += step.len();
                true
            }
        };
        let steps = mappings.iter().flat_map(cut).filter(needed).take_while(allowed);
        let mut steps: Vec<Step> = steps.map(|bytes| Step { pin: OnceLock::new(), bytes }).collect();
        steps.sort_by_key(|step| step.span().start);

        let (steps, stop) = (Arc::<[Step]>::from(steps), Arc::new(AtomicBool::new(false)));
        let shared = (device.clone(), steps.clone(), stop.clone());
        let worker = Some(std::thread::spawn(move || pin_all(&shared.0, &shared.1, &shared.2)));
        Pins { steps, planned, stop, worker }
    }

    /// Whether these are pins of one of `mappings`.
    pub fn are_of(&self, mappings: &[Bytes]) -> bool {
        self.steps.iter().any(|step| mappings.iter().any(|mapping| span(mapping).contains(&step.span().start)))
    }

    pub fn pinned_bytes(&self) -> usize {
        self.steps.iter().filter(|step| step.pin.get().is_some()).map(|step| step.bytes.len()).sum()
    }

    /// The longest start of `bytes` that one copy can take from pinned memory, and its address for kernels.
    pub fn prefix<'a>(&self, bytes: &'a [u8]) -> Option<(&'a [u8], u64)> {
        let start = span(bytes).start;
        let step = self.steps.get(self.steps.partition_point(|step| step.span().end <= start))?;
        let address = step.pin.get()?.address() + start.checked_sub(step.span().start)? as u64;
        Some((&bytes[..bytes.len().min(step.span().end - start)], address))
    }

    pub fn cover(&self, mut bytes: &[u8]) -> bool {
        while let Some((pinned, _)) = self.prefix(bytes).filter(|_| !bytes.is_empty()) {
            bytes = &bytes[pinned.len()..];
        }
        bytes.is_empty()
    }

    /// The address at which kernels can read all of `bytes`.
    pub fn address(&self, bytes: &[u8]) -> Option<u64> {
        let (first, mut done) = (self.prefix(bytes)?.1, 0);
        while done < bytes.len() {
            done += self.prefix(&bytes[done..]).filter(|&(_, address)| address == first + done as u64)?.0.len();
        }
        Some(first)
    }
}

fn pin_all(device: &Device, steps: &[Step], stop: &AtomicBool) {
    for step in steps.iter().take_while(|_| !stop.load(Relaxed)) {
        // Reading the pages first keeps the disk and the page faults out of the driver's lock.
        std::hint::black_box(step.bytes.iter().step_by(4096).fold(0, |all, byte| all ^ byte));
        // SAFETY: the step holds the mapping for longer than the pin.
        match unsafe { device.register(&step.bytes) } {
            Ok(pin) => _ = step.pin.set(pin),
            Err(error) => return log::warn!("the rest of the model stays pageable, which is slower: {error}"),
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        _ = self.worker.take().map(JoinHandle::join);
    }
}
