//! Times the convolution of 8,192 channels, and the delta rule with 32 heads of 128 on 16 key heads.

use hearth_gpu::check::parts_of;
use hearth_gpu::{Columns, Conv, ConvInputs, ConvShape, DeltaInputs, DeltaRule, Device, Epilogue, Result};
use hearth_quant::{Delta, random};

use crate::{repeated, time};

const CHANNELS: usize = 8192;
const LAYERS: usize = 30;
const MAX_TOKENS: usize = 8192;

pub fn run(device: &Device) -> Result<()> {
    let (stream, shape) =
        (device.stream()?, Delta { key_heads: 16, heads: 32, size: 128, decays_by_key: false, epsilon: 1e-6 });
    let [q, k, v] = [0, 2048, 4096].map(|start| Columns { start, stride: CHANNELS });
    let columns = [q, k, v, Columns::all(32), Columns::all(32)];
    let (rule, wide) =
        (DeltaRule::new(device.info(), shape, columns)?, DeltaRule::with_values(device.info(), shape, columns, 64)?);
    let conv =
        Conv::new(ConvShape { channels: CHANNELS, taps: 4, x: Columns::all(CHANNELS) }, &Epilogue::store(CHANNELS))?;
    device.compile(&[rule.sources(), wide.sources(), conv.sources()].concat())?;

    let block_bytes = LAYERS * rule.state_bytes();
    let x = repeated(device, &random::values(1 << 20, 1), MAX_TOKENS * CHANNELS * 4)?;
    let (blocks, out) = (repeated(device, &random::values(1 << 20, 2), 4 * block_bytes)?, device.alloc(x.bytes())?);
    let (decay, beta) =
        (device.buffer_of(&vec![-0.05f32; MAX_TOKENS * 32])?, device.buffer_of(&vec![0.5f32; MAX_TOKENS * 32])?);
    let scratch = device.alloc(rule.scratch_bytes(MAX_TOKENS, 4))?;
    println!("us for parts of these lengths: convolution, delta rule, and that with wide blocks");
    for lens in [&[1][..], &[4], &[8], &[1; 4], &[64], &[1024], &[MAX_TOKENS]] {
        let (_parts, parts) = parts_of(device, lens, blocks.address(), block_bytes)?;
        let (few, x) = (parts.tokens <= 8, x.address());
        let calls = if parts.tokens <= 1024 { 2 * LAYERS } else { 4 };
        let offset = |call: usize| call % LAYERS * rule.state_bytes();
        let conv = time(&stream, calls, |call| {
            conv.launch(&stream, &ConvInputs { parts, state_offset: offset(call), x, taps: x, dependent: few }, &[&out])
        })?;
        let rows = [x, x, x, decay.address(), beta.address()];
        let delta = |rule: &DeltaRule| {
            time(&stream, calls, |call| {
                let inputs = DeltaInputs { parts, state_offset: offset(call), rows, out: out.address() };
                if few { rule.write(&stream, &inputs) } else { rule.read(&stream, &inputs, scratch.address()) }
            })
        };
        println!("{:>14}{conv:8.1}{:8.1}{:8.1}", format!("{lens:?}"), delta(&rule)?, delta(&wide)?);
    }
    Ok(())
}
