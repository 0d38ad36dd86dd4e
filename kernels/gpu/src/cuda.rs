//! NVIDIA's driver, loaded at run time.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUresult};

use crate::driver::{Direction, Driver, Handle, Kind};
use crate::stream::MAX_ARGS;
use crate::{Arg, Capabilities, Error, Info, Launch, Memory, Resources, Result};

/// The oldest cards with the matrix instructions that the kernels use: RTX 20.
const OLDEST_ARCH: u32 = 75;
/// CUDA 12.0. An older driver lacks some of the calls below.
const OLDEST_DRIVER: i32 = 12_000;

/// Calls a function of the driver on the current context.
macro_rules! call {
    ($function:ident($($arg:expr),*)) => {
        // SAFETY: the library is loaded, pointers are to locals of the right type, and handles are live (see `Driver`).
        check(stringify!($function), unsafe { sys::$function($($arg),*) })
    };
}

/// Calls a function that returns a value through its first parameter.
macro_rules! get {
    ($function:ident($($arg:expr),*)) => {{
        let mut value = Default::default();
        call!($function(&mut value $(, $arg)*)).map(|_| value)
    }};
}

/// `Ok(false)` is a query's "not yet".
fn check(function: &str, result: CUresult) -> Result<bool> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(true),
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory),
        error => Err(Error::Driver(format!("{error:?} in {function}"))),
    }
}

/// One card's primary context.
pub(crate) struct Cuda {
    device: sys::CUdevice,
    context: Handle,
}

