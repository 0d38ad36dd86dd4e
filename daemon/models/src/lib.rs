//! GGUF files, plugins, the model folder and downloads.

mod error;
mod gguf;
mod mapping;

pub use error::{Error, Result};
pub use gguf::{Gguf, Metadata, Tensor};
