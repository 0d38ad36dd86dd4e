//! The named pipe that takes the Unix socket's place. It refuses other machines.

use std::fs::File;
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::IntoRawHandle;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
pub use tokio::net::windows::named_pipe::NamedPipeClient as Stream;
use tokio::net::windows::named_pipe::{NamedPipeServer, ServerOptions};
use tokio::time::sleep;
use windows_sys::Win32::Foundation::ERROR_PIPE_BUSY;
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_OVERLAPPED, FILE_GENERIC_READ, FILE_WRITE_DATA, SECURITY_IDENTIFICATION,
};

use super::access::Access;

/// For a user whom the system's daemon refuses.
pub const HOW_TO_JOIN: &str = "it is for administrators, and for users who are logged in at this PC";

/// Not `GENERIC_WRITE`, which on a pipe includes the right to serve it.
const USE: u32 = FILE_GENERIC_READ | FILE_WRITE_DATA;
const PAUSE: Duration = Duration::from_millis(10);

pub async fn connect(path: &Path) -> io::Result<Stream> {
    let mut options = File::options();
    // The server may learn who calls, but not act in their name.
    options.access_mode(USE).custom_flags(FILE_FLAG_OVERLAPPED).security_qos_flags(SECURITY_IDENTIFICATION);
    // The pipe is busy from one caller's arrival until the daemon has made the next instance.
    for _ in 0..500 {
        match options.open(path) {
            Err(error) if error.raw_os_error() == Some(ERROR_PIPE_BUSY as i32) => sleep(PAUSE).await,
            // SAFETY: the handle is given up by its only owner, and is open for overlapped use.
            pipe => return unsafe { Stream::from_raw_handle(pipe?.into_raw_handle()) },
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// A pipe's name. Only a runtime can create the pipe.
pub struct Local(PathBuf);

impl Local {
    pub fn bind(path: &Path) -> Result<Local> {
        anyhow::ensure!(path.starts_with(r"\\.\pipe\"), r"a pipe's name starts with \\.\pipe\");
        Ok(Local(path.into()))
    }

    /// Starts to listen, and gives the name too.
    pub fn start(self) -> Result<(Pipe, String)> {
        let name = self.0.display().to_string();
        let next = self.instance(true).with_context(|| format!("cannot listen on {name}; is a daemon running?"))?;
        Ok((Pipe { local: self, next }, name))
    }

    fn instance(&self, first: bool) -> io::Result<NamedPipeServer> {
        let users = if super::is_service() { format!("(A;;{USE:#x};;;IU)") } else { String::new() };
        // S-1-3-4 is the owner.
        let access = Access::parse(&format!("D:P(A;;GA;;;SY)(A;;GA;;;BA)(A;;GA;;;S-1-3-4){users}"))?;
        let (mut options, mut attributes) = (ServerOptions::new(), access.attributes());
        options.first_pipe_instance(first).reject_remote_clients(true);
        // SAFETY: the attributes and their descriptor outlive the call.
        unsafe { options.create_with_security_attributes_raw(&self.0, (&raw mut attributes).cast()) }
    }
}

/// Each caller takes an instance of the pipe, and one is always waiting.
pub struct Pipe {
    local: Local,
    next: NamedPipeServer,
}

impl axum::serve::Listener for Pipe {
    type Io = NamedPipeServer;
    type Addr = ();

    async fn accept(&mut self) -> (NamedPipeServer, ()) {
        loop {
            // A caller that has left already shows as the end of its stream.
            let _ = self.next.connect().await;
            match self.local.instance(false) {
                Ok(next) => return (std::mem::replace(&mut self.next, next), ()),
                Err(error) => log::error!("cannot accept on {}: {error}", self.local.0.display()),
            }
            sleep(100 * PAUSE).await;
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
