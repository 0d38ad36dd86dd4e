//! How much RAM the process can count on.

use hearth_gpu::Device;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// Bytes, within the limit of the process's control group; 0 where they are unknown.
#[derive(Default)]
pub struct Ram {
    pub total: usize,
    /// Free, or holding file cache.
    pub available: usize,
}

impl Ram {
    /// What may be pinned for `device`, leaving `headroom`.
    pub fn pinnable(&self, device: &Device, headroom: usize) -> usize {
        self.available.min(device.pinnable(self.total)).saturating_sub(headroom)
    }
}

pub fn measure() -> Ram {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let (Ok(mut system), Ok(own)) = (System::new_with_specifics(memory), sysinfo::get_current_pid()) else {
        return Ram::default();
    };
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let group = system.process(own).and_then(|process| process.cgroup_limits());
    let (limit, used) = group.map_or((u64::MAX, 0), |group| (group.total_memory, group.rss));
    let (total, available) =
        (system.total_memory().min(limit), system.available_memory().min(limit.saturating_sub(used)));
    #[cfg(windows)]
    let available = total.min(available + mapped_files());
    Ram { total: total as usize, available: available as usize }
}

/// Windows counts the pages of files that a process has touched as in use, though they are cache like any other. A
/// model would then seem too large for the RAM that it already lies in.
#[cfg(windows)]
fn mapped_files() -> u64 {
    use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS_EX2};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;
    let mut counters = PROCESS_MEMORY_COUNTERS_EX2::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: the call is told the structure's size.
    unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), (&raw mut counters).cast(), size) };
    // A Windows from before 2023 does not fill this in.
    match counters.PrivateWorkingSetSize {
        0 => 0,
        private => counters.WorkingSetSize.saturating_sub(private) as u64,
    }
}
