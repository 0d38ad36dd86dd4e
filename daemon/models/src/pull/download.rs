//! Downloads that resume, and that are checked before they get their names.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::Body;
use ureq::http::Response;
use xxhash_rust::xxh3::xxh3_64;

use super::Progress;
use super::hub::Remote;
use crate::spec::gigabytes;
use crate::{Error, Result};

/// Attempts in a row that may bring no new byte. The pause doubles after each.
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const CHUNK: usize = 1 << 20;

/// Where files come from.
pub trait Origin {
    /// A file's bytes from `start` on if the status is 206, or else all of them.
    fn open(&self, file: &Remote, start: u64) -> Result<Response<Body>, ureq::Error>;
    fn explain(&self, error: ureq::Error) -> Error;
}

/// Brings `files` into `folder`, which must have room for them and `extra` bytes more. None appears before all are in.
pub fn all(
    origin: &dyn Origin,
    files: &[&Remote],
    folder: &Path,
    extra: u64,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let mut missing = Vec::new();
    for &file in files {
        let present = File::open(folder.join(file.name())).and_then(|disk| Part::resume(file, disk, progress));
        if !present.is_ok_and(|part| part.is_right()) {
            missing.push((file, part_path(folder, file)));
        }
    }
    let rest = |(file, part): &(&Remote, PathBuf)| file.size.saturating_sub(part.metadata().map_or(0, |m| m.len()));
    let needed = missing.iter().map(rest).fold(extra, u64::saturating_add);
    if let Some(free) = free_space(folder).filter(|&free| free < needed) {
        let (needed, free, folder) = (gigabytes(needed), gigabytes(free), folder.display());
        return Err(Error::Pull(format!("not enough free space in {folder}: {needed} are needed and {free} are free")));
    }
    for (file, part) in &missing {
        fetch(origin, file, part, progress)?;
    }
    missing.iter().try_for_each(|(file, part)| fs::rename(part, folder.join(file.name())).map_err(Error::io(part)))
}

/// Named for the checksum, so that the start of one revision is never continued with the rest of another.
fn part_path(folder: &Path, file: &Remote) -> PathBuf {
    folder.join(format!(".{}.{:016x}.part", file.name(), xxh3_64(file.checksum().as_bytes())))
}

fn fetch(origin: &dyn Origin, file: &Remote, path: &Path, progress: &mut dyn FnMut(Progress)) -> Result<()> {
    let disk = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let mut part = disk.and_then(|disk| Part::resume(file, disk, progress)).map_err(Error::io(path))?;
    let (mut furthest, mut failures) = (part.len, 0);
    while part.len < file.size {
        let Err(error) = part.extend(origin, progress).map_err(Error::io(path))? else { break };
        failures = if part.len > furthest { 0 } else { failures + 1 };
        furthest = furthest.max(part.len);
        if failures == ATTEMPTS || matches!(error, ureq::Error::StatusCode(400..=428)) {
            return Err(origin.explain(error));
        }
        std::thread::sleep(FIRST_PAUSE * ((1 << failures) - 1));
    }
    if !part.is_right() {
        fs::remove_file(path).map_err(Error::io(path))?;
        return Err(Error::Pull(format!("{} arrived with a wrong checksum and was deleted; pull again", file.path)));
    }
    part.disk.sync_all().map_err(Error::io(path))
}

/// The start of a file on disk, with its hash so far.
struct Part<'r> {
    file: &'r Remote,
    disk: File,
    len: u64,
    hash: Context,
}

impl<'r> Part<'r> {
    fn resume(file: &'r Remote, disk: File, progress: &mut dyn FnMut(Progress)) -> io::Result<Self> {
        let total = disk.metadata()?.len();
        let (mut part, mut buffer) = (Part { file, disk, len: 0, hash: new_hash(file) }, vec![0; CHUNK]);
        while let len @ 1.. = part.disk.read(&mut buffer)? {
            part.count(&buffer[..len]);
            progress(Progress::Verify { file: file.name(), done: part.len, total });
        }
        Ok(part)
    }

    /// Appends what one request brings. The outer error is the disk's, and the inner the network's.
    fn extend(&mut self, from: &dyn Origin, progress: &mut dyn FnMut(Progress)) -> io::Result<Result<(), ureq::Error>> {
        let response = match from.open(self.file, self.len) {
            Ok(response) => response,
            Err(error) => return Ok(Err(error)),
        };
        if response.status() != 206 {
            (self.len, self.hash) = (0, new_hash(self.file));
            self.disk.set_len(0)?;
            self.disk.rewind()?;
        }
        let (mut body, mut buffer) =
            (response.into_body().into_reader().take(self.file.size - self.len), vec![0; CHUNK]);
        while self.len < self.file.size {
            let bytes = match body.read(&mut buffer) {
                Ok(0) => return Ok(Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())),
                Ok(len) => &buffer[..len],
                Err(error) => return Ok(Err(error.into())),
            };
            self.disk.write_all(bytes)?;
            self.count(bytes);
            progress(Progress::Download { file: self.file.name(), done: self.len, total: self.file.size });
        }
        Ok(Ok(()))
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn is_right(&self) -> bool {
        let hex: String = self.hash.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        hex == self.file.checksum()
    }
}

/// The hub gives the SHA-256 of large files, and Git's blob id of small ones.
fn new_hash(file: &Remote) -> Context {
    if file.lfs.is_some() {
        return Context::new(&SHA256);
    }
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", file.size).as_bytes());
    hash
}

#[cfg(unix)]
fn free_space(folder: &Path) -> Option<u64> {
    rustix::fs::statvfs(folder).ok().map(|space| space.f_bavail.saturating_mul(space.f_frsize))
}

#[cfg(windows)]
fn free_space(folder: &Path) -> Option<u64> {
    use std::os::windows::ffi::OsStrExt;
    use std::ptr::null_mut;
    use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;
    let (folder, mut free) = (Vec::from_iter(folder.as_os_str().encode_wide().chain([0])), 0);
    // SAFETY: the path ends in a zero, and the totals need not be asked for.
    (unsafe { GetDiskFreeSpaceExW(folder.as_ptr(), &mut free, null_mut(), null_mut()) } != 0).then_some(free)
}
