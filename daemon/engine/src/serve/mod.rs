//! Serves requests on top of the runner.
//!
//! A [`Request`] goes from the `handle` to the `worker`'s queue as a `sequence`. There `switch` finds or loads its
//! model, a `resident`, whose steps the `schedule` fills. State comes from the `cache` and goes back to it, and
//! `sample` turns logits into tokens, several a step where `draft` has guessed them.

mod cache;
pub(crate) mod draft;
mod handle;
mod request;
mod resident;
mod sample;
mod schedule;
mod sequence;
mod settings;
mod share;
mod status;
mod switch;
#[cfg(test)]
mod tests;
mod worker;

pub use handle::Engine;
pub use request::{
    Boundaries, Constraint, EngineError, Event, Events, Finish, Logprobs, Request, Sampling, Token, Usage,
};
pub use settings::{CacheLimits, ModelSettings, Settings};
pub use status::{CacheEntry, CacheSize, Counters, EngineStatus, ModelStatus};
#[cfg(test)]
use tests::device;

/// What runs the steps. This module's own tests put a pretended card in its place, which can fill up and fail.
#[cfg(not(test))]
mod device {
    pub use crate::machine::Machine;
    pub use crate::runner::Runner;
    pub use crate::state::{Part, Region};
}
