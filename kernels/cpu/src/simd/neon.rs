//! NEON with dot products: Cortex-A55, A75, Neoverse N1 and later. A vector is two registers, since the kernels want
//! at least 8 lanes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::{cast, pod_read_unaligned};

use super::{Grid, Integers, MAX_LANES, Vector, four};

#[derive(Clone, Copy)]
pub struct Neon([float32x4_t; 2]);

pub fn detected() -> bool {
    is_aarch64_feature_detected!("dotprod")
}

/// Defines a function that is one instruction, for those whose intrinsics are not stable.
macro_rules! instruction {
    ($name:ident($($input:ident),*): $text:literal) => {
        #[target_feature(enable = "dotprod")]
        #[inline]
        fn $name(mut x: float32x4_t $(, $input: float32x4_t)*) -> float32x4_t {
            // SAFETY: it touches only its registers.
            unsafe { asm!($text, inout(vreg) x, $(in(vreg) $input,)* options(pure, nomem, nostack, preserves_flags)) };
            x
        }
    };
}
instruction!(add_dots(a, b): "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b");
instruction!(widen_low(): "fcvtl {0:v}.4s, {0:v}.4h");
instruction!(widen_high(): "fcvtl2 {0:v}.4s, {0:v}.8h");
instruction!(narrow(): "fcvtn {0:v}.4h, {0:v}.4s");

/// Applies an intrinsic to each register of some vectors, whatever types it takes them for.
macro_rules! both {
    ($function:expr; $($vector:expr),*) => {
        Neon([cast($function($(cast($vector.0[0])),*)), cast($function($(cast($vector.0[1])),*))])
    };
}

impl Vector for Neon {
    const LANES: usize = 8;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn inside<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the type is used only where `detected` holds.
        unsafe { inside(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self([vdupq_n_f32(value); 2]) }
        fn load_bytes(from: &[u8]) -> Self {
            Self([cast(vld1q_u8(from[..32].as_ptr())), cast(vld1q_u8(from[16..].as_ptr()))])
        }
        fn load_f16(from: &[u8]) -> Self {
            let halves = pod_read_unaligned(&from[..16]);
            Self([widen_low(halves), widen_high(halves)])
        }
        fn load_bf16(from: &[u8]) -> Self {
            let halves = pod_read_unaligned(&from[..16]);
            Self([cast(vshll_n_u16::<16>(vget_low_u16(halves))), cast(vshll_high_n_u16::<16>(halves))])
        }
        fn store(self, to: &mut [f32]) { vst1q_f32_x2(to[..8].as_mut_ptr(), cast(self.0)) }
        fn store_f16(self, to: &mut [u16]) {
            vst1q_u16(to[..8].as_mut_ptr(), cast(vzip1q_u64(cast(narrow(self.0[0])), cast(narrow(self.0[1])))))
        }
        fn add(self, other: Self) -> Self { both!(vaddq_f32; self, other) }
        fn sub(self, other: Self) -> Self { both!(vsubq_f32; self, other) }
        fn mul(self, other: Self) -> Self { both!(vmulq_f32; self, other) }
        fn div(self, other: Self) -> Self { both!(vdivq_f32; self, other) }
        fn fma(self, factor: Self, term: Self) -> Self { both!(vfmaq_f32; term, self, factor) }
        fn max(self, other: Self) -> Self { both!(vbslq_f32; both!(vcgtq_f32; self, other), self, other) }
        fn min(self, other: Self) -> Self { both!(vbslq_f32; both!(vcltq_f32; self, other), self, other) }
        fn round(self) -> Self { both!(vrndnq_f32; self) }
        fn times_pow2(self, n: Self) -> Self {
            self.mul(both!(vshlq_n_u32::<23>; n.floats_to_ints().add_ints(Self::int(127))))
        }
        fn sum(self) -> f32 { vaddvq_f32(vaddq_f32(self.0[0], self.0[1])) }
        fn largest(self) -> f32 { vmaxnmvq_f32(vmaxnmq_f32(self.0[0], self.0[1])) }
    }

