//! How a checkpoint in safetensors becomes a GGUF file. The plugin returns a plan, and the daemon moves the bytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Meta;

/// What a plugin sees of a checkpoint. It is asked before the weights are downloaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    /// `config.json`.
    pub config: Value,
    /// `tokenizer.json` without its tokens and merges.
    pub tokenizer: Value,
}

/// The plan of a GGUF file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Import {
    /// Metadata by its full key, with `tokenizer.ggml.model` and `.pre`. The daemon adds the vocabulary, the special
    /// tokens and the chat template.
    pub metadata: BTreeMap<String, Meta>,
    /// Where each tensor comes from, by its name in the file.
    pub tensors: BTreeMap<String, Source>,
    /// Tensors of the checkpoint that are left out on purpose. Any other unused one is an error.
    pub ignored: Vec<String>,
}

/// Where a tensor's values come from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Source {
    /// A tensor of the checkpoint, or several of one shape, stacked. Matrices are quantized.
    Quantized(Vec<String>, Option<Pick>),
    /// A tensor of the checkpoint, kept as `f32`.
    Exact(String, Option<Pick>),
    /// A vector of these values.
    Values(Vec<f32>),
}

/// Chooses and orders the rows of a matrix, or the values of a vector.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pick {
    /// The rows to take of each run, in their new order.
    pub rows: Vec<usize>,
    /// Rows in a run.
    pub period: usize,
}
