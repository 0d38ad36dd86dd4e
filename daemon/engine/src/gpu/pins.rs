//! Pins a file's mapping in place, in steps and in the background, so that the card can read experts from it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;

use bytes::Bytes;
use hearth_gpu::{Device, Registration};
use hearth_models::Gguf;

/// Bytes pinned at a time. The driver holds other calls up meanwhile, for about 10 ms.
const STEP: usize = 256 << 20;
const SYSTEM_PAGE: usize = 4096;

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
    /// Starts to pin at most `limit` bytes of `mappings`: the same share from the start of each of `wanted`. So every
    /// layer has some experts that the link can take without the CPU's help, and others for the CPU.
    pub fn start(device: &Device, mappings: &[Bytes], wanted: &[&[u8]], limit: usize) -> Pins {
        let all: usize = wanted.iter().map(|bytes| bytes.len()).sum();
        let share = (limit.saturating_sub(2 * SYSTEM_PAGE * wanted.len()) as f64 / all as f64).min(1.0);
        let mut spans =
            Vec::from_iter(wanted.iter().map(|bytes| span(&bytes[..(bytes.len() as f64 * share) as usize])));
        spans.sort_by_key(|span| span.start);
        let mut steps: Vec<Step> = vec![];
        for Range { start, end } in spans.into_iter().filter(|span| !span.is_empty()) {
            let Some(mapping) = mappings.iter().find(|mapping| span(mapping).contains(&start)) else { continue };
            // Pins are whole pages, and may not overlap.
            let (base, done) = (span(mapping).start, steps.last().map_or(0, |step| step.span().end));
            let start = (start / SYSTEM_PAGE * SYSTEM_PAGE).max(done).max(base) - base;
            let end = (end.next_multiple_of(SYSTEM_PAGE) - base).min(mapping.len());
            let pieces = (start..end).step_by(STEP).map(|at| mapping.slice(at..end.min(at + STEP)));
            steps.extend(pieces.map(|bytes| Step { pin: OnceLock::new(), bytes }));
        }
        let planned = steps.iter().map(|step| step.bytes.len()).sum();

        let (steps, stop) = (Arc::<[Step]>::from(steps), Arc::new(AtomicBool::new(false)));
        let shared = (device.clone(), steps.clone(), stop.clone());
        let worker = Some(std::thread::spawn(move || pin_all(&shared.0, &shared.1, &shared.2)));
        Pins { steps, planned, stop, worker }
    }

    fn is_under_way(&self) -> bool {
        self.worker.as_ref().is_some_and(|worker| !worker.is_finished())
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

    /// The address at which kernels can read a start of `bytes`, and the length of that start.
    pub fn reach(&self, bytes: &[u8]) -> (u64, usize) {
        let (first, mut done) = (self.prefix(bytes).map_or(0, |(_, address)| address), 0);
        while let Some((more, _)) =
            self.prefix(&bytes[done..]).filter(|next| done < bytes.len() && next.1 == first + done as u64)
        {
            done += more.len();
        }
        (first, done)
    }
}

/// The pins of recent models, the last used last. They outlive a model, so that a switch back is quick, but not its
/// open file: they would hold its RAM, and the room on the disk of one that is deleted.
#[derive(Default)]
pub struct Pinned(Vec<(Weak<()>, Arc<Pins>)>);

impl Pinned {
    /// The pins of the parts of `file` that hold `wanted`. Unused ones go as needed to stay within `limit` bytes.
    pub fn of(&mut self, device: &Device, file: &Gguf, wanted: &[&[u8]], limit: usize) -> Arc<Pins> {
        if let Some(known) = self.0.iter().position(|(presence, _)| presence.ptr_eq(&file.presence())) {
            self.0[known..].rotate_left(1);
            return self.0[self.0.len() - 1].1.clone();
        }
        let needed: usize = wanted.iter().map(|bytes| bytes.len()).sum();
        while self.planned() + needed > limit
            && let Some(unused) = self.0.iter().position(|(_, pins)| Arc::strong_count(pins) == 1)
        {
            self.0.remove(unused);
        }
        let room = limit.saturating_sub(self.planned());
        if room < needed {
            log::info!("pinning {} of {} MiB of experts; the rest stays pageable", room >> 20, needed >> 20);
        }
        let pins = Arc::new(Pins::start(device, file.mappings(), wanted, room));
        self.0.extend((pins.planned > 0).then(|| (file.presence(), pins.clone())));
        pins
    }

