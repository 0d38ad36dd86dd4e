//! The command line.

mod bench;
mod client;
mod configure;
mod connect;
mod describe;
mod doctor;
mod manage;
mod output;
mod pull;
mod run;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use client::Client;
use output::Output;

use crate::config::{Period, Source};

/// Runs large mixture-of-experts models on one ordinary PC.
#[derive(Parser)]
#[command(name = "hearth", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    source: Source,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve {
        /// Stop when standard input ends
        #[arg(long, hide = true)]
        attached: bool,
    },
    #[command(flatten)]
    Remote(Remote),
    /// Show or check the configuration
    Config {
        #[command(subcommand)]
        action: Option<configure::Action>,
    },
    /// Report the hardware and plugins, and check every kernel against the reference
    Doctor,
    /// Measure a model's speed on this PC, by depth and by kind of work
    Bench(bench::Args),
    /// Run the daemon as a service
    #[command(subcommand, hide = cfg!(windows))]
    Service(crate::os::Service),
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// The commands that speak to a daemon.
#[derive(Subcommand)]
enum Remote {
    /// Chat with a model, or ask it one thing
    Run(run::Args),
    /// Download a model from Hugging Face, or with no name list the catalog
    Pull {
        /// OWNER/REPO[:QUANT], or a name in the catalog
        model: Option<String>,
    },
    /// Put a GGUF file into the daemon's model folder, as a hard link or else as a copy
    Add { file: PathBuf },
    /// List the models on this PC
    #[command(visible_alias = "list")]
    Ls,
    /// Show the daemon and its loaded models
    Ps,
    /// Delete a model's files and its prompt cache
    Rm { model: String },
    /// Load a model ahead of its first request
    Load {
        model: Option<String>,
        /// How long it stays loaded while idle, such as 2h or forever
        #[arg(long, value_name = "TIME")]
        keep_alive: Option<Period>,
        /// Only say what would go where, and whether it fits
        #[arg(long)]
        dry_run: bool,
    },
    /// Unload a model, or all, once running requests have ended
    Unload { model: Option<String> },
    /// List or clear the prompt cache
    Cache {
        #[command(subcommand)]
        action: Option<Cache>,
    },
    /// Print the settings that point a coding agent at Hearth
    Connect {
        agent: connect::Agent,
        /// By default the loaded one
        model: Option<String>,
    },
}

#[derive(Subcommand)]
enum Cache {
    /// List what is cached for each model
    Ls,
    /// Forget the conversations of a model, or of all
    Clear { model: Option<String> },
}

impl Cli {
    pub fn run(self) -> Result<()> {
        let (source, out) = (self.source, Output { json: self.json });
        match self.command {
            Command::Serve { attached } => crate::serve::serve(source, attached),
            Command::Config { action } => configure::configure(&source, action, out),
            Command::Doctor => doctor::doctor(&source.load()?, out),
            Command::Bench(args) => bench::bench(source.load()?, args, out),
            Command::Service(action) => action.run(source).map(output::note),
            Command::Completions { shell } => describe::completions(shell),
            Command::Manual { folder } => Ok(describe::manual(&folder)?),
            Command::Remote(command) => {
                let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
                let mut client = Client::new(&source);
                let result = runtime.block_on(ask_daemon(command, &mut client, &source, out));
                // Hangs up before the client waits for its daemon, which would else finish the reply first.
                drop(runtime);
                result
            }
        }
    }
}

async fn ask_daemon(command: Remote, client: &mut Client, source: &Source, out: Output) -> Result<()> {
    // These mean nothing to a daemon that ends with the command, and a pull needs none.
    use Remote::{Add, Load, Ps, Pull, Unload};
    if !matches!(command, Ps | Load { dry_run: false, .. } | Unload { .. } | Pull { .. } | Add { .. }) {
        client.ensure().await?;
    }
    match command {
        Remote::Run(mut args) => {
            args.model = pull::if_absent(client, source, args.model).await?;
            run::run(client, args, out).await
        }
        Remote::Pull { model: Some(model) } => pull::pull(client, source, &model, out).await,
        Remote::Pull { model: None } => pull::catalog(out),
        Remote::Add { file } => pull::add(client, source, &file, out).await,
        Remote::Ls => manage::ls(client, out).await,
        Remote::Ps => manage::ps(client, out).await,
        Remote::Rm { model } => manage::rm(client, &model, out).await,
        Remote::Load { model, dry_run: true, .. } => manage::forecast(client, model, out).await,
        Remote::Load { model, keep_alive, .. } => manage::load(client, model, keep_alive, out).await,
        Remote::Unload { model } => manage::unload(client, model, out).await,
        Remote::Cache { action: None | Some(Cache::Ls) } => manage::cache(client, out).await,
        Remote::Cache { action: Some(Cache::Clear { model }) } => manage::clear_cache(client, model, out).await,
        Remote::Connect { agent, model } => connect::connect(client, source, agent, model, out).await,
    }
}
