//! Reading a request's JSON body, within the stated limits.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;

use crate::error::{ApiError, Result};
use crate::{Api, Settings};

/// How long a refused body is still read and thrown away. Most clients look at the response only once they have sent
/// everything, and would report a broken pipe instead of the refusal.
const LINGER: Duration = Duration::from_secs(5);

const BOM: &[u8] = "\u{feff}".as_bytes();

/// A body of any `Content-Type`, since `curl -d` and many scripts do not say JSON.
pub struct Body {
    bytes: Vec<u8>,
    _slot: Slot,
}

/// Counts the requests under way, from the first byte of their body to the last of their reply.
#[derive(Default)]
pub struct Slots(Slot);

/// A request counts for as long as it keeps one.
pub type Slot = Arc<()>;

impl Slots {
    pub fn take(&self) -> Slot {
        self.0.clone()
    }

    fn taken(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

impl Body {
    /// The fields that `T` knows. An error names the place in the document.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let mut json = serde_json::Deserializer::from_slice(self.bytes.strip_prefix(BOM).unwrap_or(&self.bytes));
        let value = serde_path_to_error::deserialize(&mut json).map_err(malformed)?;
        json.end().map_err(malformed)?;
        Ok(value)
    }
}

impl FromRequest<Api> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, api: &Api) -> Result<Self> {
        let Settings { max_body_bytes, max_requests, log_prompts, .. } = *api.settings.borrow();
        let (head, body) = request.into_parts();
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let mut chunks = body.into_data_stream();
        let mut body = Self { bytes: Vec::new(), _slot: api.slots.take() };
        let busy = api.slots.taken() > max_requests;
        let refusal = loop {
            if announced.max(body.bytes.len()) > max_body_bytes {
                break too_large(format!("the request is larger than the limit of {max_body_bytes} bytes"));
            } else if busy {
                break hearth_chat::Error::QueueFull.into();
            }
            let Some(chunk) = chunks.next().await else {
                if log_prompts {
                    log::info!("{} {:?}", head.uri.path(), String::from_utf8_lossy(&body.bytes));
                }
                return check_shape(&body.bytes).map(|()| body);
            };
            body.bytes.extend_from_slice(&chunk.map_err(malformed)?);
        };
        tokio::spawn(tokio::time::timeout(LINGER, chunks.all(async |chunk| chunk.is_ok())));
        Err(refusal)
    }
}

/// Bounds the memory and the stack that parsing takes: three bytes of JSON can become a message of hundreds.
fn check_shape(json: &[u8]) -> Result<()> {
    let (mut depth, mut deepest, mut containers, mut commas) = (0_usize, 0, 0, 0);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' => (depth, deepest, containers) = (depth + 1, deepest.max(depth + 1), containers + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => commas += 1,
            _ => {}
        }
    }
    let limits =
        [(deepest, 100, "nested levels"), (containers, 250_000, "objects and lists"), (commas, 4_000_000, "values")];
    match limits.into_iter().find(|(count, limit, _)| count > limit) {
        Some((_, limit, what)) => Err(too_large(format!("the request's JSON has more than {limit} {what}"))),
        None => Ok(()),
    }
}

fn malformed(cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(format!("invalid request body: {cause}"))
}

fn too_large(message: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}
