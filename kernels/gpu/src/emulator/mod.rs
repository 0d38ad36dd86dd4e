//! A driver that runs kernels on the CPU, for tests on x86-64 Linux with g++.
//!
//! It is strict where a card may be: fresh memory is poisoned, a stray or misaligned access fails the launch, an async
//! copy lands only at its wait, and a dependent launch in a graph starts as early as it may. Blocks run one after
//! another, so it finds no race between blocks, and it says nothing about speed.

mod kernel;
mod memory;
mod queue;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use kernel::{Call, Gxx, Module};
use memory::Ranges;
use queue::{Mark, Queue, Work};

use crate::driver::{Direction, Driver, Handle, Kind};
use crate::{Arg, Capabilities, Device, Error, Info, Launch, Memory, Options, Resources, Result};

/// The card to emulate.
#[derive(Clone, Copy, Debug)]
pub struct Emulation {
    /// Bytes of device memory.
    pub memory: usize,
    /// The multiprocessors that it reports.
    pub sms: usize,
    /// What kernels may use.
    pub capabilities: Capabilities,
    /// The generation of AMD's instructions to run, instead of NVIDIA's.
    pub rdna: Option<u32>,
}

impl Emulation {
    /// An AMD card with the instruction set `arch`, such as `gfx1100`.
    pub fn amd(arch: &str) -> Emulation {
        let rdna = Some(crate::hip::generation(arch).expect("the kernels cover this instruction set"));
        Emulation { capabilities: Capabilities::RDNA, rdna, ..Emulation::default() }
    }
}

impl Default for Emulation {
    fn default() -> Self {
        Emulation { memory: 1 << 30, sms: 4, capabilities: Capabilities::HOPPER, rdna: None }
    }
}

impl Device {
    /// An emulated card.
    pub fn emulated(Emulation { memory, sms, capabilities, rdna }: Emulation, options: &Options) -> Device {
        let info = Info { name: "Emulator".into(), arch: "x86_64".into(), sms, capabilities };
        Device::new(Emulator { memory, lost: Arc::default(), state: Mutex::default() }, info, Gxx { rdna }, options)
    }
}

struct Emulator {
    memory: usize,
    lost: Arc<OnceLock<Error>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    handles: Handle,
    ranges: Ranges,
    modules: Vec<Arc<Module>>,
    queues: HashMap<Handle, Queue>,
    /// An event's last record, and whether it is timed.
    events: HashMap<Handle, (Mark, bool)>,
    graphs: HashMap<Handle, Arc<[Work]>>,
}

impl State {
    fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        self.handles
    }

    fn queue(&mut self, stream: Handle) -> &mut Queue {
        self.queues.get_mut(&stream).expect("the stream is this device's")
    }
}

thread_local!(static CAPTURING: Cell<bool> = const { Cell::new(false) });

impl Emulator {
    fn state(&self) -> Result<MutexGuard<'_, State>> {
        self.lost.get().cloned().map_or(Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner)), Err)
    }

    /// For the calls that a capturing thread must not make.
    fn outside_capture(&self) -> Result<MutexGuard<'_, State>> {
        if CAPTURING.get() {
            return Err(self
                .lost
                .get_or_init(|| Error::Driver("this call is not allowed in a capture".into()))
                .clone());
        }
        self.state()
    }

    fn wait(&self, mark: Mark) -> Result<()> {
        mark.wait();
        self.state().map(drop)
    }
}

impl Driver for Emulator {
    fn version(&self) -> Result<i32> {
        Ok(0)
    }

    fn is_integrated(&self) -> Result<bool> {
        Ok(false)
    }

    fn memory(&self) -> Result<Memory> {
        Ok(Memory { free: self.memory - self.state()?.ranges.device_bytes, total: self.memory })
    }

    fn alloc(&self, bytes: usize) -> Result<Handle> {
        let ranges = &mut self.outside_capture()?.ranges;
        if bytes > self.memory - ranges.device_bytes { Err(Error::OutOfMemory) } else { ranges.alloc(bytes, true) }
    }

    fn alloc_host(&self, bytes: usize) -> Result<Handle> {
        self.outside_capture()?.ranges.alloc(bytes, false)
    }

    fn register(&self, host: u64, bytes: usize) -> Result<()> {
        self.outside_capture()?.ranges.register(host, bytes)
    }

    fn mapped_address(&self, host: u64) -> Result<u64> {
        Ok(host)
    }

    fn release(&self, kind: Kind, handle: Handle) -> Result<()> {
        match kind {
            Kind::DeviceMemory | Kind::HostMemory | Kind::Registration => {
                let marks: Vec<Mark> =
                    self.outside_capture()?.queues.values().map(|queue| queue.last.clone()).collect();
                marks.into_iter().try_for_each(|mark| self.wait(mark))?;
                self.state()?.ranges.release(handle);
            }
            Kind::Stream => {
                let last = self.state()?.queue(handle).last.clone();
                self.wait(last)?;
                self.state()?.queues.remove(&handle);
            }
            Kind::Event => _ = self.state()?.events.remove(&handle),
            Kind::Graph => _ = self.state()?.graphs.remove(&handle),
        }
        Ok(())
    }

