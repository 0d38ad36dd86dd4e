//! Block formats times a few tokens, at the speed of memory: weights are decoded in registers as they arrive.

use super::Task;
use super::formats::{Coding, Decoder, Groups};
use super::input::{GROUPS, SPAN, Span};
use crate::panel::{Strip, WIDTH};
use crate::simd::{Integers, MAX_LANES, four};

/// Evaluates `$body` for each vector's worth of a span's groups, with `$first` a constant.
macro_rules! each_part {
    ($V:ty, |$first:ident| $body:expr) => {{
        const { assert!(<$V>::LANES == GROUPS || 2 * <$V>::LANES == GROUPS) };
        let $first = 0;
        $body;
        if <$V>::LANES < GROUPS {
            let $first = <$V>::LANES;
            $body;
        }
    }};
}
pub(super) use each_part;

/// For at most `MOST` tokens. Two rows go together, which halves the loads of activations and hides latency.
pub fn product<V: Integers, D: Decoder, const MOST: usize>(task: &Task, out: &mut [Strip]) {
    V::enter(
        #[inline(always)]
        || {
            let count = if MOST == 1 { 1 } else { task.tokens.len().min(MOST) };
            let spans = task.input.cols.div_ceil(SPAN);
            let mut x = [task.input.spans(task.tokens[0]); MOST];
            x[..count].iter_mut().zip(task.tokens).for_each(|(x, &token)| *x = task.input.spans(token));
            let (weights, row_bytes, mut spares) = (task.weights, D::FORMAT.bytes(task.input.cols), [None; 2]);
            let (stream, mut start) = (task.stream(2 * row_bytes), 0);
            let (mut rows, mut sums) = ([[V::zero(); MAX_LANES]; MOST], [[V::zero(); 2]; MOST]);
            for top in (0..WIDTH).step_by(V::LANES) {
                for row in (0..V::LANES).step_by(2) {
                    if start >= weights.len() {
                        break;
                    }
                    let mut ahead = stream.ahead(start);
                    let mut rest = [&weights[start..], &weights[(start + row_bytes).min(weights.len() - row_bytes)..]];
                    for span in 0..spans {
                        stream.prefetch(ahead, 2 * D::BYTES);
                        ahead += 2 * D::BYTES;
                        let [spare, other] = &mut spares;
                        let bytes = [D::next_span(&mut rest[0], spare), D::next_span(&mut rest[1], other)];
                        each_part!(V, |first| {
                            let groups = [D::decode::<V>(bytes[0], first), D::decode::<V>(bytes[1], first)];
                            for (sums, x) in sums[..count].iter_mut().zip(&x) {
                                add::<V, D::Coding>(sums, &groups, &x[span], first);
                            }
                        });
                    }
                    for (rows, sums) in rows[..count].iter_mut().zip(&mut sums) {
                        [rows[row], rows[row + 1]] = std::mem::replace(sums, [V::zero(); 2]);
                    }
                    start += 2 * row_bytes;
                }
                add_across(&rows[..count], out, top);
                if start >= weights.len() {
                    break;
                }
            }
        },
    );
}

#[inline(always)]
fn add<V: Integers, C: Coding>(sums: &mut [V; 2], groups: &[Groups<V>; 2], x: &Span, first: usize) {
    let mut dots = [C::start(V::load(&x.sums[first..])); 2];
    four!(|j| for row in 0..2 {
        V::dot(&mut dots[row], groups[row].codes[j], V::load(&x.codes[j][first..]), C::BITS, j, 4);
    });
    for row in 0..2 {
        let sum = if C::MINS { groups[row].mins.fma(V::load(&x.totals[first..]), sums[row]) } else { sums[row] };
        sums[row] = dots[row][0].ints_to_floats().fma(groups[row].scales.mul(V::load(&x.scales[first..])), sum);
    }
}

/// Sums the lanes of each token's vectors, one for each row from `top` on.
#[inline(never)]
fn add_across<V: Integers>(rows: &[[V; MAX_LANES]], out: &mut [Strip], top: usize) {
    V::enter(
        #[inline(always)]
        || {
            for (mut square, out) in rows.iter().copied().zip(out) {
                V::transpose(&mut square);
                let mut sums = four!(|lane| square[lane]);
                for lane in 4..V::LANES {
                    sums[lane % 4] = sums[lane % 4].add(square[lane]);
                }
                sums[0].add(sums[1]).add(sums[2].add(sums[3])).store(&mut out[top..]);
            }
        },
    );
}
