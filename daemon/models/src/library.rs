//! The model folders. Each look-up reads them afresh, so a file that appears, changes or goes needs no announcement.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::env::{home_dir, var_os};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use hearth_plugin::{Header, Meta};

use crate::draft::{candidates, is_draft, orphans};
use crate::gguf::{shard_paths, split_name};
use crate::mapping::Stamp;
use crate::spec::{Spec, is_companion};
use crate::{Entry, Error, Gguf, Model, Plugin, Plugins, Result};

/// Deep enough for a Hugging Face cache with a folder for each quant.
const MAX_DEPTH: usize = 5;
/// Ends the search of a folder that is huge, or whose links form loops.
const MAX_VISITS: usize = 20_000;
/// Subfolders of a folder that are watched though they hold no model. The system allows a user only so many watches.
const MAX_WATCHED: usize = 1000;

/// The models in some folders and their subfolders. Of two with one name, the one in the earlier folder counts, and
/// within a folder the newer.
#[derive(Clone, Debug, Default)]
pub struct Library {
    folders: Vec<PathBuf>,
    /// How many of them, from the first, are not other programs'.
    own: usize,
}

/// The result of [`Library::list`].
#[derive(Default)]
pub struct Listing {
    /// By name.
    pub models: Vec<Entry>,
    /// Why the other files cannot be served. Each error names its file.
    pub refused: Vec<Arc<Error>>,
}

/// What is known of files, for the whole process, so that a file stays mapped once when the folders are set anew.
type ByPath<T> = LazyLock<Mutex<HashMap<PathBuf, T>>>;

static OPEN: ByPath<(Weak<Model>, Plugin)> = LazyLock::new(Mutex::default);
static EXAMINED: ByPath<Examined> = LazyLock::new(Mutex::default);

struct Examined {
    version: (Vec<Stamp>, Vec<Plugin>),
    outcome: Result<Option<Entry>, Arc<Error>>,
}

impl Library {
    /// The models in these folders, which need not exist.
    pub fn new(folders: Vec<PathBuf>) -> Library {
        Library { own: folders.len(), folders }
    }

    /// Adds what this user downloaded with Hugging Face's tools, LM Studio and llama.cpp. Those are never removed.
    pub fn with_downloads(mut self) -> Library {
        let var = |name| var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let under = |base: &Option<PathBuf>, rest| base.as_ref().map(|base| base.join(rest));
        let home = home_dir();
        let cache = var("XDG_CACHE_HOME").or(under(&home, ".cache"));
        let folders = [
            var("HF_HUB_CACHE").or(under(&var("HF_HOME"), "hub")).or(under(&cache, "huggingface/hub")),
            under(&home, ".lmstudio/models"),
            under(&home, ".cache/lm-studio/models"),
            var("LLAMA_CACHE").or(under(&var("LOCALAPPDATA").or(cache), "llama.cpp")),
        ];
        self.folders.extend(folders.into_iter().flatten());
        self
    }

    /// The folders, in order.
    pub fn folders(&self) -> &[PathBuf] {
        &self.folders
    }

    /// The name and first shard of the model that `wanted` stands for: a name, in any case, or what it was pulled as
    /// (`OWNER/REPO[:QUANT]` or a catalog name). The file is not read.
    pub fn find(&self, wanted: &str) -> Result<(String, PathBuf)> {
        let mut all = Vec::new();
        for folder in &self.folders {
            all.extend(scan(folder));
            if let Some(found) = all.iter().find(|(name, _)| name == wanted) {
                return Ok(found.clone());
            }
        }
        let found = all.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        let found = found.or_else(|| Spec::parse(wanted).ok()?.find_local(&all));
        found.cloned().ok_or_else(|| Error::NotFound { name: wanted.into() })
    }

