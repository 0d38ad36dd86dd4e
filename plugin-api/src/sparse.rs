//! The options of the ops that keep long contexts cheap, and of those that read tables by token ids.
//!
//! A *block* is `span` consecutive tokens from a multiple of `span` on, and is finished by its last token. A span
//! divides 256.

use serde::{Deserialize, Serialize};

use crate::Weight;

/// At each token that finishes a block, a mean of the block's rows; at the others, zeros. With scores, each value
/// counts by a softmax of its channel's scores over the tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pooling {
    /// Tokens in a block.
    pub span: usize,
    /// Whether the mean is over two blocks: the first half of each row in the block before, if there is one, and the
    /// second half of each in this one. The result is half as wide.
    pub overlap: bool,
    /// A row for each place in a block, which is added to the scores.
    pub bias: Option<Weight>,
}

/// Keeps the key of each token that finishes a block, and chooses the finished blocks with the highest
/// `Σ weight · relu(q · key)` over the heads of `q` (the first of equals). Only [`SparseAttention`] can use the result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// Tokens in a block.
    pub span: usize,
    /// How many blocks are chosen, once there are that many.
    pub count: usize,
}

/// Softmax attention in which all heads of a token see the same few rows. Without values, keys are their own values.
///
/// Without a window, it sees the tokens of the chosen blocks and of the unfinished one. With a window, it sees those
/// last tokens, and in the place of each chosen block the pooled row of the token that finished it, if there are
/// pooled rows. Without a choice, all finished blocks count as chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SparseAttention {
    /// The heads, the scale, the window and the sinks.
    pub attention: crate::Attention,
    /// Tokens in a block.
    pub span: usize,
}

/// Chooses rows of a table by hashes of the last few token ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ngrams {
    /// A factor for the token's id, one for the id before it, and so on. An n-gram's hash is the exclusive or of its
    /// products, in 64 bits.
    pub multipliers: Vec<u64>,
    /// The id that stands for what precedes the sequence, and for what precedes an earlier token with this id.
    pub boundary: u32,
    /// One for each row that is read.
    pub hashes: Vec<Hash>,
}

/// The row `rows.start + hash % rows.len()`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hash {
    /// Tokens in the n-gram.
    pub tokens: usize,
    /// Its share of the table.
    pub rows: std::ops::Range<u64>,
}
