//! Tokens in, tokens out.

pub mod plan;
mod serve;
pub mod state;

pub use serve::*;
