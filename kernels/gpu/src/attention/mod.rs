//! Causal softmax attention over pages or a ring of keys and values: the host's side of `source/attention.cuh`.

mod cases;
mod tile;

use bytemuck::NoUninit;
pub(crate) use cases::cases;
use hearth_quant::Kv;
pub use tile::Tile;

use crate::launcher::Kernels;
use crate::{Error, Info, Kept, Launch, Parts, Result, Source, Stream};

const MERGE_THREADS: usize = 256;
const KEEP_THREADS: usize = 128;
/// Multiplications and additions for a multiprocessor in one launch, on RDNA and on NVIDIA's cards. Windows resets a card
/// after two seconds, and the slowest of each kind should need a quarter of that.
const LAUNCH_WORK: [u64; 2] = [40 << 30, 320 << 30];

/// The heads of an attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in a head: a multiple of 16.
    pub size: usize,
    /// How many tokens a query sees, itself included, where not all.
    pub window: Option<usize>,
    /// How keys and values are kept. With a window, only as f16.
    pub kv: Kv,
}

impl Shape {
    /// A layer's rows. A span has the keys as `[kv head][position][size]`, then the values likewise. For their
    /// bytes in 8 bits, see `source/packed.cuh`.
    pub fn kept(&self) -> Kept {
        Kept { window: self.window, row_bytes: self.kv.bytes(2 * self.kv_heads * self.size) }
    }

    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }
}

/// One layer's attention for one step. Addresses are the device's, aligned to 16 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The step. Empty parts in it cost some speed where the others have several tokens.
    pub parts: Parts,
    /// For a pass, the length of its longest sequence. A step without one can be captured in a graph.
    pub longest: Option<usize>,
    /// Where this layer starts in a page, or with a window in the block. The step's own keys and values are there already.
    pub layer_offset: usize,
    /// The queries as f16 `[token][head][size]`, not scaled.
    pub q: u64,
    /// The result as f32 `[token][head][size]`.
    pub out: u64,
    /// [`Attention::scratch_bytes`], which start with the rows that spill from a ring.
    pub scratch: u64,
    /// The factor on the scores, above zero.
    pub scale: f32,
    /// For each query head, an unscaled f32 score that joins the softmax and has no value.
    pub sinks: Option<u64>,
}

/// The twin of `AttentionArgs` in `source/attention_jobs.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Args {
    parts: u64,
    q: u64,
    out: u64,
    partials: u64,
    sinks: u64,
    layer_offset: u64,
    spill: u64,
    tokens: i32,
    part_count: i32,
    wave: i32,
    budget: i32,
    window: i32,
    scale: f32,
    first_block: u32,
    unused: u32,
}

/// The kernels for one shape, for steps of any length.
pub struct Attention {
    /// One for each of [`Self::ROWS`].
    plans: Vec<Plan>,
    /// Two for each plan, and one for a ring.
    kernels: Kernels,
}

impl Attention {
    /// The most rows of a part for each plan: one token, a draft, a prompt.
    const ROWS: [usize; 3] = [16, 64, usize::MAX];

    /// Chooses the tiles for a device.
    pub fn new(info: &Info, shape: Shape) -> Result<Attention> {
        let Shape { heads, kv_heads, size, window, kv } = shape;
        let valid = size > 0 && heads > 0 && window != Some(0) && heads.is_multiple_of(kv_heads);
        let valid = valid && (window.is_none() || kv == Kv::F16);
        let choose = |&rows| valid.then(|| Tile::choose(size, rows, &info.capabilities)).flatten();
        let Some(tiles) = Self::ROWS.iter().map(choose).collect::<Option<Vec<_>>>() else {
            return Err(Error::Unsupported(format!("attention with {heads} heads of {size} on {kv_heads} key heads")));
        };
        Ok(Self::with_tiles(info, shape, &tiles))
    }

