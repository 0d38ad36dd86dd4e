//! 512-bit vectors with VNNI and byte permutes: Ice Lake, Zen 4 and later.

use std::arch::x86_64::*;

use bytemuck::pod_read_unaligned;

use super::{Codebook, Grid, Integers, MAX_LANES, Vector, four, runs_by_quads};

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

pub fn detected() -> bool {
    super::avx2::detected(false)
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vbmi")
        && is_x86_feature_detected!("avx512vnni")
}

impl Avx512 {
    intrinsics! {
        fn of(bits: __m512i) -> Self { Self(_mm512_castsi512_ps(bits)) }
        fn bits(self) -> __m512i { _mm512_castps_si512(self.0) }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni")]
        #[inline(never)]
        fn inside<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the type is used only where `detected` holds.
        unsafe { inside(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn load_bytes(from: &[u8]) -> Self { Self(_mm512_loadu_ps(from[..64].as_ptr().cast())) }
        fn load_f16(from: &[u8]) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from[..32].as_ptr().cast()))) }
        fn load_bf16(from: &[u8]) -> Self {
            Self::of(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..32].as_ptr().cast()))))
        }
        fn store(self, to: &mut [f32]) { _mm512_storeu_ps(to[..16].as_mut_ptr(), self.0) }
        fn store_f16(self, to: &mut [u16]) {
            _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(_mm512_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm512_div_ps(self.0, other.0)) }
        fn fma(self, factor: Self, term: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, term.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn round(self) -> Self { Self(_mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn times_pow2(self, n: Self) -> Self { Self(_mm512_scalef_ps(self.0, n.0)) }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn largest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let quads = four!(|group| Self::transpose_quads(four!(|row| rows[4 * group + row])));
            for lane in 0..4 {
                let [a, b, c, d] = four!(|group| quads[group][lane].0);
                let (ab_low, ab_high) = (_mm512_shuffle_f32x4::<0x44>(a, b), _mm512_shuffle_f32x4::<0xee>(a, b));
                let (cd_low, cd_high) = (_mm512_shuffle_f32x4::<0x44>(c, d), _mm512_shuffle_f32x4::<0xee>(c, d));
                rows[lane] = Self(_mm512_shuffle_f32x4::<0x88>(ab_low, cd_low));
                rows[lane + 4] = Self(_mm512_shuffle_f32x4::<0xdd>(ab_low, cd_low));
                rows[lane + 8] = Self(_mm512_shuffle_f32x4::<0x88>(ab_high, cd_high));
                rows[lane + 12] = Self(_mm512_shuffle_f32x4::<0xdd>(ab_high, cd_high));
            }
        }
    }
}

impl Integers for Avx512 {
    const VNNI: bool = true;
    const TOKENS: usize = 6;

