//! The emulator's memory: allocations between guard pages, and the table that copies are checked against.

use std::collections::BTreeMap;
use std::ptr::null_mut;

use crate::{Error, Result};

const PAGE: usize = 4096;
const GUARD: usize = 1 << 20;
/// What a card aligns allocations to.
const ALIGNMENT: usize = 256;

/// Zeroed memory that ends, but for its alignment, where addresses that fault begin.
pub struct Guarded {
    mapping: usize,
    pages: usize,
    bytes: usize,
}

impl Guarded {
    pub fn new(bytes: usize) -> Result<Guarded> {
        let pages = bytes.next_multiple_of(PAGE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, and a change within it.
        unsafe {
            let mapping = libc::mmap(null_mut(), pages + 2 * GUARD, libc::PROT_NONE, flags, -1, 0);
            if mapping == libc::MAP_FAILED {
                return Err(Error::OutOfMemory);
            }
            libc::mprotect(mapping.add(GUARD), pages, libc::PROT_READ | libc::PROT_WRITE);
            Ok(Guarded { mapping: mapping as usize, pages, bytes })
        }
    }

    pub fn address(&self) -> u64 {
        (self.mapping + GUARD + self.pages - self.bytes.next_multiple_of(ALIGNMENT)) as u64
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.mapping as _, self.pages + 2 * GUARD) };
    }
}

struct Range {
    bytes: usize,
    on_device: bool,
    /// A registered range has none.
    _backing: Option<Guarded>,
}

/// All that the device can reach.
#[derive(Default)]
pub struct Ranges {
    ranges: BTreeMap<u64, Range>,
    pub device_bytes: usize,
}

impl Ranges {
    /// The memory starts as NaNs of every width.
    pub fn alloc(&mut self, bytes: usize, on_device: bool) -> Result<u64> {
        let backing = Guarded::new(bytes)?;
        let address = backing.address();
        // SAFETY: these bytes were just mapped.
        unsafe { (address as *mut u8).write_bytes(0xff, bytes) };
        self.ranges.insert(address, Range { bytes, on_device, _backing: Some(backing) });
        self.device_bytes += if on_device { bytes } else { 0 };
        Ok(address)
    }

    pub fn register(&mut self, address: u64, bytes: usize) -> Result<()> {
        if bytes == 0 || self.end_of_last_up_to(address + bytes as u64 - 1) > address {
            return Err(Error::Driver(format!("{bytes} bytes at {address:#x} are none, or are registered already")));
        }
        self.ranges.insert(address, Range { bytes, on_device: false, _backing: None });
        Ok(())
    }

    pub fn release(&mut self, address: u64) {
        self.device_bytes -=
            self.ranges.remove(&address).filter(|range| range.on_device).map_or(0, |range| range.bytes);
    }

    /// One side of a copy must lie in one range. On the host's side it may also start outside all.
    pub fn check(&self, address: u64, bytes: usize, on_host: bool) -> Result<()> {
        let end = self.end_of_last_up_to(address);
        if address + bytes as u64 <= end || on_host && end <= address {
            return Ok(());
        }
        Err(Error::Driver(format!("{bytes} bytes at {address:#x} do not lie in one allocation or registration")))
    }

    fn end_of_last_up_to(&self, address: u64) -> u64 {
        self.ranges.range(..=address).next_back().map_or(0, |(start, range)| start + range.bytes as u64)
    }
}
