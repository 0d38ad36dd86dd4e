//! A file together with its plugin's description of it.

use std::path::Path;
use std::sync::Arc;

use hearth_plugin::{Dialect, Graph};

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

impl Model {
    /// Opens a file and has its plugin describe it.
    pub fn open(name: &str, path: impl AsRef<Path>, plugins: &Plugins) -> Result<Model> {
        Model::describe(name, Arc::new(Gguf::open(path)?), plugins)
    }

    pub(crate) fn describe(name: &str, gguf: Arc<Gguf>, plugins: &Plugins) -> Result<Model> {
        let header = gguf.header();
        let described = plugins.graph(header).and_then(|graph| Ok((graph, plugins.dialect(header)?)));
        let (graph, dialect) = described.map_err(|error| crate::Error::bad_file(gguf.path(), error))?;
        Ok(Model { name: name.into(), gguf, graph, dialect })
    }
}
