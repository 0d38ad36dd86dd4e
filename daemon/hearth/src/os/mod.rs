//! What differs between Unix and Windows: the local socket, signals and the service manager.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// What the daemon tells the service manager.
#[derive(Clone, Copy)]
pub enum Notice {
    Ready,
    Reloading,
    Alive,
    Stopping,
}

/// What a signal or the service manager asks of the daemon.
pub enum Order {
    Stop,
    Reload,
}
