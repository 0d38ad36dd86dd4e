//! Keeps each tier of the prompt cache within its limit, by moving state from the card to RAM and on to disk.
//!
//! Copies are made on the saver's thread. It competes with the CPU's workers, which need every core while writing,
//! so what can wait is done when the engine is idle.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant, SystemTime};

use super::disk::{Entry, Folder};
use super::saver::{self, Job, Saver};
use super::tree::{Key, Node};
use super::{Cache, Piece, Shelf};
use crate::serve::CacheLimits;
use crate::state::{Kind, PAGE};

/// The most that the saver is given for the disk at once.
const BATCH: u64 = 128 << 20;
/// Less idle state than this is left on a crowded card while writing: saving it would cost more than it displaces.
const TOLERATED: u64 = 256 << 20;
/// RAM may pass its limit by this much while the surplus is on its way to disk.
const IN_TRANSIT: u64 = 512 << 20;
/// The most pieces, which bounds the index and the number of files where state is tiny.
const PIECES: u64 = 16384;
/// Idle time before writing to disk, so that a client's next request finds the machine free.
const QUIET: Duration = Duration::from_millis(300);
/// How often a busy engine writes a batch to disk, and how soon a refused write is tried again.
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// What the engine is about to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Idle,
    Reading,
    Writing,
}

pub struct Tiers {
    pub folder: Folder,
    /// Files to remove.
    pub trash: Vec<Key>,
    /// Whether anything has changed since the last look. Between two writing steps nothing has.
    pub stale: bool,
    limits: CacheLimits,
    usual_ram: u64,
    saver: Saver,
    activity: Activity,
    since: Instant,
    due: Option<Instant>,
    /// The last hour's writes.
    writes: VecDeque<(SystemTime, u64)>,
    written: u64,
    last_batch: Instant,
    failed: Option<Instant>,
}

/// The saver's next jobs.
struct Batch {
    jobs: Vec<Job>,
    /// What it may still take for RAM and for disk.
    room: [u64; 2],
    /// What may still go to disk.
    allowance: u64,
}

fn bytes(mib: usize) -> u64 {
    (mib as u64).saturating_mul(1 << 20)
}

impl Tiers {
    pub fn new(folder: Folder, limits: CacheLimits, wake: impl Fn() + Send + 'static) -> io::Result<Tiers> {
        Ok(Tiers {
            saver: Saver::start(folder.clone(), wake)?,
            folder,
            trash: vec![],
            stale: true,
            limits,
            usual_ram: (crate::ram::measure().total as u64 / 8).clamp(256 << 20, 4 << 30),
            activity: Activity::Idle,
            since: Instant::now(),
            due: None,
            writes: VecDeque::new(),
            written: 0,
            last_batch: Instant::now(),
            failed: None,
        })
    }

    fn ram_limit(&self) -> u64 {
        self.limits.ram_mib.map_or(self.usual_ram, bytes)
    }

    /// A quarter of the hour's bytes is held back for the `last` writes, those of a stop.
    fn batch(&mut self, last: bool) -> Batch {
        while self.writes.pop_front_if(|(time, _)| time.elapsed().is_ok_and(|age| age > HOUR)).is_some() {}
        let hourly = bytes(self.limits.disk_mib_per_hour) / 4 * if last { 4 } else { 3 };
        let left = hourly.saturating_sub(self.writes.iter().map(|(_, bytes)| bytes).sum());
        let refused = self.failed.is_some_and(|failed| failed.elapsed() < MINUTE);
        let allowance = if refused { 0 } else { left.min(bytes(self.limits.disk_mib)) };
        Batch { jobs: vec![], room: [IN_TRANSIT, BATCH], allowance }
    }
}

impl Batch {
    fn may_store(&self, piece: &Piece) -> bool {
        piece.awaits_disk() && piece.bytes as u64 <= self.allowance
    }

    fn add(&mut self, key: Key, node: &Node<Piece>, to_disk: bool) {
        let room = &mut self.room[usize::from(to_disk)];
        if *room == 0 || self.jobs.iter().any(|job| job.key == key) {
            return;
        }
        let piece = &node.item;
        // Small files cost the drive more than their bytes.
        *room = room.saturating_sub((piece.bytes as u64).max(1 << 20));
        self.allowance -= piece.bytes_if(to_disk);
        let entry = to_disk.then(|| Entry {
            model: piece.shelf.model.to_string(),
            parent: node.parent,
            snapshot: node.kind == Kind::Block,
            shared: node.shared,
            start: node.end - node.tokens.len(),
            tokens: node.tokens.clone(),
        });
        let (live, saved) = (piece.live.clone(), piece.saved.clone());
        self.jobs.push(Job { key, bytes: piece.bytes, live, saved, entry, stored: None });
    }
}

impl Piece {
    fn awaits_disk(&self) -> bool {
        self.durable && !self.on_disk
    }

    fn is_only_live(&self) -> bool {
        self.saved.is_none() && !self.on_disk
    }

    fn idle_on_card(&self) -> u64 {
        self.bytes_if(self.on_card && self.is_idle())
    }

