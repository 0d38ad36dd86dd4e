//! Block formats times many tokens, at the speed of the multipliers.
//!
//! A tile of 32 rows is decoded and transposed into the cache, so that each lane holds one row. Four
//! codes of a token are then broadcast against it, and no sum ever crosses lanes.

use bytemuck::{Pod, Zeroable};

use super::Task;
use super::formats::{Coding, Decoder};
use super::input::{GROUPS, SPAN, Span};
use super::stream::each_part;
use crate::memory::{LINE, find_pages, prefetch_far, prefetch_near};
use crate::panel::{Strip, WIDTH};
use crate::simd::{Integers, MAX_LANES, four};
use crate::with_scratch;

/// Spans in a tile, which then takes 40 KiB. On Zen 5, one costs 4% and more gain nothing.
const SPANS: usize = 4;

/// One span of 32 rows, by group: four strips of codes, the scales and the minima. Where two groups share their
/// scale, the first has it and the second has the minimum in its place.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Unpacked([[Strip; 6]; GROUPS]);

const SCALES: usize = 4;
const MINS: usize = 5;

/// Fills `tile` from span `start` on. Lanes past the last row repeat it.
pub fn unpack<V: Integers, D: Decoder>(task: &Task, start: usize, tile: &mut [Unpacked]) {
    V::enter(
        #[inline(always)]
        || {
            let (weights, row_bytes, mut spare) = (task.weights, task.row_bytes(), None);
            let mut squares = [[V::zero(); MAX_LANES]; 6];
            let (mins, shared) = (D::Coding::MINS, D::Coding::SHARED == 2);
            for (span, unpacked) in (start..).zip(tile) {
                for top in (0..WIDTH).step_by(V::LANES) {
                    each_part!(V, |first| {
                        #[allow(clippy::needless_range_loop, reason = "the lane indexes each of several squares")]
                        for lane in 0..V::LANES {
                            let at = ((top + lane) * row_bytes).min(weights.len() - row_bytes) + span * D::BYTES;
                            let next = weights.as_ptr().addr() + at + D::BYTES;
                            if first == 0 {
                                (0..D::BYTES.div_ceil(LINE)).for_each(|line| prefetch_near(next + (line + 1) * LINE));
                            }
                            let groups = D::decode::<V>(D::next_span(&mut &weights[at..], &mut spare), first);
                            four!(|j| squares[j][lane] = groups.codes[j]);
                            squares[SCALES][lane] = groups.scales;
                            if mins && shared {
                                let odd = V::ints(|lane| [0, u32::MAX][lane % 2]);
                                squares[SCALES][lane] = groups.scales.xor(groups.scales.xor(groups.mins).and(odd));
                            } else if mins {
                                squares[MINS][lane] = groups.mins;
                            }
                        }
                        let fields = if mins && !shared { 6 } else { 5 };
                        spread(&squares[..fields], &mut unpacked.0[first..], top);
                    });
                }
            }
        },
    );
}

/// Transposes each field from a vector for each row to a vector for each group.
#[inline(never)]
fn spread<V: Integers>(squares: &[[V; MAX_LANES]], groups: &mut [[Strip; 6]], top: usize) {
    V::enter(
        #[inline(always)]
        || {
            let (groups, top) = (&mut groups[..V::LANES], top.min(WIDTH - V::LANES));
            for (field, mut square) in (0..6).zip(squares.iter().copied()) {
                V::transpose(&mut square);
                for (group, column) in groups.iter_mut().zip(square) {
                    column.store(&mut group[field][top..]);
                }
            }
        },
    );
}

/// Prefetches the next task's weights evenly over this one's time.
#[derive(Clone, Copy)]
struct Ahead {
    address: usize,
    step: usize,
}

pub fn product<V: Integers, C: Coding>(task: &Task, unpack: fn(&Task, usize, &mut [Unpacked]), out: &mut [Strip]) {
    let (spans, count) = (task.input.cols.div_ceil(SPAN), task.tokens.len());
    let steps = task.input.cols / 32 * count.div_ceil(V::TOKENS) * (WIDTH / (2 * V::LANES));
    let mut ahead = Ahead { address: task.next.start, step: task.next.len().div_ceil(steps) };
    find_pages(task.next.clone());
    out.fill([0.0; WIDTH]);
    with_scratch(SPANS, |tile: &mut [Unpacked]| {
        for start in (0..spans).step_by(SPANS) {
            let tile = &mut tile[..SPANS.min(spans - start)];
            unpack(task, start, tile);
            for (first, out) in (0..).step_by(V::TOKENS).zip(out.chunks_mut(V::TOKENS)) {
                match out.len() {
                    ..=2 => multiply::<V, C, 2>(task, tile, start, first, out, &mut ahead),
                    5.. if V::TOKENS > 4 => multiply::<V, C, 6>(task, tile, start, first, out, &mut ahead),
                    _ => multiply::<V, C, 4>(task, tile, start, first, out, &mut ahead),
                }
            }
        }
    });
}

