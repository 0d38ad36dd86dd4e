//! The service's folder under ProgramData.
//!
//! Any user may create that folder before the installer does, and fill it with a plugin or settings for the service to
//! obey. So one that is not the administrators' own is never adopted.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use std::{fs, iter};

use anyhow::{Context, Result, ensure};

use super::access::{Access, Custody};
use crate::config::{self, folders};

/// Who besides administrators may read (FR), or change (0x1301bf), what is in a folder. Left to itself, ProgramData lets
/// every user read conversations and add files.
const READERS: &str = "(A;OICI;FRFX;;;LS)(A;OICI;FRFX;;;IU)";
const INSIDE: [(&str, &str); 4] = [
    ("plugins", READERS),
    ("models", "(A;OICI;0x1301bf;;;LS)(A;OICI;0x1301bf;;;IU)"),
    ("state", "(A;OICI;0x1301bf;;;LS)"),
    ("logs", "(A;OICI;0x1301bf;;;LS)(A;OICI;FRFX;;;IU)"),
];

pub fn log_file() -> PathBuf {
    folders::system_data().join("logs").join("hearth.log")
}

/// Fails unless the service may obey what is in the folder, which a user may have made anew since the install.
pub fn check() -> Result<()> {
    let home = folders::system_data();
    ensure!(is_trusted(&home), "{} is not the installer's; run `hearth service prepare`", home.display());
    Ok(())
}

/// Makes the folders and the default settings, and keeps those of an earlier install.
pub fn prepare() -> Result<()> {
    let home = folders::system_data();
    let aside = home.with_extension(format!("untrusted-{}", UNIX_EPOCH.elapsed()?.as_secs()));
    let found = home.symlink_metadata().is_ok();
    let kept = found && is_trusted(&home);
    if found && !kept {
        fs::rename(&home, &aside).with_context(|| format!("cannot move {} out of the way", home.display()))?;
    }
    let inside = INSIDE.map(|(name, others)| (home.join(name), others));
    for (folder, others) in iter::once((home.clone(), READERS)).chain(inside) {
        let access = Access::parse(&format!("O:BAD:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA){others}"))?;
        // A folder that has appeared since the look above is a user's.
        let made = match access.create(&folder) {
            Err(error) if kept && error.kind() == ErrorKind::AlreadyExists => access.apply(&folder),
            made => made,
        };
        made.with_context(|| format!("cannot prepare {}", folder.display()))?;
    }
    if found && !kept {
        let (home, aside) = (home.display(), aside.display());
        fs::write(log_file(), format!("{home} held files of other users than administrators, and is now {aside}\n"))?;
    }
    if !folders::system_config().exists() {
        let ours = config::DEFAULT.replace("~/.local/share/hearth/", "").replace("~/.local/state/hearth", "state");
        let ours = ours.replace("\"/run/user/1000/hearth/hearth.sock\"", r"'\\.\pipe\hearth'");
        fs::write(folders::system_config(), ours)?;
    }
    Ok(())
}

/// Whether only administrators have had a hand in it. A folder of theirs that still has ProgramData's access list is
/// open to all, so there the same must hold for all that is in it.
fn is_trusted(path: &Path) -> bool {
    let judge = || {
        let kind = path.symlink_metadata()?.file_type();
        io::Result::Ok(match Custody::of(path)? {
            _ if kind.is_symlink() => false,
            Custody::Foreign => false,
            Custody::Inherited if kind.is_dir() => {
                fs::read_dir(path)?.all(|entry| entry.is_ok_and(|entry| is_trusted(&entry.path())))
            }
            Custody::Inherited | Custody::Protected => true,
        })
    };
    judge().unwrap_or(false)
}
