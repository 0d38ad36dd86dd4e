//! Activations as products take them: signed bytes with an `f32` scale for each 32, beside the floats themselves.

use bytemuck::{Pod, Zeroable};
use hearth_quant::Format;

use crate::simd::{Integers, MAX_LANES, Set, Vector, dispatch, four};
use crate::{Pool, Scratch};

/// Values in a span.
pub const SPAN: usize = 256;
/// Groups of 16 values in a span.
pub const GROUPS: usize = 16;

/// 256 activations. Each field has an entry for each group, as the decoders' lanes do. Integers are kept as the bits
/// of floats, since vectors make no difference.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Span {
    /// `codes[j][g]` holds the codes `4j..4j + 4` of group `g`.
    pub codes: [[f32; GROUPS]; 4],
    pub scales: [f32; GROUPS],
    /// For two groups together: `sums` at the even index, `totals` at the odd one.
    pub pairs: [f32; GROUPS],
    /// −128 times the sum of the codes, an integer.
    pub sums: [f32; GROUPS],
    /// Minus the sum of the values that the codes stand for.
    pub totals: [f32; GROUPS],
}

/// One row for each token.
pub struct Input<'a> {
    floats: &'a [f32],
    spans: &'a [Span],
    pub cols: usize,
}

impl<'a> Input<'a> {
    /// Quantizes the rows if a product in one of these formats needs that.
    pub fn new(
        pool: &Pool,
        scratch: &'a mut Scratch,
        floats: &'a [f32],
        cols: usize,
        mut formats: impl Iterator<Item = Format>,
    ) -> Self {
        let (level, stride) = (pool.level(), stride(cols));
        let needed = level.0 != Set::Plain && formats.any(|format| !format.is_float());
        let spans = scratch.take(if needed { floats.len() / cols * stride } else { 0 });
        pool.rows(spans, stride, &|token, spans| {
            let row = &floats[token * cols..][..cols];
            dispatch!(level, V => V::enter(#[inline(always)] || quantize::<V>(row, spans)), plain => ());
        });
        Input { floats, spans, cols }
    }

    #[inline(always)]
    pub fn floats(&self, token: u32) -> &'a [f32] {
        &self.floats[token as usize * self.cols..][..self.cols]
    }

    #[inline(always)]
    pub fn spans(&self, token: u32) -> &'a [Span] {
        &self.spans[token as usize * stride(self.cols)..][..self.cols.div_ceil(SPAN)]
    }
}

/// Spans from one row to the next: an odd number, so that rows do not compete for the same cache sets.
#[inline(always)]
fn stride(cols: usize) -> usize {
    cols.div_ceil(SPAN) | 1
}

#[inline(always)]
fn quantize<V: Integers>(row: &[f32], spans: &mut [Span]) {
    let swap = [1, 0, 3, 2];
    let even = V::ints(|lane| [u32::MAX, 0][lane % 2]);
    for (values, span) in row.chunks(SPAN).zip(spans) {
        let mut padded;
        let values: &[f32; SPAN] = match values.try_into() {
            Ok(whole) => whole,
            Err(_) => {
                padded = [0.0; SPAN];
                padded[..values.len()].copy_from_slice(values);
                &padded
            }
        };
        for first in (0..GROUPS).step_by(V::LANES) {
            // Vector `i` gets value `i` of each group.
            let mut x = [V::zero(); 16];
            for start in (0..16).step_by(V::LANES) {
                let mut square = [V::zero(); MAX_LANES];
                for (lane, row) in square[..V::LANES].iter_mut().enumerate() {
                    *row = V::load(&values[16 * (first + lane) + start..]);
                }
                V::transpose(&mut square);
                x[start..][..V::LANES].copy_from_slice(&square[..V::LANES]);
            }
            let mut peak = V::splat(1e-20);
            for x in x {
                peak = peak.max(x.and(V::int(u32::MAX >> 1)));
            }
            let peak = peak.max(peak.shuffle_lanes(swap));
            let (scales, inverse) = (peak.mul(V::splat(1.0 / 127.0)), V::splat(127.0).div(peak));
            let mut sums = V::zero();
            for (j, codes) in span.codes.iter_mut().enumerate() {
                let ints = four!(|i| x[4 * j + i].mul(inverse).floats_to_ints());
                let bytes = four!(|i| ints[i].and(V::int(255)).shift_left(V::int(8 * i as u32)));
                bytes[0].or(bytes[1]).or(bytes[2]).or(bytes[3]).store(&mut codes[first..]);
                sums = sums.add_ints(ints[0].add_ints(ints[1]).add_ints(ints[2].add_ints(ints[3])));
            }
            let negated = V::zero().sub(sums.ints_to_floats());
            let (sums, totals) = (negated.mul(V::splat(128.0)).floats_to_ints(), negated.mul(scales));
            let pairs = (sums.add_ints(sums.shuffle_lanes(swap)), totals.add(totals.shuffle_lanes(swap)));
            pairs.1.xor(pairs.0.xor(pairs.1).and(even)).store(&mut span.pairs[first..]);
            scales.store(&mut span.scales[first..]);
            sums.store(&mut span.sums[first..]);
            totals.store(&mut span.totals[first..]);
        }
    }
}
