//! The choice of each token's best blocks: launches `select.cuh`.

use bytemuck::NoUninit;

use crate::{Error, Info, Kernels, Launch, PAGE, Parts, Result, Source, Stream};

const SCORE_WARPS: usize = 4;
/// Threads that pick for one token: many where few tokens have to fill the card.
const PICK_THREADS: [usize; 2] = [1024, 256];
/// Scores that a pass keeps at a time. It takes its tokens in batches that have no more.
const MOST_SCORES: usize = 16 << 20;

/// The shape of a selection.
#[derive(Clone, Copy, Debug)]
pub struct SelectShape {
    /// Heads in a query.
    pub heads: usize,
    /// Values in a head and in a key.
    pub size: usize,
    /// Tokens for each key.
    pub span: usize,
    /// Keys to choose.
    pub count: usize,
    /// The longest sequence.
    pub context: usize,
}

impl SelectShape {
    /// Bytes of a page, which holds `f16 [key][size]`.
    pub fn page_bytes(&self) -> usize {
        2 * PAGE / self.span * self.size
    }

    /// The scratch memory for up to `tokens` tokens.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        let pitch = self.pitch(self.context);
        4 * (tokens * pitch).min(MOST_SCORES.max(8 * pitch))
    }

    fn pitch(&self, tokens: usize) -> usize {
        (tokens / self.span + 1).next_multiple_of(4)
    }

    /// Tokens whose heads a warp holds.
    fn run(&self) -> usize {
        64 / self.heads.next_power_of_two().max(4)
    }
}

/// One launch's addresses.
#[derive(Clone, Copy, Debug)]
pub struct SelectInputs {
    /// The step.
    pub parts: Parts,
    /// Its [`Token`](crate::Token)s.
    pub tokens: u64,
    /// For a pass, the length of its longest sequence. A step without one can be captured in a graph.
    pub longest: Option<usize>,
    /// Where the keys lie in each page, this step's included.
    pub page_offset: usize,
    /// `f16 [token][head][size]`.
    pub q: u64,
    /// The first token's weights, one `f32` for each head, and the values from there to the next token's.
    pub weights: Option<(u64, usize)>,
    /// Of [`SelectShape::scratch_bytes`].
    pub scratch: u64,
    /// `f32 [token][count]`: the chosen keys' numbers in order, then −1.
    pub out: u64,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct SelectArgs {
    addresses: [u64; 7],
    numbers: [i32; 6],
}

/// Scores each token's keys, and chooses the best.
pub struct Select {
    shape: SelectShape,
    sms: usize,
    kernels: Kernels,
}

impl Select {
    /// Writes the kernels, and compiles nothing.
    pub fn new(info: &Info, shape: SelectShape) -> Result<Select> {
        let SelectShape { heads, size, span, count, .. } = shape;
        if heads > 64 || size > 128 || !size.is_multiple_of(32) {
            return Err(Error::Unsupported(format!("a selection by {heads} heads of {size} values")));
        }
        let source = |name: &str, threads: usize, call: &str| {
            let text = format!(
                "#include \"select.cuh\"
struct S {{ enum : int {{ HEADS = {heads}, SIZE = {size}, SPAN = {span}, COUNT = {count}, TOKENS = {}, HOLDS = {} }}; }};
KERNEL({threads}) {name}(SelectArgs args) {{ {call}(args); }}",
                shape.run(),
                info.capabilities.native_mma
            );
            Source::new(name, text)
        };
        let [few, many] = PICK_THREADS.map(|threads| source("pick", threads, &format!("pick_best<S, {threads}>")));
        let kernels = Kernels::new([source("score", 32 * SCORE_WARPS, "score_keys<S>"), few, many]);
        Ok(Select { shape, sms: info.sms, kernels })
    }

    /// Its kernels, to be compiled ahead together with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// Queues its launches.
    pub fn launch(&self, stream: &Stream, inputs: &SelectInputs) -> Result<()> {
        let SelectInputs { parts, tokens, longest, page_offset, q, weights, scratch, out } = *inputs;
        let (shape, (weights, weights_stride), dependent) = (self.shape, weights.unwrap_or((0, 0)), longest.is_none());
        let pitch = shape.pitch(longest.unwrap_or(shape.context));
        let batch = shape.scratch_bytes(parts.tokens) / 4 / pitch;
        let (together, waves, pick) = if dependent { (1, 2, 0) } else { (SCORE_WARPS, 6, 1) };
        for first in (0..parts.tokens).step_by(batch) {
            let end = parts.tokens.min(first + batch);
            let args = SelectArgs {
                addresses: [parts.address, tokens, q, weights, scratch, out, page_offset as u64],
                numbers: [parts.count, first, end, pitch, weights_stride, together].map(|number| number as i32),
            };
            // The numbers that `runs.cuh` may give to runs with these tokens.
            let runs = (end - 1) / shape.run() + parts.count - (first / shape.run()).saturating_sub(1);
            let across = runs.div_ceil(together);
            let down = (waves * self.sms).div_ceil(across).min(pitch.div_ceil(64));
            let launch = Launch { dependent, ..Launch::new([across, down, 1], 32 * SCORE_WARPS) };
            self.kernels.launch(stream, 0, launch, &[&args])?;
            let launch = Launch { dependent, ..Launch::new([end - first, 1, 1], PICK_THREADS[pick]) };
            self.kernels.launch(stream, 1 + pick, launch, &[&args])?;
        }
        Ok(())
    }
}
