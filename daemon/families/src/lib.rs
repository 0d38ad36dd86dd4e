//! Every family under `plugins/`, behind the ABI of its library. `cargo install` copies a program and nothing else, so
//! these stand in where the libraries are absent.

use std::sync::LazyLock;

use hearth_plugin::abi::ModuleRef;

/// Their root modules.
pub static LINKED: LazyLock<Vec<ModuleRef>> = LazyLock::new(all);

/// Takes the place of `export!`.
macro_rules! link {
    ($family:ty) => {
        pub fn module() -> hearth_plugin::abi::ModuleRef {
            hearth_plugin::abi::Module::of::<$family>()
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/all.rs"));
