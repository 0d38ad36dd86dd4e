//! Speaks HTTP to the daemon over its local socket, and starts a daemon where a command needs one.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use axum::http::{Method, Request, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;

use crate::config::{Config, Source, folders};
use crate::os;

/// The way to a daemon.
pub struct Client {
    source: Source,
    socket: PathBuf,
    /// Tried next, unless a socket was chosen.
    system: Option<PathBuf>,
    own: Option<Child>,
}

impl Client {
    /// For the user's daemon, or else the system's. A faulty file does not hide a running daemon.
    pub fn new(source: &Source) -> Self {
        let socket = source.socket();
        let system = (socket == Config::default().socket).then(|| folders::SYSTEM_SOCKET.into());
        Self { source: source.clone(), socket, system, own: None }
    }

    /// Whether the daemon was started by this process, and ends with it.
    pub fn is_own(&self) -> bool {
        self.own.is_some()
    }

    /// Starts a daemon, with no TCP port, unless one is running.
    pub async fn ensure(&mut self) -> Result<()> {
        if self.connect().await?.is_some() {
            return Ok(());
        }
        let source = self.source.clone().without_port();
        let config = source.load()?;
        let log = config.state_dir.join("attached.log");
        let file = os::create_private(&config.state_dir).and_then(|()| File::create(&log));
        let file = file.with_context(|| format!("cannot write {}", log.display()))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--attached"]).args(source.arguments());
        // Ctrl-C at the terminal ends a reply and not the daemon.
        let mut child = os::detach(&mut command).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(file).spawn()?;
        (self.socket, self.system) = (config.socket, None);
        loop {
            let ended = child.try_wait()?.is_some();
            if self.connect().await?.is_some() {
                self.own = (!ended).then_some(child);
                return Ok(());
            } else if ended {
                bail!("cannot start a daemon: {}", fs::read_to_string(&log)?.trim().trim_start_matches("hearth: "));
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub async fn is_running(&self) -> Result<bool> {
        Ok(self.connect().await?.is_some())
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        json(self.send(Method::GET, path, String::new()).await?).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value> {
        json(self.send(Method::POST, path, body.to_string()).await?).await
    }

    /// Hands the JSON of each server-sent event to `each`.
    pub async fn stream(&self, path: &str, body: Value, mut each: impl FnMut(Value) -> Result<()>) -> Result<()> {
        let (mut body, mut pending) = (self.send(Method::POST, path, body.to_string()).await?, Vec::new());
        while let Some(frame) = body.frame().await {
            pending.extend(frame.context("the daemon broke off")?.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = pending.drain(..=end).collect();
                if let Some(data) = line.strip_prefix(b"data: ").filter(|data| !data.starts_with(b"[DONE]")) {
                    each(checked(data)?)?;
                }
            }
        }
        Ok(())
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Incoming> {
        let absent = || format!("no daemon is running at {}; `hearth serve` starts one", self.socket.display());
        let stream = self.connect().await?.with_context(absent)?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = Request::builder().method(method).uri(path).header(header::HOST, "localhost");
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body)?;
        let response = sender.send_request(request).await.context("the daemon broke off")?;
        let (status, body) = (response.status(), response.into_body());
        if !status.is_success() {
            json(body).await?;
            bail!("the daemon answered {status}");
        }
        Ok(body)
    }

    async fn connect(&self) -> Result<Option<os::Stream>> {
        for socket in [&self.socket].into_iter().chain(&self.system) {
            let failure = || format!("cannot reach the daemon at {}", socket.display());
            match os::connect(socket).await {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied && socket == folders::SYSTEM_SOCKET => {
                    bail!("{}: {}", failure(), os::HOW_TO_JOIN)
                }
                stream => return stream.map(Some).with_context(failure),
            }
        }
        Ok(None)
    }
}

impl Drop for Client {
    /// Waiting closes the daemon's input, upon which it saves and ends.
    fn drop(&mut self) {
        let _ = self.own.as_mut().map(Child::wait);
    }
}

async fn json(body: Incoming) -> Result<Value> {
    checked(&body.collect().await.context("the daemon broke off")?.to_bytes())
}

/// The JSON of an answer, unless it is that of an error.
fn checked(bytes: &[u8]) -> Result<Value> {
    let unexpected = || format!("unexpected answer: {}", String::from_utf8_lossy(bytes));
    let value: Value = serde_json::from_slice(bytes).with_context(unexpected)?;
    match value["error"]["message"].as_str() {
        Some(message) => Err(anyhow!("{message}")),
        None => Ok(value),
    }
}
