//! The log: to the journal, with fields, when systemd has connected it, and else to standard error.

use std::io::{self, Write};
use std::time::SystemTime;

use log::{LevelFilter, Log, Metadata, Record};

use crate::config::Level;
use crate::terminal;

/// Starts logging. A panic is logged too, in place of being printed.
pub fn start(level: Level) {
    let logger = Logger {
        #[cfg(target_os = "linux")]
        journal: systemd_journal_logger::connected_to_journal()
            .then(|| systemd_journal_logger::JournalLog::new().ok())
            .flatten(),
    };
    log::set_logger(Box::leak(Box::new(logger))).expect("logging starts once");
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
    set_level(level);
}

pub fn set_level(level: Level) {
    log::set_max_level(match level {
        Level::Error => LevelFilter::Error,
        Level::Warn => LevelFilter::Warn,
        Level::Info => LevelFilter::Info,
        Level::Debug => LevelFilter::Debug,
    });
}

struct Logger {
    #[cfg(target_os = "linux")]
    journal: Option<systemd_journal_logger::JournalLog>,
}

impl Log for Logger {
    /// Libraries get to report trouble only.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("hearth") || metadata.level() <= log::Level::Warn
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        #[cfg(target_os = "linux")]
        if self.journal.as_ref().is_some_and(|journal| journal.journal_send(record).is_ok()) {
            return;
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let line = format!("{time} {:5} {}\n", record.level(), terminal::line(&record.args().to_string()));
        // A closed standard error is no reason to stop serving.
        let _ = io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}
