//! The plain decoders, which define the formats, and the one encoder.
//!
//! Each decoder is a formula for value `i` of a block. Its comment gives the block's fields, with sizes in bytes.

use half::{bf16, f16};

use crate::Format;
use crate::grids::{IQ1_GRID, IQ2_MAGNITUDES, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID};
use crate::tables::{IQ3_S_GRID, IQ3_XXS_GRID, IQ4_VALUES, MXFP4_VALUES, even_signs};

impl Format {
    /// Decodes whole blocks. Panics unless `bytes` hold exactly the values that `out` takes.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(out.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes(out.len()));
        macro_rules! each {
            ($value:expr) => {
                for (block, out) in bytes.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(self.block_len())) {
                    out.iter_mut().enumerate().for_each(|(i, out)| *out = $value(block, i));
                }
            };
        }
        match self {
            Format::F32 => each!(|b, _| f32::from_bits(word(b))),
            Format::F16 => each!(|b, _| half(b)),
            Format::BF16 => each!(|b: &[u8], _| bf16::from_le_bytes([b[0], b[1]]).to_f32()),
            Format::I32 => each!(|b, _| word(b) as i32 as f32),
            Format::Q4_0 => each!(q4_0),
            Format::Q4_1 => each!(q4_1),
            Format::Q5_0 => each!(q5_0),
            Format::Q5_1 => each!(q5_1),
            Format::Q8_0 => each!(q8_0),
            Format::Q2_K => each!(q2_k),
            Format::Q3_K => each!(q3_k),
            Format::Q4_K => each!(q4_k),
            Format::Q5_K => each!(q5_k),
            Format::Q6_K => each!(q6_k),
            Format::Q2_0 => each!(q2_0),
            Format::MXFP4 => each!(mxfp4),
            Format::IQ1_S => each!(iq1_s),
            Format::IQ1_M => each!(iq1_m),
            Format::IQ2_XXS => each!(iq2_xxs),
            Format::IQ2_XS => each!(iq2_xs),
            Format::IQ2_S => each!(iq2_s),
            Format::IQ3_XXS => each!(iq3_xxs),
            Format::IQ3_S => each!(iq3_s),
            Format::IQ4_NL => each!(iq4_nl),
            Format::IQ4_XS => each!(iq4_xs),
        }
    }
}

/// Encodes a multiple of 32 values as Q8_0.
pub fn encode_q8_0(values: &[f32]) -> Vec<u8> {
    assert!(values.len().is_multiple_of(32));
    let mut bytes = Vec::with_capacity(Format::Q8_0.bytes(values.len()));
    for block in values.chunks_exact(32) {
        let scale = block.iter().fold(0.0, |max, value| value.abs().max(max)) / 127.0;
        let inverse = if scale > 0.0 { scale.recip() } else { 0.0 };
        bytes.extend(f16::from_f32(scale).to_le_bytes());
        bytes.extend(block.iter().map(|value| (value * inverse).round() as i8 as u8));
    }
    bytes
}

fn half(bytes: &[u8]) -> f32 {
    f16::from_bits(short(bytes)).to_f32()
}

