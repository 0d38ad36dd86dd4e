//! What Ollama's clients ask about models and the server.

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use hearth_chat::{ModelDetails, ModelInfo};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Api;
use crate::answer::{timestamp, unix_seconds};
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::options::{TAG, untagged};
use crate::reply::merge;

/// Clients compare `version` with the release of Ollama that brought a feature. This one has Responses and messages.
const OLLAMA_VERSION: &str = "0.14.0";

pub async fn version() -> Json<Value> {
    Json(json!({"version": OLLAMA_VERSION, "hearth": env!("CARGO_PKG_VERSION")}))
}

pub async fn tags(State(api): State<Api>) -> Json<Value> {
    Json(json!({"models": api.service.models().await.iter().map(describe).collect::<Value>()}))
}

pub async fn ps(State(api): State<Api>) -> Json<Value> {
    let mut models = Vec::new();
    for loaded in &api.service.engine().status().models {
        // A model whose file has been removed since is left out.
        let Ok(model) = api.service.show(&loaded.name).await else { continue };
        let expires = timestamp(loaded.expires.unwrap_or(u64::MAX));
        models.push(merge(describe(&model), json!({"expires_at": expires, "context_length": loaded.context})));
    }
    Json(json!({"models": models}))
}

/// The model that a request names.
async fn named(api: &Api, body: &Body) -> Result<ModelDetails> {
    #[derive(Deserialize)]
    struct Fields {
        model: Option<String>,
        name: Option<String>,
    }
    let Fields { model, name } = body.parse()?;
    Ok(api.service.show(untagged(&model.or(name).unwrap_or_default())).await?)
}

/// Clients pull to make sure of a model. Downloading is left to the user.
pub async fn pull(State(api): State<Api>, body: Body) -> Result<impl IntoResponse> {
    let advise =
        |error: ApiError| ApiError { message: format!("{error}; download others with `hearth pull`"), ..error };
    named(&api, &body).await.map_err(advise)?;
    // As a whole line, it is also a stream.
    Ok(([(header::CONTENT_TYPE, "application/json")], "{\"status\":\"success\"}\n"))
}

pub async fn show(State(api): State<Api>, body: Body) -> Result<Json<Value>> {
    let model = named(&api, &body).await?;
    let capabilities = [("completion", true), ("tools", model.tools), ("thinking", model.thinking)];
    Ok(Json(json!({
        "modified_at": timestamp(unix_seconds(model.modified)),
        "template": model.template,
        "details": details(&model),
        "capabilities": capabilities.into_iter().filter_map(|(name, has)| has.then_some(name)).collect::<Value>(),
        "model_info": {
            "general.architecture": model.architecture,
            "general.basename": model.name,
            "general.parameter_count": model.parameters,
            format!("{}.context_length", model.architecture): model.context,
        },
    })))
}

fn describe(model: &ModelInfo) -> Value {
    let name = format!("{}{TAG}", model.name);
    json!({
        "name": name,
        "model": name,
        "modified_at": timestamp(unix_seconds(model.modified)),
        "size": model.bytes,
        "digest": format!("{:016x}", model.identity),
        "details": details(model),
    })
}

fn details(model: &ModelInfo) -> Value {
    let millions = model.parameters as f64 / 1e6;
    json!({
        "parent_model": "",
        "format": "gguf",
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": if millions < 1000.0 { format!("{millions:.0}M") } else { format!("{:.1}B", millions / 1e3) },
        "quantization_level": model.format.name(),
    })
}
