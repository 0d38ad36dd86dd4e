//! Prints a file's graph and dialect as JSON, a line each: `describe MODEL.gguf [PLUGIN_FOLDER...]`.

use std::path::PathBuf;

use hearth_models::{Model, Plugins};

fn main() -> Result<(), String> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let (file, folders) = arguments.split_first().ok_or("usage: describe MODEL.gguf [PLUGIN_FOLDER...]")?;
    let model = Model::open("", file, &Plugins::load(folders)).map_err(|error| error.to_string())?;
    let lines = [serde_json::to_string(&model.graph), serde_json::to_string(&model.dialect)];
    lines.into_iter().try_for_each(|line| line.map(|line| println!("{line}")).map_err(|error| error.to_string()))
}
