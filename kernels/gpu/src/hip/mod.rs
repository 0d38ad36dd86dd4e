//! AMD's driver, loaded at run time.

mod api;
pub(crate) mod rtc;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, CString, c_int};
use std::ptr::null_mut;
use std::time::Duration;

use api::{Properties, Runtime};
pub use rtc::Hiprtc;
pub(crate) use rtc::generation;

use crate::driver::{Direction, Driver, Handle, Kind};
use crate::stream::MAX_ARGS;
use crate::{Arg, Capabilities, Error, Info, Launch, Memory, Options, Resources, Result};

const FILES: [&str; 4] = ["libamdhip64.so.7", "libamdhip64.so.6", "amdhip64_7.dll", "amdhip64_6.dll"];
/// A desktop Ryzen's graphics have 2 compute units, with less arithmetic than its cores.
const FEWEST_UNITS: usize = 8;

/// Calls a function of the library. `Ok(false)` is a query's "not yet".
macro_rules! call {
    ($api:expr, $function:ident($($arg:expr),*)) => {{
        let function = $api.$function;
        // SAFETY: pointers are to locals of the right type, and handles are live (see `Driver`).
        match unsafe { function($($arg),*) } {
            api::SUCCESS => Ok(true),
            api::NOT_READY => Ok(false),
            api::OUT_OF_MEMORY => Err(Error::OutOfMemory),
            api::NO_DEVICE => Err(Error::Driver("there is no device, or no access to it".into())),
            code => Err(Error::Driver(format!("HIP error {code} in {}", stringify!($function)))),
        }
    }};
}

/// Calls a function that returns a value through its first parameter.
macro_rules! get {
    ($api:expr, $function:ident($($arg:expr),*)) => {{
        let mut value = bytemuck::Zeroable::zeroed();
        call!($api, $function(&mut value $(, $arg)*)).map(|_| value)
    }};
}

/// A device that the driver offers.
#[derive(Clone, Debug)]
struct Offer {
    index: c_int,
    integrated: bool,
    info: Info,
}

impl Offer {
    fn all(api: &Runtime) -> Result<Vec<Offer>> {
        let describe = |index| {
            let Properties { name, arch, .. } = get!(api, hipGetDevicePropertiesR0600(index))?;
            let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
            // Features may follow, as in `gfx1030:xnack-`.
            let arch = text(&arch).split(':').next().unwrap_or_default().into();
            // HIP counts pairs of compute units. Each one of a pair has the shared memory for a whole block.
            let sms = 2 * get!(api, hipDeviceGetAttribute(api::MULTIPROCESSORS, index))? as usize;
            let info = Info { name: text(&name), arch, sms, capabilities: Capabilities::RDNA };
            Ok(Offer { index, integrated: get!(api, hipDeviceGetAttribute(api::INTEGRATED, index))? != 0, info })
        };
        let count = get!(api, hipGetDeviceCount())?;
        call!(api, hipInit(0))?;
        (0..count).map(describe).collect()
    }

    /// A discrete card before an integrated one, then the largest, then the first.
    fn best(mut offers: Vec<Offer>) -> Option<Offer> {
        offers.retain(|Offer { info: Info { name, arch, sms, .. }, .. }| {
            let fit = generation(arch).is_some() && *sms >= FEWEST_UNITS;
            if !fit {
                log::warn!(
                    "{name} ({arch}) is not used: it takes RDNA 2 to 4 and {FEWEST_UNITS} compute units or more"
                );
            }
            fit
        });
        offers.into_iter().rev().max_by_key(|offer| (!offer.integrated, offer.info.sms))
    }
}

/// One card.
pub(crate) struct Hip {
    api: Runtime,
    device: Offer,
    version: c_int,
}

impl Hip {
    /// Opens the best card.
    pub fn open(options: &Options) -> Result<Option<Hip>> {
        let Some(file) = api::find(options, &FILES) else { return Ok(None) };
        let api = Runtime::load(&file)?;
        let offers = Offer::all(&api).inspect_err(|error| log::info!("AMD's driver offers no card: {error}"));
        let Some(device) = offers.ok().and_then(Offer::best) else { return Ok(None) };
        Ok(Some(Hip { version: get!(api, hipRuntimeGetVersion())?, api, device }))
    }

    pub fn info(&self) -> Info {
        self.device.info.clone()
    }

    /// Makes the card this thread's.
    fn enter(&self) -> Result<&Runtime> {
        call!(self.api, hipSetDevice(self.device.index)).map(|_| &self.api)
    }
}

impl Driver for Hip {
    fn version(&self) -> Result<i32> {
        Ok(self.version)
    }

    fn is_integrated(&self) -> Result<bool> {
        Ok(self.device.integrated)
    }

    #[cfg(windows)]
    fn luid(&self) -> Option<[u8; 8]> {
        get!(self.api, hipGetDevicePropertiesR0600(self.device.index)).ok().map(|all: Properties| all.luid)
    }

    fn memory(&self) -> Result<Memory> {
        let mut total = 0;
        Ok(Memory { free: get!(self.enter()?, hipMemGetInfo(&mut total))?, total })
    }

