//! Block formats and their reference decoders.

mod format;
mod matrix;

pub use format::Format;
pub use matrix::{Matrix, Stack};
