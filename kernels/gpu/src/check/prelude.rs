//! The prelude's primitives against plain Rust, and mapped memory. Other cases cover the matrix units and async copies.

use half::f16;

use super::{Case, Outputs, poisoned};
use crate::{Launch, Result, Source, Stream};

/// A lane's input.
fn word(lane: u32) -> u32 {
    (lane % 32 + 1).wrapping_mul(0x9e37_79b9)
}

fn sum_of_products(a: [i32; 4], b: u32) -> u32 {
    a.into_iter().zip(b.to_le_bytes()).map(|(a, b)| a * i32::from(b as i8)).sum::<i32>() as u32
}

fn pack(low: f32, high: f32) -> u32 {
    u32::from(f16::from_f32(low).to_bits()) | u32::from(f16::from_f32(high).to_bits()) << 16
}

fn angle(lane: u32) -> f64 {
    f64::from(lane * lane * 1021)
}

/// An expression of `lane`, its word `x` and the next lane's `y`, with its exact value.
type Exact = (&'static str, fn(u32) -> u32);

const EXACT: [Exact; 13] = [
    ("shuffle(x, 5) ^ shuffle_xor(x, 9)", |lane| word(5) ^ word(lane ^ 9)),
    ("shuffle_up(x, 3)", |lane| word(lane.checked_sub(3).unwrap_or(lane))),
    ("shuffle_down(x, 3)", |lane| word(if lane < 29 { lane + 3 } else { lane })),
    ("ballot(x >> 31)", |_| (0..32).map(|lane| word(lane) >> 31 << lane).sum()),
    ("warp_sum(x >> 5)", |_| (0..32).map(|lane| word(lane) >> 5).sum()),
    ("warp_max((int)x)", |_| (0..32).map(|lane| word(lane) as i32).fold(i32::MIN, i32::max) as u32),
    ("warp_min<4>(x)", |lane| (0..4).map(|other| word(lane ^ other)).fold(u32::MAX, u32::min)),
    ("dp4a(x, y, 0)", |lane| sum_of_products(word(lane).to_le_bytes().map(|a| (a as i8).into()), word(lane + 1))),
    ("dp4a_unsigned(x, y, 0)", |lane| sum_of_products(word(lane).to_le_bytes().map(Into::into), word(lane + 1))),
    ("byte_perm(x, y, 0xb074)", |lane| {
        let (x, y) = (word(lane).to_le_bytes(), word(lane + 1).to_le_bytes());
        u32::from_le_bytes([y[0], y[3], x[0], (x[3] as i8 >> 7) as u8])
    }),
    ("funnel_shift_right(x, y, lane)", |lane| {
        ((u64::from(word(lane + 1)) << 32 | u64::from(word(lane))) >> lane) as u32
    }),
    ("pack_halves_saturating(lane * 5001.f, -1e9f)", |lane| pack((lane as f32 * 5001.0).min(65504.0), -65504.0)),
    ("half2_fma(pack_halves(lane, 2), pack_halves(3, lane), half2_sub(0, pack_halves(1, 4)))", |lane| {
        pack(3.0 * lane as f32 - 1.0, 2.0 * lane as f32 - 4.0)
    }),
];

/// An expression of `lane`, `sine` and `cosine`, with its value to within [`TOLERANCE`].
type Approximate = (&'static str, fn(u32) -> f64);

const TOLERANCE: f64 = 1e-5;
const APPROXIMATE: [Approximate; 4] = [
    ("sine", |lane| angle(lane).sin()),
    ("cosine", |lane| angle(lane).cos()),
    ("fast_exp(lane * -.25f)", |lane| (f64::from(lane) * -0.25).exp()),
    ("fast_log(fast_rsqrt(lane + 1))", |lane| f64::from(lane + 1).ln() * -0.5),
];

pub fn cases() -> Vec<Case> {
    let exact = EXACT.iter().map(|(code, _)| format!("(u32)({code})"));
    let approximate = APPROXIMATE.iter().map(|(code, _)| format!("__float_as_uint({code})"));
    let stores: String = exact.chain(approximate).map(|value| format!("*out = {value}, out += WARP;\n")).collect();
    let text = format!(
        "KERNEL(WARP) primitives(const u32* words, u32* out) {{
            u32 lane = threadIdx.x, x = load_volatile(words + lane), y = words[(lane + 1) % WARP];
            float sine, cosine;
            fast_sincos(lane * lane * 1021, sine, cosine);
            out += lane;
            {stores}
        }}"
    );
    let source = Source::new("primitives", text);
    vec![Case::new("primitives, on mapped memory", [source.clone()], move |stream| run(stream, &source))]
}

fn run(stream: &Stream, source: &Source) -> Result<Outputs> {
    let device = stream.device();
    let count = 32 * (EXACT.len() + APPROXIMATE.len());
    let (words, out) = (device.alloc_host(32 * 4)?, poisoned(stream, count * 4)?);
    // SAFETY: the buffer holds 32 aligned words, and no kernel uses it yet.
    unsafe { words.host().cast::<[u32; 32]>().write(std::array::from_fn(|lane| word(lane as u32))) };
    let kernel = device.compile(std::slice::from_ref(source))?.remove(0);
    stream.launch(&kernel, Launch::new([1; 3], 32), &[&words.address(), &out])?;

    let is_right = |(index, got): (usize, u32)| match (index / 32, index as u32 % 32) {
        (row, lane) if row < EXACT.len() => got == EXACT[row].1(lane),
        (row, lane) => (f64::from(f32::from_bits(got)) - APPROXIMATE[row - EXACT.len()].1(lane)).abs() < TOLERANCE,
    };
    // A cosine would overlook one wrong value, but the comparison names the first NaN.
    let verdicts = stream.read_vec(out.address(), count)?.into_iter().enumerate().map(is_right);
    Ok((verdicts.map(|right| if right { 1.0 } else { f32::NAN }).collect(), vec![1.0; count]))
}
