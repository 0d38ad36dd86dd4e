//! Unix: signals, permissions and systemd's notices.

mod service;
mod socket;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use sd_notify::NotifyState;
pub use sd_notify::watchdog_enabled as watchdog;
pub use service::Service;
pub use socket::{HOW_TO_JOIN, Local, Stream, connect, passed};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Notice, Order};

/// Tells systemd, if it is listening.
pub fn tell(notice: Notice) {
    let states = match notice {
        Notice::Ready => vec![NotifyState::Ready],
        Notice::Reloading => [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect(),
        Notice::Alive => vec![NotifyState::Watchdog],
        Notice::Stopping => vec![NotifyState::Stopping],
    };
    if let Err(error) = sd_notify::notify(&states) {
        log::warn!("cannot notify the service manager: {error}");
    }
}

/// The signals that the daemon heeds.
pub struct Orders {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Orders {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    pub async fn next(&mut self) -> Order {
        tokio::select! {
            _ = self.terminate.recv() => Order::Stop,
            _ = self.interrupt.recv() => Order::Stop,
            _ = self.hang_up.recv() => Order::Reload,
        }
    }
}

/// What the process creates from now on is for its own user alone.
pub fn keep_private() {
    set_umask(0o077);
}

/// Where `folder` is a group's, as the service's model folder is, so is what the process creates from now on.
pub fn share_like(folder: &Path) {
    const SHARED: u32 = 0o2020;
    if folder.metadata().is_ok_and(|folder| folder.mode() & SHARED == SHARED) {
        set_umask(0o002);
    }
}

fn set_umask(mask: libc::mode_t) {
    // SAFETY: umask only swaps a number.
    unsafe { libc::umask(mask) };
}

pub fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Keeps the terminal's Ctrl-C from the child.
pub fn detach(command: &mut Command) -> &mut Command {
    command.process_group(0)
}
