//! Vectors as arrays, for any processor.

use std::array::from_fn;

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use super::{MAX_LANES, Vector};

#[derive(Clone, Copy)]
pub struct Plain([f32; 4]);

macro_rules! lanewise {
    ($($name:ident: |$a:ident, $b:ident| $value:expr,)*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            Plain(from_fn(|lane| {
                let ($a, $b) = (self.0[lane], other.0[lane]);
                $value
            }))
        }
    )*};
}

impl Vector for Plain {
    const LANES: usize = 4;

    lanewise! {
        add: |a, b| a + b,
        sub: |a, b| a - b,
        mul: |a, b| a * b,
        div: |a, b| a / b,
        max: |a, b| if a > b { a } else { b },
        min: |a, b| if a < b { a } else { b },
        times_pow2: |a, n| a * f32::from_bits(((n as i32 + 127) as u32) << 23),
    }

    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn splat(value: f32) -> Self {
        Plain([value; 4])
    }

    fn load_bytes(from: &[u8]) -> Self {
        Plain(pod_read_unaligned(&from[..16]))
    }

    fn load_f16(from: &[u8]) -> Self {
        Plain(pod_read_unaligned::<[f16; 4]>(&from[..8]).map(f16::to_f32))
    }

    fn load_bf16(from: &[u8]) -> Self {
        Plain(pod_read_unaligned::<[bf16; 4]>(&from[..8]).map(bf16::to_f32))
    }

    fn store(self, to: &mut [f32]) {
        to[..4].copy_from_slice(&self.0);
    }

    fn store_f16(self, to: &mut [u16]) {
        to[..4].copy_from_slice(&self.0.map(|value| f16::from_f32(value).to_bits()));
    }

    fn fma(self, factor: Self, term: Self) -> Self {
        self.mul(factor).add(term)
    }

    fn round(self) -> Self {
        Plain(self.0.map(f32::round_ties_even))
    }

    fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    fn largest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    fn transpose(rows: &mut [Self; MAX_LANES]) {
        let columns: [Self; 4] = from_fn(|column| Plain(from_fn(|row| rows[row].0[column])));
        rows[..4].copy_from_slice(&columns);
    }
}
