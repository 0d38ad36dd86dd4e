//! What this PC has, and whether the kernels compute correctly on it.

use std::fs;
use std::path::Path;

use hearth_gpu::Device;
use hearth_models::Memory;
pub use hearth_quant::Check;

use crate::Settings;

/// A look at the PC, apart from any engine. It holds the card open while it lives.
pub struct Hardware {
    /// The processor, its cores and its instructions.
    pub cpu: String,
    /// The RAM that this process may use, and the GPU memory that the engine may.
    pub memory: Memory,
    device: hearth_gpu::Result<Option<Device>>,
}

impl Hardware {
    /// Looks for a card too, unless the budget is 0.
    pub fn probe(settings: &Settings) -> Hardware {
        let device = settings.machine().open_card();
        let total = device.iter().flatten().flat_map(Device::memory).map(|memory| memory.total).sum::<usize>();
        let vram = settings.vram_mib.map_or(total, |mib| total.min(mib.saturating_mul(1 << 20)));
        Hardware { cpu: hearth_cpu::describe(), memory: Memory { ram: ram(), vram: vram as u64 }, device }
    }

    /// The card, if there is one, or why it cannot be used.
    pub fn gpu(&self) -> Result<Option<String>, String> {
        let describe = |device: &Device| format!("{}, {}", device.info().name, device.info().arch);
        Ok(self.device.as_ref().map_err(ToString::to_string)?.as_ref().map(describe))
    }

    /// Runs every CPU kernel against the reference, with each set of instructions that the processor has.
    pub fn check_cpu(&self) -> Vec<Check> {
        hearth_cpu::check()
    }

    /// Compiles every GPU kernel and runs it against the reference. Empty without a card.
    pub fn check_gpu(&self) -> Vec<Check> {
        self.device.iter().flatten().flat_map(hearth_gpu::check).collect()
    }
}

/// All RAM in bytes, or the limit of a control group that holds this process if that is less; 0 where it is unknown.
fn ram() -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let (info, groups) = (read("/proc/meminfo".as_ref()), read("/proc/self/cgroup".as_ref()));
    let total =
        info.lines().find_map(|line| line.strip_prefix("MemTotal:")?.trim_matches([' ', 'k', 'B']).parse().ok());
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let limit = |group| read(&Path::new("/sys/fs/cgroup").join(group).join("memory.max")).trim().parse().ok();
    Path::new(group).ancestors().filter_map(limit).chain(total.map(|kib: u64| kib << 10)).min().unwrap_or(0)
}