    fn idle_in_ram(&self) -> u64 {
        self.bytes_if(self.saved.is_some() || !self.on_card && self.is_idle())
    }

    /// Gives up the live copy, after saving it here and now if `save` is set and there is no other.
    fn retire(&mut self, save: bool) {
        if let Some(live) = self.live.take().filter(|_| save && self.is_only_live()) {
            self.saved = saver::save(&live, self.bytes);
        }
    }
}

impl Cache {
    /// Indexes the files of earlier runs, and removes those that have lost their parent.
    pub fn take_stock(&mut self) {
        let mut files: Vec<_> = self.tiers.folder.scan().into_iter().zip(1..).collect();
        let past = files.iter().filter(|((_, _, time), _)| time.elapsed().is_ok());
        self.tiers.writes.extend(past.map(|&((_, bytes, time), _)| (time, bytes as u64)));
        files.sort_by_key(|((entry, _, _), _)| entry.start);
        for ((entry, bytes, _), used) in files {
            let shelf = match self.tree.get(entry.parent) {
                Some(parent) if parent.end == entry.start && parent.end % PAGE == 0 => parent.item.shelf.clone(),
                None if entry.start == 0 => Shelf { root: entry.parent, model: entry.model.as_str().into() },
                _ => {
                    self.tiers.trash.push(entry.key());
                    continue;
                }
            };
            let (end, piece) = (entry.start + entry.tokens.len(), Piece { on_disk: true, ..Piece::new(shelf, bytes) });
            let node = Node::new(entry.parent, entry.kind(), entry.tokens, end, piece);
            self.tree.insert(Node { used, shared: entry.shared, ..node });
        }
        self.tree.settle();
    }

    pub fn set_limits(&mut self, limits: CacheLimits) {
        (self.tiers.limits, self.tiers.stale) = (limits, true);
    }

    /// Bytes written to disk since the start.
    pub fn written(&self) -> u64 {
        self.tiers.written
    }

    /// When an idle engine should call [`Cache::tend`] again.
    pub fn due(&self) -> Option<Instant> {
        self.tiers.due
    }

    /// Enforces the limits and gives the saver work. It never waits.
    pub fn tend(&mut self, activity: Activity, crowded: impl Fn() -> bool) {
        let now = Instant::now();
        self.collect(false);
        let tiers = &mut self.tiers;
        if tiers.activity != activity {
            if tiers.activity == Activity::Idle || activity == Activity::Writing {
                tiers.saver.cut_short();
            }
            (tiers.activity, tiers.since, tiers.stale) = (activity, now, true);
        }
        if tiers.due.take_if(|due| *due <= now).is_none() && !tiers.stale {
            return;
        }
        let mut batch = self.tiers.batch(false);
        self.trim_card(&mut batch, crowded);
        self.trim_ram(&mut batch);
        self.trim_disk();
        let ready = match activity {
            Activity::Idle => now >= self.tiers.since + QUIET,
            Activity::Reading => now >= self.tiers.last_batch + MINUTE,
            Activity::Writing => false,
        };
        let unwritten = ready && self.store_newest(&mut batch);
        let tiers = &mut self.tiers;
        tiers.due = match activity {
            Activity::Idle if !ready => Some(tiers.since + QUIET),
            Activity::Idle if unwritten && tiers.limits.disk_mib > 0 => Some(now + MINUTE),
            _ => None,
        };
        if !tiers.saver.busy && (!batch.jobs.is_empty() || !tiers.trash.is_empty() && activity != Activity::Writing) {
            tiers.saver.begin(std::mem::take(&mut tiers.trash), batch.jobs);
        }
        tiers.stale = false;
    }

    fn trim_card(&mut self, batch: &mut Batch, crowded: impl Fn() -> bool) {
        let limit = self.tiers.limits.gpu_mib.map_or(u64::MAX, bytes);
        let mut leaving = self.tree.surplus(limit, |node| node.item.idle_on_card());
        let surplus = leaving.len();
        if crowded() {
            // The latest conversation stays, but for its older snapshots.
            let recent = |kind| if kind == Kind::Page { self.arrival } else { self.tree.clock };
            let others = self.select(|node| node.item.idle_on_card() > 0 && node.used < recent(node.kind));
            leaving.extend(others);
        }
        let pieces = leaving.iter().filter_map(|&key| self.tree.get(key));
        let unsaved: u64 = pieces.map(|node| node.item.bytes_if(node.item.is_only_live())).sum();
        let pressing = self.tiers.activity != Activity::Writing || unsaved > TOLERATED;
        // A long pass is the best time for all of it, as far as RAM has room.
        batch.room[0] += self.tiers.ram_limit().saturating_sub(self.size().ram_bytes).min(unsaved);
        let nowhere = self.tiers.ram_limit() == 0 && batch.allowance == 0;
        for (index, key) in leaving.into_iter().enumerate() {
            match self.tree.get(key) {
                _ if index >= surplus && !crowded() => break,
                Some(node) if node.item.is_only_live() && !nowhere => {
                    if pressing {
                        batch.add(key, node, false);
                    }
                }
                _ => self.change(key, |piece| piece.live = None),
            }
        }
    }