impl Cuda {
    /// Opens the first card, which the driver takes to be the fastest.
    pub fn open() -> Result<Option<Cuda>> {
        // SAFETY: this only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Ok(None);
        }
        let device = match call!(cuInit(0)).and_then(|_| get!(cuDeviceGet(0))) {
            Ok(device) => device,
            Err(error) => {
                log::info!("NVIDIA's driver offers no card: {error}");
                return Ok(None);
            }
        };
        if arch_of(device)? < OLDEST_ARCH || get!(cuDriverGetVersion())? < OLDEST_DRIVER {
            log::warn!("the NVIDIA card is not used: it takes an RTX 20 or later, and driver 525 or later");
            return Ok(None);
        }
        Ok(Some(Cuda { device, context: get!(cuDevicePrimaryCtxRetain(device))? as Handle }))
    }

    /// The newest major version of CUDA whose code the driver loads.
    pub fn major_version(&self) -> Result<i32> {
        Ok(self.version()? / 1000)
    }

    pub fn arch(&self) -> Result<u32> {
        arch_of(self.device)
    }

    pub fn info(&self) -> Result<Info> {
        let mut name = [0u8; 256];
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.device))?;
        let arch = self.arch()?;
        let per_block = attribute(self.device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let per_sm = attribute(self.device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        Ok(Info {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            arch: format!("sm_{arch}"),
            sms: attribute(self.device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            capabilities: Capabilities::of_cuda(arch, per_block, per_sm),
        })
    }

    /// Makes the context this thread's, which takes nanoseconds.
    fn enter(&self) -> Result<bool> {
        call!(cuCtxSetCurrent(self.context as _))
    }
}

fn attribute(device: sys::CUdevice, which: sys::CUdevice_attribute) -> Result<usize> {
    Ok(get!(cuDeviceGetAttribute(which, device))? as usize)
}

fn arch_of(device: sys::CUdevice) -> Result<u32> {
    let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok((major * 10 + attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32)
}

impl Drop for Cuda {
    fn drop(&mut self) {
        _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

impl Driver for Cuda {
    fn version(&self) -> Result<i32> {
        get!(cuDriverGetVersion())
    }

    fn is_integrated(&self) -> Result<bool> {
        Ok(attribute(self.device, CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0)
    }

    #[cfg(windows)]
    fn luid(&self) -> Option<[u8; 8]> {
        let (mut luid, mut nodes) = ([0u8; 8], 0);
        call!(cuDeviceGetLuid(luid.as_mut_ptr().cast(), &mut nodes, self.device)).ok().map(|_| luid)
    }

    fn memory(&self) -> Result<Memory> {
        self.enter()?;
        let mut total = 0;
        Ok(Memory { free: get!(cuMemGetInfo_v2(&mut total))?, total })
    }

    fn alloc(&self, bytes: usize) -> Result<Handle> {
        self.enter()?;
        get!(cuMemAlloc_v2(bytes))
    }

    fn alloc_host(&self, bytes: usize) -> Result<Handle> {
        self.enter()?;
        Ok(get!(cuMemHostAlloc(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))? as Handle)
    }

    fn register(&self, host: u64, bytes: usize) -> Result<()> {
        self.enter()?;
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_READ_ONLY;
        call!(cuMemHostRegister_v2(host as _, bytes, flags)).map(drop)
    }

    fn mapped_address(&self, host: u64) -> Result<u64> {
        self.enter()?;
        get!(cuMemHostGetDevicePointer_v2(host as _, 0))
    }

    fn release(&self, kind: Kind, handle: Handle) -> Result<()> {
        self.enter()?;
        match kind {
            Kind::DeviceMemory => call!(cuMemFree_v2(handle)),
            Kind::HostMemory => call!(cuMemFreeHost(handle as _)),
            Kind::Registration => call!(cuMemHostUnregister(handle as _)),
            Kind::Stream => call!(cuStreamDestroy_v2(handle as _)),
            Kind::Event => call!(cuEventDestroy_v2(handle as _)),
            Kind::Graph => call!(cuGraphExecDestroy(handle as _)),
        }
        .map(drop)
    }

    fn load(&self, name: &str, binary: &[u8]) -> Result<(Handle, Resources)> {
        self.enter()?;
        let symbol = CString::new(name).expect("the compiler took this name");
        let module = get!(cuModuleLoadData(binary.as_ptr().cast()))?;
        let function = get!(cuModuleGetFunction(module, symbol.as_ptr()))
            .map_err(|error| Error::Compile { name: name.into(), log: error.to_string() })?;
        let resources = Resources {
            registers: get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_NUM_REGS, function))? as usize,
            stack: get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function))? as usize,
            shared: get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))? as usize,
        };
        // Only a ceiling: each launch still takes what it asks for.
        let most = attribute(self.device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? - resources.shared;
        call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most as i32))?;
        // Kernels can share a multiprocessor only if they split its cache alike.
        call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
        Ok((function as Handle, resources))
    }

    fn stream(&self) -> Result<Handle> {
        self.enter()?;
        Ok(get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? as Handle)
    }

    fn launch(&self, stream: Handle, kernel: Handle, launch: Launch, args: &[&dyn Arg]) -> Result<()> {
        self.enter()?;
        let mut pointers = [null_mut::<c_void>(); MAX_ARGS];
        for (pointer, arg) in pointers.iter_mut().zip(args) {
            *pointer = arg.bits().as_ptr().cast_mut().cast();
        }
        let mut dependent = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        dependent.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared as u32,
            hStream: stream as _,
            attrs: &mut dependent,
            numAttrs: launch.dependent.into(),
        };
        call!(cuLaunchKernelEx(&config, kernel as _, pointers.as_mut_ptr(), null_mut())).map(drop)
    }

    fn copy(&self, stream: Handle, direction: Direction, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.enter()?;
        match direction {
            Direction::ToDevice => call!(cuMemcpyHtoDAsync_v2(to, from as _, bytes, stream as _)),
            Direction::ToHost => call!(cuMemcpyDtoHAsync_v2(to as _, from, bytes, stream as _)),
            // This call finds out for itself whether an address is mapped RAM.
            Direction::OnDevice => call!(cuMemcpyAsync(to, from, bytes, stream as _)),
        }
        .map(drop)
    }

    fn fill(&self, stream: Handle, to: u64, byte: u8, bytes: usize) -> Result<()> {
        self.enter()?;
        call!(cuMemsetD8Async(to, byte, bytes, stream as _)).map(drop)
    }

    fn stream_done(&self, stream: Handle) -> Result<bool> {
        self.enter()?;
        call!(cuStreamQuery(stream as _))
    }

    fn stream_sync(&self, stream: Handle) -> Result<()> {
        self.enter()?;
        call!(cuStreamSynchronize(stream as _)).map(drop)
    }

    fn event(&self, timed: bool) -> Result<Handle> {
        self.enter()?;
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        Ok(get!(cuEventCreate(flags))? as Handle)
    }

    fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        self.enter()?;
        call!(cuEventRecord(event as _, stream as _)).map(drop)
    }

    fn wait_for(&self, stream: Handle, event: Handle) -> Result<()> {
        self.enter()?;
        call!(cuStreamWaitEvent(stream as _, event as _, 0)).map(drop)
    }

    fn event_done(&self, event: Handle) -> Result<bool> {
        self.enter()?;
        call!(cuEventQuery(event as _))
    }

    fn event_sync(&self, event: Handle) -> Result<()> {
        self.enter()?;
        call!(cuEventSynchronize(event as _)).map(drop)
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        self.enter()?;
        Ok(Duration::from_secs_f32(get!(cuEventElapsedTime(start as _, end as _))?.max(0.0) / 1e3))
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        self.enter()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        call!(cuStreamBeginCapture_v2(stream as _, mode)).map(drop)
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        self.enter()?;
        let mut graph = null_mut();
        call!(cuStreamEndCapture(stream as _, &mut graph))?;
        let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
        call!(cuGraphDestroy(graph))?;
        Ok(executable? as Handle)
    }

    fn replay(&self, stream: Handle, graph: Handle) -> Result<()> {
        self.enter()?;
        call!(cuGraphLaunch(graph as _, stream as _)).map(drop)
    }
}
