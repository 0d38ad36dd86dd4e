//! The block formats, each decoded once for all instruction sets and both shapes of product.
//!
//! A row is read in spans of 256 values, and a span in groups of 16. Each lane of a vector decodes one group, so a
//! decoder reads like a formula for group `g`. The fields are those of `hearth_quant`'s plain decoders.

use bytemuck::pod_read_unaligned;
use hearth_quant::Format;
use hearth_quant::grids::{IQ1_GRID, IQ2_MAGNITUDES, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID};
use hearth_quant::tables::{IQ3_S_GRID, IQ3_XXS_GRID, IQ4_VALUES, MXFP4_VALUES};

use super::input::SPAN;
use crate::simd::{Codebook, Grid, Integers, four};

/// One group in each lane. A value is `scale · code − min`, or without minima `scale · (code − 2^(BITS − 1))`.
#[derive(Clone, Copy)]
pub struct Groups<V> {
    /// Vector `j` holds the codes `4j..4j + 4`, a byte each.
    pub codes: [V; 4],
    pub scales: V,
    pub mins: V,
}

/// What the arithmetic needs to know of a format. Formats that agree in it share their kernels.
pub trait Coding {
    /// Consecutive groups that have the same scale: 1 or 2.
    const SHARED: usize;
    const BITS: u32;
    const MINS: bool;

    /// What a sum of products with codes starts at to take their offset away, given −128 times the activations' sum.
    #[inline(always)]
    fn start<V: Integers>(sums: V) -> [V; 2] {
        let offset = !Self::MINS && (V::VNNI || Self::BITS < 8);
        [if offset { sums.shift_right_signed(V::int(8 - Self::BITS)) } else { V::zero() }, V::zero()]
    }
}

pub struct Coded<const SHARED: usize, const BITS: u32, const MINS: bool>;

impl<const SHARED: usize, const BITS: u32, const MINS: bool> Coding for Coded<SHARED, BITS, MINS> {
    const SHARED: usize = SHARED;
    const BITS: u32 = BITS;
    const MINS: bool = MINS;
}

pub trait Decoder {
    type Coding: Coding;
    const FORMAT: Format;
    /// Bytes in a span.
    const BYTES: usize = Self::FORMAT.bytes(SPAN);

    fn groups<V: Integers>(span: Reader) -> Groups<V>;

    /// The groups from `first` on, which must be a constant, of the span at the start of `bytes`.
    #[inline(always)]
    fn decode<V: Integers>(bytes: &[u8], first: usize) -> Groups<V> {
        let mut groups = Self::groups::<V>(Reader { bytes: &bytes[..Self::BYTES], first, format: Self::FORMAT });
        if Self::Coding::BITS == 8 && !V::VNNI {
            groups.codes = four!(|j| groups.codes[j].xor(bytes_of(128)));
        }
        groups
    }

    /// Takes a span off the front. A row of short blocks may end inside one; the rest is then whatever follows, or
    /// zeros in `spare`, and meets activations that are zero.
    #[inline(always)]
    fn next_span<'a, 'b: 'a>(bytes: &mut &'b [u8], spare: &'a mut Spare) -> &'a [u8] {
        match bytes.split_off(..Self::BYTES) {
            Some(span) => span,
            None if Self::FORMAT.block_len() == SPAN => unreachable!("rows are whole blocks"),
            None => &pad(bytes, spare)[..Self::BYTES],
        }
    }
}

pub type Spare = Option<[u8; Format::Q8_0.bytes(SPAN)]>;

#[cold]
fn pad<'a>(rest: &[u8], spare: &'a mut Spare) -> &'a [u8] {
    let spare = spare.insert([0; _]);
    spare[..rest.len()].copy_from_slice(rest);
    spare
}

