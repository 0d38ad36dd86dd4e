//! NVIDIA's run-time compiler: finding the library, and compiling with it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::{env, fs};

use libloading::Library;

use super::{Compiler, Source};
use crate::{Capabilities, Error, Options, Resources, Result};

/// The library's file on Linux and on Windows, by major version, newest first.
const FILES: [(i32, &str); 4] =
    [(13, "libnvrtc.so.13"), (13, "nvrtc64_130_0.dll"), (12, "libnvrtc.so.12"), (12, "nvrtc64_120_0.dll")];
/// The first version with saturating conversions to half precision.
const OLDEST: (c_int, c_int) = (12, 1);
const FLAGS: [&str; 4] = ["--std=c++20", "--device-as-default-execution-space", "--ftz=true", "--ptxas-options=-v"];

type Program = *mut c_void;

/// Calls a function of the library, given with the types that `nvrtc.h` declares. Evaluates to whether it succeeded.
macro_rules! call {
    ($library:expr, $function:ident($($arg:expr => $type:ty),*)) => {
        // SAFETY: the signature is that of `nvrtc.h`, and each pointer is to as much memory as the function uses.
        unsafe {
            let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($function));
            matches!(function.map(|function| function($($arg),*)), Ok(0))
        }
    };
}

/// The NVRTC library. It needs neither a card nor a driver.
#[derive(Clone)]
pub struct Nvrtc {
    library: Arc<Library>,
    _builtins: Arc<Vec<Library>>,
    version: (c_int, c_int),
}

impl Nvrtc {
    /// The folder under `cache_dir` where a downloaded library belongs.
    pub fn download_folder(cache_dir: &Path) -> PathBuf {
        cache_dir.join("nvrtc")
    }

    /// Loads the library that `options` names, or else the first one in the usual places.
    pub fn find(options: &Options) -> Result<Nvrtc> {
        Self::find_for_driver(options, i32::MAX)
    }

