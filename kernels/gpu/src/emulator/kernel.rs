//! A kernel as a shared library: compiling it with g++, loading it, and running one launch of it.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fs, io, mem, ptr};

use libloading::Library;

use super::memory::Guarded;
use crate::compile::Compiler;
use crate::{Arg, Error, Launch, Result};

/// Without the default libraries, the sanitizer's reports reach the handlers of `fibers.cuh`.
const FLAGS: &str = "-std=c++20 -O1 -pipe -shared -fPIC -mavx2 -mfma -mf16c -w -Wno-narrowing -fmax-errors=5 -fwrapv \
    -fno-strict-aliasing -fno-math-errno -fno-exceptions -fno-threadsafe-statics -fno-gnu-unique -fvisibility=hidden \
    -fno-asynchronous-unwind-tables -fsanitize=alignment,bounds -nostdlib -lm -lc -lgcc";
/// As in `fibers.cuh`.
const ARENA: usize = 80 << 20;
const MAX_SHARED: usize = 256 << 10;

pub struct Gxx {
    pub rdna: Option<u32>,
}

impl Compiler for Gxx {
    fn vendor_header(&self) -> &'static str {
        if self.rdna.is_some() { "emulator/rdna.cuh" } else { "emulator/primitives.cuh" }
    }

    fn identity(&self) -> String {
        format!("g++ {FLAGS} {:?}", self.rdna)
    }

    fn compile(&self, name: &str, text: &str) -> Result<Vec<u8>> {
        let build = || {
            let folder = tempfile::tempdir()?;
            fs::write(folder.path().join("kernel.cpp"), format!("{text}\nEMULATE({name})\n"))?;
            let mut gxx = Command::new("g++");
            gxx.args(self.rdna.map(|generation| format!("-DRDNA={generation}")));
            let output = gxx.current_dir(&folder).arg("kernel.cpp").args(FLAGS.split_whitespace()).output()?;
            if !output.status.success() {
                return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
            }
            fs::read(folder.path().join("a.out"))
        };
        build().map_err(|error| Error::Compile { name: name.into(), log: format!("g++: {error}") })
    }
}

/// Abandons the launch that this thread is running. It takes the running fiber and the reason.
type Fault = unsafe extern "C" fn(u64, *const c_char);

/// A loaded kernel.
pub struct Module {
    name: String,
    entry: unsafe extern "C" fn(*mut Run),
    fault: Fault,
    pub static_shared: usize,
    /// Static shared memory is the library's own, so two streams must take turns with it.
    turn: Mutex<()>,
    _library: Library,
}

impl Module {
    pub fn load(name: &str, binary: &[u8]) -> Result<Module> {
        // SAFETY: the library is one that `Gxx` made, and these are its exports as `fibers.cuh` declares them.
        let load = || unsafe {
            let file = tempfile::NamedTempFile::new()?;
            fs::write(&file, binary)?;
            let library = Library::new(file.path())?;
            let static_shared = library.get::<extern "C" fn() -> usize>("emulated_static_shared")?();
            let (entry, fault) = (*library.get("emulate")?, *library.get("emulated_fault")?);
            Ok(Module { name: name.into(), entry, fault, static_shared, turn: Mutex::new(()), _library: library })
        };
        load().map_err(|error: Box<dyn std::error::Error>| Error::Driver(format!("{name} does not load: {error:?}")))
    }
}

/// A launch with copies of its arguments.
pub struct Call {
    pub module: Arc<Module>,
    pub launch: Launch,
    /// In `u128`s for their alignment.
    args: Vec<Vec<u128>>,
    sizes: Vec<usize>,
}

impl Call {
    pub fn new(module: Arc<Module>, launch: Launch, args: &[&dyn Arg]) -> Call {
        let sizes = args.iter().map(|arg| arg.bits().len()).collect();
        Call { module, launch, args: args.iter().map(|arg| bytemuck::pod_collect_to_vec(arg.bits())).collect(), sizes }
    }

    /// Waits until no other stream uses the kernel's static shared memory.
    pub fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        (self.module.static_shared > 0).then(|| self.module.turn.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The twin of `Run` in `fibers.cuh`.
#[repr(C)]
struct Run {
    args: *const *const u128,
    arg_sizes: *const usize,
    arena: u64,
    shared: u64,
    arg_count: usize,
    shared_bytes: usize,
    threads: usize,
    grid: [usize; 3],
    dependent: u64,
    early: u64,
    resumed: u64,
    failure: [u8; 256],
}

/// How much of a launch to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Whole,
    /// The first block, up to its `dependent_wait`.
    Early,
    /// What `Early` left, on the same processor.
    Rest,
}

/// The stacks and shared memory for one block at a time.
pub struct Processor {
    arena: Guarded,
    shared: Guarded,
}

impl Processor {
    pub fn new() -> Result<Processor> {
        Ok(Processor { arena: Guarded::new(ARENA)?, shared: Guarded::new(MAX_SHARED)? })
    }

    pub fn run(&mut self, call: &Call, stage: Stage) -> Result<()> {
        let Call { module, launch, .. } = call;
        let args: Vec<_> = call.args.iter().map(|arg| arg.as_ptr()).collect();
        let mut run = Run {
            args: args.as_ptr(),
            arg_sizes: call.sizes.as_ptr(),
            arena: self.arena.address(),
            // Against the guard page, so that an overrun faults.
            shared: self.shared.address() + (MAX_SHARED - launch.shared.next_multiple_of(128)) as u64,
            arg_count: args.len(),
            shared_bytes: launch.shared,
            threads: launch.threads,
            grid: launch.grid,
            dependent: launch.dependent.into(),
            early: (stage == Stage::Early).into(),
            resumed: (stage == Stage::Rest).into(),
            failure: [0; 256],
        };
        PREVIOUS_HANDLER.get_or_init(catch_faults);
        RUNNING.set(Some(module.fault));
        // SAFETY: `run` describes live memory. The kernel's own accesses are as unchecked as on a card.
        unsafe { (module.entry)(&mut run) };
        RUNNING.set(None);
        match CStr::from_bytes_until_nul(&run.failure).unwrap_or_default().to_string_lossy() {
            failure if failure.is_empty() => Ok(()),
            failure => Err(Error::Driver(format!("kernel {}: {failure}", module.name))),
        }
    }
}

thread_local!(static RUNNING: Cell<Option<Fault>> = const { Cell::new(None) });
static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// Makes a kernel's stray access its launch's error. Returns the handler that was there.
fn catch_faults() -> libc::sigaction {
    extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: the system passes valid pointers. A kernel holds no lock, so allocating and leaving it are harmless.
        unsafe {
            if let Some(fault) = RUNNING.get() {
                let fiber = (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs[libc::REG_R15 as usize];
                let what = CString::new(format!("access out of bounds at {:?}", (*info).si_addr())).unwrap_or_default();
                fault(fiber as u64, what.as_ptr());
            }
            // Not ours: the access is repeated on return, and meets the earlier handler.
            libc::sigaction(signal, PREVIOUS_HANDLER.wait(), ptr::null_mut());
        }
    }
    // SAFETY: zeros are a valid `sigaction`, and the handler has the form that `SA_SIGINFO` asks for.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &action, &mut previous);
        previous
    }
}
