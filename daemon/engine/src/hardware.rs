//! What this PC has, and whether the kernels compute correctly on it.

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
    /// The bytes that other programs and the system leave of the card now.
    pub vram_free: usize,
    device: hearth_gpu::Result<Option<Device>>,
}

impl Hardware {
    /// Looks for a card too, unless the budget is 0.
    pub fn probe(settings: &Settings) -> Hardware {
        let device = settings.machine().open_card();
        let memory = device.iter().flatten().flat_map(Device::memory).next();
        let (total, vram_free) = memory.map_or((0, 0), |memory| (memory.total, memory.free));
        let vram = settings.vram_mib.map_or(total, |mib| total.min(mib.saturating_mul(1 << 20)));
        Hardware {
            cpu: hearth_cpu::describe(),
            memory: Memory { ram: crate::ram::measure().total as u64, vram: vram as u64 },
            vram_free,
            device,
        }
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
        let all = |device| [hearth_gpu::check(device), crate::check_fused(device, hearth_quant::Format::ALL)];
        self.device.iter().flatten().flat_map(all).flatten().collect()
    }
}