    /// Opens the model that `wanted` [stands for](Self::find). While someone holds the result, and its file and
    /// plugin are unchanged, the same `Arc` comes back; a different one means that the old model is out of date.
    pub fn open(&self, wanted: &str, plugins: &Plugins) -> Result<Arc<Model>> {
        let (name, path) = self.find(wanted)?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|_, (model, _)| model.strong_count() > 0);
        let held = open.get(&path).and_then(|(model, plugin)| Some((model.upgrade()?, plugin)));
        let gguf = match held.filter(|(model, _)| model.gguf.is_current()) {
            Some((model, plugin)) if plugins.find(model.gguf.header()).ok() == Some(plugin) => return Ok(model),
            Some((model, _)) if candidates(&path).is_empty() => model.gguf.clone(),
            _ => Arc::new(Gguf::open(&path)?),
        };
        let model = Arc::new(Model::describe(&name, gguf, plugins)?.drafted(plugins));
        open.insert(path, (Arc::downgrade(&model), plugins.find(model.gguf.header())?.clone()));
        Ok(model)
    }

    /// Whether the model's name still stands for its file, as it was opened.
    pub fn offers(&self, model: &Model) -> bool {
        model.gguf.is_current() && self.find(&model.name).is_ok_and(|(_, path)| path == model.gguf.path())
    }

    /// The folders and files in which a change can add, remove or replace a model.
    pub fn places(&self) -> Vec<PathBuf> {
        let mut places = self.folders.clone();
        for (models, visited) in self.folders.iter().map(|folder| walk(folder)) {
            places.extend(models.keys().flat_map(|first| shard_paths(first).take_while(|shard| shard.exists())));
            places.extend(visited.into_iter().take(MAX_WATCHED));
        }
        places
    }

    /// All models that the plugins can describe. A file is read, and logged if it is bad, once for each version.
    pub fn list(&self, plugins: &Plugins) -> Listing {
        // Reversed, because the last of a name stays.
        let files: BTreeMap<_, _> = self.folders.iter().flat_map(|folder| scan(folder)).rev().collect();
        let mut examined = EXAMINED.lock().unwrap_or_else(PoisonError::into_inner);
        examined.retain(|path, _| path.symlink_metadata().is_ok());
        let mut listing = Listing { models: vec![], refused: self.closed().map(Arc::new).collect() };
        for (name, path) in files {
            let stamps = shard_paths(&path).map_while(|shard| Stamp::of(shard.metadata()).ok()).collect();
            let version = (stamps, plugins.loaded.clone());
            if examined.get(&path).is_none_or(|known| known.version != version) {
                let outcome = examine(&name, &path, plugins).inspect_err(|error| log::warn!("skipping {error}"));
                examined.insert(path.clone(), Examined { version, outcome: outcome.map_err(Arc::new) });
            }
            match examined[&path].outcome.clone() {
                Ok(entry) => listing.models.extend(entry),
                Err(error) => listing.refused.push(error),
            }
        }
        listing
    }

    /// Deletes the shards of the model that `wanted` [stands for](Self::find), and of draft files that only it could
    /// use, and gives their paths. Of a link, only the link goes.
    pub fn remove(&self, wanted: &str) -> Result<Vec<PathBuf>> {
        let (_, path) = self.find(wanted)?;
        if !self.folders[..self.own].iter().any(|folder| path.starts_with(folder)) {
            return Err(Error::Foreign { path });
        }
        let own = &self.folders[..self.own];
        let mut files = orphans(&path, own.iter().flat_map(|folder| scan(folder)).map(|(_, path)| path));
        files.retain(|file| own.iter().any(|folder| file.starts_with(folder)));
        let shards = [&path].into_iter().chain(&files).flat_map(|file| shard_paths(file));
        let shards: Vec<_> = shards.filter(|shard| shard.symlink_metadata().is_ok()).collect();
        shards.iter().try_for_each(|shard| std::fs::remove_file(shard).map_err(Error::io(shard)))?;
        Ok(shards)
    }

    /// An error for each of the own folders, and for each folder or link to one in them, that may not be read.
    pub fn closed(&self) -> impl Iterator<Item = Error> {
        let inside = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let plain = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            !name.starts_with('.') && name != "lost+found" && split_name(&name).is_none() && !path.is_file()
        };
        let all = self.folders[..self.own].iter().flat_map(move |own| inside(own).filter(plain).chain([own.clone()]));
        let failures = all.filter_map(|path| path.read_dir().map_err(Error::reading(&path)).err());
        failures.filter(|error| matches!(error, Error::Closed { .. }))
    }
}

/// The name and first shard of each model under `root`, the newest first.
fn scan(root: &Path) -> Vec<(String, PathBuf)> {
    let mut found: Vec<_> = walk(root).0.into_iter().map(|(path, name)| (name, path)).collect();
    found.sort_by_cached_key(|(_, path)| Reverse(Stamp::of(path.metadata()).ok().map(|stamp| stamp.modified)));
    found
}

/// The names of the models under `root` by their first shards, and the folders that were read, the highest first.
fn walk(root: &Path) -> (BTreeMap<PathBuf, String>, Vec<PathBuf>) {
    let (mut found, mut visited) = (BTreeMap::new(), vec![]);
    let mut queue = VecDeque::from([(root.to_owned(), 0)]);
    for _ in 0..MAX_VISITS {
        let Some((folder, depth)) = queue.pop_front() else { break };
        let Ok(entries) = folder.read_dir() else { continue };
        visited.push(folder);
        for entry in entries.flatten() {
            let (path, Ok(file)) = (entry.path(), entry.file_name().into_string()) else { continue };
            if file.starts_with('.') || file == "blobs" || file.starts_with("datasets--") {
                continue;
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && path.is_dir()) {
                queue.extend((depth < MAX_DEPTH).then_some((path, depth + 1)));
            } else if let Some((name, _)) = split_name(&file).filter(|(name, _)| !is_companion(name)) {
                found.extend(shard_paths(&path).next().map(|first| (first, name.to_owned())));
            }
        }
    }
    (found, visited)
}

fn examine(name: &str, path: &Path, plugins: &Plugins) -> Result<Option<Entry>> {
    let gguf = Arc::new(Gguf::open(path)?);
    if !stands_alone(gguf.header()) {
        return Ok(None);
    }
    let model = Model::describe(name, gguf, plugins)?;
    Ok(Some(model.entry()))
}

/// False for image projectors, adapters and draft layers, whatever their files are called.
fn stands_alone(header: &Header) -> bool {
    let other_type = matches!(header.metadata.get("general.type"), Some(Meta::Text(kind)) if kind != "model");
    !(other_type || header.architecture() == "clip" || is_draft(header))
}
