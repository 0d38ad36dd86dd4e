//! Windows: console events, power throttling, and stand-ins for what only Unix needs. Files take their folder's access list.

mod access;
mod home;
mod pipe;
mod service;

use std::net::TcpListener;
use std::os::windows::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use anyhow::Result;
pub use pipe::{HOW_TO_JOIN, Local, Stream, connect};
pub use service::{Service, is_service, tell};
use tokio::signal::windows::{CtrlC, CtrlClose, ctrl_c, ctrl_close};
use windows_sys::Win32::System::Threading::{
    CREATE_NEW_PROCESS_GROUP, GetCurrentProcess, PROCESS_POWER_THROTTLING_CURRENT_VERSION,
    PROCESS_POWER_THROTTLING_EXECUTION_SPEED, PROCESS_POWER_THROTTLING_STATE, ProcessPowerThrottling,
    SetProcessInformation,
};

use super::Order;

/// What the console and the service manager ask for.
pub struct Orders(CtrlC, CtrlClose);

impl Orders {
    pub fn new() -> io::Result<Self> {
        Ok(Self(ctrl_c()?, ctrl_close()?))
    }

    pub async fn next(&mut self) -> Order {
        tokio::select! {
            _ = self.0.recv() => Order::Stop,
            _ = self.1.recv() => Order::Stop,
            () = service::STOP.notified() => Order::Stop,
            () = service::RELOAD.notified() => Order::Reload,
        }
    }
}

pub fn watchdog() -> Option<Duration> {
    None
}

pub fn passed() -> Result<(Vec<TcpListener>, Vec<Local>)> {
    Ok(Default::default())
}

pub fn keep_private() {}

pub fn share_like(_folder: &Path) {}

pub fn create_private(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)
}

/// Windows may else confine a process whose window is not in front to efficiency cores and low clocks.
pub fn use_fast_cores() {
    let state = PROCESS_POWER_THROTTLING_STATE {
        Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let (state, size) = ((&raw const state).cast(), size_of_val(&state) as u32);
    // SAFETY: the call is told the structure's size.
    unsafe { SetProcessInformation(GetCurrentProcess(), ProcessPowerThrottling, state, size) };
}

/// Keeps the terminal's Ctrl-C from the child.
pub fn detach(command: &mut Command) -> &mut Command {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP)
}
