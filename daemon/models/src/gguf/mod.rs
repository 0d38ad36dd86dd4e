//! GGUF files, read in place.

mod read;
mod write;

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use bytes::Bytes;
use hearth_plugin::{Header, Meta, TensorInfo};
use hearth_quant::Format;
use xxhash_rust::xxh3::Xxh3;

pub(crate) use self::{read::preview, write::write};
use crate::draft::{Candidates, candidates};
use crate::mapping::Mapping;
use crate::{Error, Result};

/// Metadata by its full key.
pub type Metadata = BTreeMap<String, Meta>;

const MAGIC: &[u8] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: usize = 32;

/// An open model file, or all shards of a split one. Every tensor lies within its file.
pub struct Gguf {
    header: Header,
    tensors: BTreeMap<String, Tensor>,
    shards: Vec<Arc<Mapping>>,
    mappings: Vec<Bytes>,
    withdrawn: AtomicBool,
    presence: Arc<()>,
    /// The file beside it that holds its draft.
    draft: Option<Box<Gguf>>,
    /// The files that were considered for that, if any were looked for.
    candidates: Option<Candidates>,
}

/// A stored tensor.
#[derive(Clone)]
pub struct Tensor {
    /// How the values are stored.
    pub format: Format,
    /// One to four sizes, none zero, in GGUF's order: `[in, out, experts]`. A row is a whole number of blocks.
    pub shape: Vec<usize>,
    /// Exactly its bytes. Those of an open file are aligned to 8 or more.
    pub data: Bytes,
}

impl Gguf {
    /// Maps and checks a file. Any shard of a split file stands for all.
    pub fn open(path: impl AsRef<Path>) -> Result<Gguf> {
        let path = path.as_ref();
        let (mut header, mut tensors, mut shards, mut mappings) = (Header::default(), BTreeMap::new(), vec![], vec![]);
        let paths: Vec<_> = shard_paths(path).collect();
        for (index, path) in paths.iter().enumerate() {
            let shard = Mapping::open(path)?;
            let bytes = shard.bytes();
            let (metadata, found) = read::parse(&bytes).map_err(|reason| Error::bad_file(path, reason))?;
            let (number, count) = (int(&metadata, "split.no").unwrap_or(0), int(&metadata, "split.count").unwrap_or(1));
            // Merging shards leaves a count of 0.
            if (number, count.max(1)) != (index as i128, paths.len() as i128) {
                let reason = format!("holds shard {} of {count}, but its name says otherwise", number + 1);
                return Err(Error::bad_file(path, reason));
            }
            for (name, tensor) in found {
                if tensors.insert(name.clone(), tensor).is_some() {
                    return Err(Error::bad_file(path, format!("tensor {name:?} occurs twice")));
                }
            }
            if index == 0 {
                header.metadata = metadata;
            }
            shards.push(shard);
            mappings.push(bytes);
        }
        if let Some(count) = int(&header.metadata, "split.tensors.count")
            && count != tensors.len() as i128
        {
            return Err(Error::bad_file(path, format!("the shards hold {} of {count} tensors", tensors.len())));
        }
        header.tensors =
            tensors.iter().map(|(name, t)| (name.clone(), TensorInfo { shape: t.shape.clone() })).collect();
        let (withdrawn, presence) = (AtomicBool::new(false), Arc::new(()));
        Ok(Gguf { header, tensors, shards, mappings, withdrawn, presence, draft: None, candidates: None })
    }

    /// Joins a draft file to it. That gets the tensors that it lacks, and `head` in the place of a copy.
    pub(crate) fn set_draft(&mut self, mut draft: Option<Gguf>, head: &str, candidates: Candidates) {
        if let Some(draft) = &mut draft {
            let mut own = std::mem::replace(&mut draft.tensors, self.tensors.clone());
            own.retain(|name, own| name != head || self.tensor(head).is_none_or(|head| head.shape != own.shape));
            draft.tensors.extend(own);
            draft.header = Header::default();
            self.mappings.extend_from_slice(&draft.mappings);
        }
        (self.draft, self.candidates) = (draft.map(Box::new), Some(candidates));
    }

