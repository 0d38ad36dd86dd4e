//! GGUF files, plugins, the model folder and downloads.

mod add;
mod draft;
mod error;
mod gguf;
mod import;
mod library;
mod mapping;
mod model;
mod plugins;
mod pull;
mod spec;

pub use add::add;
pub use error::{Error, Result};
pub use gguf::{Gguf, Metadata, Tensor};
pub use library::{Library, Listing};
pub use model::{Entry, Model};
pub use plugins::{Plugin, Plugins};
pub use pull::{Hub, Progress, Pull, Wheel, pull};
pub use spec::{Memory, Recommended, catalog};
