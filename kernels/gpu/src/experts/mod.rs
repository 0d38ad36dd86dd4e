//! Routed experts for reading: launches `experts.cuh`.

mod cases;

pub(crate) use cases::cases;
use hearth_quant::{Format, Function, Mixing};

use crate::launcher::Kernels;
use crate::tile::{Family, Operands, Tile};
use crate::{Arg, Columns, Error, Info, Launch, Result, Source, Stream};

const FAMILIES: [Family; 3] = [
    Family { tile: Tile::new(128, 4, 1, 2), narrower: &[32, 64, 96], from: 48 },
    Family { tile: Tile::new(64, 4, 1, 3), narrower: &[16, 32], from: 12 },
    Family { tile: Tile::new(32, 4, 1, 4), narrower: &[8, 16], from: 0 },
];

const ROUTE: usize = 0;
const GROUP: usize = 1;
const PRODUCTS: usize = 2;

/// One layer's routed experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsShape {
    /// How many there are.
    pub count: usize,
    /// How many a token uses.
    pub used: usize,
    /// Values in a token's row.
    pub width: usize,
    /// Values inside an expert.
    pub hidden: usize,
    /// How the chosen experts' weights become factors.
    pub mixing: Mixing,
    /// The function on the gate.
    pub activation: Function,
    /// The formats of gate, up and down.
    pub formats: [Format; 3],
    /// Where those start in a slot, at multiples of 16 bytes. The 16 bytes after each must be readable.
    pub offsets: [usize; 3],
    /// The values by which experts are chosen.
    pub rank: Columns,
    /// The values that become their factors.
    pub weights: Columns,
}

/// The device memory in which one pass's routing lies.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// The tokens of the pass.
    pub tokens: usize,
    /// `i32 [token][used]`: the chosen experts, the best first.
    pub ids: u64,
    /// `f32 [token][used]`: their factors.
    pub factors: u64,
    /// `i32 [expert]`: how many tokens chose each.
    pub counts: u64,
    /// [`Experts::scratch_bytes`] bytes at a multiple of 16, which must be left alone between the calls.
    pub scratch: u64,
}

/// Routes many tokens, and multiplies each expert with all of its tokens at once.
pub struct Experts {
    shape: ExpertsShape,
    /// For each kept family: from how many tokens on, and the tiles of the two products.
    tiles: Vec<(usize, [Tile; 2])>,
    kernels: Kernels,
}

/// How a pass is cut up, and the offsets in its scratch memory.
struct Layout {
    choice: usize,
    pairs: usize,
    batch_len: usize,
    batch_count: usize,
    /// Of the hidden values, the turns, the sorted pairs, the batches, and the end.
    offsets: [u64; 5],
}

impl Experts {
    /// Chooses the kernels, and compiles nothing.
    pub fn new(info: &Info, shape: ExpertsShape) -> Result<Experts> {
        Experts::with_tiles(info, shape, &FAMILIES)
    }

    /// As [`Self::new`], for benchmarks of other tiles.
    pub fn with_tiles(info: &Info, shape: ExpertsShape, families: &[Family]) -> Result<Experts> {
        let ExpertsShape { count, used, width, hidden, mixing, activation, formats: [gate, up, down], .. } = shape;
        if used == 0 || used > count.min(32) || count > 1024 {
            return Err(Error::Unsupported(format!("{used} of {count} experts: the limit is 32 of 1024")));
        }
        let (widen, narrow) = ([gate, up], [down; 2]);
        let operands =
            [Operands { formats: &widen, cols: width }.check()?, Operands { formats: &narrow, cols: hidden }.check()?];
        let (rank, weights) = (shape.rank.stride, shape.weights.stride);
        let mut sources = vec![
            source(
                "experts_route",
                "128",
                "const float* rank, const float* weights, int tokens, int* ids, float* factors, int* counts, int* turns",
                &format!(
                    "route_tokens<{count}, {used}, Mixing::{mixing:?}>(rank, {rank}, weights, {weights}, tokens, ids, factors, counts, turns)"
                ),
            ),
            source(
                "experts_group",
                "256",
                "const int* ids, const int* counts, const int* turns, int pairs, int len, int count, int* sorted, Batch* batches",
                &format!("group_pairs<{count}>(ids, counts, turns, pairs, len, count, sorted, batches)"),
            ),
        ];
        let products = [
            (
                "experts_widen",
                format!("Widen<{gate:?}, {up:?}, {width}, {hidden}, {used}, Function::{activation:?}>"),
                "u16",
                "gate, up",
            ),
            ("experts_narrow", format!("Narrow<{down:?}, {width}, {hidden}>"), "float", "down"),
        ];
        let mut tiles = vec![];
        for family in families {
            let fitted = operands.map(|operands| family.tile.fitted(operands, &info.capabilities));
            if family.from > 0 && !fitted.iter().all(|tile| tile.overlaps(&info.capabilities)) {
                continue;
            }
            tiles.push((family.from, fitted));
            for (((name, product, out, at), tile), operands) in products.iter().zip(fitted).zip(operands) {
                let narrower: String =
                    family.narrower.iter().map(|&len| format!("{}, ", tile.narrowed(len, operands))).collect();
                let parameters = format!(
                    "const Batch* batches, const u64* slots, const int* sorted, const u16* x, {out}* out, u64 gate, u64 up, u64 down"
                );
                let call = format!("run_batch<{product}, {narrower}{tile}>(batches, slots, {at}, sorted, x, out)");
                sources.push(source(name, &tile.bounds(), &parameters, &call));
            }
        }
        Ok(Experts { shape, tiles, kernels: Kernels::new(sources) })
    }

