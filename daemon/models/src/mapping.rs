//! A read-only file mapping that outlives damage to its file.
//!
//! Reading a mapped page that the file no longer has raises SIGBUS, in whichever kernel thread happens to touch it.
//! A handler puts zeros in the file's place and marks the mapping, so the step finishes and its result is then thrown
//! away. Windows needs none of this: it refuses to truncate a mapped file.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use memmap2::Mmap;

use crate::{Error, Result};

/// Tells one version of a file from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    pub len: u64,
    pub modified: SystemTime,
}

impl Stamp {
    pub fn of(metadata: io::Result<Metadata>) -> io::Result<Stamp> {
        let metadata = metadata?;
        Ok(Stamp { len: metadata.len(), modified: metadata.modified()? })
    }
}

/// Opens a file, but not a named pipe, which would block.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    if path.metadata()?.is_file() { File::open(path) } else { Err(io::Error::other("not a regular file")) }
}

/// A whole file in memory.
pub(crate) struct Mapping {
    pub path: PathBuf,
    pub stamp: Stamp,
    file: File,
    // Before `map`, so that the handler forgets the addresses before they are released.
    #[cfg(unix)]
    guard: sigbus::Guard,
    map: Mmap,
}

struct Shared(Arc<Mapping>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Arc<Mapping>> {
        let open = || {
            let file = open_regular(path)?;
            let stamp = Stamp::of(file.metadata())?;
            // SAFETY: another program can change the bytes. Every pattern of them is a valid weight, sizes are copied
            // out before they are checked, and `intact` reports the change.
            let map = unsafe { Mmap::map(&file) }?;
            Ok(Arc::new(Mapping {
                path: path.into(),
                stamp,
                file,
                #[cfg(unix)]
                guard: sigbus::Guard::new(&map)?,
                map,
            }))
        };
        open().map_err(Error::reading(path))
    }

    pub fn bytes(self: &Arc<Self>) -> Bytes {
        Bytes::from_owner(Shared(self.clone()))
    }

    /// Fails unless all that was read so far is the file as it was opened.
    pub fn intact(&self) -> Result<()> {
        let intact = Stamp::of(self.file.metadata()).ok() == Some(self.stamp);
        #[cfg(unix)]
        let intact = intact && !self.guard.tripped();
        intact.then_some(()).ok_or_else(|| Error::Changed { path: self.path.clone() })
    }

    /// Whether the path still leads to this file.
    pub fn is_current(&self) -> bool {
        let (Ok(there), Ok(own)) = (self.path.metadata(), self.file.metadata()) else { return false };
        // A copy can have the same size and time.
        inode(&there) == inode(&own) && Stamp::of(Ok(there)).ok() == Some(self.stamp) && self.intact().is_ok()
    }
}

#[cfg(unix)]
fn inode(metadata: &Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::ino(metadata)
}

#[cfg(not(unix))]
fn inode(_: &Metadata) -> u64 {
    0
}

#[cfg(unix)]
mod sigbus {
    use std::sync::OnceLock;
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
    use std::{io, mem, ptr};

    /// A guarded range of addresses. A handler cannot take locks, hence atomics in a fixed table.
    struct Slot {
        start: AtomicUsize,
        len: AtomicUsize,
        tripped: AtomicBool,
    }

    static SLOTS: [Slot; 4096] =
        [const { Slot { start: AtomicUsize::new(0), len: AtomicUsize::new(0), tripped: AtomicBool::new(false) } }; _];
    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

    pub struct Guard(&'static Slot);

    impl Guard {
        pub fn new(map: &[u8]) -> io::Result<Guard> {
            PREVIOUS.get_or_init(install);
            let claim = |slot: &&Slot| slot.start.compare_exchange(0, map.as_ptr().addr(), SeqCst, SeqCst).is_ok();
            let slot = SLOTS.iter().find(claim).ok_or_else(|| io::Error::other("too many model files are open"))?;
            slot.tripped.store(false, SeqCst);
            slot.len.store(map.len(), SeqCst);
            Ok(Guard(slot))
        }

        pub fn tripped(&self) -> bool {
            self.0.tripped.load(SeqCst)
        }
    }

    impl Drop for Guard {
        fn drop(&mut self) {
            self.0.len.store(0, SeqCst);
            self.0.start.store(0, SeqCst);
        }
    }

    fn install() -> libc::sigaction {
        // SAFETY: zeros are a valid `sigaction`, and `handle` has the signature that SA_SIGINFO asks for.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        }
    }

    extern "C" fn handle(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes a valid `siginfo_t`.
        let address = unsafe { (*info).si_addr() }.addr();
        for slot in &SLOTS {
            let (start, len) = (slot.start.load(SeqCst), slot.len.load(SeqCst));
            // The second look rules out the start of one mapping with the length of the slot's next.
            if (start..start + len).contains(&address) && slot.start.load(SeqCst) == start {
                slot.tripped.store(true, SeqCst);
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                // SAFETY: this replaces exactly a mapping of ours, which the faulting thread keeps alive.
                if unsafe { libc::mmap(start as *mut _, len, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
                    return;
                }
            }
        }
        // Not ours: on return the access faults again, into the handler that was there before.
        // SAFETY: the action is one that `sigaction` gave us.
        unsafe { libc::sigaction(libc::SIGBUS, PREVIOUS.get().map_or(ptr::null(), ptr::from_ref), ptr::null_mut()) };
    }
}
