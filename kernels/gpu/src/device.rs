//! The handle to a device, and its compiled kernels.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use crate::compile::{Cache, Compiler, HEADERS, Unit};
use crate::cuda::Cuda;
use crate::driver::{Driver, Handle, Kind, Owned};
use crate::hip::Hip;
use crate::{Capabilities, Hiprtc, Info, Memory, Nvrtc, Resources, Result, Source};

/// How to open a device.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Compiled kernels are kept in `kernels/` under this folder, and NVRTC is looked for in `nvrtc/`.
    pub cache_dir: PathBuf,
    /// The NVRTC library or its folder, instead of a search.
    pub nvrtc: Option<PathBuf>,
}

/// A GPU. Clones share it, and any thread may use it.
///
/// Allocating, freeing, registering and compiling may wait for all running kernels, so a thread that a kernel is
/// waiting for must do none of them.
#[derive(Clone)]
pub struct Device {
    pub(crate) driver: Arc<dyn Driver>,
    #[cfg(windows)]
    budget: Option<crate::budget::Budget>,
    info: Arc<Info>,
    cache: Arc<Cache>,
    loaded: Arc<Mutex<HashMap<u128, Kernel>>>,
}

impl Device {
    /// Opens the machine's fastest card, NVIDIA's before AMD's; `None` where there is no driver or no card that is new enough.
    pub fn open(options: &Options) -> Result<Option<Device>> {
        let Some(cuda) = Cuda::open()? else {
            let Some(hip) = Hip::open(options)? else { return Ok(None) };
            let info = hip.info();
            let compiler = Hiprtc::find(options, &info.arch)?;
            return Ok(Some(Device::new(hip, info, compiler, options)));
        };
        let info = cuda.info()?;
        let compiler = Nvrtc::find_for_driver(options, cuda.major_version()?)?.for_arch(cuda.arch()?)?;
        Ok(Some(Device::new(cuda, info, compiler, options)))
    }

    pub(crate) fn new(
        driver: impl Driver + 'static,
        info: Info,
        compiler: impl Compiler + 'static,
        options: &Options,
    ) -> Device {
        let cache = Arc::new(Cache::new(compiler, options.cache_dir.join("kernels")));
        Device {
            #[cfg(windows)]
            budget: driver.luid().and_then(crate::budget::Budget::of),
            driver: Arc::new(driver),
            info: Arc::new(info),
            cache,
            loaded: Arc::default(),
        }
    }

    /// The same device and memory, with kernels and launches held to `capabilities`.
    pub fn limited_to(&self, capabilities: Capabilities) -> Device {
        let capabilities = self.info.capabilities.intersection(capabilities);
        Device { info: Arc::new(Info { capabilities, ..self.info().clone() }), ..self.clone() }
    }

    /// Its fixed properties.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The bytes of an integrated GPU that the firmware has set aside, where the system tells.
    pub fn set_aside(&self) -> Option<usize> {
        self.driver.set_aside()
    }

    /// Whether its memory is the machine's RAM, or a part of that which the firmware has set aside.
    pub fn is_integrated(&self) -> Result<bool> {
        self.driver.is_integrated()
    }

    /// Its memory now. On Windows no more is free than the display driver's budget for this process has left.
    pub fn memory(&self) -> Result<Memory> {
        #[cfg(windows)]
        if let Some(budget) = &self.budget {
            return Ok(budget.bound(self.driver.memory()?));
        }
        self.driver.memory()
    }

    /// The most RAM that the system lets it pin, staging buffers included, on a PC that has `ram` bytes.
    pub fn pinnable(&self, ram: usize) -> usize {
        cfg_select! {
            windows => self.budget.as_ref().and_then(|budget| budget.pinnable()).unwrap_or(ram / 2),
            _ => ram,
        }
    }

    /// The kernels of `sources`, in order. Those that are neither loaded nor on disk are compiled, on all cores, so ask
    /// for many at once.
    pub fn compile(&self, sources: &[Source]) -> Result<Vec<Kernel>> {
        // Splicing in the headers costs far more than a lookup, and most calls ask for kernels that are loaded.
        let macros = self.info.capabilities.macros();
        let key = |source: &Source| {
            xxhash_rust::xxh3::xxh3_128([macros.as_str(), &source.name, &source.text].concat().as_bytes())
        };
        let keys: Vec<u128> = sources.iter().map(key).collect();
        let loaded = || self.loaded.lock().expect("no holder of the lock panics");
        let missing: HashMap<&u128, &Source> =
            keys.iter().zip(sources).filter(|(key, _)| !loaded().contains_key(key)).collect();
        let units: Vec<Unit> =
            missing.values().map(|source| self.cache.unit(source, &self.info.capabilities)).collect();
        let mut outcome = Ok(());
        for ((&&key, unit), binary) in missing.keys().zip(&units).zip(self.cache.binaries(&Vec::from_iter(&units))) {
            match binary.and_then(|binary| self.driver.load(unit.name, &binary)) {
                Ok((handle, resources)) => {
                    loaded().insert(key, Kernel { source: Arc::new(missing[&key].clone()), handle, resources });
                }
                Err(error) => outcome = Err(error),
            }
        }
        outcome.map(|()| keys.iter().map(|key| loaded()[key].clone()).collect())
    }

    /// The sources of the kernels that are loaded.
    pub fn sources(&self) -> Vec<Source> {
        let loaded = self.loaded.lock().expect("no holder of the lock panics");
        loaded.values().map(|kernel| Source::clone(&kernel.source)).collect()
    }

    /// A hash of what its results depend on: the card, the driver, the compiler and this version's kernels.
    pub fn fingerprint(&self) -> Result<u128> {
        let (driver, compiler, own) = (self.driver.version()?, self.cache.identity(), env!("CARGO_PKG_VERSION"));
        let headers = String::from_iter(HEADERS.iter().map(|header| header.1));
        Ok(xxhash_rust::xxh3::xxh3_128(format!("{:?} {driver} {compiler} {own} {headers}", self.info).as_bytes()))
    }

    pub(crate) fn own(&self, kind: Kind, handle: Handle) -> Owned {
        Owned { driver: self.driver.clone(), kind, handle }
    }
}

/// A compiled kernel, for the streams of the device that made it. It stays loaded as long as that device.
#[derive(Clone, Debug)]
pub struct Kernel {
    source: Arc<Source>,
    pub(crate) handle: Handle,
    resources: Resources,
}

impl Kernel {
    /// Its name in its source.
    pub fn name(&self) -> &str {
        &self.source.name
    }

    /// What it takes of a multiprocessor.
    pub fn resources(&self) -> Resources {
        self.resources
    }
}
