//! `hearth service`: the daemon as one user's systemd service, which needs no root.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::config::{Source, folders};

const UNITS: [(&str, &str); 2] = [
    ("hearth.service", include_str!("../../../../../packaging/systemd/user/hearth.service")),
    ("hearth.socket", include_str!("../../../../../packaging/systemd/user/hearth.socket")),
];

/// What to do.
#[derive(clap::Subcommand)]
pub enum Service {
    /// Start this program now and at each login, as your own systemd service
    Install,
    /// Stop that service and remove it; models and settings stay
    Remove,
}

impl Service {
    /// Gives what to tell the user.
    pub fn run(self, source: Source) -> Result<&'static str> {
        ensure!(source.arguments().is_empty(), "the service takes its settings from {}", folders::config().display());
        let (folder, names) = (folders::user_units(), UNITS.map(|(name, _)| name));
        // Before anything is changed, this shows that systemd is there.
        systemctl(&["daemon-reload"], &[])?;
        match self {
            Service::Install => {
                source.load()?;
                let program = env::current_exe()?.display().to_string().replace('%', "%%");
                for (name, text) in UNITS {
                    let text = text.replace("@PROGRAM@", &program);
                    let written = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), text));
                    written.with_context(|| format!("cannot write to {}", folder.display()))?;
                }
                systemctl(&["enable"], &names)?;
                systemctl(&["restart"], &names[..1])?;
                Ok("Hearth is running, and starts at each login. `loginctl enable-linger` starts it at boot instead.")
            }
            Service::Remove => {
                systemctl(&["disable", "--now"], &names)?;
                names.iter().try_for_each(|name| fs::remove_file(folder.join(name)))?;
                systemctl(&["daemon-reload"], &[])?;
                Ok("The service is removed. Models and settings are kept.")
            }
        }
    }
}

fn systemctl(action: &[&str], units: &[&str]) -> Result<()> {
    let status = Command::new("systemctl").arg("--user").args(action).args(units).status();
    let status = status.context("cannot run systemctl; without systemd, have your init system run `hearth serve`")?;
    ensure!(status.success(), "`systemctl --user {}` failed; see `journalctl --user -u 'hearth.*'`", action[0]);
    Ok(())
}
