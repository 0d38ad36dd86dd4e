//! The part of HIP's and hipRTC's C interface that is used. It is the same in ROCm 6 and 7, and `tests` holds it
//! against the real headers and libraries.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::Library;

use crate::compile::usual_folders;
use crate::driver::Handle;
use crate::{Error, Hiprtc, Options, Result};

/// Declares a library's functions, all of which return a status, as a table that is filled when it is loaded.
macro_rules! functions {
    ($table:ident: $($name:ident($($type:ty),*);)*) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "as the header has them")]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        impl $table {
            /// The library stays loaded, as it has threads and exit handlers of its own.
            pub fn load(file: &Path) -> Result<$table> {
                // SAFETY: AMD's libraries have no conditions on being loaded, and the signatures are their headers'.
                let load = || unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new(file)?);
                    Ok($table { $($name: *library.get(stringify!($name))?,)* })
                };
                load().map_err(|error: libloading::Error| {
                    let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                    Error::Refused(format!("{} does not load: {cause}", file.display()))
                })
            }

            #[cfg(test)]
            pub const SIGNATURES: &[(&str, &[usize])] =
                &[$((stringify!($name), &[$(<$type as super::tests::Parameter>::SHAPE),*])),*];
        }
    };
}

functions! { Runtime:
    hipInit(c_uint);
    hipRuntimeGetVersion(*mut c_int);
    hipGetDeviceCount(*mut c_int);
    hipGetDevicePropertiesR0600(*mut Properties, c_int);
    hipDeviceGetAttribute(*mut c_int, c_int, c_int);
    hipDeviceGetPCIBusId(*mut u8, c_int, c_int);
    hipSetDevice(c_int);
    hipMemGetInfo(*mut usize, *mut usize);
    hipMalloc(*mut Handle, usize);
    hipFree(Handle);
    hipHostMalloc(*mut Handle, usize, c_uint);
    hipHostFree(Handle);
    hipHostRegister(Handle, usize, c_uint);
    hipHostUnregister(Handle);
    hipHostGetDevicePointer(*mut Handle, Handle, c_uint);
    hipModuleLoadData(*mut Handle, *const c_void);
    hipModuleGetFunction(*mut Handle, Handle, *const c_char);
    hipModuleLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut Handle, *mut Handle);
    hipMemcpyAsync(Handle, Handle, usize, c_int, Handle);
    hipMemsetAsync(Handle, c_int, usize, Handle);
    hipStreamCreateWithFlags(*mut Handle, c_uint);
    hipStreamDestroy(Handle);
    hipStreamQuery(Handle);
    hipStreamSynchronize(Handle);
    hipStreamWaitEvent(Handle, Handle, c_uint);
    hipEventCreateWithFlags(*mut Handle, c_uint);
    hipEventDestroy(Handle);
    hipEventRecord(Handle, Handle);
    hipEventQuery(Handle);
    hipEventSynchronize(Handle);
    hipEventElapsedTime(*mut f32, Handle, Handle);
    hipStreamBeginCapture(Handle, c_int);
    hipStreamEndCapture(Handle, *mut Handle);
    hipGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    hipGraphDestroy(Handle);
    hipGraphExecDestroy(Handle);
    hipGraphLaunch(Handle, Handle);
}

functions! { Rtc:
    hiprtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const Handle, *const Handle);
    hiprtcCompileProgram(Handle, c_int, *const *const c_char);
    hiprtcGetProgramLogSize(Handle, *mut usize);
    hiprtcGetProgramLog(Handle, *mut u8);
    hiprtcGetCodeSize(Handle, *mut usize);
    hiprtcGetCode(Handle, *mut u8);
    hiprtcDestroyProgram(*mut Handle);
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr, $original:literal;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$(($original, $name as i64)),*];
    };
}

constants! {
    SUCCESS: c_int = 0, "hipSuccess + (int)HIPRTC_SUCCESS";
    OUT_OF_MEMORY: c_int = 2, "hipErrorOutOfMemory";
    NO_DEVICE: c_int = 100, "hipErrorNoDevice";
    NOT_READY: c_int = 600, "hipErrorNotReady";
    INTEGRATED: c_int = 16, "hipDeviceAttributeIntegrated";
    MULTIPROCESSORS: c_int = 63, "hipDeviceAttributeMultiprocessorCount";
    HOST_MAPPED: c_uint = 2, "hipHostMallocMapped";
    HOST_COHERENT: c_uint = 0x4000_0000, "hipHostMallocCoherent";
    REGISTER_MAPPED: c_uint = 2, "hipHostRegisterMapped";
    COPY_TO_DEVICE: c_int = 1, "hipMemcpyHostToDevice";
    COPY_TO_HOST: c_int = 2, "hipMemcpyDeviceToHost";
    COPY_BY_ADDRESS: c_int = 4, "hipMemcpyDefault";
    STREAM_NON_BLOCKING: c_uint = 1, "hipStreamNonBlocking";
    EVENT_UNTIMED: c_uint = 2, "hipEventDisableTiming";
    CAPTURE_THREAD_LOCAL: c_int = 1, "hipStreamCaptureModeThreadLocal";
}

/// `hipDeviceProp_tR0600`, for what no attribute gives.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Properties {
    pub name: [u8; 256],
    _uuid: [u8; 16],
    pub luid: [u8; 8],
    _between: [u8; 880],
    pub arch: [u8; 256],
    _rest: [u8; 56],
}

// SAFETY: it holds only bytes.
unsafe impl bytemuck::Zeroable for Properties {}

/// The first file whose name starts with one of `prefixes`: in ROCm's folders, beside Hearth, in the system's, or
/// among the downloads.
pub fn find(options: &Options, prefixes: &[&str]) -> Option<PathBuf> {
    // On Windows, the runtime that came with the driver suits it better than the SDK's.
    let roots = ["SystemRoot", "ROCM_PATH", "HIP_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let own = roots.chain(["/opt/rocm".into()]).flat_map(|root| ["lib", "bin", "System32"].map(|name| root.join(name)));
    // A distribution's HIP is often older than the ROCm that its user has installed.
    let folders = own.filter(|folder| folder.is_absolute()).chain(usual_folders(&options.cache_dir));
    // Windows wants a library's whole path, and an empty `cache_dir` would mean wherever the process was started.
    let cache_dir = std::path::absolute(&options.cache_dir).ok();
    folders.chain(cache_dir.as_deref().map(Hiprtc::download_folder)).find_map(|folder| {
        let names =
            Vec::from_iter(fs::read_dir(&folder).ok()?.flatten().flat_map(|entry| entry.file_name().into_string()));
        prefixes
            .iter()
            .find_map(|prefix| names.iter().filter(|name| name.starts_with(prefix)).max())
            .map(|name| folder.join(name))
    })
}
