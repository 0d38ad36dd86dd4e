//! What all models share: the CPU's workers and the card.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use hearth_cpu::Pool;
use hearth_gpu::Device;
use serde::{Deserialize, Serialize};

use crate::gpu::Card;
use crate::runner::{Error, Result};

/// How to use this PC.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineOptions {
    /// CPU workers; by default one for each physical core that the process may use.
    pub threads: Option<usize>,
    /// The most GPU memory that the process may hold. By default what is free, less a margin; 0 for no GPU.
    pub vram_mib: Option<usize>,
    /// Bytes to leave to other programs beyond that margin, up to half of what is free.
    pub spared: usize,
    /// Where compiled kernels are kept.
    pub cache_dir: PathBuf,
    /// Overrides of what is found out about the card.
    pub gpu: GpuOptions,
}

/// Overrides of what is otherwise found out by probing and measuring. They serve tests and faulty drivers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GpuOptions {
    /// Refuse to load a model where no GPU can take it, instead of running it on the CPU.
    pub required: bool,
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
    /// Plan as if the card's memory were RAM, as an integrated GPU's is: one budget, and one copy of each weight.
    pub unified_memory: bool,
}

/// How the card's budget suits what other programs now hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fit {
    /// Well enough.
    #[default]
    Right,
    /// They have used up most of what was left to them.
    Tight,
    /// They have given back so much that a new budget would be much larger.
    Loose,
}

/// The CPU's workers and the card. Dropping it, after its runners, gives back all GPU memory and pinned RAM.
pub struct Machine {
    pub(crate) options: MachineOptions,
    card: Mutex<Option<Arc<Card>>>,
    pool: OnceLock<Arc<Pool>>,
    ram: Option<usize>,
}

impl Machine {
    /// Starts nothing yet. Until a card is found, each load looks for one: a service may start before the driver.
    pub fn new(options: &MachineOptions) -> Result<Machine> {
        Ok(Machine { options: options.clone(), card: Mutex::new(None), pool: OnceLock::new(), ram: None })
    }

    /// A machine with this device as its card.
    pub fn with_device(options: &MachineOptions, device: &Device) -> Result<Machine> {
        Ok(Machine { card: Mutex::new(Some(Arc::new(Card::new(device, options)?))), ..Machine::new(options)? })
    }

    /// The same machine, as if `bytes` of RAM were available.
    pub fn with_ram(self, bytes: usize) -> Machine {
        Machine { ram: Some(bytes), ..self }
    }

    /// The RAM that a model's file can have.
    pub(crate) fn ram(&self) -> usize {
        self.ram.unwrap_or_else(|| {
            Some(crate::ram::measure()).filter(|it| it.total > 0).map_or(usize::MAX, |it| it.available)
        })
    }

    /// Asks the driver, in microseconds. `None` unless a card is open and answers.
    pub fn fit(&self) -> Option<Fit> {
        self.card.try_lock().ok()?.as_ref()?.fit().ok()
    }

    /// Gives back the RAM that is pinned under files that have been closed.
    pub fn sweep(&self) {
        self.card.try_lock().iter().flat_map(|card| card.as_ref()).for_each(|card| card.sweep());
    }

    pub(crate) fn card(&self) -> Result<Option<Arc<Card>>> {
        let mut card = self.card.lock().expect("opening a card does not panic");
        if card.is_none() {
            let device = self.options.open_card().map_err(|error| Error::Unfit(error.to_string()))?;
            let found = device.map(|device| Card::new(&device, &self.options)).transpose()?;
            found.iter().try_for_each(|card| crate::gpu::admit(card, &self.options.cache_dir))?;
            *card = found.map(Arc::new);
        }
        Ok(card.clone())
    }

    pub(crate) fn pool(&self, beside_card: bool) -> &Arc<Pool> {
        // Beside a card the workers spin through every step. Where there are many cores and no second threads,
        // one is left for the replies and their readers: a worker that loses its core holds the card up.
        let all = std::thread::available_parallelism().map_or(1, usize::from);
        let most = if beside_card && all > 8 { all - 1 } else { all };
        let threads = || self.options.threads.unwrap_or_else(|| hearth_cpu::default_threads().min(most));
        self.pool.get_or_init(|| Arc::new(Pool::new(threads())))
    }
}
