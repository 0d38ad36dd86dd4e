//! Routing and the experts' products against the reference.

use hearth_quant::Format::*;
use hearth_quant::{Function, Mixing, Route, random, reference};

use super::{Experts, ExpertsShape, FAMILIES, GROUP, Routing};
use crate::check::{Case, Outputs, columns_of, halves, padded, poisoned};
use crate::tile::Family;
use crate::{Buffer, Columns, Info, Result, Stream};

pub(crate) fn cases(info: &Info) -> Vec<Case> {
    let shape = |count, used, mixing, formats: [hearth_quant::Format; 3], width, hidden| {
        let room = |format: hearth_quant::Format| (format.bytes(width * hidden) + 16).next_multiple_of(16);
        let offsets = [0, room(formats[0]), room(formats[0]) + room(formats[1])];
        let [rank, weights] = [1, count + 2].map(|start| Columns { start, stride: 2 * count + 3 });
        let biased = mixing == Mixing::Normalized;
        let activation = if biased { random::LIMITED } else { Function::Silu.into() };
        ExpertsShape {
            count,
            used,
            width,
            hidden,
            mixing,
            activation,
            biased,
            in_units: false,
            formats,
            offsets,
            rank,
            weights,
        }
    };
    let passes = [
        (shape(5, 2, Mixing::Softmax, [Q4_K, Q4_K, Q8_0], 256, 96), 170, 0),
        (shape(70, 3, Mixing::Normalized, [IQ3_XXS, BF16, IQ4_NL], 256, 32), 40, 1),
    ];
    let mut cases = vec![];
    for (shape, tokens, family) in passes {
        let experts = Experts::with_tiles(
            info,
            shape,
            &[Family { from: 0, ..FAMILIES[if info.capabilities.native_mma { family } else { 1 }] }],
        )
        .expect("within the limits");
        let name = format!("experts, {} of {} in {:?}, {tokens} tokens", shape.used, shape.count, shape.formats);
        cases.push(Case::new(name, experts.sources().to_vec(), move |stream| {
            let (mut got, want) = multiply(stream, &experts, tokens)?;
            // Atomics order each expert's tokens anew, which must change no bit.
            if family == 0 && multiply(stream, &experts, tokens)?.0 != got {
                got[0] = f32::NAN;
            }
            Ok((got, want))
        }));
    }
    let mut routing = Experts::new(info, shape(512, 10, Mixing::Plain, [F16; 3], 8, 8)).expect("within the limits");
    routing.kernels.sources.truncate(GROUP + 1);
    cases.push(Case::new("routing, 10 of 512", routing.sources().to_vec(), move |stream| route(stream, &routing)));
    cases
}

/// Routes `tokens` tokens whose ranks have many ties and favour the first experts. Returns the reference's routes too.
fn routed(stream: &Stream, experts: &Experts, tokens: usize) -> Result<(Routing, [Buffer; 4], Vec<Route>)> {
    let ExpertsShape { count, used, mixing, rank, weights, .. } = experts.shape;
    let mut rows = random::values(tokens * rank.stride, 3);
    for row in rows.chunks_mut(rank.stride) {
        for expert in 0..count {
            row[rank.start + expert] = (8.0 * row[rank.start + expert] - 3.0 * (expert as f32).sqrt()).round();
            row[weights.start + expert] += 1.5;
        }
    }
    let want =
        reference::route(&columns_of(&rows, rank, count), &columns_of(&rows, weights, count), count, used, mixing);
    // NaN must lose to every number.
    for (row, chosen) in rows.chunks_mut(rank.stride).zip(want.chunks(used)) {
        let loser = (0..count).find(|&expert| chosen.iter().all(|route| route.expert as usize != expert));
        row[rank.start + loser.expect("not all are used")] = f32::NAN;
    }
    let [pairs, scratch] = [4 * tokens * used, experts.scratch_bytes(tokens)];
    let buffers =
        [poisoned(stream, pairs)?, poisoned(stream, pairs)?, poisoned(stream, 4 * count)?, poisoned(stream, scratch)?];
    let [ids, factors, counts, scratch] = buffers.each_ref().map(Buffer::address);
    let (routing, rows) = (
        Routing { tokens, ids, factors, counts, scratch, biases: [0; 3], scales: 0, units: 0 },
        stream.device().buffer_of(&rows)?,
    );
    experts.route(stream, &routing, rows.address(), rows.address())?;
    stream.sync().map(|()| (routing, buffers, want))
}

/// Compares the factors. A wrong id or count, which a cosine could miss, shows as NaN.
fn route(stream: &Stream, experts: &Experts) -> Result<Outputs> {
    let (routing, _buffers, want) = routed(stream, experts, 37)?;
    let ids: Vec<u32> = stream.read_vec(routing.ids, want.len())?;
    let counts: Vec<u32> = stream.read_vec(routing.counts, experts.shape.count)?;
    let mut factors = stream.read_vec(routing.factors, want.len())?;
    let counted =
        (0..).zip(counts).all(|(expert, count)| ids.iter().filter(|&&id| id == expert).count() == count as usize);
    if !counted || !ids.iter().eq(want.iter().map(|route| &route.expert)) {
        factors[0] = f32::NAN;
    }
    Ok((factors, want.iter().map(|route| route.factor).collect()))
}

/// Serves the even experts by one call and the odd ones by another.
fn multiply(stream: &Stream, experts: &Experts, tokens: usize) -> Result<Outputs> {
    let (ExpertsShape { count, used, width, hidden, activation, formats, .. }, device) =
        (experts.shape, stream.device());
    let sizes = [(hidden, width), (hidden, width), (width, hidden)];
    let stacks = [0, 1, 2].map(|i| random::stack(formats[i], count, sizes[i].0, sizes[i].1, i as u64));
    let stacks = stacks.map(|stack| if experts.shape.biased { random::biased(stack, 5) } else { stack });
    let biases = stacks.iter().flat_map(|stack| &stack.biases).map(|biases| device.buffer_of(biases));
    let biases = biases.collect::<Result<Vec<_>>>()?;
    let slot = |expert| device.buffer_of(&stacks.each_ref().map(|stack| padded(stack.matrix(expert))).concat());
    let slots = (0..count).map(slot).collect::<Result<Vec<_>>>()?;
    // Without a limit, hidden values are to pass the range of f16.
    let factor = if activation.limit.is_some() { 1.0 } else { 512.0 };
    let mut x = Vec::from_iter(random::values(tokens * width, 4).iter().map(|x| x * factor));
    let (input, out) = (device.buffer_of(&halves(&mut x))?, poisoned(stream, 4 * tokens * used * width)?);
    let (mut routing, _buffers, routes) = routed(stream, experts, tokens)?;
    routing.biases.iter_mut().zip(&biases).for_each(|(address, buffer)| *address = buffer.address());
    for parity in 0..2 {
        let table =
            slots.iter().enumerate().map(|(expert, slot)| if expert % 2 == parity { slot.address() } else { 0 });
        let table = device.buffer_of(&Vec::from_iter(table))?;
        experts.multiply(stream, &routing, table.address(), input.address(), out.address())?;
        stream.sync()?;
    }
    let pairs: Vec<f32> = stream.read_vec(out.address(), routes.len() * width)?;
    let factors: Vec<f32> = stream.read_vec(routing.factors, routes.len())?;
    let sum = |at: usize| {
        (0..used).map(|i| at / width * used + i).map(|pair| factors[pair] * pairs[pair * width + at % width]).sum()
    };
    Ok(((0..x.len()).map(sum).collect(), reference::experts(stacks.each_ref(), activation, &x, &routes)))
}
