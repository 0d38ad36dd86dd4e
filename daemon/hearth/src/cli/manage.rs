//! The commands that are one call of the management API each.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use indicatif::HumanDuration;
use serde_json::{Value, json};

use super::client::Client;
use super::output::{Output, bytes, list, note, table, text};
use crate::config::Period;

pub async fn ls(client: &Client, out: Output) -> Result<()> {
    out.show(&client.get("/admin/models").await?, |listing| {
        list(&listing["refused"]).for_each(|error| note(&format!("skipped {}", text(error))));
        if listing["models"][0].is_null() {
            return "There are no models yet: `hearth pull` lists some to download.".into();
        }
        table(["NAME", "SIZE", "ARCHITECTURE", "FORMAT", "CONTEXT", "ALIASES"], &listing["models"], |model| {
            let [name, architecture, format, context, aliases] =
                ["name", "architecture", "format", "context", "aliases"].map(|key| text(&model[key]));
            [name, bytes(&model["bytes"]), architecture, format, context, aliases]
        })
    })
}

pub async fn ps(client: &Client, out: Output) -> Result<()> {
    out.show(&client.get("/status").await?, |status| {
        let daemon = &status["daemon"];
        let ports: String = list(&daemon["listen"]).map(|address| format!(", http://{}", text(address))).collect();
        let [version, pid, waiting] = [&status["version"], &daemon["pid"], &status["waiting"]].map(text);
        let mut report = format!("Hearth {version}, process {pid}{ports}, {waiting} requests waiting\n");
        let troubles = [
            ("The configuration is refused, and the last good one is in force", &daemon["config_error"]),
            ("A restart is needed for", &daemon["needs_restart"]),
            ("Not loaded", &daemon["refused_plugins"]),
            ("The last load or step failed", &status["fault"]),
        ];
        for (what, detail) in troubles.map(|(what, detail)| (what, text(detail))) {
            report.extend((!detail.is_empty()).then(|| format!("{what}: {detail}\n")));
        }
        if status["models"][0].is_null() {
            return report + "No model is loaded.";
        }
        let heads = ["NAME", "RUNS ON", "GPU MEMORY", "CONTEXT", "TOKENS/S", "STATE"];
        report + "\n" + &table(heads, &status["models"], loaded)
    })
}

fn loaded(model: &Value) -> [String; 6] {
    let card = &model["placement"]["card"];
    let held: u64 = ["dense_bytes", "expert_bytes", "state_bytes"].iter().filter_map(|key| card[key].as_u64()).sum();
    let device = match model["placement"]["cpu_dense_bytes"].as_u64() {
        _ if card.is_null() => "CPU".into(),
        Some(0) => text(&card["name"]),
        _ => format!("{} and CPU", text(&card["name"])),
    };
    let left = |at| (SystemTime::UNIX_EPOCH + Duration::from_secs(at)).duration_since(SystemTime::now());
    let state = match model["expires"].as_u64() {
        _ if model["loading"] == true => "loading".into(),
        _ if model["running"] != 0 => format!("{} running", model["running"]),
        Some(at) => format!("unloads in {}", HumanDuration(left(at).unwrap_or_default())),
        None => "stays loaded".into(),
    };
    let speed = format!("{:.1}", model["write_rate"].as_f64().unwrap_or(0.0));
    [text(&model["name"]), device, bytes(&held.into()), text(&model["context"]), speed, state]
}

pub async fn rm(client: &Client, model: &str, out: Output) -> Result<()> {
    let done = client.post("/admin/remove", json!({"model": model})).await?;
    out.show(&done, |done| list(&done["files"]).map(|file| format!("Deleted {}\n", text(file))).collect())
}

pub async fn forecast(client: &Client, model: Option<String>, out: Output) -> Result<()> {
    out.show(&client.post("/admin/forecast", json!({"model": model})).await?, |forecast| text(&forecast["summary"]))
}

pub async fn load(client: &Client, model: Option<String>, keep_alive: Option<Period>, out: Output) -> Result<()> {
    if !out.json {
        note(&text(&client.post("/admin/forecast", json!({"model": model})).await?["summary"]));
    }
    let command = json!({"model": model, "keep_alive_seconds": keep_alive.map(|period| period.0.as_secs())});
    out.show(&client.post("/admin/load", command).await?, |done| format!("Loaded {}", text(&done["loaded"])))
}

pub async fn unload(client: &Client, model: Option<String>, out: Output) -> Result<()> {
    out.show(&client.post("/admin/unload", json!({"model": model})).await?, |done| match &*text(&done["unloaded"]) {
        "" => "There was nothing to unload.".into(),
        names => format!("Unloaded {names}"),
    })
}

pub async fn cache(client: &Client, out: Output) -> Result<()> {
    out.show(&client.get("/admin/cache").await?, |listing| {
        table(["MODEL", "CONVERSATIONS", "TOKENS", "GPU", "RAM", "DISK"], &listing["cache"], |entry| {
            let [model, conversations, tokens] = ["model", "conversations", "tokens"].map(|key| text(&entry[key]));
            let [gpu, ram, disk] = ["gpu_bytes", "ram_bytes", "disk_bytes"].map(|key| bytes(&entry[key]));
            [model, conversations, tokens, gpu, ram, disk]
        })
    })
}

pub async fn clear_cache(client: &Client, model: Option<String>, out: Output) -> Result<()> {
    out.show(&client.post("/admin/cache/clear", json!({"model": model})).await?, |done| {
        let tokens: u64 = list(&done["cleared"]).filter_map(|entry| entry["tokens"].as_u64()).sum();
        format!("Cleared {tokens} tokens")
    })
}