fn short(bytes: &[u8]) -> u16 {
    u16::from_le_bytes([bytes[0], bytes[1]])
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

/// Code `i` of `width` bits, where each run of `run` bytes gives all its lowest codes first, then the next higher.
#[inline(always)]
fn code(bytes: &[u8], width: usize, run: usize, i: usize) -> u8 {
    let per_byte = 8 / width;
    bytes[i / (run * per_byte) * run + i % run] >> (i / run % per_byte * width) & ((1 << width) - 1)
}

/// Scale 2, codes 16.
fn q4_0(b: &[u8], i: usize) -> f32 {
    half(b) * (f32::from(code(&b[2..], 4, 16, i)) - 8.0)
}

/// Scale 2, minimum 2, codes 16.
fn q4_1(b: &[u8], i: usize) -> f32 {
    half(b) * f32::from(code(&b[4..], 4, 16, i)) + half(&b[2..])
}

/// Scale 2, fifth bits 4, low bits 16.
fn q5_0(b: &[u8], i: usize) -> f32 {
    half(b) * (f32::from(code(&b[6..], 4, 16, i) | code(&b[2..], 1, 1, i) << 4) - 16.0)
}

/// Scale 2, minimum 2, fifth bits 4, low bits 16.
fn q5_1(b: &[u8], i: usize) -> f32 {
    half(b) * f32::from(code(&b[8..], 4, 16, i) | code(&b[4..], 1, 1, i) << 4) + half(&b[2..])
}

/// Scale 2, signed codes 32.
fn q8_0(b: &[u8], i: usize) -> f32 {
    half(b) * f32::from(b[2 + i] as i8)
}

/// Scale 2, codes 16.
fn q2_0(b: &[u8], i: usize) -> f32 {
    half(b) * (f32::from(code(&b[2..], 2, 1, i)) - 1.0)
}

/// The scale's exponent 1, codes 16.
fn mxfp4(b: &[u8], i: usize) -> f32 {
    let scale = f64::from_bits((u64::from(b[0]) + 1023 - 128) << 52) as f32;
    scale * f32::from(MXFP4_VALUES[usize::from(code(&b[1..], 4, 16, i))])
}

/// A scale and a minimum for each 16 values 16, codes 64, the scales' scale 2, the minima's scale 2.
fn q2_k(b: &[u8], i: usize) -> f32 {
    let (scale, min) = (f32::from(b[i / 16] & 15), f32::from(b[i / 16] >> 4));
    half(&b[80..]) * scale * f32::from(code(&b[16..], 2, 32, i)) - half(&b[82..]) * min
}

/// Third bits 32, low bits 64, a 6-bit scale for each 16 values (low bits 8, high bits 4), their scale 2.
fn q3_k(b: &[u8], i: usize) -> f32 {
    let scale = code(&b[96..], 4, 8, i / 16) | code(&b[104..], 2, 4, i / 16) << 4;
    let q = code(&b[32..], 2, 32, i) | code(b, 1, 32, i) << 2;
    half(&b[108..]) * (f32::from(scale) - 32.0) * (f32::from(q) - 4.0)
}

/// The head of Q4_K and Q5_K: the scales' scale 2, the minima's scale 2, and 6 bits of both for each 32 values 12.
fn scaled_k(b: &[u8], i: usize, q: u8) -> f32 {
    let (s, j) = (&b[4..16], i / 32);
    let (scale, min) = match j {
        0..4 => (s[j] & 63, s[j + 4] & 63),
        _ => (s[j + 4] & 15 | s[j - 4] >> 6 << 4, s[j + 4] >> 4 | s[j] >> 6 << 4),
    };
    half(b) * f32::from(scale) * f32::from(q) - half(&b[2..]) * f32::from(min)
}

/// Head 16, codes 128.
fn q4_k(b: &[u8], i: usize) -> f32 {
    scaled_k(b, i, code(&b[16..], 4, 32, i))
}

/// Head 16, fifth bits 32, low bits 128.
fn q5_k(b: &[u8], i: usize) -> f32 {
    scaled_k(b, i, code(&b[48..], 4, 32, i) | code(&b[16..], 1, 32, i) << 4)
}

/// Low bits 128, high bits 64, a signed scale for each 16 values 16, their scale 2.
fn q6_k(b: &[u8], i: usize) -> f32 {
    let q = code(b, 4, 64, i) | code(&b[128..], 2, 32, i) << 4;
    half(&b[208..]) * f32::from(b[192 + i / 16] as i8) * (f32::from(q) - 32.0)
}

/// Value `i` of a 1-bit i-quant at scale 1, given the high bits of its grid code and whether its shift is downward.
fn shifted(codes: &[u8], high: u16, down: bool, i: usize) -> f32 {
    let entry = IQ1_GRID[usize::from(codes[i / 8]) | usize::from(high & 7) << 8];
    f32::from(entry >> (i % 8 * 2) & 3) - if down { 1.125 } else { 0.875 }
}

/// Scale 2, a grid code for each 8 values 32, and for each 32 values their high bits, a scale and a shift 16.
fn iq1_s(b: &[u8], i: usize) -> f32 {
    let rest = short(&b[34 + i / 32 * 2..]);
    half(b) * f32::from(1 + 2 * (rest >> 12 & 7)) * shifted(&b[2..], rest >> (i % 32 / 8 * 3), rest >> 15 == 1, i)
}

/// For each 8 values a grid code 32, and its high bits and a shift 16; then four times four 3-bit scales, for 16 values
/// each, and a nibble of their scale 8.
fn iq1_m(b: &[u8], i: usize) -> f32 {
    let unit = f16::from_bits((0..4).map(|n| u16::from(b[49 + 2 * n] >> 4) << (4 * n)).sum()).to_f32();
    let (scale, rest) = (short(&b[48 + i / 64 * 2..]) >> (i % 64 / 16 * 3) & 7, code(&b[32..], 4, 1, i / 8));
    unit * f32::from(1 + 2 * scale) * shifted(b, rest.into(), rest >= 8, i)
}

/// Value `i` of a 2-bit i-quant.
fn iq2(b: &[u8], scale: u8, entry: u16, signs: u8, i: usize) -> f32 {
    let magnitude = IQ2_MAGNITUDES[usize::from(entry >> (i % 8 * 2) & 3)];
    half(b) * (0.5 + f32::from(scale)) * 0.25 * signed(u32::from_le_bytes([magnitude; 4]), signs, i)
}

/// Scale 2, and for each 32 values four grid codes and a word of four times 7 signs and a scale 64.
fn iq2_xxs(b: &[u8], i: usize) -> f32 {
    let (own, eighth) = (&b[2 + i / 32 * 8..], i % 32 / 8);
    let signs = even_signs((word(&own[4..]) >> (eighth * 7)) as u8 & 127);
    iq2(b, own[7] >> 4, IQ2_XXS_GRID[usize::from(own[eighth])], signs, i)
}

/// Scale 2, for each 8 values a grid code of 9 bits and 7 signs 64, a scale for each 16 values 8.
fn iq2_xs(b: &[u8], i: usize) -> f32 {
    let both = short(&b[2 + i / 8 * 2..]);
    iq2(b, code(&b[66..], 4, 1, i / 16), IQ2_XS_GRID[usize::from(both & 511)], even_signs((both >> 9) as u8), i)
}

/// Scale 2, a grid code for each 8 values 32, signs 32, the codes' two high bits 8, a scale for each 16 values 8.
fn iq2_s(b: &[u8], i: usize) -> f32 {
    let index = usize::from(b[2 + i / 8]) | usize::from(code(&b[66..], 2, 1, i / 8)) << 8;
    iq2(b, code(&b[74..], 4, 1, i / 16), IQ2_S_GRID[index], b[34 + i / 8], i)
}

fn signed(magnitudes: u32, signs: u8, i: usize) -> f32 {
    let magnitude = f32::from(magnitudes.to_le_bytes()[i % 4]);
    if signs >> (i % 8) & 1 == 1 { -magnitude } else { magnitude }
}

/// Scale 2, a grid code for each 4 values 64, and for each 32 values a word of four times 7 signs and a scale 32.
fn iq3_xxs(b: &[u8], i: usize) -> f32 {
    let word = word(&b[66 + i / 32 * 4..]);
    let signs = even_signs((word >> (i % 32 / 8 * 7)) as u8 & 127);
    half(b) * (0.5 + (word >> 28) as f32) * 0.5 * signed(IQ3_XXS_GRID[usize::from(b[2 + i / 4])], signs, i)
}

/// Scale 2, a grid code for each 4 values 64, their ninth bits 8, signs 32, a scale for each 32 values 4.
fn iq3_s(b: &[u8], i: usize) -> f32 {
    let index = usize::from(b[2 + i / 4]) | usize::from(code(&b[66..], 1, 1, i / 4)) << 8;
    half(b) * f32::from(1 + 2 * code(&b[106..], 4, 1, i / 32)) * signed(IQ3_S_GRID[index], b[74 + i / 8], i)
}

/// Scale 2, codes 16.
fn iq4_nl(b: &[u8], i: usize) -> f32 {
    half(b) * f32::from(IQ4_VALUES[usize::from(code(&b[2..], 4, 16, i))])
}

/// Scale 2, a 6-bit scale for each 32 values (high bits 2, low bits 4), codes 128.
fn iq4_xs(b: &[u8], i: usize) -> f32 {
    let scale = code(&b[4..], 4, 1, i / 32) | code(&b[2..], 2, 1, i / 32) << 4;
    half(b) * (f32::from(scale) - 32.0) * f32::from(IQ4_VALUES[usize::from(code(&b[8..], 4, 16, i))])
}
