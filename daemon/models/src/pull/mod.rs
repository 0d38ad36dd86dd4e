//! Fetches a model from Hugging Face into `FOLDER/OWNER/REPO/`.

mod download;
mod hub;
mod wheel;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use hearth_plugin::Meta;

use download::Origin;
pub use hub::Hub;
use hub::{Remote, Repository};
pub use wheel::Wheel;

use crate::draft::kinship;
use crate::gguf::{preview, split_name};
use crate::import::{self, Conversion};
use crate::spec::{Spec, gigabytes, is_companion};
use crate::{Error, Gguf, Memory, Model, Plugins, Result};

/// In an imported file: the checksums of the checkpoint, by which a second pull knows that it is done.
const SOURCE_KEY: &str = "hearth.source_checksums";

/// Bytes that hold the header of any published model.
const PREVIEW: u64 = 24 << 20;

/// Where [`pull`] fetches from and to.
pub struct Pull<'a> {
    /// The server.
    pub hub: Hub,
    /// A model folder. It is made if need be.
    pub folder: &'a Path,
    /// They import checkpoints, and check the result.
    pub plugins: &'a Plugins,
    /// It decides the quant, where none is named.
    pub memory: Memory,
}

/// What [`pull`] reports on its way.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "`done` and `total` are bytes")]
pub enum Progress<'a> {
    /// A line for the user, such as which quant was chosen and why.
    Note(&'a str),
    /// Bytes that were on disk already are being checked.
    Verify { file: &'a str, done: u64, total: u64 },
    /// A file is arriving.
    Download { file: &'a str, done: u64, total: u64 },
    /// A checkpoint is being written as this GGUF file.
    Import { file: &'a str, done: u64, total: u64 },
}

/// Fetches `OWNER/REPO[:QUANT]` or a catalog name, and opens it. Blocks.
///
/// A file gets its name only once its checksum is right, and an interrupted pull resumes. A repository without GGUF
/// files is imported as Q8_0, if a plugin offers that.
pub fn pull(wanted: &str, options: &Pull, progress: &mut dyn FnMut(Progress)) -> Result<Model> {
    let spec = Spec::parse(wanted)?;
    if let Some(entry) = spec.recommended {
        options.plugins.serving(&entry.architecture)?;
    }
    let repository = options.hub.repository(&spec)?;
    let folder = options.folder.join(&spec.owner).join(&spec.repo);
    fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
    let lock_path = folder.join(".lock");
    let lock = File::create(&lock_path).map_err(Error::io(&lock_path))?;
    if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
        return Err(Error::Pull(format!("{spec} is being pulled by another process")));
    }

    // By folder too, since some repositories use one file name in several.
    let mut models = BTreeMap::<_, Vec<&Remote>>::new();
    for file in &repository.files {
        if let Some((name, count)) = split_name(file.name()).filter(|(name, _)| !is_companion(name)) {
            models.entry((name, file.path.strip_suffix(file.name()), count)).or_default().push(file);
        }
    }
    models.retain(|(.., count), shards| count.unwrap_or(1) == shards.len());
    if models.is_empty() {
        let name = format!("{}-Q8_0", spec.repo);
        let path = folder.join(format!("{name}.gguf"));
        pull_checkpoint(&spec, &repository, &path, options.plugins, progress)?;
        return Model::open(&name, path, options.plugins);
    }
    let sizes: Vec<_> = models.iter().map(|(&(name, ..), shards)| (name, total_size(shards))).collect();
    let (index, reason) = spec.choose(&sizes, options.memory)?;
    progress(Progress::Note(&reason));
    let shards = models.values().nth(index).expect("one of the models was chosen");
    shards.iter().try_for_each(|shard| check_start(&repository, shard, options.plugins))?;
    download::all(&repository, shards, &folder, 0, progress)?;
    let open = || Model::open(sizes[index].0, folder.join(shards[0].name()), options.plugins);
    let model = open()?;
    let Some(draft) = draft_for(&model, &repository) else { return Ok(model) };
    if let Err(error) = download::all(&repository, &[draft], &folder, 0, progress) {
        progress(Progress::Note(&format!("the model works without its draft file, but more slowly: {error}")));
    }
    open()
}

/// The repository's draft file for a model that has no draft yet: the smallest in 8 bits, or else of all.
fn draft_for<'r>(model: &Model, repository: &'r Repository) -> Option<&'r Remote> {
    let fits = |(name, shards): (&str, Option<_>)| {
        is_companion(name) && shards.is_none() && kinship(name, &model.name).is_some()
    };
    let files = repository.files.iter().filter(|file| split_name(file.name()).is_some_and(fits));
    files.min_by_key(|file| (!file.name().contains("Q8_0"), file.size)).filter(|_| model.graph.draft.is_none())
}

