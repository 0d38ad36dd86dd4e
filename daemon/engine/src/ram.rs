//! How much RAM the process can count on.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// Bytes that are free or hold file cache, within the limit of the process's control group; 0 where that is unknown.
pub fn available() -> usize {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let (Ok(mut system), Ok(own)) = (System::new_with_specifics(memory), sysinfo::get_current_pid()) else { return 0 };
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let group = system.process(own).and_then(|process| process.cgroup_limits());
    system.available_memory().min(group.map_or(u64::MAX, |group| group.total_memory.saturating_sub(group.rss))) as usize
}