    fn set_aside(&self) -> Option<usize> {
        let mut bus = [0; 16];
        call!(self.api, hipDeviceGetPCIBusId(bus.as_mut_ptr(), bus.len() as c_int, self.device.index)).ok()?;
        let bus = CStr::from_bytes_until_nul(&bus).ok()?.to_str().ok()?;
        std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus}/mem_info_vram_total")).ok()?.trim().parse().ok()
    }

    fn alloc(&self, bytes: usize) -> Result<Handle> {
        get!(self.enter()?, hipMalloc(bytes))
    }

    fn alloc_host(&self, bytes: usize) -> Result<Handle> {
        // Unless it is coherent, writes to it show only when a kernel has ended.
        get!(self.enter()?, hipHostMalloc(bytes, api::HOST_MAPPED | api::HOST_COHERENT))
    }

    fn register(&self, host: u64, bytes: usize) -> Result<()> {
        call!(self.enter()?, hipHostRegister(host, bytes, api::REGISTER_MAPPED)).map(drop)
    }

    fn mapped_address(&self, host: u64) -> Result<u64> {
        get!(self.enter()?, hipHostGetDevicePointer(host, 0))
    }

    fn release(&self, kind: Kind, handle: Handle) -> Result<()> {
        let api = self.enter()?;
        match kind {
            Kind::DeviceMemory => call!(api, hipFree(handle)),
            Kind::HostMemory => call!(api, hipHostFree(handle)),
            Kind::Registration => call!(api, hipHostUnregister(handle)),
            Kind::Stream => call!(api, hipStreamDestroy(handle)),
            Kind::Event => call!(api, hipEventDestroy(handle)),
            Kind::Graph => call!(api, hipGraphExecDestroy(handle)),
        }
        .map(drop)
    }

    fn load(&self, name: &str, binary: &[u8]) -> Result<(Handle, Resources)> {
        let (api, symbol) = (self.enter()?, CString::new(name).expect("the compiler took this name"));
        // A module is never unloaded, and HIP may keep pointers into its image.
        let module = get!(api, hipModuleLoadData(binary.to_vec().leak().as_ptr().cast()))?;
        let function = get!(api, hipModuleGetFunction(module, symbol.as_ptr()))
            .map_err(|error| Error::Compile { name: name.into(), log: error.to_string() })?;
        Ok((function, rtc::resources(name, binary)?))
    }

    fn stream(&self) -> Result<Handle> {
        get!(self.enter()?, hipStreamCreateWithFlags(api::STREAM_NON_BLOCKING))
    }

    fn launch(&self, stream: Handle, kernel: Handle, launch: Launch, args: &[&dyn Arg]) -> Result<()> {
        let mut pointers = [0; MAX_ARGS];
        pointers.iter_mut().zip(args).for_each(|(pointer, arg)| *pointer = arg.bits().as_ptr() as Handle);
        let ([x, y, z], threads, shared) = (launch.grid.map(|n| n as u32), launch.threads as u32, launch.shared as u32);
        let args = pointers.as_mut_ptr();
        call!(self.enter()?, hipModuleLaunchKernel(kernel, x, y, z, threads, 1, 1, shared, stream, args, null_mut()))
            .map(drop)
    }

    fn copy(&self, stream: Handle, direction: Direction, to: u64, from: u64, bytes: usize) -> Result<()> {
        let kind = match direction {
            Direction::ToDevice => api::COPY_TO_DEVICE,
            Direction::ToHost => api::COPY_TO_HOST,
            Direction::OnDevice => api::COPY_BY_ADDRESS,
        };
        call!(self.enter()?, hipMemcpyAsync(to, from, bytes, kind, stream)).map(drop)
    }

    fn fill(&self, stream: Handle, to: u64, byte: u8, bytes: usize) -> Result<()> {
        call!(self.enter()?, hipMemsetAsync(to, byte.into(), bytes, stream)).map(drop)
    }

    fn stream_done(&self, stream: Handle) -> Result<bool> {
        call!(self.enter()?, hipStreamQuery(stream))
    }

    fn stream_sync(&self, stream: Handle) -> Result<()> {
        call!(self.enter()?, hipStreamSynchronize(stream)).map(drop)
    }

    fn event(&self, timed: bool) -> Result<Handle> {
        get!(self.enter()?, hipEventCreateWithFlags(if timed { 0 } else { api::EVENT_UNTIMED }))
    }

    fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        call!(self.enter()?, hipEventRecord(event, stream)).map(drop)
    }

    fn wait_for(&self, stream: Handle, event: Handle) -> Result<()> {
        call!(self.enter()?, hipStreamWaitEvent(stream, event, 0)).map(drop)
    }

    fn event_done(&self, event: Handle) -> Result<bool> {
        call!(self.enter()?, hipEventQuery(event))
    }

    fn event_sync(&self, event: Handle) -> Result<()> {
        call!(self.enter()?, hipEventSynchronize(event)).map(drop)
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let milliseconds: f32 = get!(self.enter()?, hipEventElapsedTime(start, end))?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        call!(self.enter()?, hipStreamBeginCapture(stream, api::CAPTURE_THREAD_LOCAL)).map(drop)
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (api, mut graph) = (self.enter()?, 0);
        call!(api, hipStreamEndCapture(stream, &mut graph))?;
        let executable = get!(api, hipGraphInstantiateWithFlags(graph, 0));
        call!(api, hipGraphDestroy(graph))?;
        executable
    }

    fn replay(&self, stream: Handle, graph: Handle) -> Result<()> {
        call!(self.enter()?, hipGraphLaunch(graph, stream)).map(drop)
    }
}
