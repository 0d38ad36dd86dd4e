//! The tiles of `tile.cuh`, and how they are fitted to a card's shared memory.

use std::fmt;

use hearth_quant::Format;

use crate::{Capabilities, Error, Launch, Result};

/// Deeper pipelines hide no more latency.
const MOST_STAGES: usize = 5;

/// A block's share of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Its tokens, a multiple of 8.
    pub tokens: usize,
    /// Warps side by side, each with 32 rows.
    pub warps: usize,
    /// Sets of such warps that split the columns.
    pub slices: usize,
    /// Blocks that should share a multiprocessor.
    pub blocks: usize,
    /// Steps in shared memory at once.
    pub stages: usize,
    /// Bytes of shared memory.
    pub shared: usize,
}

/// The weights that a warp multiplies: the format of each 16 of its rows.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub formats: [Format; 2],
    pub cols: usize,
}

impl Operands {
    pub(crate) fn check(self) -> Result<Self> {
        let unit = |format: Format| if format.is_float() { 8 } else { format.block_len() };
        match self.formats.iter().find(|&&format| self.cols == 0 || !self.cols.is_multiple_of(unit(format))) {
            Some(&odd) => {
                Err(Error::Unsupported(format!("{odd:?} rows of {} values: no multiple of {}", self.cols, unit(odd))))
            }
            None => Ok(self),
        }
    }
}

impl Tile {
    /// A wish, which [`Tile::fitted`] completes.
    pub const fn new(tokens: usize, warps: usize, slices: usize, blocks: usize) -> Tile {
        Tile { tokens, warps, slices, blocks, stages: 1, shared: 0 }
    }

    /// With as many stages as leave room for its blocks. Where not even one does, it gives up blocks, slices and warps.
    pub(crate) fn fitted(mut self, operands: Operands, can: &Capabilities) -> Tile {
        self.slices = self.slices.min(operands.cols.div_ceil(128).next_power_of_two());
        while can.blocks_per_sm(self.bytes(operands)) < self.blocks {
            let spare = [&mut self.blocks, &mut self.slices, &mut self.warps].into_iter().find(|count| **count > 1);
            let Some(count) = spare else { break };
            *count = count.next_power_of_two() / 2;
        }
        let tile = self.deepest(operands, |bytes| can.blocks_per_sm(bytes) >= self.blocks);
        Tile { shared: tile.bytes(operands), ..tile }
    }

    /// For fewer tokens in the same launch, where the freed room holds more stages.
    pub(crate) fn narrowed(self, tokens: usize, operands: Operands) -> Tile {
        Tile { tokens, ..self }.deepest(operands, |bytes| bytes <= self.shared)
    }

    fn deepest(self, operands: Operands, fits: impl Fn(usize) -> bool) -> Tile {
        let most = MOST_STAGES.min(operands.cols.div_ceil(self.depth()) + 1);
        (2..=most).rev().map(|stages| Tile { stages, ..self }).find(|tile| fits(tile.bytes(operands))).unwrap_or(self)
    }

    /// Whether something computes while its copies are under way, as far as the card allows that.
    fn overlaps(self, can: &Capabilities) -> bool {
        self.stages > 1 || self.blocks > 1 || !can.async_copy
    }

    /// Whether it is worth having beside a narrower one. Where operands are adapted, more than 64 tokens' sums spill.
    pub(crate) fn suits(self, can: &Capabilities) -> bool {
        self.overlaps(can) && (can.native_mma || self.tokens <= 64)
    }

    /// The stored rows that it multiplies.
    pub(crate) fn height(self) -> usize {
        32 * self.warps
    }

    fn depth(self) -> usize {
        128 * self.slices
    }

    /// The kernel checks this sum when it is compiled.
    fn bytes(self, Operands { formats, cols }: Operands) -> usize {
        let weights = formats.iter().map(|format| {
            let period = format.block_len().div_ceil(self.depth());
            let span = format.bytes(period * self.depth());
            let align = 1 << (format.bytes(cols) | span | 16).trailing_zeros();
            let pitch = ((span + 16 - align).div_ceil(16) | 1) * 16;
            ((self.stages - 1).div_ceil(period) + 1) * self.warps * 16 * pitch
        });
        self.stages * self.tokens * 2 * self.depth() + weights.sum::<usize>()
    }

    /// The arguments of `KERNEL`.
    pub(crate) fn bounds(self) -> String {
        format!("{}, {}", self.threads(), self.blocks)
    }

    pub(crate) fn launch(self, grid: [usize; 3]) -> Launch {
        Launch::new(grid, self.threads()).shared(self.shared)
    }

    fn threads(self) -> usize {
        32 * self.warps * self.slices
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Tile { tokens, warps, slices, stages, shared, .. } = self;
        write!(
            f,
            "Tile{{.tokens = {tokens}, .warps = {warps}, .slices = {slices}, .stages = {stages}, .shared = {shared}}}"
        )
    }
}

/// A tile for experts, and the narrower ones that its kernel has for batches with fewer tokens.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    /// The widest tile.
    pub tile: Tile,
    /// The tokens of the others, in rising order.
    pub narrower: &'static [usize],
    /// It is taken where the average expert has at least this many tokens.
    pub from: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_fits_every_card() {
        let cards = [Capabilities::TURING, Capabilities::AMPERE, Capabilities::HOPPER];
        let wishes = [Tile::new(128, 4, 1, 2), Tile::new(64, 4, 1, 3), Tile::new(32, 1, 4, 1)];
        for (can, wish) in cards.iter().flat_map(|can| wishes.map(|wish| (can, wish))) {
            for (&format, cols) in Format::ALL.iter().flat_map(|format| [256, 2304].map(|cols| (format, cols))) {
                let operands = Operands { formats: [format; 2], cols };
                let tile = wish.fitted(operands, can);
                assert!(can.blocks_per_sm(tile.shared) >= tile.blocks, "{format:?} {tile:?}");
                assert!(tile.narrowed(8, operands).bytes(operands) <= tile.shared);
            }
        }
    }

    #[test]
    fn rows_of_broken_blocks_are_refused() {
        let error = Operands { formats: [Format::Q8_0, Format::Q4_K], cols: 640 }.check().err().unwrap();
        assert_eq!(error.to_string(), "the GPU cannot run Q4_K rows of 640 values: no multiple of 256");
    }
}
