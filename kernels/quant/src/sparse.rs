//! Which rows sparse attention sees, and the plain reference for choosing them and attending to them.

use crate::{Heads, random, reference};

/// A ring holds this many rows more than it must, so that as many last tokens can be taken back.
pub const SPARE_ROWS: usize = 8;

/// The rows that the tokens of a layer see. A block is `span` tokens from a multiple of `span` on.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// Tokens in a block.
    pub span: usize,
    /// The last tokens that are seen. Without a window, they are those of the unfinished block.
    pub window: Option<usize>,
    /// How a finished block is seen.
    pub blocks: Blocks,
    /// The most blocks that are chosen, where not all are seen.
    pub chosen: Option<usize>,
}

/// How attention sees a finished block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks {
    /// Not at all.
    Hidden,
    /// As one row.
    Pooled,
    /// As its tokens.
    Tokens,
}

/// A row that attention sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    /// That of the token at this position.
    Token(usize),
    /// The pooled row of this block.
    Block(usize),
}

impl Reach {
    /// The rows in its window's ring, where each lies at its position modulo that number.
    pub fn ring(&self) -> usize {
        self.window.map_or(0, |window| window + SPARE_ROWS)
    }

    /// The number of rows that the token at `position` sees.
    pub fn count(&self, position: usize) -> usize {
        let blocks = ((position + 1) / self.span).min(self.chosen.unwrap_or(usize::MAX));
        self.recent(position)
            + match self.blocks {
                Blocks::Hidden => 0,
                Blocks::Pooled => blocks,
                Blocks::Tokens => blocks * self.span,
            }
    }

    /// One of those rows, given the numbers of the chosen blocks.
    #[inline]
    pub fn row(&self, position: usize, chosen: Option<&[f32]>, index: usize) -> Seen {
        let block = |place: usize| chosen.map_or(place, |chosen| chosen[place] as usize);
        match index.checked_sub(self.recent(position)) {
            None => Seen::Token(position - index),
            Some(far) if self.blocks == Blocks::Pooled => Seen::Block(block(far)),
            Some(far) => Seen::Token(block(far / self.span) * self.span + far % self.span),
        }
    }

    #[inline]
    fn recent(&self, position: usize) -> usize {
        self.window.map_or((position + 1) % self.span, |window| window.min(position + 1))
    }
}

/// The numbers, in order, of the `count` keys of `size` values with the highest `Σ weight · relu(q · key)` over
/// the heads of `q` (the first of equals). Spare places hold −1.
pub fn select(q: &[f32], weights: &[f32], keys: &[f32], count: usize) -> Vec<f32> {
    let size = q.len() / weights.len();
    let score = |key: &[f32]| -> f64 {
        q.chunks(size).zip(weights).map(|(q, &w)| f64::from(w) * reference::dot(q, key).max(0.0)).sum()
    };
    let mut order: Vec<_> = keys.chunks(size).map(score).enumerate().collect();
    order.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)));
    order.truncate(count);
    order.sort_by_key(|&(key, _)| key);
    (0..count).map(|place| order.get(place).map_or(-1.0, |&(key, _)| key as f32)).collect()
}

/// One token's attention to `rows`, each of which holds every head's key, and then every head's value if they differ.
pub fn attention<'a>(with: &Heads, q: &[f32], rows: impl Iterator<Item = &'a [f32]> + Clone) -> Vec<f32> {
    let width = with.kv_heads * with.size;
    let keys: Vec<f32> = rows.clone().flat_map(|row| &row[..width]).copied().collect();
    let values: Vec<f32> = rows.flat_map(|row| &row[row.len() - width..]).copied().collect();
    reference::attention(&Heads { window: None, ..*with }, q, &keys, &values)
}

/// Small whole numbers, whose scores are exact in any order and often tie.
pub fn whole_values(len: usize, seed: u64) -> Vec<f32> {
    random::values(len, seed).iter().map(|value| (3.0 * value).round()).collect()
}

/// Turns chosen numbers into values that differ as much between neighbours as between any two, for a [`crate::Check`].
pub fn scatter(chosen: &mut [f32]) {
    chosen.iter_mut().for_each(|number| *number = (*number * 2.4).sin());
}
