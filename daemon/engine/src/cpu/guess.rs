//! Runs a draft block on the CPU.

use super::Segment;
use crate::plan::{Buffer, Guess};
use crate::state::Part;

/// A [`Guess`], ready to run.
pub struct Guesser {
    block: Segment,
    head: Segment,
    /// Where the hidden state lies in a block.
    hidden: usize,
    feed: Buffer,
}

impl Guesser {
    /// Places its state where the `body` keeps it.
    pub fn new(Guess { plans, feed, shared, hidden, .. }: Guess, body: &Segment) -> Guesser {
        let [mut block, head] = plans.map(|plan| Segment::new(plan, body.work.pool.clone()));
        block.state = shared.iter().map(|step| step.map(|step| body.state[step].clone()).unwrap_or_default()).collect();
        Guesser { block, head, hidden: body.state[hidden][1].start, feed }
    }

    /// `row` is the token's embedding, and then room for a hidden state, which is the part's unless the guess is
    /// `chained`. Leaves the next one there, and gives the logits.
    pub fn guess(&mut self, part: &mut Part, row: &mut [f32], chained: bool) -> &[f32] {
        let width = row.len() - self.block.plan.widths[self.block.plan.output];
        if !chained {
            // SAFETY: the part has its block to itself.
            let (block, hidden) =
                (unsafe { &*part.block.host() }, bytemuck::cast_slice_mut::<f32, u8>(&mut row[width..]));
            hidden.copy_from_slice(&block[self.hidden..][..hidden.len()]);
        }
        let next = self.block.run(std::slice::from_mut(part), row);
        row[width..].copy_from_slice(next);
        let (offsets, all) = &self.block.layouts[0];
        let fed = &self.block.buffers.take(*all)[offsets[self.feed]..][..self.block.plan.widths[self.feed]];
        self.head.run(&mut [], fed)
    }
}