    fn trim_ram(&mut self, batch: &mut Batch) {
        let leaving = self.tree.surplus(self.tiers.ram_limit(), |node| node.item.idle_in_ram());
        let mut over: u64 = leaving.iter().filter_map(|&key| self.tree.get(key)).map(|n| n.item.bytes as u64).sum();
        let mut waiting = vec![];
        for key in leaving {
            let Some(node) = self.tree.get(key) else { continue };
            let size = node.item.bytes as u64;
            if over <= IN_TRANSIT && batch.may_store(&node.item) {
                waiting.push(key);
            } else {
                self.change(key, |piece| {
                    piece.saved = None;
                    piece.live.take_if(|_| !piece.on_card);
                });
            }
            over -= size;
        }
        // Parents first, as a file is of no use without them.
        waiting.into_iter().rev().for_each(|key| self.store(batch, key));
    }

    fn trim_disk(&mut self) {
        let size = |node: &Node<Piece>| node.item.bytes_if(node.item.on_disk);
        for key in self.tree.surplus(bytes(self.tiers.limits.disk_mib), size) {
            self.tiers.trash.push(key);
            self.change(key, |piece| (piece.on_disk, piece.durable) = (false, false));
        }
        self.tree.surplus(PIECES, |_| 1).into_iter().for_each(|key| self.remove(key));
    }

    /// Adds what is not on disk yet, and returns whether there is any.
    fn store_newest(&mut self, batch: &mut Batch) -> bool {
        self.tiers.last_batch = Instant::now();
        let unwritten = self.select(|node| node.item.awaits_disk());
        unwritten.iter().rev().for_each(|&key| self.store(batch, key));
        !unwritten.is_empty()
    }

    fn store(&self, batch: &mut Batch, key: Key) {
        if let Some(node) = self.tree.get(key).filter(|node| batch.may_store(&node.item)) {
            batch.add(key, node, true);
        }
    }

    /// Takes in the saver's results.
    fn collect(&mut self, wait: bool) {
        let Some(jobs) = self.tiers.saver.finished(wait) else { return };
        self.tiers.stale = true;
        for Job { key, bytes, saved, stored, .. } in jobs {
            match &stored {
                Some(Ok(())) => {
                    self.tiers.writes.push_back((SystemTime::now(), bytes as u64));
                    self.tiers.written += bytes as u64;
                    self.tiers.failed = None;
                    self.tiers.trash.retain(|&old| old != key);
                    self.tiers.trash.extend(self.tree.get(key).is_none().then_some(key));
                    self.tree.covered(key).into_iter().for_each(|key| self.remove(key));
                }
                Some(Err(error)) if self.tiers.failed.replace(Instant::now()).is_none() => {
                    log::warn!("the prompt cache cannot write to {}: {error}", self.tiers.folder.0.display());
                }
                _ => {}
            }
            self.change(key, |piece| {
                piece.on_disk |= matches!(stored, Some(Ok(())));
                match saved {
                    None => piece.live = None,
                    Some(saved) if piece.on_card && piece.live.is_some() => piece.saved = Some(saved),
                    Some(_) => {}
                }
            });
        }
    }

    /// Waits until the saver holds no state.
    pub(super) fn pause(&mut self) {
        self.tiers.saver.cut_short();
        self.collect(true);
    }

    pub(super) fn empty_trash(&mut self) {
        self.tiers.trash.drain(..).for_each(|key| self.tiers.folder.remove(key));
    }

    /// Takes one idle piece off a full card. One that has no other copy is saved first, as that is far quicker than
    /// reading its tokens again.
    pub fn make_room(&mut self) -> bool {
        self.pause();
        let idle = self.tree.iter().filter(|(_, node)| node.item.idle_on_card() > 0);
        let Some((key, _)) = idle.min_by_key(|(_, node)| (node.item.is_only_live(), node.age())) else { return false };
        self.change(key, |piece| piece.retire(true));
        true
    }

    /// Gives up all state that belongs to a shelf's runner. With `save`, the most recent goes to RAM first.
    pub fn release(&mut self, shelf: &Shelf, save: bool) {
        self.pause();
        let transit = self.tiers.batch(false).allowance.min(IN_TRANSIT);
        let mut room = self.tiers.ram_limit().saturating_add(transit);
        for key in self.select(|node| node.item.live.is_some() && node.item.shelf.root == shelf.root).into_iter().rev()
        {
            self.change(key, |piece| {
                piece.retire(save && room >= piece.bytes as u64);
                room = room.saturating_sub(piece.bytes as u64);
            });
        }
        self.tiers.stale = true;
    }

    /// Writes to disk what belongs there, newest first, until `deadline`.
    pub fn flush(&mut self, deadline: Instant) {
        self.pause();
        while Instant::now() < deadline {
            let mut batch = self.tiers.batch(true);
            self.store_newest(&mut batch);
            if batch.jobs.is_empty() {
                break;
            }
            self.tiers.saver.begin(std::mem::take(&mut self.tiers.trash), batch.jobs);
            self.collect(true);
            self.trim_disk();
        }
        self.empty_trash();
    }
}
