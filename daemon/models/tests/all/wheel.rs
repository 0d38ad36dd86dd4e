//! Installing libraries out of a wheel.

use std::io::Write;
use std::path::Path;

use hearth_models::Wheel;
use tempfile::{NamedTempFile, TempDir};

use crate::assert_refused;
use crate::hub::Mock;

fn visible(folder: &Path) -> Vec<String> {
    let names = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}

#[test]
fn only_the_wanted_members_of_the_pinned_wheel_appear() {
    let file = NamedTempFile::new().unwrap();
    let mut archive = rawzip::ZipArchiveWriter::new(file.as_file());
    for name in ["lib/wanted.so", "lib/other.so"] {
        let (mut entry, config) =
            archive.new_file(name).compression_method(rawzip::CompressionMethod::DEFLATE).start().unwrap();
        let mut writer = config.wrap(flate2::write::DeflateEncoder::new(&mut entry, Default::default()));
        writer.write_all(name.as_bytes()).unwrap();
        let (encoder, descriptor) = writer.finish().unwrap();
        encoder.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    let (mock, folder) = (Mock::new(), TempDir::new().unwrap());
    mock.offer("a.whl", file.path());
    mock.state().cut = Some(100);
    let (url, entry) = (format!("{}store/a.whl", mock.hub.endpoint), mock.state().files[0].0.clone());
    let (size, sha256) = (entry["size"].as_u64().unwrap(), entry["lfs"]["oid"].as_str().unwrap());
    let wheel = Wheel { url: &url, size, sha256, members: &["lib/wanted.so"] };

    assert_refused(Wheel { sha256: "00", ..wheel }.install(folder.path(), &mut |_| {}), "wrong checksum");
    assert!(visible(folder.path()).is_empty());
    wheel.install(folder.path(), &mut |_| {}).unwrap();
    assert_eq!(visible(folder.path()), ["wanted.so"]);
    assert_eq!(std::fs::read(folder.path().join("wanted.so")).unwrap(), b"lib/wanted.so");

    let whole = Wheel { members: &[], ..wheel };
    assert_refused(Wheel { sha256: "00", ..whole }.install(folder.path(), &mut |_| {}), "wrong checksum");
    assert_eq!(visible(folder.path()), ["wanted.so"]);
    whole.install(folder.path(), &mut |_| {}).unwrap();
    assert_eq!(std::fs::read(folder.path().join("a.whl")).unwrap(), std::fs::read(file.path()).unwrap());
}

#[test]
#[ignore = "downloads 124 MB"]
fn hiprtc_is_where_it_is_pinned() {
    let folder = TempDir::new().unwrap();
    Wheel::hiprtc().iter().for_each(|library| library.install(folder.path(), &mut |_| {}).unwrap());
    assert_eq!(visible(folder.path()), ["amd_comgr0604.dll", "hiprtc-builtins0604.dll", "hiprtc0604.dll"]);
}

#[test]
#[ignore = "downloads 90 MB"]
fn nvrtc_is_where_it_is_pinned() {
    let folder = TempDir::new().unwrap();
    Wheel::nvrtc().unwrap().install(folder.path(), &mut |_| {}).unwrap();
    assert_eq!(visible(folder.path()).iter().filter(|name| name.contains("nvrtc")).count(), 2);
}
