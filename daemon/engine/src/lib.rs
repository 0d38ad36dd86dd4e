//! Tokens in, tokens out.

mod bench;
mod compiler;
mod cpu;
mod forecast;
mod gpu;
mod hardware;
mod heap;
mod logits;
mod machine;
mod paging;
pub mod plan;
mod ram;
mod runner;
mod serve;
pub mod state;
mod status;

pub use bench::{Depth, Drafted, Drafts, Report, Share, bench};
pub use forecast::Forecast;
pub use gpu::check as check_fused;
pub use hardware::{Check, Hardware};
pub use hearth_quant::Kv;
pub use logits::{Logits, RUN, Row, Shortlist};
pub use machine::{Fit, GpuOptions, Machine, MachineOptions};
pub use runner::{Error, FEW, Runner, RunnerOptions};
pub use serve::*;
pub use status::{CardStatus, Placement};
