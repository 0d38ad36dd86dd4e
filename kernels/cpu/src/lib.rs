//! SIMD kernels and the thread pool.
//!
//! Rows are dense `f32`, one for each token. Weights are read where they lie. No result depends on the number of
//! threads or on their timing.

mod attention;
mod check;
mod delta;
mod experts;
mod host;
mod memory;
mod packed;
mod panel;
mod pool;
mod product;
mod rows;
mod select;
mod simd;
mod sparse;

use std::sync::Arc;

pub use attention::{Past, page_bytes, ring_tokens};
pub use check::check;
pub use delta::delta_state_len;
pub use experts::route;
pub use host::{default_threads, describe};
pub use memory::{Scratch, with_scratch};
pub use pool::Pool;
pub use rows::sinkhorn;
pub use select::{KeyPage, Query};
pub use simd::Level;

/// The kernels that run on all threads of a pool, with their working memory. It grows to the largest call and is
/// kept, so that later calls allocate nothing.
pub struct Kernels {
    pool: Arc<Pool>,
    /// Quantized activations.
    spans: Scratch,
    /// Results between two jobs of one kernel.
    between: Scratch,
    batches: experts::Batches,
}

impl Kernels {
    /// Kernels on this pool, which others may use too.
    pub fn new(pool: Arc<Pool>) -> Kernels {
        Kernels { pool, spans: Scratch::default(), between: Scratch::default(), batches: Default::default() }
    }
}
