//! One folder holds all: the service's is under ProgramData, and a user's under the local AppData.

use std::env;
use std::path::PathBuf;

use crate::os::is_service;

/// The pipe of a daemon that serves all users.
pub const SYSTEM_SOCKET: &str = r"\\.\pipe\hearth";

pub fn system_data() -> PathBuf {
    PathBuf::from(env::var_os("ProgramData").unwrap_or(r"C:\ProgramData".into())).join("Hearth")
}

pub fn system_config() -> PathBuf {
    system_data().join("hearth.toml")
}

pub fn config() -> PathBuf {
    own().join("hearth.toml")
}

pub fn models() -> PathBuf {
    own().join("models")
}

pub fn state() -> PathBuf {
    own().join("state")
}

pub fn socket() -> PathBuf {
    let user = if is_service() { String::new() } else { format!("-{}", env::var("USERNAME").unwrap_or_default()) };
    format!("{SYSTEM_SOCKET}{user}").into()
}

fn own() -> PathBuf {
    let user = || env::var_os("LOCALAPPDATA").map_or_else(super::home, PathBuf::from).join("Hearth");
    if is_service() { system_data() } else { user() }
}
