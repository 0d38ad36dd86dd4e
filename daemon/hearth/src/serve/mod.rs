//! `hearth serve`: starts the parts, serves until told to stop, then drains and saves.

mod listen;
mod reload;
mod supervise;
mod watch;

use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::serve::{Listener, ListenerExt};
use axum::{Extension, Router};
use hearth_api::LocalSocket;
use listen::Listeners;
use reload::Parts;
use supervise::Signals;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::config::{Config, Source};
use crate::logging;
use crate::os::{Notice, tell};

/// These threads only move bytes, and each one more would compete with the engine's workers.
const NETWORK_THREADS: usize = 2;

/// How long clients get to receive the last of their replies once the engine has stopped.
const FAREWELL: Duration = Duration::from_secs(2);

/// Runs the daemon. An `attached` one also stops when its standard input ends, as it does when its parent dies.
pub fn serve(source: Source, attached: bool) -> Result<()> {
    let config = source.load()?;
    logging::start(config.log_level);
    let (listeners, _claim) = listen::claim(&config, attached)?;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(NETWORK_THREADS).thread_name("hearth-http").enable_all().build()?;
    let result = runtime.block_on(run(source, config, listeners, attached));
    runtime.shutdown_background();
    result
}

async fn run(source: Source, config: Config, listeners: Listeners, attached: bool) -> Result<()> {
    let mut signals = Signals::new(attached)?;
    let addresses: Vec<_> = listeners.tcp.iter().map(|listener| listener.local_addr()).collect::<io::Result<_>>()?;
    let Parts { engine, router, config, reload } = reload::start(source, config, addresses)?;

    let mut servers = Servers::default();
    for listener in listeners.local {
        let (listener, name) = listener.start()?;
        servers.add(listener, router.clone().layer(Extension(LocalSocket)));
        log::info!("listening on {name}");
    }
    for listener in listeners.tcp {
        let address = listener.local_addr()?;
        servers.add(TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true))), router.clone());
        log::info!(address:%; "listening on http://{address}");
    }
    tell(Notice::Ready);

    let fault = tokio::select! {
        () = signals.stop(&reload) => None,
        cause = engine.lost() => Some(cause),
        cause = supervise::stall(&engine, &config) => Some(cause),
    };
    tell(Notice::Stopping);
    servers.closing.send_replace(());
    if let Some(fault) = fault {
        log::error!("{fault}");
        servers.finish().await;
        bail!("ending, so that the service manager can start a new process");
    }
    let grace = config.borrow().stop_grace;
    log::info!("stopping: running requests have {grace} to finish");
    tokio::select! {
        () = engine.stop(grace.0) => servers.finish().await,
        () = signals.stop(&reload) => bail!("told to stop again: ending without saving"),
        cause = supervise::stall(&engine, &config) => bail!(cause),
    }
    log::info!("stopped");
    Ok(())
}

#[derive(Default)]
struct Servers {
    tasks: JoinSet<io::Result<()>>,
    /// A message here ends the accepting of connections.
    closing: tokio::sync::watch::Sender<()>,
}

impl Servers {
    fn add(&mut self, listener: impl Listener<Addr: std::fmt::Debug>, router: Router) {
        let mut closing = self.closing.subscribe();
        let server = axum::serve(listener, router).with_graceful_shutdown(async move { _ = closing.changed().await });
        self.tasks.spawn(server.into_future());
    }

    async fn finish(self) {
        let _ = timeout(FAREWELL, self.tasks.join_all()).await;
    }
}
