//! Finds a model's draft: the block in its own file, or else a file beside it.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_plugin::{Draft, Header, Meta, Op};

use crate::gguf::{shard_paths, split_name};
use crate::mapping::Stamp;
use crate::{Error, Gguf, Model, Plugins, Result};

/// A name with one of these words may be a draft's.
const MARKS: [&str; 2] = ["mtp", "assistant"];

/// The files that may be a model's drafts, the preferred first.
pub(crate) type Candidates = Vec<(PathBuf, Option<Stamp>)>;

impl Model {
    /// Adds its draft. One that does not fit is passed over with a warning, since the model answers the same without.
    pub(crate) fn drafted(mut self, plugins: &Plugins) -> Model {
        let warn = |error: &Error| log::warn!("{}: a draft is not used: {error}", self.name);
        if self.graph.draft.is_none() && has_block(self.gguf.header()) {
            self.graph.draft = self.draft_in(&self.gguf, plugins).inspect_err(warn).ok();
        }
        if self.graph.draft.is_some() {
            return self;
        }
        let candidates = candidates(self.gguf.path());
        let open = |path: &Path| -> Result<_> {
            let file = Gguf::open(path)?;
            is_draft(file.header()).then(|| Ok((self.draft_in(&file, plugins)?, file))).transpose()
        };
        let (draft, file) = candidates.iter().find_map(|(path, _)| open(path).inspect_err(warn).ok()?).unzip();
        let head = self.graph.ops.iter().rev().find_map(|op| match op {
            Op::Linear { weight, .. } => Some(&*weight.tensor),
            _ => None,
        });
        // A file that an older description shares had no candidates, and is no longer current if it has some now.
        if let Some(gguf) = Arc::get_mut(&mut self.gguf) {
            file.iter().for_each(|file| log::info!("{}: its draft is {}", self.name, file.path().display()));
            gguf.set_draft(file, head.unwrap_or_default(), candidates);
            self.graph.draft = draft;
        }
        self
    }

    fn draft_in(&self, file: &Gguf, plugins: &Plugins) -> Result<Draft> {
        let (ours, theirs) = (self.gguf.header(), file.header());
        let unfit = |reason: String| Error::bad_file(file.path(), reason);
        let [own, other] = [ours, theirs].map(|header| match header.metadata.get("tokenizer.ggml.tokens") {
            Some(Meta::List(tokens)) => &tokens[..],
            _ => &[],
        });
        // Releases of one model differ in the names of a few special tokens.
        if 100 * own.iter().zip(other).filter(|(own, other)| own != other).count() > own.len() {
            return Err(unfit("its vocabulary is not the model's".into()));
        }
        let draft = plugins.draft(ours, theirs).map_err(|error| unfit(error.to_string()))?;
        draft.ok_or_else(|| unfit("it holds no draft block for this model".into()))
    }
}

fn has_block(header: &Header) -> bool {
    header.tensors.keys().any(|name| name.contains("nextn."))
}

/// Whether a file holds a draft and no model.
pub(crate) fn is_draft(header: &Header) -> bool {
    let count = |key| header.get::<usize>(key).unwrap_or(0);
    let drafts = count("nextn_predict_layers");
    drafts > 0 && (drafts == count("block_count") || header.layer(0).names().is_empty())
}

/// The words of a file's name, in lower case.
fn words(name: &str) -> Vec<String> {
    name.split(['-', '.', ' ']).map(str::to_lowercase).collect()
}

fn begins_quant(word: &str) -> bool {
    let digits = word.trim_start_matches(char::is_alphabetic);
    word == "ud" || !digits.is_empty() && ["q", "iq", "f", "bf", "mxfp"].contains(&&word[..word.len() - digits.len()])
}

/// If `name` may be that of a draft for `model`, how many words they share. Up to its quant and without its marks, it
/// has to be the start of the model's.
pub(crate) fn kinship(name: &str, model: &str) -> Option<usize> {
    let is_mark = |word: &String| MARKS.contains(&&**word);
    let plain = |word: &String| !is_mark(word) && word != "shared";
    let (own, theirs) = (words(name), Vec::from_iter(words(model).into_iter().filter(plain)));
    let stem = Vec::from_iter(own.iter().take_while(|word| !begins_quant(word)).filter(|word| plain(word)).cloned());
    (name != model && own.iter().any(is_mark) && theirs.starts_with(&stem)).then_some(stem.len())
}

/// The files whose names fit the model at `path`: in its folder, or the one above if that is named for its quant, or in a
/// folder `MTP` in those. The closest name comes first, and then the smallest file, which guesses fastest.
pub(crate) fn candidates(path: &Path) -> Candidates {
    fn name_of(path: &Path) -> Option<&str> {
        Some(split_name(path.file_name()?.to_str()?)?.0)
    }
    let (Some(model), Some(own)) = (name_of(path), path.parent()) else { return vec![] };
    let is_quant = own.file_name().and_then(|name| name.to_str()).is_some_and(|name| model.ends_with(name));
    let folders = [Some(own), own.parent().filter(|_| is_quant)].into_iter().flatten();
    // A bare file name has an empty parent.
    let folders = folders.map(|folder| if folder == "" { Path::new(".") } else { folder });
    let entries = folders.flat_map(|folder| [folder.into(), folder.join("MTP")]).flat_map(fs::read_dir).flatten();
    let mut found = Vec::from_iter(entries.flatten().map(|entry| entry.path()).filter_map(|path| {
        let shared = kinship(name_of(&path)?, model)?;
        let is_first = shard_paths(&path).next()? == path;
        is_first.then(|| (Reverse(shared), Stamp::of(path.metadata()).ok(), path))
    }));
    found.sort_by_key(|(shared, stamp, path)| (*shared, stamp.map(|stamp| stamp.len), path.clone()));
    found.into_iter().map(|(_, stamp, path)| (path, stamp)).collect()
}

/// The drafts of the model at `path` that none of the `others` could use.
pub(crate) fn orphans(path: &Path, others: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut own = Vec::from_iter(candidates(path).into_iter().map(|(path, _)| path));
    own.retain(|path| Gguf::open(path).is_ok_and(|file| is_draft(file.header())));
    for other in Vec::from_iter(others.filter(|other| !own.is_empty() && other != path && !own.contains(other))) {
        let theirs = candidates(&other);
        own.retain(|path| theirs.iter().all(|(other, _)| other != path));
    }
    own
}

#[cfg(test)]
mod tests {
    use super::kinship;

    #[test]
    fn names_tell_whose_draft_a_file_may_be() {
        for (name, model, shared) in [
            ("mtp-big-4-26B-it-Q8_0", "big-4-26B-it-UD-Q4_K_M", Some(4)),
            ("mtp-big-4-26B-it", "Big-4-26b-it-qat.Q4_0", Some(4)),
            ("big-4-26B-it-Q8_0-MTP", "big-4-26B-it-IQ4_XS", Some(4)),
            ("big-4-26B-it-assistant.F16", "big-4-26B-it-IQ4_XS", Some(4)),
            ("mtp-Big3.8-Flash-shared-Q4_K_M", "Big3.8-Flash-UD-Q4_K_XL", Some(3)),
            ("mtp", "anything", Some(0)),
            ("mtp-big-4-26B-it-Q8_0", "big-4-31B-it-Q8_0", None),
            ("mtp-Big3.8-Flash", "Big3.6-Flash", None),
            ("big-4-Q8_0", "big-4-Q4_0", None),
            ("big-MTP-Q8_0", "big-MTP-Q8_0", None),
        ] {
            assert_eq!(kinship(name, model), shared, "{name} for {model}");
        }
    }
}
