//! Routed experts for reading: launches `experts.cuh`.

mod cases;

use bytemuck::NoUninit;
pub(crate) use cases::cases;
use hearth_quant::{Activation, Format, Mixing};

use crate::launcher::Kernels;
use crate::tile::{Family, Operands, Tile};
use crate::{Columns, Error, Info, Launch, Result, Source, Stream};

/// On an H100, with 256 experts of 2048 × 512, the second is 5% faster at an average of 32 tokens and 11% slower at 128.
/// A third one of 32 tokens gained under 5% on the shortest prompts.
const FAMILIES: [Family; 2] = [
    Family { tile: Tile::new(128, 4, 1, 2), narrower: &[32, 64, 96], from: 48 },
    Family { tile: Tile::new(64, 4, 1, 3), narrower: &[8, 16, 32, 48], from: 0 },
];

const ROUTE: usize = 0;
const GROUP: usize = 1;
const FIT: usize = 2;
const PRODUCTS: usize = 3;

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
    /// How gate and up become the hidden value.
    pub activation: Activation,
    /// Whether the three products have biases.
    pub biased: bool,
    /// Whether each token's row has a unit.
    pub in_units: bool,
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
    /// `f32 [expert][row]` for gate, up and down, where the shape has biases.
    pub biases: [u64; 3],
    /// `f32 [expert]`: a last factor for each, or 0 for none.
    pub scales: u64,
    /// `f32 [token]`: what its row has been divided by, where the shape has units.
    pub units: u64,
}

/// Routes many tokens, and multiplies each expert with all of its tokens at once.
pub struct Experts {
    shape: ExpertsShape,
    /// For each kept family: from how many tokens on, and the tiles of the two products.
    tiles: Vec<(usize, [Tile; 2])>,
    kernels: Kernels,
}

/// The kernels' `Pass`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Pass {
    addresses: [u64; 8],
    biases: [u64; 3],
    scales: u64,
    units: u64,
    tokens: i32,
    batch_len: i32,
    batch_count: i32,
    offsets: [u32; 3],
}

impl Experts {
    /// Chooses the kernels, and compiles nothing.
    pub fn new(info: &Info, shape: ExpertsShape) -> Result<Experts> {
        Experts::with_tiles(info, shape, &FAMILIES)
    }

