//! What clients are told about a model.

use std::path::PathBuf;
use std::time::SystemTime;

use hearth_plugin::Sampling;

/// A model that can be served.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelInfo {
    /// Its name.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// Its file, or its first shard.
    pub path: PathBuf,
    /// Bytes in all its shards.
    pub bytes: u64,
    /// When its file was last changed.
    pub modified: SystemTime,
    /// A hash that identifies its contents.
    pub identity: u64,
    /// The file's architecture.
    pub architecture: String,
    /// How many weights it has.
    pub parameters: u64,
    /// The block format that holds the most of them.
    pub format: String,
    /// The most tokens in prompt and reply together, as configured.
    pub context: usize,
    /// Whether it can call tools.
    pub tools: bool,
    /// Whether it can think.
    pub thinking: bool,
    /// Its chat template.
    pub template: String,
    /// The sampling that a request gets by default.
    pub sampling: Sampling,
}
