//! The gated delta rule: launches `delta.cuh` for writing and `delta_chunks.cuh` for reading.

mod cases;

pub(crate) use cases::cases;
use hearth_quant::Delta;

use crate::launcher::Kernels;
use crate::{Arg, Columns, Error, Info, Launch, Parts, Result, Source, Stream};

/// As in the kernels.
const CHUNK: usize = 32;
/// The bytes of a `ChunkMix`.
const MIX_BYTES: usize = 4 * CHUNK * (CHUNK + 8) + 8 * CHUNK;

const BY_TOKEN: usize = 0;
const PREPARE: usize = 1;
const SCAN: usize = 2;

/// One launch's addresses.
#[derive(Clone, Copy, Debug)]
pub struct DeltaInputs {
    /// The step.
    pub parts: Parts,
    /// Where the state lies in each part's block: a multiple of 16.
    pub state_offset: usize,
    /// The rows that hold `q`, `k`, `v`, `log_decay` and `beta`.
    pub rows: [u64; 5],
    /// `f32 [token][head][value]`.
    pub out: u64,
}

/// Updates each sequence's recurrent matrices, `f32 [head][value][key]`, and queries them.
pub struct DeltaRule {
    shape: Delta,
    columns: [Columns; 5],
    /// The scan's values for a block, and its stages.
    scan: (usize, usize),
    kernels: Kernels,
}

impl DeltaRule {
    /// Writes the kernels for inputs in the `columns` of `q`, `k`, `v`, `log_decay` and `beta`, and compiles nothing.
    pub fn new(info: &Info, shape: Delta, columns: [Columns; 5]) -> Result<DeltaRule> {
        // Blocks are as narrow as lets them all run at once.
        let wide = shape.size >= 64 && shape.heads * shape.size / 32 > info.sms;
        DeltaRule::with_values(info, shape, columns, if wide { 64 } else { 32 })
    }

    /// As [`Self::new`], for benchmarks of other tiles.
    pub fn with_values(info: &Info, shape: Delta, columns: [Columns; 5], values: usize) -> Result<DeltaRule> {
        let Delta { key_heads, heads, size, decays_by_key, epsilon } = shape;
        if ![32, 64, 128].contains(&size) {
            return Err(Error::Unsupported(format!("a delta rule with heads of {size}: the sizes are 32, 64 and 128")));
        }
        if !columns[..3].iter().all(|columns| columns.is_aligned()) {
            return Err(Error::Unsupported("a delta rule whose inputs do not start at multiples of 4 values".into()));
        }
        let stages = (info.capabilities.shared_per_block / stage_bytes(size, values)).clamp(2, 4);
        let [q, k, v, decay, beta] = columns.map(|columns| columns.stride);
        // Told how few blocks must fit, the compiler overlaps its shuffles instead of saving registers.
        let source = |header: &str, name: &str, (threads, blocks): (usize, usize), more: &str, call: &str| {
            let text = format!(
                "#include \"{header}.cuh\"
constexpr DeltaShape S = {{.size = {size}, .heads = {heads}, .key_heads = {key_heads}, .q_stride = {q}, .k_stride = {k},
    .v_stride = {v}, .decay_stride = {decay}, .beta_stride = {beta}, .epsilon = {epsilon:e}f,
    .decays_by_key = {decays_by_key}}};
KERNEL({threads}, {blocks}) {name}(const Part* parts, DeltaRows rows, {more}) {{ {call}; }}"
            );
            Source::new(name, text)
        };
        let scan = format!(
            "static_assert(sizeof(ChunkStage<{size}, {values}>) == {}); delta_scan<S, {values}, {stages}>(parts, offset, rows, chunks)",
            stage_bytes(size, values)
        );
        let sources = [
            source("delta", "delta_tokens", (128, 2), "u64 offset", "delta_by_token<S>(parts, offset, rows)"),
            source(
                "delta_chunks",
                "delta_chunks",
                (128, 4),
                "int count, Chunk<S>* chunks",
                "delta_prepare<S>(parts, count, rows, chunks)",
            ),
            source("delta_chunks", "delta_states", (2 * values + 128, 1), "u64 offset, const Chunk<S>* chunks", &scan),
        ];
        let kernels = Kernels::new(sources.into_iter().take(if decays_by_key { PREPARE } else { SCAN + 1 }));
        Ok(DeltaRule { shape, columns, scan: (values, stages), kernels })
    }

    /// Its kernels, to be compiled ahead together with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// Bytes of a sequence's state, which starts as zeros.
    pub fn state_bytes(&self) -> usize {
        4 * self.shape.heads * self.shape.size * self.shape.size
    }

    /// The scratch memory that [`DeltaRule::read`] needs for up to `tokens` tokens in up to `parts` parts.
    pub fn scratch_bytes(&self, tokens: usize, parts: usize) -> usize {
        let Delta { key_heads, heads, size, decays_by_key, .. } = self.shape;
        let chunks = if decays_by_key { 0 } else { Parts { address: 0, count: parts, tokens }.runs(CHUNK) };
        chunks * (key_heads * keys_bytes(size) + heads * MIX_BYTES)
    }

    /// For a few tokens, as a dependent launch: it reads the parts and their state while earlier kernels still run.
    pub fn write(&self, stream: &Stream, inputs: &DeltaInputs) -> Result<()> {
        self.by_token(stream, inputs, true)
    }

    fn by_token(&self, stream: &Stream, inputs: &DeltaInputs, dependent: bool) -> Result<()> {
        let grid = [self.shape.heads * self.shape.size / 32, inputs.parts.count, 1];
        let launch = Launch { dependent, ..Launch::new(grid, 128) };
        self.kernels.launch(
            stream,
            BY_TOKEN,
            launch,
            &[&inputs.parts.address, &self.rows(inputs), &(inputs.state_offset as u64)],
        )
    }

    /// For many tokens. `scratch` is a multiple of 16.
    pub fn read(&self, stream: &Stream, inputs: &DeltaInputs, scratch: u64) -> Result<()> {
        if self.shape.decays_by_key {
            return self.by_token(stream, inputs, false);
        }
        let (Delta { key_heads, heads, size, .. }, (values, stages)) = (self.shape, self.scan);
        let (parts, rows) = (inputs.parts, self.rows(inputs));
        let launch = Launch::new([parts.runs(CHUNK), key_heads, 1], 128);
        self.kernels.launch(stream, PREPARE, launch, &[&parts.address, &rows, &(parts.count as i32), &scratch])?;
        let launch = Launch::new([heads * size / values, parts.count, 1], 2 * values + 128);
        let args: [&dyn Arg; _] = [&parts.address, &rows, &(inputs.state_offset as u64), &scratch];
        self.kernels.launch(stream, SCAN, launch.shared(stages * stage_bytes(size, values)), &args)
    }

    /// The kernels' `DeltaRows`.
    fn rows(&self, inputs: &DeltaInputs) -> [u64; 6] {
        std::array::from_fn(|i| self.columns.get(i).map_or(inputs.out, |columns| columns.address(inputs.rows[i])))
    }
}

fn keys_bytes(size: usize) -> usize {
    4 * CHUNK * (size + 8)
}

fn stage_bytes(size: usize, values: usize) -> usize {
    keys_bytes(size) + MIX_BYTES + 4 * CHUNK * (values + 4)
}
