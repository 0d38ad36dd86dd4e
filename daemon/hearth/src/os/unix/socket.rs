//! The Unix socket, bound here or passed by systemd.

use std::net::TcpListener;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use listenfd::ListenFd;
pub use tokio::net::UnixStream as Stream;

/// For a user whom the system's daemon refuses.
pub const HOW_TO_JOIN: &str = "it is for the group `hearth`: run `sudo usermod -aG hearth $USER`, then log in again";

pub async fn connect(path: &Path) -> io::Result<Stream> {
    Stream::connect(path).await
}

/// A listening socket.
pub struct Local(UnixListener);

impl Local {
    pub fn bind(path: &Path) -> Result<Local> {
        if let Ok(existing) = fs::symlink_metadata(path) {
            ensure!(existing.file_type().is_socket(), "something that is not a socket is there");
            match UnixStream::connect(path) {
                // Left by a daemon that was killed.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
                Err(error) => bail!(error),
                Ok(_) => bail!("a daemon is already running there"),
            }
        }
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        Ok(Local(listener))
    }

    /// Hands it to the runtime, and gives its name too.
    pub fn start(self) -> Result<(tokio::net::UnixListener, String)> {
        let name = self.0.local_addr()?.as_pathname().unwrap_or("an abstract socket".as_ref()).display().to_string();
        self.0.set_nonblocking(true)?;
        Ok((tokio::net::UnixListener::from_std(self.0)?, name))
    }
}

/// The sockets that systemd passed. It changes the environment.
pub fn passed() -> Result<(Vec<TcpListener>, Vec<Local>)> {
    let (mut passed, mut tcp, mut local) = (ListenFd::from_env(), Vec::new(), Vec::new());
    for index in 0..passed.len() {
        match passed.take_tcp_listener(index) {
            Ok(listener) => tcp.extend(listener),
            Err(_) => local.extend(passed.take_unix_listener(index).context("use `ListenStream=` sockets")?.map(Local)),
        }
    }
    Ok((tcp, local))
}
