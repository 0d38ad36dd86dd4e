//! The routes that write nothing: health, the model list, the tokenizer and the OpenAPI document.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::IntoResponse;
use hearth_chat::ModelInfo;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Api;
use crate::answer::{timestamp, unix_seconds};
use crate::body::Body;
use crate::error::Result;
use crate::options::untagged;

/// It needs no key, so it says that there is a fault but not which.
pub async fn health(State(api): State<Api>) -> Json<Value> {
    Json(json!({"status": if api.service.engine().status().fault.is_none() { "ok" } else { "degraded" }}))
}

pub async fn openapi() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))
}

/// OpenAI and Anthropic share this path, so the list has the fields of both.
pub async fn models(State(api): State<Api>) -> Json<Value> {
    let models = api.service.models().await;
    Json(json!({
        "object": "list",
        "data": models.iter().map(describe).collect::<Value>(),
        "has_more": false,
        "first_id": models.first().map(|model| &model.name),
        "last_id": models.last().map(|model| &model.name),
    }))
}

pub async fn model(State(api): State<Api>, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(describe(&api.service.show(untagged(&name)).await?.info)))
}

fn describe(model: &ModelInfo) -> Value {
    let created = unix_seconds(model.modified);
    json!({
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "hearth",
        "type": "model",
        "display_name": model.name,
        "created_at": timestamp(created),
        "lifecycle": "active",
        "max_input_tokens": model.context,
        "aliases": model.aliases,
        "max_model_len": model.context,
    })
}

pub async fn tokenize(State(api): State<Api>, body: Body) -> Result<Json<Value>> {
    #[derive(Deserialize)]
    struct Fields {
        model: Option<String>,
        #[serde(alias = "prompt")]
        content: String,
        #[serde(default, alias = "add_special_tokens")]
        add_special: bool,
        #[serde(default)]
        with_pieces: bool,
    }
    let Fields { model, content, add_special, with_pieces } = body.parse()?;
    let pieces = api.service.tokenize(&model.unwrap_or_default(), content, add_special).await?;
    let tokens = pieces.iter().map(|piece| match str::from_utf8(&piece.bytes) {
        _ if !with_pieces => json!(piece.id),
        Ok(text) => json!({"id": piece.id, "piece": text}),
        Err(_) => json!({"id": piece.id, "piece": piece.bytes}),
    });
    Ok(Json(json!({"count": pieces.len(), "tokens": tokens.collect::<Value>()})))
}

pub async fn detokenize(State(api): State<Api>, body: Body) -> Result<Json<Value>> {
    #[derive(Deserialize)]
    struct Fields {
        model: Option<String>,
        tokens: Vec<u32>,
    }
    let Fields { model, tokens } = body.parse()?;
    Ok(Json(json!({"content": api.service.detokenize(&model.unwrap_or_default(), tokens).await?})))
}
