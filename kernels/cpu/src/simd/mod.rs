//! The vector operations that all kernels are written in, and the choice among their implementations.
//!
//! A kernel is generic over a vector type, and runs inside that type's [`Vector::enter`], which lets the compiler use
//! its instructions. So whatever a kernel calls with vectors is `#[inline(always)]`, closures included. Only
//! [`dispatch!`] names the types, given a [`Level`], which exists only if the CPU has it.

/// Defines methods that are intrinsics and nothing else.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($($arguments)*) $(-> $result)? {
            // SAFETY: the CPU has the instructions, as the module says, and pointers are to slices cut to size.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod plain;

use std::fmt;

/// A set of instructions that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(pub(crate) Set);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Set {
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Level {
    /// All that this CPU has, the slowest first.
    pub fn available() -> Vec<Level> {
        let sets = [
            (Set::Plain, true),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx2, avx2::detected(false)),
            #[cfg(target_arch = "x86_64")]
            (Set::AvxVnni, avx2::detected(true)),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx512, avx512::detected()),
            #[cfg(target_arch = "aarch64")]
            (Set::Neon, neon::detected()),
        ];
        sets.into_iter().filter_map(|(set, detected)| detected.then_some(Level(set))).collect()
    }

    /// The fastest that this CPU has.
    pub fn best() -> Level {
        Level::available().pop().unwrap_or(Level(Set::Plain))
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self.0 {
            Set::Plain => "plain",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Set::AvxVnni => "AVX-VNNI",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => "AVX-512 VNNI",
            #[cfg(target_arch = "aarch64")]
            Set::Neon => "NEON",
        })
    }
}

