//! The bindings against the real headers and libraries, and the choice among devices.

use std::mem::offset_of;
use std::process::Command;

use super::api::{CONSTANTS, Rtc};
use super::*;

/// What a call's ABI depends on: 100 times a parameter's size, or for a pointer that is passed on, 1 more than its
/// target's.
pub trait Parameter: Sized {
    const SHAPE: usize = 100 * size_of::<Self>();
}
impl Parameter for i32 {}
impl Parameter for u32 {}
impl Parameter for u64 {}
impl Parameter for usize {}
impl<T> Parameter for *mut T {
    const SHAPE: usize = size_of::<T>() + 1;
}
impl<T> Parameter for *const T {
    const SHAPE: usize = size_of::<T>() + 1;
}

/// The same rule for the headers' types. A pointer to void or to an opaque struct may be a handle.
const PREAMBLE: &str = "#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#include <cstddef>
#include <type_traits>
template <class T> constexpr bool is(size_t shape) {
    using Target = std::remove_pointer_t<T>;
    if constexpr (!std::is_pointer_v<T>) return !std::is_floating_point_v<T> && shape == 100 * sizeof(T);
    else if constexpr (std::is_void_v<Target> || !requires { sizeof(Target); }) return shape == 800 || shape == 2;
    else return shape == sizeof(Target) + 1;
}
template <size_t... SHAPES, class R, class... P> constexpr bool takes(R (*)(P...)) {
    return sizeof(R) == 4 && (is<P>(SHAPES) && ...);
}
";

#[test]
#[ignore = "needs HIP's headers in CPATH"]
fn the_bindings_match_the_headers() {
    let layout = [
        ("sizeof(hipDeviceProp_tR0600)", size_of::<Properties>()),
        ("alignof(hipDeviceProp_tR0600)", align_of::<Properties>()),
        ("offsetof(hipDeviceProp_tR0600, name)", offset_of!(Properties, name)),
        ("offsetof(hipDeviceProp_tR0600, luid)", offset_of!(Properties, luid)),
        ("offsetof(hipDeviceProp_tR0600, gcnArchName)", offset_of!(Properties, arch)),
    ];
    let values = layout.iter().map(|&(name, value)| (name, value as i64)).chain(CONSTANTS.iter().copied());
    let calls = Runtime::SIGNATURES.iter().chain(Rtc::SIGNATURES);
    let calls =
        calls.map(|(name, shapes)| format!("takes<{}>({name})", format!("{shapes:?}").trim_matches(['[', ']'])));
    let claims = values.map(|(name, value)| format!("{name} == {value}")).chain(calls);
    let file = tempfile::NamedTempFile::with_suffix(".cpp").unwrap();
    std::fs::write(&file, claims.fold(PREAMBLE.to_owned(), |all, claim| format!("{all}static_assert({claim});\n")))
        .unwrap();
    let flags = ["-std=c++20", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"];
    assert!(Command::new("g++").args(flags).arg(file.path()).status().unwrap().success());
}

#[test]
#[ignore = "needs ROCm, and no AMD card"]
fn the_real_library_has_every_function_and_offers_no_card() {
    let options = Options::default();
    let api = Runtime::load(&api::find(&options, &FILES).expect("ROCm")).unwrap();
    assert_eq!(
        Offer::all(&api).unwrap_err().to_string(),
        "the GPU driver failed: there is no device, or no access to it"
    );
    assert!(Hip::open(&options).unwrap().is_none());

    let broken = crate::Source::new("broken", "KERNEL(32) broken() { undeclared(); }");
    let error = Hiprtc::find(&options, "gfx1100").unwrap().code_object(&broken).unwrap_err();
    assert!(error.to_string().contains("undeclared"), "{error}");
}

#[test]
fn a_downloaded_hiprtc_is_found_with_its_companions() {
    let state = tempfile::tempdir().unwrap();
    let folder = Hiprtc::download_folder(state.path());
    let files = ["amd_comgr0604.dll", "hiprtc-builtins0604.dll", "hiprtc0604.dll"].map(|name| folder.join(name));
    std::fs::create_dir(&folder).unwrap();
    files.iter().for_each(|file| std::fs::write(file, "").unwrap());
    let found = api::find(&Options { cache_dir: state.path().into(), nvrtc: None }, &rtc::FILES[2..]).unwrap();
    assert_eq!([rtc::companions(&found), vec![found]].concat(), files);
}

#[test]
fn a_discrete_card_comes_before_an_integrated_one() {
    let best = |devices: &[(&str, usize, bool)]| {
        let offer = |(&(arch, sms, integrated), index): (&(&str, _, _), _)| {
            let info = Info { name: "Radeon".into(), arch: arch.into(), sms, capabilities: Capabilities::RDNA };
            Offer { index, integrated, info }
        };
        Offer::best(devices.iter().zip(0..).map(offer).collect()).map(|offer| offer.index)
    };
    assert_eq!(best(&[("gfx1151", 40, true), ("gfx1102", 32, false)]), Some(1));
    assert_eq!(best(&[("gfx1030", 60, false), ("gfx1201", 64, false), ("gfx1201", 64, false)]), Some(1));
    assert_eq!(best(&[("gfx906", 120, false), ("gfx1151", 40, true)]), Some(1));
    assert_eq!(best(&[("gfx1036", 2, true), ("gfx1010", 40, false)]), None);
}
