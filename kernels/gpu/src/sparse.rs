//! Attention over a list of rows for each token: launches `sparse.cuh`.

use bytemuck::NoUninit;
use hearth_quant::sparse::Reach;

use crate::{Error, Info, Kernels, Launch, Parts, Result, Source, Stream};

/// As in the kernels.
const MOST_SPLITS: usize = 32;
const ADDRESS_BYTES: usize = 8 * 512;

/// The shape of sparse attention.
#[derive(Clone, Copy, Debug)]
pub struct SparseShape {
    /// Query heads.
    pub heads: usize,
    /// Key heads.
    pub kv_heads: usize,
    /// Values in a head: a multiple of 32, up to 512.
    pub size: usize,
    /// Whether a row's keys are followed by values. If not, they are their own.
    pub has_values: bool,
    /// The rows that a token sees.
    pub reach: Reach,
}

/// One launch's addresses. Rows are `f16`, and this step's are already in their pages.
#[derive(Clone, Copy, Debug)]
pub struct SparseInputs {
    /// The step.
    pub parts: Parts,
    /// Its [`Token`](crate::Token)s.
    pub tokens: u64,
    /// Where the rows lie in each page, and the ring of a window's rows in each block.
    pub offsets: [usize; 2],
    /// `f16 [token][head][size]`.
    pub q: u64,
    /// With a window, this step's rows, which the launch moves into the ring.
    pub fresh: u64,
    /// With a choice, `f32 [token][chosen]`.
    pub chosen: u64,
    /// An `f32` for each head.
    pub sinks: Option<u64>,
    /// Of [`Sparse::scratch_bytes`].
    pub scratch: u64,
    /// `f32 [token][head][size]`.
    pub out: u64,
    /// The factor on the scores.
    pub scale: f32,
    /// Whether to start early.
    pub dependent: bool,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct SparseArgs {
    addresses: [u64; 10],
    splits: i32,
    scale: f32,
}

/// The kernels for one shape, for steps of any length.
pub struct Sparse {
    shape: SparseShape,
    /// The launch for one token and one split.
    launch: Launch,
    /// Splits of all tokens that fill the card.
    budget: usize,
    kernels: Kernels,
}

impl Sparse {
    /// Chooses the tile, and compiles nothing.
    pub fn new(info: &Info, shape: SparseShape) -> Result<Sparse> {
        let SparseShape { heads, kv_heads, size, has_values, reach } = shape;
        // Two bands are as many as leave each thread the registers for heads of 512.
        let (bands, team) = ((heads / kv_heads).div_ceil(16).min(2), if size.is_multiple_of(64) { 4 } else { 2 });
        let stride = 2 * size + if size >= 64 && size.is_power_of_two() { 0 } else { 16 };
        let shared =
            |keys: usize| keys * (2 * (1 + usize::from(has_values)) * stride + 64 * bands * team) + ADDRESS_BYTES;
        let Some(keys) = [32, 16].into_iter().find(|&keys| shared(keys) <= info.capabilities.shared_per_block) else {
            return Err(Error::Unsupported(format!("sparse attention with keys and values of {size}")));
        };
        let (threads, tiles) = (32 * bands * team, kv_heads * (heads / kv_heads).div_ceil(16 * bands));
        let source = |name: &str, threads: usize| {
            let text = format!(
                "#include \"sparse.cuh\"
struct S {{
    static constexpr int HEADS = {heads}, KV_HEADS = {kv_heads}, SIZE = {size}, HAS_VALUES = {has_values}, SPAN = {},
        WINDOW = {}, RING = {}, CHOSEN = {}, BANDS = {bands}, TEAM = {team}, KEYS = {keys}, SHARED = {};
    static constexpr Blocks BLOCKS = Blocks::{:?};\n}};
KERNEL({threads}, 1) {name}_kernel(SparseArgs args) {{ {name}<S>(args); }}",
                reach.span,
                reach.window.unwrap_or(0),
                reach.ring().max(1),
                reach.chosen.unwrap_or(0),
                shared(keys),
                reach.blocks
            );
            Source::new(format!("{name}_kernel"), text)
        };
        Ok(Sparse {
            shape,
            launch: Launch::new([1, tiles, 1], threads).shared(shared(keys)),
            budget: info.sms / tiles,
            kernels: Kernels::new([source("attend_list", threads), source("finish_list", 128)]),
        })
    }

    /// Its kernels, to be compiled ahead together with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// The scratch memory for any step.
    pub fn scratch_bytes(&self) -> usize {
        4 * self.budget.max(1) * self.shape.heads * (self.shape.size + 4)
    }

    /// Queues its launches, whose geometry does not depend on positions.
    pub fn launch(&self, stream: &Stream, inputs: &SparseInputs) -> Result<()> {
        let SparseInputs { parts, tokens, offsets, q, fresh, chosen, sinks, scratch, out, scale, dependent } = *inputs;
        let (splits, [page, ring]) = ((self.budget / parts.tokens).clamp(1, MOST_SPLITS), offsets.map(|at| at as u64));
        let addresses = [parts.address, tokens, q, fresh, chosen, sinks.unwrap_or(0), out, scratch, page, ring];
        let args = SparseArgs { addresses, splits: splits as i32, scale };
        let grid = [parts.tokens, self.launch.grid[1], splits];
        self.kernels.launch(stream, 0, Launch { grid, dependent, ..self.launch }, &[&args])?;
        if splits == 1 && self.shape.reach.window.is_none() {
            return Ok(());
        }
        let grid = [parts.tokens, if splits > 1 { 1 + self.shape.heads } else { 1 }, 1];
        self.kernels.launch(stream, 1, Launch { dependent, ..Launch::new(grid, 128) }, &[&args])
    }
}
