//! Claims what only one daemon may have: the state folder, the port and the local socket.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::config::{Config, Listen};
use crate::os::{self, Local};

/// The daemon's listening sockets.
pub struct Listeners {
    pub tcp: Vec<TcpListener>,
    pub local: Vec<Local>,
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
    os::keep_private();
    let mut claim = Claim { _lock: lock(config, attached)?, socket: None };
    let mut listeners = os::passed().map(|(tcp, local)| Listeners { tcp, local })?;
    if !listeners.tcp.is_empty() && config.listen != Listen::default() {
        log::warn!("`listen` has no effect, as systemd holds the port: change it in hearth.socket");
    }
    if let Some(address) = config.listen.0.filter(|_| listeners.tcp.is_empty()) {
        let advice = || format!("cannot listen on {address} (`--listen` chooses another address)");
        listeners.tcp.push(TcpListener::bind(address).with_context(advice)?);
    }
    if listeners.local.is_empty() {
        let advice = || format!("cannot listen on {} (`--socket` chooses another path)", config.socket.display());
        listeners.local.push(Local::bind(&config.socket).with_context(advice)?);
        claim.socket = cfg!(unix).then(|| config.socket.clone());
    }
    listeners.tcp.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
    Ok((listeners, claim))
}

fn lock(config: &Config, attached: bool) -> Result<File> {
    let (folder, path) = (config.state_dir.display(), config.state_dir.join("lock"));
    let file = fs::create_dir_all(&config.state_dir)
        .and_then(|()| File::options().create(true).write(true).truncate(false).open(&path));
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