/// Evaluates an expression with `$V` as a level's vector type. With a last arm for the plain level, which has no
/// integers, the type is [`Integers`]; without, it is a [`Vector`] that has been entered.
macro_rules! dispatch {
    ($level:expr, $V:ident => $body:expr) => {
        $crate::simd::dispatch!(@ $level, false, $V => $V::enter(#[inline(always)] || $body), {
            type $V = $crate::simd::plain::Plain;
            $body
        })
    };
    ($level:expr, $V:ident => $body:expr, plain => $plain:expr) => {
        $crate::simd::dispatch!(@ $level, true, $V => $body, $plain)
    };
    (@ $level:expr, $vnni:literal, $V:ident => $body:expr, $plain:expr) => {
        match $level.0 {
            $crate::simd::Set::Plain => $plain,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Set::AvxVnni if $vnni => {
                type $V = $crate::simd::avx2::Avx2<$vnni>;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Set::Avx2 | $crate::simd::Set::AvxVnni => {
                type $V = $crate::simd::avx2::Avx2<false>;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Set::Avx512 => {
                type $V = $crate::simd::avx512::Avx512;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Set::Neon => {
                type $V = $crate::simd::neon::Neon;
                $body
            }
        }
    };
}
pub(crate) use dispatch;

/// The most lanes in any vector.
pub const MAX_LANES: usize = 16;

/// Lanes of `f32`. Loads and stores use the start of their slice.
pub trait Vector: Copy {
    const LANES: usize;

    /// Runs `kernel` in a function of its own that may use this type's instructions.
    fn enter<R>(kernel: impl FnOnce() -> R) -> R;
    fn splat(value: f32) -> Self;
    fn load_bytes(from: &[u8]) -> Self;
    fn load_f16(from: &[u8]) -> Self;
    fn load_bf16(from: &[u8]) -> Self;
    fn store(self, to: &mut [f32]);
    fn store_f16(self, to: &mut [u16]);
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self · factor + term`.
    fn fma(self, factor: Self, term: Self) -> Self;
    /// `other` where either is NaN; the same for `min`.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn round(self) -> Self;
    /// `self · 2ⁿ`, for whole `n` within ±126.
    fn times_pow2(self, n: Self) -> Self;
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    /// Transposes the first `LANES` vectors.
    fn transpose(rows: &mut [Self; MAX_LANES]);

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        Self::load_bytes(bytemuck::cast_slice(&from[..Self::LANES]))
    }

    /// The compiler makes one widening load and one conversion of this.
    #[inline(always)]
    fn load_i8(from: &[i8]) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        for (lane, &value) in lanes.iter_mut().zip(&from[..Self::LANES]) {
            *lane = f32::from(value);
        }
        Self::load(&lanes)
    }

    /// `2ˣ`, to about seven digits. `x` is held to ±100, so that products with the result stay clear of slow subnormals.
    #[inline(always)]
    #[allow(clippy::approx_constant, reason = "the coefficients are fitted together")]
    fn exp2(self) -> Self {
        let x = Self::splat(100.0).min(Self::splat(-100.0).max(self));
        let (whole, mut power) = (x.round(), Self::splat(1.326_472_7e-3));
        for coefficient in [9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0] {
            power = power.fma(x.sub(whole), Self::splat(coefficient));
        }
        power.times_pow2(whole)
    }
}

/// The same lanes as 32-bit integers or as four bytes each. A quad is four lanes: 16 bytes.
pub trait Integers: Vector {
    /// Whether one instruction sums products of unsigned and signed bytes without overflow.
    const VNNI: bool;
    /// Tokens whose sums for two vectors of rows fit in the registers.
    const TOKENS: usize;

    /// Each quad from its own offset.
    fn quads(bytes: &[u8], offset: impl Fn(usize) -> usize) -> Self;
    /// Transposes four by four lanes within each quad.
    fn transpose_quads(rows: [Self; 4]) -> [Self; 4];
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn add_ints(self, other: Self) -> Self;
    fn add_bytes(self, other: Self) -> Self;
    fn sub_bytes(self, other: Self) -> Self;
    fn shift_left(self, bits: Self) -> Self;
    fn shift_right(self, bits: Self) -> Self;
    fn shift_right_signed(self, bits: Self) -> Self;
    /// The bytes of the same quad that `indices` name, and zero where an index has its highest bit set.
    fn shuffle(self, indices: Self) -> Self;
    /// Bytes of `set` where `self` has the one bit of `bit`, and of `unset` elsewhere.
    fn pick(self, bit: Self, unset: Self, set: Self) -> Self;
    fn ints_to_floats(self) -> Self;
    /// Rounds to the nearest.
    fn floats_to_ints(self) -> Self;
    /// From an `f16` in the low half of each lane.
    fn halves_to_floats(self) -> Self;
    /// From one `f16`.
    fn splat_f16(from: &[u8]) -> Self;
    /// From two `f16`, in turns.
    fn splat_f16s(pair: i32) -> Self;
    /// Step `step` of `steps` in summing each lane's products of four unsigned `bits`-bit codes and four signed
    /// bytes. The total ends up in the first of `sums`; the second is for the method's own use. Without
    /// [`Self::VNNI`], 8-bit codes are signed.
    fn dot(sums: &mut [Self; 2], codes: Self, x: Self, bits: u32, step: usize, steps: usize);
    /// In vector `j`, lane `l` holds the codebook's entry for byte `4l + j` of `codes`. A codebook of 512 entries
    /// takes the ninth bit from bit `4l + j` of `ninth`. Single loads beat most processors' AVX2 gathers.
    #[inline(always)]
    fn look_up<const N: usize>(book: &Codebook<N>, codes: &[u8], ninth: &[u8]) -> [Self; 4] {
        let entry = |at: usize| {
            let ninth = if N > 256 { usize::from(ninth[at / 8] >> (at % 8) & 1) } else { 0 };
            book.entries[usize::from(codes[at]) | ninth << 8]
        };
        four!(|code| Self::ints(|lane| entry(4 * lane + code)))
    }

    /// Replaces each half of each lane, which is less than `N`, by that entry of the grid.
    fn look_up_halves<const N: usize>(self, grid: &Grid<N>) -> Self;

    #[inline(always)]
    fn int(value: u32) -> Self {
        Self::splat(f32::from_bits(value))
    }

    /// Meant for values that are constant once inlined.
    #[inline(always)]
    fn ints(value: impl Fn(usize) -> u32) -> Self {
        let mut lanes = [0; MAX_LANES];
        for (lane, slot) in lanes[..Self::LANES].iter_mut().enumerate() {
            *slot = value(lane);
        }
        Self::load_bytes(bytemuck::bytes_of(&lanes))
    }

    /// The lanes of the same quad that `indices` name.
    #[inline(always)]
    fn shuffle_lanes(self, indices: [u32; 4]) -> Self {
        self.shuffle(Self::ints(|lane| 0x0302_0100 + indices[lane % 4] * 0x0404_0404))
    }

    /// Moves each lane's bits from place `from` on to place `to`, and leaves anything below.
    #[inline(always)]
    fn move_bits(self, from: Self, to: u32) -> Self {
        self.shift_right(from).shift_left(Self::int(to))
    }

    /// 16 bytes for each lane, from its own offset: vector `j` holds their word `j`. Offsets are constant once
    /// inlined, and the first and the last lane have the least and the greatest.
    #[inline(always)]
    fn runs(bytes: &[u8], offset: impl Fn(usize) -> usize) -> [Self; 4] {
        runs_by_quads(bytes, offset)
    }
}

#[inline(always)]
fn runs_by_quads<V: Integers>(bytes: &[u8], offset: impl Fn(usize) -> usize) -> [V; 4] {
    V::transpose_quads(four!(|lane| V::quads(bytes, |quad| offset(4 * quad + lane))))
}

/// An array of an expression's values for 0 to 3. Unlike a closure, it is sure to be inlined and unrolled.
macro_rules! four {
    (|$index:ident| $value:expr) => {
        [four!($index, 0, $value), four!($index, 1, $value), four!($index, 2, $value), four!($index, 3, $value)]
    };
    ($index:ident, $at:literal, $value:expr) => {{
        let $index: usize = $at;
        $value
    }};
}
pub(crate) use four;

/// Entries of four bytes, each of which is one of at most 8 magnitudes.
#[repr(C, align(64))]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "some forms serve only x86"))]
pub struct Codebook<const N: usize> {
    /// The low and the high byte of each entry as four 4-bit indices, which is small enough for registers.
    planes: [[u8; N]; 2],
    entries: [u32; N],
    magnitudes: [u8; 16],
}

impl<const N: usize> Codebook<N> {
    pub const fn new(entries: [u32; N]) -> Self {
        let (mut planes, mut magnitudes, mut at) = ([[0; N]; 2], [0; 16], 0);
        while at < 4 * N {
            let (magnitude, mut index) = (entries[at / 4].to_le_bytes()[at % 4], 0);
            while magnitudes[index] != magnitude && magnitudes[index] != 0 {
                index += 1;
            }
            magnitudes[index] = magnitude;
            planes[at / 2 % 2][at / 4] |= (index as u8) << (at % 2 * 4);
            at += 1;
        }
        Codebook { planes, entries, magnitudes }
    }
}

/// Entries of 16 bits, a multiple of 64 of them.
#[repr(C, align(64))]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "some forms serve only x86"))]
pub struct Grid<const N: usize> {
    entries: [u16; N],
    /// Each entry in both halves of a lane, since whole lanes are the cheapest to load.
    doubled: [u32; N],
}

impl<const N: usize> Grid<N> {
    pub const fn new(entries: [u16; N]) -> Self {
        let (mut doubled, mut at) = ([0; N], 0);
        while at < N {
            doubled[at] = entries[at] as u32 * 0x0001_0001;
            at += 1;
        }
        Grid { entries, doubled }
    }
}
