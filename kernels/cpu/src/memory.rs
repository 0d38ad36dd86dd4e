//! Working memory, outputs that threads share, and prefetching.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::MmapMut;

/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Bytes in a page of memory.
const PAGE: usize = 4096;

/// Page-aligned memory that grows on demand.
#[derive(Default)]
pub struct Scratch(Option<MmapMut>);

impl Scratch {
    /// Room for `len` values. They are those of the last use, unless it had to grow.
    pub fn take<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        self.0.take_if(|map| map.len() < bytes);
        bytemuck::cast_slice_mut(&mut self.0.get_or_insert_with(|| map(bytes))[..bytes])
    }
}

#[cold]
fn map(bytes: usize) -> MmapMut {
    let map = MmapMut::map_anon(bytes.next_power_of_two()).expect("no memory is left for the CPU's working buffers");
    // Rows of many tokens lie pages apart. This is only advice, which a kernel may decline.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    map
}

/// Lends `len` values of this thread's own memory, with any content. Calls may nest.
#[inline]
pub fn with_scratch<T: Pod, R>(len: usize, work: impl FnOnce(&mut [T]) -> R) -> R {
    thread_local!(static FREE: RefCell<Vec<Scratch>> = const { RefCell::new(Vec::new()) });
    let mut scratch = FREE.with_borrow_mut(Vec::pop).unwrap_or_default();
    let result = work(scratch.take(len));
    FREE.with_borrow_mut(|free| free.push(scratch));
    result
}

/// Rows of which each piece of a job writes its own part.
pub(crate) struct Grid<'a, T> {
    data: *mut [T],
    width: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out parts of a mutable slice, which `part`'s callers keep apart.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub fn new(data: &'a mut [T], width: usize) -> Self {
        Grid { data, width, borrow: PhantomData }
    }

    /// Some columns of a row.
    ///
    /// # Safety
    /// No other part that is in use may overlap it.
    #[inline]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &'a mut [T] {
        let start = row * self.width + columns.start;
        assert!(columns.end <= self.width && start + columns.len() <= self.data.len());
        // SAFETY: inside the borrowed slice, as just checked, and exclusive by the caller's word.
        unsafe { std::slice::from_raw_parts_mut(self.data.cast::<T>().add(start), columns.len()) }
    }
}

/// Asks for the line at any address, valid or not, to be brought to the first-level cache.
#[inline(always)]
pub(crate) fn prefetch_near(address: usize) {
    prefetch::<3>(address);
}

/// The same for the second level, which can await more lines at once. Hardware stops prefetching at each 4 KiB page.
#[inline(always)]
pub(crate) fn prefetch_far(address: usize) {
    prefetch::<2>(address);
}

#[inline(always)]
fn prefetch<const HINT: i32>(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<HINT>(std::ptr::without_provenance(_address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults. The operations 0 and 2 are loads into the first and the second level.
    unsafe {
        std::arch::asm!("prfm #{}, [{}]", const 2 * (3 - HINT), in(reg) _address,
            options(nomem, nostack, preserves_flags));
    }
}

/// Has the pages of some addresses looked up. That takes as long as reading them, unless many lookups overlap.
#[inline(always)]
pub(crate) fn find_pages(addresses: Range<usize>) {
    addresses.step_by(PAGE).for_each(prefetch_far);
}

/// Where a slice lies, for prefetching.
#[inline(always)]
pub(crate) fn addresses<T>(slice: &[T]) -> Range<usize> {
    slice.as_ptr().addr()..slice.as_ptr().addr() + size_of_val(slice)
}
