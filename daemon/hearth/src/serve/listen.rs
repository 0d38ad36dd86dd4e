//! Claims what only one daemon may have: the state folder, the port and the local socket.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use listenfd::ListenFd;

use crate::config::Config;

/// The daemon's listening sockets, all non-blocking.
#[derive(Default)]
pub struct Listeners {
    pub tcp: Vec<TcpListener>,
    pub local: Vec<UnixListener>,
}

/// Keeps other daemons out of the state folder. When dropped, it removes the socket's file if this daemon made it.
pub struct Claim {
    _lock: File,
    socket: Option<PathBuf>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            let _ = fs::remove_file(socket);
        }
    }
}

/// Takes the sockets that systemd passed, and binds each kind of which it passed none. Call it before any thread
/// starts, as it changes the environment.
pub fn claim(config: &Config, attached: bool) -> Result<(Listeners, Claim)> {
    // Conversations end up in the daemon's files, and the socket gives full control: all are private from the start.
    // SAFETY: umask only swaps a number.
    unsafe { libc::umask(0o077) };
    let mut claim = Claim { _lock: lock(config, attached)?, socket: None };
    let mut listeners = passed()?;
    if let Some(address) = config.listen.0.filter(|_| listeners.tcp.is_empty()) {
        let advice = || format!("cannot listen on {address} (`--listen` chooses another address)");
        listeners.tcp.push(TcpListener::bind(address).with_context(advice)?);
    }
    if listeners.local.is_empty() {
        let advice = || format!("cannot listen on {} (`--socket` chooses another path)", config.socket.display());
        listeners.local.push(bind(&config.socket).with_context(advice)?);
        claim.socket = Some(config.socket.clone());
    }
    listeners.tcp.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
    listeners.local.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
    Ok((listeners, claim))
}

fn lock(config: &Config, attached: bool) -> Result<File> {
    let (folder, path) = (config.state_dir.display(), config.state_dir.join("lock"));
    let file =
        fs::create_dir_all(&config.state_dir).and_then(|()| File::options().create(true).append(true).open(&path));
    let mut file = file.with_context(|| format!("cannot use {folder} as the `state_dir`"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("a daemon is already running in {folder} ({})", fs::read_to_string(&path).unwrap_or_default())
        }
        locked => locked.with_context(|| format!("cannot lock {}", path.display()))?,
    }
    let socket = config.socket.display().to_string();
    let whose = if attached { "which a command such as `hearth run` started, and ends with it" } else { &socket };
    // The note only improves the message above, so a full disk does not stop the daemon.
    let _ = file.set_len(0).and_then(|()| write!(file, "process {}, {whose}", std::process::id()));
    Ok(file)
}

fn passed() -> Result<Listeners> {
    let (mut passed, mut listeners) = (ListenFd::from_env(), Listeners::default());
    for index in 0..passed.len() {
        match passed.take_tcp_listener(index) {
            Ok(listener) => listeners.tcp.extend(listener),
            Err(_) => listeners.local.extend(passed.take_unix_listener(index).context("use `ListenStream=` sockets")?),
        }
    }
    Ok(listeners)
}

fn bind(path: &Path) -> Result<UnixListener> {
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
    Ok(listener)
}
