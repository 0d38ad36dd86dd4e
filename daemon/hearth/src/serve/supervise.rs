//! What passes between the daemon and whoever runs it: signals, systemd's notices and the watchdog.

use std::time::Duration;
use std::{io, thread};

use hearth_engine::Engine;
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};

use super::reload::Trigger;
use crate::config::{Config, Period};

/// Tells systemd, if it is listening.
pub fn tell(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        log::warn!("cannot notify the service manager: {error}");
    }
}

/// The ways to ask for a stop or a reload.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
    orphaned: mpsc::Receiver<()>,
}

impl Signals {
    pub fn new(attached: bool) -> io::Result<Self> {
        let (sender, orphaned) = mpsc::channel(1);
        if attached {
            thread::spawn(move || {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                sender.blocking_send(())
            });
        }
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
            orphaned,
        })
    }

    /// Waits until a stop is asked for, and meanwhile passes on requests to reload.
    pub async fn stop(&mut self, reload: &Trigger) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                Some(()) = self.orphaned.recv() => return,
                _ = self.hang_up.recv() => {
                    // `Type=notify-reload` wants to hear of both ends of a reload.
                    let now = NotifyState::monotonic_usec_now();
                    tell(&Vec::from_iter([NotifyState::Reloading].into_iter().chain(now)));
                    let _ = reload.pull().await;
                    tell(&[NotifyState::Ready]);
                }
            }
        }
    }
}

/// Feeds systemd's watchdog until the engine has hung, and then says so.
pub async fn stall(engine: &Engine, config: &watch::Receiver<Config>) -> String {
    let (watchdog, mut config) = (sd_notify::watchdog_enabled(), config.clone());
    loop {
        let limit: Period = config.borrow_and_update().stall_limit;
        let Some(left) = limit.0.checked_sub(engine.stalled()) else {
            return format!("the engine has made no progress for {limit} (`stall_limit`)");
        };
        if watchdog.is_some() {
            tell(&[NotifyState::Watchdog]);
        }
        let pause = left.max(Duration::from_millis(100)).min(watchdog.map_or(Duration::MAX, |period| period / 2));
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            Ok(()) = config.changed() => {}
        }
    }
}
