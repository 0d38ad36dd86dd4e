//! Models larger than RAM. The system's page cache holds the hot experts, and is told what is wanted and what is not.
//!
//! Left alone it would read an expert one page fault at a time, each with the cold experts around it. Advice against
//! reading around is no cure, since Linux then stops noticing which pages are in use.

use bytes::Bytes;
use hearth_cpu::Pool;
use hearth_quant::Stack;

/// The bytes asked for at a time. Linux cuts a longer request short, on a disk with its default settings.
const REQUEST: usize = if cfg!(windows) { 32 << 20 } else { 128 << 10 };
const PAGE: usize = 4096;

/// Has whatever RAM lacks of these experts read from disk, all at once. It does not wait for the bytes.
pub fn fetch(pool: &Pool, stacks: [&Stack; 3], experts: impl IntoIterator<Item = usize>) {
    let mut experts = Vec::from_iter(experts);
    experts.sort_unstable();
    experts.dedup();
    // In the order of use. Finding pages for them takes as long as a fast disk does to fill them, so all workers do it.
    let first = experts.iter().flat_map(|&expert| [stacks[0].matrix(expert), stacks[1].matrix(expert)]);
    let matrices = Vec::from_iter(first.chain(experts.iter().map(|&expert| stacks[2].matrix(expert))));
    pool.run(matrices.len(), &|index| want(matrices[index]));
}

/// Makes those of a step's experts the first to be given up that it used no more than the average one. A prompt goes
/// through nearly all, and each layer's would push out those of the next: this halves what it reads from disk.
pub fn release_rare(pool: &Pool, stacks: [&Stack; 3], experts: impl IntoIterator<Item = usize>) {
    let mut uses = vec![0; stacks[0].count];
    experts.into_iter().for_each(|expert| uses[expert] += 1);
    let average = uses.iter().sum::<usize>() / uses.len();
    let rare = Vec::from_iter((0..uses.len()).filter(|&expert| (1..=average).contains(&uses[expert])));
    pool.run(rare.len(), &|index| stacks.iter().for_each(|stack| release(stack.matrix(rare[index]))));
}

/// Has these bytes of the file read from disk, and no others.
pub fn want(bytes: &[u8]) {
    let (start, end) = (bytes.as_ptr().addr() / PAGE * PAGE, bytes.as_ptr_range().end.addr());
    (start..end).step_by(REQUEST).for_each(|at| advise(at, REQUEST.min(end - at), Advice::Wanted));
}

/// Has tensors that will all be needed read in the background, in this order. Linux sees to that by itself, but Windows
/// reads only a few pages of a mapping at each fault.
pub fn read_ahead(tensors: impl Iterator<Item = Bytes>) {
    if cfg!(windows) {
        let tensors = Vec::from_iter(tensors);
        std::thread::spawn(move || tensors.into_iter().for_each(|tensor| want(&tensor)));
    }
}

/// Makes the RAM under these weights, such as those that are on the card, the first to be given up.
pub fn release(weights: &[u8]) {
    let bytes = weights.as_ptr_range();
    let start = bytes.start.addr().next_multiple_of(PAGE);
    advise(start, (bytes.end.addr() / PAGE * PAGE).saturating_sub(start), Advice::Spare);
}

enum Advice {
    Wanted,
    Spare,
}

/// Advice that a system declines costs speed and nothing else.
#[cfg(target_os = "linux")]
fn advise(start: usize, len: usize, advice: Advice) {
    let advice = match advice {
        Advice::Wanted => libc::MADV_WILLNEED,
        Advice::Spare => libc::MADV_COLD,
    };
    // SAFETY: neither advice changes what any address holds.
    unsafe { libc::madvise(std::ptr::without_provenance_mut(start), len, advice) };
}

#[cfg(windows)]
fn advise(start: usize, len: usize, advice: Advice) {
    use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, VirtualUnlock, WIN32_MEMORY_RANGE_ENTRY};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;
    let range =
        WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: std::ptr::without_provenance_mut(start), NumberOfBytes: len };
    // SAFETY: neither call changes what any address holds.
    unsafe {
        match advice {
            Advice::Wanted => PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0),
            // Unlocking pages that are not locked takes them out of the working set.
            Advice::Spare => VirtualUnlock(range.VirtualAddress, len),
        }
    };
}

#[cfg(not(any(target_os = "linux", windows)))]
fn advise(_: usize, _: usize, _: Advice) {}