    /// The same with tiles of the caller's choice. The last serves all larger steps.
    pub fn with_tiles(info: &Info, shape: Shape, tiles: &[Tile]) -> Attention {
        let plans: Vec<_> = tiles.iter().map(|&tile| Plan::new(info, shape, tile)).collect();
        let (kept, bytes) = (shape.kept(), 2 * shape.size);
        let keep = format!(
            "#include \"attention_jobs.cuh\"
            KERNEL({KEEP_THREADS}) attention_keep(AttentionArgs args) {{
                {kept}{{args.layer_offset, args.spill}}.keep_last<{bytes}>(args.parts);
            }}"
        );
        let keep = shape.window.map(|_| Source::new("attention_keep", keep));
        Attention { kernels: Kernels::new(plans.iter().flat_map(Plan::sources).chain(keep)), plans }
    }

    /// Its kernels, for compiling them along with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// Bytes of scratch memory for any step of up to `tokens` tokens.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        let bytes = |plan: &Plan| plan.max_budget() * plan.tile.rows() * (plan.shape.size + 1) * 4;
        let partials = self.plans[..=self.plan_for(tokens)].iter().map(bytes).max().unwrap_or(0);
        self.plans[0].shape.kept().spill_bytes(tokens) + partials
    }

    fn plan_for(&self, longest_part: usize) -> usize {
        let rows = longest_part * self.plans[0].shape.group();
        Self::ROWS.partition_point(|&most| most < rows).min(self.plans.len() - 1)
    }

    /// Queues two dependent launches, whose geometry does not depend on positions, and a third if rows may spill. A
    /// pass deep in a context takes more, so that each is short.
    ///
    /// They read the parts, the page tables and the rows of earlier steps before they wait for the kernel before them.
    /// So a kernel that writes those must not release its dependents early.
    pub fn launch(&self, stream: &Stream, call: &Call) -> Result<()> {
        if !(call.scale > 0.0 && call.scale.is_finite()) {
            return Err(Error::Unsupported(format!("attention with scale {}", call.scale)));
        }
        let Parts { address: parts, count, tokens } = call.parts;
        let Some(other_parts) = count.min(tokens).checked_sub(1) else { return Ok(()) };
        let index = self.plan_for(tokens - other_parts);
        let plan @ Plan { tile, shape, .. } = self.plans[index];
        let rows = tokens * shape.group();
        let row_tiles = (rows.div_ceil(tile.rows()) + other_parts).min(tokens * shape.group().div_ceil(tile.rows()));
        let units = row_tiles * shape.kv_heads;
        let budget = plan.budget(units % plan.wave);
        let spill_bytes = shape.kept().spill_bytes(tokens);
        let args = Args {
            parts,
            q: call.q,
            out: call.out,
            partials: call.scratch + spill_bytes as u64,
            sinks: call.sinks.unwrap_or(0),
            layer_offset: call.layer_offset as u64,
            spill: call.scratch,
            tokens: tokens as i32,
            part_count: count as i32,
            wave: plan.wave as i32,
            budget: budget as i32,
            window: shape.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
            scale: call.scale,
            first_block: 0,
            unused: 0,
        };
        // Of several parts, the short ones may each take blocks beyond the budget.
        let blocks = budget + if other_parts == 0 { units - units % plan.wave } else { units };
        let at_once = call.longest.map_or(blocks, |longest| plan.blocks_at_once(longest));
        for first in (0..blocks).step_by(at_once) {
            let launch = Launch::new([at_once.min(blocks - first), 1, 1], tile.threads());
            let launch = Launch { dependent: first == 0, ..launch.shared(tile.shared(shape.size)) };
            self.kernels.launch(stream, 2 * index, launch, &[&Args { first_block: first as u32, ..args }])?;
        }

        let threads = rows.min(tile.rows()) * shape.size / 4 * plan.merge_ways();
        let launch = Launch::new([threads.div_ceil(MERGE_THREADS), units.min(budget.div_ceil(2)), 1], MERGE_THREADS);
        self.kernels.launch(stream, 2 * index + 1, launch.dependent(), &[&args])?;
        if spill_bytes > 0 {
            let launch = Launch::new([shape.kept().rows(), count, 1], KEEP_THREADS);
            self.kernels.launch(stream, 2 * self.plans.len(), launch, &[&args])?;
        }
        Ok(())
    }
}

