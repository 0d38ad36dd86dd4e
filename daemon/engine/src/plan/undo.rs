//! How a step's work on a guessed token is taken back.

use std::ops::RangeInclusive;

use super::{Buffer, Plan, Step};

/// What it takes to leave a step's state as of any one of a few tokens. A model with a step for which there is no way
/// is never given a guess.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undo {
    /// Nothing: it has no state, or rows by position, which the right tokens will overwrite before any is read.
    Free,
    /// A tentative part leaves its state alone. Its buffers are kept, and it runs again on the tokens that stand.
    Redo,
}

impl Step {
    /// How it is taken back, if it can be.
    pub fn undo(&self) -> Option<Undo> {
        match self {
            Step::Store { .. } | Step::Products { .. } | Step::Experts(_) | Step::Attention(_) => Some(Undo::Free),
            // Its ring holds no more than the window, so a guess would replace a row that is still needed.
            Step::Sparse(step) if step.window.is_some() => None,
            Step::Select(_) | Step::Sparse(_) => Some(Undo::Free),
            Step::Conv(_) | Step::DeltaRule(_) | Step::Pool(_) | Step::Lookup { .. } => Some(Undo::Redo),
        }
    }

    /// Whether it runs again on the tokens of a tentative part that stand.
    pub fn is_redone(&self) -> bool {
        self.undo() == Some(Undo::Redo)
    }
}

impl Plan {
    /// Whether it can run tentative parts.
    pub fn can_undo(&self) -> bool {
        self.steps.iter().all(|step| step.undo().is_some())
    }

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
