//! The `hearth` program: the daemon, and the commands that speak to it.

mod cli;
mod config;
mod logging;
mod os;
mod serve;
mod terminal;

use std::io;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    #[cfg(windows)]
    os::use_fast_cores();
    let Err(error) = cli::Cli::parse().run() else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough, which is no failure.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("hearth: {}", terminal::lines(&format!("{error:#}")));
    ExitCode::FAILURE
}
