//! `POST /v1/completions`: continuing text or token ids.

use axum::extract::State;
use axum::response::Response;
use hearth_chat::{Input, Request};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Shape, alternatives, envelope, finished, finite, with_usage};
use crate::Api;
use crate::answer::{Answer, Kind};
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::options::Options;
use crate::reply::{Frames, Protocol, Step};

#[derive(Deserialize)]
struct Fields {
    prompt: Prompt,
    suffix: Option<String>,
    echo: Option<bool>,
    logprobs: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one string or one list of token ids")]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    /// Evaluation harnesses send a batch even of one.
    Batch([Box<Prompt>; 1]),
}

impl From<Prompt> for Input {
    fn from(prompt: Prompt) -> Self {
        match prompt {
            Prompt::Text(text) => Self::Text(text),
            Prompt::Tokens(tokens) => Self::Tokens(tokens),
            Prompt::Batch([only]) => (*only).into(),
        }
    }
}

pub async fn create(State(api): State<Api>, body: Body) -> Result<Response> {
    let (Fields { prompt, suffix, echo, logprobs }, options) = (body.parse()?, body.parse::<Options>()?);
    if suffix.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(ApiError::invalid("`suffix` is not supported: write the model's infill tokens in `prompt`"));
    }
    let stream = options.stream == Some(true);
    let request =
        Request { echo: echo == Some(true), logprobs: alternatives(logprobs)?, ..options.request(prompt.into())? };
    api.reply(request, stream, Completion { shape: body.parse()?, logprobs: logprobs.is_some(), offset: 0 }).await
}

struct Completion {
    shape: Shape,
    logprobs: bool,
    /// Characters in the tokens whose logprobs have been sent.
    offset: usize,
}

impl Completion {
    fn chunk(&mut self, answer: &Answer, text: &str) -> Value {
        let logprobs = if self.logprobs { self.logprobs(answer) } else { Value::Null };
        envelope("text_completion", "cmpl", answer, ("text", text.into()), logprobs)
    }

    fn logprobs(&mut self, answer: &Answer) -> Value {
        let (mut tokens, mut chosen, mut top, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for entry in &answer.logprobs {
            // Of two tokens that are spelled alike, the likelier is kept.
            let mut rivals = Map::new();
            for (piece, logprob) in &entry.top {
                rivals.entry(self.shape.spell(piece)).or_insert(finite(*logprob).into());
            }
            tokens.push(self.shape.spell(&entry.token));
            chosen.push(entry.logprob.map(finite));
            top.push(entry.logprob.map(|_| rivals));
            offsets.push(self.offset);
            self.offset += entry.token.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        }
        json!({"tokens": tokens, "token_logprobs": chosen, "top_logprobs": top, "text_offset": offsets})
    }
}

impl Protocol for Completion {
    fn whole(&mut self, answer: &Answer) -> Value {
        with_usage(finished(self.chunk(answer, &answer.joined(&Kind::Text)), answer), answer)
    }

    fn stream(&mut self, step: Step, answer: &Answer, out: &mut Frames) {
        match step {
            Step::Start | Step::Open(_) | Step::Close(_) => {}
            Step::Delta(_, text) => out.data(self.chunk(answer, text)),
            Step::Idle => out.data(envelope("text_completion", "cmpl", answer, ("text", "".into()), Value::Null)),
            Step::Done => {
                let last = finished(self.chunk(answer, ""), answer);
                self.shape.end(last, answer, out);
            }
            Step::Failed(error) => out.data(error.body()),
        }
    }
}