    fn load(&self, name: &str, binary: &[u8]) -> Result<(Handle, Resources)> {
        let module = Module::load(name, binary)?;
        let resources = Resources { shared: module.static_shared, ..Resources::default() };
        if resources.shared > 48 << 10 {
            return Err(Error::Compile { name: name.into(), log: "more than 48 KiB of static shared memory".into() });
        }
        let modules = &mut self.outside_capture()?.modules;
        modules.push(Arc::new(module));
        Ok((modules.len() as Handle - 1, resources))
    }

    fn stream(&self) -> Result<Handle> {
        let mut state = self.state()?;
        let handle = state.new_handle();
        state.queues.insert(handle, Queue::start(self.lost.clone())?);
        Ok(handle)
    }

    fn launch(&self, stream: Handle, kernel: Handle, launch: Launch, args: &[&dyn Arg]) -> Result<()> {
        let arg_bytes: usize = args.iter().map(|arg| arg.bits().len()).sum();
        if !(1..=1024).contains(&launch.threads) || launch.grid[1].max(launch.grid[2]) > 65_535 || arg_bytes > 4096 {
            return Err(Error::Driver("a launch beyond a card's limits".into()));
        }
        let mut state = self.state()?;
        let call = Call::new(state.modules[kernel as usize].clone(), launch, args);
        state.queue(stream).push(Work::Launch(call));
        Ok(())
    }

    fn copy(&self, stream: Handle, direction: Direction, to: u64, from: u64, bytes: usize) -> Result<()> {
        let mut state = self.state()?;
        state.ranges.check(to, bytes, matches!(direction, Direction::ToHost))?;
        state.ranges.check(from, bytes, matches!(direction, Direction::ToDevice))?;
        state.queue(stream).push(Work::Copy { to, from, bytes });
        Ok(())
    }

    fn fill(&self, stream: Handle, to: u64, byte: u8, bytes: usize) -> Result<()> {
        let mut state = self.state()?;
        state.ranges.check(to, bytes, false)?;
        state.queue(stream).push(Work::Fill { to, byte, bytes });
        Ok(())
    }

    fn stream_done(&self, stream: Handle) -> Result<bool> {
        let done = self.outside_capture()?.queue(stream).last.get().is_some();
        self.state().map(|_| done)
    }

    fn stream_sync(&self, stream: Handle) -> Result<()> {
        let last = self.outside_capture()?.queue(stream).last.clone();
        self.wait(last)
    }

    fn event(&self, timed: bool) -> Result<Handle> {
        let mut state = self.state()?;
        let handle = state.new_handle();
        state.events.insert(handle, (Arc::new(std::time::Instant::now().into()), timed));
        Ok(handle)
    }

    fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        let mut state = self.outside_capture()?;
        let mark = state.queue(stream).submit(Arc::new([]));
        state.events.entry(event).and_modify(|event| event.0 = mark);
        Ok(())
    }

    fn wait_for(&self, stream: Handle, event: Handle) -> Result<()> {
        let mut state = self.outside_capture()?;
        let mark = state.events[&event].0.clone();
        state.queue(stream).push(Work::Wait(mark));
        Ok(())
    }

    fn event_done(&self, event: Handle) -> Result<bool> {
        let done = self.outside_capture()?.events[&event].0.get().is_some();
        self.state().map(|_| done)
    }

    fn event_sync(&self, event: Handle) -> Result<()> {
        let mark = self.outside_capture()?.events[&event].0.clone();
        self.wait(mark)
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let state = self.state()?;
        let time = |event| Some(&state.events[&event]).filter(|(_, timed)| *timed).and_then(|(mark, _)| mark.get());
        let elapsed = time(start).zip(time(end)).map(|(start, end)| end.duration_since(*start));
        elapsed.ok_or_else(|| Error::Driver("an event is not timed or not done".into()))
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        self.outside_capture()?.queue(stream).captured = Some(Vec::new());
        CAPTURING.set(true);
        Ok(())
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        CAPTURING.set(false);
        let mut state = self.state()?;
        let (handle, work) = (state.new_handle(), state.queue(stream).captured.take().unwrap_or_default());
        state.graphs.insert(handle, work.into());
        Ok(handle)
    }

    fn replay(&self, stream: Handle, graph: Handle) -> Result<()> {
        let mut state = self.outside_capture()?;
        let work = state.graphs[&graph].clone();
        state.queue(stream).submit(work);
        Ok(())
    }
}
