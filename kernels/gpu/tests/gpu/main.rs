//! Tests of the GPU crate. They run on the emulator; those that need a card or NVRTC are ignored unless asked for.

mod emulator;
mod kernels;

use hearth_gpu::{Device, Emulation, Options};

fn options() -> Options {
    Options { cache_dir: env!("CARGO_TARGET_TMPDIR").into(), nvrtc: None }
}

fn emulated() -> Device {
    Device::emulated(Emulation::default(), &options())
}
