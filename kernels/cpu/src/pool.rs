//! Threads that share jobs of a few microseconds.
//!
//! A job is a number of pieces. Each thread gets a run of them, so that it reads weights as one stream, and when that
//! is done it takes half of what another has left. A job ends when its pieces are done, not when every thread has
//! shown up, so one that sleeps or has lost its core holds up nothing that it has not begun.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::Level;
use crate::host::{current_cpu, leave};
use crate::memory::{Grid, LINE, prefetch_far};

/// How long an idle worker stays awake: longer than the gaps between a GPU's misses, and than sampling.
const AWAKE: Duration = Duration::from_millis(5);
/// How often a waiting thread offers its core to others.
const YIELD: Duration = Duration::from_micros(50);
/// Values of row-wise work that are worth a piece of their own.
const PIECE: usize = 8192;

/// The CPU's threads. The caller of a kernel is one of them; callers on several threads take turns.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    turn: Mutex<()>,
    level: Level,
}

struct Job<'a> {
    piece: &'a (dyn Fn(usize) + Sync),
    after: &'a (dyn Fn(usize) -> Range<usize> + Sync),
}

/// Keeps a value out of the pair of cache lines that others use.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Shared {
    /// Each thread's pieces that nobody has begun: the first in the low half, the end in the high half.
    shares: Box<[Apart<AtomicU64>]>,
    job: Apart<AtomicPtr<Job<'static>>>,
    /// Pieces that are not yet reported done.
    left: Apart<AtomicUsize>,
    /// The CPU on which each thread last woke up, or woke the others.
    places: Box<[AtomicUsize]>,
    asleep: AtomicBool,
    stop: AtomicBool,
    bed: Mutex<()>,
    bell: Condvar,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// A pool of this many threads, the caller included, with the best instructions that the CPU has.
    pub fn new(threads: usize) -> Pool {
        Pool::with_level(threads, Level::best())
    }

    /// The same with a chosen one of [`Level::available`].
    pub fn with_level(threads: usize, level: Level) -> Pool {
        let shares = (0..threads.max(1)).map(|_| Apart::default()).collect();
        let places = (0..threads.max(1)).map(|_| AtomicUsize::new(current_cpu())).collect();
        let shared = Arc::new(Shared { shares, places, ..Shared::default() });
        let spawn = |thread| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name(format!("hearth-cpu-{thread}"));
            builder.spawn(move || shared.serve(thread)).expect("the system refuses another thread")
        };
        Pool { workers: (1..threads).map(spawn).collect(), shared, turn: Mutex::new(()), level }
    }

    /// The number of threads, the caller included.
    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// The instructions that its kernels use.
    pub fn level(&self) -> Level {
        self.level
    }

    /// Wakes sleeping workers ahead of a job that is about to come.
    pub fn wake(&self) {
        if self.shared.asleep.load(Relaxed) {
            self.shared.places[0].store(current_cpu(), Relaxed);
            drop((lock(&self.shared.bed), self.shared.asleep.swap(false, Relaxed)));
            self.shared.bell.notify_all();
        }
    }

    /// Calls `piece` once for each index below `count`. A piece must not use the pool. Its panic reaches the caller.
    pub fn run(&self, count: usize, piece: &(dyn Fn(usize) + Sync)) {
        self.run_before(count, piece, &|_| 0..0);
    }

    /// Calls `work` with the index and the values of each row.
    pub fn rows<T: Send>(&self, rows: &mut [T], width: usize, work: &(dyn Fn(usize, &mut [T]) + Sync)) {
        let (count, step) = (rows.len() / width, PIECE.div_ceil(width * size_of::<T>().div_ceil(4)));
        let grid = Grid::new(rows, width);
        self.run(count.div_ceil(step), &|piece| {
            for row in piece * step..count.min((piece + 1) * step) {
                // SAFETY: each row belongs to one piece.
                work(row, unsafe { grid.part(row, 0..width) });
            }
        });
    }

    /// The pieces of a job with which a thread begins.
    pub(crate) fn share(&self, count: usize, thread: usize) -> Range<usize> {
        (count * thread).div_ceil(self.threads())..(count * (thread + 1)).div_ceil(self.threads())
    }

    /// The thread whose first share ends with this piece, if any.
    pub(crate) fn ends_share(&self, count: usize, piece: usize) -> Option<usize> {
        Some(piece * self.threads() / count).filter(|&thread| (piece + 1) * self.threads() >= (thread + 1) * count)
    }

    /// As [`Pool::run`]. Until the next job comes, each thread prefetches the addresses that `after` names for it.
    pub(crate) fn run_before(
        &self,
        count: usize,
        piece: &(dyn Fn(usize) + Sync),
        after: &(dyn Fn(usize) -> Range<usize> + Sync),
    ) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(piece);
        }
        assert!(u32::try_from(count).is_ok());
        let (shared, job, _turn) = (&*self.shared, Job { piece, after }, lock(&self.turn));
        shared.job.0.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.left.0.store(count, Relaxed);
        for (thread, share) in shared.shares.iter().enumerate() {
            share.0.store(pack(self.share(count, thread)), Release);
        }
        self.wake();
        let done = || shared.left.0.load(Acquire) == 0;
        prefetch_until(shared.work(0, shared.claim(0).or_else(|| shared.steal(0))), done);
        spin(Duration::MAX, done);
        if let Some(panic) = { lock(&shared.panic).take() } {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        drop((lock(&self.shared.bed), self.shared.stop.swap(true, Relaxed)));
        self.shared.bell.notify_all();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let called = || !unpack(self.shares[thread].0.load(Relaxed)).is_empty() || self.stop.load(Relaxed);
        while !self.stop.load(Relaxed) {
            self.sleep(thread, called);
            while spin(AWAKE, called) && !self.stop.load(Relaxed) {
                prefetch_until(self.work(thread, self.claim(thread)), called);
            }
        }
    }

    fn sleep(&self, thread: usize, called: impl Fn() -> bool) {
        let (mut bed, place) = (lock(&self.bed), &self.places[thread]);
        place.store(usize::MAX, Relaxed);
        // A job that comes just now is done by the others, and the next one rings.
        if !called() {
            self.asleep.store(true, Relaxed);
            bed = self.bell.wait(bed).unwrap_or_else(PoisonError::into_inner);
        }
        // Linux may wake a thread on its waker's CPU, and take 100 ms to part two that never sleep.
        let (cpu, taken) = (current_cpu(), self.places.iter().map(|place| place.load(Relaxed)));
        let crowded = taken.clone().any(|other| other == cpu);
        place.store(cpu, Relaxed);
        drop(bed);
        if crowded {
            leave(taken);
            place.store(current_cpu(), Relaxed);
        }
    }

    /// Does the pieces `first` and all others that it can get, and returns what to prefetch.
    fn work(&self, thread: usize, first: Option<Range<usize>>) -> Range<usize> {
        let Some(mut pieces) = first else { return 0..0 };
        // SAFETY: the job was stored before the claimed pieces, and its caller waits until they are reported below.
        let job = unsafe { &*self.job.0.load(Relaxed) };
        let mut done = 0;
        loop {
            done += pieces.len();
            self.guard(|| pieces.for_each(job.piece));
            let Some(next) = self.claim(thread).or_else(|| self.steal(thread)) else { break };
            pieces = next;
        }
        let mut after = 0..0;
        self.guard(|| after = (job.after)(thread));
        self.left.0.fetch_sub(done, Release);
        after
    }

    fn guard(&self, work: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            *lock(&self.panic) = Some(panic);
        }
    }

    /// Takes a quarter of the thread's share, since each claim waits for all stores before it.
    fn claim(&self, thread: usize) -> Option<Range<usize>> {
        let quarter = |share: Range<usize>| share.start..share.start + share.len().div_ceil(4);
        let advance = |share| Some(quarter(unpack(share)).len() as u64).filter(|&len| len > 0).map(|len| share + len);
        self.shares[thread].0.fetch_update(AcqRel, Relaxed, advance).ok().map(|share| quarter(unpack(share)))
    }

    /// Moves the later half of another thread's pieces to this one's empty share, and claims the first of them.
    fn steal(&self, thread: usize) -> Option<Range<usize>> {
        let middle = |share: &Range<usize>| share.start + share.len() / 2;
        let halve = |share| Some(unpack(share)).filter(|s| !s.is_empty()).map(|s| pack(s.start..middle(&s)));
        let mut others = self.shares[thread + 1..].iter().chain(&self.shares[..thread]);
        let share = unpack(others.find_map(|other| other.0.fetch_update(AcqRel, Relaxed, halve).ok())?);
        self.shares[thread].0.store(pack(middle(&share) + 1..share.end), Release);
        Some(middle(&share)..middle(&share) + 1)
    }
}

fn pack(pieces: Range<usize>) -> u64 {
    pieces.start as u64 | (pieces.end as u64) << 32
}

fn unpack(share: u64) -> Range<usize> {
    share as u32 as usize..(share >> 32) as usize
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn prefetch_until(addresses: Range<usize>, ready: impl Fn() -> bool) {
    addresses.step_by(LINE).take_while(|_| !ready()).for_each(prefetch_far);
}

/// Waits for `ready` without sleeping, and says whether it came in time.
fn spin(limit: Duration, ready: impl Fn() -> bool) -> bool {
    let (mut start, mut yielded) = (None, Duration::ZERO);
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        let waited = start.get_or_insert_with(Instant::now).elapsed();
        if waited > limit {
            return false;
        } else if waited > yielded + YIELD {
            yielded = waited;
            thread::yield_now();
        }
    }
}
