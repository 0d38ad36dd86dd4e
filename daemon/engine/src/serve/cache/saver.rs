//! The thread that copies state to RAM and to disk, so that no step waits for it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use memmap2::MmapMut;

use super::disk::{Entry, Folder};
use super::tree::Key;
use crate::runner::Result;
use crate::serve::device::Region;

/// Saved state. As a mapping of its own it goes back to the system when dropped.
pub type Saved = Arc<MmapMut>;

/// One piece to copy. It comes back with the results filled in.
pub struct Job {
    pub key: Key,
    pub bytes: usize,
    pub live: Option<Arc<Region>>,
    /// Made from `live` where it is missing, and left missing if that fails.
    pub saved: Option<Saved>,
    /// Present if the piece is to go to disk.
    pub entry: Option<Entry>,
    pub stored: Option<io::Result<()>>,
}

/// Works on one batch at a time.
pub struct Saver {
    batches: mpsc::Sender<(Vec<Key>, Vec<Job>)>,
    results: mpsc::Receiver<Vec<Job>>,
    cut_short: Arc<AtomicBool>,
    pub busy: bool,
}

impl Saver {
    /// `wake` is called after each batch.
    pub fn start(folder: Folder, wake: impl Fn() + Send + 'static) -> io::Result<Saver> {
        let ((batches, inbox), (outbox, results)) = (mpsc::channel(), mpsc::channel());
        let saver = Saver { batches, results, cut_short: Arc::default(), busy: false };
        let cut_short = saver.cut_short.clone();
        thread::Builder::new().name("hearth-saver".into()).spawn(move || {
            // It must not take a core from a worker, for which the whole step would wait. Linux sets this per thread.
            #[cfg(target_os = "linux")]
            // SAFETY: the call takes no pointer.
            unsafe {
                libc::nice(10)
            };
            #[cfg(windows)]
            // SAFETY: the calls take no pointer.
            unsafe {
                use windows_sys::Win32::System::Threading as threads;
                threads::SetThreadPriority(threads::GetCurrentThread(), threads::THREAD_PRIORITY_BELOW_NORMAL)
            };
            for (trash, jobs) in inbox {
                trash.into_iter().for_each(|key| folder.remove(key));
                let jobs = jobs.into_iter().take_while(|_| !cut_short.load(Relaxed));
                outbox.send(jobs.map(|job| job.run(&folder)).collect()).ok();
                wake();
            }
        })?;
        Ok(saver)
    }

    /// Removes the files in `trash`, then does the jobs in order.
    pub fn begin(&mut self, trash: Vec<Key>, jobs: Vec<Job>) {
        self.cut_short.store(false, Relaxed);
        self.busy = self.batches.send((trash, jobs)).is_ok();
    }

    /// Drops the jobs that have not begun.
    pub fn cut_short(&self) {
        self.cut_short.store(true, Relaxed);
    }

    /// The jobs that were done, once the batch has ended.
    pub fn finished(&mut self, wait: bool) -> Option<Vec<Job>> {
        if !self.busy {
            return None;
        }
        let jobs = if wait { self.results.recv().unwrap_or_default() } else { self.results.try_recv().ok()? };
        self.busy = false;
        Some(jobs)
    }
}

impl Job {
    fn run(mut self, folder: &Folder) -> Job {
        if self.saved.is_none() {
            self.saved = self.live.as_ref().and_then(|region| save(region, self.bytes));
        }
        if let (Some(entry), Some(saved)) = (&self.entry, &self.saved) {
            self.stored = Some(folder.write(self.key, entry, saved));
        }
        self
    }
}

pub fn save(region: &Region, bytes: usize) -> Option<Saved> {
    let copy = || -> Result<Saved> {
        let mut saved = buffer(bytes)?;
        region.save(&mut saved)?;
        Ok(Arc::new(saved))
    };
    copy().inspect_err(|error| log::warn!("cannot save a conversation's state: {error}")).ok()
}

pub fn buffer(bytes: usize) -> io::Result<MmapMut> {
    let buffer = MmapMut::map_anon(bytes)?;
    // With small pages, their faults take longer than the copy.
    #[cfg(target_os = "linux")]
    buffer.advise(memmap2::Advice::HugePage).ok();
    Ok(buffer)
}