macro_rules! decoders {
    ($($name:ident: $coding:ty, |$span:ident| $body:block)*) => {
        $(
            #[allow(non_camel_case_types, reason = "the names are GGUF's own")]
            pub struct $name;

            impl Decoder for $name {
                type Coding = $coding;
                const FORMAT: Format = Format::$name;

                #[inline(always)]
                fn groups<V: Integers>($span: Reader) -> Groups<V> $body
            }
        )*

        /// The kernel for a block format.
        pub fn kernel<V: Integers>(format: Format) -> super::Kernel {
            match format {
                $(Format::$name => super::quantized::<V, $name>,)*
                Format::F32 | Format::F16 | Format::BF16 | Format::I32 => unreachable!("it has no blocks"),
            }
        }
    };
}

decoders! {
    Q4_0: Coded<2, 4, false>, |span| {
        centred(span.nibbles(2), span.heads::<V>()[0].halves_to_floats())
    }
    Q4_1: Coded<2, 4, true>, |span| {
        with_minimum(span.nibbles(4), span.heads::<V>()[0])
    }
    Q5_0: Coded<2, 5, false>, |span| {
        let [low, high, ..] = span.heads::<V>();
        let fifths = low.shift_right(span.each(|g| [16, 32][g % 2])).or(high.and(span.each(|g| [0, 0xffff][g % 2])));
        centred(with_fifths(span.nibbles(6), fifths), low.halves_to_floats())
    }
    Q5_1: Coded<2, 5, true>, |span| {
        let [scales, fifths, ..] = span.heads::<V>();
        with_minimum(with_fifths(span.nibbles(8), fifths.shift_right(span.each(|g| g % 2 * 16))), scales)
    }
    Q8_0: Coded<2, 8, false>, |span| {
        let codes = span.runs::<V>(|g| g / 2 * 34 + 2 + g % 2 * 16);
        centred(four!(|j| codes[j].xor(bytes_of(128))), span.heads::<V>()[0].halves_to_floats())
    }
    Q2_K: Coded<1, 2, true>, |span| {
        let both = span.byte::<V>(0, |g| g);
        let (scales, mins) = (span.scaled(80, both.and(V::int(15))), span.scaled(82, both.shift_right(V::int(4))));
        Groups { codes: span.codes(16, 2, 32), scales, mins }
    }
    Q3_K: Coded<1, 3, false>, |span| {
        let scales = span.small::<V>(96, 4, 8, 1).or(span.small::<V>(104, 2, 4, 1).shift_left(V::int(4)));
        centred(span.joined([32, 2, 32], [0, 1, 32]), span.scaled(108, minus(scales, 32)))
    }
    Q4_K: Coded<2, 4, true>, |span| {
        span.with_packed_scales(span.codes(16, 4, 32))
    }
    Q5_K: Coded<2, 5, true>, |span| {
        span.with_packed_scales(span.joined([48, 4, 32], [16, 1, 32]))
    }
    Q6_K: Coded<1, 6, false>, |span| {
        let scales = span.byte::<V>(192, |g| g).shift_left(V::int(24)).shift_right_signed(V::int(24));
        centred(span.joined([0, 4, 64], [128, 2, 32]), span.scaled(208, scales))
    }
    Q2_0: Coded<2, 4, false>, |span| {
        let scales = span.quads::<V>(|quad| 18 * quad).shuffle_lanes([0; 4]).halves_to_floats();
        centred(levels(span.quads(|quad| 18 * quad + 2), [7, 8, 9, 10]), scales)
    }
    MXFP4: Coded<2, 5, false>, |span| {
        // The least exponent becomes zero instead of 2⁻¹²⁸.
        let scales = span.heads::<V>()[0].and(V::int(255)).shift_left(V::int(23)).mul(V::splat(0.5));
        centred(non_linear(span.nibbles(1), &MXFP4_VALUES, 16), scales)
    }
    IQ1_S: Coded<2, 5, false>, |span| {
        let rest = span.short::<V>(34, |g| g / 2);
        let entries = span.grid_codes(2, rest.shift_right(span.each(|g| g % 2 * 6)), 3, 3).look_up_halves(&IQ1);
        let scales = odd_eighths(rest.shift_right(V::int(12)).and(V::int(7)));
        centred(shifted(entries, rest, [15, 15], 16), scales.mul(V::splat_f16(span.bytes)))
    }
    IQ1_M: Coded<1, 6, false>, |span| {
        let rest = span.byte::<V>(32, |g| g);
        let entries = span.grid_codes(0, rest, 3, 4).look_up_halves(&IQ1);
        let scales = span.short::<V>(48, |g| g / 4).shift_right(span.each(|g| g % 4 * 3)).and(V::int(7));
        // The product gathers the highest nibble of each of four shorts at its top.
        let nibbles = pod_read_unaligned::<u64>(&span.bytes[48..]) >> 12 & 0x000f_000f_000f_000f;
        let unit = V::splat_f16(&nibbles.wrapping_mul(0x0001_0010_0100_1000).to_le_bytes()[6..]);
        centred(shifted(entries, rest, [3, 7], 32), odd_eighths(scales).mul(unit))
    }
    IQ2_XXS: Coded<2, 7, false>, |span| {
        static GRID: Grid<256> = Grid::new(IQ2_XXS_GRID);
        let both = span.quads::<V>(|quad| 16 * quad + 2);
        let codes = both.shuffle(span.each(|g| 0x8001_8000 + [0, 2, 8, 10][g % 4] * 0x0001_0001));
        let word = both.shuffle_lanes([1, 1, 3, 3]);
        let signs = word.shift_right(span.each(|g| g % 2 * 14));
        let signs = even_signs(signs, signs.shift_left(V::int(1)));
        span.iq2(codes.look_up_halves(&GRID), signs, word.shift_right(V::int(28)))
    }
    IQ2_XS: Coded<1, 7, false>, |span| {
        static GRID: Grid<512> = Grid::new(IQ2_XS_GRID);
        let both = span.quads::<V>(|quad| 16 * quad + 2);
        let signs = even_signs(both.shift_right(V::int(9)), both.shift_right(V::int(17)));
        span.iq2(both.and(V::int(0x01ff_01ff)).look_up_halves(&GRID), signs, span.small(66, 4, 1, 1))
    }
    IQ2_S: Coded<1, 7, false>, |span| {
        static GRID: Grid<1024> = Grid::new(IQ2_S_GRID);
        let entries = span.grid_codes::<V>(2, span.small(66, 4, 1, 1), 2, 2).look_up_halves(&GRID);
        span.iq2(entries, span.word::<V>(34).shift_right(span.each(|g| g % 2 * 16)), span.small(74, 4, 1, 1))
    }
    IQ3_XXS: Coded<2, 7, false>, |span| {
        static BOOK: Codebook<256> = Codebook::new(IQ3_XXS_GRID);
        let word = span.word::<V>(66);
        let signs = word.shift_right(span.each(|g| g % 2 * 14));
        let magnitudes = V::look_up(&BOOK, &span.bytes[2 + 4 * span.first..], &[]);
        let scales = word.shift_right(V::int(28)).ints_to_floats().fma(V::splat(0.5), V::splat(0.25));
        let signs = even_signs(signs, signs.shift_left(V::int(1)));
        centred(with_signs(magnitudes, signs, 64), scales.mul(V::splat_f16(span.bytes)))
    }
    IQ3_S: Coded<2, 5, false>, |span| {
        static BOOK: Codebook<512> = Codebook::new(IQ3_S_GRID);
        let magnitudes = V::look_up(&BOOK, &span.bytes[2 + 4 * span.first..], &span.bytes[66 + span.first / 2..]);
        let signs = span.word::<V>(74).shift_right(span.each(|g| g % 2 * 16));
        let scales = span.small::<V>(106, 4, 1, 2).shift_left(V::int(1)).or(V::int(1));
        centred(with_signs(magnitudes, signs, 16), span.scaled(0, scales))
    }
    IQ4_NL: Coded<2, 8, false>, |span| {
        centred(non_linear(span.nibbles(2), &IQ4_VALUES, 128), span.heads::<V>()[0].halves_to_floats())
    }
    IQ4_XS: Coded<2, 8, false>, |span| {
        let scales = span.small::<V>(4, 4, 1, 2).or(span.small::<V>(2, 2, 1, 2).shift_left(V::int(4)));
        centred(non_linear(span.codes(8, 4, 16), &IQ4_VALUES, 128), span.scaled(0, minus(scales, 32)))
    }
}

