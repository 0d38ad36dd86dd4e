//! Block formats, their plain decoders, and the plain reference for every kernel.

mod codec;
mod format;
pub mod grids;
pub mod kv;
mod matrix;
mod ops;
pub mod random;
pub mod reference;
pub mod sparse;
pub mod tables;

pub use codec::encode_q8_0;
pub use format::Format;
pub use kv::Kv;
pub use matrix::{Matrix, Stack};
pub use ops::{Activation, Delta, Function, Heads, Mixing, Route};
pub use reference::Check;
