//! The interface between Hearth and a model family.
//!
//! A plugin describes and the daemon runs: given a file's [`Header`], a plugin returns a [`Graph`], which it
//! writes with a [`Builder`]. It holds no kernel and no memory.

mod builder;
mod dialect;
mod graph;
mod header;

pub use builder::{Builder, Value};
pub use dialect::{CallForm, Calls, Dialect, Encoding, Sampling, Tags, Thinking, Words};
pub use graph::{Attention, DeltaRule, Experts, Function, Graph, Id, Mixing, Op, Pairing, Rope, State, Weight};
pub use header::{Header, Meta, TensorInfo};
