//! Attention's blocks in 8 bits: the strips of a block of `f16`, in the same order, in groups that have their scales.

use hearth_quant::kv::{RUN, encode};

use crate::attention::{BLOCK, Halves};
use crate::panel::WIDTH;
use crate::simd::Vector;

/// Strips in a group: one of scales, then the codes of [`RUN`] strips.
const GROUP: usize = 1 + RUN / 2;

fn open(group: &mut [Halves; GROUP]) -> (&mut Halves, &mut [[i8; WIDTH]]) {
    let [scales, codes @ ..] = group;
    (scales, bytemuck::cast_slice_mut(codes))
}

/// Stores one token's key and value. A key's run goes down a group's column, and a value's is half of a strip.
#[inline(always)]
pub fn append(key: &[f32], value: &[f32], slot: usize, block: &mut [Halves]) {
    let (keys, values) = block.as_chunks_mut().0.split_at_mut(BLOCK / WIDTH * key.len() / RUN);
    for (run, group) in key.as_chunks().0.iter().zip(&mut keys[slot / WIDTH * key.len() / RUN..]) {
        let ((scale, codes), (scales, strips)) = (encode(run), open(group));
        scales[slot % WIDTH] = scale.to_bits();
        strips.iter_mut().zip(codes).for_each(|(strip, code)| strip[slot % WIDTH] = code);
    }
    for (index, run) in value.as_chunks().0.iter().enumerate() {
        let ((scale, codes), (scales, strips)) = (encode(run), open(&mut values[(index / 2 * BLOCK + slot) / RUN]));
        scales[slot % RUN * 2 + index % 2] = scale.to_bits();
        strips[slot % RUN][index % 2 * RUN..][..RUN].copy_from_slice(&codes);
    }
}

/// Turns a block into `f16`, of which the first `key_strips` are keys.
#[inline(always)]
pub fn expand<V: Vector>(block: &[Halves], key_strips: usize, out: &mut [Halves]) {
    for (index, (group, out)) in block.as_chunks::<GROUP>().0.iter().zip(out.as_chunks_mut::<RUN>().0).enumerate() {
        let (mut scales, codes) = ([0.0; WIDTH], bytemuck::cast_slice::<_, [i8; WIDTH]>(&group[1..]));
        for at in (0..WIDTH).step_by(V::LANES) {
            V::load_f16(bytemuck::cast_slice(&group[0][at..])).store(&mut scales[at..]);
        }
        let of_keys = index < key_strips / RUN;
        for (row, (codes, out)) in codes.iter().zip(out).enumerate() {
            for at in (0..WIDTH).step_by(V::LANES) {
                let scale = if of_keys { V::load(&scales[at..]) } else { V::splat(scales[2 * row + at / RUN]) };
                V::load_i8(&codes[at..]).mul(scale).store_f16(&mut out[at..]);
            }
        }
    }
}
