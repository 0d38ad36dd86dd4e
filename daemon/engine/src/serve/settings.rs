//! What can be set, at the start or while the engine runs.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use hearth_quant::Kv;

use crate::machine::{GpuOptions, MachineOptions};
use crate::runner::RunnerOptions;

/// The engine's settings. A change drops no request: where models must be loaded again, running requests end first.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// CPU threads; by default, as measured. A change reloads the models.
    pub threads: Option<usize>,
    /// GPU memory to use; by default what is free, and with 0 no GPU. A change reloads the models.
    pub vram_mib: Option<usize>,
    /// Overrides of what is found out about the card. A change reloads the models.
    pub gpu: GpuOptions,
    /// Holds compiled kernels, the prompt cache and expert use counts. It is read once, at the start.
    pub cache_dir: PathBuf,
    /// The most requests that run at once on a model.
    pub parallel: usize,
    /// The most requests that may wait.
    pub queue: usize,
    /// A load that takes longer fails.
    pub load_limit: Duration,
    /// The prompt cache's limits.
    pub cache: CacheLimits,
    /// For each model that `models` does not name.
    pub model: ModelSettings,
    /// By model name.
    pub models: HashMap<String, ModelSettings>,
}

impl Settings {
    /// The defaults.
    pub fn new(cache_dir: PathBuf) -> Settings {
        Settings {
            threads: None,
            vram_mib: None,
            gpu: GpuOptions::default(),
            cache_dir,
            parallel: 8,
            queue: 256,
            load_limit: Duration::from_secs(600),
            cache: CacheLimits::default(),
            model: ModelSettings::default(),
            models: HashMap::new(),
        }
    }

    /// The settings of the model with this name.
    pub fn of(&self, model: &str) -> &ModelSettings {
        self.models.get(model).unwrap_or(&self.model)
    }

    pub(crate) fn machine(&self) -> MachineOptions {
        let Settings { threads, vram_mib, .. } = *self;
        MachineOptions { threads, vram_mib, spared: 0, cache_dir: self.cache_dir.clone(), gpu: self.gpu.clone() }
    }
}

/// What can differ between models.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSettings {
    /// The most tokens in prompt and reply together; by default, and at most, what the model was trained for.
    pub context: Option<usize>,
    /// The precision of keys and values.
    pub kv: Kv,
    /// How long an idle model stays loaded. [`Duration::MAX`] is for ever.
    pub keep_alive: Duration,
    /// Whether to guess ahead where that pays.
    pub draft: bool,
}

impl ModelSettings {
    /// Those that a model must be loaded again for.
    pub(crate) fn runner(&self) -> RunnerOptions {
        RunnerOptions { context: self.context, kv: self.kv }
    }
}

impl Default for ModelSettings {
    fn default() -> ModelSettings {
        ModelSettings { context: None, kv: Kv::F16, keep_alive: Duration::from_secs(30 * 60), draft: true }
    }
}

/// How much state of idle conversations each tier may hold, for all models together. 0 turns a tier off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLimits {
    /// On the card; by default, whatever displaces no expert.
    pub gpu_mib: Option<usize>,
    /// In RAM; by default an eighth of what the process may have, from 256 MiB to 4 GiB.
    pub ram_mib: Option<usize>,
    /// On disk.
    pub disk_mib: usize,
    /// The most that is written to disk in an hour, for the drive's sake.
    pub disk_mib_per_hour: usize,
}

impl Default for CacheLimits {
    fn default() -> CacheLimits {
        CacheLimits { gpu_mib: None, ram_mib: None, disk_mib: 16384, disk_mib_per_hour: 8192 }
    }
}
