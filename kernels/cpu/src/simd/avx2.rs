//! 256-bit vectors: Haswell, Zen and later, and with `VNNI` Alder Lake and later.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::pod_read_unaligned;

use super::{Grid, Integers, MAX_LANES, Vector, four};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(__m256);

pub fn detected(vnni: bool) -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
        && (!vnni || is_x86_feature_detected!("avxvnni"))
}

/// Keeps a value's computation in its place. Otherwise the compiler reorders sums until they spill, which costs 30%.
#[target_feature(enable = "avx2")]
#[inline]
fn opaque(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl<const VNNI: bool> Avx2<VNNI> {
    intrinsics! {
        fn of(bits: __m256i) -> Self { Self(_mm256_castsi256_ps(bits)) }
        fn bits(self) -> __m256i { _mm256_castps_si256(self.0) }
        fn fold(self, join: impl Fn(Self, Self) -> Self) -> f32 {
            let four = join(self, Self(_mm256_permute2f128_ps::<1>(self.0, self.0)));
            let two = join(four, Self(_mm256_permute_ps::<0x4e>(four.0)));
            _mm256_cvtss_f32(join(two, Self(_mm256_movehdup_ps(two.0))).0)
        }
    }
}

impl<const VNNI: bool> Vector for Avx2<VNNI> {
    const LANES: usize = 8;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn inside<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn inside_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the type is used only where `detected` holds.
        unsafe { if VNNI { inside_vnni(kernel) } else { inside(kernel) } }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn load_bytes(from: &[u8]) -> Self { Self(_mm256_loadu_ps(from[..32].as_ptr().cast())) }
        fn load_f16(from: &[u8]) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from[..16].as_ptr().cast()))) }
        fn load_bf16(from: &[u8]) -> Self {
            Self::of(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()))))
        }
        fn store(self, to: &mut [f32]) { _mm256_storeu_ps(to[..8].as_mut_ptr(), self.0) }
        fn store_f16(self, to: &mut [u16]) {
            _mm_storeu_si128(to[..8].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        fn add(self, other: Self) -> Self { Self(_mm256_add_ps(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(_mm256_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm256_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm256_div_ps(self.0, other.0)) }
        fn fma(self, factor: Self, term: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, term.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn round(self) -> Self { Self(_mm256_round_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn times_pow2(self, n: Self) -> Self {
            self.mul(Self::of(_mm256_slli_epi32::<23>(n.floats_to_ints().add_ints(Self::int(127)).bits())))
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let low = Self::transpose_quads(four!(|row| rows[row]));
            let high = Self::transpose_quads(four!(|row| rows[4 + row]));
            for lane in 0..4 {
                rows[lane] = Self(_mm256_permute2f128_ps::<0x20>(low[lane].0, high[lane].0));
                rows[lane + 4] = Self(_mm256_permute2f128_ps::<0x31>(low[lane].0, high[lane].0));
            }
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.fold(Self::add)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.fold(Self::max)
    }
}

impl<const VNNI: bool> Integers for Avx2<VNNI> {
    const VNNI: bool = VNNI;
    const TOKENS: usize = 4;

    intrinsics! {
        fn quads(bytes: &[u8], offset: impl Fn(usize) -> usize) -> Self {
            let (low, high) = (&bytes[offset(0)..][..16], &bytes[offset(1)..][..16]);
            Self::of(_mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast()))
        }
        fn transpose_quads(rows: [Self; 4]) -> [Self; 4] {
            let [a, b, c, d] = four!(|row| rows[row].bits());
            let low = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
            let high = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
            [
                Self::of(_mm256_unpacklo_epi64(low.0, low.1)),
                Self::of(_mm256_unpackhi_epi64(low.0, low.1)),
                Self::of(_mm256_unpacklo_epi64(high.0, high.1)),
                Self::of(_mm256_unpackhi_epi64(high.0, high.1)),
            ]
        }
        fn and(self, other: Self) -> Self { Self::of(_mm256_and_si256(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::of(_mm256_or_si256(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::of(_mm256_xor_si256(self.bits(), other.bits())) }
        fn add_ints(self, other: Self) -> Self { Self::of(_mm256_add_epi32(self.bits(), other.bits())) }
        fn add_bytes(self, other: Self) -> Self { Self::of(_mm256_add_epi8(self.bits(), other.bits())) }
        fn sub_bytes(self, other: Self) -> Self { Self::of(_mm256_sub_epi8(self.bits(), other.bits())) }
        fn shift_left(self, bits: Self) -> Self { Self::of(_mm256_sllv_epi32(self.bits(), bits.bits())) }
        fn shift_right(self, bits: Self) -> Self { Self::of(_mm256_srlv_epi32(self.bits(), bits.bits())) }
        fn shift_right_signed(self, bits: Self) -> Self { Self::of(_mm256_srav_epi32(self.bits(), bits.bits())) }
        fn shuffle(self, indices: Self) -> Self { Self::of(_mm256_shuffle_epi8(self.bits(), indices.bits())) }
        fn pick(self, bit: Self, unset: Self, set: Self) -> Self {
            let has = _mm256_cmpeq_epi8(self.and(bit).bits(), bit.bits());
            Self::of(_mm256_blendv_epi8(unset.bits(), set.bits(), has))
        }
        fn ints_to_floats(self) -> Self { Self(_mm256_cvtepi32_ps(self.bits())) }
        fn floats_to_ints(self) -> Self { Self::of(_mm256_cvtps_epi32(self.0)) }
        fn halves_to_floats(self) -> Self {
            let halves = self.shuffle(Self::ints(|lane| [0x0504_0100, 0x0d0c_0908][lane % 2]));
            Self(_mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64::<0x08>(halves.bits()))))
        }
        fn splat_f16(from: &[u8]) -> Self { Self(_mm256_cvtph_ps(_mm_set1_epi16(pod_read_unaligned(&from[..2])))) }
        fn splat_f16s(pair: i32) -> Self { Self(_mm256_cvtph_ps(_mm_set1_epi32(pair))) }
        fn dot(sums: &mut [Self; 2], codes: Self, x: Self, bits: u32, step: usize, steps: usize) {
            let (total, codes, x) = (sums[0].bits(), codes.bits(), x.bits());
            if VNNI {
                sums[0] = Self::of(_mm256_dpbusd_avx_epi32(total, codes, x));
                return;
            }
            let mut pairs = match bits {
                8 => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)),
                _ => _mm256_maddubs_epi16(codes, x),
            };
            // So many steps' sums of two products fit in 16 bits.
            let run = (128 >> bits.min(7)).min(steps);
            if !step.is_multiple_of(run) {
                pairs = opaque(_mm256_add_epi16(sums[1].bits(), pairs));
            }
            sums[1] = Self::of(pairs);
            if (step + 1).is_multiple_of(run) {
                sums[0] = Self::of(opaque(_mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))));
            }
        }
    }

    #[inline(always)]
    fn look_up_halves<const N: usize>(self, grid: &Grid<N>) -> Self {
        let mut stored = [0.0; 8];
        self.store(&mut stored);
        let indices: &[u16; 16] = bytemuck::cast_ref(std::hint::black_box(&stored));
        macro_rules! entries {
            ($half:literal, $($lane:literal)*) => {{
                let mut all = _mm256_undefined_si256();
                $(
                    let entry = Self::int(grid.doubled[usize::from(indices[2 * $lane + $half]) % N]);
                    all = _mm256_blend_epi32::<{ 1 << $lane }>(all, opaque(entry.bits()));
                )*
                all
            }};
        }
        // SAFETY: the type is used only where `detected` holds.
        unsafe { Self::of(_mm256_blend_epi16::<0xaa>(entries!(0, 0 1 2 3 4 5 6 7), entries!(1, 0 1 2 3 4 5 6 7))) }
    }
}
