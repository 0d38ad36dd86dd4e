//! The daemon's own routes: its page, status and metrics for every caller, and management for an [`Admin`].

mod metrics;
mod page;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use hearth_chat::{ModelInfo, Service};
use hearth_models::{Library, Plugins};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::answer::unix_seconds;
use crate::error::Result;
use crate::{Admin, ApiError};

/// What the process that holds the configuration tells about itself.
#[derive(Clone, Serialize)]
pub struct Daemon {
    /// The TCP addresses that it has bound.
    pub listen: Vec<SocketAddr>,
    /// Whether requests there need a key.
    pub keyed: bool,
    /// The configuration file, which need not exist.
    pub config: String,
    /// Why the file as it now stands is not in force.
    pub config_error: Option<String>,
    /// Keys whose new values wait for a restart.
    pub needs_restart: Vec<&'static str>,
    /// The model folders.
    #[serde(skip)]
    pub library: Library,
    /// The plugins.
    #[serde(skip)]
    pub plugins: Arc<Plugins>,
}

#[derive(Clone)]
struct Managed {
    service: Service,
    daemon: watch::Receiver<Daemon>,
}

/// The routes to hand to [`router`](crate::router).
pub fn management(service: Service, daemon: watch::Receiver<Daemon>) -> Router {
    page::routes()
        .route("/status", get(status))
        .route("/metrics", get(metrics::metrics))
        .route("/admin/models", get(models))
        .route("/admin/show", post(show))
        .route("/admin/forecast", post(forecast))
        .route("/admin/load", post(load))
        .route("/admin/unload", post(unload))
        .route("/admin/remove", post(remove))
        .route("/admin/cache", get(cache))
        .route("/admin/cache/clear", post(clear_cache))
        .with_state(Managed { service, daemon })
}

/// The body of an admin's command. An empty body names no model.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Command {
    model: Option<String>,
    keep_alive_seconds: Option<u64>,
}

impl<S: Send + Sync> FromRequest<S> for Command {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        Admin::from_request_parts(&mut parts, state).await?;
        let bytes = Bytes::from_request(Request::from_parts(parts, body), state).await;
        let bytes = bytes.map_err(|error| ApiError::new(error.status(), "invalid_request", error.body_text()))?;
        let command = if bytes.is_empty() { Ok(Self::default()) } else { serde_json::from_slice(&bytes) };
        command.map_err(|error| ApiError::invalid(format!("invalid request body: {error}")))
    }
}

/// Paths and faults of the configuration are for an admin alone.
async fn status(State(managed): State<Managed>, admin: Result<Admin>) -> Json<Value> {
    let mut status = json!(managed.service.engine().status());
    status["version"] = env!("CARGO_PKG_VERSION").into();
    if admin.is_ok() {
        let daemon = managed.daemon.borrow();
        let mut about = json!(*daemon);
        about["pid"] = std::process::id().into();
        about["models_dir"] = daemon.library.folders().iter().map(|folder| folder.to_string_lossy()).collect();
        about["plugins"] = daemon.plugins.loaded.iter().map(|plugin| plugin.name()).collect();
        let files = daemon.plugins.loaded.iter().filter_map(|plugin| plugin.path.as_ref());
        about["plugin_files"] = files.map(|file| file.to_string_lossy()).collect();
        about["refused_plugins"] = daemon.plugins.refused.iter().map(ToString::to_string).collect();
        status["daemon"] = about;
    }
    Json(status)
}

async fn models(State(managed): State<Managed>, _: Admin) -> Result<Json<Value>> {
    let models: Value = managed.service.models().await.iter().map(describe).collect();
    let refused = managed.on_disk(|daemon| Ok(daemon.library.list(&daemon.plugins).refused)).await?;
    Ok(Json(json!({"models": models, "refused": refused.iter().map(ToString::to_string).collect::<Value>()})))
}

async fn show(State(managed): State<Managed>, command: Command) -> Result<Json<Value>> {
    Ok(Json(describe(&managed.find(command.model).await?)))
}

async fn forecast(State(managed): State<Managed>, command: Command) -> Result<Json<Value>> {
    let model = managed.service.model(&managed.find(command.model).await?.entry.name).await?;
    let forecast = managed.service.engine().forecast(model.clone()).await.map_err(hearth_chat::Error::from)?;
    let mut answer = json!(forecast);
    answer["summary"] = format!("{}: {forecast}", model.name).into();
    Ok(Json(answer))
}

