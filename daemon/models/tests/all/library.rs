//! Finding, listing and removing models.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_models::{Gguf, Library, Plugins};
use hearth_plugin::Meta;
use hearth_quant::Format;
use tempfile::tempdir;

use crate::assert_refused;

fn put(root: &Path, path: &str, fixture: &str) -> PathBuf {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::copy(hearth_reference::path(fixture), &path).unwrap();
    path
}

#[test]
fn lists_models_and_names_bad_files() {
    let (root, plugins) = (tempdir().unwrap(), Plugins::load(&[]));
    let (root, qwen) = (root.path(), hearth_reference::model("qwen35"));
    put(root, "a/my model v1.5.GGUF", "llama");
    put(root, "a/both.gguf", "qwen3");
    put(root, "b/both.gguf", "llama");
    put(root, "b/models--owner--repo/snapshots/0123/Q8_0/deep-Q8_0.gguf", "mixtral");
    for unlisted in ["a/mmproj-F16.gguf", "a/mtp-both.gguf", "a/.hidden/x.gguf", "a/._both.gguf", "a/x.gguf.part"] {
        put(root, unlisted, "qwen3");
    }
    crate::gguf::split(&qwen.gguf, &root.join("a"), "split", 3);
    let (mut metadata, mut tensors) = (qwen.gguf.header().metadata.clone(), qwen.gguf.tensors().clone());
    tensors.retain(|name, _| qwen.graph.ignored.contains(name));
    Gguf::write(root.join("a/draft.gguf"), &metadata, &tensors).unwrap();
    metadata.insert("qwen35.block_count".into(), Meta::Int(0));
    Gguf::write(root.join("a/no-layers.gguf"), &metadata, qwen.gguf.tensors()).unwrap();
    fs::write(root.join("b/junk.gguf"), "<html>").unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(".", root.join("b/loop")).unwrap();

    let library = Library::new(["a", "absent", "b"].map(|folder| root.join(folder)).into());
    let listing = library.list(&plugins);
    let shown: Vec<_> = listing.models.iter().map(|entry| (&*entry.name, &*entry.architecture)).collect();
    assert_eq!(shown, [("both", "qwen3"), ("deep-Q8_0", "llama"), ("my model v1.5", "llama"), ("split", "qwen35")]);
    let both = &listing.models[0];
    assert_eq!((both.bytes, both.format, both.context), (both.path.metadata().unwrap().len(), Format::F16, 4096));
    let [junk, empty] = &listing.refused[..] else { panic!("{:?}", listing.refused) };
    assert!(junk.to_string().ends_with("junk.gguf: not a GGUF file"), "{junk}");
    assert!(empty.to_string().ends_with("no-layers.gguf: plugin qwen: qwen35.block_count is 0"), "{empty}");

    for wanted in ["deep-Q8_0", "DEEP-q8_0", "owner/repo", "hf.co/Owner/Repo:q8_0"] {
        assert_eq!(library.open(wanted, &plugins).unwrap().name, "deep-Q8_0");
    }
    assert_eq!(library.open("both", &plugins).unwrap().gguf.header().architecture(), "qwen3");
    assert_refused(library.open("junk", &plugins), "not a GGUF file");
    for wanted in ["owner/repo:Q4_0", "../a/both", "a/both.gguf", ""] {
        assert_refused(library.open(wanted, &plugins), "there is no model");
    }
}

#[test]
fn follows_changes() {
    let (root, plugins) = (tempdir().unwrap(), Plugins::load(&[]));
    let library = || Library::new(vec![root.path().into()]);
    let path = put(root.path(), "m.gguf", "qwen3");
    let first = library().open("m", &plugins).unwrap();
    assert!(Arc::ptr_eq(&first, &library().open("m", &Plugins::load(&[])).unwrap()));
    assert_eq!(library().list(&plugins).models[0].architecture, "qwen3");

    fs::rename(put(root.path(), "new", "llama"), &path).unwrap();
    assert_eq!(library().open("m", &plugins).unwrap().gguf.header().architecture(), "llama");
    assert_eq!(library().list(&plugins).models[0].architecture, "llama");

    let shards = crate::gguf::split(&first.gguf, root.path(), "m-big", 2);
    assert_eq!(library().remove("m-big").unwrap(), shards);
    assert_eq!(library().remove("m").unwrap(), [path]);
    assert_eq!(root.path().read_dir().unwrap().count(), 0);
    assert_refused(library().remove("m"), "there is no model");
}
