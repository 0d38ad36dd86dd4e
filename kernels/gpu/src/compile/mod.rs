//! From a kernel's source to its binary: the embedded headers, the compilers, and the cache on disk.

mod nvrtc;
mod source;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;
use std::{fs, io, thread};

pub use nvrtc::Nvrtc;
pub(crate) use nvrtc::usual_folders;
pub(crate) use source::HEADERS;
pub use source::Source;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::{Capabilities, Result};

/// Part of every key: raise it when the format of an entry changes.
const CACHE_VERSION: u32 = 1;

/// Turns a kernel's whole text into what one driver loads.
pub(crate) trait Compiler: Send + Sync {
    /// The header that defines the vendor's primitives.
    fn vendor_header(&self) -> &'static str;
    /// All but the text that the binary depends on: version, target and flags.
    fn identity(&self) -> String;
    fn compile(&self, name: &str, text: &str) -> Result<Vec<u8>>;
}

/// A kernel with its headers spliced in.
pub(crate) struct Unit<'a> {
    pub name: &'a str,
    pub key: u128,
    text: String,
}

/// A compiler, and the folder of what it has made. An entry is a binary followed by its checksum.
pub(crate) struct Cache {
    compiler: Box<dyn Compiler>,
    folder: PathBuf,
}

impl Cache {
    pub fn new(compiler: impl Compiler + 'static, folder: PathBuf) -> Cache {
        Cache { compiler: Box::new(compiler), folder }
    }

    pub fn identity(&self) -> String {
        self.compiler.identity()
    }

    pub fn unit<'a>(&self, source: &'a Source, capabilities: &Capabilities) -> Unit<'a> {
        let text = source.expand(self.compiler.vendor_header(), capabilities);
        let key = xxh3_128(format!("{CACHE_VERSION} {} {}\n{text}", self.compiler.identity(), source.name).as_bytes());
        Unit { name: &source.name, key, text }
    }

    /// The binaries of `units`, in order.
    pub fn binaries(&self, units: &[&Unit]) -> Vec<Result<Vec<u8>>> {
        let stored: Vec<_> = units.iter().map(|unit| read_entry(&self.path(unit))).collect();
        let missing: Vec<_> = units.iter().zip(&stored).filter(|(_, binary)| binary.is_none()).collect();
        let (start, total, done) = (Instant::now(), missing.len(), AtomicUsize::new(0));
        if total > 0 {
            log::info!("compiling {total} GPU kernels; later starts will find them in {}", self.folder.display());
        }
        let compiled = on_all_cores(&missing, |(unit, _)| {
            let binary = self.compiler.compile(unit.name, &unit.text)?;
            if let Err(error) = write_entry(&self.path(unit), &binary) {
                log::warn!("cannot keep kernel {} in {}: {error}", unit.name, self.folder.display());
            }
            let done = done.fetch_add(1, Relaxed) + 1;
            if done % 10 == 0 || done == total {
                log::info!("compiled {done} of {total} GPU kernels in {:.1?}", start.elapsed());
            }
            Ok(binary)
        });
        let mut compiled = compiled.into_iter();
        stored.into_iter().filter_map(|binary| binary.map(Ok).or_else(|| compiled.next())).collect()
    }

    fn path(&self, unit: &Unit) -> PathBuf {
        self.folder.join(format!("{}-{:032x}", unit.name, unit.key))
    }
}

/// A damaged entry counts as missing, since a driver may crash on it.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (binary, checksum) = entry.split_last_chunk()?;
    (xxh3_64(binary).to_le_bytes() == *checksum).then(|| binary.to_vec())
}

fn write_entry(path: &Path, binary: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("entries lie in the folder"))?;
    let partial = path.with_extension(format!("{:x}.partial", fastrand::u64(..)));
    let written = fs::write(&partial, [binary, &xxh3_64(binary).to_le_bytes()].concat());
    written.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| _ = fs::remove_file(&partial))
}

/// Maps `items` in parallel, keeping their order.
pub(crate) fn on_all_cores<T: Sync, R: Send + Sync>(items: &[T], map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    // Compilers recurse deeply on unrolled code.
    const STACK: usize = 16 << 20;
    let results: Vec<OnceLock<R>> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        for index in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < items.len()) {
            results[index].get_or_init(|| map(&items[index]));
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(items.len()) {
            thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work).expect("a thread starts");
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
