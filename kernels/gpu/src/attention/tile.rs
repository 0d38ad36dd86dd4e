//! The choice of attention's tile, from the head size and the device's shared memory.

use crate::Capabilities;

/// How a block of `source/attention.cuh` divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Teams of warps in a block.
    pub teams: usize,
    /// Warps in a team.
    pub team: usize,
    /// Bands of 16 rows for a team.
    pub bands: usize,
    /// Keys taken at a time.
    pub keys: usize,
    /// Blocks on a multiprocessor, where its shared memory allows that many.
    pub blocks: usize,
    /// Choices that are still being measured.
    pub knobs: usize,
}

/// A thread has 255 registers, and the scores and fragments need the rest.
const MAX_ACCUMULATORS: usize = 128;

impl Tile {
    /// A tile with these fields, in order.
    pub const fn new(teams: usize, team: usize, bands: usize, keys: usize, blocks: usize) -> Tile {
        Tile { teams, team, bands, keys, blocks, knobs: 0 }
    }

    /// The best tile for parts of up to `rows` rows for each key head.
    pub fn choose(size: usize, rows: usize, can: &Capabilities) -> Option<Tile> {
        // With few rows only the bytes of keys and values count, and smaller heads need more blocks to keep as many in flight.
        let few = |bands| {
            [(4, 64), (2, 32), (1, 32), (1, 16)]
                .map(|(team, keys)| Tile::new(1, team, bands, keys, (512 / size).clamp(1, 4)))
        };
        let many = match size {
            ..=64 => vec![Tile::new(4, 1, 2, 64, 2)],
            65..=128 => vec![Tile::new(4, 1, 2, 32, 2)],
            _ => vec![Tile::new(4, 2, 2, 64, 1), Tile::new(8, 1, 1, 32, 1), Tile::new(4, 1, 1, 32, 1)],
        };
        let candidates = match rows {
            ..=16 => few(1).to_vec(),
            17..=64 => [few(2), few(1)].concat(),
            _ => [&many[..], &few(2), &few(1)].concat(),
        };
        candidates.into_iter().find(|tile| tile.fits(size, can))
    }

    /// Whether it can serve heads of `size` values on such a device.
    pub fn fits(&self, size: usize, can: &Capabilities) -> bool {
        size.is_multiple_of(16 * self.team)
            && self.bands * size / self.team / 2 <= MAX_ACCUMULATORS
            && self.shared(size) <= can.shared_per_block
    }

    pub(super) fn rows(&self) -> usize {
        self.teams * self.bands * 16
    }

    pub(super) fn threads(&self) -> usize {
        self.teams * self.team * 32
    }

    /// Whether it is one for writing, where latency counts as much as throughput.
    pub(super) fn is_small(&self) -> bool {
        self.teams == 1 || self.team == 4
    }

    /// Bytes of shared memory. The kernel asserts that it agrees.
    pub(super) fn shared(&self, size: usize) -> usize {
        let gaps = if self.is_swizzled(size) { 0 } else { 128 };
        let rows = |count: usize| count * 2 * size + gaps;
        let posts = if self.team > 1 { 2 * self.rows() * (2 * self.keys + 4 * self.team) } else { 0 };
        rows(self.rows()) + 2 * self.stages() * rows(self.keys) + posts + if self.is_bulk() { 32 } else { 0 }
    }

    pub(super) fn is_swizzled(&self, size: usize) -> bool {
        size >= 64 && size.is_power_of_two() && self.knobs & 6 == 0
    }

    pub(super) fn is_bulk(&self) -> bool {
        self.knobs & 4 > 0
    }

    pub(super) fn stages(&self) -> usize {
        1 + self.knobs / 8 % 2
    }
}
