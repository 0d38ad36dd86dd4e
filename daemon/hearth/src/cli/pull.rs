//! `hearth pull` and `hearth add`: they fill the folder that the daemon serves, with the rights of who runs them.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hearth_engine::Hardware;
use hearth_models::{Hub, Model, Progress, Pull};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use super::client::Client;
use super::output::{Output, note, table, text};
use crate::config::{Config, Source};
use crate::{os, terminal};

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
    announce("Pulled", &fetch(client, source, wanted).await?, out)
}

pub async fn add(client: &Client, source: &Source, file: &Path, out: Output) -> Result<()> {
    let config = source.load()?;
    let folder = folder(client, &config).await?;
    note(&format!("Linking the model into {}, or else copying it", folder.display()));
    announce("Added", &hearth_models::add(file, &folder, &config.plugins())?, out)
}

fn announce(verb: &str, model: &Model, out: Output) -> Result<()> {
    out.show(&json!({"name": model.name, "path": model.gguf.path().to_string_lossy()}), |model| {
        format!("{verb} {}\nTry it with: hearth run {}", text(&model["path"]), text(&model["name"]))
    })
}

/// The daemon's first folder, which its flags or its own file may have named. What is put there gets its group.
async fn folder(client: &Client, config: &Config) -> Result<PathBuf> {
    let status = if client.is_running().await? { client.get("/status").await? } else { Value::Null };
    let folder = status["daemon"]["models_dir"][0].as_str().map_or(config.models_dir.0[0].clone(), PathBuf::from);
    os::share_like(&folder);
    Ok(folder)
}

/// The name to ask the daemon for. A repository or a catalog entry that it lacks is pulled first.
pub async fn if_absent(client: &Client, source: &Source, wanted: Option<String>) -> Result<Option<String>> {
    let is_file = wanted.as_deref().is_some_and(|name| name.ends_with(".gguf") && Path::new(name).is_file());
    ensure!(!is_file, "that is a file, and the daemon serves its own folders: `hearth add FILE` puts it there");
    let pullable = |name: &&str| name.contains('/') || hearth_models::catalog().contains_key(*name);
    let Some(repository) = wanted.as_deref().filter(pullable) else { return Ok(wanted) };
    if client.post("/admin/show", json!({"model": repository})).await.is_ok() {
        return Ok(wanted);
    }
    Ok(Some(fetch(client, source, repository).await?.name))
}

async fn fetch(client: &Client, source: &Source, wanted: &str) -> Result<Model> {
    let config = source.load()?;
    let (folder, plugins) = (folder(client, &config).await?, config.plugins());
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
