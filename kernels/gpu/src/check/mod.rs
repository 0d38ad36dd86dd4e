//! Runs kernels against the plain reference, for the tests and on a user's own card.

#[cfg(feature = "emulator")]
pub mod amd;
mod prelude;
mod sparse;

use half::f16;
use hearth_quant::Check;

use crate::{
    Buffer, Columns, Device, Info, Part, Parts, Result, Source, Stream, attention, conv, delta, experts, formats, gemm,
};

/// What a kernel wrote, and what the reference says.
pub type Outputs = (Vec<f32>, Vec<f32>);

type Run = Box<dyn Fn(&Stream) -> Result<Outputs>>;

/// One comparison with the reference.
pub struct Case {
    /// The kernel and what is particular to this case.
    pub name: String,
    /// The kernels that it uses, so that those of all cases compile at once.
    pub sources: Vec<Source>,
    run: Run,
}

impl Case {
    /// A case that `run` carries out. It gets its kernels from [`Device::compile`], which has them ready.
    pub fn new(
        name: impl Into<String>,
        sources: impl Into<Vec<Source>>,
        run: impl Fn(&Stream) -> Result<Outputs> + 'static,
    ) -> Case {
        Case { name: name.into(), sources: sources.into(), run: Box::new(run) }
    }
}

/// The cases of every kernel in this crate, as a device like `info` would run it.
pub fn cases(info: &Info) -> Vec<Case> {
    #[rustfmt::skip]
    let suites = [
        prelude::cases(),
        attention::cases(info),
        conv::cases(),
        delta::cases(info),
        experts::cases(info),
        formats::cases(),
        gemm::cases(info),
        sparse::cases(info),
    ];
    suites.into_iter().flatten().collect()
}

/// Checks every kernel on `device`.
pub fn check(device: &Device) -> Vec<Check> {
    run(device, &cases(device.info()))
}

/// Checks the primitives, every format's decoder, and one case of each recurrent kernel.
pub fn quick(device: &Device) -> Vec<Check> {
    let suites = [prelude::cases(), formats::cases(), conv::cases(), delta::cases(device.info())];
    let counts = [usize::MAX, usize::MAX, 1, 1];
    run(
        device,
        &Vec::from_iter(suites.into_iter().zip(counts).flat_map(|(cases, count)| cases.into_iter().take(count))),
    )
}

/// Runs `cases` in order, and goes on after a failure.
pub fn run(device: &Device, cases: &[Case]) -> Vec<Check> {
    // A kernel that does not compile is reported by its own case.
    _ = device.compile(&cases.iter().flat_map(|case| case.sources.clone()).collect::<Vec<_>>());
    let check = |case: &Case| match device.stream().and_then(|stream| (case.run)(&stream)) {
        Ok((got, want)) => Check::compare(&case.name, &got, &want),
        Err(error) => Check::failed(&case.name, error),
    };
    cases.iter().map(check).collect()
}

/// Device memory full of NaNs of every width, so that what is never written shows.
pub fn poisoned(stream: &Stream, bytes: usize) -> Result<Buffer> {
    let buffer = stream.device().alloc(bytes)?;
    stream.fill(buffer.address(), 0xff, bytes)?;
    stream.sync()?;
    Ok(buffer)
}

/// Rounds `values` to half precision in place, for the reference, and returns the halves, for the kernel.
pub fn halves(values: &mut [f32]) -> Vec<f16> {
    let round = |value: &mut f32| {
        let half = f16::from_f32(*value);
        *value = half.to_f32();
        half
    };
    values.iter_mut().map(round).collect()
}

/// Parts of these lengths, one after another, whose blocks lie `block_bytes` apart from `blocks` on.
pub fn parts_of(device: &Device, lens: &[usize], blocks: u64, block_bytes: usize) -> Result<(Buffer, Parts)> {
    let part = |index: usize| Part {
        first_row: lens[..index].iter().sum::<usize>() as i32,
        len: lens[index] as i32,
        block: blocks + (index * block_bytes) as u64,
        ..Part::default()
    };
    let buffer = device.buffer_of(&Vec::from_iter((0..lens.len()).map(part)))?;
    let parts = Parts { address: buffer.address(), count: lens.len(), tokens: lens.iter().sum() };
    Ok((buffer, parts))
}

/// The values that lie in the first `width` of `columns`.
pub fn columns_of(rows: &[f32], columns: Columns, width: usize) -> Vec<f32> {
    rows.chunks(columns.stride).flat_map(|row| &row[columns.start..][..width]).copied().collect()
}

/// A matrix's bytes as kernels may read them: up to a multiple of 16 bytes after 16 more, which hold NaNs.
pub fn padded(bytes: &[u8]) -> Vec<u8> {
    let mut padded = bytes.to_vec();
    padded.resize((bytes.len() + 16).next_multiple_of(16), 0xff);
    padded
}
