//! Runs plans on a card.
//!
//! `lower`, `lower_few`, `lower_sparse`, `pass` and `code` turn a plan into launches. `card`, `dense` and `arena`
//! account for memory. `slots` and `spares` decide which experts are resident, `cache`, `link` and `pins` bring them
//! there, and `mailbox` and `misses` serve the others. `place`, `load`, `delivery`, `lookups`, `steps` and `model` put
//! it together.

#[cfg(test)]
mod amd_code;
#[cfg(test)]
mod any_model;
mod arena;
mod cache;
mod card;
mod check;
mod code;
mod delivery;
mod dense;
mod frame;
mod graphs;
mod guess;
mod keep;
mod link;
mod load;
mod lookups;
mod lower;
mod lower_experts;
mod lower_few;
mod lower_head;
mod lower_sparse;
mod mailbox;
mod misses;
mod model;
mod pass;
mod pins;
mod place;
mod porter;
#[cfg(test)]
mod replay;
mod slots;
mod spares;
mod staging;
mod stamps;
mod steps;
mod trial;

pub use arena::Lease;
pub use card::Card;
pub use check::check;
pub use model::Model;
pub use place::Placed;
pub use trial::admit;

use crate::runner::Error;

impl From<hearth_gpu::Error> for Error {
    fn from(error: hearth_gpu::Error) -> Error {
        match error {
            hearth_gpu::Error::OutOfMemory => Error::Full,
            hearth_gpu::Error::Driver(cause) => Error::Lost(cause),
            error => Error::Unfit(error.to_string()),
        }
    }
}
