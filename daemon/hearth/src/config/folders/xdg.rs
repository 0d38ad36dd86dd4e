//! After the XDG Base Directory Specification. The service's unit points its variables at the system's folders.

use std::env;
use std::path::{Path, PathBuf};

use super::home;

/// The socket of a daemon that serves all users.
pub const SYSTEM_SOCKET: &str = "/run/hearth/hearth.sock";

pub fn system_data() -> PathBuf {
    "/var/lib/hearth".into()
}

pub fn system_config() -> PathBuf {
    "/etc/hearth/hearth.toml".into()
}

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

pub fn user_units() -> PathBuf {
    under("XDG_CONFIG_HOME", ".config").with_file_name("systemd").join("user")
}

fn under(name: &str, fallback: &str) -> PathBuf {
    variable(name).unwrap_or_else(|| home().join(fallback).join("hearth"))
}

/// The specification has relative values ignored.
fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(|base| Path::new(&base).join("hearth")).filter(|path| path.is_absolute())
}
