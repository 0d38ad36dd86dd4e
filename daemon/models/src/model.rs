//! A file together with its plugin's description of it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use hearth_plugin::{Dialect, Graph};
use hearth_quant::Format;

use crate::{Gguf, Plugins, Result};

/// An opened model. It takes little memory until the engine loads it.
pub struct Model {
    /// The name that requests use.
    pub name: String,
    /// Its weights and metadata.
    pub gguf: Arc<Gguf>,
    /// What it computes. The engine validates it.
    pub graph: Graph,
    /// How it converses.
    pub dialect: Dialect,
}

/// What a list shows of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The file's name without `.gguf` and shard suffix.
    pub name: String,
    /// The first shard.
    pub path: PathBuf,
    /// The size of all shards.
    pub bytes: u64,
    /// When it was last written.
    pub modified: SystemTime,
    /// See [`Gguf::identity`].
    pub identity: u64,
    /// The value of `general.architecture`.
    pub architecture: String,
    /// The format that most of its bytes are in.
    pub format: Format,
    /// The number of its weights.
    pub parameters: u64,
    /// The longest sequence that it was trained for.
    pub context: usize,
}

impl Model {
    /// Opens a file and has its plugin describe it, with its draft.
    pub fn open(name: &str, path: impl AsRef<Path>, plugins: &Plugins) -> Result<Model> {
        Ok(Model::describe(name, Arc::new(Gguf::open(path)?), plugins)?.drafted(plugins))
    }

    /// What a list shows of it.
    pub fn entry(&self) -> Entry {
        let (gguf, tensors) = (&self.gguf, self.gguf.tensors().values());
        let bytes_in = |&format: &Format| -> usize {
            tensors.clone().filter(|tensor| tensor.format == format).map(|tensor| tensor.data.len()).sum()
        };
        Entry {
            name: self.name.clone(),
            path: gguf.path().into(),
            bytes: gguf.mappings().iter().map(|shard| shard.len() as u64).sum(),
            modified: gguf.modified(),
            identity: gguf.identity(),
            architecture: gguf.header().architecture().into(),
            format: Format::ALL.iter().copied().max_by_key(bytes_in).unwrap_or(Format::F32),
            parameters: tensors.map(|tensor| tensor.shape.iter().product::<usize>() as u64).sum(),
            context: self.graph.context,
        }
    }

    pub(crate) fn describe(name: &str, gguf: Arc<Gguf>, plugins: &Plugins) -> Result<Model> {
        let header = gguf.header();
        let described = plugins.graph(header).and_then(|graph| Ok((graph, plugins.dialect(header)?)));
        let (graph, dialect) = described.map_err(|error| crate::Error::bad_file(gguf.path(), error))?;
        Ok(Model { name: name.into(), gguf, graph, dialect })
    }
}
