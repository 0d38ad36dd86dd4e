//! Refusals and failures, in the form that each protocol's clients understand.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// How long a client should wait before it repeats a request that found the server busy.
const RETRY_AFTER_SECONDS: u16 = 2;

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

/// An error for the client. Its message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) code: &'static str,
    pub(crate) message: String,
}

impl ApiError {
    /// An error with a `code` for programs and a `message` for people.
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    /// A request that is wrong and will stay so: status 400.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    /// One body serves OpenAI and Anthropic: each ignores the field that only the other has.
    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "code": self.code, "message": self.message}})
    }

    pub(crate) fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }
}

impl From<hearth_chat::Error> for ApiError {
    fn from(error: hearth_chat::Error) -> Self {
        use hearth_chat::Error;
        let (status, code) = match error {
            Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found"),
            Error::Overflow { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Error::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Error::Model(_) => (StatusCode::BAD_REQUEST, "model_unusable"),
            Error::QueueFull => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Error::Engine(_) => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
        };
        Self::new(status, code, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                response.headers_mut().insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS.into());
            }
            StatusCode::UNAUTHORIZED => {
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        response.extensions_mut().insert(self);
        response
    }
}

/// Gives a response that came from an [`ApiError`] Ollama's body, and leaves any other as it is.
pub(crate) fn in_ollama_form(mut response: Response) -> Response {
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error.ollama_body().to_string().into();
    }
    response
}
