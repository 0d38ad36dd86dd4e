//! The two requests of Hugging Face's API that a pull needs: a repository's files, and a file's bytes.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::download::Origin;
use crate::spec::{Spec, is_plain};
use crate::{Error, Result};

/// The hub sends a thousand files a page.
const MAX_PAGES: usize = 100;

/// A server with Hugging Face's API.
#[derive(Clone)]
pub struct Hub {
    /// Such as `https://huggingface.co`.
    pub endpoint: String,
    /// For private and gated repositories. It goes to the endpoint's host alone.
    pub token: Option<String>,
}

pub(super) struct Repository<'h> {
    hub: &'h Hub,
    agent: Agent,
    id: String,
    /// Only those whose paths are [plain](is_plain) in every part, so none can lead out of a folder.
    pub files: Vec<Remote>,
}

#[derive(Deserialize)]
pub(super) struct Remote {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    /// Git's SHA-1 of the blob, which for a large file is only a pointer.
    #[serde(default)]
    oid: String,
    pub lfs: Option<Large>,
}

#[derive(Deserialize)]
pub(super) struct Large {
    /// The SHA-256 of the contents.
    oid: String,
}

impl Remote {
    /// A file that is known by its SHA-256.
    pub fn large(path: &str, size: u64, sha256: &str) -> Remote {
        Remote {
            kind: "file".into(),
            path: path.into(),
            size,
            oid: String::new(),
            lfs: Some(Large { oid: sha256.into() }),
        }
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn checksum(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }
}

impl Hub {
    /// The hub that `HF_ENDPOINT` names, or else Hugging Face, with the token in `HF_TOKEN`.
    pub fn from_env() -> Hub {
        let var = |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|v| !v.is_empty());
        Hub { endpoint: var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()), token: var("HF_TOKEN") }
    }

    fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.endpoint.trim_end_matches('/'))
    }

    pub(super) fn repository(&self, spec: &Spec) -> Result<Repository<'_>> {
        let mut repository = Repository { hub: self, agent: agent(), id: spec.to_string(), files: vec![] };

        let mut url = self.url(&format!("api/models/{spec}/tree/main?recursive=true"));
        for _ in 0..MAX_PAGES {
            let mut response = repository.get(&url, 0).map_err(|error| repository.explain(error))?;
            let text = response.body_mut().read_to_vec().map_err(|error| repository.explain(error))?;
            let page: Vec<Remote> = serde_json::from_slice(&text)
                .map_err(|error| Error::Pull(format!("{} gave no list of files: {error}", self.endpoint)))?;
            let usable = |file: &Remote| file.kind == "file" && file.path.split('/').all(is_plain);
            repository.files.extend(page.into_iter().filter(usable));
            let link = response.headers().get("link").and_then(|link| link.to_str().ok()).unwrap_or_default();
            // Only the query is taken, since a mirror's links may name the server behind it.
            let next = link.split(',').find(|link| link.contains("rel=\"next\""));
            let Some(query) = next.and_then(|link| link.split(['?', '>']).nth(1)) else { break };
            url = self.url(&format!("api/models/{spec}/tree/main?{query}"));
        }
        Ok(repository)
    }
}

/// The HTTP client for all downloads.
pub(super) fn agent() -> Agent {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no C toolchain beyond cc")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("hearth/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(60)))
        // The only way to notice a stalled transfer. One that is merely long resumes where it was cut.
        .timeout_recv_body(Some(Duration::from_secs(120)));
    config.build().into()
}

impl Repository<'_> {
    fn get(&self, url: &str, start: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.hub.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        request.call()
    }
}

impl Origin for Repository<'_> {
    fn open(&self, file: &Remote, start: u64) -> Result<Response<Body>, ureq::Error> {
        self.get(&self.hub.url(&format!("{}/resolve/main/{}", self.id, file.path)), start)
    }

    fn explain(&self, error: ureq::Error) -> Error {
        let (id, endpoint) = (&self.id, &self.hub.endpoint);
        Error::Pull(match error {
            // The hub answers 401 for a repository that does not exist, too.
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => format!(
                "{id} is not found at {endpoint}, or is private or gated (HTTP {status}); check the name, or set \
                 HF_TOKEN to a token with access"
            ),
            error => format!("cannot fetch {id} from {endpoint}: {error}; pull again to resume"),
        })
    }
}
