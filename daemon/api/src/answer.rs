//! A reply as far as it has come, gathered into the blocks that the protocols show.

use std::time::{SystemTime, UNIX_EPOCH};

use hearth_chat::{Finish, Logprobs, Usage};
use serde_json::{Map, Value};

/// A reply so far.
pub struct Answer {
    /// Unique; each protocol puts its own prefix before it.
    pub id: String,
    /// When it began, in seconds since 1970.
    pub created: u64,
    pub model: String,
    /// Only the last can still grow.
    pub blocks: Vec<Block>,
    /// Those that no chunk has carried yet.
    pub logprobs: Vec<Logprobs>,
    /// Set at the end.
    pub finish: Option<Finish>,
    /// Until the end, only the prompt's length.
    pub usage: Usage,
}

/// A run of thinking or text, or one tool call.
pub struct Block {
    /// Unique across replies too: agents lose calls whose ids repeat.
    pub id: String,
    pub kind: Kind,
    /// For a call, its arguments.
    pub text: String,
}

/// What a block holds.
#[derive(Clone, PartialEq)]
pub enum Kind {
    Thinking,
    Text,
    /// A call of the tool with this name.
    Call(String),
}

impl Answer {
    /// An empty reply to a prompt of `prompt` tokens.
    pub fn new(model: &str, prompt: usize) -> Self {
        Self {
            id: unique_id(),
            created: unix_seconds(SystemTime::now()),
            model: model.into(),
            blocks: Vec::new(),
            logprobs: Vec::new(),
            finish: None,
            usage: Usage { prompt, ..Usage::default() },
        }
    }

    /// The text of all blocks of one kind.
    pub fn joined(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    /// The tool calls, each with its tool's name.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &Block)> {
        self.blocks.iter().filter_map(|block| match &block.kind {
            Kind::Call(name) => Some((name.as_str(), block)),
            _ => None,
        })
    }
}

impl Block {
    /// An empty block.
    pub fn new(kind: Kind) -> Self {
        Self { id: unique_id(), kind, text: String::new() }
    }

    /// A call's arguments, unless the output limit cut them short.
    pub fn arguments(&self) -> Option<Map<String, Value>> {
        serde_json::from_str(&self.text).ok()
    }
}

/// Seconds since 1970.
pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Seconds since 1970 in RFC 3339's form, which ends with the year 9999.
pub fn timestamp(seconds: u64) -> String {
    humantime::format_rfc3339(UNIX_EPOCH + std::time::Duration::from_secs(seconds.min(253_402_300_799))).to_string()
}

fn unique_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(24).collect()
}
