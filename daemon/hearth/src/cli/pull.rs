//! `hearth pull`: downloads with a progress bar, into the folder that the daemon serves.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use hearth_engine::Hardware;
use hearth_models::{Hub, Model, Plugins, Progress, Pull};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use super::client::Client;
use super::output::{Output, note, table, text};
use crate::config::Source;
use crate::terminal;

const BAR: &str = "{wide_msg} {bar:24} {bytes:>10} / {total_bytes:<10} {bytes_per_sec:>12} {eta:>4}";

pub fn catalog(out: Output) -> Result<()> {
    let entries = hearth_models::catalog().iter();
    let entries =
        entries.map(|(name, entry)| json!({"name": name, "repository": entry.repository, "about": entry.about}));
    out.show(&entries.collect::<Value>(), |entries| {
        table(["NAME", "ABOUT"], entries, |entry| [text(&entry["name"]), text(&entry["about"])])
            + "\nGet one with `hearth pull NAME`, or any other with `hearth pull OWNER/REPO[:QUANT]`."
    })
}

pub async fn pull(client: &Client, source: &Source, wanted: &str, out: Output) -> Result<()> {
    let model = fetch(client, source, wanted).await?;
    out.show(&json!({"name": model.name, "path": model.gguf.path().to_string_lossy()}), |pulled| {
        format!("Pulled {}\nTry it with: hearth run {}", text(&pulled["path"]), text(&pulled["name"]))
    })
}

/// The name to ask the daemon for. A repository or a catalog entry that it lacks is pulled first.
pub async fn if_absent(client: &Client, source: &Source, wanted: Option<String>) -> Result<Option<String>> {
    let pullable = |name: &&str| name.contains('/') || hearth_models::catalog().contains_key(*name);
    let Some(repository) = wanted.as_deref().filter(pullable) else { return Ok(wanted) };
    if client.post("/admin/show", json!({"model": repository})).await.is_ok() {
        return Ok(wanted);
    }
    Ok(Some(fetch(client, source, repository).await?.name))
}

async fn fetch(client: &Client, source: &Source, wanted: &str) -> Result<Model> {
    let config = source.load()?;
    // The daemon's flags may have named another folder than the file does.
    let status = if client.is_running().await? { client.get("/status").await? } else { Value::Null };
    let folder = status["daemon"]["models_dir"][0].as_str().map_or(config.models_dir.0[0].clone(), PathBuf::from);
    let plugins = Plugins::load(&config.plugin_dir.0);
    // Opening a card may fetch its compiler, and logs that.
    crate::logging::start(config.log_level);
    let memory = Hardware::probe(&config.engine()).memory;
    let options = Pull { hub: Hub::from_env(), folder: &folder, plugins: &plugins, memory };

    let style = ProgressStyle::with_template(BAR)?.progress_chars("━╸ ");
    let mut bar: Option<ProgressBar> = None;
    Ok(hearth_models::pull(wanted, &options, &mut |progress| {
        let (verb, file, done, total) = match progress {
            Progress::Note(line) => {
                bar = None;
                return note(line);
            }
            Progress::Verify { file, done, total } => ("Checking", file, done, total),
            Progress::Download { file, done, total } => ("Downloading", file, done, total),
            Progress::Import { file, done, total } => ("Writing", file, done, total),
        };
        let task = terminal::line(&format!("{verb} {file}"));
        bar.take_if(|bar| bar.message() != task);
        let start = || {
            if !io::stderr().is_terminal() {
                note(&task);
            }
            let bar = ProgressBar::new(total).with_style(style.clone()).with_position(done);
            bar.with_message(task.clone()).with_finish(ProgressFinish::Abandon)
        };
        bar.get_or_insert_with(start).set_position(done);
    })?)
}