    /// Its kernels, to be compiled ahead together with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// The size of [`Routing::scratch`] for up to `tokens` tokens.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.layout(tokens).offsets[4] as usize
    }

    /// Fills `routing` from the f32 rows at `rank` and `weights`.
    pub fn route(&self, stream: &Stream, routing: &Routing, rank: u64, weights: u64) -> Result<()> {
        let Routing { tokens, ids, factors, counts, scratch } = *routing;
        let Layout { pairs, batch_len, batch_count, offsets, .. } = self.layout(tokens);
        let [_, turns, sorted, batches, _] = offsets.map(|offset| scratch + offset);
        stream.fill(counts, 0, 4 * self.shape.count)?;
        let (rank, weights) = (self.shape.rank.address(rank), self.shape.weights.address(weights));
        let args: [&dyn Arg; _] = [&rank, &weights, &(tokens as i32), &ids, &factors, &counts, &turns];
        self.kernels.launch(stream, ROUTE, Launch::new([tokens.div_ceil(4), 1, 1], 128), &args)?;
        let sizes = [pairs, batch_len, batch_count].map(|size| size as i32);
        let args: [&dyn Arg; _] = [&ids, &counts, &turns, &sizes[0], &sizes[1], &sizes[2], &sorted, &batches];
        self.kernels.launch(stream, GROUP, Launch::new([pairs.div_ceil(256), 1, 1], 256), &args)
    }

    /// Applies the experts that have a slot to `x`, rows of f16. `slots` is a table with a `u64` for each expert: its
    /// slot's address, or 0 to leave it out. `out` is `f32 [token][used][width]`, and gets the results without factors;
    /// the rows of experts that are left out stay as they are. One routing serves any number of calls.
    pub fn multiply(&self, stream: &Stream, routing: &Routing, slots: u64, x: u64, out: u64) -> Result<()> {
        self.product(0, stream, routing, slots, x, out)?;
        self.product(1, stream, routing, slots, x, out)
    }

    /// Gate and up (0) or down (1) alone.
    pub fn product(
        &self,
        which: usize,
        stream: &Stream,
        routing: &Routing,
        slots: u64,
        x: u64,
        out: u64,
    ) -> Result<()> {
        let Layout { choice, batch_count, offsets, .. } = self.layout(routing.tokens);
        let [hidden, _, sorted, batches, _] = offsets.map(|offset| routing.scratch + offset);
        let [gate, up, down] = self.shape.offsets.map(|offset| offset as u64);
        let (rows, from, to) = [(2 * self.shape.hidden, x, hidden), (self.shape.width, hidden, out)][which];
        let tile = self.tiles[choice].1[which];
        let launch = tile.launch([rows.div_ceil(32 * tile.warps), batch_count, 1]);
        let args: [&dyn Arg; _] = [&batches, &slots, &sorted, &from, &to, &gate, &up, &down];
        self.kernels.launch(stream, PRODUCTS + 2 * choice + which, launch, &args)
    }

    fn layout(&self, tokens: usize) -> Layout {
        let ExpertsShape { count, used, hidden, .. } = self.shape;
        let pairs = tokens * used;
        let choice = self.tiles.iter().position(|(from, _)| pairs >= from * count).expect("the last takes any number");
        let batch_len = self.tiles[choice].1[0].tokens;
        // Each expert with a token can leave one batch short.
        let batch_count = (pairs + pairs.min(count) * (batch_len - 1)) / batch_len;
        let mut end = 0;
        let offsets = [0, 2 * hidden * pairs, 4 * pairs, 4 * pairs, 16 * pairs].map(|bytes| {
            end += bytes.next_multiple_of(16) as u64;
            end
        });
        Layout { choice, pairs, batch_len, batch_count, offsets }
    }
}

fn source(name: &str, bounds: &str, parameters: &str, call: &str) -> Source {
    Source::new(name, format!("#include \"experts.cuh\"\nKERNEL({bounds}) {name}({parameters}) {{ {call}; }}"))
}
