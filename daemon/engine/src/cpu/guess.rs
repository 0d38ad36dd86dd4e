//! Runs a draft block on the CPU.

use super::Segment;
use crate::plan::Plan;
use crate::state::Part;

/// The plans of a [`Drafting`](crate::plan::Drafting)'s guess, ready to run.
pub struct Guesser {
    block: Segment,
    head: Segment,
    /// Where the hidden state lies in a block.
    hidden: usize,
}

impl Guesser {
    /// Places its state where the `body` keeps it.
    pub fn new(plans: [Plan; 2], body: &Segment) -> Guesser {
        let [mut block, head] = plans.map(|plan| Segment::new(plan, body.work.pool.clone()));
        let first = body.page_bytes - block.page_bytes;
        block.state.iter_mut().for_each(|[bytes, _]| *bytes = first + bytes.start..first + bytes.end);
        let hidden = body.block_bytes - (4 * head.plan.widths[head.plan.input]).next_multiple_of(64);
        Guesser { block, head, hidden }
    }

    /// `row` is the token's embedding, and then room for a hidden state, which is the part's unless the guess is
    /// `chained`. Leaves the next one there, and gives the logits.
    pub fn guess(&mut self, part: &mut Part, row: &mut [f32], chained: bool) -> &[f32] {
        let width = row.len() - self.head.plan.widths[self.head.plan.input];
        if !chained {
            // SAFETY: the part has its block to itself.
            let (block, hidden) =
                (unsafe { &*part.block.host() }, bytemuck::cast_slice_mut::<f32, u8>(&mut row[width..]));
            hidden.copy_from_slice(&block[self.hidden..][..hidden.len()]);
        }
        let next = self.block.run(std::slice::from_mut(part), row);
        row[width..].copy_from_slice(next);
        self.head.run(&mut [], next)
    }
}
