//! Dense products for reading: launches `gemm.cuh` on the tile that suits the number of tokens.

mod cases;

use std::collections::BTreeSet;

pub(crate) use cases::cases;
use hearth_quant::Format;

use crate::launcher::Kernels;
use crate::tile::{Operands, Tile};
use crate::{Arg, Epilogue, Info, Result, Source, Stream};

/// From the largest, which is fastest once it fills the card, to the smallest.
const TILES: [Tile; 4] =
    [Tile::new(128, 4, 1, 2), Tile::new(64, 4, 1, 3), Tile::new(64, 2, 2, 1), Tile::new(32, 1, 4, 1)];

/// A tile that is the best for no number of tokens up to this is left out.
const LONG: usize = 16384;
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
    shape: MatrixShape,
    groups: usize,
    sms: usize,
    tiles: Vec<Tile>,
    kernels: Kernels,
}

impl Gemm {
    /// Chooses the kernels, and compiles nothing.
    pub fn new(info: &Info, shape: MatrixShape, epilogue: &Epilogue) -> Result<Gemm> {
        Gemm::with_tiles(info, shape, epilogue, &TILES)
    }

    /// As [`Self::new`], for benchmarks of other tiles.
    pub fn with_tiles(info: &Info, shape: MatrixShape, epilogue: &Epilogue, wishes: &[Tile]) -> Result<Gemm> {
        Gemm::of(info, shape, 1, epilogue, wishes)
    }

    /// For `groups` matrices of this shape, one after another at multiples of 16 bytes, each of which meets its own
    /// run of a token's row.
    pub fn grouped(info: &Info, shape: MatrixShape, groups: usize, epilogue: &Epilogue) -> Result<Gemm> {
        Gemm::of(info, shape, groups, epilogue, &TILES)
    }

    fn of(info: &Info, shape: MatrixShape, groups: usize, epilogue: &Epilogue, wishes: &[Tile]) -> Result<Gemm> {
        let MatrixShape { format, rows, cols } = shape;
        let (operands, can) = (Operands { formats: [format; 2], cols }.check()?, &info.capabilities);
        let mut tiles: Vec<_> = wishes.iter().map(|wish| wish.fitted(operands, can)).collect();
        let smallest = tiles.pop();
        tiles.retain(|tile| tile.suits(can) && tile.height() <= 2 * rows.next_multiple_of(32));
        tiles.extend(smallest);
        let mut gemm = Gemm { shape, groups, sms: info.sms, tiles, kernels: Kernels::new([]) };
        // Each takes half a second to compile, and a small card is filled by the large ones alone.
        let chosen = BTreeSet::from_iter((1..=LONG).step_by(32).map(|tokens| gemm.choose(tokens)));
        gemm.tiles = chosen.into_iter().map(|index| gemm.tiles[index]).collect();
        gemm.kernels = Kernels::new(gemm.tiles.iter().map(|tile| {
            let call = format!("gemm<{tile}, {format:?}, {rows}, {cols}, {groups}>(matrix_, x_, tokens_, end)");
            epilogue.kernel("gemm", &tile.bounds(), "const u8* matrix_, const u16* x_, int tokens_", &call)
        }));
        Ok(gemm)
    }

    /// Its kernels, to be compiled ahead together with others.
    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    /// Multiplies `x`, `tokens` rows of f16, with `matrix`. Both start at a multiple of 16 bytes, and the 16 bytes
    /// after the matrix are readable. `end` holds the epilogue's arguments.
    pub fn launch(&self, stream: &Stream, matrix: u64, x: u64, tokens: usize, end: &[&dyn Arg]) -> Result<()> {
        let index = self.choose(tokens);
        let [across, down] = self.count(self.tiles[index], tokens);
        let launch = self.tiles[index].launch([across.min(BAND), down, across.div_ceil(BAND)]);
        self.kernels.launch(stream, index, launch, &[&[&matrix as &dyn Arg, &x, &(tokens as i32)], end].concat())
    }

    /// Tiles along the tokens and along the rows.
    fn count(&self, tile: Tile, tokens: usize) -> [usize; 2] {
        [tokens.div_ceil(tile.tokens), self.groups * self.shape.rows.div_ceil(tile.height())]
    }

    /// The tile with which the busiest multiprocessor ends first. The costs are fitted to an H100: a block's time
    /// follows the bytes that it copies far more than its products, and a block that lacks its partner takes longer.
    fn choose(&self, tokens: usize) -> usize {
        let cost = |tile: Tile| {
            let blocks = self.count(tile, tokens).iter().product::<usize>().div_ceil(self.sms);
            let weights = self.shape.rows.min(tile.height()) * self.shape.format.bytes(256);
            let block = 4096 + 512 * tile.tokens + weights + tile.tokens * tile.height();
            block * (5 * blocks).max(if tile.blocks > 1 { 6 } else { 0 })
        };
        (0..self.tiles.len()).min_by_key(|&index| cost(self.tiles[index])).expect("some tile is always kept")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Capabilities;

    /// Each of these tiles was the fastest of the four for its product.
    #[test]
    fn chooses_what_an_h100_prefers() {
        let info = Info { name: String::new(), arch: String::new(), sms: 132, capabilities: Capabilities::HOPPER };
        let products = [
            (Format::Q8_0, 8192, 2048, 64, 2),
            (Format::Q8_0, 8192, 2048, 256, 0),
            (Format::Q8_0, 8192, 2048, 8192, 0),
            (Format::Q8_0, 2048, 4096, 64, 3),
            (Format::Q8_0, 2048, 4096, 256, 2),
            (Format::Q8_0, 2048, 4096, 1024, 0),
            (Format::Q8_0, 512, 2048, 1024, 2),
            (Format::F32, 256, 2048, 1024, 2),
            (Format::F32, 32, 2048, 1024, 3),
            (Format::F32, 32, 2048, 8192, 2),
        ];
        for (format, rows, cols, tokens, best) in products {
            let gemm = Gemm::new(&info, MatrixShape { format, rows, cols }, &Epilogue::default()).unwrap();
            let size = |tile: Tile| (tile.tokens, tile.height());
            assert_eq!(size(gemm.tiles[gemm.choose(tokens)]), size(TILES[best]), "{rows} rows, {tokens} tokens");
        }
    }
}
