//! Tokens in, tokens out.

pub mod plan;
pub mod state;
