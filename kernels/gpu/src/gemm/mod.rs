//! Dense products for reading: launches `gemm.cuh` on the tile that suits the number of tokens.

mod cases;

pub(crate) use cases::cases;
use hearth_quant::Format;

use crate::launcher::Kernels;
use crate::tile::{Operands, Tile};
use crate::{Arg, Epilogue, Info, Result, Source, Stream};

/// From the largest, which is fastest once it fills the card, to the smallest.
const TILES: [Tile; 4] =
    [Tile::new(128, 4, 1, 2), Tile::new(64, 4, 1, 2), Tile::new(64, 2, 2, 1), Tile::new(32, 1, 4, 1)];

/// Token tiles that run together over all the rows.
const BAND: usize = 8;

/// The format and the size of a stored matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    /// How its values are stored.
    pub format: Format,
    /// Its rows, each of which gives one result.
    pub rows: usize,
    /// Values in a row.
    pub cols: usize,
}

/// Multiplies many tokens with any matrix of one shape.
pub struct Gemm {
    rows: usize,
    own: usize,
    sms: usize,
    tiles: Vec<Tile>,
    kernels: Kernels,
}

impl Gemm {
    /// Chooses the kernels, and compiles nothing.
    pub fn new(info: &Info, shape: MatrixShape, epilogue: &Epilogue) -> Result<Gemm> {
        Gemm::with_tiles(info, shape, epilogue, &TILES, 4)
    }

    /// As [`Self::new`], for benchmarks of other tiles.
    pub fn with_tiles(
        info: &Info,
        shape: MatrixShape,
        epilogue: &Epilogue,
        wishes: &[Tile],
        own: usize,
    ) -> Result<Gemm> {
        let MatrixShape { format, rows, cols } = shape;
        let (formats, can) = (vec![format; own / 2], &info.capabilities);
        let operands = Operands { formats: &formats, cols }.check()?;
        let mut tiles: Vec<_> = wishes.iter().map(|wish| wish.fitted(operands, can)).collect();
        let smallest = tiles.pop();
        tiles.retain(|tile| tile.overlaps(can) && rows > tile.warps * own * 4);
        tiles.extend(smallest);
        let kernels = Kernels::new(tiles.iter().map(|tile| {
            let call = format!("gemm<{tile}, {format:?}, {rows}, {cols}, {own}>(matrix_, x_, tokens_, end)");
            epilogue.kernel("gemm", &tile.bounds(), "const u8* matrix_, const u16* x_, int tokens_", &call)
        }));
        Ok(Gemm { rows, own, sms: info.sms, tiles, kernels })
    }

    /// Its kernels, to be compiled ahead together with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// Multiplies `x`, `tokens` rows of f16, with `matrix`. Both start at a multiple of 16 bytes, and the 16 bytes after
    /// the matrix are readable. `end` holds the epilogue's arguments.
    pub fn launch(&self, stream: &Stream, matrix: u64, x: u64, tokens: usize, end: &[&dyn Arg]) -> Result<()> {
        let index = self.choose(tokens);
        let [across, down] = self.count(self.tiles[index], tokens);
        let launch = self.tiles[index].launch([across.min(BAND), down, across.div_ceil(BAND)]);
        self.kernels.launch(stream, index, launch, &[&[&matrix as &dyn Arg, &x, &(tokens as i32)], end].concat())
    }

    /// Tiles along the tokens and along the rows.
    fn count(&self, tile: Tile, tokens: usize) -> [usize; 2] {
        [tokens.div_ceil(tile.tokens), self.rows.div_ceil(tile.warps * self.own * 8)]
    }

    /// The largest tile that is more than half used and keeps most of the card busy.
    fn choose(&self, tokens: usize) -> usize {
        let suits = |&tile: &Tile| {
            2 * tokens > tile.tokens
                && 4 * self.count(tile, tokens).iter().product::<usize>() >= 3 * self.sms * tile.blocks
        };
        self.tiles.iter().position(suits).unwrap_or(self.tiles.len() - 1)
    }
}
