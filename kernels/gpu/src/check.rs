//! Runs kernels against the plain reference, for the tests and on a user's own card.

use half::f16;
use hearth_quant::Check;

use crate::{Buffer, Device, Info, Result, Source, Stream, attention};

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
        attention::cases(info),
    ];
    suites.into_iter().flatten().collect()
}

/// Checks every kernel on `device`.
pub fn check(device: &Device) -> Vec<Check> {
    run(device, &cases(device.info()))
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
