//! GPU kernels, their compiler and the drivers.
//!
//! A kernel is a [`Source`]: a few lines that instantiate the templates of `source/` with one model's constants. A
//! [`Device`] compiles it on first use and launches it on a [`Stream`]. Device memory is named by plain `u64`
//! addresses, which Rust does not check: a launch or copy with a wrong one is a bug that the device reports by losing
//! its context.

pub mod attention;
#[cfg(windows)]
mod budget;
pub mod check;
mod compile;
mod conv;
mod cuda;
mod delta;
mod device;
mod driver;
#[cfg(feature = "emulator")]
mod emulator;
mod experts;
mod formats;
mod gemm;
mod hip;
mod info;
mod launcher;
pub mod mail;
pub mod matvec;
mod memory;
mod ring;
mod select;
mod sparse;
mod step;
mod stream;
pub mod tile;

pub use check::check;
pub use compile::{Nvrtc, Source};
pub use conv::{Conv, ConvInputs, ConvShape};
pub use delta::{DeltaInputs, DeltaRule};
pub use device::{Device, Kernel, Options};
#[cfg(feature = "emulator")]
pub use emulator::Emulation;
pub use experts::{Experts, ExpertsShape, Routing, activation_type};
pub use gemm::{Gemm, MatrixShape};
pub use hip::Hiprtc;
pub use info::{Capabilities, Info, Memory, Resources};
pub use launcher::{Columns, Epilogue, Kernels, Parts};
pub use memory::{Buffer, HostBuffer, Registration};
pub use ring::Kept;
pub use select::{Select, SelectInputs, SelectShape};
pub use sparse::{Sparse, SparseInputs, SparseShape};
pub use step::{PAGE, Part, Token};
pub use stream::{Arg, Event, Graph, Launch, Stream};

/// What can go wrong on a device.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// An allocation found no room. The device is still usable.
    #[error("the GPU is out of memory")]
    OutOfMemory,
    /// There is a card, but nothing to compile its kernels with.
    #[error("no usable NVRTC library, which compiles the GPU's kernels: {0}")]
    NoCompiler(String),
    /// The same for an AMD card.
    #[error("no usable hipRTC library, which compiles the GPU's kernels: {0}. Install ROCm, or on Windows the HIP SDK")]
    NoHiprtc(String),
    /// There is a card, but it must not be used.
    #[error("{0}")]
    Refused(String),
    /// The compiler refused a kernel.
    #[error("kernel {name} does not compile:\n{log}")]
    Compile {
        /// The kernel.
        name: String,
        /// What the compiler said.
        log: String,
    },
    /// No kernel covers these shapes on this device.
    #[error("the GPU cannot run {0}")]
    Unsupported(String),
    /// A call to the driver failed.
    #[error("the GPU driver failed: {0}")]
    Driver(String),
}

/// The result of work on a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;
