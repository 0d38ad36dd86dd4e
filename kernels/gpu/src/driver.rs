//! The contract between [`Device`](crate::Device) and a vendor's driver.

use std::sync::Arc;
use std::time::Duration;

use crate::{Arg, Launch, Memory, Resources, Result};

/// A driver's name for a stream, event, graph or kernel, or a device address.
pub(crate) type Handle = u64;

/// The things that must be given back.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    DeviceMemory,
    HostMemory,
    Registration,
    Stream,
    Event,
    Graph,
}

/// Which memory a copy reads and writes.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    ToDevice,
    ToHost,
    OnDevice,
}

/// The calls that CUDA and HIP share. Any thread may make any of them. Handles come from the same driver and are live,
/// which [`Owned`] ensures.
pub(crate) trait Driver: Send + Sync {
    /// A number that changes with the driver.
    fn version(&self) -> Result<i32>;
    /// Whether the device's memory is the machine's RAM.
    fn is_integrated(&self) -> Result<bool>;
    /// The number by which Windows knows the device.
    #[cfg(windows)]
    fn luid(&self) -> Option<[u8; 8]> {
        None
    }
    fn memory(&self) -> Result<Memory>;
    /// The bytes of an integrated GPU that the firmware has set aside, where the system tells.
    fn set_aside(&self) -> Option<usize> {
        None
    }
    fn alloc(&self, bytes: usize) -> Result<Handle>;
    /// Returns the host address of new pinned, mapped memory.
    fn alloc_host(&self, bytes: usize) -> Result<Handle>;
    /// Pins and maps memory that the device will only read.
    fn register(&self, host: u64, bytes: usize) -> Result<()>;
    /// The device address of mapped host memory.
    fn mapped_address(&self, host: u64) -> Result<u64>;
    fn release(&self, kind: Kind, handle: Handle) -> Result<()>;

    /// Loads a kernel, which stays as long as the driver.
    fn load(&self, name: &str, binary: &[u8]) -> Result<(Handle, Resources)>;

    fn stream(&self) -> Result<Handle>;
    fn launch(&self, stream: Handle, kernel: Handle, launch: Launch, args: &[&dyn Arg]) -> Result<()>;
    fn copy(&self, stream: Handle, direction: Direction, to: u64, from: u64, bytes: usize) -> Result<()>;
    fn fill(&self, stream: Handle, to: u64, byte: u8, bytes: usize) -> Result<()>;
    fn stream_done(&self, stream: Handle) -> Result<bool>;
    fn stream_sync(&self, stream: Handle) -> Result<()>;

    fn event(&self, timed: bool) -> Result<Handle>;
    fn record(&self, stream: Handle, event: Handle) -> Result<()>;
    fn wait_for(&self, stream: Handle, event: Handle) -> Result<()>;
    fn event_done(&self, event: Handle) -> Result<bool>;
    fn event_sync(&self, event: Handle) -> Result<()>;
    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration>;

    fn begin_capture(&self, stream: Handle) -> Result<()>;
    fn end_capture(&self, stream: Handle) -> Result<Handle>;
    fn replay(&self, stream: Handle, graph: Handle) -> Result<()>;
}

/// A handle that is released when dropped.
pub(crate) struct Owned {
    pub driver: Arc<dyn Driver>,
    pub kind: Kind,
    pub handle: Handle,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // This fails only once the context is lost, which the call that found it out has reported.
        if let Err(error) = self.driver.release(self.kind, self.handle) {
            log::debug!("{error}");
        }
    }
}
