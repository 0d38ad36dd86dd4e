//! Draft files: finding them, checking them, and keeping them with their models.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use hearth_models::{Gguf, Library, Model, Plugins};
use hearth_plugin::Meta;
use hearth_reference::{draft_path, path};
use tempfile::tempdir;

use crate::hub::Mock;

fn put(root: &Path, name: &str, source: &Path) {
    fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
    fs::copy(source, root.join(name)).unwrap();
}

/// The name of the file that its draft is in.
fn draft_of(model: &Model) -> Option<&str> {
    model.graph.draft.as_ref().and(model.gguf.draft().path().file_name()?.to_str())
}

#[test]
fn a_draft_is_found_beside_its_model_and_is_not_listed() {
    for (model, draft) in [
        ("m-4-Q4_K_M.gguf", "mtp-m-4-Q8_0.gguf"),
        ("m-4-Q4_K_M.gguf", "m-4-assistant.F16.gguf"),
        ("m-4-Q4_K_M.gguf", "MTP/m-4-Q8_0-MTP.gguf"),
        ("UD-Q4_K_M/m-4-UD-Q4_K_M.gguf", "MTP/mtp-m-4.gguf"),
    ] {
        let (root, plugins) = (tempdir().unwrap(), Plugins::load(&[]));
        let (root, library) = (root.path(), Library::new(vec![root.path().into()]));
        let name = Path::new(model).file_stem().unwrap().to_str().unwrap();
        put(root, model, &path("gemma4"));
        put(root, "mtp-m-5.gguf", &draft_path("gemma4"));
        let plain = library.open(name, &plugins).unwrap();
        assert_eq!(draft_of(&plain), None);

        put(root, draft, &draft_path("gemma4"));
        let drafted = library.open(name, &plugins).unwrap();
        assert_eq!(draft_of(&drafted), draft.rsplit('/').next());
        assert!(Arc::ptr_eq(&drafted, &library.open(name, &plugins).unwrap()));
        assert_ne!(drafted.gguf.identity(), plain.gguf.identity());
        let listing = library.list(&plugins);
        assert_eq!((listing.models.len(), listing.refused.len()), (1, 0));

        fs::remove_file(root.join(draft)).unwrap();
        let again = library.open(name, &plugins).unwrap();
        assert_eq!((draft_of(&again), again.gguf.identity()), (None, plain.gguf.identity()));
    }
}

#[test]
fn drafts_that_do_not_fit_are_passed_over() {
    let (root, good) = (tempdir().unwrap(), Gguf::open(draft_path("gemma4")).unwrap());
    let root = root.path();
    put(root, "m.gguf", &path("gemma4"));
    put(root, "mtp-m-Q1.gguf", &draft_path("deepseek4"));
    put(root, "mtp-m-Q2.gguf", &path("gemma4"));
    fs::write(root.join("mtp-m-Q3.gguf"), &good.mappings()[0][..100_000]).unwrap();
    let changes = [
        ("tokenizer.ggml.tokens", Meta::List(vec![Meta::Text("other".into()); 384])),
        ("gemma4-assistant.embedding_length_out", Meta::Int(128)),
        ("gemma4-assistant.attention.head_count_kv", Meta::Int(4)),
        ("gemma4-assistant.feed_forward_length", Meta::Int(32)),
    ];
    for (index, (key, value)) in changes.into_iter().enumerate() {
        let mut keys = good.header().metadata.clone();
        assert!(keys.insert(key.into(), value).is_some(), "{key}");
        Gguf::write(root.join(format!("mtp-m-Q4_{index}.gguf")), &keys, good.tensors()).unwrap();
    }
    let open = || Model::open("m", root.join("m.gguf"), &Plugins::load(&[])).unwrap();
    assert_eq!(draft_of(&open()), None);
    put(root, "mtp.gguf", &draft_path("gemma4"));
    assert_eq!(draft_of(&open()), Some("mtp.gguf"));
}

#[test]
fn a_draft_is_added_with_its_model_and_removed_with_the_last() {
    let (from, to, plugins) = (tempdir().unwrap(), tempdir().unwrap(), Plugins::load(&[]));
    put(from.path(), "MTP/mtp-m.gguf", &draft_path("gemma4"));
    for name in ["m-Q4_0.gguf", "m-Q8_0.gguf"] {
        put(from.path(), name, &path("gemma4"));
        let added = hearth_models::add(&from.path().join(name), to.path(), &plugins).unwrap();
        assert_eq!(added.gguf.draft().path(), to.path().join("mtp-m.gguf"));
    }
    put(to.path(), "m-MTP-Q8_0.gguf", &path("qwen35"));
    let library = Library::new(vec![to.path().into()]);
    assert_eq!(["m-Q4_0", "m-MTP-Q8_0", "m-Q8_0"].map(|name| library.remove(name).unwrap().len()), [1, 1, 2]);
}

#[test]
fn a_pull_brings_the_draft_and_can_do_without() {
    let mut mock = Mock::new();
    mock.offer("m-Q4_K_M.gguf", &path("gemma4"));
    for name in ["MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf", "mtp-other-Q8_0.gguf"] {
        mock.offer(name, &draft_path("gemma4"));
    }
    mock.state().refuse_from = Some(1);
    assert_eq!(draft_of(&mock.pull("owner/repo").unwrap()), None);
    assert!(mock.notes.last().unwrap().contains("without its draft file"), "{:?}", mock.notes);
    mock.state().refuse_from = None;
    assert_eq!(draft_of(&mock.pull("owner/repo").unwrap()), Some("mtp-m-Q8_0.gguf"));
    assert_eq!(mock.stored().len(), 2);
}
