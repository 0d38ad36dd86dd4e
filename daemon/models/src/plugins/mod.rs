//! Finds the plugins and asks them about models.

mod load;

use std::env::consts::{DLL_EXTENSION, DLL_PREFIX};
use std::path::{Path, PathBuf};

use hearth_plugin::abi::{Call, ModuleRef};
use hearth_plugin::{Checkpoint, Dialect, Draft, Graph, Header, Import, Meta};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The longest array and text that a plugin gets. Vocabularies stay behind, and templates cross.
const MAX_LIST: usize = 4096;
const MAX_TEXT: usize = 1 << 20;

/// The plugins that the folders held at one moment. Loading again picks up what has changed, and costs little.
pub struct Plugins {
    /// In order of precedence.
    pub loaded: Vec<Plugin>,
    /// Why the other files were refused.
    pub refused: Vec<Error>,
}

/// A loaded library.
#[derive(Clone)]
pub struct Plugin {
    /// Its file, unless it is linked into the program.
    pub path: Option<PathBuf>,
    module: ModuleRef,
}

impl Plugins {
    /// Loads every library in `folders`, then those that come with the executable: `hearth_plugin_*` beside it or in
    /// `../lib/hearth`. Of two that serve one architecture, the earlier counts.
    pub fn load(folders: &[PathBuf]) -> Plugins {
        let executable = std::env::current_exe().unwrap_or_default();
        let beside = executable.parent().unwrap_or(&executable);
        let bundled = format!("{DLL_PREFIX}hearth_plugin_");
        let own = [beside.into(), beside.with_file_name("lib").join("hearth")].into_iter();
        let paths = folders.iter().flat_map(|folder| libraries(folder, ""));

        let mut plugins = Plugins { loaded: vec![], refused: vec![] };
        for path in paths.chain(own.flat_map(|folder| libraries(&folder, &bundled))) {
            match load::module(&path, &executable) {
                Ok(module) => plugins.loaded.push(Plugin { path: Some(path), module }),
                Err(reason) => plugins.refused.push(Error::PluginRefused { path, reason }),
            }
        }
        plugins
    }

    /// Adds, last, those of the program's own modules whose names no library bears.
    pub fn or_linked(mut self, modules: &[ModuleRef]) -> Plugins {
        for &module in modules {
            if self.loaded.iter().all(|plugin| plugin.name() != module.name().as_str()) {
                self.loaded.push(Plugin { path: None, module });
            }
        }
        self
    }

    /// The plugin that serves a file's architecture.
    pub fn find(&self, header: &Header) -> Result<&Plugin> {
        self.serving(header.architecture())
    }

    /// The plugin that serves an architecture.
    pub fn serving(&self, name: &str) -> Result<&Plugin> {
        self.loaded.iter().find(|plugin| plugin.architectures().contains(&name)).ok_or_else(|| {
            let mut known: Vec<_> = self.loaded.iter().flat_map(Plugin::architectures).collect();
            known.sort_unstable();
            known.dedup();
            let known = if known.is_empty() { "none, as no plugin is installed".into() } else { known.join(", ") };
            let refused = self.refused.iter().map(|error| format!("; {error}")).collect();
            Error::UnknownArchitecture { name: name.into(), known, refused }
        })
    }

    /// What a file's model computes.
    pub fn graph(&self, header: &Header) -> Result<Graph> {
        self.find(header)?.call(&Call::Graph(abridged(header)))
    }

    /// The draft in `file` for a model, if there is one.
    pub fn draft(&self, header: &Header, file: &Header) -> Result<Option<Draft>> {
        self.find(header)?.call(&Call::Draft { header: abridged(header), file: abridged(file) })
    }

    /// How a file's model converses.
    pub fn dialect(&self, header: &Header) -> Result<Dialect> {
        self.find(header)?.call(&Call::Dialect(abridged(header)))
    }

    /// The first plan that a plugin offers for a checkpoint.
    pub fn import(&self, checkpoint: Checkpoint) -> Result<Option<Import>> {
        let call = Call::Import(checkpoint);
        self.loaded.iter().find_map(|plugin| plugin.call(&call).transpose()).transpose()
    }
}

impl Plugin {
    /// The name that it gives itself.
    pub fn name(&self) -> &'static str {
        self.module.name().as_str()
    }

    /// The architectures that it serves.
    pub fn architectures(&self) -> Vec<&'static str> {
        self.module.architectures().iter().map(|name| name.as_str()).collect()
    }

    fn call<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        let fail = |reason: String| Error::Plugin { name: self.name(), reason };
        let request = serde_json::to_string(call).map_err(|error| fail(error.to_string()))?;
        let reply = self.module.call()(request.as_str().into()).into_result().map_err(|reason| fail(reason.into()))?;
        serde_json::from_str(&reply).map_err(|error| fail(format!("it needs a newer Hearth: {error}")))
    }
}

/// Equal plugins run the same code: a replaced file gives another.
impl PartialEq for Plugin {
    fn eq(&self, other: &Self) -> bool {
        self.module.0.to_raw_ptr() == other.module.0.to_raw_ptr()
    }
}

fn libraries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == DLL_EXTENSION));
    paths.sort();
    paths
}

/// The header without what is long, or what JSON cannot carry.
fn abridged(header: &Header) -> Header {
    fn crosses(value: &Meta) -> bool {
        match value {
            Meta::List(values) => values.len() <= MAX_LIST && values.iter().all(crosses),
            Meta::Text(text) => text.len() <= MAX_TEXT,
            _ => true,
        }
    }
    fn copy(value: &Meta) -> Meta {
        match value {
            // As text, so that a plugin that needs the key refuses it instead of taking a default.
            Meta::Float(number) if !number.is_finite() => Meta::Text(number.to_string()),
            Meta::List(values) => Meta::List(values.iter().map(copy).collect()),
            _ => value.clone(),
        }
    }
    let kept = header.metadata.iter().filter(|(_, value)| crosses(value));
    Header { metadata: kept.map(|(key, value)| (key.clone(), copy(value))).collect(), tensors: header.tensors.clone() }
}
