//! Holds the crates to the direction of dependencies that docs/architecture.md describes.

use std::fs;
use std::path::Path;

/// For the crates in each folder, those of the workspace that they may depend on.
const ALLOWED: &[(&str, &[&str])] = &[
    ("plugin-api", &[]),
    ("plugins", &["plugin"]),
    ("kernels/quant", &[]),
    ("kernels/cpu", &["quant"]),
    ("kernels/gpu", &["quant"]),
    ("daemon/families", &["plugin"]),
    ("daemon/models", &["plugin", "quant"]),
    ("daemon/engine", &["plugin", "quant", "cpu", "gpu", "models"]),
    ("daemon/chat", &["plugin", "models", "engine"]),
    ("daemon/api", &["plugin", "models", "engine", "chat"]),
];

#[test]
fn crates_depend_only_on_those_below_them() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    for (folder, allowed) in ALLOWED {
        let inner = fs::read_dir(root.join(folder)).unwrap().map(|entry| entry.unwrap().path());
        let manifests = inner.chain([root.join(folder)]).map(|path| path.join("Cargo.toml"));
        let manifests: Vec<_> = manifests.filter(|path| path.exists()).collect();
        assert!(!manifests.is_empty(), "{folder} holds no crate");
        for path in manifests {
            let manifest: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
            let used = manifest["dependencies"].as_table().unwrap().keys();
            for name in used.filter_map(|name| name.strip_prefix("hearth-")) {
                assert!(allowed.contains(&name), "{} depends on hearth-{name}", path.display());
            }
        }
    }
}