/// A tile on a device.
#[derive(Clone, Copy)]
struct Plan {
    shape: Shape,
    tile: Tile,
    /// Blocks that run at once.
    wave: usize,
    /// Of [`LAUNCH_WORK`].
    launch_work: u64,
}

impl Plan {
    fn new(info: &Info, shape: Shape, tile: Tile) -> Plan {
        let blocks = tile.blocks.min(info.capabilities.blocks_per_sm(tile.shared(shape.size))).max(1);
        let launch_work = LAUNCH_WORK[usize::from(info.capabilities.native_mma)];
        Plan { shape, tile: Tile { blocks, ..tile }, wave: blocks * info.sms, launch_work }
    }

    /// The most blocks for one launch, in whole waves, where sequences have up to `longest` tokens.
    fn blocks_at_once(&self, longest: usize) -> usize {
        let keys = longest.clamp(1, self.shape.window.unwrap_or(usize::MAX));
        let work = 4 * self.tile.blocks * self.tile.rows() * self.shape.size * keys;
        self.wave * (self.launch_work / work as u64).max(1) as usize
    }

    fn max_budget(&self) -> usize {
        self.wave * if self.tile.is_small() { 1 } else { 2 }
    }

    /// The blocks that `units` units share: one wave if they nearly fill it, since each split costs a partial result.
    fn budget(&self, units: usize) -> usize {
        if self.wave % units.max(1) * 8 <= self.wave { self.wave } else { self.max_budget() }
    }

    /// Few rows in many splits need many threads for a value.
    fn merge_ways(&self) -> usize {
        if self.tile.is_small() { 8 } else { 1 }
    }

    fn sources(&self) -> [Source; 2] {
        let (Shape { heads, kv_heads, size, .. }, tile, kept) = (self.shape, self.tile, self.shape.kept());
        let Tile { teams, team, bands, keys, stages, blocks } = tile;
        let (rows, threads, shared, small) = (tile.rows(), tile.threads(), tile.shared(size), tile.is_small());
        let (ways, min_tiles) = (self.merge_ways(), if small { 1 } else { 256 / keys });
        let packed = self.shape.kv == Kv::Q8;
        // All of a thread's loads at once, where registers allow.
        let batch = (self.wave / kv_heads).div_ceil(ways).clamp(1, if small { 9 } else { 8 });
        let source = |name: &str, header: &str, bounds: String| {
            let text = format!(
                "#include \"{header}\"
                struct S {{
                    using Kept = ::{kept};
                    static constexpr int HEADS = {heads}, KV_HEADS = {kv_heads}, SIZE = {size}, SHARED = {shared};
                    static constexpr int TEAMS = {teams}, TEAM = {team}, BANDS = {bands}, ROWS = {rows};
                    static constexpr int KEYS = {keys}, STAGES = {stages}, READS_AHEAD = {small}, PACKED = {packed};
                    static constexpr int MIN_TILES = {min_tiles}, MERGE_WAYS = {ways}, MERGE_BATCH = {batch};
                }};
                KERNEL({bounds}) attention_{name}(AttentionArgs args) {{ {name}<S>(args); }}"
            );
            Source::new(format!("attention_{name}"), text)
        };
        [
            source("attend", "attention.cuh", format!("{threads}, {blocks}")),
            source("merge", "attention_jobs.cuh", MERGE_THREADS.to_string()),
        ]
    }
}

#[test]
fn a_deep_pass_takes_several_launches_only_on_a_slow_card() {
    let launches = |capabilities, sms, longest| {
        let info = Info { name: String::new(), arch: String::new(), sms, capabilities };
        let shape = Shape { heads: 16, kv_heads: 2, size: 256, window: None, kv: Kv::F16 };
        let plan = Attention::new(&info, shape).unwrap().plans[2];
        (16_384 * shape.heads / plan.tile.rows()).div_ceil(plan.blocks_at_once(longest))
    };
    assert_eq!(launches(crate::Capabilities::HOPPER, 132, 131_072), 1);
    assert_eq!([4096, 131_072].map(|longest| launches(crate::Capabilities::RDNA, 40, longest)), [1, 21]);
}
