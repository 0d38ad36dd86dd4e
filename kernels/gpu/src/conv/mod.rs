//! The causal convolution: launches `conv.cuh`.

mod cases;

use crate::launcher::Kernels;
use crate::{Arg, Columns, Epilogue, Error, Launch, Parts, Result, Source, Stream};
pub(crate) use cases::cases;

const THREADS: usize = 128;
/// Tokens for a thread. It also loads the few before them, so longer runs save traffic and cost registers.
const RUN: usize = 8;
/// More taps than a run has tokens make it longer, up to this.
const MOST_TAPS: usize = 12;

/// The shape of a convolution.
#[derive(Clone, Copy, Debug)]
pub struct ConvShape {
    /// Values in a token's input and result.
    pub channels: usize,
    /// Weights for each channel.
    pub taps: usize,
    /// The input.
    pub x: Columns,
}

impl ConvShape {
    /// Bytes of a sequence's state, which starts as zeros.
    pub fn state_bytes(&self) -> usize {
        4 * (self.taps - 1) * self.channels
    }

    fn run(&self) -> usize {
        RUN.max(self.taps - 1)
    }

    fn vector(&self) -> usize {
        if self.channels.is_multiple_of(4) && self.x.is_aligned() { 4 } else { 1 }
    }
}

/// One launch's addresses.
#[derive(Clone, Copy, Debug)]
pub struct ConvInputs {
    /// The step.
    pub parts: Parts,
    /// Where the state lies in each part's block: a multiple of 16.
    pub state_offset: usize,
    /// The rows that hold the input.
    pub x: u64,
    /// `f32 [channel][tap]`, the oldest token's first, at a multiple of 16.
    pub taps: u64,
    /// Whether to start early. Parts, taps and state are then read while earlier kernels still run.
    pub dependent: bool,
}

/// Convolves any number of tokens, and keeps each sequence's last inputs.
pub struct Conv {
    shape: ConvShape,
    kernels: Kernels,
}

impl Conv {
    /// Writes the kernel, and compiles nothing.
    pub fn new(shape: ConvShape, epilogue: &Epilogue) -> Result<Conv> {
        let ConvShape { channels, taps, x } = shape;
        if !(1..=MOST_TAPS).contains(&taps) {
            return Err(Error::Unsupported(format!("a convolution with {taps} taps: the limit is {MOST_TAPS}")));
        }
        let call = format!(
            "conv<{channels}, {taps}, {}, {}, {}>(parts_, count_, offset_, x_, taps_, end)",
            x.stride,
            shape.vector(),
            shape.run()
        );
        let parameters = "const Part* parts_, int count_, u64 offset_, const float* x_, const float* taps_";
        Ok(Conv { shape, kernels: Kernels::new([epilogue.kernel("conv", &THREADS.to_string(), parameters, &call)]) })
    }

    /// Its kernel, to be compiled ahead together with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// Runs it. `end` holds the epilogue's arguments.
    pub fn launch(&self, stream: &Stream, inputs: &ConvInputs, end: &[&dyn Arg]) -> Result<()> {
        let ConvInputs { parts, state_offset, x, taps, dependent } = *inputs;
        let grid = [self.shape.channels.div_ceil(THREADS * self.shape.vector()), parts.runs(self.shape.run()), 1];
        let args: [&dyn Arg; _] =
            [&parts.address, &(parts.count as i32), &(state_offset as u64), &self.shape.x.address(x), &taps];
        self.kernels.launch(stream, 0, Launch { dependent, ..Launch::new(grid, THREADS) }, &[&args, end].concat())
    }
}
