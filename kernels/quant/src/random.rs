//! Seeded inputs for checks and benchmarks.

use fastrand::Rng;
use half::{bf16, f16};

use crate::{Activation, Format, Function, Matrix, Stack};

/// Values that are uniform in −1 to 1.
pub fn values(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

/// A matrix in which every code and every small scale occurs. Its values lie around zero with a deviation near
/// `1 / √cols`, so that a product is about as large as its input.
pub fn matrix(format: Format, rows: usize, cols: usize, seed: u64) -> Matrix {
    assert!(cols.is_multiple_of(format.block_len()));
    let mut rng = Rng::with_seed(seed ^ 0x9e37_79b9_7f4a_7c15);
    let mut data = vec![0; rows * format.bytes(cols)];
    rng.fill(&mut data);
    let deviation = (cols as f32).sqrt().recip();
    // Where the scale lies, the deviation at scale 1, and the second scale that centres the values.
    let (at, spread, centre) = match format {
        Format::F32 | Format::F16 | Format::BF16 | Format::I32 => (0, 1.0, None),
        Format::Q4_0 => (0, 4.6, None),
        Format::Q4_1 => (0, 4.6, Some(-7.5)),
        Format::Q5_0 => (0, 9.2, None),
        Format::Q5_1 => (0, 9.2, Some(-15.5)),
        Format::Q8_0 => (0, 74.0, None),
        Format::Q2_K => (80, 14.0, Some(1.5)),
        Format::Q3_K => (108, 43.0, None),
        Format::Q4_K => (0, 260.0, Some(7.5)),
        Format::Q5_K => (0, 530.0, Some(15.5)),
        Format::Q6_K => (208, 1370.0, None),
        Format::Q2_0 => (0, 1.2, None),
        Format::MXFP4 => (0, 5.9, None),
        Format::IQ1_S | Format::IQ1_M => (0, 7.3, None),
        Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S => (0, 54.0, None),
        Format::IQ3_XXS => (0, 155.0, None),
        Format::IQ3_S => (0, 148.0, None),
        Format::IQ4_NL => (0, 68.0, None),
        Format::IQ4_XS => (0, 1250.0, None),
    };
    for block in data.chunks_exact_mut(format.block_bytes()) {
        let size = if format.is_float() { (rng.f32() - 0.5) * 12f32.sqrt() } else { 0.5 + rng.f32() };
        let scale = size * deviation / spread;
        match format {
            Format::F32 => block.copy_from_slice(&scale.to_le_bytes()),
            Format::BF16 => block.copy_from_slice(&bf16::from_f32(scale).to_le_bytes()),
            Format::MXFP4 => block[0] = (scale.log2().round() + 128.0) as u8,
            Format::IQ1_M => {
                let nibble = |n: usize| (f16::from_f32(scale).to_bits() >> (4 * n) << 4) as u8;
                (0..4).for_each(|n| block[49 + 2 * n] = block[49 + 2 * n] & 15 | nibble(n));
            }
            _ => block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes()),
        }
        if let Some(centre) = centre {
            block[at + 2..at + 4].copy_from_slice(&f16::from_f32(scale * centre).to_le_bytes());
        }
    }
    Matrix { format, cols, rows, data: data.into() }
}

/// `count` such matrices.
pub fn stack(format: Format, count: usize, rows: usize, cols: usize, seed: u64) -> Stack {
    let data = matrix(format, count * rows, cols, seed).data;
    Stack { format, cols, rows, count, stride: rows * format.bytes(cols), data, biases: None }
}

/// The same stack with biases about as large as its products.
pub fn biased(stack: Stack, seed: u64) -> Stack {
    Stack { biases: Some(values(stack.count * stack.rows, seed).into()), ..stack }
}

/// An activation with every option, whose limit holds many of such products back.
pub const LIMITED: Activation = Activation { function: Function::QuickGelu, limit: Some(0.75), up_offset: 1.0 };
