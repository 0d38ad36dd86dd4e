//! The one event stream that every protocol renders.

use std::time::Duration;

/// A piece of a reply. Thinking comes first; text and calls may then alternate; `Done` is last.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The prompt is being read. Comes at least once before any output.
    Progress {
        /// Tokens of the prompt that were found in the cache.
        cached: usize,
        /// Tokens of the prompt that are done, the cached ones included.
        read: usize,
    },
    /// More reasoning; never empty.
    Thinking(String),
    /// More of the answer; never empty.
    Text(String),
    /// A tool call begins, and the one before it is complete. The protocol gives it an id.
    Call {
        /// The tool's name.
        name: String,
    },
    /// More of the latest call's arguments. Joined, they are a JSON object, unless the reply ended inside them.
    Arguments(String),
    /// A token and its log-probability, if asked for. It comes before the text that the token completes.
    Logprobs(Logprobs),
    /// The reply is complete.
    Done {
        /// Why it ended.
        finish: Finish,
        /// What it took.
        usage: Usage,
    },
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its turn.
    Stop,
    /// The model ended its turn, and waits for the results of its calls.
    Calls,
    /// It wrote this stop string.
    StopString(String),
    /// It reached the output limit or the end of the context.
    Length,
}

/// The tokens and the time that a reply took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Tokens of the prompt, the cached ones included.
    pub prompt: usize,
    /// Tokens of the prompt that were found in the cache.
    pub cached: usize,
    /// Tokens written, thinking included.
    pub written: usize,
    /// Tokens of thinking.
    pub thinking: usize,
    /// From the request to the first token.
    pub reading_time: Duration,
    /// From the first token to the last.
    pub writing_time: Duration,
}

/// A token of the reply or of an echoed prompt, and its rivals.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The token.
    pub token: Piece,
    /// Its log-probability; `None` for a prompt's first token.
    pub logprob: Option<f32>,
    /// The likeliest tokens at its place, best first.
    pub top: Vec<(Piece, f32)>,
}

/// A token and its spelling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its id.
    pub id: u32,
    /// Its bytes, which need not be whole characters.
    pub bytes: Vec<u8>,
}
