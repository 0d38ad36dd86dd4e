//! Reading and writing GGUF. The fixtures were written by llama.cpp's converter.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use hearth_models::{Gguf, Metadata, Tensor};
use hearth_plugin::Meta;
use hearth_quant::Format;
use tempfile::tempdir;

use crate::assert_refused;

fn fixture() -> Gguf {
    Gguf::open(hearth_reference::path("qwen3")).unwrap()
}

fn contents(gguf: &Gguf) -> Vec<(&String, Format, &[usize], &[u8])> {
    gguf.tensors().iter().map(|(name, t)| (name, t.format, &t.shape[..], &t.data[..])).collect()
}

/// Writes a model as shards, the first of which holds only metadata.
pub fn split(gguf: &Gguf, folder: &Path, name: &str, count: usize) -> Vec<PathBuf> {
    let shard = |index: usize| {
        let mut metadata = if index == 0 { gguf.header().metadata.clone() } else { Metadata::new() };
        let numbers = [("no", index), ("count", count), ("tensors.count", gguf.tensors().len())];
        metadata.extend(numbers.map(|(key, number)| (format!("split.{key}"), Meta::Int(number as i128))));
        let tensors = gguf.tensors().clone().into_iter().enumerate().filter(|(i, _)| i % (count - 1) + 1 == index);
        let path = folder.join(format!("{name}-{:05}-of-{count:05}.gguf", index + 1));
        Gguf::write(&path, &metadata, &tensors.map(|(_, tensor)| tensor).collect()).unwrap();
        path
    };
    (0..count).map(shard).collect()
}

/// A file with every kind of value, and two tensors.
fn small() -> (Metadata, BTreeMap<String, Tensor>) {
    let ints = |values: &[i128]| Meta::List(values.iter().copied().map(Meta::Int).collect());
    let values = [
        Meta::Bool(true),
        Meta::Int(u32::MAX.into()),
        Meta::Int(-1),
        Meta::Float(0.25),
        Meta::Text("日本語\0".into()),
        Meta::List(vec![ints(&[-3, 4]), ints(&[u64::MAX.into(), 1]), ints(&[i64::MIN.into()]), ints(&[])]),
    ];
    let tensor = |format: Format, shape: &[usize]| {
        let data = (0..format.bytes(shape.iter().product())).map(|i| i as u8).collect();
        Tensor { format, shape: shape.into(), data }
    };
    let tensors = [("first".into(), tensor(Format::Q8_0, &[32, 3])), ("last".into(), tensor(Format::F32, &[8]))];
    (values.into_iter().enumerate().map(|(i, value)| (format!("key{i}"), value)).collect(), tensors.into())
}

fn small_bytes(path: &Path) -> Vec<u8> {
    let (metadata, tensors) = small();
    Gguf::write(path, &metadata, &tensors).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn what_is_written_reads_back() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.gguf");
    small_bytes(&path);
    let (gguf, (metadata, tensors)) = (Gguf::open(&path).unwrap(), small());
    assert_eq!(gguf.header().metadata, metadata);
    assert!(tensors.iter().all(|(name, tensor)| gguf.tensor(name).unwrap().data == tensor.data));
}

#[test]
fn shards_make_one_model() {
    let (folder, whole) = (tempdir().unwrap(), fixture());
    let shards = split(&whole, folder.path(), "m", 3);
    let joined = Gguf::open(&shards[1]).unwrap();
    assert!(contents(&joined) == contents(&whole));
    assert_eq!((joined.header().architecture(), joined.mappings().len(), joined.path()), ("qwen3", 3, &*shards[0]));

    let renamed = folder.path().join("alone.gguf");
    fs::rename(&shards[2], &renamed).unwrap();
    assert_refused(Gguf::open(&shards[0]), "m-00003-of-00003.gguf");
    assert_refused(Gguf::open(&renamed), "holds shard 3 of 3");
}

