//! Sparse attention and its selection against the reference, with the heads of real models.

use hearth_quant::Heads;
use hearth_quant::random::values;
use hearth_quant::sparse::{self, Blocks, Reach, Seen, scatter, whole_values};

use super::{Case, Outputs, halves, poisoned};
use crate::{
    Buffer, Device, Info, PAGE, Part, Parts, Result, Select, SelectInputs, SelectShape, Sparse, SparseInputs,
    SparseShape, Stream, Token,
};

/// Each part's start and length. All parts of a step read the same sequence.
type Step = &'static [(usize, usize)];

pub(super) fn cases(info: &Info) -> Vec<Case> {
    let selections: [(_, _, Step, _); 3] =
        [(4, 4, &[(230, 37), (2400, 3)], Some(2403)), (64, 1, &[(5000, 1)], None), (24, 2, &[(900, 3), (7, 1)], None)];
    let selection = |(heads, span, step, longest)| {
        let shape = SelectShape { heads, size: 128, span, count: 60, context: 8192 };
        let kernels = Select::new(info, shape).expect("the heads are supported");
        Case::new(format!("selection by {heads} heads"), kernels.sources().to_vec(), move |stream| {
            select(stream, &kernels, shape, step, longest)
        })
    };
    let attentions: [(_, _, _, _, _, Step); 3] = [
        (64, 1, 512, Some(40), Blocks::Pooled, &[(290, 1)]),
        (24, 2, 256, None, Blocks::Tokens, &[(700, 2)]),
        (2, 1, 96, None, Blocks::Tokens, &[(0, 140), (600, 1)]),
    ];
    let attention = |(heads, kv_heads, size, window, blocks, step)| {
        let reach = Reach { span: 4, window, blocks, chosen: Some(140) };
        let shape = SparseShape { heads, kv_heads, size, has_values: kv_heads > 1, reach };
        let kernels = Sparse::new(info, shape).expect("every card has room for these");
        Case::new(format!("sparse attention, heads of {size}"), kernels.sources().to_vec(), move |stream| {
            attend(stream, &kernels, shape, step)
        })
    };
    selections.map(selection).into_iter().chain(attentions.map(attention)).collect()
}

/// A step on the card.
struct Described {
    parts: Parts,
    tokens: u64,
    positions: Vec<usize>,
    _memory: [Buffer; 4],
}

/// Describes a step whose pages hold `rows`, `page_len` values each.
fn describe(device: &Device, step: Step, rows: &mut [f32], page_len: usize, block: u64) -> Result<Described> {
    let pages = device.buffer_of(&halves(rows))?;
    let table = Vec::from_iter((0..rows.len()).step_by(page_len).map(|at| pages.address() + 2 * at as u64));
    let (table, mut parts, mut tokens) = (device.buffer_of(&table)?, vec![], vec![]);
    for (part, &(start, len)) in (0..).zip(step) {
        let (first_row, start, len) = (tokens.len() as i32, start as i32, len as i32);
        parts.push(Part { first_row, len, start, block, pages: table.address(), ..Part::default() });
        tokens.extend((start..start + len).map(|position| Token { part, position }));
    }
    let positions = Vec::from_iter(tokens.iter().map(|token| token.position as usize));
    let (parts, tokens) = (device.buffer_of(&parts)?, device.buffer_of(&tokens)?);
    Ok(Described {
        parts: Parts { address: parts.address(), count: step.len(), tokens: positions.len() },
        tokens: tokens.address(),
        positions,
        _memory: [pages, table, parts, tokens],
    })
}

