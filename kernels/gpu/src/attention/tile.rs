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
    /// Buffers for the keys, and as many for the values: 1 or 2.
    pub stages: usize,
    /// Blocks on a multiprocessor, where its shared memory allows that many.
    pub blocks: usize,
}

/// A thread has 255 registers, and the scores and fragments need the rest.
const MAX_ACCUMULATORS: usize = 128;

impl Tile {
    /// A tile with these fields, in order.
    pub const fn new(teams: usize, team: usize, bands: usize, keys: usize, stages: usize, blocks: usize) -> Tile {
        Tile { teams, team, bands, keys, stages, blocks }
    }

    /// The best tile for parts of up to `rows` rows for each key head.
    pub fn choose(size: usize, rows: usize, can: &Capabilities) -> Option<Tile> {
        // With few rows only the bytes of keys and values count, and smaller heads need more blocks to keep as many in
        // flight. On an H100, two stages in one block beat one stage in two by 4 to 20%: there is less to merge.
        let few = |bands| {
            let tile =
                |(team, keys, stages)| Tile::new(1, team, bands, keys, stages, (512 / size / stages).clamp(1, 4));
            [(4, 64, 2), (4, 64, 1), (2, 32, 1), (1, 32, 1), (1, 16, 1), (4, 16, 1)].map(tile)
        };
        // For heads of 256 on an H100, the three reach 355, 275 and 275 TFLOP/s.
        let many = match size {
            ..=64 if can.native_mma => vec![Tile::new(4, 1, 2, 64, 1, 2)],
            // Plain copies pass through registers, which leaves too few for two bands.
            ..=128 if !can.async_copy => vec![Tile::new(8, 1, 1, 64, 1, 1)],
            ..=128 => vec![Tile::new(4, 1, 2, 32, 1, 2)],
            129..=256 if !can.native_mma => vec![Tile::new(4, 2, 1, 16, 1, 1)],
            // For heads of 512 they need 210, 96 and 64 KiB of shared memory.
            257.. => vec![Tile::new(2, 4, 2, 64, 1, 1), Tile::new(4, 2, 1, 16, 1, 1), Tile::new(2, 2, 1, 16, 1, 1)],
            _ => vec![Tile::new(4, 2, 2, 64, 1, 1), Tile::new(8, 1, 1, 32, 1, 1), Tile::new(4, 1, 1, 32, 1, 1)],
        };
        let candidates = match rows {
            ..=16 => few(1).to_vec(),
            17..=64 => [few(2), few(1)].concat(),
            _ => [&many[..], &few(2), &few(1)].concat(),
        };
        // Operands that must be adapted take registers too, and beside more sums than these they spill.
        let spills = |tile: &Tile| !can.native_mma && tile.accumulators(size) > MAX_ACCUMULATORS / 2;
        candidates.into_iter().filter(|tile| tile.fits(size, can)).min_by_key(spills)
    }

    /// Whether it can serve heads of `size` values on such a device.
    pub fn fits(&self, size: usize, can: &Capabilities) -> bool {
        size.is_multiple_of(16 * self.team)
            && self.accumulators(size) <= MAX_ACCUMULATORS
            && self.shared(size) <= can.shared_per_block
    }

    fn accumulators(&self, size: usize) -> usize {
        self.bands * size / self.team / 2
    }

    pub(super) fn rows(&self) -> usize {
        self.teams * self.bands * 16
    }

    pub(super) fn threads(&self) -> usize {
        self.teams * self.team * 32
    }

    /// Whether it is one for writing, where latency counts as much as throughput.
    pub(super) fn is_small(&self) -> bool {
        self.teams == 1
    }

    /// Bytes of shared memory. The kernel asserts that it agrees.
    pub(super) fn shared(&self, size: usize) -> usize {
        let padding = if size >= 64 && size.is_power_of_two() { 0 } else { 16 };
        let posts = if self.team > 1 && self.keys >= 16 * self.team {
            2 * self.rows() * (2 * self.keys + 4 * self.team)
        } else {
            0
        };
        (self.rows() + 2 * self.stages * self.keys) * (2 * size + padding) + posts
    }
}

#[test]
fn every_card_has_tiles_for_heads_up_to_512() {
    for can in [Capabilities::TURING, Capabilities::AMPERE, Capabilities::HOPPER] {
        for size in (16..=256).step_by(16).chain([384, 512]) {
            assert!([1, 40, 1000].iter().all(|&rows| Tile::choose(size, rows, &can).is_some()), "{size} on {can:?}");
        }
        assert_eq!(Tile::choose(72, 1, &can), None);
    }
}