#[test]
fn damage_is_named() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("bad.gguf");
    let good = small_bytes(&path);
    let after = |name: &[u8]| good.windows(name.len()).position(|window| window == name).unwrap() + name.len();
    let (huge, last) = (&(1_u64 << 62).to_le_bytes()[..], after(b"last"));
    let cases: [(usize, &[u8], &str); 14] = [
        (0, b"<htm", "not a GGUF file"),
        (4, &[0, 0, 0, 3], "little-endian"),
        (8, huge, "tensors do not fit"),
        (16, huge, "keys do not fit"),
        (24, huge, "bytes of text do not fit"),
        (after(b"key0"), &[77], "value type 77"),
        (after(b"key5") + 8, huge, "values do not fit"),
        (after(b"key1") - 1, b"0", r#"key "key0" occurs twice"#),
        (last, &[9], "9 dimensions"),
        (last + 4, huge, "is impossible for F32"),
        (last + 4, &[0], "shape [0] is impossible"),
        (last + 12, &[40], r#"tensor "last": quant type 40 (NVFP4)"#),
        (last + 16, huge, "ends past the end"),
        (last + 16, &[32], "overlaps"),
    ];
    for (at, bytes, cause) in cases {
        let mut bad = good.clone();
        bad[at..at + bytes.len()].copy_from_slice(bytes);
        fs::write(&path, bad).unwrap();
        assert_refused(Gguf::open(&path), cause);
        assert_refused(Gguf::open(&path), "bad.gguf");
    }
}

#[test]
fn every_truncation_is_refused() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("short.gguf");
    let good = small_bytes(&path);
    for len in 0..good.len() {
        fs::write(&path, &good[..len]).unwrap();
        assert_refused(Gguf::open(&path), if len < 4 { "not a GGUF file" } else { "truncated" });
    }
}

#[test]
fn random_damage_gives_an_error_or_tensors_that_fit() {
    let (folder, mut rng) = (tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let path = folder.path().join("random.gguf");
    let good = small_bytes(&path);
    let mut refused = 0;
    for _ in 0..2000 {
        let mut bad = good.clone();
        for _ in 0..rng.usize(1..4) {
            let (at, len) = (rng.usize(..good.len() - 8), rng.choice([1, 1, 8]).unwrap());
            bad[at..at + len].fill(if rng.bool() { rng.u8(..) } else { rng.choice([0, 1, 9, 255]).unwrap() });
        }
        fs::write(&path, bad).unwrap();
        let Ok(gguf) = Gguf::open(&path).inspect_err(|_| refused += 1) else { continue };
        for Tensor { format, shape, data } in gguf.tensors().values() {
            assert_eq!(data.len(), format.bytes(shape.iter().product()));
            assert!(!data.is_empty() && data.as_ptr().addr() % 8 == 0);
        }
    }
    assert!((500..1900).contains(&refused), "{refused}");
}

#[test]
#[cfg(unix)]
fn a_file_that_changes_while_open_is_noticed_and_can_still_be_read() {
    let folder = tempdir().unwrap();
    let [path, other] = ["a.gguf", "b.gguf"].map(|name| folder.path().join(name));
    let open = || fs::copy(hearth_reference::path("qwen3"), &path).map(|_| Gguf::open(&path).unwrap()).unwrap();
    let sum = |gguf: &Gguf| gguf.mappings()[0].iter().step_by(99).map(|&byte| u64::from(byte)).sum::<u64>();

    let replaced = open();
    assert_eq!(Gguf::open(&path).unwrap().identity(), replaced.identity());
    fs::copy(hearth_reference::path("llama"), &other).unwrap();
    fs::rename(&other, &path).unwrap();
    assert!(replaced.intact().is_ok() && !replaced.is_current());
    assert_eq!(sum(&replaced), sum(&fixture()));
    assert_ne!(Gguf::open(&path).unwrap().identity(), replaced.identity());

    let (truncated, file) = (open(), fs::File::options().write(true).open(&path).unwrap());
    file.set_len(5000).unwrap();
    assert_refused(truncated.intact(), "a.gguf was truncated");
    assert!(std::thread::scope(|scope| scope.spawn(|| sum(&truncated)).join().unwrap()) < sum(&fixture()));
    // Size and time may come back, but zeros were read.
    file.set_len(truncated.mappings()[0].len() as u64).unwrap();
    file.set_modified(truncated.modified()).unwrap();
    assert_refused(truncated.intact(), "a.gguf was truncated");
}
