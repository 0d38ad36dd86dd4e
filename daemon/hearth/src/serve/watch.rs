//! Notices changes to files and folders, also to those that do not exist yet or are replaced by renaming.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use notify::event::{AccessKind, AccessMode};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

/// Calls `changed` when one of `paths` has changed, or something directly in one that `matters`, for as long as the
/// result is kept. Start anew after a change, as it may have created or replaced a folder on the way to one of them.
pub fn watch(
    paths: &[PathBuf],
    matters: fn(&Path) -> bool,
    changed: impl Fn() + Send + 'static,
) -> notify::Result<RecommendedWatcher> {
    // A link can be pointed elsewhere, and what it points at can change.
    let targets = paths.iter().flat_map(|path| path.canonicalize());
    let paths: BTreeSet<_> = paths.iter().map(|path| with_real_parent(path)).chain(targets).collect();
    let above = paths.iter().filter_map(|path| path.ancestors().skip(1).find(|above| above.is_dir()));
    let folders =
        BTreeSet::from_iter(above.map(Path::to_owned).chain(paths.iter().filter(|path| path.is_dir()).cloned()));
    let concerns = move |event: &Event| {
        let inside = |touched: &Path| touched.parent().is_some_and(|folder| paths.contains(folder)) && matters(touched);
        let related = |touched: &PathBuf| inside(touched) || paths.iter().any(|path| path.starts_with(touched));
        let only_read = event.kind.is_access() && event.kind != EventKind::Access(AccessKind::Close(AccessMode::Write));
        event.need_rescan() || (event.paths.iter().any(related) && !only_read)
    };
    // The closing of a file where that is reported, and not each write to it.
    let kinds = EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME | EventKindMask::MODIFY_META;
    let written = if cfg!(target_os = "linux") { EventKindMask::ACCESS_CLOSE } else { EventKindMask::MODIFY_DATA };
    let mut watcher = RecommendedWatcher::new(
        move |event: notify::Result<Event>| {
            if event.is_ok_and(|event| concerns(&event)) {
                changed();
            }
        },
        notify::Config::default().with_event_kinds(kinds | written),
    )?;
    let attempts = folders.iter().map(|folder| (folder, watcher.watch(folder, RecursiveMode::NonRecursive)));
    if let Some((folder, error)) = attempts.filter_map(|(folder, outcome)| Some((folder, outcome.err()?))).last() {
        log::warn!("cannot watch {}, so changes there need SIGHUP: {error}", folder.display());
    }
    Ok(watcher)
}

/// The path as events will spell it.
fn with_real_parent(path: &Path) -> PathBuf {
    let real = |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?));
    path.ancestors().skip(1).find_map(real).unwrap_or(path.into())
}