static IQ1: Grid<2048> = Grid::new(IQ1_GRID);

/// Reads a field of a span for each lane's group. Once inlined, all its offsets and masks are constants.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    bytes: &'a [u8],
    /// The first lane's group.
    first: usize,
    format: Format,
}

impl Reader<'_> {
    #[inline(always)]
    fn each<V: Integers>(self, value: impl Fn(usize) -> usize) -> V {
        V::ints(|lane| value(self.first + lane) as u32)
    }

    #[inline(always)]
    fn runs<V: Integers>(self, offset: impl Fn(usize) -> usize) -> [V; 4] {
        V::runs(self.bytes, |lane| offset(self.first + lane))
    }

    /// Codes of `width` bits from `at` on, where each `run` bytes give all their lowest codes first.
    #[inline(always)]
    fn codes<V: Integers>(self, at: usize, width: usize, run: usize) -> [V; 4] {
        self.raised([at, width, run], 0)
    }

    /// Codes whose low and high bits are two such fields.
    #[inline(always)]
    fn joined<V: Integers>(self, low: [usize; 3], high: [usize; 3]) -> [V; 4] {
        let (low, high) = (self.raised::<V>(low, 0), self.raised(high, low[1] as u32));
        four!(|j| low[j].or(high[j]))
    }

    #[inline(always)]
    fn raised<V: Integers>(self, [at, width, run]: [usize; 3], bits: u32) -> [V; 4] {
        let bytes = self.runs::<V>(|g| at + place(16 * g, width, run).0);
        let from = self.each(|g| place(16 * g, width, run).1);
        four!(|j| bytes[j].move_bits(from, bits).and(bytes_of(((1 << width) - 1) << bits)))
    }

    /// One such code for each `shared` groups.
    #[inline(always)]
    fn small<V: Integers>(self, at: usize, width: usize, run: usize, shared: usize) -> V {
        let byte = self.byte::<V>(at, |g| place(g / shared, width, run).0);
        byte.shift_right(self.each(|g| place(g / shared, width, run).1)).and(V::int((1 << width) - 1))
    }

    /// One of the 16 bytes from `at` on.
    #[inline(always)]
    fn byte<V: Integers>(self, at: usize, index: impl Fn(usize) -> usize) -> V {
        let start = at.min(self.bytes.len() - 16);
        V::quads(self.bytes, |_| start).shuffle(self.each(|g| 0x8080_8000 + at - start + index(g)))
    }

    /// One of the eight `u16` from `at` on.
    #[inline(always)]
    fn short<V: Integers>(self, at: usize, index: impl Fn(usize) -> usize) -> V {
        let start = at.min(self.bytes.len() - 16);
        V::quads(self.bytes, |_| start).shuffle(self.each(|g| 0x8080_0100 + (at - start + 2 * index(g)) * 0x0101))
    }

    /// 16 bytes for each four groups.
    #[inline(always)]
    fn quads<V: Integers>(self, offset: impl Fn(usize) -> usize) -> V {
        V::quads(self.bytes, |quad| offset(self.first / 4 + quad))
    }

    /// A group's two grid codes, in the halves of its lane. Their low bytes lie from `at` on, and their `width` high
    /// bits in `high`, `apart` bits from each other.
    #[inline(always)]
    fn grid_codes<V: Integers>(self, at: usize, high: V, width: u32, apart: u32) -> V {
        let low = self.quads::<V>(|quad| at + quad / 2 * 16).shuffle(self.each(|g| 0x8001_8000 + g % 8 * 0x0002_0002));
        let mask = (1 << width) - 1;
        let first = high.shift_left(V::int(8)).and(V::int(mask << 8));
        low.or(first).or(high.shift_left(V::int(24 - apart)).and(V::int(mask << 24)))
    }

    /// A 2-bit i-quant from its two entries, 16 signs and 4-bit scale.
    #[inline(always)]
    fn iq2<V: Integers>(self, entries: V, signs: V, scales: V) -> Groups<V> {
        let [a, b, c] = IQ2_MAGNITUDES;
        centred(with_signs(levels(entries, [a, b, c, 0]), signs, 64), odd_eighths(scales).mul(V::splat_f16(self.bytes)))
    }

    /// One word for each two groups.
    #[inline(always)]
    fn word<V: Integers>(self, at: usize) -> V {
        let words = self.quads::<V>(|quad| at + quad / 2 * 16);
        words.shuffle(self.each(|g| 0x0302_0100 + g / 2 % 4 * 0x0404_0404))
    }

    /// Integers times the `f16` at `at`.
    #[inline(always)]
    fn scaled<V: Integers>(self, at: usize, ints: V) -> V {
        ints.ints_to_floats().mul(V::splat_f16(&self.bytes[at..]))
    }

    /// The first four words of each group's block of 32 values.
    #[inline(always)]
    fn heads<V: Integers>(self) -> [V; 4] {
        self.runs(|g| g / 2 * self.format.block_bytes())
    }

    /// The 4-bit codes at `at` in blocks of 32 values.
    #[inline(always)]
    fn nibbles<V: Integers>(self, at: usize) -> [V; 4] {
        let bytes = self.runs::<V>(|g| g / 2 * self.format.block_bytes() + at);
        four!(|j| bytes[j].shift_right(self.each(|g| g % 2 * 4)).and(bytes_of(15)))
    }

    /// With the head of Q4_K and Q5_K. Its first four scales and minima have a byte each; the others have a nibble,
    /// and the two bits that the first leave free. Even lanes work out a scale and odd ones its minimum.
    #[inline(always)]
    fn with_packed_scales<V: Integers>(self, codes: [V; 4]) -> Groups<V> {
        let own =
            self.byte::<V>(0, |g| 4 + g / 2 + [g % 2 * 4, 4][g / 8]).shift_right(self.each(|g| g / 8 * (g % 2) * 4));
        let lent = self.byte::<V>(0, |g| 4 + g / 2 % 4 + g % 2 * 4).shift_right(V::int(2));
        let both = own.and(self.each(|g| [63, 15][g / 8])).or(lent.and(self.each(|g| [0, 48][g / 8])));
        let both = both.ints_to_floats().mul(V::splat_f16s(pod_read_unaligned(&self.bytes[..4])));
        Groups { codes, scales: both.shuffle_lanes([0, 0, 2, 2]), mins: both.shuffle_lanes([1, 1, 3, 3]) }
    }
}

