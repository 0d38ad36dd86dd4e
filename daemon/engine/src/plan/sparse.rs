//! The steps that work on blocks of tokens, and what makes their ops valid.

use hearth_models::Gguf;
use hearth_plugin::{Op, Pooling, Selection};
use hearth_quant::Heads;
use hearth_quant::sparse::{Blocks, Reach, SPARE_ROWS};

use super::check::{WIDEST_WINDOW, ensure};
use super::{Buffer, Expr, Role, Vector, View, weights};
use crate::state::PAGE;

/// Numbers of blocks travel as `f32`, which holds them exactly up to here.
const MOST_BLOCKS: usize = 1 << 24;
const MOST_CHOSEN: usize = 8192;

/// Pools each finished block, and keeps each sequence's last inputs.
#[allow(missing_docs, reason = "as in the op")]
pub struct Pool {
    pub x: View,
    pub scores: Option<View>,
    pub bias: Option<Vector>,
    pub span: usize,
    /// The blocks in a mean: 1 or 2.
    pub blocks: usize,
    pub out: Buffer,
}

/// Appends the key of each finished block to its sequence's, then chooses.
#[allow(missing_docs, reason = "as in the op")]
pub struct Select {
    pub q: Expr,
    pub k: Expr,
    pub weights: Option<View>,
    pub span: usize,
    pub count: usize,
    /// The longest sequence.
    pub context: usize,
    pub role: Role,
    /// Gets the chosen blocks' numbers in order, and −1 in spare places.
    pub out: Buffer,
}

/// Appends to each sequence's rows, then attends.
#[allow(missing_docs, reason = "as in the op")]
pub struct Sparse {
    pub q: Expr,
    pub k: Expr,
    pub v: Option<Expr>,
    pub pooled: Option<Expr>,
    pub chosen: Option<View>,
    pub head_size: usize,
    pub scale: f32,
    pub window: Option<usize>,
    pub sinks: Option<Vector>,
    pub span: usize,
    pub role: Role,
    pub out: Buffer,
}

impl Pool {
    /// The rows in the ring of a sequence's last inputs.
    pub fn ring(&self) -> usize {
        self.blocks * self.span + SPARE_ROWS
    }

    /// Bytes of that ring, as pairs of value and score.
    pub fn ring_bytes(&self) -> usize {
        8 * self.ring() * self.x.width
    }
}

impl Sparse {
    /// Its shape and options, as kernels take them.
    pub fn heads(&self) -> Heads<'_> {
        let Sparse { head_size: size, scale, window, .. } = *self;
        Heads {
            heads: self.q.width / size,
            kv_heads: self.k.width / size,
            size,
            scale,
            window,
            sinks: self.sinks.as_deref(),
        }
    }

    /// The rows that a token sees.
    pub fn reach(&self) -> Reach {
        let blocks = match (self.window, &self.pooled) {
            (None, _) => Blocks::Tokens,
            (_, None) => Blocks::Hidden,
            _ => Blocks::Pooled,
        };
        Reach { span: self.span, window: self.window, blocks, chosen: self.chosen.map(|chosen| chosen.width) }
    }

    /// Values in a stored row: the keys, then any values.
    pub fn row_width(&self) -> usize {
        self.k.width + self.v.as_ref().map_or(0, |v| v.width)
    }

    /// Bytes of its `f16` rows in a page, and in the block, where a window's lie in a ring.
    pub fn state_bytes(&self) -> [usize; 2] {
        let paged = match self.reach().blocks {
            Blocks::Hidden => 0,
            Blocks::Pooled => PAGE / self.span,
            Blocks::Tokens => PAGE,
        };
        [paged, self.reach().ring()].map(|rows| 2 * rows * self.row_width())
    }
}

fn check_span(span: usize) -> Result<(), String> {
    ensure!(PAGE.is_multiple_of(span), "blocks of {span} tokens are not supported: the length must divide {PAGE}");
    Ok(())
}

pub(super) fn pool_width(file: &Gguf, with: &Pooling, inputs: &[usize]) -> Result<usize, String> {
    check_span(with.span)?;
    let (width, blocks) = (inputs[0], 1 + usize::from(with.overlap));
    let fits = width.is_multiple_of(blocks) && inputs.iter().all(|&other| other == width);
    ensure!(fits, "values and scores of widths {inputs:?} cannot be pooled over {blocks} blocks");
    if let Some(bias) = &with.bias {
        let fits = weights::len(file, bias)? == with.span * width;
        ensure!(fits, "{:?} does not hold {} rows of {width}", bias.tensor, with.span);
    }
    Ok(width / blocks)
}

pub(super) fn selection_width(with: &Selection, inputs: &[usize], context: usize) -> Result<usize, String> {
    check_span(with.span)?;
    let (q, size, count) = (inputs[0], inputs[1], with.count);
    let fits =
        size.is_multiple_of(32) && q.is_multiple_of(size) && inputs.get(2).is_none_or(|&heads| heads * size == q);
    ensure!(fits, "queries, keys and weights of widths {inputs:?} are not heads of a multiple of 32 values");
    let allowed = (1..=MOST_CHOSEN).contains(&count) && context / with.span <= MOST_BLOCKS;
    ensure!(
        allowed,
        "it chooses {count} of {} blocks; the limits are {MOST_CHOSEN} and {MOST_BLOCKS}",
        context / with.span
    );
    Ok(count)
}

pub(super) fn check_attention(op: &Op, ops: &[Op], widths: &[usize]) -> Result<(), String> {
    let &Op::SparseAttention { q, k, v, pooled, chosen, ref with } = op else { return Ok(()) };
    let (size, window, [q, k]) = (with.attention.head_size, with.attention.window, [q, k].map(|id| widths[id]));
    check_span(with.span)?;
    ensure!(size.is_multiple_of(32) && size <= 512, "sparse heads of {size} values are not supported");
    let grouped = k.is_multiple_of(size) && q.is_multiple_of(k) && v.iter().chain(&pooled).all(|&id| widths[id] == k);
    ensure!(grouped, "queries of {q} in heads of {size} do not fit its keys of {k}, its values or its pooled rows");
    ensure!(with.attention.scale > 0.0, "the scale is not above zero");
    ensure!(
        window.is_none_or(|len| (1..=WIDEST_WINDOW).contains(&len)),
        "the window is not 1 to {WIDEST_WINDOW} tokens"
    );
    ensure!(pooled.is_none() || window.is_some() && v.is_none(), "pooled rows need a window, and keys that are values");
    // Kernels take the numbers on trust.
    let selects = |id: usize| matches!(&ops[id], Op::Select { with: choice, .. } if choice.span == with.span);
    ensure!(chosen.is_none_or(selects), "the chosen blocks do not come from a selection among blocks of {}", with.span);
    Ok(())
}
