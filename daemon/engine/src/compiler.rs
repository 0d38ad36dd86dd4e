//! Opens the card, fetching the compiler for its kernels where the machine lacks one.

use hearth_gpu::{Device, Error, Nvrtc, Options, Result};
use hearth_models::Wheel;

use crate::MachineOptions;

impl MachineOptions {
    /// The card, unless there is none or its budget is 0. The first call after an install from source may download
    /// NVRTC.
    pub fn open_card(&self) -> Result<Option<Device>> {
        if self.vram_mib == Some(0) {
            return Ok(None);
        }
        let options = Options { cache_dir: self.cache_dir.clone(), nvrtc: self.gpu.nvrtc.clone() };
        match (Device::open(&options), Wheel::nvrtc()) {
            (Err(Error::NoCompiler(cause)), Some(wheel)) if options.nvrtc.is_none() => {
                let folder = Nvrtc::download_folder(&options.cache_dir);
                log::info!(
                    "fetching NVRTC, NVIDIA's kernel compiler ({} MB), to {}",
                    wheel.size / 1_000_000,
                    folder.display()
                );
                wheel
                    .install(&folder, &mut |_| {})
                    .map_err(|error| Error::NoCompiler(format!("{cause}, and {error}")))?;
                Device::open(&options)
            }
            (device, _) => device,
        }
    }
}
