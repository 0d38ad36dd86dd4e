//! Tokens in, tokens out.

mod cpu;
pub mod plan;
mod serve;
pub mod state;

pub use serve::*;
