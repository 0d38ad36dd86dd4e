//! OpenAI's three protocols, and what the two older ones share: the envelope of a choice, usage and logprobs.

pub mod chat;
pub mod completions;
pub mod responses;

use hearth_chat::{Finish, Piece};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::content::nullable;
use crate::error::{ApiError, Result};
use crate::reply::Frames;

/// The request's fields that shape a completion of either kind.
#[derive(Deserialize)]
struct Shape {
    #[serde(default, deserialize_with = "nullable")]
    stream_options: StreamOptions,
    /// vLLM's way to tell apart tokens that are spelled alike.
    #[serde(default, deserialize_with = "nullable")]
    return_tokens_as_token_ids: bool,
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Shape {
    /// A token as logprobs name it.
    fn spell(&self, piece: &Piece) -> String {
        match str::from_utf8(&piece.bytes) {
            _ if self.return_tokens_as_token_ids => format!("token_id:{}", piece.id),
            Ok(text) => text.into(),
            Err(_) => format!("bytes:{}", piece.bytes.escape_ascii()),
        }
    }

    /// Ends a stream with its last chunk. Usage comes in a chunk of its own, which has no choice, only if asked for.
    fn end(&self, mut last: Value, answer: &Answer, out: &mut Frames) {
        if self.stream_options.include_usage == Some(true) {
            out.data(&last);
            last["choices"] = json!([]);
        }
        out.data(with_usage(last, answer));
        out.data("[DONE]");
    }
}

/// A completion or a chunk whose one choice has `content` under `key`.
fn envelope(object: &str, prefix: &str, answer: &Answer, (key, content): (&str, Value), logprobs: Value) -> Value {
    let mut choice = json!({"index": 0, "finish_reason": null});
    (choice[key], choice["logprobs"]) = (content, logprobs);
    let id = format!("{prefix}-{}", answer.id);
    let mut envelope = json!({"id": id, "object": object, "created": answer.created, "model": answer.model});
    envelope["choices"] = vec![choice].into();
    envelope
}

fn finished(mut envelope: Value, answer: &Answer) -> Value {
    envelope["choices"][0]["finish_reason"] = json!(match answer.finish {
        Some(Finish::Calls) => "tool_calls",
        Some(Finish::Length) => "length",
        _ => "stop",
    });
    envelope
}

fn with_usage(mut envelope: Value, Answer { usage, .. }: &Answer) -> Value {
    envelope["usage"] = json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.written,
        "total_tokens": usage.prompt + usage.written,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.thinking},
    });
    envelope
}

/// Checks how many alternatives to each token are asked for: each takes memory for every token of an echoed prompt.
fn alternatives(count: Option<usize>) -> Result<Option<usize>> {
    match count {
        Some(101..) => Err(ApiError::invalid("logprobs can list at most 100 alternatives to a token")),
        _ => Ok(count),
    }
}

/// JSON has no infinity; this floor is OpenAI's.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
