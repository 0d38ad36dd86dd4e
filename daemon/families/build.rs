//! Makes a module of each crate under `plugins/`.
//!
//! They cannot be dependencies: all export the same symbol, and a feature that turned it off would reach their
//! libraries too, since Cargo unifies features.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const PLUGINS: &str = "../../plugins";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={PLUGINS}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let mut crates: Vec<_> = fs::read_dir(PLUGINS)?.flatten().map(|entry| entry.path()).collect();
    crates.retain(|folder| folder.join("src/lib.rs").is_file());
    crates.sort();
    let (mut modules, mut list) = (String::new(), String::new());
    for folder in crates {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().replace('-', "_");
        adapt(&folder.join("src"), &out.join(&name), &name)?;
        modules += &format!("#[path = {:?}] mod {name};\n", out.join(&name).join("lib.rs"));
        list += &format!("{name}::module(), ");
    }
    fs::write(out.join("all.rs"), format!("{modules}fn all() -> Vec<ModuleRef> {{ vec![{list}] }}\n"))
}

/// Copies a crate's source so that it compiles as the module `name`.
fn adapt(from: &Path, to: &Path, name: &str) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir_all(to)?;
        fs::read_dir(from)?.flatten().try_for_each(|entry| adapt(&entry.path(), &to.join(entry.file_name()), name))
    } else if from.extension().is_some_and(|extension| extension == "rs") {
        let source = fs::read_to_string(from)?.replace("crate::", &format!("crate::{name}::"));
        fs::write(to, source.replace("hearth_plugin::export!", "link!"))
    } else {
        fs::copy(from, to).map(drop)
    }
}