    /// A driver does not load what a later major version compiles.
    pub(crate) fn find_for_driver(options: &Options, major: i32) -> Result<Nvrtc> {
        let folders = match &options.nvrtc {
            Some(file) if file.is_file() => return Self::load(file),
            Some(folder) => vec![folder.clone()],
            None => usual_folders(&options.cache_dir),
        };
        let mut failure = Error::NoCompiler(format!("none is in {folders:?}"));
        let names = || FILES.iter().filter(|(version, _)| *version <= major).map(|(_, name)| name);
        for file in
            folders.iter().flat_map(|folder| names().map(|name| folder.join(name))).filter(|file| file.is_file())
        {
            match Self::load(&file) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn load(file: &Path) -> Result<Nvrtc> {
        let open = |file: &Path| {
            // SAFETY: NVIDIA's libraries have no conditions on being loaded.
            unsafe { Library::new(file) }.map_err(|error| Error::NoCompiler(format!("{}: {error}", file.display())))
        };
        let library = open(file)?;
        let mut version = (0, 0);
        if !call!(library, nvrtcVersion(&mut version.0 => *mut c_int, &mut version.1 => *mut c_int)) || version < OLDEST
        {
            return Err(Error::NoCompiler(format!(
                "{} is not version {}.{} or later",
                file.display(),
                OLDEST.0,
                OLDEST.1
            )));
        }
        // NVRTC opens its second library by bare name, which finds one that is already loaded.
        let (major, minor) = version;
        let names = [format!("libnvrtc-builtins.so.{major}.{minor}"), format!("nvrtc-builtins64_{major}{minor}.dll")];
        let builtins = names.iter().filter_map(|name| open(&file.with_file_name(name)).ok()).collect();
        log::debug!("NVRTC {major}.{minor} is {}", file.display());
        Ok(Nvrtc { library: Arc::new(library), _builtins: Arc::new(builtins), version })
    }

    /// Compiles `source` for `sm_<arch>`, and returns the cubin with what it takes.
    pub fn compile(&self, source: &Source, arch: u32, capabilities: &Capabilities) -> Result<(Vec<u8>, Resources)> {
        let (cubin, log) = self.run(&source.name, &source.expand("cuda.cuh", capabilities), arch)?;
        let before = |words: &str| {
            let number = log.split_once(words).and_then(|(head, _)| head.rsplit(' ').next()?.parse().ok());
            number.unwrap_or(0)
        };
        let (registers, stack, shared) = (before(" registers"), before(" bytes stack frame"), before(" bytes smem"));
        Ok((cubin, Resources { registers, stack, shared }))
    }

    /// The compiler for a card. Code for an earlier minor version of its architecture runs on it too.
    pub(crate) fn for_arch(self, card: u32) -> Result<impl Compiler> {
        let mut count = 0;
        call!(self.library, nvrtcGetNumSupportedArchs(&mut count => *mut c_int));
        let mut known = vec![0u32; count as usize];
        call!(self.library, nvrtcGetSupportedArchs(known.as_mut_ptr() => *mut u32));
        match known.into_iter().filter(|&arch| arch / 10 == card / 10 && arch <= card).max() {
            Some(arch) => Ok(ForArch { nvrtc: self, arch }),
            None => Err(Error::NoCompiler(format!("version {}.{} lacks sm_{card}", self.version.0, self.version.1))),
        }
    }

    /// Returns the cubin and the log.
    fn run(&self, name: &str, text: &str, arch: u32) -> Result<(Vec<u8>, String)> {
        let failure = |log: String| Error::Compile { name: name.into(), log };
        let c_string = |text: &str| CString::new(text).map_err(|error| failure(error.to_string()));
        let (file, text, target) = (c_string(name)?, c_string(text)?, format!("--gpu-architecture=sm_{arch}"));
        let flags = FLAGS.into_iter().chain([&*target]).map(c_string).collect::<Result<Vec<_>>>()?;
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();

        let mut program: Program = null_mut();
        let compiled = call!(self.library, nvrtcCreateProgram(
            &mut program => *mut Program, text.as_ptr() => *const c_char, file.as_ptr() => *const c_char,
            0 => c_int, null() => *const c_void, null() => *const c_void
        )) && call!(self.library, nvrtcCompileProgram(
            program => Program, flags.len() as c_int => c_int, flags.as_ptr() => *const *const c_char
        ));
        let (mut log_size, mut cubin_size) = (0, 0);
        call!(self.library, nvrtcGetProgramLogSize(program => Program, &mut log_size => *mut usize));
        call!(self.library, nvrtcGetCUBINSize(program => Program, &mut cubin_size => *mut usize));
        let (mut log, mut cubin) = (vec![0; log_size], vec![0; cubin_size]);
        call!(self.library, nvrtcGetProgramLog(program => Program, log.as_mut_ptr() => *mut u8));
        let compiled =
            compiled && call!(self.library, nvrtcGetCUBIN(program => Program, cubin.as_mut_ptr() => *mut u8));
        call!(self.library, nvrtcDestroyProgram(&mut program => *mut Program));

        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        if compiled { Ok((cubin, log)) } else { Err(failure(log)) }
    }
}

struct ForArch {
    nvrtc: Nvrtc,
    arch: u32,
}

impl Compiler for ForArch {
    fn vendor_header(&self) -> &'static str {
        "cuda.cuh"
    }

    fn identity(&self) -> String {
        format!("nvrtc {:?} sm_{} {FLAGS:?}", self.nvrtc.version, self.arch)
    }

    fn compile(&self, name: &str, text: &str) -> Result<Vec<u8>> {
        Ok(self.nvrtc.run(name, text, self.arch)?.0)
    }
}

/// Where a package, a download, the system, a CUDA toolkit or pip puts the library, in that order.
pub(crate) fn usual_folders(cache_dir: &Path) -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let mut folders = Vec::new();
    if let Some(bin) = env::current_exe().ok().as_deref().and_then(Path::parent) {
        folders.extend([bin.into(), bin.join("../lib/hearth")]);
    }
    folders.push(Nvrtc::download_folder(cache_dir));
    folders.extend(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));
    for toolkit in ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(variable)
        .chain(["/usr/local/cuda".into(), "/opt/cuda".into()])
    {
        folders.extend(["lib64", "bin", "bin/x64"].map(|folder| toolkit.join(folder)));
    }
    folders.extend([
        format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into(),
        "/usr/lib64".into(),
        "/usr/lib".into(),
    ]);

    let user = env::home_dir().map(|home| home.join(".local"));
    for prefix in
        [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"), user, Some("/usr/local".into())].into_iter().flatten()
    {
        let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
        for python in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3")) {
            for packages in ["site-packages", "dist-packages"] {
                folders.extend(
                    ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|lib| python.path().join(packages).join(lib)),
                );
            }
        }
    }
    // A relative entry would load code from wherever the process happens to be started.
    folders.retain(|folder| folder.is_absolute() || folder.starts_with(cache_dir) && cache_dir != Path::new(""));
    folders.retain(|folder| folder.is_dir());
    folders
}
