//! `POST /v1/chat/completions`.

use axum::extract::State;
use axum::response::Response;
use hearth_chat::{Input, Logprobs, Piece, Request};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Shape, alternatives, envelope, finished, finite, with_usage};
use crate::Api;
use crate::answer::{Answer, Block, Kind};
use crate::body::Body;
use crate::content::{Conversation, take_prefill};
use crate::error::Result;
use crate::options::Options;
use crate::reply::{Frames, Protocol, Step};

#[derive(Deserialize)]
struct Fields {
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    continue_final_message: Option<bool>,
}

pub async fn create(State(api): State<Api>, body: Body) -> Result<Response> {
    let (fields, mut options) = (body.parse::<Fields>()?, body.parse::<Options>()?);
    let (messages, tools) = body.parse::<Conversation>()?.read()?;
    let mut chat = options.chat(messages, tools)?;
    if fields.continue_final_message == Some(true) {
        chat.prefill = take_prefill(&mut chat.messages);
    }
    let stream = options.stream == Some(true);
    let logprobs = (fields.logprobs == Some(true)).then(|| fields.top_logprobs.unwrap_or(0));
    let request = Request { logprobs: alternatives(logprobs)?, ..options.request(Input::Chat(chat))? };
    api.reply(request, stream, ChatCompletion { shape: body.parse()?, calls: 0 }).await
}

struct ChatCompletion {
    shape: Shape,
    /// How many have begun.
    calls: usize,
}

impl ChatCompletion {
    fn logprobs(&self, answer: &Answer) -> Value {
        let token = |piece: &Piece, logprob: f32| json!({"token": self.shape.spell(piece), "logprob": finite(logprob), "bytes": piece.bytes});
        let entry = |entry: &Logprobs| {
            let mut chosen = token(&entry.token, entry.logprob.unwrap_or_default());
            chosen["top_logprobs"] = entry.top.iter().map(|(piece, logprob)| token(piece, *logprob)).collect();
            chosen
        };
        if answer.logprobs.is_empty() {
            return Value::Null;
        }
        json!({"content": answer.logprobs.iter().map(entry).collect::<Value>(), "refusal": null})
    }
}

fn call(name: &str, block: &Block) -> Value {
    json!({"id": format!("call_{}", block.id), "type": "function", "function": {"name": name, "arguments": block.text}})
}

impl Protocol for ChatCompletion {
    fn whole(&mut self, answer: &Answer) -> Value {
        let (text, thinking) = (answer.joined(&Kind::Text), answer.joined(&Kind::Thinking));
        let calls: Vec<_> = answer.calls().map(|(name, block)| call(name, block)).collect();
        let mut message =
            json!({"role": "assistant", "content": (calls.is_empty() || !text.is_empty()).then_some(text)});
        if !thinking.is_empty() {
            message["reasoning_content"] = thinking.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let completion = envelope("chat.completion", "chatcmpl", answer, ("message", message), self.logprobs(answer));
        with_usage(finished(completion, answer), answer)
    }

    fn stream(&mut self, step: Step, answer: &Answer, out: &mut Frames) {
        let chunk = |delta, logprobs| envelope("chat.completion.chunk", "chatcmpl", answer, ("delta", delta), logprobs);
        match step {
            Step::Start => out.data(chunk(json!({"role": "assistant", "content": ""}), Value::Null)),
            Step::Open(block @ Block { kind: Kind::Call(name), .. }) => {
                let mut call = call(name, block);
                call["index"] = self.calls.into();
                self.calls += 1;
                out.data(chunk(json!({"tool_calls": [call]}), Value::Null));
            }
            Step::Open(_) | Step::Close(_) => {}
            Step::Delta(block, text) => {
                let delta = match block.kind {
                    Kind::Thinking => json!({"reasoning_content": text}),
                    Kind::Text => json!({"content": text}),
                    Kind::Call(_) => {
                        json!({"tool_calls": [{"index": self.calls - 1, "function": {"arguments": text}}]})
                    }
                };
                out.data(chunk(delta, self.logprobs(answer)));
            }
            Step::Idle => out.data(chunk(json!({}), Value::Null)),
            Step::Done => self.shape.end(finished(chunk(json!({}), self.logprobs(answer)), answer), answer, out),
            Step::Failed(error) => out.data(error.body()),
        }
    }
}
