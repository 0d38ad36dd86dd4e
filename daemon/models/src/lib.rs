//! GGUF files, plugins, the model folder and downloads.

mod error;
mod gguf;
mod mapping;
mod model;
mod plugins;

pub use error::{Error, Result};
pub use gguf::{Gguf, Metadata, Tensor};
pub use model::Model;
pub use plugins::{Plugin, Plugins};