fn select(
    stream: &Stream,
    kernels: &Select,
    shape: SelectShape,
    step: Step,
    longest: Option<usize>,
) -> Result<Outputs> {
    let (SelectShape { heads, size, span, count, .. }, device) = (shape, stream.device());
    let mut keys = whole_values(5001 / span * size, 1);
    let Described { parts, tokens, positions, _memory } = describe(device, step, &mut keys, PAGE / span * size, 0)?;
    let (mut q, weights) = (whole_values(parts.tokens * heads * size, 2), whole_values(parts.tokens * heads, 3));
    let [queries, factors] = [device.buffer_of(&halves(&mut q))?, device.buffer_of(&weights)?];
    let [scratch, out] =
        [poisoned(stream, shape.scratch_bytes(parts.tokens))?, poisoned(stream, 4 * parts.tokens * count)?];
    let inputs = SelectInputs {
        parts,
        tokens,
        longest,
        page_offset: 0,
        q: queries.address(),
        weights: Some((factors.address(), heads)),
        scratch: scratch.address(),
        out: out.address(),
    };
    kernels.launch(stream, &inputs)?;
    let mut got = stream.read_vec(out.address(), parts.tokens * count)?;
    let each = q.chunks(heads * size).zip(weights.chunks(heads)).zip(positions);
    let mut want: Vec<_> = each
        .flat_map(|((q, weights), at)| sparse::select(q, weights, &keys[..(at + 1) / span * size], count))
        .collect();
    scatter(&mut got);
    scatter(&mut want);
    Ok((got, want))
}

fn attend(stream: &Stream, kernels: &Sparse, shape: SparseShape, step: Step) -> Result<Outputs> {
    let (SparseShape { heads, kv_heads, size, has_values, reach }, device) = (shape, stream.device());
    let (width, most) = (kv_heads * size * (1 + usize::from(has_values)), reach.chosen.unwrap_or(0));
    // With a window there is one part, and the rows of its tokens repeat as the ring's do.
    let kept = reach.ring().max(1);
    let (mut paged, mut recent) = (values(3 * PAGE * width, 1), values(kept * width, 2));
    let ring = device.buffer_of(&halves(&mut recent))?;
    let page_len = if reach.window.is_some() { PAGE / reach.span } else { PAGE } * width;
    let Described { parts, tokens, positions, _memory } = describe(device, step, &mut paged, page_len, ring.address())?;
    let fresh = device.buffer_of(&halves(&mut recent[step[0].0 % kept * width..]))?;

    let choice = |&at: &usize| (0..most).map(move |place| ((at + 1) / reach.span).saturating_sub(place + 1) as f32);
    let (chosen, sinks): (Vec<_>, _) = (positions.iter().flat_map(choice).collect(), values(heads, 3));
    let mut q = values(parts.tokens * heads * size, 4);
    let [queries, choices, scores] =
        [device.buffer_of(&halves(&mut q))?, device.buffer_of(&chosen)?, device.buffer_of(&sinks)?];
    let [scratch, out] = [poisoned(stream, kernels.scratch_bytes())?, poisoned(stream, 4 * q.len())?];
    let with = Heads { heads, kv_heads, size, scale: 9.0 / (size as f32).sqrt(), window: None, sinks: Some(&sinks) };
    let inputs = SparseInputs {
        parts,
        tokens,
        offsets: [0; 2],
        q: queries.address(),
        fresh: fresh.address(),
        chosen: choices.address(),
        sinks: Some(scores.address()),
        scratch: scratch.address(),
        out: out.address(),
        scale: with.scale,
        dependent: true,
    };
    kernels.launch(stream, &inputs)?;
    let one = |((q, chosen), at): ((&[f32], &[f32]), usize)| {
        let row = |index| match reach.row(at, Some(chosen), index) {
            Seen::Token(position) if reach.window.is_some() => &recent[position % kept * width..][..width],
            Seen::Token(index) | Seen::Block(index) => &paged[index * width..][..width],
        };
        sparse::attention(&with, q, (0..reach.count(at)).map(row))
    };
    let want = q.chunks(heads * size).zip(chosen.chunks(most)).zip(positions).flat_map(one).collect();
    Ok((stream.read_vec(out.address(), q.len())?, want))
}