async fn load(State(managed): State<Managed>, command: Command) -> Result<Json<Value>> {
    let model = managed.service.model(&managed.find(command.model).await?.entry.name).await?;
    let loaded = managed.service.engine().load(model.clone(), command.keep_alive_seconds.map(Duration::from_secs));
    loaded.await.map_err(hearth_chat::Error::from)?;
    Ok(Json(json!({"loaded": model.name})))
}

/// With no name, all models.
async fn unload(State(managed): State<Managed>, command: Command) -> Result<Json<Value>> {
    let engine = managed.service.engine();
    let mut names: Vec<_> = engine.status().models.into_iter().map(|model| model.name).collect();
    if let Some(wanted) = command.model {
        names = vec![managed.name(wanted, &names).await?];
    }
    let mut unloaded = Vec::new();
    for name in names {
        if engine.unload(&name).await {
            unloaded.push(name);
        }
    }
    Ok(Json(json!({"unloaded": unloaded})))
}

/// Takes no alias and has no default, so that nothing is deleted which was not named.
async fn remove(State(managed): State<Managed>, command: Command) -> Result<Json<Value>> {
    let wanted = command.model.ok_or_else(|| ApiError::invalid("`model` must name the model to remove"))?;
    let removal = managed.on_disk(move |daemon| Ok((daemon.library.find(&wanted)?.0, daemon.library.remove(&wanted)?)));
    let (name, files) = removal.await?;
    log::info!(model = name.as_str(); "removed {name}");
    managed.service.engine().unload(&name).await;
    managed.service.engine().clear_cache(Some(&name)).await;
    Ok(Json(json!({"removed": name, "files": files.iter().map(|file| file.to_string_lossy()).collect::<Value>()})))
}

async fn cache(State(managed): State<Managed>, _: Admin) -> Json<Value> {
    Json(json!({"cache": managed.service.engine().cache().await}))
}

/// With no name, the cache of all models.
async fn clear_cache(State(managed): State<Managed>, command: Command) -> Result<Json<Value>> {
    let engine = managed.service.engine();
    let cached: Vec<_> = engine.cache().await.into_iter().map(|entry| entry.model).collect();
    let name = match command.model {
        Some(wanted) => Some(managed.name(wanted, &cached).await?),
        None => None,
    };
    Ok(Json(json!({"cleared": engine.clear_cache(name.as_deref()).await})))
}

impl Managed {
    /// The model that is `wanted`, or else the default. The alias `*` does not count, lest a slip hit another model.
    async fn find(&self, wanted: Option<String>) -> Result<ModelInfo> {
        let info = self.service.show(wanted.as_deref().unwrap_or_default()).await?.info;
        if let Some(wanted) = wanted.filter(|wanted| !info.aliases.contains(wanted)) {
            self.on_disk(move |daemon| daemon.library.find(&wanted)).await?;
        }
        Ok(info)
    }

    /// The name that `wanted` stands for. One that the engine `holds` counts even if its file is gone.
    async fn name(&self, wanted: String, holds: &[String]) -> Result<String> {
        if holds.contains(&wanted) { Ok(wanted) } else { Ok(self.find(Some(wanted)).await?.entry.name) }
    }

    /// Runs `work` where waiting for a disk holds up no other request.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(Daemon) -> hearth_models::Result<T> + Send + 'static,
    ) -> Result<T> {
        let daemon = self.daemon.borrow().clone();
        let outcome = tokio::task::spawn_blocking(|| work(daemon)).await;
        outcome.map_err(|panic| hearth_chat::Error::Engine(panic.to_string()))?.map_err(|error| match error {
            hearth_models::Error::NotFound { .. } => {
                ApiError::new(StatusCode::NOT_FOUND, "model_not_found", error.to_string())
            }
            _ => ApiError::invalid(error.to_string()),
        })
    }
}

fn describe(model: &ModelInfo) -> Value {
    let ModelInfo { entry, aliases, context } = model;
    json!({
        "name": entry.name,
        "aliases": aliases,
        "path": entry.path.to_string_lossy(),
        "bytes": entry.bytes,
        "modified": unix_seconds(entry.modified),
        "architecture": entry.architecture,
        "parameters": entry.parameters,
        "format": format!("{:?}", entry.format),
        "context": context,
    })
}