/// Refuses an unknown architecture or quant type before a long download rather than after it. What cannot be told from
/// the start of the file, or goes wrong in fetching that, is left to the download.
fn check_start(repository: &Repository, file: &Remote, plugins: &Plugins) -> Result<()> {
    let mut start = Vec::new();
    if file.size > 8 * PREVIEW
        && let Ok(response) = repository.open(file, 0)
    {
        let _ = response.into_body().into_reader().take(PREVIEW).read_to_end(&mut start);
    }
    if start.len() as u64 == PREVIEW
        && let Some(metadata) = preview(&start).map_err(|reason| Error::bad_file(file.path.as_ref(), reason))?
        && let Some(Meta::Text(architecture)) = metadata.get("general.architecture")
    {
        plugins.serving(architecture)?;
    }
    Ok(())
}

fn pull_checkpoint(
    spec: &Spec,
    repository: &Repository,
    path: &Path,
    plugins: &Plugins,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let named = |keep: fn(&str) -> bool| Vec::from_iter(repository.files.iter().filter(|file| keep(&file.path)));
    let weights = named(|path| path.starts_with("model") && path.ends_with(".safetensors") && !path.contains('/'));
    let settings = named(|path| import::SETTINGS.contains(&path));
    if weights.is_empty() {
        return Err(Error::Pull(format!("{spec} has neither GGUF nor safetensors files")));
    }
    if let Some(quant) = spec.quant.as_ref().filter(|quant| !quant.eq_ignore_ascii_case("Q8_0")) {
        return Err(Error::Pull(format!("{spec} has no GGUF files, and can be imported only as Q8_0, not {quant}")));
    }
    let source = Meta::List(weights.iter().chain(&settings).map(|file| Meta::Text(file.checksum().into())).collect());
    if Gguf::open(path).is_ok_and(|gguf| gguf.header().metadata.get(SOURCE_KEY) == Some(&source)) {
        progress(Progress::Note(&format!("{spec} is imported already, and has not changed")));
        return Ok(());
    }

    // Hidden, so that the library does not search it.
    let staging = path.with_file_name(".checkpoint");
    fs::create_dir_all(&staging).map_err(Error::io(&staging))?;
    download::all(repository, &settings, &staging, 0, &mut |_| {})?;
    let Some(mut conversion) = Conversion::plan(&staging, plugins)? else {
        fs::remove_dir_all(&staging).map_err(Error::io(&staging))?;
        return Err(Error::Pull(format!("{spec} has no GGUF files and no plugin imports it; pull a GGUF copy of it")));
    };
    conversion.metadata().insert(SOURCE_KEY.into(), source);
    conversion.metadata().insert("general.name".into(), Meta::Text(spec.repo.clone()));
    let size = total_size(&weights);
    progress(Progress::Note(&format!("{spec} has no GGUF files: importing its {} as Q8_0", gigabytes(size))));
    // Q8_0 takes 17 bytes for the 32 of 16-bit weights.
    download::all(repository, &weights, &staging, size / 5 * 3, progress)?;

    let weights: Vec<PathBuf> = weights.iter().map(|file| staging.join(file.name())).collect();
    let (part, file) = (staging.join("import.part"), path.file_name().unwrap_or_default().to_string_lossy());
    conversion.write(&weights, &part, &mut |done, total| progress(Progress::Import { file: &file, done, total }))?;
    fs::rename(&part, path).and_then(|()| fs::remove_dir_all(&staging)).map_err(Error::io(path))
}

fn total_size(files: &[&Remote]) -> u64 {
    files.iter().fold(0, |all, file| all.saturating_add(file.size))
}
