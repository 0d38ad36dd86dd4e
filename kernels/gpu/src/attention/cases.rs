//! Attention against the reference.

use std::ops::Range;

use half::f16;
use hearth_quant::{Heads, Kv, kv, random, reference};

use super::{Attention, Call, Shape, Tile};
use crate::check::{Case, Outputs, halves, poisoned};
use crate::{Buffer, Info, Part, Parts, Result, Stream};

const LAYER_OFFSET: usize = 512;

/// A step, with the position and length of each part.
#[derive(Clone, Copy)]
struct Step {
    shape: Shape,
    parts: &'static [(usize, usize)],
    sinks: bool,
}

pub(crate) fn cases(info: &Info) -> Vec<Case> {
    let step = |heads, kv_heads, size, parts| Step {
        shape: Shape { heads, kv_heads, size, window: None, kv: Kv::F16 },
        parts,
        sinks: false,
    };
    let local = |window, step: Step| Step { shape: Shape { window: Some(window), ..step.shape }, sinks: true, ..step };
    let packed = |step: Step| Step { shape: Shape { kv: Kv::Q8, ..step.shape }, ..step };
    let steps = [
        step(16, 2, 256, &[(0, 1)]),
        step(16, 2, 256, &[(700, 1)]),
        step(16, 2, 256, &[(3, 1), (600, 1), (63, 1), (64, 1)]),
        step(16, 2, 256, &[(253, 5)]),
        step(16, 2, 256, &[(0, 70)]),
        step(16, 2, 256, &[(560, 11)]),
        local(100, step(16, 2, 256, &[(300, 1), (270, 19)])),
        step(6, 2, 128, &[(0, 9), (520, 45), (40, 1)]),
        local(70, step(6, 2, 128, &[(500, 3), (2, 2)])),
        step(3, 3, 64, &[(0, 300)]),
        local(600, step(3, 3, 64, &[(900, 70)])),
        step(4, 1, 32, &[(1500, 2)]),
        local(5, step(4, 1, 32, &[(250, 40)])),
        local(66, step(2, 1, 32, &[(129, 65), (7, 3), (320, 200), (65, 63)])),
        step(8, 1, 512, &[(150, 1)]),
        local(40, step(8, 1, 512, &[(60, 9)])),
        step(2, 1, 80, &[(30, 50)]),
        packed(step(16, 2, 256, &[(3, 1), (600, 1)])),
        packed(step(16, 2, 256, &[(250, 11)])),
        packed(step(2, 1, 80, &[(230, 50)])),
    ];
    let case = |step: Step| {
        let Step { shape: shape @ Shape { heads, kv_heads, size, window, kv }, parts, .. } = step;
        let rows = parts.iter().map(|(_, len)| (len - 1) * shape.group()).sum::<usize>() + shape.group();
        let tile = Tile::choose(size, rows, &info.capabilities).expect("every device has a tile for these shapes");
        let window = window.map(|window| format!(", window {window}, sinks")).unwrap_or_default();
        let name = format!("attention, {kv:?}, {heads}/{kv_heads} heads of {size}, parts {parts:?}{window}");
        let attention = Attention::with_tiles(info, shape, &[tile]);
        Case::new(name, attention.sources().to_vec(), move |stream| step.run(stream, &attention))
    };
    steps.map(case).into()
}

