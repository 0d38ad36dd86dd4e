//! Advances recurrent state over the guesses that were right.

use super::frame::Frame;
use super::model::Model;
use crate::runner::Result;
use crate::state::Part;

impl Model {
    /// See [`Runner::keep`](crate::Runner::keep). The last step's buffers still hold what these tasks read.
    pub fn keep(&mut self, kept: &[Part]) -> Result<()> {
        if self.few[0][0].redone.is_empty() {
            return Ok(());
        }
        let (tokens, parts) = self.delivery.describe_kept(kept, &self.bases);
        let (stream, several) = (&self.stream, usize::from(tokens > 1));
        let (body, buffers) = (&self.few[several][0], &self.buffers[several][0]);
        let frame = Frame { stream, bases: self.bases, buffers, tokens, parts, stamps: None };
        let capture = || stream.capture(|| body.redone.iter().try_for_each(|&task| body.tasks[task].0.queue(&frame)));
        let graph = self.keeping.get([tokens, parts], capture)?;
        // Outside the graph, since the very first task reads the description before it waits for anything.
        self.delivery.begin(&Frame { tokens: 0, ..frame }, 0)?;
        stream.replay(graph)?;
        stream.sync()?;
        // For the sake of their last ids. The card has done with the rows.
        self.lookups.fill(&self.misses.pool, kept);
        Ok(())
    }
}