/// Adds to `out` the products of a tile that begins at span `start` with up to `T` tokens from `first` on.
#[inline(always)]
fn multiply<V: Integers, C: Coding, const T: usize>(
    task: &Task,
    tile: &[Unpacked],
    start: usize,
    first: usize,
    out: &mut [Strip],
    ahead: &mut Ahead,
) {
    V::enter(
        #[inline(always)]
        || {
            let (last, Ahead { mut address, step }) = (task.tokens.len() - 1, *ahead);
            let (mut x, mut coming) = ([&[][..]; T], [0; T]);
            // After the last tokens come the first ones again, with the next tile.
            let (next, next_start) = if first + T > last { (0, start + tile.len()) } else { (first + T, start) };
            for t in 0..T {
                x[t] = &task.input.spans(task.tokens[last.min(first + t)])[start..][..tile.len()];
                let row = task.input.spans(task.tokens[last.min(next + t)]);
                coming[t] =
                    row.as_ptr().addr() + if next_start < row.len() { next_start * size_of::<Span>() } else { 0 };
            }
            for top in (0..WIDTH).step_by(2 * V::LANES) {
                let mut sums = [[V::zero(); 2]; T];
                for (span, unpacked) in tile.iter().enumerate() {
                    let x: [&Span; T] = std::array::from_fn(|t| &x[t][span]);
                    for pair in 0..((task.input.cols - (start + span) * SPAN) / 32).min(GROUPS / 2) {
                        let end = address + step;
                        while address < end {
                            prefetch_far(address);
                            address += LINE;
                        }
                        address = end;
                        for row in coming {
                            // With shared scales, a span's last two lines are not needed.
                            prefetch_near(row + span * size_of::<Span>() + pair.min(9 - 2 * C::SHARED) * LINE);
                        }
                        add::<V, C, T>(&mut sums, unpacked, x, 2 * pair, top);
                        if C::SHARED == 1 {
                            add::<V, C, T>(&mut sums, unpacked, x, 2 * pair + 1, top);
                        }
                    }
                }
                for (t, sums) in sums.into_iter().enumerate() {
                    let Some(out) = out.get_mut(t) else { break };
                    for (sum, out) in sums.into_iter().zip(out[top..][..2 * V::LANES].chunks_exact_mut(V::LANES)) {
                        sum.add(V::load(out)).store(out);
                    }
                }
            }
            ahead.address = address;
        },
    );
}

/// Adds the products with the one or two groups from `g` on that share a scale.
#[inline(always)]
fn add<V: Integers, C: Coding, const T: usize>(
    sums: &mut [[V; 2]; T],
    tile: &Unpacked,
    x: [&Span; T],
    g: usize,
    top: usize,
) {
    macro_rules! rows {
        ($group:expr, $field:expr) => {
            [V::load(&tile.0[$group][$field][top..]), V::load(&tile.0[$group][$field][top + V::LANES..])]
        };
    }
    let shared = C::SHARED == 2;
    let mut dots = [[[V::zero(); 2]; 2]; T];
    for t in 0..T {
        dots[t] = [C::start(V::splat(if shared { x[t].pairs[g] } else { x[t].sums[g] })); 2];
    }
    macro_rules! group {
        ($second:literal) => {
            four!(|j| {
                let codes = rows!(g + $second, j);
                for t in 0..T {
                    let x = V::splat(x[t].codes[j][g + $second]);
                    V::dot(&mut dots[t][0], codes[0], x, C::BITS, 4 * $second + j, 4 * C::SHARED);
                    V::dot(&mut dots[t][1], codes[1], x, C::BITS, 4 * $second + j, 4 * C::SHARED);
                }
            })
        };
    }
    group!(0);
    if shared {
        group!(1);
    }
    let scales = rows!(g, SCALES);
    for t in 0..T {
        for half in 0..2 {
            let scale = scales[half].mul(V::splat(x[t].scales[g]));
            sums[t][half] = dots[t][half][0].ints_to_floats().fma(scale, sums[t][half]);
        }
    }
    if C::MINS {
        let mins = if shared { rows!(g + 1, SCALES) } else { rows!(g, MINS) };
        for t in 0..T {
            let total = V::splat(if shared { x[t].pairs[g + 1] } else { x[t].totals[g] });
            sums[t] = [mins[0].fma(total, sums[t][0]), mins[1].fma(total, sums[t][1])];
        }
    }
}
