//! AMD's run-time compiler.

use std::ffi::{CString, c_int};
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::Arc;

use libloading::Library;

use super::api::{self, Rtc, SUCCESS};
use crate::compile::Compiler;
use crate::{Capabilities, Error, Options, Resources, Result, Source};

pub(super) const FILES: [&str; 4] = ["libhiprtc.so.7", "libhiprtc.so.6", "hiprtc07", "hiprtc06"];
const FLAGS: [&str; 9] = [
    "-std=c++20",
    "-O3",
    "-w",
    "-Wno-c++11-narrowing",
    "-fno-strict-aliasing",
    "-fno-slp-vectorize",
    // Otherwise RDNA 2's long products are not unrolled, and their sums end up in memory.
    "-mllvm",
    "-pragma-unroll-threshold=1000000",
    "-fgpu-flush-denormals-to-zero",
];

/// The RDNA generation of an instruction set such as `gfx1100`, if the kernels cover it.
pub(crate) fn generation(arch: &str) -> Option<u32> {
    let families = [("gfx103", 2), ("gfx110", 3), ("gfx115", 3), ("gfx120", 4)];
    families.into_iter().find_map(|(family, generation)| (arch.strip_prefix(family)?.len() == 1).then_some(generation))
}

/// The hipRTC library, set to one instruction set. It needs neither a card nor a driver. A process's
/// compilations take turns, behind a lock of the library's.
#[derive(Clone)]
pub struct Hiprtc {
    library: Arc<Rtc>,
    /// With its links resolved, its name holds the version, which the library itself always gives as 9.0.
    file: PathBuf,
    flags: Vec<String>,
}

impl Hiprtc {
    /// The folder under `cache_dir` where a downloaded library belongs.
    pub fn download_folder(cache_dir: &Path) -> PathBuf {
        cache_dir.join("hiprtc")
    }

    /// Loads the first library in the usual places, to compile for `arch`.
    pub fn find(options: &Options, arch: &str) -> Result<Hiprtc> {
        let generation = generation(arch).ok_or_else(|| Error::Unsupported(format!("{arch} code")))?;
        let file = api::find(options, &FILES).ok_or_else(|| Error::NoHiprtc("none is in the usual places".into()))?;
        // SAFETY: AMD's libraries have no conditions on being loaded.
        companions(&file).iter().for_each(|file| std::mem::forget(unsafe { Library::new(file) }));
        let target = [format!("--offload-arch={arch}"), format!("-DRDNA={generation}")];
        let flags = FLAGS.map(String::from).into_iter().chain(target).collect();
        Ok(Hiprtc { library: Arc::new(Rtc::load(&file)?), file: file.canonicalize().unwrap_or(file), flags })
    }

    /// Compiles `source`, and returns the code object with what it takes.
    pub fn code_object(&self, source: &Source) -> Result<(Vec<u8>, Resources)> {
        let code = self.compile(&source.name, &source.expand(self.vendor_header(), &Capabilities::RDNA))?;
        resources(&source.name, &code).map(|resources| (code, resources))
    }
}

/// The libraries beside `hiprtc0604.dll` that it opens by their bare names. Windows does not look for them there, but finds
/// them once they are loaded.
pub(super) fn companions(file: &Path) -> Vec<PathBuf> {
    let version = file.file_name().and_then(|name| name.to_str()?.strip_prefix("hiprtc"));
    let named = |version| ["amd_comgr", "hiprtc-builtins"].map(|name| file.with_file_name(format!("{name}{version}")));
    version.into_iter().flat_map(named).collect()
}

impl Compiler for Hiprtc {
    fn vendor_header(&self) -> &'static str {
        "amd.cuh"
    }

    fn identity(&self) -> String {
        format!("{} {:?}", self.file.display(), self.flags)
    }

    fn compile(&self, name: &str, text: &str) -> Result<Vec<u8>> {
        let failure = |log: String| Error::Compile { name: name.into(), log };
        let c_string = |text: &str| CString::new(text).map_err(|error| failure(error.to_string()));
        let (file, text) = (c_string(name)?, c_string(text)?);
        let flags = self.flags.iter().map(|flag| c_string(flag)).collect::<Result<Vec<_>>>()?;
        let (flags, rtc, mut program) = (Vec::from_iter(flags.iter().map(|flag| flag.as_ptr())), &self.library, 0);

        // SAFETY: the texts outlive the program, and each buffer has the size that the library has asked for.
        unsafe {
            if (rtc.hiprtcCreateProgram)(&mut program, text.as_ptr(), file.as_ptr(), 0, null(), null()) != SUCCESS {
                return Err(failure("hipRTC does not start".into()));
            }
            let compiled = (rtc.hiprtcCompileProgram)(program, flags.len() as c_int, flags.as_ptr()) == SUCCESS;
            let (measure, fetch) = match compiled {
                true => (rtc.hiprtcGetCodeSize, rtc.hiprtcGetCode),
                false => (rtc.hiprtcGetProgramLogSize, rtc.hiprtcGetProgramLog),
            };
            let mut size = 0;
            measure(program, &mut size);
            let mut bytes = vec![0; size];
            let fetched = size > 0 && fetch(program, bytes.as_mut_ptr()) == SUCCESS;
            (rtc.hiprtcDestroyProgram)(&mut program);
            if compiled && fetched { Ok(bytes) } else { Err(failure(String::from_utf8_lossy(&bytes).into())) }
        }
    }
}

/// A figure of a code object's one kernel. The metadata is MessagePack, in which a number follows its key.
pub(crate) fn figure(code: &[u8], key: &str) -> Option<usize> {
    match code[code.windows(key.len()).position(|bytes| bytes == key.as_bytes())? + key.len()..] {
        [small @ ..0x80, ..] | [0xcc, small, ..] => Some(small.into()),
        [0xcd, high, low, ..] => Some(u16::from_be_bytes([high, low]).into()),
        [0xce, a, b, c, d, ..] => Some(u32::from_be_bytes([a, b, c, d]) as usize),
        _ => None,
    }
}

pub(super) fn resources(name: &str, code: &[u8]) -> Result<Resources> {
    let lacks = |key| Error::Compile { name: name.into(), log: format!("its code object lacks {key}") };
    let number = |key| figure(code, key).ok_or_else(|| lacks(key));
    Ok(Resources {
        registers: number(".vgpr_count")?,
        stack: number(".private_segment_fixed_size")?,
        shared: number(".group_segment_fixed_size")?,
    })
}
