//! Anthropic's `POST /v1/messages` and `POST /v1/messages/count_tokens`.

mod input;
mod output;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use hearth_chat::Input;
use serde_json::{Value, json};

use crate::Api;
use crate::body::Body;
use crate::error::Result;
use crate::options::Options;

pub async fn create(State(api): State<Api>, body: Body) -> Result<Response> {
    let mut options: Options = body.parse()?;
    let chat = input::chat(&body, &mut options)?;
    let (stream, thinking) = (options.stream == Some(true), chat.thinking.enabled != Some(false));
    api.reply(options.request(Input::Chat(chat))?, stream, output::Output { thinking }).await
}

pub async fn count_tokens(State(api): State<Api>, body: Body) -> Result<Json<Value>> {
    let mut options: Options = body.parse()?;
    let chat = input::chat(&body, &mut options)?;
    Ok(Json(json!({"input_tokens": api.service.count(options.request(Input::Chat(chat))?).await?})))
}
