//! Where things are by default, for this process and for the service that a package installs.

#[cfg_attr(unix, path = "xdg.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod platform;

use std::env;
use std::path::{Path, PathBuf};

pub use platform::*;

pub fn plugins() -> PathBuf {
    models().with_file_name("plugins")
}

pub fn system_models() -> PathBuf {
    system_data().join("models")
}

/// Makes a path absolute: `~` is the home folder, and a relative path starts at `base`.
pub fn resolve(path: &Path, base: &Path) -> PathBuf {
    path.strip_prefix("~").map_or_else(|_| base.join(path), |rest| home().join(rest))
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