    /// The file with the tensors of its draft: another, or itself.
    pub fn draft(&self) -> &Gguf {
        self.draft.as_deref().unwrap_or(self)
    }

    /// The metadata and the tensor index.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// All tensors by name.
    pub fn tensors(&self) -> &BTreeMap<String, Tensor> {
        &self.tensors
    }

    /// Each shard's whole read-only mapping, and then those of a draft file.
    pub fn mappings(&self) -> &[Bytes] {
        &self.mappings
    }

    /// The first shard.
    pub fn path(&self) -> &Path {
        &self.shards[0].path
    }

    /// When a shard was last written.
    pub fn modified(&self) -> SystemTime {
        self.shards.iter().map(|shard| shard.stamp.modified).max().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// A hash that survives restarts and renaming, and changes when the file is written again, or its draft file
    /// comes, goes or changes.
    ///
    /// Reading all weights would take too long, so it covers sizes, times of modification, the tensor index and
    /// samples of the weights. The samples tell fine-tunes apart where times are not kept.
    pub fn identity(&self) -> u64 {
        let mut hasher = Xxh3::new();
        self.shards.iter().for_each(|shard| shard.stamp.hash(&mut hasher));
        self.tensors.iter().for_each(|(name, tensor)| (name, tensor.format, &tensor.shape).hash(&mut hasher));
        for tensor in self.tensors.values().step_by(self.tensors.len() / 32 * 2 + 1) {
            hasher.write(&tensor.data[..tensor.data.len().min(256)]);
        }
        self.draft.iter().for_each(|draft| draft.identity().hash(&mut hasher));
        hasher.finish()
    }

    /// Fails if a shard was truncated or overwritten since it was opened. Reading such a file does not crash, but
    /// gives wrong weights: ask after each step, before its results are used. It costs one `fstat` a shard.
    pub fn intact(&self) -> Result<()> {
        self.shards.iter().try_for_each(|shard| shard.intact())?;
        self.draft.as_ref().map_or(Ok(()), |draft| draft.intact())
    }

    /// Whether opening the path again would give the same. A file that was removed, or replaced by renaming, is no
    /// longer current but stays [intact](Self::intact).
    pub fn is_current(&self) -> bool {
        !self.is_withdrawn()
            && self.shards.iter().all(|shard| shard.is_current())
            && self.draft.as_ref().is_none_or(|draft| draft.is_current())
            && self.candidates.as_ref().is_none_or(|known| *known == candidates(self.path()))
    }

    /// Asks all who hold it to let go once their work is done. A deleted file keeps its room on the disk until then.
    pub fn withdraw(&self) {
        self.withdrawn.store(true, Relaxed);
    }

    /// Whether it has been [withdrawn](Self::withdraw).
    pub fn is_withdrawn(&self) -> bool {
        self.withdrawn.load(Relaxed)
    }

    /// Dies with this value, though its tensors' bytes may live on. It tells a cache of those when to drop them.
    pub fn presence(&self) -> Weak<()> {
        Arc::downgrade(&self.presence)
    }
}

fn int(metadata: &Metadata, key: &str) -> Option<i128> {
    if let Some(&Meta::Int(value)) = metadata.get(key) { Some(value) } else { None }
}

/// Splits `NAME-00002-of-00005.gguf` into the name and the count of shards, and `NAME.gguf` into the name alone.
pub(crate) fn split_name(file: &str) -> Option<(&str, Option<usize>)> {
    let (stem, _) = file.rsplit_once('.').filter(|(stem, end)| !stem.is_empty() && end.eq_ignore_ascii_case("gguf"))?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|c| c.is_ascii_digit()) && text != "00000";
    Some(match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", number, name] if is_number(count) && is_number(number) => (name, count.parse().ok()),
        _ => (stem, None),
    })
}

/// All shards of the set that `path` belongs to, in order.
pub(crate) fn shard_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    let split = path.file_name().and_then(|file| split_name(file.to_str()?));
    let split = split.and_then(|(name, count)| Some((name, count?)));
    (1..=split.map_or(1, |(_, count)| count)).map(move |number| match split {
        Some((name, count)) => path.with_file_name(format!("{name}-{number:05}-of-{count:05}.gguf")),
        None => path.into(),
    })
}