    intrinsics! {
        fn quads(bytes: &[u8], offset: impl Fn(usize) -> usize) -> Self {
            let [a, b, c, d] = four!(|quad| _mm_loadu_ps(bytes[offset(quad)..][..16].as_ptr().cast()));
            let half = _mm512_insertf32x4::<1>(_mm512_castps128_ps512(a), b);
            Self(_mm512_insertf32x4::<3>(_mm512_insertf32x4::<2>(half, c), d))
        }
        fn transpose_quads(rows: [Self; 4]) -> [Self; 4] {
            let [a, b, c, d] = four!(|row| rows[row].bits());
            let low = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
            let high = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
            [
                Self::of(_mm512_unpacklo_epi64(low.0, low.1)),
                Self::of(_mm512_unpackhi_epi64(low.0, low.1)),
                Self::of(_mm512_unpacklo_epi64(high.0, high.1)),
                Self::of(_mm512_unpackhi_epi64(high.0, high.1)),
            ]
        }
        fn and(self, other: Self) -> Self { Self::of(_mm512_and_si512(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::of(_mm512_or_si512(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::of(_mm512_xor_si512(self.bits(), other.bits())) }
        fn add_ints(self, other: Self) -> Self { Self::of(_mm512_add_epi32(self.bits(), other.bits())) }
        fn add_bytes(self, other: Self) -> Self { Self::of(_mm512_add_epi8(self.bits(), other.bits())) }
        fn sub_bytes(self, other: Self) -> Self { Self::of(_mm512_sub_epi8(self.bits(), other.bits())) }
        fn shift_left(self, bits: Self) -> Self { Self::of(_mm512_sllv_epi32(self.bits(), bits.bits())) }
        fn shift_right(self, bits: Self) -> Self { Self::of(_mm512_srlv_epi32(self.bits(), bits.bits())) }
        fn shift_right_signed(self, bits: Self) -> Self { Self::of(_mm512_srav_epi32(self.bits(), bits.bits())) }
        fn shuffle(self, indices: Self) -> Self { Self::of(_mm512_shuffle_epi8(self.bits(), indices.bits())) }
        fn pick(self, bit: Self, unset: Self, set: Self) -> Self {
            Self::of(_mm512_mask_blend_epi8(_mm512_test_epi8_mask(self.bits(), bit.bits()), unset.bits(), set.bits()))
        }
        fn ints_to_floats(self) -> Self { Self(_mm512_cvtepi32_ps(self.bits())) }
        fn floats_to_ints(self) -> Self { Self::of(_mm512_cvtps_epi32(self.0)) }
        fn halves_to_floats(self) -> Self { Self(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.bits()))) }
        fn splat_f16(from: &[u8]) -> Self { Self(_mm512_cvtph_ps(_mm256_set1_epi16(pod_read_unaligned(&from[..2])))) }
        fn splat_f16s(pair: i32) -> Self { Self(_mm512_cvtph_ps(_mm256_set1_epi32(pair))) }
        fn move_bits(self, from: Self, to: u32) -> Self {
            Self::of(_mm512_rorv_epi32(self.bits(), from.add_ints(Self::int(32 - to)).bits()))
        }
        fn dot(sums: &mut [Self; 2], codes: Self, x: Self, _: u32, _: usize, _: usize) {
            sums[0] = Self::of(_mm512_dpbusd_epi32(sums[0].bits(), codes.bits(), x.bits()));
        }
        fn runs(bytes: &[u8], offset: impl Fn(usize) -> usize) -> [Self; 4] {
            let (start, len) = (offset(0), offset(15) + 16 - offset(0));
            if len > 128 {
                return runs_by_quads(bytes, offset);
            }
            let low = Self::load_bytes(&bytes[start..]).bits();
            let high = if len > 64 { Self::load_bytes(&bytes[start + 64..]).bits() } else { low };
            four!(|word| {
                let indices = Self::ints(|lane| ((offset(lane) - start) / 4 + word) as u32);
                Self::of(_mm512_permutex2var_epi32(low, indices.bits(), high))
            })
        }
    }

    /// Permutes from registers, as a gather takes several times as long as the weights take to arrive.
    #[inline(always)]
    fn look_up<const N: usize>(book: &Codebook<N>, codes: &[u8], ninth: &[u8]) -> [Self; 4] {
        // SAFETY: the type is used only where `detected` holds.
        unsafe {
            let codes = Self::load_bytes(codes).bits();
            let mut planes = [codes; 2];
            for (found, plane) in planes.iter_mut().zip(&book.planes) {
                let [a, b, c, d] = four!(|part| {
                    let part = &plane[part * 128 % N..];
                    _mm512_permutex2var_epi8(Self::load_bytes(part).bits(), codes, Self::load_bytes(&part[64..]).bits())
                });
                let eighth = _mm512_movepi8_mask(codes);
                *found = _mm512_mask_blend_epi8(eighth, a, b);
                if N > 256 {
                    let upper = _mm512_mask_blend_epi8(eighth, c, d);
                    *found = _mm512_mask_blend_epi8(pod_read_unaligned(&ninth[..8]), *found, upper);
                }
            }
            // Each lane then has both planes' bytes for its even codes in one vector, and for its odd ones in another.
            let [low, high] = planes;
            let even = _mm512_mask_blend_epi8(0xaaaa_aaaa_aaaa_aaaa, low, _mm512_slli_epi16::<8>(high));
            let odd = _mm512_mask_blend_epi8(0xaaaa_aaaa_aaaa_aaaa, _mm512_srli_epi16::<8>(low), high);
            let magnitudes = Self::quads(&book.magnitudes, |_| 0).bits();
            four!(|code| {
                let nibbles = Self::ints(|lane| 0x0c08_0400 + 0x0101_0101 * (lane % 2 * 32 + code / 2 * 16) as u32);
                let indices = _mm512_multishift_epi64_epi8(nibbles.bits(), [even, odd][code % 2]);
                Self::of(_mm512_permutexvar_epi8(indices, magnitudes))
            })
        }
    }

    /// A permutation reaches 64 entries, and each higher bit of the index chooses between two of those before.
    #[inline(always)]
    fn look_up_halves<const N: usize>(self, grid: &Grid<N>) -> Self {
        let entries: &[u8] = bytemuck::cast_slice(&grid.entries);
        macro_rules! find {
            ($first:expr,) => {{
                let part = &entries[2 * ($first % N)..];
                let (low, high) = (Self::load_bytes(part), Self::load_bytes(&part[64..]));
                _mm512_permutex2var_epi16(low.bits(), self.bits(), high.bits())
            }};
            ($first:expr, $bit:literal $($lower:literal)*) => {{
                let low = find!($first, $($lower)*);
                let has = _mm512_test_epi16_mask(self.bits(), _mm512_set1_epi16($bit));
                if N > $bit { _mm512_mask_blend_epi16(has, low, find!($first + $bit, $($lower)*)) } else { low }
            }};
        }
        // SAFETY: the type is used only where `detected` holds.
        unsafe { Self::of(find!(0, 1024 512 256 128 64)) }
    }
}