impl Step {
    fn run(&self, stream: &Stream, attention: &Attention) -> Result<Outputs> {
        let (device, Shape { heads, kv_heads, size, window, kv }) = (stream.device(), self.shape);
        let sinks: Vec<_> = random::values(heads, 0).iter().map(|sink| 8.0 * sink).collect();
        // Large enough that a few keys dominate, so that one key too many or too few shows.
        let scale = 9.0 / (size as f32).sqrt();
        let with = Heads { heads, kv_heads, size, scale, window, sinks: self.sinks.then_some(&sinks) };

        let (mut queries, mut want, mut parts, mut memory) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut tokens, all_tokens) = (0, self.parts.iter().map(|(_, len)| len).sum());
        let mut spill = vec![f16::NAN; attention.scratch_bytes(all_tokens) / 2];
        for (seed, &(start, len)) in (1..).step_by(3).zip(self.parts) {
            let mut q = random::values(len * heads * size, seed);
            let [mut k, mut v] = [1, 2].map(|i| random::values((start + len) * kv_heads * size, seed + i));
            queries.extend(halves(&mut q));
            let rows = [&mut k, &mut v].map(|rows| {
                let exact = rows.clone();
                kv.round(rows);
                exact
            });
            let pages = self.place(&rows, start..start + len, &mut spill, tokens);
            let pages = pages.iter().map(|page| device.buffer_of(page)).collect::<Result<Vec<_>>>()?;
            want.extend(reference::attention(&with, &q, &k, &v));

            let table = device.buffer_of(&Vec::from_iter(pages.iter().map(Buffer::address)))?;
            let [first_row, len, start] = [tokens, len, start].map(|number| number as i32);
            parts.push(Part {
                first_row,
                len,
                start,
                block: pages[0].address(),
                pages: table.address(),
                ..Part::default()
            });
            memory.push((pages, table));
            tokens += len as usize;
        }

        let (parts, sinks, staged) =
            (device.buffer_of(&parts)?, device.buffer_of(&sinks)?, device.buffer_of(&queries)?);
        let (q, out) = (poisoned(stream, staged.bytes())?, poisoned(stream, want.len() * 4)?);
        let scratch = device.buffer_of(&spill)?;
        let call = Call {
            parts: Parts { address: parts.address(), count: self.parts.len(), tokens },
            // As if so deep that each wave takes a launch.
            longest: (self.parts.len() > 2).then_some(1 << 30),
            layer_offset: LAYER_OFFSET,
            q: q.address(),
            out: out.address(),
            scratch: scratch.address(),
            scale,
            sinks: self.sinks.then_some(sinks.address()),
        };
        stream.replay(&stream.capture(|| {
            stream.copy(q.address(), staged.address(), staged.bytes())?;
            attention.launch(stream, &call)
        })?)?;
        Ok((stream.read_vec(out.address(), want.len())?, want))
    }

    /// A sequence's pages, with NaNs in all that it has not written, or its ring. Some of the `new` rows, which lie
    /// from `first_row` on in the step, may go to `spill` instead.
    fn place(&self, rows: &[Vec<f32>; 2], new: Range<usize>, spill: &mut [f16], first_row: usize) -> Vec<Vec<f16>> {
        let (Shape { kv_heads, size, window, kv, .. }, kept) = (self.shape, self.shape.kept());
        let (span, row) = (kept.span(), kept.row_bytes / 2);
        let (fill, count) = if window.is_some() { (f16::ZERO, 1) } else { (f16::NAN, new.end.div_ceil(span)) };
        let mut pages = vec![vec![fill; (LAYER_OFFSET + kept.bytes()) / 2]; count];
        let spills = window.is_some() && new.len() >= span;
        for position in 0..new.end {
            let to = match position.checked_sub(new.start.next_multiple_of(span)).filter(|_| spills) {
                Some(spilled) => &mut spill[(first_row / 32 + spilled / span) * span * row..],
                None => {
                    &mut pages[position / span % count][LAYER_OFFSET / 2 + position % kept.rows() / span * span * row..]
                }
            };
            let heads = rows.iter().flat_map(|rows| rows[position * kv_heads * size..][..kv_heads * size].chunks(size));
            for (head, values) in heads.enumerate() {
                put(kv, to, (head * span + position % span) * size, values);
            }
        }
        pages
    }
}

/// Stores a head as the values of a span from `first` on.
fn put(kv: Kv, span: &mut [f16], first: usize, values: &[f32]) {
    if kv == Kv::F16 {
        return span[first..][..values.len()].copy_from_slice(&halves(&mut values.to_vec()));
    }
    for (run, values) in (first / kv::RUN..).zip(values.as_chunks().0) {
        let ((scale, codes), group) = (kv::encode(values), &mut span[run / 8 * 72..]);
        bytemuck::cast_slice_mut(group)[run % 8 * kv::RUN..][..kv::RUN].copy_from_slice(&codes);
        group[64 + run % 8] = scale;
    }
}
