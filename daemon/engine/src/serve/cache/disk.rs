//! The prompt cache's files. `docs/prompt-cache.md` describes the format.
//!
//! A file appears by renaming, so a killed process leaves it whole or absent. Nothing is synced: after a power cut
//! the checksum finds what the drive lost.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::tree::{self, Key};
use crate::state::{Kind, PAGE};

const VERSION: u32 = 1;
const LONGEST_HEADER: u64 = 16 << 10;
const CHECKSUM: usize = size_of::<u64>();

/// A file's first line.
#[derive(Serialize, Deserialize)]
struct Header<T> {
    version: u32,
    bytes: usize,
    of: T,
}

/// A node of the tree, as its file describes it.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub model: String,
    pub parent: Key,
    pub snapshot: bool,
    pub shared: bool,
    pub start: usize,
    pub tokens: Vec<u32>,
}

impl Entry {
    pub fn kind(&self) -> Kind {
        if self.snapshot { Kind::Block } else { Kind::Page }
    }

    pub fn key(&self) -> Key {
        tree::key(self.parent, self.kind(), &self.tokens)
    }
}

/// A folder of files that are named by their keys.
#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// All entries with their sizes and times, oldest first. Unfinished and unreadable files are removed.
    pub fn scan(&self) -> Vec<(Entry, usize, SystemTime)> {
        let mut found = vec![];
        for path in fs::read_dir(&self.0).into_iter().flatten().flatten().map(|file| file.path()) {
            if path.extension().is_some_and(|end| end == "state" || end == "part") && path.is_file() {
                match self.describe(&path) {
                    Ok(entry) => found.push(entry),
                    Err(error) => {
                        log::debug!("removing {}: {error}", path.display());
                        fs::remove_file(&path).ok();
                    }
                }
            }
        }
        found.sort_by_key(|&(_, _, time)| time);
        found
    }

    fn describe(&self, path: &Path) -> io::Result<(Entry, usize, SystemTime)> {
        let (file, _, Header::<Entry> { bytes, of: entry, .. }) = open(path)?;
        check(path == self.path(entry.key()) && (1..=PAGE).contains(&entry.tokens.len()), "it has another's name")?;
        Ok((entry, bytes, file.get_ref().metadata()?.modified()?))
    }

    /// Stores `payload`, readable by this user alone.
    pub fn write(&self, key: Key, of: impl Serialize, payload: &[u8]) -> io::Result<()> {
        let (mut folder, mut options) = (DirBuilder::new(), OpenOptions::new());
        #[cfg(unix)]
        {
            use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
            folder.mode(0o700);
            options.mode(0o600);
        }
        folder.recursive(true).create(&self.0)?;
        let mut line = serde_json::to_vec(&Header { version: VERSION, bytes: payload.len(), of })?;
        line.push(b'\n');
        let part = self.path(key).with_extension(format!("{}.part", std::process::id()));
        let written = options.write(true).create_new(true).open(&part).and_then(|mut file| {
            [&line[..], payload, &checksum(key, &line, payload)].iter().try_for_each(|bytes| file.write_all(bytes))
        });
        written.and_then(|()| fs::rename(&part, self.path(key))).inspect_err(|_| drop(fs::remove_file(&part)))
    }

    /// Fills `payload`, or fails if the file is not exactly what was stored under this key with this size.
    pub fn read(&self, key: Key, payload: &mut [u8]) -> io::Result<()> {
        let (mut file, line, header) = open::<serde::de::IgnoredAny>(&self.path(key))?;
        check(header.bytes == payload.len(), "its size does not suit the model")?;
        let mut stored = [0; CHECKSUM];
        file.read_exact(payload)?;
        file.read_exact(&mut stored)?;
        check(stored == checksum(key, &line, payload), "its checksum is wrong")
    }

    pub fn remove(&self, key: Key) {
        fs::remove_file(self.path(key)).ok();
    }

    fn path(&self, key: Key) -> PathBuf {
        self.0.join(format!("{key:032x}.state"))
    }
}

fn open<T: for<'a> Deserialize<'a>>(path: &Path) -> io::Result<(BufReader<File>, Vec<u8>, Header<T>)> {
    let (mut file, mut line) = (BufReader::new(File::open(path)?), vec![]);
    file.by_ref().take(LONGEST_HEADER).read_until(b'\n', &mut line)?;
    let header: Header<T> = serde_json::from_slice(&line)?;
    check(header.version == VERSION, "it is of another version")?;
    let payload = file.get_ref().metadata()?.len().checked_sub((line.len() + CHECKSUM) as u64);
    check(payload == Some(header.bytes as u64), "its length is wrong")?;
    Ok((file, line, header))
}

fn checksum(key: Key, line: &[u8], payload: &[u8]) -> [u8; CHECKSUM] {
    let mut hasher = Xxh3::new();
    [&key.to_le_bytes(), line, payload].iter().for_each(|bytes| hasher.update(bytes));
    hasher.digest().to_le_bytes()
}

fn check(holds: bool, fault: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::new(io::ErrorKind::InvalidData, fault)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_file_is_ever_read() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder(dir.path().join("prompts"));
        let entry = Entry { model: "m".into(), parent: 7, snapshot: true, shared: false, start: 0, tokens: vec![1, 2] };
        let (key, path, mut payload) = (entry.key(), folder.path(entry.key()), [0; 40]);
        folder.write(key, &entry, &[9; 40]).unwrap();
        folder.read(key, &mut payload).unwrap();
        assert_eq!((payload, folder.scan()[0].1), ([9; 40], 40));
        assert!(folder.read(key, &mut [0; 32]).is_err());
        #[cfg(unix)]
        for path in [&folder.0, &path] {
            assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0);
        }

        let (good, mut random) = (fs::read(&path).unwrap(), fastrand::Rng::with_seed(0));
        for place in 0..good.len() {
            let mut flipped = good.clone();
            flipped[place] ^= 1 << random.u8(..8);
            for bad in [&flipped[..], &good[..place]] {
                fs::write(&path, bad).unwrap();
                assert!(folder.read(key, &mut payload).is_err(), "byte {place}");
                assert!(folder.scan().iter().all(|(entry, bytes, _)| entry.key() == key && *bytes == 40));
            }
        }
        fs::write(folder.path(key + 1), good).unwrap();
        assert!(folder.read(key + 1, &mut payload).is_err());
        assert!(folder.scan().is_empty() && fs::read_dir(&folder.0).unwrap().count() == 0);
    }
}
