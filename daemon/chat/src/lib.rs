//! Conversations to tokens and back.
//!
//! Every protocol builds one [`Request`], gives it to the [`Service`] and renders one stream of [`Event`]s. On the way
//! in, a conversation passes through the model's template (`prompt`) and its `tokenizer`. While the engine writes, a
//! `guide` holds it to the budget for thinking and to any grammar. On the way out, the `reader` makes text of the
//! tokens, and `parse` separates thinking, text and tool calls. All markers come from the plugin's dialect.

mod codec;
mod error;
mod event;
mod guide;
mod info;
mod parse;
mod prepare;
mod prompt;
mod reader;
mod recent;
mod request;
mod schema;
mod service;
mod settings;
mod shelf;
mod stack;
mod text;
mod tokenizer;

pub use error::{Error, Result};
pub use event::{Event, Finish, Logprobs, Piece, Usage};
pub use hearth_plugin::Sampling;
pub use info::{ModelDetails, ModelInfo};
pub use request::{Call, Chat, Format, Grammar, Input, Message, Request, Role, Thinking, Tool, ToolChoice};
pub use service::{Reply, Service};
pub use settings::{ModelSettings, Settings};

#[cfg(test)]
mod tests;
