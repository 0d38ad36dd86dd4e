//! The description of a step as kernels read it: the twins of the types in `source/step.cuh`.

use bytemuck::{Pod, Zeroable};

/// Tokens in a page of keys and values.
pub const PAGE: usize = 256;

/// One sequence's share of a step.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Part {
    /// The first of its rows in the step's activations.
    pub first_row: i32,
    /// How many rows it has.
    pub len: i32,
    /// The position of its first row in the sequence.
    pub start: i32,
    /// Whether recurrent state must stay as it is. Such a part has at most 8 rows.
    pub tentative: u16,
    /// Whether these rows of a tentative part run again, for the state alone. Their inputs are then there already.
    pub again: u16,
    /// The device address of its fixed state.
    pub block: u64,
    /// The device address of a table of its pages' addresses.
    pub pages: u64,
}

/// One row of a step.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Token {
    /// The index of its [`Part`].
    pub part: i32,
    /// Its position in the sequence.
    pub position: i32,
}
