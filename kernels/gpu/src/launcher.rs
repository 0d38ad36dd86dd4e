//! What the launchers share: their kernels, and the ways in which callers describe inputs and outputs.

use std::sync::OnceLock;

use crate::{Arg, Kernel, Launch, Result, Source, Stream};

/// What becomes of a kernel's results: code of the caller's that finishes and stores them.
#[derive(Clone, Debug, Default)]
pub struct Epilogue {
    /// Text that goes before the kernel, such as includes and types.
    pub header: String,
    /// More parameters for the kernel, as in `float* __restrict__ out, u64 bias`. A launch gives their arguments.
    pub parameters: String,
    /// Statements that get `int token`, `int column` and `Floats<N> result`: the results of N columns from `column`, a
    /// multiple of N. N is 4 where the shapes allow it, else 1.
    ///
    /// They may run more than once for a result, so they must not read what they write. Loads should go through
    /// `__restrict__` pointers or `__ldg`, or else each one waits for the store before it.
    pub body: String,
}

impl Epilogue {
    /// Stores the results as they are, in rows of `width` values. Its one argument is the first row's address.
    pub fn store(width: usize) -> Epilogue {
        let body = format!("store_floats(out + (u64)token * {width} + column, result);");
        Epilogue { header: String::new(), parameters: "float* __restrict__ out".into(), body }
    }

    /// A kernel with `parameters` and then the epilogue's, whose `call` can use the functor `end`.
    pub(crate) fn kernel(&self, name: &str, bounds: &str, parameters: &str, call: &str) -> Source {
        let Epilogue { header, parameters: more, body } = self;
        let comma = if more.is_empty() { "" } else { ", " };
        let text = format!(
            "#include \"{name}.cuh\"\n{header}\nKERNEL({bounds}) {name}_kernel({parameters}{comma}{more}) {{
    auto end = [&]<int N>(int token, int column, Floats<N> result) {{ {body} }};
    {call};\n}}"
        );
        Source::new(format!("{name}_kernel"), text)
    }
}

/// Where some columns lie in rows of `f32` whose first is aligned to 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    /// The first column.
    pub start: usize,
    /// Values in a whole row.
    pub stride: usize,
}

impl Columns {
    /// Whole rows.
    pub fn all(width: usize) -> Columns {
        Columns { start: 0, stride: width }
    }

    /// Whether four values can be loaded at once.
    pub(crate) fn is_aligned(self) -> bool {
        self.start.is_multiple_of(4) && self.stride.is_multiple_of(4)
    }

    pub(crate) fn address(self, rows: u64) -> u64 {
        rows + 4 * self.start as u64
    }
}

/// The parts of a step, in the order of their rows. Empty ones may follow, which lets one graph serve any split.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    /// The address of the [`Part`](crate::Part)s.
    pub address: u64,
    /// How many there are.
    pub count: usize,
    /// Their rows in all.
    pub tokens: usize,
}

impl Parts {
    /// The bound on the numbers of their runs of `len` tokens, as `runs.cuh` counts them.
    pub(crate) fn runs(&self, len: usize) -> usize {
        self.tokens.saturating_sub(1) / len + self.count
    }
}

/// A launcher's kernels, which its first launch gets from the device.
pub struct Kernels {
    /// Their sources, to be compiled ahead together with others.
    pub sources: Vec<Source>,
    loaded: OnceLock<Vec<Kernel>>,
}

impl Kernels {
    /// Compiles nothing.
    pub fn new(sources: impl IntoIterator<Item = Source>) -> Kernels {
        Kernels { sources: sources.into_iter().collect(), loaded: OnceLock::new() }
    }

    /// Launches the kernel of the `index`th source.
    pub fn launch(&self, stream: &Stream, index: usize, launch: Launch, args: &[&dyn Arg]) -> Result<()> {
        let loaded = match self.loaded.get() {
            Some(loaded) => loaded,
            None => stream.device().compile(&self.sources).map(|loaded| self.loaded.get_or_init(|| loaded))?,
        };
        stream.launch(&loaded[index], launch, args)
    }
}
