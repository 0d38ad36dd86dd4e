//! The checks that every request passes before any work is done: `Host`, `Origin` and keys.

use std::net::IpAddr;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::{Choice, ConstantTimeEq};
use tokio::sync::watch;

use crate::error::in_ollama_form;
use crate::{ApiError, Settings};

/// Routes that hold no data, and that probes and browsers must reach without a key.
const KEYLESS: [&str; 4] = ["/", "/page.css", "/page.js", "/health"];

/// Marks requests that came over the local socket: `router.layer(Extension(LocalSocket))`.
///
/// The socket's permissions decide who may connect and no browser can, so these requests skip the checks and count
/// as [`Admin`].
#[derive(Clone, Copy)]
pub struct LocalSocket;

/// Proof that the caller may manage the daemon. A handler that takes it refuses all others with 403.
#[derive(Clone, Copy)]
pub struct Admin(());

impl<S: Sync> FromRequestParts<S> for Admin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let refusal = || forbidden("admin_required", "management needs the local socket or the `admin_key`".into());
        parts.extensions.get().copied().ok_or_else(refusal)
    }
}

pub(crate) async fn guard(State(settings): State<watch::Receiver<Settings>>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = if request.extensions().get::<LocalSocket>().is_some() {
        next.run(as_admin(request)).await
    } else {
        let settings = settings.borrow().clone();
        from_network(&settings, request, next).await.into_response()
    };
    // The message may quote the prompt, so only the code is logged.
    if let Some(error) = response.extensions().get::<ApiError>() {
        log::info!("refused a request to {:.100}: {} ({})", uri.path(), error.status.as_u16(), error.code);
    }
    if uri.path().starts_with("/api/") { in_ollama_form(response) } else { response }
}

async fn from_network(settings: &Settings, request: Request, next: Next) -> Result<Response, ApiError> {
    let headers = request.headers();
    let admin = bears(headers, settings.admin_key.as_slice());
    let keyed = admin | bears(headers, &settings.api_keys);
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    // A page that rebinds its own name to this machine cannot know a key, so with one any name will do.
    if !keyed && !is_our_host(settings, host) {
        let message = format!("host {host:?} is not allowed: add its name to `allowed_hosts`, or send an API key");
        return Err(forbidden("host_not_allowed", message));
    }
    let cross_origin = cross_origin(settings, headers, host)?;

    let mut response = if cross_origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if keyed || settings.api_keys.is_empty() || KEYLESS.contains(&request.uri().path()) {
        next.run(if admin { as_admin(request) } else { request }).await
    } else {
        let message = "missing or wrong API key: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
    };
    if let Some(origin) = cross_origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into());
        headers.append(header::VARY, header::ORIGIN.into());
    }
    Ok(response)
}

fn as_admin(mut request: Request) -> Request {
    request.extensions_mut().insert(Admin(()));
    request
}

/// Whether the request bears one of `keys`. The time taken does not depend on how much of a key was right.
fn bears(headers: &HeaderMap, keys: &[String]) -> bool {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key.trim_ascii())
    });
    let offered = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
    let matches =
        offered.filter(|key| !key.is_empty()).flat_map(|key| keys.iter().map(|own| own.as_bytes().ct_eq(key)));
    matches.fold(Choice::from(0), |any, this| any | this).into()
}

/// DNS rebinding needs a name that the attacker controls, so addresses and `localhost` are always safe.
fn is_our_host(settings: &Settings, host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || is_listed(&settings.allowed_hosts, name)
            || is_listed(&settings.allowed_hosts, host)
    })
}

/// The origin of an allowed page on another site. `None` for our own page and for callers that are not pages.
fn cross_origin(settings: &Settings, headers: &HeaderMap, host: &str) -> Result<Option<HeaderValue>, ApiError> {
    let Some(value) = headers.get(header::ORIGIN) else { return Ok(None) };
    let origin = value.to_str().unwrap_or_default();
    if origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host)) {
        Ok(None)
    } else if is_listed(&settings.allowed_origins, origin) {
        Ok(Some(value.clone()))
    } else {
        Err(forbidden("origin_not_allowed", format!("origin {origin:?} is not allowed: add it to `allowed_origins`")))
    }
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry.trim_end_matches('/').eq_ignore_ascii_case(name))
}

fn preflight(asked: &HeaderMap) -> Response {
    let allowed =
        [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
    let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let headers = headers.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]);
    (StatusCode::NO_CONTENT, allowed, headers, ()).into_response()
}

fn forbidden(code: &'static str, message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, code, message)
}
