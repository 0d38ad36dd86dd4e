//! The elastic part of the card's memory. Expert slots cover it from the bottom; state and reading buffers are leased
//! from the top, displace the experts under them, and give the room back when dropped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::card::Allocation;
use super::porter::Porter;
use crate::runner::Result;

/// Every lease and slot starts at a multiple of this. Kernels may read 16 bytes past a matrix, so sizes allow for that.
pub const ALIGN: usize = 256;

pub struct Arena {
    memory: Allocation,
    ledger: Mutex<Ledger>,
    porter: Mutex<Porter>,
}

impl Arena {
    /// No lease reaches below `floor`.
    pub fn new(memory: Allocation, floor: usize, porter: Porter) -> Arc<Arena> {
        let ledger = Mutex::new(Ledger::new(floor..memory.bytes() / ALIGN * ALIGN));
        Arc::new(Arena { memory, ledger, porter: Mutex::new(porter) })
    }

    pub fn address(&self, offset: usize) -> u64 {
        self.memory.address() + offset as u64
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("the ledger does not panic")
    }

    /// The caller must clear the range of experts before using it.
    pub fn lease(self: &Arc<Self>, bytes: usize) -> Option<Lease> {
        let range = self.ledger().take(bytes)?;
        Some(Lease { arena: self.clone(), range })
    }
}

/// A range of the arena.
pub struct Lease {
    arena: Arc<Arena>,
    range: Range<usize>,
}

impl Lease {
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    pub fn address(&self) -> u64 {
        self.arena.address(self.range.start)
    }

    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.range.len());
        self.porter().read(bytes, self.address())
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.range.len());
        self.porter().write(self.address(), bytes)
    }

    fn porter(&self) -> MutexGuard<'_, Porter> {
        self.arena.porter.lock().expect("copies do not panic")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.arena.ledger().give_back(self.range());
    }
}

/// Which ranges are leased.
pub struct Ledger {
    span: Range<usize>,
    /// Each lease's start and end.
    leases: BTreeMap<usize, usize>,
    /// Ranges that came back since the expert cache last looked.
    pub returned: Vec<Range<usize>>,
}

impl Ledger {
    fn new(span: Range<usize>) -> Ledger {
        Ledger { span, leases: BTreeMap::new(), returned: vec![] }
    }

    /// The free ranges, from the top down.
    fn gaps(&self) -> impl Iterator<Item = Range<usize>> {
        let mut top = self.span.end;
        let leases = self.leases.iter().rev().map(|(&start, &end)| start..end);
        leases
            .chain(std::iter::once(self.span.start..self.span.start))
            .map(move |lease| lease.end..std::mem::replace(&mut top, lease.start))
    }

    fn take(&mut self, bytes: usize) -> Option<Range<usize>> {
        let bytes = bytes.max(1).next_multiple_of(ALIGN);
        let end = self.gaps().find(|gap| gap.len() >= bytes)?.end;
        self.leases.insert(end - bytes, end);
        Some(end - bytes..end)
    }

    fn give_back(&mut self, range: Range<usize>) {
        assert_eq!(self.leases.remove(&range.start), Some(range.end));
        self.returned.push(range);
    }

    pub fn largest_gap(&self) -> usize {
        self.gaps().map(|gap| gap.len()).max().unwrap_or(0)
    }

    pub fn leased(&self) -> usize {
        self.leases.iter().map(|(start, end)| end - start).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_never_overlap_and_all_room_comes_back() {
        let (span, mut random) = (4 * ALIGN..200 * ALIGN, fastrand::Rng::with_seed(1));
        let (mut ledger, mut held) = (Ledger::new(span.clone()), Vec::<Range<usize>>::new());
        for _ in 0..2000 {
            let bytes = random.usize(..20 * ALIGN);
            match ledger.take(bytes) {
                Some(range) => {
                    assert!(range.len() >= bytes && span.start <= range.start && range.end <= span.end);
                    assert!(held.iter().all(|other| other.end <= range.start || range.end <= other.start));
                    held.push(range);
                }
                None => {
                    assert!(ledger.largest_gap() < bytes.max(1));
                    ledger.give_back(held.swap_remove(random.usize(..held.len())));
                }
            }
            assert_eq!(ledger.leased() + ledger.gaps().map(|gap| gap.len()).sum::<usize>(), span.len());
        }
        held.into_iter().for_each(|range| ledger.give_back(range));
        assert_eq!(ledger.largest_gap(), span.len());
    }
}