    /// Drops those whose file has been closed.
    pub fn sweep(&mut self) {
        self.0.retain(|(presence, pins)| presence.strong_count() > 0 || Arc::strong_count(pins) > 1);
    }

    pub fn planned(&self) -> usize {
        self.0.iter().map(|(_, pins)| pins.planned).sum()
    }

    pub fn is_under_way(&self) -> bool {
        self.0.iter().any(|(_, pins)| pins.is_under_way())
    }
}

fn pin_all(device: &Device, steps: &[Step], stop: &AtomicBool) {
    for step in steps.iter().take_while(|_| !stop.load(Relaxed)) {
        // Reading the pages first keeps the disk and the page faults out of the driver's lock.
        std::hint::black_box(step.bytes.iter().step_by(SYSTEM_PAGE).fold(0, |all, byte| all ^ byte));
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

#[cfg(test)]
mod tests {
    use hearth_gpu::{Emulation, Options};

    use super::*;

    fn device() -> Device {
        Device::emulated(Emulation::default(), &Options { cache_dir: std::env::temp_dir(), nvrtc: None })
    }

    #[test]
    fn pins_outlive_their_model_but_not_their_file() {
        let (device, folder, mut pinned) = (device(), tempfile::tempdir().unwrap(), Pinned::default());
        let path = folder.path().join("model.gguf");
        std::fs::copy(hearth_reference::path("qwen35moe"), &path).unwrap();
        let file = Gguf::open(&path).unwrap();
        std::fs::remove_file(&path).unwrap();
        let is_mapped = || std::fs::read_to_string("/proc/self/maps").unwrap().contains(path.to_str().unwrap());
        let mut load = || pinned.of(&device, &file, &[&file.mappings()[0]], usize::MAX);
        let first = Arc::downgrade(&load());
        let in_use = load();
        assert!(first.ptr_eq(&Arc::downgrade(&in_use)));
        drop(in_use);
        pinned.sweep();
        let in_use = first.upgrade().unwrap();
        drop(file);
        pinned.sweep();
        assert!(pinned.planned() > 0);
        drop(in_use);
        assert!(is_mapped());
        pinned.sweep();
        assert!(pinned.planned() == 0 && !is_mapped());
    }

    #[test]
    fn all_files_share_one_limit_and_unused_pins_yield() {
        let (device, mut pinned, limit) = (device(), Pinned::default(), 600_000);
        let files = [0; 3].map(|_| Gguf::open(hearth_reference::path("qwen35moe")).unwrap());
        let mut load = |index: usize| {
            let pins = pinned.of(&device, &files[index], &[&files[index].mappings()[0][..400_000]], limit);
            assert!(pinned.planned() <= limit);
            pins
        };
        let (first, second) = (load(0), load(1));
        assert!(first.planned >= 400_000 && (150_000..200_000).contains(&second.planned));
        drop(first);
        assert!(load(2).planned > 350_000);
    }

    #[test]
    fn pins_stay_within_their_limit_and_are_shared_among_the_layers() {
        let device = device();
        let file = [Bytes::from_owner(memmap2::MmapMut::map_anon(1 << 20).unwrap())];
        let wanted = [&file[0][100_001..400_000], &file[0][500_003..900_000]];
        for limit in [0, 100_000, 400_000, 800_000] {
            let mut pins = Pins::start(&device, &file, &wanted, limit);
            pins.worker.take().unwrap().join().unwrap();
            assert!((limit * 3 / 4..=limit).contains(&pins.pinned_bytes()), "{} of {limit}", pins.pinned_bytes());
            assert!(wanted.iter().all(|all| pins.cover(&all[..limit / 4]) && pins.cover(all) == (limit == 800_000)));
        }
    }
}
