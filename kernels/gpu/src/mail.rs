//! What the card and the host tell each other about experts: the twins of the types in `source/mail.cuh`.

use bytemuck::{Pod, Zeroable};

/// What the host says of a step.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Orders {
    /// Marks this step's posts and answers; 0 where the host does not listen.
    pub ticket: u32,
    /// Of the `n` experts that a layer misses, the card reads `by_link[n]` itself. The last stands for more.
    pub by_link: [u8; 28],
}

/// One token's choices in one layer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Post {
    /// Written last.
    pub ticket: u32,
    /// Written after the token's row.
    pub row_ticket: u32,
    /// A bit for each choice that the CPU is to compute.
    pub on_cpu: u16,
    /// A bit for each choice that the card reads over PCIe, unless an earlier token has that expert too.
    pub on_link: u16,
    /// The chosen experts.
    pub experts: [u16; 16],
    /// Their factors.
    pub factors: [f32; 16],
    pad: [u32; 5],
}

/// The host's word in one layer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Answer {
    /// Written once the CPU's sums are in place.
    pub ticket: u32,
    /// Set by a kernel that gave up waiting.
    pub late: u32,
}
