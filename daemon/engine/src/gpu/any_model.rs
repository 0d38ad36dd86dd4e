//! Lowers a model file for every kind of card, and compiles it for one, with no card at hand:
//!
//! ```text
//! HEARTH_MODEL=FILE HEARTH_ARCH=86 cargo test -p hearth-engine --lib any_model -- --ignored --nocapture
//! ```

use std::collections::HashSet;
use std::env;

use hearth_gpu::{Capabilities, Device, Emulation, Nvrtc, Options};
use hearth_models::{Model, Plugins};

use super::{Card, Placed};
use crate::machine::MachineOptions;
use crate::plan::Checked;

/// Each with its architecture and the multiprocessors of a usual one.
const CARDS: [(u32, Capabilities, usize); 4] = [
    (75, Capabilities::TURING, 30),
    (86, Capabilities::AMPERE, 28),
    (90, Capabilities::HOPPER, 132),
    (120, Capabilities::BLACKWELL, 36),
];

#[test]
#[ignore = "needs NVRTC and a model"]
fn lowers_and_compiles() {
    let model = Model::open("any", env::var("HEARTH_MODEL").unwrap(), &Plugins::load(&[])).unwrap();
    let (graph, folder) = (Checked::new(&model.gguf, &model.graph).unwrap(), tempfile::tempdir().unwrap());
    let options = Options { cache_dir: folder.path().into(), nvrtc: env::var_os("HEARTH_NVRTC").map(Into::into) };
    let (last, mut chosen) = (graph.cuts().pop().unwrap(), None);
    for (arch, capabilities, sms) in CARDS {
        let device = Device::emulated(Emulation { capabilities, sms, ..Emulation::default() }, &options);
        let card = Card::new(&device, &MachineOptions::default()).unwrap();
        let plans = [graph.plan(0, Some(last)).unwrap(), graph.plan(last, None).unwrap()];
        let placed =
            Placed::of(&card, plans, None, graph.table.format).unwrap_or_else(|error| panic!("sm_{arch}: {error}"));
        if env::var("HEARTH_ARCH").unwrap() == arch.to_string() {
            let tasks = placed.few[0][0].tasks.iter().filter(|(task, _)| task.is_work());
            println!("a token's tasks: {:?}", Vec::from_iter(tasks.map(|(_, cost)| cost.kind)));
            println!("bytes in a page and in a block: {:?}", placed.pass.state);
            let programs = placed.few.as_flattened().iter().chain([&placed.pass]);
            let sources: HashSet<_> = programs.flat_map(|program| program.sources.clone()).collect();
            chosen = Some((arch, capabilities, sources));
        }
    }
    let ((arch, capabilities, sources), nvrtc) =
        (chosen.expect("a known architecture"), Nvrtc::find(&options).unwrap());
    for source in sources {
        let (_, takes) = nvrtc.compile(&source, arch, &capabilities).unwrap_or_else(|error| panic!("{error}"));
        println!("{:3} registers {:4} stack  {}", takes.registers, takes.stack, source.name);
    }
}
