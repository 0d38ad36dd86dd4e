//! Experts that are not resident cross PCIe once in a pass, in groups, through a ring of slots. The copies run ahead of
//! the compute as far as the ring allows.

use hearth_gpu::Event;

use super::arena::{ALIGN, Lease};
use super::cache::{Cache, Layer};
use super::frame::Frame;
use crate::runner::Result;

/// Room on the card for experts that pass through.
pub struct Staging {
    lease: Lease,
    /// Bytes of a group: a table of addresses, then its experts.
    group_bytes: usize,
    /// For each group, when it was last filled and last read.
    groups: Vec<[Event; 2]>,
    next: usize,
}

/// Room for a table with the most experts that a layer may have.
const TABLE: usize = 4096;

impl Staging {
    /// The least room, and the most that is of use in a pass of `tokens`.
    pub fn bytes(layers: &[Layer], tokens: usize) -> [usize; 2] {
        let most = |of: &dyn Fn(&Layer) -> usize| layers.iter().map(of).max().unwrap_or(0);
        let least = most(&|layer| 2 * (TABLE + layer.slot_bytes));
        // A short pass sends about half of its misses, and has fewer of them than tokens. A long one gains from being a
        // whole layer ahead.
        [least, least + most(&|layer| layer.slot_bytes * (tokens / 2).min(layer.count() * 5 / 4))]
    }

    pub fn new(lease: Lease, cache: &Cache) -> Result<Staging> {
        // Groups are large enough to fill the card, and small enough that a layer's first needs no long wait.
        const GROUP_BYTES: usize = 96 << 20;
        let (bytes, device) = (lease.range().len(), cache.link.stream().device());
        let least = Staging::bytes(&cache.layers, 0)[0] / 2;
        let count = (bytes / GROUP_BYTES.max(least)).max(2);
        let groups = (0..count).map(|_| Ok([device.event()?, device.event()?])).collect::<Result<_>>()?;
        Ok(Staging { lease, group_bytes: bytes / count / ALIGN * ALIGN, groups, next: 0 })
    }

    /// Sends `experts` of `layer` through the ring, and has `multiply` queued on each group's table.
    pub fn send(
        &mut self,
        frame: &Frame,
        cache: &mut Cache,
        layer: usize,
        experts: &[usize],
        multiply: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let (layer, link) = (&cache.layers[layer], &mut cache.link);
        layer.fetch(link.pool(), experts.iter().copied());
        // Workers copy the experts that are not pinned, so those go first, with pinned ones only to keep the link busy.
        // It then has the rest to do while the workers compute their share.
        let (mut pinned, mut pageable): (Vec<usize>, Vec<usize>) =
            experts.iter().partition(|&&expert| layer.is_pinned(link.pins(), expert));
        let (groups, mut was_pinned) = (experts.len().div_ceil((self.group_bytes - TABLE) / layer.slot_bytes), false);
        for group in experts.chunks(experts.len().div_ceil(groups.max(1)).max(1)) {
            let ([filled, read], start) =
                (&self.groups[self.next], self.lease.address() + (self.next * self.group_bytes) as u64);
            self.next = (self.next + 1) % self.groups.len();
            link.stream().wait_for(read)?;
            let mut table = vec![0u64; layer.count()];
            for index in 0..group.len() {
                was_pinned = pageable.is_empty() || !pinned.is_empty() && !was_pinned && link.keeps_up()?;
                let expert = if was_pinned { pinned.pop() } else { pageable.pop() }.expect("there are as many");
                table[expert] = start + (TABLE + index * layer.slot_bytes) as u64;
                layer.send(link, expert, table[expert])?;
            }
            link.send(start, bytemuck::cast_slice(&table))?;
            link.stream().record(filled)?;
            frame.stream.wait_for(filled)?;
            multiply(start)?;
            frame.stream.record(read)?;
        }
        Ok(())
    }
}