    /// As [`Self::new`], for benchmarks of other tiles.
    pub fn with_tiles(info: &Info, shape: ExpertsShape, families: &[Family]) -> Result<Experts> {
        let ExpertsShape { count, used, width, hidden, formats: [gate, up, down], .. } = shape;
        if used == 0 || used > count.min(32) || count > 1024 {
            return Err(Error::Unsupported(format!("{used} of {count} experts: the limit is 32 of 1024")));
        }
        let operands = [
            Operands { formats: [gate, up], cols: width }.check()?,
            Operands { formats: [down; 2], cols: hidden }.check()?,
        ];
        let source = |name: &str, bounds: &str, parameters: &str, call: &str| {
            let (constants, kernel) = (shape.constants(), format!("KERNEL({bounds}) {name}(Pass pass{parameters})"));
            Source::new(name, format!("#include \"experts.cuh\"\n{constants}\n{kernel} {{ {call}; }}"))
        };
        let mut sources = vec![
            source("experts_route", "128", ", float* rank, float* weights", "route_tokens<S>(pass, rank, weights)"),
            source("experts_group", "256", "", "group_pairs<S>(pass)"),
            source("experts_fit", "256", "", "fit_hidden<S>(pass)"),
        ];
        let products = [
            (
                "experts_widen",
                format!("Widen<S, {}, {gate:?}, {up:?}>", activation_type(shape.activation)),
                ", const u64* slots, const u16* rows",
            ),
            ("experts_narrow", format!("Narrow<S, {down:?}>"), ", const u64* slots, float* rows"),
        ];
        let mut tiles = vec![];
        for family in families {
            let fitted = operands.map(|operands| family.tile.fitted(operands, &info.capabilities));
            if family.from > 0 && !fitted.iter().all(|tile| tile.suits(&info.capabilities)) {
                continue;
            }
            tiles.push((family.from, fitted));
            for (((name, product, parameters), tile), operands) in products.iter().zip(fitted).zip(operands) {
                let narrower = family.narrower.iter().map(|&len| format!("{}, ", tile.narrowed(len, operands)));
                let call = format!("run_batch<{product}, {}{tile}>(pass, slots, rows)", String::from_iter(narrower));
                sources.push(source(name, &tile.bounds(), parameters, &call));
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
        self.scratch_offsets(tokens)[5] as usize
    }

    /// Fills `routing` from the f32 rows at `rank` and `weights`.
    pub fn route(&self, stream: &Stream, routing: &Routing, rank: u64, weights: u64) -> Result<()> {
        let (pass, pairs) = (self.pass(routing), routing.tokens * self.shape.used);
        let (rank, weights) = (self.shape.rank.address(rank), self.shape.weights.address(weights));
        stream.fill(routing.counts, 0, 4 * self.shape.count)?;
        let launch = Launch::new([routing.tokens.div_ceil(4), 1, 1], 128);
        self.kernels.launch(stream, ROUTE, launch, &[&pass, &rank, &weights])?;
        self.kernels.launch(stream, GROUP, Launch::new([pairs.div_ceil(256), 1, 1], 256), &[&pass])
    }

    /// Applies the experts that have a slot to `x`, rows of f16. `slots` is a table with a `u64` for each expert: its
    /// slot's address, or 0 to leave it out. `out` is `f32 [token][used][width]`, and gets the results without factors;
    /// the rows of experts that are left out stay as they are. One routing serves any number of calls.
    pub fn multiply(&self, stream: &Stream, routing: &Routing, slots: u64, x: u64, out: u64) -> Result<()> {
        self.product(0, stream, routing, slots, x)?;
        let pass = self.pass(routing);
        self.kernels.launch(
            stream,
            FIT,
            Launch::new([(routing.tokens * self.shape.used).div_ceil(256), 1, 1], 256),
            &[&pass],
        )?;
        self.product(1, stream, routing, slots, out)
    }

    /// One half of [`Experts::multiply`]: 0 is gate and up, which read `rows`, and 1 is down, which writes them.
    pub fn product(&self, half: usize, stream: &Stream, routing: &Routing, slots: u64, rows: u64) -> Result<()> {
        let (pass, choice) = (self.pass(routing), self.choose(routing.tokens));
        let (tile, height) = (self.tiles[choice].1[half], [2 * self.shape.hidden, self.shape.width][half]);
        let launch = tile.launch([height.div_ceil(tile.height()), pass.batch_count as usize, 1]);
        self.kernels.launch(stream, PRODUCTS + 2 * choice + half, launch, &[&pass, &slots, &rows])
    }

    fn choose(&self, tokens: usize) -> usize {
        let average = tokens * self.shape.used / self.shape.count;
        self.tiles.iter().position(|&(from, _)| average >= from).expect("the last family takes any number")
    }

    /// Of the hidden values, their coarse copies, the turns, the sorted pairs, the batches, and the end.
    fn scratch_offsets(&self, tokens: usize) -> [u64; 6] {
        let (pairs, mut end) = (tokens * self.shape.used, 0);
        [0, 2 * self.shape.hidden, 2 * self.shape.hidden, 4, 4, 16].map(|bytes| {
            end += (pairs * bytes).next_multiple_of(16) as u64;
            end
        })
    }

    fn pass(&self, &Routing { tokens, ids, factors, counts, scratch, biases, scales, units }: &Routing) -> Pass {
        let [hidden, coarse, turns, sorted, batches, _] = self.scratch_offsets(tokens).map(|offset| scratch + offset);
        let (pairs, len) = (tokens * self.shape.used, self.tiles[self.choose(tokens)].1[0].tokens);
        // Each expert with a token can leave one batch short.
        let count = (pairs + pairs.min(self.shape.count) * (len - 1)) / len;
        let addresses = [ids, factors, counts, hidden, coarse, turns, sorted, batches];
        Pass {
            addresses,
            biases,
            scales,
            units,
            tokens: tokens as i32,
            batch_len: len as i32,
            batch_count: count as i32,
            offsets: self.shape.offsets.map(|offset| offset as u32),
        }
    }
}

impl ExpertsShape {
    fn constants(&self) -> String {
        let ExpertsShape { count, used, width, hidden, mixing, biased, in_units, .. } = self;
        let (rank, weights) = (self.rank.stride, self.weights.stride);
        format!(
            "constexpr ExpertsShape S = {{.count = {count}, .used = {used}, .width = {width}, .hidden = {hidden},
    .mixing = Mixing::{mixing:?}, .biased = {biased}, .in_units = {in_units}, .rank_stride = {rank},
    .weights_stride = {weights}}};"
        )
    }
}

/// The type of `functions.cuh` that computes it.
pub fn activation_type(Activation { function, limit, up_offset }: Activation) -> String {
    format!("Activation<Function::{function:?}, {}u, {}u>", limit.unwrap_or(0.0).to_bits(), up_offset.to_bits())
}
