//! How a step's work on a guessed token is taken back.

use std::ops::RangeInclusive;

use hearth_quant::sparse::SPARE_ROWS;

use super::{Buffer, Plan, Step};
use crate::runner::FEW;

const _: () = assert!(FEW <= SPARE_ROWS);

impl Step {
    /// Whether a tentative part leaves its state alone, so that it runs again on the tokens that stand. Other steps
    /// write rows by position, in pages or in rings with rows to spare, and the right tokens overwrite them.
    pub fn is_redone(&self) -> bool {
        match self {
            Step::Store { .. } | Step::Products { .. } | Step::Experts(_) => false,
            Step::Attention(_) | Step::Pool(_) | Step::Select(_) | Step::Sparse(_) => false,
            Step::Conv(_) | Step::DeltaRule(_) | Step::Lookup { .. } => true,
        }
    }
}

impl Plan {
    /// The buffers of the steps that are redone, some perhaps twice.
    pub fn redone_buffers(&self) -> impl Iterator<Item = Buffer> {
        self.steps.iter().filter(|step| step.is_redone()).flat_map(|step| [step.reads(), step.writes()].concat())
    }

    /// As [`Plan::lives`], for a step that may have tentative parts.
    pub fn tentative_lives(&self) -> Vec<RangeInclusive<usize>> {
        let mut lives = self.lives();
        self.redone_buffers().for_each(|buffer| lives[buffer] = *lives[buffer].start()..=usize::MAX);
        lives
    }
}
