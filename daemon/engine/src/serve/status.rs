//! What the engine reports about itself.

use serde::Serialize;

use crate::status::Placement;

/// The engine as of its last step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct EngineStatus {
    /// The models that are loaded or loading.
    pub models: Vec<ModelStatus>,
    /// Requests that have not started.
    pub waiting: usize,
    /// The prompt cache's size.
    pub cache: CacheSize,
    /// Totals since the start.
    pub counters: Counters,
    /// The last failure of a load or a step, until a later request succeeds.
    pub fault: Option<String>,
}

/// A model that is loaded or loading.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ModelStatus {
    /// Its name.
    pub name: String,
    /// Whether it is still being loaded.
    pub loading: bool,
    /// Whether any of it is on a GPU.
    pub on_card: bool,
    /// Where its weights are.
    pub placement: Placement,
    /// The most tokens in prompt and reply together.
    pub context: usize,
    /// Requests that have started.
    pub running: usize,
    /// When it will be unloaded if it stays idle, in seconds since 1970.
    pub expires: Option<u64>,
    /// Tokens a second over its recent reading passes.
    pub read_rate: f64,
    /// Tokens a second over its recent writing steps, for all requests together.
    pub write_rate: f64,
}

/// Bytes in each tier of the prompt cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "named for the tiers")]
pub struct CacheSize {
    pub gpu_bytes: u64,
    pub ram_bytes: u64,
    pub disk_bytes: u64,
}

/// What the prompt cache holds for one model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct CacheEntry {
    /// The model's name.
    pub model: String,
    /// Conversations, counted by their distinct ends.
    pub conversations: usize,
    /// Tokens, with shared ones counted once.
    pub tokens: usize,
    /// Snapshots of fixed state.
    pub snapshots: usize,
    /// Where it all is.
    #[serde(flatten)]
    pub size: CacheSize,
}

/// Totals that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counters {
    /// Requests that ran to their end.
    pub finished: u64,
    /// Requests whose client left.
    pub cancelled: u64,
    /// Requests that failed after they were accepted.
    pub failed: u64,
    /// Prompt tokens that came from the cache.
    pub cached_tokens: u64,
    /// Prompt tokens that were read.
    pub read_tokens: u64,
    /// Tokens that were written.
    pub written_tokens: u64,
    /// Guesses that steps have checked.
    pub guessed_tokens: u64,
    /// Those of them that were right, each of which saved a step.
    pub accepted_tokens: u64,
    /// Time in steps that read prompts.
    pub read_seconds: f64,
    /// Time in steps that only wrote.
    pub write_seconds: f64,
    /// Steps of either kind.
    pub steps: u64,
    /// Models loaded.
    pub loads: u64,
    /// Times that a running request's state had to leave the card.
    pub parked: u64,
    /// Bytes of prompt cache written to disk.
    pub disk_written_bytes: u64,
}
