//! How attention's keys and values are kept, and the rounding to 8 bits that every device follows.

use half::f16;
use serde::{Deserialize, Serialize};

/// Values that share a scale. Every head is made of whole runs, and an outlier costs only its own run precision.
pub const RUN: usize = 16;

/// The largest value whose code and scale multiply to an `f16`.
const LIMIT: f32 = 127.0 * 512.0;

/// The precision of keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kv {
    /// Half precision.
    #[default]
    F16,
    /// Signed bytes, with an `f16` scale for each [`RUN`].
    Q8,
}

impl Kv {
    /// The bytes of so many values, which are whole runs.
    pub const fn bytes(self, values: usize) -> usize {
        match self {
            Kv::F16 => 2 * values,
            Kv::Q8 => values + values / RUN * 2,
        }
    }

    /// Gives `values` the precision that they are kept in.
    pub fn round(self, values: &mut [f32]) {
        if self == Kv::Q8 {
            for run in values.as_chunks_mut().0 {
                let (scale, codes) = encode(run);
                *run = codes.map(|code| f32::from(code) * scale.to_f32());
            }
        }
        values.iter_mut().for_each(|value| *value = f16::from_f32(*value).to_f32());
    }
}

/// A run's scale and codes.
#[inline(always)]
pub fn encode(run: &[f32; RUN]) -> (f16, [i8; RUN]) {
    let largest = run.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let scale = f16::from_f32(largest.min(LIMIT) * (1.0 / 127.0));
    let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
    let mut codes = [0; RUN];
    for (code, value) in codes.iter_mut().zip(run) {
        *code = (value * inverse).clamp(-127.0, 127.0).round_ties_even() as i8;
    }
    (scale, codes)
}

#[test]
fn a_run_of_any_size_is_off_by_half_a_step_at_most() {
    for (seed, size) in (0..).zip([0.0, 1e-9, 1e-4, 1.0, 300.0, 65_000.0, 1e9]) {
        let want: Vec<_> = crate::random::values(4 * RUN, seed).iter().map(|value| value * size).collect();
        let mut got = want.clone();
        Kv::Q8.round(&mut got);
        for (got, want) in got.chunks(RUN).zip(want.chunks(RUN)) {
            let step = want.iter().fold(0.0, |largest, value| value.abs().max(largest)).min(LIMIT) / 127.0;
            // The rest is the rounding of the scale and of the product.
            let close = |(got, want): (&f32, &f32)| (got - want.clamp(-LIMIT, LIMIT)).abs() <= 0.57 * step + 4e-6;
            assert!(got.iter().zip(want).all(close), "{got:?} for {want:?}");
        }
    }
}
