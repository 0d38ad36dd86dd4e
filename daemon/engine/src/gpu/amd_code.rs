//! Compiles every kernel for AMD's cards with hipRTC, and reads the code that comes out.

use std::collections::BTreeMap;

use hearth_gpu::{Device, Emulation, Epilogue, Gemm, MatrixShape, Options, Source};
use hearth_quant::Format;

use super::check::{cases, experts, head};
use super::delivery::Delivery;
use super::mailbox::Mailbox;
use super::stamps::Stamps;
use super::{Card, Placed};
use crate::machine::MachineOptions;
use crate::plan::Checked;
use crate::runner::Result;

/// All that the engine generates for its own checks and all families' fixtures. Of kernels that differ only in numbers, the one
/// whose text is longest, and so has the largest.
fn generated(card: &Card) -> Result<Vec<Source>> {
    let mut all = vec![];
    for (format, body, _) in cases(&[]) {
        all.extend(Placed::of(card, [body(format), head(format)], None, format)?.sources());
    }
    for name in hearth_reference::NAMES {
        let model = hearth_reference::model(name);
        let graph = Checked::new(&model.gguf, &model.graph)?;
        all.extend(Placed::fitting(card, &graph, usize::MAX, model.graph.context, None)?.sources());
    }
    all.sort_by_key(|source| (source.text.len(), source.text.clone()));
    let without_numbers = |source: Source| (source.text.replace(|c: char| c.is_ascii_digit(), ""), source);
    Ok(BTreeMap::from_iter(all.into_iter().map(without_numbers)).into_values().collect())
}

/// What decodes a format: the embedding, a writing step's products and experts, and a tile of a pass.
fn of_format(card: &Card, format: Format) -> Result<Vec<Source>> {
    let placed = Placed::of(card, [experts(format), head(format)], None, format)?;
    let delivery = Delivery::new(&card.device, 0, placed.input, 1, 0)?;
    let gemm = Gemm::new(card.device.info(), MatrixShape { format, rows: 256, cols: 512 }, &Epilogue::store(256))?;
    let writing = placed.few[1].iter().flat_map(|program| &program.sources);
    Ok(writing.chain(delivery.sources()).chain(gemm.sources().last()).cloned().collect())
}

fn check(arch: &str, sms: usize) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let options = Options { cache_dir: folder.path().into(), nvrtc: None };
    let device = Device::emulated(Emulation { sms, ..Emulation::amd(arch) }, &options);
    let (card, stream) = (Card::new(&device, &MachineOptions::default())?, device.stream()?);
    // These two belong to no program.
    Stamps::new(&stream, 1)?;
    Mailbox::new(&device, &[])?.probe(&stream, || Ok(()))?;

    let mut sources = [device.sources(), generated(&card)?].concat();
    sources.extend(hearth_gpu::check::cases(device.info()).into_iter().flat_map(|case| case.sources));
    for &format in Format::ALL {
        sources.extend(of_format(&card, format)?);
    }
    sources.sort_by_key(|source| (source.name.clone(), source.text.clone()));
    sources.dedup();
    let faults = hearth_gpu::check::amd::faults(arch, &sources);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// A test for each target, with the compute units of a usual card.
macro_rules! targets {
    ($($arch:ident: $sms:literal,)*) => {$(
        #[test]
        #[ignore = "needs hipRTC, and slow"]
        fn $arch() {
            check(stringify!($arch), $sms).unwrap();
        }
    )*};
}

targets! {
    gfx1030: 60,
    gfx1100: 96,
    gfx1151: 40,
    gfx1201: 64,
}
