//! What crosses between the daemon and a plugin's library. A family's author needs only [`export!`](crate::export).
//!
//! [`Module`] never changes within an ABI. All else travels as JSON, so the interface grows by new variants and
//! fields, and the side that lacks one can name it.

use std::panic::catch_unwind;

use abi_stable::library::{CheckTypeLayout, LibHeader, RootModule, RootModuleResult};
use abi_stable::prefix_type::{PrefixRefTrait, PrefixTypeTrait};
use abi_stable::sabi_types::VersionStrings;
use abi_stable::std_types::{ROk, RResult, RSlice, RStr, RString};
use abi_stable::{StableAbi, declare_root_module_statics, package_version_strings};
use serde::{Deserialize, Serialize};

use crate::{Checkpoint, Error, Family, Header, Result};

/// The ABI that this crate speaks.
pub const VERSION: u32 = 1;

/// The symbol of the [`Export`] in a plugin's library.
pub const SYMBOL: &[u8] = b"HEARTH_PLUGIN\0";

/// A plugin's root module.
#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = ModuleRef)))]
pub struct Module {
    /// The [`VERSION`] that the plugin was built with.
    pub abi: u32,
    /// See [`Family::NAME`].
    pub name: RStr<'static>,
    /// See [`Family::ARCHITECTURES`].
    pub architectures: RSlice<'static, RStr<'static>>,
    /// Answers a [`Call`] with its result, both as JSON, or with the reason why it cannot. Never unwinds.
    #[sabi(last_prefix_field)]
    pub call: extern "C" fn(RStr<'_>) -> RResult<RString, RString>,
}

impl Module {
    /// The module of a family. It is never freed.
    pub fn of<F: Family>() -> ModuleRef {
        let architectures = RSlice::from_slice(Vec::from_iter(F::ARCHITECTURES.iter().map(|&n| n.into())).leak());
        Module { abi: VERSION, name: F::NAME.into(), architectures, call: call::<F> }.leak_into_prefix()
    }
}

impl RootModule for ModuleRef {
    declare_root_module_statics! {ModuleRef}
    const BASE_NAME: &str = "hearth_plugin";
    const NAME: &str = "hearth_plugin";
    const VERSION_STRINGS: VersionStrings = package_version_strings!();
}

/// A call of the method of [`Family`] with the same name.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "see the methods")]
pub enum Call {
    Graph(Header),
    Dialect(Header),
    Import(Checkpoint),
    Draft { header: Header, file: Header },
}

/// Makes this library the plugin of a [`Family`](crate::Family). Its panics become errors, so it must be built with
/// `panic = "unwind"`, which is the default.
#[macro_export]
macro_rules! export {
    ($family:ty) => {
        #[cfg(panic = "abort")]
        compile_error!("a plugin must be built with panic = \"unwind\", or its panics would end the daemon");

        #[unsafe(no_mangle)]
        static HEARTH_PLUGIN: $crate::abi::Export = $crate::abi::Export::of::<$family>();
    };
}

/// The one item that a library exports: abi_stable's header, which carries the layout of [`Module`].
#[repr(transparent)]
pub struct Export(LibHeader);

impl Export {
    /// The export of a family.
    pub const fn of<F: Family>() -> Export {
        extern "C" fn module<F: Family>() -> RootModuleResult {
            // SAFETY: the loader casts it back, having compared the header's layout with its own.
            ROk(unsafe { Module::of::<F>().to_prefix_ref().cast() })
        }
        // SAFETY: `module` returns a `ModuleRef`.
        Export(unsafe { LibHeader::from_constructor::<ModuleRef>(module::<F>, CheckTypeLayout::Yes) })
    }
}

extern "C" fn call<F: Family>(request: RStr<'_>) -> RResult<RString, RString> {
    // A panic that left this function would abort the daemon, whatever the daemon does to catch it.
    let answer = catch_unwind(|| answer::<F>(&request)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error(format!("it panicked: {}", text.unwrap_or("no message"))))
    });
    answer.map(RString::from).map_err(|error| error.0.into()).into()
}

fn answer<F: Family>(request: &str) -> Result<String> {
    let json = |error: serde_json::Error| Error(error.to_string());
    match serde_json::from_str(request).map_err(json)? {
        Call::Graph(header) => serde_json::to_string(&F::graph(&header)?),
        Call::Dialect(header) => serde_json::to_string(&F::dialect(&header)),
        Call::Import(checkpoint) => serde_json::to_string(&F::import(&checkpoint)?),
        Call::Draft { header, file } => serde_json::to_string(&F::draft(&header, F::graph(&header)?, &file)?),
    }
    .map_err(json)
}
