//! The delta rule against the reference.

use hearth_quant::{Delta, random, reference};

use super::{DeltaInputs, DeltaRule};
use crate::check::{Case, Outputs, columns_of, parts_of, poisoned};
use crate::{Columns, Info, Result, Stream};

const STATE_OFFSET: usize = 32;
/// The lengths of three sequences' parts in each step. Reading and writing take turns on the same state.
const STEPS: [[usize; 3]; 4] = [[70, 1, 32], [1, 11, 0], [5, 33, 0], [2, 1, 1]];

pub(crate) fn cases(info: &Info) -> Vec<Case> {
    let case = |(key_heads, heads, size, values, decays_by_key)| {
        let shape = Delta { key_heads, heads, size, decays_by_key, epsilon: 1e-6 };
        let widths = widths(shape);
        let stride = widths.iter().sum::<usize>().next_multiple_of(4);
        let columns = std::array::from_fn(|i| Columns { start: widths[..i].iter().sum(), stride });
        let rule = DeltaRule::with_values(info, shape, columns, values).expect("the heads have a supported size");
        let name = format!("delta rule, {heads}/{key_heads} heads of {size}, {} decays", widths[3]);
        Case::new(name, rule.sources().to_vec(), move |stream| run(stream, &rule))
    };
    [(1, 2, 128, 64, false), (2, 6, 32, 32, false), (2, 2, 64, 32, true)].map(case).into()
}

fn widths(Delta { key_heads, heads, size, decays_by_key, .. }: Delta) -> [usize; 5] {
    [key_heads * size, key_heads * size, heads * size, if decays_by_key { heads * size } else { heads }, heads]
}

/// Keys that resemble each other, as real ones do. The first head hardly forgets, and the others at times forget all.
fn rows(rule: &DeltaRule, tokens: usize, seed: u64) -> Vec<f32> {
    let [_, _, v, log_decay, beta] = rule.columns;
    let mut rows = random::values(tokens * v.stride, seed);
    for row in rows.chunks_mut(v.stride) {
        row[..v.start].iter_mut().for_each(|value| *value += 0.7);
        for head in 0..beta.start - log_decay.start {
            let x = row[log_decay.start + head];
            row[log_decay.start + head] =
                if head > 0 && x > 0.96 { -1e4 } else { -x.abs() * (0.01 + 0.2 * (head % 6) as f32) };
        }
        row[beta.start..].iter_mut().for_each(|beta| *beta = beta.abs());
    }
    rows
}

fn run(stream: &Stream, rule: &DeltaRule) -> Result<Outputs> {
    let (device, widths, block_bytes) = (stream.device(), widths(rule.shape), STATE_OFFSET + rule.state_bytes());
    let blocks = device.buffer_of(&vec![0u8; 3 * block_bytes])?;
    let (mut states, mut got, mut want) = (vec![vec![0.0; rule.state_bytes() / 4]; 3], vec![], vec![]);
    for (step, lens) in (0..).zip(STEPS) {
        let (_parts, parts) = parts_of(device, &lens, blocks.address(), block_bytes)?;
        let rows = rows(rule, parts.tokens, step);
        let (input, out) = (device.buffer_of(&rows)?, poisoned(stream, 4 * parts.tokens * widths[2])?);
        let scratch = poisoned(stream, rule.scratch_bytes(parts.tokens, parts.count).max(16))?;
        let inputs = DeltaInputs { parts, state_offset: STATE_OFFSET, rows: [input.address(); 5], out: out.address() };
        if step % 2 == 0 { rule.read(stream, &inputs, scratch.address()) } else { rule.write(stream, &inputs) }?;
        got.extend(stream.read_vec::<f32>(out.address(), parts.tokens * widths[2])?);
        let mut rest = &rows[..];
        for (state, len) in states.iter_mut().zip(lens) {
            let own = rest.split_off(..len * rule.columns[0].stride).expect("the parts fill the rows");
            let inputs: [_; 5] = std::array::from_fn(|i| columns_of(own, rule.columns[i], widths[i]));
            want.extend(reference::delta_rule(&rule.shape, state, inputs.each_ref().map(Vec::as_slice)));
        }
    }
    Ok((got, want))
}
