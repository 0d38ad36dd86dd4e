//! `hearth config`: what is configured, and whether it is right.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::output::{self, Output, list, note, text};
use crate::config::{self, Source, folders};

/// What to do.
#[derive(Clone, Copy, clap::Subcommand)]
pub enum Action {
    /// Print every setting that has a value, with keys hidden
    Show,
    /// Say whether the daemon would accept the file
    Check,
    /// Print the file's path
    Path,
    /// Print a file with every setting, explained and commented out
    Default,
}

pub fn configure(source: &Source, action: Option<Action>, out: Output) -> Result<()> {
    let path = json!(source.path.to_string_lossy());
    let system = folders::system_config();
    if !source.required && system.parent().is_some_and(Path::exists) {
        note(&format!("This is about your own settings. For the service's, add --config {}", system.display()));
    }
    match action.unwrap_or(Action::Show) {
        Action::Show => {
            let config = source.load()?;
            let plain = toml::to_string(&config)?;
            out.show(&serde_json::to_value(config)?, |_| plain)
        }
        Action::Check => {
            let warnings = source.load()?.unknown_names();
            out.show(&json!({"path": path, "exists": source.path.exists(), "warnings": warnings}), |report| {
                list(&report["warnings"]).for_each(|warning| note(&format!("warning: {}", text(warning))));
                let verdict =
                    if report["exists"] == true { "is valid" } else { "does not exist, so the defaults apply" };
                format!("{} {verdict}", text(&path))
            })
        }
        Action::Path => out.show(&path, text),
        Action::Default => Ok(output::print(config::DEFAULT)?),
    }
}
