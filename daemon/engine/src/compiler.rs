//! Opens the card, fetching the compiler for its kernels where the machine lacks one.

use std::path::Path;

use hearth_gpu::{Device, Error, Hiprtc, Nvrtc, Options, Result};
use hearth_models::Wheel;

use crate::MachineOptions;

impl MachineOptions {
    /// The card, unless there is none or its budget is 0. The first call may download NVRTC after an install from
    /// source, or hipRTC on Windows.
    pub fn open_card(&self) -> Result<Option<Device>> {
        if self.vram_mib == Some(0) {
            return Ok(None);
        }
        let options = Options { cache_dir: self.cache_dir.clone(), nvrtc: self.gpu.nvrtc.clone() };
        match (Device::open(&options), Wheel::nvrtc()) {
            (Err(Error::NoCompiler(cause)), Some(wheel)) if options.nvrtc.is_none() => {
                fetch("NVRTC, NVIDIA's", &[wheel], &Nvrtc::download_folder(&options.cache_dir))
                    .map_err(|error| Error::NoCompiler(format!("{cause}, and {error}")))?;
            }
            (Err(Error::NoHiprtc(cause)), _) if cfg!(all(windows, target_arch = "x86_64")) => {
                fetch("hipRTC, AMD's", Wheel::hiprtc(), &Hiprtc::download_folder(&options.cache_dir))
                    .map_err(|error| Error::NoHiprtc(format!("{cause}, and {error}")))?;
            }
            (device, _) => return device,
        }
        Device::open(&options)
    }
}

fn fetch(whose: &str, wheels: &[Wheel], folder: &Path) -> hearth_models::Result<()> {
    let megabytes = wheels.iter().map(|wheel| wheel.size).sum::<u64>() / 1_000_000;
    log::info!("fetching {whose} kernel compiler ({megabytes} MB), to {}", folder.display());
    wheels.iter().try_for_each(|wheel| wheel.install(folder, &mut |_| {}))
}
