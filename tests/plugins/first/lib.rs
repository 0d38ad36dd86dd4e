//! What a plugin built against the first ABI looks like from outside. It does not use plugin-api, and so stays as it
//! is while that grows. Never edit it to make a test pass: other people's plugins would break with it.
//!
//! `graph.json` and `dialect.json` are the example plugin's answers for the `llama` fixture.

use abi_stable::library::{CheckTypeLayout, LibHeader, RootModule, RootModuleResult};
use abi_stable::prefix_type::{PrefixRefTrait, PrefixTypeTrait};
use abi_stable::sabi_types::VersionStrings;
use abi_stable::std_types::{RErr, ROk, RResult, RSlice, RStr, RString};
use abi_stable::{StableAbi, declare_root_module_statics, package_version_strings, rslice, rstr};

#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = ModuleRef)))]
pub struct Module {
    pub abi: u32,
    pub name: RStr<'static>,
    pub architectures: RSlice<'static, RStr<'static>>,
    #[sabi(last_prefix_field)]
    pub call: extern "C" fn(RStr<'_>) -> RResult<RString, RString>,
}

impl RootModule for ModuleRef {
    declare_root_module_statics! {ModuleRef}
    const BASE_NAME: &str = "hearth_plugin";
    const NAME: &str = "hearth_plugin";
    const VERSION_STRINGS: VersionStrings = package_version_strings!();
}

// SAFETY: `module` returns a `ModuleRef`.
#[unsafe(no_mangle)]
static HEARTH_PLUGIN: LibHeader = unsafe { LibHeader::from_constructor::<ModuleRef>(module, CheckTypeLayout::Yes) };

extern "C" fn module() -> RootModuleResult {
    const ARCHITECTURES: RSlice<RStr> = rslice![rstr!("plain"), rstr!("newer")];
    let abi = env!("CARGO_PKG_VERSION_MAJOR").parse().unwrap();
    let module = Module { abi, name: rstr!("first"), architectures: ARCHITECTURES, call };
    // SAFETY: the loader casts it back.
    ROk(unsafe { module.leak_into_prefix().to_prefix_ref().cast() })
}

extern "C" fn call(request: RStr<'_>) -> RResult<RString, RString> {
    let graph = include_str!("graph.json");
    let newer = request.contains(r#""general.architecture":{"text":"newer"}"#);
    match request.split('"').nth(1) {
        Some("graph") if newer => ROk(graph.replace("rms_norm", "time_travel").into()),
        Some("graph") => ROk(graph.into()),
        Some("dialect") => ROk(include_str!("dialect.json").into()),
        Some("import") => ROk("null".into()),
        _ => RErr("unknown call".into()),
    }
}