/// The byte and the bit at which code `index` starts.
#[inline(always)]
fn place(index: usize, width: usize, run: usize) -> (usize, usize) {
    (index / (run * 8 / width) * run + index % run, index / run * width % 8)
}

#[inline(always)]
fn bytes_of<V: Integers>(byte: u32) -> V {
    V::int(byte * 0x0101_0101)
}

#[inline(always)]
fn minus<V: Integers>(ints: V, value: i32) -> V {
    ints.add_ints(V::int(-value as u32))
}

#[inline(always)]
fn centred<V: Integers>(codes: [V; 4], scales: V) -> Groups<V> {
    Groups { codes, scales, mins: V::zero() }
}

/// `head` holds the scale and the value of code zero, as two `f16`.
#[inline(always)]
fn with_minimum<V: Integers>(codes: [V; 4], head: V) -> Groups<V> {
    let mins = head.shift_right(V::int(16)).xor(V::int(0x8000)).halves_to_floats();
    Groups { codes, scales: head.halves_to_floats(), mins }
}

/// For vector `j` of a group's codes: bytes of `set` where the code's bit among the 16 `flags` is set.
#[inline(always)]
fn by_flags<V: Integers>(flags: V, j: usize, unset: V, set: V) -> V {
    let spread = flags.shuffle(V::ints(|lane| (lane % 4 * 4 + j / 2) as u32 * 0x0101_0101));
    spread.pick(V::int(0x0804_0201 << (j % 2 * 4)), unset, set)
}

