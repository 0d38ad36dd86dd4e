//! What passes between the daemon and whoever runs it: signals, notices and the watchdog.

use std::time::Duration;
use std::{io, thread};

use hearth_engine::Engine;
use tokio::sync::{mpsc, watch};

use super::reload::Trigger;
use crate::config::{Config, Period};
use crate::os::{self, Notice, Order, Orders, tell};

/// The ways to ask for a stop or a reload.
pub struct Signals {
    orders: Orders,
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
        Ok(Self { orders: Orders::new()?, orphaned })
    }

    /// Waits until a stop is asked for, and meanwhile passes on requests to reload.
    pub async fn stop(&mut self, reload: &Trigger) {
        loop {
            tokio::select! {
                order = self.orders.next() => if let Order::Stop = order { return },
                Some(()) = self.orphaned.recv() => return,
            }
            // `Type=notify-reload` wants to hear of both ends of a reload.
            tell(Notice::Reloading);
            let _ = reload.pull().await;
            tell(Notice::Ready);
        }
    }
}

/// Feeds systemd's watchdog until the engine has hung, and then says so, to its clients too.
pub async fn stall(engine: &Engine, config: &watch::Receiver<Config>) -> String {
    let (watchdog, mut config) = (os::watchdog(), config.clone());
    loop {
        let limit: Period = config.borrow_and_update().stall_limit;
        let Some(left) = limit.0.checked_sub(engine.stalled()) else {
            let cause = format!("the engine has made no progress for {limit} (`stall_limit`)");
            engine.give_up(cause.clone());
            return cause;
        };
        if watchdog.is_some() {
            tell(Notice::Alive);
        }
        let pause = left.max(Duration::from_millis(100)).min(watchdog.map_or(Duration::MAX, |period| period / 2));
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            Ok(()) = config.changed() => {}
        }
    }
}
