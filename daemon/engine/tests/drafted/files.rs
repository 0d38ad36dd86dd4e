//! The fixtures that have drafts, in folders of their own.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use hearth_models::{Gguf, Model, Plugins};
use hearth_plugin::Meta;
use tempfile::TempDir;

/// A model, and perhaps a draft file beside it.
pub struct Files(TempDir);

impl Files {
    /// As the converter wrote them.
    pub fn of(name: &str) -> Files {
        let (files, draft) = (Files(tempfile::tempdir().unwrap()), hearth_reference::draft_path(name));
        fs::copy(hearth_reference::path(name), files.model()).unwrap();
        if draft.exists() {
            fs::copy(draft, files.draft()).unwrap();
        }
        files
    }

    /// With a model's own block moved to a second file, which also has copies of the embedding and the head.
    pub fn split(name: &str) -> Files {
        let (files, whole) = (Files(tempfile::tempdir().unwrap()), hearth_reference::model(name));
        let (mut keys, mut tensors) = (whole.gguf.header().metadata.clone(), whole.gguf.tensors().clone());
        let mut block = BTreeMap::from_iter(tensors.extract_if(.., |name, _| whole.graph.ignored.contains(name)));
        block.extend(["token_embd.weight", "output.weight"].map(|name| (name.into(), tensors[name].clone())));
        Gguf::write(files.draft(), &keys, &block).unwrap();
        let blocks: usize = whole.gguf.header().get("block_count").unwrap();
        keys.insert(format!("{name}.block_count"), Meta::Int(blocks as i128 - 1));
        keys.remove(&format!("{name}.nextn_predict_layers"));
        Gguf::write(files.model(), &keys, &tensors).unwrap();
        files
    }

    fn model(&self) -> PathBuf {
        self.0.path().join("tiny-F16.gguf")
    }

    pub fn draft(&self) -> PathBuf {
        self.0.path().join("mtp-tiny.gguf")
    }

    pub fn open(&self) -> Arc<Model> {
        Arc::new(Model::open("tiny", self.model(), &Plugins::load(&[])).unwrap())
    }
}