    #[inline(always)]
    fn transpose(rows: &mut [Self; MAX_LANES]) {
        let low = Self::transpose_quads(four!(|row| rows[row]));
        let high = Self::transpose_quads(four!(|row| rows[4 + row]));
        for lane in 0..8 {
            rows[lane] = Self([low[lane % 4].0[lane / 4], high[lane % 4].0[lane / 4]]);
        }
    }
}

impl Integers for Neon {
    // Its products are of signed bytes on both sides.
    const VNNI: bool = false;
    const TOKENS: usize = 4;

    intrinsics! {
        fn quads(bytes: &[u8], offset: impl Fn(usize) -> usize) -> Self {
            let (low, high) = (&bytes[offset(0)..][..16], &bytes[offset(1)..][..16]);
            Self([cast(vld1q_u8(low.as_ptr())), cast(vld1q_u8(high.as_ptr()))])
        }
        fn transpose_quads(rows: [Self; 4]) -> [Self; 4] {
            let [a, b, c, d] = rows;
            let low = (both!(vzip1q_u32; a, b), both!(vzip1q_u32; c, d));
            let high = (both!(vzip2q_u32; a, b), both!(vzip2q_u32; c, d));
            [
                both!(vzip1q_u64; low.0, low.1),
                both!(vzip2q_u64; low.0, low.1),
                both!(vzip1q_u64; high.0, high.1),
                both!(vzip2q_u64; high.0, high.1),
            ]
        }
        fn and(self, other: Self) -> Self { both!(vandq_u32; self, other) }
        fn or(self, other: Self) -> Self { both!(vorrq_u32; self, other) }
        fn xor(self, other: Self) -> Self { both!(veorq_u32; self, other) }
        fn add_ints(self, other: Self) -> Self { both!(vaddq_u32; self, other) }
        fn add_bytes(self, other: Self) -> Self { both!(vaddq_u8; self, other) }
        fn sub_bytes(self, other: Self) -> Self { both!(vsubq_u8; self, other) }
        fn shift_left(self, bits: Self) -> Self { both!(vshlq_u32; self, bits) }
        fn shift_right(self, bits: Self) -> Self { both!(vshlq_u32; self, both!(vnegq_s32; bits)) }
        fn shift_right_signed(self, bits: Self) -> Self { both!(vshlq_s32; self, both!(vnegq_s32; bits)) }
        fn shuffle(self, indices: Self) -> Self { both!(vqtbl1q_u8; self, indices.and(Self::int(0x8f8f_8f8f))) }
        fn pick(self, bit: Self, unset: Self, set: Self) -> Self {
            both!(vbslq_u8; both!(vtstq_u8; self, bit), set, unset)
        }
        fn ints_to_floats(self) -> Self { both!(vcvtq_f32_s32; self) }
        fn floats_to_ints(self) -> Self { both!(vcvtnq_s32_f32; self) }
        fn halves_to_floats(self) -> Self {
            let halves = cast(vuzp1q_u16(cast(self.0[0]), cast(self.0[1])));
            Self([widen_low(halves), widen_high(halves)])
        }
        fn splat_f16(from: &[u8]) -> Self { Self([widen_low(cast(vdupq_n_u16(pod_read_unaligned(&from[..2])))); 2]) }
        fn splat_f16s(pair: i32) -> Self { Self([widen_low(cast(vdupq_n_s32(pair))); 2]) }
        fn dot(sums: &mut [Self; 2], codes: Self, x: Self, _bits: u32, _step: usize, _steps: usize) {
            sums[0] = both!(add_dots; sums[0], codes, x);
        }
    }

    #[inline(always)]
    fn look_up_halves<const N: usize>(self, grid: &Grid<N>) -> Self {
        Self(cast(cast::<_, [u16; 16]>(self.0).map(|index| grid.entries[usize::from(index) % N])))
    }
}