#[inline(always)]
fn with_fifths<V: Integers>(codes: [V; 4], fifths: V) -> [V; 4] {
    four!(|j| by_flags(fifths, j, codes[j], codes[j].add_bytes(bytes_of(16))))
}

#[inline(always)]
fn with_signs<V: Integers>(magnitudes: [V; 4], signs: V, offset: u32) -> [V; 4] {
    let offset = bytes_of::<V>(offset);
    four!(|j| by_flags(signs, j, offset.add_bytes(magnitudes[j]), offset.sub_bytes(magnitudes[j])))
}

#[inline(always)]
fn non_linear<V: Integers>(codes: [V; 4], values: &[i8; 16], offset: u32) -> [V; 4] {
    let values = V::quads(bytemuck::bytes_of(values), |_| 0).add_bytes(bytes_of(offset));
    four!(|j| values.shuffle(codes[j]))
}

/// `(2 · ints + 1) / 8`.
#[inline(always)]
fn odd_eighths<V: Integers>(ints: V) -> V {
    ints.ints_to_floats().fma(V::splat(0.25), V::splat(0.125))
}

/// 16 signs, from seven in `first`'s lowest byte and seven in `second`'s next. Each eighth makes their number even.
#[inline(always)]
fn even_signs<V: Integers>(first: V, second: V) -> V {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let signs = first.and(V::int(0x7f)).or(second.and(V::int(0x7f00)));
    signs.or(V::quads(&ODD, |_| 0).shuffle(signs.xor(signs.shift_right(V::int(4))).and(bytes_of(15))))
}

