//! Serves requests on top of the runner: the engine's thread, scheduling, sampling and the prompt cache.
//!
//! The handle, `Engine`, will offer:
//!
//! ```text
//! Engine::start(Settings) -> io::Result<Engine>                 // Clone + Send + Sync
//! engine.submit(Request) -> Result<Events, EngineError>         // checks length, ids and sampling at once
//! engine.context(&Model) -> usize
//! engine.configure(Settings)
//! engine.status() -> EngineStatus                               // never waits for a step
//! engine.stalled() -> Duration                                  // how long the present step or load has taken
//! engine.load(Arc<Model>, keep_alive: Option<Duration>).await -> Result<(), EngineError>
//! engine.unload(name: &str).await -> bool                       // running requests end first
//! engine.cache().await -> Vec<CacheEntry>
//! engine.clear_cache(name: Option<&str>).await -> Vec<CacheEntry>
//! engine.stop(grace: Duration).await                            // drains and saves
//! engine.lost().await -> String                                 // the device is gone: the process must exit
//! ```

mod request;
mod settings;
mod status;

pub use request::{
    Boundaries, Constraint, EngineError, Event, Events, Finish, Logprobs, Request, Sampling, Token, Usage,
};
pub use settings::{CacheLimits, ModelSettings, Settings};
pub use status::{CacheEntry, CacheSize, Counters, EngineStatus, ModelStatus};
