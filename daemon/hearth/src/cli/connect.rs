//! `hearth connect`: the settings that point a coding agent at this daemon.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::client::Client;
use super::output::{Output, note, text};
use crate::config::Source;

/// Holds the user's API key, so that no printed setting has to.
const KEY_VARIABLE: &str = "HEARTH_API_KEY";

/// Half an hour, since a long prompt on a slow PC can outlast the agents' five minutes.
const PATIENCE_MS: u32 = 1_800_000;

/// A coding agent.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Agent {
    Claude,
    Codex,
    Opencode,
}

/// What an agent must be told.
struct Target {
    url: String,
    model: String,
    context: u64,
    keyed: bool,
}

pub async fn connect(client: &Client, source: &Source, agent: Agent, model: Option<String>, out: Output) -> Result<()> {
    let status = client.get("/status").await?;
    let loaded = status["models"][0]["name"].as_str().map(String::from);
    let model = client.post("/admin/show", json!({"model": model.or(loaded)})).await?;
    let address = if client.is_own() {
        note("No daemon is running: start one with `hearth serve`.");
        source.load()?.listen.0
    } else {
        status["daemon"]["listen"][0].as_str().and_then(|address| address.parse().ok())
    };
    let target = Target {
        url: url(
            address.context("agents need a TCP port, and the daemon has none: run `hearth serve` with `listen` set")?
        ),
        model: model["name"].as_str().unwrap_or_default().into(),
        context: model["context"].as_u64().unwrap_or_default(),
        keyed: status["daemon"]["keyed"] == true,
    };
    let (file, settings) = match agent {
        Agent::Claude => (None, target.claude()),
        Agent::Codex => (Some("~/.codex/config.toml"), target.codex()),
        Agent::Opencode => (Some("~/.config/opencode/opencode.json"), target.opencode()),
    };
    let Target { url, model, context, keyed } = target;
    let all = json!({"url": url, "model": model, "context": context, "file": file, "settings": settings});
    if !out.json {
        let step = file.map_or("Run this in your shell, then `claude`".into(), |file| format!("Put this in {file}"));
        let key = if keyed { format!(", with one of the `api_keys` in ${KEY_VARIABLE}") } else { String::new() };
        note(&format!("{step}{key}. It uses {} and its context of {context} tokens.\n", text(&all["model"])));
    }
    out.show(&all, |_| settings)
}

fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}")
}

impl Target {
    /// Agents set this much of the context aside for a reply.
    fn output(&self) -> u64 {
        (self.context / 4).min(16384)
    }

    fn claude(&self) -> String {
        let model = format!("'{}'", self.model.replace('\'', r"'\''"));
        let variables = [
            ("ANTHROPIC_BASE_URL", format!("'{}'", self.url)),
            ("ANTHROPIC_AUTH_TOKEN", if self.keyed { format!("\"${KEY_VARIABLE}\"") } else { "none".into() }),
            ("ANTHROPIC_MODEL", model.clone()),
            ("ANTHROPIC_DEFAULT_OPUS_MODEL", model.clone()),
            ("ANTHROPIC_DEFAULT_SONNET_MODEL", model.clone()),
            ("ANTHROPIC_DEFAULT_HAIKU_MODEL", model),
            ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", self.context.to_string()),
            ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", self.output().to_string()),
            ("CLAUDE_CODE_ATTRIBUTION_HEADER", "0".into()),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".into()),
            ("API_TIMEOUT_MS", PATIENCE_MS.to_string()),
            ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", PATIENCE_MS.to_string()),
        ];
        variables.map(|(name, value)| format!("export {name}={value}\n")).concat()
    }

    fn codex(&self) -> String {
        let (model, context, url) = (self.model.as_str(), self.context as i64, format!("{}/v1", self.url));
        let settings = toml::toml! {
            model = model
            model_provider = "hearth"
            model_context_window = context

            [model_providers.hearth]
            name = "Hearth"
            base_url = url
            wire_api = "responses"
            stream_idle_timeout_ms = PATIENCE_MS
        };
        settings.to_string() + &if self.keyed { format!("env_key = \"{KEY_VARIABLE}\"\n") } else { String::new() }
    }

    fn opencode(&self) -> String {
        let key = if self.keyed { format!("{{env:{KEY_VARIABLE}}}") } else { "none".into() };
        let settings: Value = json!({
            "model": format!("hearth/{}", self.model),
            "provider": {"hearth": {
                "name": "Hearth",
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": format!("{}/v1", self.url), "apiKey": key},
                "models": {&self.model: {"limit": {"context": self.context, "output": self.output()}}},
            }},
        });
        format!("{settings:#}\n")
    }
}
