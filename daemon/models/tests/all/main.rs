//! The crate's tests, as one executable.

mod plugins;
