//! The check on a card's first use, so that a wrong driver, compiler or kernel is refused before it writes any text.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use hearth_quant::Check;

use super::Card;
use crate::runner::{Error, Result};

/// A trial's record is lines of text: this one at each start, and then `PASSED` or what failed.
const STARTED: &str = "started\n";
const PASSED: &str = "passed";
/// A fault on an AMD card aborts the process. So does a user, but hardly this often.
const MOST_STARTS: usize = 3;
/// A lack of room is no verdict on the card.
const ROOM: usize = 128 << 20;

/// Passes a card that computes right. The verdict is kept under `cache_dir` until the card, its driver, the compiler or
/// the kernels change.
pub fn admit(card: &Card, cache_dir: &Path) -> Result<()> {
    let (device, name) = (&card.device, &card.device.info().name);
    let record = cache_dir.join("kernels").join(format!("trial-1-{:032x}", device.fingerprint()?));
    let trial = || {
        log::info!("checking that {name} computes right, as this is its first use");
        [hearth_gpu::check::quick(device), super::check::quick(device)].concat()
    };
    if device.memory()?.free < ROOM {
        return Err(Error::Unfit(format!("other programs hold all the memory of {name}")));
    }
    let verdict = remembered(&record, || verdict(&trial())).unwrap_or_else(|error| {
        log::warn!("cannot keep {}: {error}", record.display());
        verdict(&trial())
    });
    if verdict == PASSED {
        return Ok(());
    }
    log::error!("{name} is refused, as it failed its check: {verdict}");
    Err(Error::Unfit(format!(
        "{name} failed its check. Please report the output of `hearth doctor`; to try again, delete {}",
        record.display()
    )))
}

fn verdict(checks: &[Check]) -> String {
    let failed = Vec::from_iter(checks.iter().filter(|check| !check.passed()).map(ToString::to_string));
    if failed.is_empty() { PASSED.into() } else { failed.join("; ") }
}

/// The verdict in `record`, or else that of `trial`. Processes that share the record take turns.
fn remembered(record: &Path, trial: impl FnOnce() -> String) -> io::Result<String> {
    fs::create_dir_all(record.parent().expect("it lies in a folder"))?;
    let (mut file, mut text) = (File::options().read(true).append(true).create(true).open(record)?, String::new());
    file.lock()?;
    file.read_to_string(&mut text)?;
    match text.trim_start_matches(STARTED) {
        "" if text.len() >= MOST_STARTS * STARTED.len() => Ok(format!("the process ended in it {MOST_STARTS} times")),
        "" => {
            file.write_all(STARTED.as_bytes())?;
            let verdict = trial();
            file.write_all(verdict.as_bytes()).map(|()| verdict)
        }
        verdict => Ok(verdict.into()),
    }
}

#[cfg(test)]
mod tests {
    use hearth_gpu::{Device, Emulation, Options};

    use super::*;
    use crate::MachineOptions;

    #[test]
    fn a_verdict_is_kept_and_so_is_a_trial_that_never_ends() {
        let folder = tempfile::tempdir().unwrap();
        let [right, wrong, fatal] = ["right", "wrong", "fatal"].map(|name| folder.path().join(name));
        for (record, got) in [(&right, 2.0), (&wrong, -2.0)] {
            let first = remembered(record, || verdict(&[Check::compare("sum", &[got, 1.0], &[2.0, 1.0])])).unwrap();
            assert_eq!((first == PASSED, first.contains("sum")), (got > 0.0, got < 0.0));
            assert_eq!(remembered(record, || unreachable!()).unwrap(), first);
        }
        for _ in 0..MOST_STARTS {
            assert!(std::panic::catch_unwind(|| remembered(&fatal, || panic!("the card faults"))).is_err());
        }
        assert_eq!(remembered(&fatal, || unreachable!()).unwrap(), "the process ended in it 3 times");
    }

    #[test]
    #[ignore = "slow"]
    fn a_card_is_refused_once_its_kernels_are_wrong() {
        let folder = tempfile::tempdir().unwrap();
        let (options, kernels) =
            (Options { cache_dir: folder.path().into(), nvrtc: None }, folder.path().join("kernels"));
        let admitted = || {
            let device = Device::emulated(Emulation::default(), &options);
            admit(&Card::new(&device, &MachineOptions::default()).unwrap(), folder.path())
                .map(|()| device.sources().len())
        };
        assert!(admitted().unwrap() > 10);
        assert_eq!(admitted().unwrap(), 0, "a later start loads no kernel");

        // As if the compiler had gone wrong: one kernel's code takes the place of another's.
        let files = |start: &str| {
            let entries = fs::read_dir(&kernels).unwrap().flatten();
            Vec::from_iter(
                entries
                    .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
                    .map(|entry| entry.path()),
            )
        };
        let products = files("products");
        products[1..].iter().for_each(|file| _ = fs::copy(&products[0], file).unwrap());
        fs::remove_file(&files("trial")[0]).unwrap();
        for _ in 0..2 {
            assert!(admitted().unwrap_err().to_string().contains("Emulator failed its check"));
        }
    }
}
