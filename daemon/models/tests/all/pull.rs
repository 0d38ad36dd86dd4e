//! Downloads from a stand-in for the hub.

use std::fs;

use hearth_models::{Library, Memory, Plugins, catalog};
use hearth_reference::path;

use crate::assert_refused;
use crate::hub::Mock;

fn offering(names: &[&str]) -> Mock {
    let mock = Mock::new();
    names.iter().for_each(|name| mock.offer(name, &path("qwen3")));
    mock
}

fn starts(mock: &Mock) -> Vec<usize> {
    mock.state().downloads.iter().map(|&(_, start)| start).collect()
}

#[test]
fn fetches_the_named_quant_with_all_its_shards() {
    let mut mock = offering(&["mmproj-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-BF16.gguf"]);
    let shards = tempfile::tempdir().unwrap();
    for shard in crate::gguf::split(&hearth_reference::model("llama").gguf, shards.path(), "m-Q8_0", 3) {
        mock.offer(&format!("Q8_0/{}", shard.file_name().unwrap().display()), &shard);
    }
    assert_refused(mock.pull("owner/repo:F16"), "no quant F16; add :QUANT for one of m-BF16, m-Q4_K_M, m-Q8_0, m-UD");
    assert_eq!(mock.pull("owner/repo:q8_0").unwrap().gguf.mappings().len(), 3);
    assert_eq!(mock.pull("https://huggingface.co/owner/repo").unwrap().name, "m-Q4_K_M");
    assert_eq!(mock.pull("owner/repo").unwrap().name, "m-Q4_K_M");
    assert_eq!((mock.stored().len(), starts(&mock)), (4, vec![0; 4]));
    assert_eq!(Library::new(vec![mock.folder.path().into()]).find("owner/repo:Q8_0").unwrap().0, "m-Q8_0");

    mock.offer("m-Q4_K_M.gguf", &path("llama"));
    assert_eq!(mock.pull("owner/repo").unwrap().gguf.header().architecture(), "llama");
}

#[test]
fn chooses_the_quant_that_fits_and_says_why() {
    let mut mock = offering(&["m-Q3_K_M.gguf", "m-Q8_0.gguf"]);
    mock.offer("m-Q4_K_M.gguf", &path("qwen35"));
    mock.offer("m-Q8_0.gguf", &path("qwen35moe"));
    for (vram, chosen, why) in [
        (2 << 20, "m-Q4_K_M", "fits in"),
        (1 << 20, "m-Q3_K_M", "; m-Q4_K_M (0.0 GB) does not"),
        (0, "m-Q3_K_M", "read from disk"),
    ] {
        mock.memory = Memory { ram: 1000, vram };
        assert_eq!(mock.pull("owner/repo").unwrap().name, chosen);
        assert!(mock.notes.last().unwrap().contains(why), "{:?}", mock.notes);
    }
}

#[test]
fn resumes_within_a_pull_and_between_pulls() {
    for (ignore_ranges, last) in [(false, 400_000), (true, 0)] {
        let mut mock = offering(&["m.gguf"]);
        mock.state().cut = Some(200_000);
        mock.state().refuse_from = Some(2);
        assert_refused(mock.pull("owner/repo"), "HTTP 403");
        assert!(mock.stored().iter().all(|name| name.ends_with(".part")));

        mock.state().cut = None;
        mock.state().refuse_from = None;
        mock.state().ignore_ranges = ignore_ranges;
        assert!(mock.pull("owner/repo").unwrap().gguf.mappings()[0] == fs::read(path("qwen3")).unwrap());
        assert_eq!((mock.stored(), starts(&mock)), (vec!["m.gguf".into()], vec![0, 200_000, last]));
    }
}

#[test]
fn a_wrong_checksum_leaves_nothing() {
    let mut mock = offering(&["m.gguf"]);
    mock.state().files[0].1[300_000] ^= 1;
    assert_refused(mock.pull("owner/repo"), "m.gguf arrived with a wrong checksum");
    assert_eq!(mock.stored(), [""; 0]);
}

#[test]
#[cfg(unix)]
fn free_space_is_checked_first() {
    let mut mock = offering(&["m.gguf"]);
    mock.state().files[0].0["size"] = (1_u64 << 60).into();
    assert_refused(mock.pull("owner/repo"), "not enough free space");
    assert_eq!(mock.stored(), [""; 0]);
}

#[test]
fn a_large_file_that_cannot_be_served_is_refused_by_its_start() {
    let cases = [(&b"qwen3"[..], 0, "architecture \"cwen3\""), (b"token_embd.weight", 37, "quant type 99")];
    for (text, offset, cause) in cases {
        let mut mock = offering(&["m.gguf"]);
        let (mut entry, mut bytes) = mock.state().files.remove(0);
        let at = bytes.windows(text.len()).position(|window| window == text).unwrap();
        bytes[at + offset] = 99;
        bytes.resize(30 << 20, 0);
        entry["size"] = (1_u64 << 40).into();
        mock.state().files.push((entry, bytes));
        assert_refused(mock.pull("owner/repo"), cause);
    }
}

#[test]
fn a_gated_repository_needs_its_token() {
    let mut mock = offering(&["m.gguf"]);
    mock.state().token = Some("secret");
    assert_refused(mock.pull("owner/repo"), "HF_TOKEN");
    mock.hub.token = Some("secret".into());
    assert_eq!(mock.pull("owner/repo").unwrap().name, "m");
}

#[test]
fn names_stay_inside_the_folder() {
    let mut mock = offering(&["../m.gguf", "/m.gguf", "..\\m.gguf", "C:m.gguf", "m\u{1b}[2J.gguf"]);
    assert_refused(mock.pull("owner/repo"), "neither GGUF nor safetensors");
    for wanted in ["../repo", "owner/..", "owner/repo/more", "owner/repo?x", "owner/repo:../x", "repo", ""] {
        assert_refused(mock.pull(wanted), "neither OWNER/REPO[:QUANT] nor in the catalog");
    }
    assert_eq!((starts(&mock).len(), mock.folder.path().read_dir().unwrap().count()), (0, 1));
}

#[test]
fn catalog_names_lead_to_their_repositories() {
    let (mut mock, plugins) = (Mock::new(), Plugins::load(&[]));
    for (name, entry) in catalog() {
        let cause = match plugins.serving(&entry.architecture) {
            Ok(_) => format!("{} is not found", entry.repository),
            Err(_) => format!("no plugin serves the architecture {:?}", entry.architecture),
        };
        assert_refused(mock.pull(name), &cause);
    }
}
