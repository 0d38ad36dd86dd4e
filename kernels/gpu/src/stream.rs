//! Queues of work on a device: streams, the events that order them, and graphs that replay them.

use std::time::Duration;

use bytemuck::{NoUninit, Pod};

use crate::driver::{Direction, Kind, Owned};
use crate::{Device, Error, Kernel, Result};

/// The most arguments that a kernel takes. A `#[repr(C)]` struct is one.
pub(crate) const MAX_ARGS: usize = 32;

/// A kernel's argument, of exactly its parameter's type: `u64` for a pointer, `i32` for an `int`, `f32` for a `float`.
pub trait Arg {
    /// The bytes that the kernel gets.
    fn bits(&self) -> &[u8];
}

impl<T: NoUninit> Arg for T {
    fn bits(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// The geometry of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks along x, y and z.
    pub grid: [usize; 3],
    /// Threads in a block, all along x.
    pub threads: usize,
    /// Bytes of dynamic shared memory for a block.
    pub shared: usize,
    /// Whether it may start before the kernel before it has ended, where the device can do that. It must then call
    /// `dependent_wait` before it touches what earlier kernels write, or writes what they read.
    pub dependent: bool,
}

impl Launch {
    /// An ordinary launch without dynamic shared memory.
    pub fn new(grid: [usize; 3], threads: usize) -> Launch {
        Launch { grid, threads, shared: 0, dependent: false }
    }

    /// The same with `bytes` of dynamic shared memory.
    pub fn shared(self, bytes: usize) -> Launch {
        Launch { shared: bytes, ..self }
    }

    /// The same as a dependent launch.
    pub fn dependent(self) -> Launch {
        Launch { dependent: true, ..self }
    }
}

impl Device {
    /// A new stream, which waits for no other.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream { queue: self.own(Kind::Stream, self.driver.stream()?), device: self.clone() })
    }

    /// An event for ordering.
    pub fn event(&self) -> Result<Event> {
        Ok(Event(self.own(Kind::Event, self.driver.event(false)?)))
    }

    /// An event that also takes the time, which costs the device a microsecond or two.
    pub fn timed_event(&self) -> Result<Event> {
        Ok(Event(self.own(Kind::Event, self.driver.event(true)?)))
    }
}

/// Work that a device does in order. Calls only queue it, unless they say that they wait.
pub struct Stream {
    queue: Owned,
    device: Device,
}

impl Stream {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Launches `kernel`. An empty grid is no work.
    pub fn launch(&self, kernel: &Kernel, mut launch: Launch, args: &[&dyn Arg]) -> Result<()> {
        assert!(args.len() <= MAX_ARGS, "{} has too many arguments", kernel.name());
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let can = &self.device.info().capabilities;
        let shared = launch.shared + kernel.resources().shared;
        if shared > can.shared_per_block {
            return Err(Error::Unsupported(format!("{} with {shared} bytes of shared memory", kernel.name())));
        }
        launch.dependent &= can.dependent_launch;
        (self.queue.driver.launch(self.queue.handle, kernel.handle, launch, args)).map_err(|error| match error {
            Error::Driver(cause) => Error::Driver(format!("{cause}, for {} with {launch:?}", kernel.name())),
            error => error,
        })
    }

    /// Copies between device addresses, which may be those of mapped RAM.
    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.transfer(Direction::OnDevice, to, from, bytes)
    }

    /// Sets `bytes` bytes to `byte`.
    pub fn fill(&self, to: u64, byte: u8, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.queue.driver.fill(self.queue.handle, to, byte, bytes) }
    }

    /// Copies RAM to the device. Only a copy from pinned RAM is sure not to wait.
    ///
    /// # Safety
    /// `from` must stay valid and unchanged until the stream has done the copy.
    pub unsafe fn upload(&self, to: u64, from: *const [u8]) -> Result<()> {
        self.transfer(Direction::ToDevice, to, from.cast::<u8>() as u64, from.len())
    }

    /// Copies from the device to RAM. Only a copy to pinned RAM is sure not to wait.
    ///
    /// # Safety
    /// `to` must stay valid and untouched until the stream has done the copy.
    pub unsafe fn download(&self, to: *mut [u8], from: u64) -> Result<()> {
        self.transfer(Direction::ToHost, to.cast::<u8>() as u64, from, to.len())
    }

    /// Copies `values` to the device, and waits.
    pub fn write<T: NoUninit>(&self, to: u64, values: &[T]) -> Result<()> {
        // SAFETY: the borrow lasts until the stream is idle.
        unsafe { self.upload(to, bytemuck::cast_slice::<T, u8>(values)) }?;
        self.sync()
    }

    /// Fills `values` from the device, and waits.
    pub fn read<T: Pod>(&self, values: &mut [T], from: u64) -> Result<()> {
        // SAFETY: the borrow lasts until the stream is idle, and any bits are a `T`.
        unsafe { self.download(bytemuck::cast_slice_mut::<T, u8>(values), from) }?;
        self.sync()
    }

    /// Returns `count` values from the device, and waits.
    pub fn read_vec<T: Pod>(&self, from: u64, count: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(count);
        self.read(&mut values, from)?;
        Ok(values)
    }

    fn transfer(&self, direction: Direction, to: u64, from: u64, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.queue.driver.copy(self.queue.handle, direction, to, from, bytes) }
    }

    /// Makes `event` stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.queue.driver.record(self.queue.handle, event.0.handle)
    }

    /// Holds later work back until what `event` now stands for is done.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.queue.driver.wait_for(self.queue.handle, event.0.handle)
    }

    /// Whether all queued work is done.
    pub fn is_done(&self) -> Result<bool> {
        self.queue.driver.stream_done(self.queue.handle)
    }

    /// Waits for all queued work.
    pub fn sync(&self) -> Result<()> {
        self.queue.driver.stream_sync(self.queue.handle)
    }

    /// Records, without running them, the launches, copies and fills that `work` queues on this stream. Meanwhile this
    /// thread must not allocate, free, compile or wait; other threads may.
    pub fn capture<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        self.queue.driver.begin_capture(self.queue.handle)?;
        let outcome = work();
        let graph = self.queue.driver.end_capture(self.queue.handle).map(|graph| self.device.own(Kind::Graph, graph));
        outcome?;
        Ok(Graph(graph?))
    }

    /// Queues all of `graph`'s work, with the arguments that it was captured with.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.queue.driver.replay(self.queue.handle, graph.0.handle)
    }
}

/// A point in a stream's work. One that was never recorded counts as done.
pub struct Event(Owned);

impl Event {
    /// Whether the work before it is done.
    pub fn is_done(&self) -> Result<bool> {
        self.0.driver.event_done(self.0.handle)
    }

    /// Waits for the work before it.
    pub fn sync(&self) -> Result<()> {
        self.0.driver.event_sync(self.0.handle)
    }

    /// Waits, and returns the device's time from `start` to this. Both must be timed events.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        self.sync()?;
        self.0.driver.elapsed(start.0.handle, self.0.handle)
    }
}

/// Captured work, which one call queues again.
pub struct Graph(Owned);
