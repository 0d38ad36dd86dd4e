//! Tiny models with random weights, and what transformers computes from them. See README.md.
//!
//! As a dev-dependency, this crate also has the plugins built, so that `Plugins::load(&[])` finds them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_models::{Model, Plugins};
use serde::Deserialize;

/// The fixtures: one for each architecture, and more for those that come in several forms.
pub const NAMES: [&str; 17] = [
    "qwen35moe",
    "qwen35",
    "qwen3moe",
    "qwen3",
    "llama",
    "mixtral",
    "granitemoe",
    "flint",
    "gemma4",
    "gemma4-dense",
    "gemma4-small",
    "kolibri1",
    "lfm2moe",
    "gpt-oss",
    "qwen4exp",
    "glm5-next",
    "deepseek4",
];

/// What transformers computes in `f32`.
#[derive(Deserialize)]
pub struct Expected {
    /// Token ids, to be fed as they are.
    pub prompt: Vec<u32>,
    /// The likeliest tokens that follow.
    pub greedy: Vec<u32>,
    /// The best tokens after each token of `prompt` and `greedy` but the last, best first.
    pub top_ids: Vec<Vec<u32>>,
    /// Their log-probabilities.
    pub top_logprobs: Vec<Vec<f32>>,
}

/// The GGUF file of a fixture.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/{name}.gguf"))
}

/// The fixtures that have a draft, in their own file or at [`draft_path`].
pub const DRAFTED: [&str; 6] = ["qwen35moe", "qwen35", "qwen4exp", "glm5-next", "gemma4", "deepseek4"];

/// The draft file of a fixture that has one. It lies where it is not found by itself.
pub fn draft_path(name: &str) -> PathBuf {
    path(&format!("drafts/mtp-{name}"))
}

/// A fixture, opened.
pub fn model(name: &str) -> Arc<Model> {
    Arc::new(Model::open(name, path(name), &Plugins::load(&[])).unwrap_or_else(|error| panic!("{error}")))
}

/// A fixture's results.
pub fn expected(name: &str) -> Expected {
    serde_json::from_slice(&std::fs::read(path(name).with_extension("json")).unwrap()).unwrap()
}

/// What llama.cpp or transformers computes with a fixture's draft, after the model has read `start` tokens of `prompt`.
#[derive(Deserialize)]
pub struct Guesses {
    /// The position of the first token that the block gets. The second guess follows from the prompt's next token.
    pub start: usize,
    /// The best tokens of each guess, best first.
    pub top_ids: Vec<Vec<u32>>,
    /// Their log-probabilities.
    pub top_logprobs: Vec<Vec<f32>>,
}

/// A fixture's guesses, in order.
pub fn guesses(name: &str) -> Vec<Guesses> {
    serde_json::from_slice(&std::fs::read(path(name).with_extension("draft.json")).unwrap()).unwrap()
}
