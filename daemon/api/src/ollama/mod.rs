//! Ollama's `POST /api/chat` and `POST /api/generate`.

pub mod models;
mod output;

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hearth_chat::{Chat, Error, Format, Input, Message, Request, Role, Thinking};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::Api;
use crate::answer::Answer;
use crate::body::Body;
use crate::content::{Conversation, nullable, take_prefill, text_only};
use crate::error::{ApiError, Result};
use crate::options::{Options, untagged};
use crate::reply::merge;
use output::Output;

/// The fields of both requests.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    model: String,
    stream: Option<bool>,
    think: Value,
    format: Value,
    keep_alive: Value,
    #[serde(deserialize_with = "nullable")]
    options: Options,
}

pub async fn chat(State(api): State<Api>, body: Body) -> Result<Response> {
    let (mut messages, tools) = body.parse::<Conversation>()?.read()?;
    let empty = messages.is_empty();
    let prefill = take_prefill(&mut messages);
    let chat = Chat { prefill, ..body.parse::<Options>()?.chat(messages, tools)? };
    run(&api, body.parse()?, (!empty).then_some(Input::Chat(chat)), Output { chat: true, start: Instant::now() }).await
}

pub async fn generate(State(api): State<Api>, body: Body) -> Result<Response> {
    #[derive(Deserialize)]
    struct Prompt {
        prompt: Option<String>,
        system: Option<String>,
        raw: Option<bool>,
        suffix: Option<String>,
        template: Option<String>,
        images: Option<Vec<IgnoredAny>>,
    }
    let Prompt { prompt, system, raw, suffix, template, images } = body.parse()?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    if images.is_some_and(|images| !images.is_empty()) {
        return Err(text_only("image"));
    }
    if given(suffix).or(given(template)).is_some() {
        return Err(ApiError::invalid("`suffix` and `template` are not supported: send the whole prompt with `raw`"));
    }
    let input = match given(prompt) {
        None => None,
        Some(prompt) if raw == Some(true) => Some(Input::Text(prompt)),
        Some(prompt) => {
            let system = given(system).map(|text| Message::new(Role::System, text));
            let messages = system.into_iter().chain([Message::new(Role::User, prompt)]).collect();
            Some(Input::Chat(body.parse::<Options>()?.chat(messages, Vec::new())?))
        }
    };
    run(&api, body.parse()?, input, Output { chat: false, start: Instant::now() }).await
}

async fn run(api: &Api, fields: Fields, input: Option<Input>, output: Output) -> Result<Response> {
    let (model, keep_alive) = (untagged(&fields.model), keep_alive(&fields.keep_alive)?);
    let Some(mut input) = input else { return load(api, model, keep_alive, output).await };
    if let Input::Chat(Chat { thinking, .. }) = &mut input {
        match fields.think {
            Value::Null => {}
            Value::Bool(think) => thinking.enabled = Some(think),
            Value::String(effort) => {
                *thinking = Thinking { enabled: Some(true), budget: thinking.budget, effort: Some(effort) }
            }
            _ => return Err(ApiError::invalid("`think` must be true, false or an effort such as \"low\"")),
        }
    }
    let format = match fields.format {
        schema @ Value::Object(_) => Format::Schema { schema, strict: false },
        format if format == "json" => Format::Json,
        format if format.is_null() || format == "" => Format::Text,
        _ => return Err(ApiError::invalid("`format` must be \"json\" or a JSON schema")),
    };
    let request = Request { model: model.into(), format, keep_alive, ..fields.options.request(input)? };
    api.reply(request, fields.stream != Some(false), output).await
}

/// A request without a prompt loads its model, or with a `keep_alive` of 0 unloads it.
async fn load(api: &Api, name: &str, keep_alive: Option<Duration>, output: Output) -> Result<Response> {
    let model = api.service.model(name).await?;
    let answer = Answer::new(&model.name, 0);
    let reason = if keep_alive == Some(Duration::ZERO) {
        api.service.engine().unload(&model.name).await;
        "unload"
    } else {
        api.service.engine().load(model, keep_alive).await.map_err(Error::from)?;
        "load"
    };
    Ok(Json(merge(output.empty(&answer), json!({"done": true, "done_reason": reason}))).into_response())
}

/// Seconds, or a duration such as `5m`. A negative one is for ever.
fn keep_alive(value: &Value) -> Result<Option<Duration>> {
    let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    let duration = match value {
        Value::Null => return Ok(None),
        Value::String(text) if text.starts_with('-') => Some(Duration::MAX),
        Value::String(text) => text.parse().map(seconds).or_else(|_| humantime::parse_duration(text)).ok(),
        number => number.as_f64().map(seconds),
    };
    duration.map(Some).ok_or_else(|| ApiError::invalid("`keep_alive` must be seconds or a duration such as \"5m\""))
}
