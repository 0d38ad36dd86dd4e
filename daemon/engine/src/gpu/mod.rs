//! Runs plans on a card.
//!
//! `lower`, `lower_few`, `pass` and `code` turn a plan into launches. `card`, `dense` and `arena` account for memory.
//! `slots` and `spares` decide which experts are resident, `cache`, `link` and `pins` bring them there, and `mailbox` and `misses`
//! serve the others. `place`, `load`, `delivery`, `steps` and `model` put it together.

mod arena;
mod cache;
mod card;
mod check;
mod code;
mod delivery;
mod dense;
mod frame;
mod link;
mod load;
mod lower;
mod lower_few;
mod mailbox;
mod misses;
mod model;
mod pass;
mod pins;
mod place;
mod porter;
mod slots;
mod spares;
mod staging;
mod stamps;
mod steps;

pub use arena::Lease;
pub use card::Card;
pub use check::check;
pub use model::Model;
pub use place::Placed;

use crate::runner::Error;

pub fn knob(name: &'static str, default: f32) -> f32 {
    thread_local!(static SEEN: std::cell::RefCell<Vec<(&'static str, f32)>> = const { std::cell::RefCell::new(vec![]) });
    SEEN.with_borrow_mut(|seen| match seen.iter().find(|s| s.0 == name) {
        Some(s) => s.1,
        None => {
            seen.push((name, hearth_gpu::matvec::knob(name, default)));
            seen[seen.len() - 1].1
        }
    })
}

pub fn times(mark: usize) {
    // KNOB
    use std::time::Instant;
    thread_local!(static T: std::cell::RefCell<(Instant, [Vec<f32>; 24])> = std::cell::RefCell::new((Instant::now(), Default::default())));
    if knob("TIMES", 0.0) == 0.0 {
        return;
    }
    T.with_borrow_mut(|(last, all)| {
        if mark == 99 {
            for (i, v) in all.iter_mut().enumerate().filter(|(_, v)| !v.is_empty()) {
                v.sort_by(f32::total_cmp);
                eprint!(
                    "t{i}:{}x{:.1}/{:.1}/{:.1} ",
                    v.len(),
                    v[v.len() / 2],
                    v.iter().sum::<f32>() / v.len() as f32,
                    v[v.len() * 9 / 10]
                );
            }
            return eprintln!();
        }
        all[mark].push(last.elapsed().as_secs_f32() * 1e6);
        *last = Instant::now();
    })
}

impl From<hearth_gpu::Error> for Error {
    fn from(error: hearth_gpu::Error) -> Error {
        match error {
            hearth_gpu::Error::OutOfMemory => Error::Full,
            hearth_gpu::Error::Driver(cause) => Error::Lost(cause),
            error => Error::Unfit(error.to_string()),
        }
    }
}
