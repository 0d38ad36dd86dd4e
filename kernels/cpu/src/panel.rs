//! The inner loop of all float matrix products: a few rows times a panel that is 32 values wide.

use bytemuck::Pod;

use crate::memory::prefetch_near;
use crate::simd::{MAX_LANES, Vector};

/// Values across a panel.
pub const WIDTH: usize = 32;
/// Rows whose sums for two vectors fit in the registers.
pub const ROWS: usize = 6;

pub type Strip = [f32; WIDTH];

/// A way to store a float.
pub trait Float {
    /// The bytes of [`WIDTH`] values.
    type Strip: Pod;
    const BYTES: usize = size_of::<Self::Strip>() / WIDTH;

    fn load<V: Vector>(from: &[u8]) -> V;

    /// Loads zeros for values past the end.
    #[inline(always)]
    fn load_some<V: Vector>(from: &[u8]) -> V {
        if from.len() >= V::LANES * Self::BYTES { Self::load(from) } else { Self::load(&padded(from)) }
    }
}

#[cold]
fn padded(bytes: &[u8]) -> [u8; 4 * MAX_LANES] {
    let mut padded = [0; _];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

macro_rules! floats {
    ($($name:ident: $bytes:literal, $load:ident;)*) => {$(
        pub struct $name;

        impl Float for $name {
            type Strip = [u8; $bytes * WIDTH];

            #[inline(always)]
            fn load<V: Vector>(from: &[u8]) -> V {
                V::$load(from)
            }
        }
    )*};
}

floats! {
    F32: 4, load_bytes;
    F16: 2, load_f16;
    BF16: 2, load_bf16;
}

/// `count` panels that begin `stride` strips apart. Each has a strip for each value in a row.
pub struct Panels<'a, E: Float> {
    pub strips: &'a [E::Strip],
    pub count: usize,
    pub stride: usize,
    /// Each strip that is read prefetches one address: this one at first, and then ones that many bytes further.
    pub ahead: (usize, usize),
}

/// Multiplies the first `count` of `rows`, which have one length, with each panel. A row's results are consecutive
/// strips of `out`, `stride` from the next row's, and replace what is there unless `add` is set.
#[inline(always)]
pub fn multiply<V: Vector, E: Float>(
    rows: [&[f32]; ROWS],
    count: usize,
    panels: &Panels<E>,
    out: &mut [Strip],
    stride: usize,
    add: bool,
) {
    let kernel = match count {
        1 => kernel::<V, E, 1>,
        2 => kernel::<V, E, 2>,
        3 => kernel::<V, E, 3>,
        4 => kernel::<V, E, 4>,
        5 => kernel::<V, E, 5>,
        _ => kernel::<V, E, ROWS>,
    };
    kernel(&rows, panels, out, stride, add);
}

fn kernel<V: Vector, E: Float, const T: usize>(
    rows: &[&[f32]; ROWS],
    panels: &Panels<E>,
    out: &mut [Strip],
    stride: usize,
    add: bool,
) {
    V::enter(
        #[inline(always)]
        || {
            let (depth, (mut ahead, step)) = (rows[0].len(), panels.ahead);
            let step = step * 2 * V::LANES / WIDTH;
            let rows: [&[f32]; T] = std::array::from_fn(|t| &rows[t][..depth]);
            for panel in 0..panels.count {
                let strips = &panels.strips[panel * panels.stride..][..depth];
                for left in (0..WIDTH).step_by(2 * V::LANES) {
                    let columns = [left, left + V::LANES];
                    let mut sums = [[V::zero(); 2]; T];
                    for k in 0..depth {
                        let strip = bytemuck::bytes_of(&strips[k]);
                        prefetch_near(ahead);
                        ahead += step;
                        let low = E::load::<V>(&strip[columns[0] * E::BYTES..]);
                        let high = E::load::<V>(&strip[columns[1] * E::BYTES..]);
                        for t in 0..T {
                            let x = V::splat(rows[t][k]);
                            sums[t] = [low.fma(x, sums[t][0]), high.fma(x, sums[t][1])];
                        }
                    }
                    for (t, sums) in sums.into_iter().enumerate() {
                        for (sum, column) in sums.into_iter().zip(columns) {
                            let out = &mut out[t * stride + panel][column..];
                            if add { sum.add(V::load(out)) } else { sum }.store(out);
                        }
                    }
                }
            }
        },
    );
}
