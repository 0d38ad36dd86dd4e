//! Block formats times a few tokens, at the speed of memory: weights are decoded in registers as they arrive.

use super::Task;
use super::formats::{Coding, Decoder, Groups};
use super::input::{GROUPS, Span};
use crate::memory::{LINE, prefetch_far};
use crate::panel::Strip;
use crate::simd::Integers;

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

/// For at most `MOST` tokens.
pub fn product<V: Integers, D: Decoder, const MOST: usize>(task: &Task, out: &mut [Strip]) {
    V::enter(
        #[inline(always)]
        || {
            let count = if MOST == 1 { 1 } else { task.tokens.len() };
            let mut x = [task.input.spans(task.tokens[0]); MOST];
            x.iter_mut().zip(task.tokens).for_each(|(x, &token)| *x = task.input.spans(token));
            let (weights, spans, mut spare) = (task.weights, x[0].len(), None);
            for (row, (start, ahead)) in task.stream().enumerate() {
                let mut sums = [V::zero(); MOST];
                for span in 0..spans {
                    for line in 0..D::BYTES.div_ceil(LINE) {
                        prefetch_far(ahead + span * D::BYTES + line * LINE);
                    }
                    let bytes = D::span(weights, start + span * D::BYTES, &mut spare);
                    each_part!(V, |first| {
                        let groups = D::decode::<V>(bytes, first);
                        for (sum, x) in sums[..count].iter_mut().zip(&x) {
                            *sum = add::<V, D::Coding>(*sum, &groups, &x[span], first);
                        }
                    });
                }
                for (sum, out) in sums[..count].iter().zip(&mut *out) {
                    out[row] = sum.sum();
                }
            }
        },
    );
}

#[inline(always)]
fn add<V: Integers, C: Coding>(sum: V, groups: &Groups<V>, x: &Span, first: usize) -> V {
    let mut dots = C::start(V::load(&x.sums[first..]));
    for j in 0..4 {
        V::dot(&mut dots, groups.codes[j], V::load(&x.codes[j][first..]), C::BITS, j, 4);
    }
    let sum = if C::MINS { groups.mins.fma(V::load(&x.totals[first..]), sum) } else { sum };
    dots[0].ints_to_floats().fma(groups.scales.mul(V::load(&x.scales[first..])), sum)
}
