//! Every kernel against the reference, and through the real compiler.

use hearth_gpu::{Capabilities, Device, Emulation, Info, Nvrtc, check};

use crate::options;

fn assert_right(device: &Device) {
    let checks = check(device);
    let failures: Vec<_> = checks.iter().filter(|check| !check.passed()).map(ToString::to_string).collect();
    assert!(!checks.is_empty() && failures.is_empty(), "{}", failures.join("\n"));
}

fn emulate(capabilities: Capabilities, sms: usize) {
    assert_right(&Device::emulated(Emulation { capabilities, sms, ..Emulation::default() }, &options()));
}

#[test]
fn right_on_emulated_hopper() {
    emulate(Capabilities::HOPPER, 7);
}

#[test]
fn right_on_emulated_turing() {
    emulate(Capabilities::TURING, 4);
}

#[test]
#[ignore = "needs a card"]
fn right_on_the_card() {
    let device = Device::open(&options()).unwrap().expect("a card");
    for capabilities in [device.info().capabilities, Capabilities::AMPERE, Capabilities::TURING, Capabilities::RDNA] {
        assert_right(&device.limited_to(capabilities));
    }
}

/// Prints each kernel's registers and stack.
#[test]
#[ignore = "needs NVRTC"]
fn compile_for_every_card() {
    let nvrtc = Nvrtc::find(&options()).unwrap();
    std::thread::scope(|scope| {
        for (arch, capabilities) in Capabilities::NVIDIA {
            let nvrtc = &nvrtc;
            scope.spawn(move || {
                let info = Info { name: String::new(), arch: format!("sm_{arch}"), sms: 40, capabilities };
                let mut seen = std::collections::HashSet::new();
                for case in check::cases(&info) {
                    for source in case.sources.iter().filter(|&source| seen.insert(source.clone())) {
                        let (_, takes) =
                            nvrtc.compile(source, arch, &capabilities).unwrap_or_else(|error| panic!("{error}"));
                        println!(
                            "sm_{arch:<3} {:3} registers {:4} stack  {}: {}",
                            takes.registers, takes.stack, source.name, case.name
                        );
                    }
                }
            });
        }
    });
}

/// The largest heads have a tile of their own there.
#[test]
fn large_heads_are_right_on_emulated_ampere() {
    let emulation = Emulation { capabilities: Capabilities::AMPERE, sms: 4, ..Emulation::default() };
    let device = Device::emulated(emulation, &options());
    let mut cases = check::cases(device.info());
    cases.retain(|case| case.name.contains("heads of 512"));
    let checks = check::run(&device, &cases);
    assert!(!checks.is_empty() && checks.iter().all(|check| check.passed()));
}

/// A test for each generation. Strix Halo's gfx1151 takes the branches of gfx1100.
macro_rules! emulated_amd {
    ($($name:ident: $arch:literal,)*) => {$(
        #[test]
        #[ignore = "slow"]
        fn $name() {
            assert_right(&Device::emulated(Emulation::amd($arch), &options()));
        }
    )*};
}

emulated_amd! {
    right_on_emulated_rdna2: "gfx1030",
    right_on_emulated_rdna3: "gfx1100",
    right_on_emulated_rdna4: "gfx1201",
}
