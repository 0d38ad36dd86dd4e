//! Brings a plugin's library into the process, where it stays for good.
//!
//! What runs is a private copy. The system's loader would answer a known path with the old code, and overwriting a
//! library that is in use would crash the daemon.

use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};

use abi_stable::library::{AbiHeaderRef, RawLibrary};
use hearth_plugin::abi::{self, ModuleRef};

use crate::mapping::Stamp;

type Outcome = Result<ModuleRef, String>;

static SEEN: LazyLock<Mutex<HashMap<(PathBuf, Stamp), Outcome>>> = LazyLock::new(Mutex::default);

/// The root module of the library at `path`, or why it is refused. Each version of a file is tried once.
#[cfg_attr(not(unix), expect(unused_variables, reason = "there the folder's access list decides who may write"))]
pub fn module(path: &Path, executable: &Path) -> Outcome {
    let open = || {
        let file = crate::mapping::open_regular(path)?;
        #[cfg(unix)]
        check_writers(&file.metadata()?, executable.metadata().ok())?;
        io::Result::Ok((Stamp::of(file.metadata())?, file))
    };
    let (stamp, file) = open().map_err(|error| error.to_string())?;
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    seen.entry((path.into(), stamp)).or_insert_with(|| load(file).map_err(|error| error.to_string())).clone()
}

/// A plugin runs with the daemon's rights, so only those may write it who have them already: root, the daemon's
/// user, and whoever may write the executable.
#[cfg(unix)]
fn check_writers(file: &std::fs::Metadata, executable: Option<std::fs::Metadata>) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: the call has no preconditions.
    let user = unsafe { libc::geteuid() };
    if ![0, user, executable.as_ref().map_or(0, MetadataExt::uid)].contains(&file.uid()) {
        return Err(io::Error::other("other users can write to it, as another user owns it; use chown"));
    }
    let group_trusted = executable.is_some_and(|own| own.gid() == file.gid() && own.mode() & 0o020 != 0);
    if file.mode() & if group_trusted { 0o002 } else { 0o022 } != 0 {
        return Err(io::Error::other("other users can write to it; use chmod go-w"));
    }
    Ok(())
}

fn load(mut file: File) -> Result<ModuleRef, Box<dyn Error>> {
    let mut code = Vec::new();
    file.read_to_end(&mut code)?;
    if cfg!(target_os = "linux") && !is_whole_elf(&code) {
        return Err("it is truncated, or not a shared library".into());
    }
    let library = Box::leak(Box::new(RawLibrary::load_at(&private_copy(&code)?).map_err(one_line)?));
    // SAFETY: `export!` gives this symbol that type, and `upgrade` checks its magic and version before going on.
    let export = unsafe { library.get::<AbiHeaderRef>(abi::SYMBOL) }.map_err(|_| "it is not a Hearth plugin")?;
    let export = export.upgrade().map_err(one_line)?;
    let module = export.init_root_module::<ModuleRef>().inspect_err(|error| log::debug!("{error}"));
    module.ok().filter(|module| module.abi() == abi::VERSION).ok_or_else(|| {
        let (theirs, ours) = (export.version_strings(), abi::VERSION);
        format!("it is built for another ABI (hearth-plugin {theirs}) than this Hearth's, which is {ours}").into()
    })
}

fn one_line(error: impl ToString) -> String {
    error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The system's loader crashes on half a file, such as one that is being copied. Linkers put the table of sections
/// last; its offset, entry size and count are at 0x28, 0x3A and 0x3C of a 64-bit ELF header.
fn is_whole_elf(code: &[u8]) -> bool {
    let field = |at: usize, len: usize| code[at..at + len].iter().rfold(0, |all, &byte| all << 8 | u128::from(byte));
    let is_elf = code.len() >= 64 && code.starts_with(b"\x7fELF");
    is_elf && field(0x28, 8) + field(0x3a, 2) * field(0x3c, 2) <= code.len() as u128
}

/// In memory, since the temporary folder may forbid running code. The descriptor stays open, so the path is unique.
#[cfg(target_os = "linux")]
fn private_copy(code: &[u8]) -> io::Result<PathBuf> {
    use std::os::fd::IntoRawFd;
    let mut copy = File::from(rustix::fs::memfd_create("hearth-plugin", rustix::fs::MemfdFlags::CLOEXEC)?);
    copy.write_all(code)?;
    Ok(format!("/proc/self/fd/{}", copy.into_raw_fd()).into())
}

/// A library in use cannot be deleted, so each process clears away what earlier ones left.
#[cfg(not(target_os = "linux"))]
fn private_copy(code: &[u8]) -> io::Result<PathBuf> {
    const PREFIX: &str = "hearth-plugin-";
    for copy in super::libraries(&std::env::temp_dir(), PREFIX) {
        // A fresh one may be about to be loaded.
        if Stamp::of(copy.metadata()).is_ok_and(|copy| copy.modified.elapsed().is_ok_and(|age| age.as_secs() > 60)) {
            let _ = std::fs::remove_file(copy);
        }
    }
    let mut copy = tempfile::Builder::new().prefix(PREFIX).suffix(std::env::consts::DLL_SUFFIX).tempfile()?;
    copy.write_all(code)?;
    Ok(copy.into_temp_path().keep()?)
}
