//! How much RAM the process can count on.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// Bytes, within the limit of the process's control group; 0 where they are unknown.
#[derive(Default)]
pub struct Ram {
    pub total: usize,
    /// Free, or holding file cache.
    pub available: usize,
}

impl Ram {
    /// What may be pinned, leaving `headroom`. Windows lets a card have half of the RAM, staging buffers included.
    pub fn pinnable(&self, headroom: usize) -> usize {
        self.available.min(if cfg!(windows) { self.total / 2 } else { self.total }).saturating_sub(headroom)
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
    Ram { total: total as usize, available: available as usize }
}
