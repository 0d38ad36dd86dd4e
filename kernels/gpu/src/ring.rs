//! Where a layer's rows lie: the host's side of `source/ring.cuh`.

use std::fmt;

use crate::PAGE;

/// Positions in a span of a ring.
const SPAN: usize = 64;

/// The rows that a layer keeps of a sequence. It is displayed as its type in kernels.
#[derive(Clone, Copy, Debug)]
pub struct Kept {
    /// How many tokens a query sees, where not all. The rows then form a ring in the block, and else lie in pages.
    pub window: Option<usize>,
    /// What a token takes.
    pub row_bytes: usize,
}

impl Kept {
    /// The positions that lie together.
    pub fn span(&self) -> usize {
        if self.window.is_some() { SPAN } else { PAGE }
    }

    /// The rows in its ring, or in a page.
    pub fn rows(&self) -> usize {
        self.window.map_or(PAGE, |window| (window - 1 + SPAN - 1).next_multiple_of(SPAN))
    }

    /// Its bytes in the block, or in each page. A ring must start as zeros.
    pub fn bytes(&self) -> usize {
        self.rows() * self.row_bytes
    }

    /// The scratch memory that a step of `tokens` may spill into.
    pub fn spill_bytes(&self, tokens: usize) -> usize {
        if self.window.is_none() || tokens < SPAN { 0 } else { tokens / 32 * SPAN * self.row_bytes }
    }
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Kept<{}, {}>", self.window.map_or(0, |_| self.rows() / SPAN), self.row_bytes)
    }
}
