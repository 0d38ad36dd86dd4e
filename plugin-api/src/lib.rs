//! The interface between Hearth and a model family.
//!
//! A plugin describes and the daemon runs: given a file's [`Header`], a plugin returns a [`Graph`], which it
//! writes with a [`Builder`], and a [`Dialect`]. It holds no kernel and no memory. To write one, implement
//! [`Family`] and call [`export!`].

pub mod abi;
mod blocks;
mod builder;
mod dialect;
mod draft;
mod graph;
mod header;
mod import;
mod rope;
mod shared_moe;
mod sparse;
mod streams;

pub use blocks::{Heads, Moe, Trunk};
pub use builder::{Builder, Value};
pub use dialect::{CallForm, Calls, Dialect, Encoding, Sampling, Tags, Thinking, Words};
pub use draft::Draft;
pub use graph::{
    Attention, DeltaRule, Experts, Function, Graph, Id, Mixing, Op, Pairing, Rope, Sinkhorn, State, Weight,
};
pub use header::{FromMeta, Header, Layer, Meta, TensorInfo};
pub use import::{Checkpoint, Import, Pick, Source};
pub use shared_moe::SharedMoe;
pub use sparse::{Hash, Ngrams, Pooling, Selection, SparseAttention};
pub use streams::{Connection, Streams};

/// Why a file cannot be described, in words for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// A result of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Returns an [`Error`] with this formatted message.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error(format!($($message)*))) };
}

/// A model family.
pub trait Family {
    /// The plugin's name in messages.
    const NAME: &str;
    /// The values of `general.architecture` that it serves.
    const ARCHITECTURES: &[&str];

    /// What a file's model computes.
    fn graph(header: &Header) -> Result<Graph>;

    /// The draft in `file` for the model of `header`, whose graph is given, or `None` if it holds none. `file` is the
    /// model's own header, or that of a draft file that was found beside it. An error costs only the draft.
    ///
    /// A weight is the draft file's if that has the name, and else the model's. The first op's table is always the
    /// model's, and so is the head where the file has one of the same name and shape.
    fn draft(_header: &Header, _graph: Graph, _file: &Header) -> Result<Option<Draft>> {
        Ok(None)
    }

    /// How a file's model converses.
    fn dialect(header: &Header) -> Dialect;

    /// How to make a GGUF file of a checkpoint, or `None` if it is not one that this family imports.
    fn import(_checkpoint: &Checkpoint) -> Result<Option<Import>> {
        Ok(None)
    }
}
