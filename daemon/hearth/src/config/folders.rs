//! Where things are by default, after the XDG Base Directory Specification.

use std::env;
use std::path::{Path, PathBuf};

/// The socket of a daemon that serves all users.
pub const SYSTEM_SOCKET: &str = "/run/hearth/hearth.sock";

pub fn config() -> PathBuf {
    under("XDG_CONFIG_HOME", ".config").join("hearth.toml")
}

pub fn models() -> PathBuf {
    under("XDG_DATA_HOME", ".local/share").join("models")
}

pub fn state() -> PathBuf {
    under("XDG_STATE_HOME", ".local/state")
}

pub fn socket() -> PathBuf {
    variable("XDG_RUNTIME_DIR").unwrap_or_else(state).join("hearth.sock")
}

pub fn plugins() -> PathBuf {
    models().with_file_name("plugins")
}

/// Makes a path absolute: `~` is the home folder, and a relative path starts at `base`.
pub fn resolve(path: &Path, base: &Path) -> PathBuf {
    path.strip_prefix("~").map_or_else(|_| base.join(path), |rest| home().join(rest))
}

fn under(name: &str, fallback: &str) -> PathBuf {
    variable(name).unwrap_or_else(|| home().join(fallback).join("hearth"))
}

/// The specification has relative values ignored.
fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(|base| Path::new(&base).join("hearth")).filter(|path| path.is_absolute())
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
