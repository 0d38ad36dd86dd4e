//! The protocols that Hearth speaks.
//!
//! Each protocol is a thin module that parses its wire format into [`hearth_chat`]'s one request type, and renders
//! the one event stream as a [`reply::Protocol`]. Wire types stop here.

mod answer;
mod anthropic;
mod body;
mod content;
mod error;
mod guard;
mod info;
mod manage;
mod ollama;
mod openai;
mod options;
mod reply;
mod settings;

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Router, middleware};
use hearth_chat::Service;
use tokio::sync::watch;

pub use error::ApiError;
pub use guard::{Admin, LocalSocket};
pub use manage::{Daemon, management};
pub use settings::Settings;

/// Every protocol's routes and those of `management`, all behind the same guards.
///
/// `/health` and `/` need no key. A route that changes the daemon must take [`Admin`]. The result is for TCP; for the
/// local socket, clone it and add [`LocalSocket`]. Listeners should set `TCP_NODELAY`, so that no token waits.
pub fn router(service: Service, settings: watch::Receiver<Settings>, management: Router) -> Router {
    Router::new()
        .route("/health", get(info::health))
        .route("/openapi.json", get(info::openapi))
        .route("/tokenize", post(info::tokenize))
        .route("/detokenize", post(info::detokenize))
        .route("/v1/models", get(info::models))
        .route("/v1/models/{*model}", get(info::model))
        .route("/v1/completions", post(openai::completions::create))
        .route("/v1/chat/completions", post(openai::chat::create))
        .route("/v1/responses", post(openai::responses::create))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/api/chat", post(ollama::chat))
        .route("/api/generate", post(ollama::generate))
        .route("/api/tags", get(ollama::models::tags))
        .route("/api/show", post(ollama::models::show))
        .route("/api/pull", post(ollama::models::pull))
        .route("/api/ps", get(ollama::models::ps))
        .route("/api/version", get(ollama::models::version))
        .with_state(Api { service, settings: settings.clone(), slots: Arc::default() })
        .merge(management)
        .fallback(|method, uri| no_route(StatusCode::NOT_FOUND, method, uri))
        .method_not_allowed_fallback(|method, uri| no_route(StatusCode::METHOD_NOT_ALLOWED, method, uri))
        .layer(middleware::from_fn_with_state(settings, guard::guard))
}

/// What every handler is given.
#[derive(Clone)]
struct Api {
    service: Service,
    settings: watch::Receiver<Settings>,
    slots: Arc<body::Slots>,
}

async fn no_route(status: StatusCode, method: Method, uri: Uri) -> ApiError {
    ApiError::new(status, "unknown_route", format!("there is no {method} {}; see /openapi.json", uri.path()))
}
