//! Puts a file from elsewhere into a model folder, for a daemon that cannot read it where it is.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::gguf::{shard_paths, split_name};
use crate::{Error, Model, Plugins, Result};

/// Gives `folder` all shards of the model at `path` and of its draft file, and opens it there. The original stays. Blocks.
pub fn add(path: &Path, folder: &Path, plugins: &Plugins) -> Result<Model> {
    let split = path.file_name().and_then(|file| split_name(file.to_str()?));
    let (name, _) = split.ok_or_else(|| Error::bad_file(path, "a model's file name ends in .gguf"))?;
    let model = Model::open(name, path, plugins)?;
    let target = |shard: &Path| folder.join(shard.file_name().unwrap_or_default());
    if let Some(taken) = shard_paths(path).map(|shard| target(&shard)).find(|file| file.symlink_metadata().is_ok()) {
        return Err(Error::bad_file(&taken, "it is there already; `hearth rm` removes it"));
    }
    let draft = shard_paths(model.gguf.draft().path()).filter(|shard| target(shard).symlink_metadata().is_err());
    let shards = BTreeSet::from_iter(shard_paths(path).chain(draft));
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    // Hidden from the library until all shards are in, and removed with its contents upon a failure.
    let staging = tempfile::Builder::new().prefix(".add-").tempdir_in(folder).map_err(Error::io(folder))?;
    let staged = |shard: &Path| staging.path().join(shard.file_name().unwrap_or_default());
    for shard in &shards {
        link_or_copy(shard, &staged(shard)).map_err(Error::io(&target(shard)))?;
    }
    shards.iter().try_for_each(|shard| fs::rename(staged(shard), target(shard))).map_err(Error::io(folder))?;
    Model::open(name, target(path), plugins)
}

/// A hard link takes no space, but has the original's permissions, so it will do only where all may read that.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&from.metadata()?) & 0o044 == 0o044
        && fs::hard_link(from.canonicalize()?, to).is_ok()
    {
        return Ok(());
    }
    let mut copy = File::create_new(to)?;
    io::copy(&mut File::open(from)?, &mut copy)?;
    copy.sync_all()
}
