//! Hands the card the rows that the host looks up by token ids, through mapped memory.

use hearth_cpu::Pool;
use hearth_gpu::{Device, HostBuffer};

use super::place::LONGEST_PASS;
use crate::plan::Lookup;
use crate::runner::Result;
use crate::state::Part;

pub struct Lookups {
    all: Vec<Lookup>,
    /// For each in turn, room for the longest pass.
    rows: HostBuffer,
}

impl Lookups {
    pub fn new(device: &Device, all: &[Lookup]) -> Result<Lookups> {
        Ok(Lookups { all: all.into(), rows: device.alloc_host(Lookups::offset(all).max(16))? })
    }

    /// Where the rows of the next one begin, after these.
    pub fn offset(before: &[Lookup]) -> usize {
        before.iter().map(|lookup| 4 * LONGEST_PASS * lookup.width()).sum()
    }

    pub fn address(&self) -> u64 {
        self.rows.address()
    }

    /// Bytes of the sequence's last ids, which lie at the end of a block's part in RAM.
    pub fn history_bytes(&self) -> usize {
        self.all.iter().map(Lookup::history_bytes).sum()
    }

    /// Makes the rows for a step. The card must be idle.
    pub fn fill(&mut self, pool: &Pool, parts: &[Part]) {
        let mut first = 0;
        for part in parts {
            // SAFETY: no kernel is running, and the part has its block to itself.
            let (rows, block) = unsafe { (&mut *self.rows.host(), &mut *part.block.host()) };
            let mut end = block.len();
            for (index, lookup) in self.all.iter().enumerate() {
                let bytes = 4 * lookup.width();
                let out = &mut rows[Lookups::offset(&self.all[..index]) + first * bytes..][..part.tokens.len() * bytes];
                end -= lookup.history_bytes();
                let history = bytemuck::cast_slice_mut(&mut block[end..][..lookup.history_bytes()]);
                lookup.fill(pool, part.tokens, part.start, part.tentative, history, bytemuck::cast_slice_mut(out));
            }
            first += part.tokens.len();
        }
    }
}
