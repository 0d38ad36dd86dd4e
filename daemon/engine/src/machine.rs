//! What all models share: the CPU's workers and the card.

use std::path::PathBuf;
use std::sync::Arc;

use hearth_cpu::Pool;
use serde::{Deserialize, Serialize};

use crate::runner::Result;

/// How to use this PC.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineOptions {
    /// CPU workers; by default one for each physical core that the process may use.
    pub threads: Option<usize>,
    /// The most GPU memory that the process may hold. By default what is free, less a margin; 0 for no GPU.
    pub vram_mib: Option<usize>,
    /// Where compiled kernels are kept.
    pub cache_dir: PathBuf,
    /// Overrides of what is found out about the card.
    pub gpu: GpuOptions,
}

/// Overrides of what is otherwise found out by probing and measuring. They serve tests and faulty drivers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GpuOptions {
    /// The NVRTC library to compile kernels with.
    pub nvrtc: Option<PathBuf>,
    /// Use only what a card of this compute capability has: 75 for Turing, 86 for Ampere.
    pub architecture: Option<u32>,
    /// Start each kernel only after the one before has ended.
    pub serial_launch: bool,
    /// Serve expert misses through events, so that no kernel ever waits for the CPU.
    pub host_driven: bool,
    /// The most RAM to pin under model files.
    pub pin_mib: Option<usize>,
    /// Keep the same experts on the card and serve all misses the same way, so that replies repeat bit for bit.
    pub fixed_placement: bool,
    /// The largest share of a model's experts to keep on the card.
    pub resident_percent: Option<u8>,
}

/// The CPU's workers and the card.
pub struct Machine {
    pub(crate) pool: Arc<Pool>,
}

impl Machine {
    /// Starts the workers. The card is looked for whenever a model loads, and let go with the last model.
    pub fn new(options: &MachineOptions) -> Result<Machine> {
        let threads = options.threads.unwrap_or_else(hearth_cpu::default_threads);
        Ok(Machine { pool: Arc::new(Pool::new(threads)) })
    }
}