/// The `values` of each lane's 16 levels of two bits.
#[inline(always)]
fn levels<V: Integers>(packed: V, [a, b, c, d]: [u8; 4]) -> [V; 4] {
    // Each nibble gets a byte, of which a level keeps its own two bits, where they are.
    let table = V::quads(&[a, b, c, d, b, 0, 0, 0, c, 0, 0, 0, d, 0, 0, 0], |_| 0);
    let bytes = [packed.and(V::int(0x00ff_00ff)), packed.shift_right(V::int(8)).and(V::int(0x00ff_00ff))];
    four!(|j| {
        let nibbles = bytes[j % 2].or(bytes[j % 2].shift_left(V::int(4)));
        let spread = nibbles.shuffle(V::ints(|lane| 0x0101_0000 + (lane % 4 * 4 + j / 2 * 2) as u32 * 0x0101_0101));
        table.shuffle(spread.and(V::int(0x0c03_0c03)))
    })
}

/// The 1-bit i-quants in eighths: −8, 0 or 8, less one where an entry's bit of `flags` is set and plus one elsewhere.
#[inline(always)]
fn shifted<V: Integers>(entries: V, flags: V, bits: [u32; 2], offset: u8) -> [V; 4] {
    let raised = levels(entries, [offset - 7, offset + 1, offset + 9, 0]);
    four!(|j| {
        let set = flags.shift_left(V::int(31 - bits[j / 2])).shift_right_signed(V::int(31));
        raised[j].sub_bytes(set.and(bytes_of(2)))
    })
}
