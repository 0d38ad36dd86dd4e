//! One folder holds all: the service's is under ProgramData, and a user's under the local AppData.

use std::env;
use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::PathBuf;
use std::ptr::null_mut;

use crate::os::is_service;

/// The pipe of a daemon that serves all users.
pub const SYSTEM_SOCKET: &str = r"\\.\pipe\hearth";

#[link(name = "shell32")]
unsafe extern "system" {
    fn SHGetFolderPathW(window: *mut c_void, folder: i32, token: *mut c_void, flags: u32, path: &mut [u16; 260])
    -> i32;
}

/// Asked of the system, since a service's environment may name another folder than the installer's does.
pub fn system_data() -> PathBuf {
    const CSIDL_COMMON_APPDATA: i32 = 0x23;
    let mut path = [0; 260];
    // SAFETY: the buffer has the `MAX_PATH` units that the call may write, and neither handle is needed.
    let found = unsafe { SHGetFolderPathW(null_mut(), CSIDL_COMMON_APPDATA, null_mut(), 0, &mut path) } == 0;
    let path = path.split(|&unit| unit == 0).next().filter(|_| found);
    PathBuf::from(path.map_or(r"C:\ProgramData".into(), OsString::from_wide)).join("Hearth")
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
