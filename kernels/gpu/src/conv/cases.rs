//! The convolution against the reference.

use hearth_quant::{random, reference};

use super::{Conv, ConvInputs, ConvShape};
use crate::check::{Case, Outputs, columns_of, parts_of, poisoned};
use crate::{Columns, Epilogue, Result, Stream};

const STATE_OFFSET: usize = 48;
/// The lengths of four sequences' parts in each step. Many are shorter than the taps.
const STEPS: [[usize; 4]; 4] = [[1, 2, 8, 0], [1, 21, 9, 3], [17, 1, 1, 1], [2, 3, 0, 0]];

pub(crate) fn cases() -> Vec<Case> {
    let case = |shape: ConvShape| {
        let conv = Conv::new(shape, &Epilogue::store(shape.channels)).expect("the taps are few");
        let name = format!("convolution, {} channels with {} taps", shape.channels, shape.taps);
        Case::new(name, conv.sources().to_vec(), move |stream| run(stream, &conv))
    };
    let shape = |channels, taps, start| ConvShape { channels, taps, x: Columns { start, stride: channels + 8 } };
    [shape(520, 4, 4), shape(7, 3, 1), shape(8, 10, 0)].map(case).into()
}

fn run(stream: &Stream, conv: &Conv) -> Result<Outputs> {
    let (ConvShape { channels, taps, x: columns }, device) = (conv.shape, stream.device());
    let block_bytes = STATE_OFFSET + conv.shape.state_bytes().next_multiple_of(16);
    let taps = random::values(channels * taps, 1);
    let (blocks, weights) = (device.buffer_of(&vec![0u8; 4 * block_bytes])?, device.buffer_of(&taps)?);
    let mut sequences: [(Vec<f32>, Vec<f32>); 4] = Default::default();
    for (seed, lens) in (2..).zip(STEPS) {
        let (_parts, parts) = parts_of(device, &lens, blocks.address(), block_bytes)?;
        let rows = random::values(parts.tokens * columns.stride, seed);
        let (x, out) = (device.buffer_of(&rows)?, poisoned(stream, 4 * parts.tokens * channels)?);
        let inputs =
            ConvInputs { parts, state_offset: STATE_OFFSET, x: x.address(), taps: weights.address(), dependent: true };
        conv.launch(stream, &inputs, &[&out])?;
        let got = stream.read_vec::<f32>(out.address(), parts.tokens * channels)?;
        let mut values = columns_of(&rows, columns, channels).into_iter().zip(got);
        sequences
            .iter_mut()
            .zip(lens)
            .for_each(|(sequence, len)| sequence.extend(values.by_ref().take(len * channels)));
    }
    Ok(sequences.into_iter().flat_map(|(x, got)| got.into_iter().zip(reference::conv(&x, channels, &taps))).unzip())
}
