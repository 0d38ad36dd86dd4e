//! Ways to name a model on the hub: `OWNER/REPO[:QUANT]` and the catalog's short names. And which quant they mean.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::{Error, Result};

/// For a repository outside the catalog: four bits, which lose little, then smaller ones in case those do not fit,
/// then whatever else there may be.
const USUAL_QUANTS: [&str; 14] = [
    "Q4_K_M", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q3_K_M", "Q3_K_S", "Q5_K_M", "Q6_K", "Q8_0", "Q2_K",
    "BF16", "F16",
];
/// Memory that a model should leave to the system, the context and the prompt cache.
const RESERVE: u64 = 4 << 30;

/// A model in the catalog.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recommended {
    /// A line about it.
    pub about: String,
    /// `OWNER/REPO`.
    pub repository: String,
    /// Its `general.architecture`, which a plugin must serve.
    pub architecture: String,
    /// The quants to choose from, the preferred first. Empty for a checkpoint that is imported.
    #[serde(default)]
    pub quants: Vec<String>,
}

/// The catalog, by short name.
pub fn catalog() -> &'static BTreeMap<String, Recommended> {
    static CATALOG: LazyLock<BTreeMap<String, Recommended>> =
        LazyLock::new(|| toml::from_str(include_str!("../../../config/catalog.toml")).expect("a test parses it"));
    &CATALOG
}

/// The memory of a PC, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// All RAM, within any limit on the process.
    pub ram: u64,
    /// What Hearth may use on the card; 0 without one.
    pub vram: u64,
}

/// A repository, and perhaps a quant in it.
pub(crate) struct Spec {
    pub owner: String,
    pub repo: String,
    pub quant: Option<String>,
    pub recommended: Option<&'static Recommended>,
}

impl Spec {
    pub fn parse(text: &str) -> Result<Spec> {
        let prefixes = ["https://huggingface.co/", "huggingface.co/", "hf.co/"];
        let bare = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text).trim_end_matches('/');
        let (name, quant) = bare.split_once(':').map_or((bare, None), |(name, quant)| (name, Some(quant)));
        let recommended = catalog().get(&name.to_lowercase());
        match recommended.map_or(name, |entry| &entry.repository).split_once('/') {
            Some((owner, repo)) if [owner, repo].into_iter().chain(quant).all(is_plain) => {
                Ok(Spec { owner: owner.into(), repo: repo.into(), quant: quant.map(Into::into), recommended })
            }
            _ => {
                let names = Vec::from_iter(catalog().keys().map(String::as_str)).join(", ");
                Err(Error::Pull(format!("{text:?} is neither OWNER/REPO[:QUANT] nor in the catalog ({names})")))
            }
        }
    }

    /// Of these model names, those that may be meant, as their positions, the preferred first.
    fn candidates(&self, names: &[&str]) -> Vec<usize> {
        let quants: Vec<&str> = match (&self.quant, self.recommended) {
            (Some(quant), _) => vec![quant],
            (_, Some(entry)) if !entry.quants.is_empty() => entry.quants.iter().map(String::as_str).collect(),
            _ if names.len() == 1 => return vec![0],
            _ => USUAL_QUANTS.into(),
        };
        // The shortest, so that Q4_K_M is not UD-Q4_K_M where there are both.
        let find = |quant| (0..names.len()).filter(|&i| has_quant(names[i], quant)).min_by_key(|&i| names[i].len());
        quants.into_iter().filter_map(find).collect()
    }

    /// Of a repository's models, given by name and size, the one to download and the reason.
    pub fn choose(&self, models: &[(&str, u64)], memory: Memory) -> Result<(usize, String)> {
        let names: Vec<_> = models.iter().map(|&(name, _)| name).collect();
        let candidates = self.candidates(&names);
        let Some(&smallest) = candidates.iter().min_by_key(|&&i| models[i].1) else {
            let wanted = self.quant.as_ref().map_or("usual quant".into(), |quant| format!("quant {quant}"));
            return Err(Error::Pull(format!("{self} has no {wanted}; add :QUANT for one of {}", names.join(", "))));
        };
        let reserve = RESERVE.min(memory.ram / 2);
        let room = (memory.ram + memory.vram).saturating_sub(reserve);
        let [ram, vram, kept] = [memory.ram, memory.vram, reserve].map(gigabytes);
        let pc = format!("{ram} of RAM and {vram} of GPU memory, less {kept} for the system and the context");
        let show = |i: usize| format!("{} ({})", names[i], gigabytes(models[i].1));
        Ok(match candidates.iter().find(|&&i| models[i].1 <= room) {
            Some(&best) if best == candidates[0] => (best, format!("{} fits in {pc}", show(best))),
            Some(&next) => (next, format!("{} fits in {pc}; {} does not", show(next), show(candidates[0]))),
            None => (smallest, format!("{} does not fit in {pc}, so parts will be read from disk", show(smallest))),
        })
    }

    /// Of the models on disk, the one that came from here, by the folder names of Hearth, LM Studio or Hugging Face.
    pub fn find_local<'m>(&self, models: &'m [(String, PathBuf)]) -> Option<&'m (String, PathBuf)> {
        let folders = [format!("/{self}/"), format!("/models--{}--{}/", self.owner, self.repo)];
        let folders = folders.map(|folder| folder.to_lowercase());
        let is_from_here = |(_, path): &&(String, PathBuf)| {
            let path = path.to_string_lossy().replace('\\', "/").to_lowercase();
            folders.iter().any(|folder| path.contains(folder))
        };
        let models: Vec<_> = models.iter().filter(is_from_here).collect();
        let names: Vec<_> = models.iter().map(|(name, _)| name.as_str()).collect();
        let any = self.quant.is_none().then_some(0);
        models.get(self.candidates(&names).first().copied().or(any)?).copied()
    }
}

impl std::fmt::Display for Spec {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.repo)
    }
}

/// Whether `name` is safe as one part of a path or URL on every system, and shows as it is in a terminal.
pub(crate) fn is_plain(name: &str) -> bool {
    let allowed = |c: u8| c.is_ascii_alphanumeric() || b"-_.+".contains(&c);
    (1..=200).contains(&name.len()) && name.bytes().all(allowed) && !name.starts_with('.')
}

/// Whether a GGUF of this name only accompanies a model: an image projector, a draft model or an importance matrix.
pub(crate) fn is_companion(name: &str) -> bool {
    let name = name.to_lowercase();
    let starts = ["mtp-", "eagle3-", "dflash-", "imatrix"];
    name.contains("mmproj") || name.ends_with(".imatrix") || starts.iter().any(|start| name.starts_with(start))
}

/// Whether `quant` is the end of `name` after a separator, or all of it.
fn has_quant(name: &str, quant: &str) -> bool {
    let name = name.to_lowercase();
    name.strip_suffix(&quant.to_lowercase()).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_']))
}

pub(crate) fn gigabytes(bytes: u64) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}
