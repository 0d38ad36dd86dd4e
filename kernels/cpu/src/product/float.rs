//! Float weights times float activations, of any width.

use super::Task;
use super::input::SPAN;
use crate::memory::prefetch_far;
use crate::panel::{self, F32, Float, Panels, ROWS, Strip, WIDTH};
use crate::rows::dot;
use crate::simd::plain::Plain;
use crate::simd::{MAX_LANES, Vector, four};
use crate::with_scratch;

/// Columns that are unpacked at a time.
const DEPTH: usize = 512;
/// Up to this many tokens, as in any writing step, each has the sums that it would have alone. Otherwise guesses would
/// change a router's last bits, and rounding to 8 bits makes much of those.
const ALONE: usize = 8;

#[inline(always)]
pub fn product<V: Vector, E: Float>(task: &Task, out: &mut [Strip]) {
    if task.tokens.len() > ALONE {
        return tiled::<V, E>(task, out);
    }
    let (row_bytes, vector) = (task.row_bytes(), V::LANES * E::BYTES);
    let stream = task.stream(row_bytes);
    for (row, weights) in task.weights.chunks_exact(row_bytes).enumerate() {
        let ahead = stream.ahead(row * row_bytes);
        for (&token, out) in task.tokens.iter().zip(&mut *out) {
            let (weights, x) = (weights.chunks_exact(4 * vector), task.input.floats(token).chunks_exact(4 * V::LANES));
            let mut sums = [V::zero(); 4];
            for (weights, x) in weights.remainder().chunks(vector).zip(x.remainder().chunks(V::LANES)) {
                sums[0] = E::load_some::<V>(weights).fma(F32::load_some(bytemuck::cast_slice(x)), sums[0]);
            }
            for (index, (weights, x)) in weights.zip(x).enumerate() {
                stream.prefetch(ahead + 4 * index * vector, 4 * vector);
                sums = four!(|i| E::load::<V>(&weights[i * vector..]).fma(V::load(&x[i * V::LANES..]), sums[i]));
            }
            out[row] = sums[0].add(sums[1]).add(sums[2].add(sums[3])).sum();
        }
    }
}

fn tiled<V: Vector, E: Float>(task: &Task, out: &mut [Strip]) {
    with_scratch(DEPTH, |panel: &mut [Strip]| {
        for start in (0..task.input.cols).step_by(DEPTH) {
            let depth = DEPTH.min(task.input.cols - start);
            V::enter(
                #[inline(always)]
                || unpack::<V, E>(task, start, &mut panel[..depth.next_multiple_of(V::LANES)]),
            );
            for (index, (tokens, out)) in task.tokens.chunks(ROWS).zip(out.chunks_mut(ROWS)).enumerate() {
                let x = std::array::from_fn(|t| &task.input.floats(tokens[t.min(tokens.len() - 1)])[start..][..depth]);
                let next = task.input.floats(task.tokens[(index + 1) * ROWS % task.tokens.len()]);
                let ahead = (next[start..].as_ptr().addr(), size_of::<f32>());
                let panels = Panels { strips: bytemuck::cast_slice(panel), count: 1, stride: 0, ahead };
                panel::multiply::<V, F32>(x, tokens.len(), &panels, out, 1, start > 0);
            }
        }
    });
}

/// Transposes the columns from `start` on. Lanes past the last row repeat it.
#[inline(always)]
fn unpack<V: Vector, E: Float>(task: &Task, start: usize, panel: &mut [Strip]) {
    let row_bytes = task.row_bytes();
    for top in (0..WIDTH).step_by(V::LANES) {
        for (column, strips) in (start..).step_by(V::LANES).zip(panel.chunks_exact_mut(V::LANES)) {
            let mut square = [V::zero(); MAX_LANES];
            for (lane, vector) in square[..V::LANES].iter_mut().enumerate() {
                let row = ((top + lane) * row_bytes).min(task.weights.len() - row_bytes);
                prefetch_far(task.next.start + row + column * E::BYTES);
                *vector = E::load_some(&task.weights[row + column * E::BYTES..]);
            }
            V::transpose(&mut square);
            for (strip, vector) in strips.iter_mut().zip(square) {
                vector.store(&mut strip[top..]);
            }
        }
    }
}

/// Block formats through their plain decoders, where there are no integer vectors.
pub fn decoded(task: &Task, out: &mut [Strip]) {
    out.fill([0.0; WIDTH]);
    let mut values = [0.0; SPAN];
    for (row, bytes) in task.weights.chunks(task.row_bytes()).enumerate() {
        for (start, bytes) in (0..).step_by(SPAN).zip(bytes.chunks(task.format.bytes(SPAN))) {
            let values = &mut values[..SPAN.min(task.input.cols - start)];
            task.format.decode(bytes, values);
            for (&token, out) in task.tokens.iter().zip(&mut *out) {
                out[row] += dot::<Plain>(values, &task.input.floats(token)[start..]);
            }
        }
    }
}
