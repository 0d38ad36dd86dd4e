//! What a model remembers of a sequence, in pieces that can be shared, copied and saved without knowing the model.

use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use crate::gpu::Lease;
use crate::runner::Result;

/// Tokens in a page.
pub const PAGE: usize = 256;

/// The two kinds of [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The rows of [`PAGE`] consecutive tokens, for all layers that see every token. Rows that are written never change.
    Page,
    /// All state of fixed size, as of one position. That includes the rings of layers with a window, which alone
    /// could go back: each holds at least 63 rows more than the next token sees.
    Block,
}

/// A piece of state. It lies in RAM for the layers that the CPU runs and on the card for the others, and is freed
/// when dropped.
pub struct Region {
    host: MmapRaw,
    pub(crate) card: Option<Lease>,
}

impl Region {
    pub(crate) fn new(host_bytes: usize, card: Option<Lease>) -> std::io::Result<Region> {
        Ok(Region { host: MmapOptions::new().len(host_bytes).map_anon()?.into(), card })
    }

    /// The part in RAM: page-aligned, and zero at first.
    pub(crate) fn host(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.host.as_mut_ptr(), self.host.len())
    }

    /// The address of the part on the card.
    pub(crate) fn address(&self) -> u64 {
        self.card.as_ref().expect("state is used with the runner that made it").address()
    }

    /// Copies the state into `bytes`, which has the size that the runner gives for its kind.
    pub fn save(&self, bytes: &mut [u8]) -> Result<()> {
        let (host, card) = bytes.split_at_mut(self.host.len());
        // SAFETY: both are valid for that length. A step may be appending rows to a page meanwhile: those come
        // out torn, but lie past the tokens that the caller is saving and are never read.
        unsafe { host.as_mut_ptr().copy_from_nonoverlapping(self.host.as_ptr(), host.len()) };
        self.card.as_ref().map_or(Ok(()), |lease| lease.read(card))
    }

    /// Restores what [`Region::save`] gave.
    pub fn load(&mut self, bytes: &[u8]) -> Result<()> {
        let (host, card) = bytes.split_at(self.host.len());
        // SAFETY: the region is borrowed exclusively.
        unsafe { (*self.host()).copy_from_slice(host) };
        self.card.as_ref().map_or(Ok(()), |lease| lease.write(card))
    }
}

/// One sequence's share of a step.
pub struct Part<'a, R = Region> {
    /// The new tokens; at least one.
    pub tokens: &'a [u32],
    /// The position of the first of them.
    pub start: usize,
    /// Pages for all positions up to the last new token. No other sequence writes to those that get new rows.
    pub pages: &'a [Arc<R>],
    /// The fixed state as of `start`, which the step advances.
    pub block: &'a mut R,
    /// How many of the last tokens need logits.
    pub outputs: usize,
    /// Whether some of the tokens are guesses. The step then has at most [`FEW`](crate::FEW) tokens, and the state is
    /// advanced by the [`Runner::keep`](crate::Runner::keep) that must follow it.
    pub tentative: bool,
}

impl Part<'_> {
    /// Among the rows of all parts' tokens, the first of each tentative part.
    pub(crate) fn tentative_rows(parts: &[Part]) -> impl Iterator<Item = usize> {
        let mut end = 0;
        parts.iter().filter_map(move |part| {
            end += part.tokens.len();
            part.tentative.then_some(end - part.tokens.len())
        })
    }

    /// Among the rows of all parts' tokens, those that need logits.
    pub(crate) fn output_rows(parts: &[Part]) -> impl Iterator<Item = usize> {
        let mut end = 0;
        parts.iter().flat_map(move |part| {
            end += part.tokens.len();
            end - part.outputs..end
        })
    }
}
