//! The captured graphs of a model's steps.

use hearth_gpu::Graph;

use crate::runner::Result;

/// Each takes some of the card's memory behind the ledger's back, and a step can have dozens of shapes.
const MOST: usize = 16;

/// The latest graphs, by their steps' tokens and parts. The last one used is last.
#[derive(Default)]
pub struct Graphs(Vec<([usize; 2], Graph)>);

impl Graphs {
    /// The card must be idle.
    pub fn get(&mut self, shape: [usize; 2], capture: impl FnOnce() -> Result<Graph>) -> Result<&Graph> {
        let known = self.0.iter().position(|(own, _)| *own == shape).map(|index| self.0.remove(index).1);
        if self.0.len() == MOST {
            self.0.remove(0);
        }
        self.0.push((shape, known.map_or_else(capture, Ok)?));
        Ok(&self.0[self.0.len() - 1].1)
    }
}
