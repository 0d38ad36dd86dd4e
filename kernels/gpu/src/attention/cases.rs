//! Attention against the reference.

use half::f16;
use hearth_quant::{Heads, random, reference};

use super::{Attention, Call, Shape, Tile};
use crate::check::{Case, Outputs, halves, poisoned};
use crate::{Buffer, Info, PAGE, Part, Parts, Result, Stream};

const LAYER_OFFSET: usize = 512;

/// A step, with the position and length of each part.
#[derive(Clone, Copy)]
struct Step {
    shape: Shape,
    parts: &'static [(usize, usize)],
    window: Option<usize>,
    sinks: bool,
}

pub(crate) fn cases(info: &Info) -> Vec<Case> {
    let step = |heads, kv_heads, size, parts| Step {
        shape: Shape { heads, kv_heads, size },
        parts,
        window: None,
        sinks: false,
    };
    let local = |window, step| Step { window: Some(window), sinks: true, ..step };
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
        step(2, 1, 80, &[(30, 50)]),
    ];
    let case = |step: Step| {
        let Step { shape: shape @ Shape { heads, kv_heads, size }, parts, window, .. } = step;
        let rows = parts.iter().map(|(_, len)| (len - 1) * shape.group()).sum::<usize>() + shape.group();
        let tile = Tile::choose(size, rows, &info.capabilities).expect("every device has a tile for these shapes");
        let window = window.map(|window| format!(", window {window}, sinks")).unwrap_or_default();
        let name = format!("attention, {heads}/{kv_heads} heads of {size}, parts {parts:?}{window}");
        let attention = Attention::with_tiles(info, shape, &[tile]);
        Case::new(name, attention.sources().to_vec(), move |stream| step.run(stream, &attention))
    };
    steps.map(case).into()
}

impl Step {
    fn run(&self, stream: &Stream, attention: &Attention) -> Result<Outputs> {
        let (device, Shape { heads, kv_heads, size }) = (stream.device(), self.shape);
        let sinks: Vec<_> = random::values(heads, 0).iter().map(|sink| 8.0 * sink).collect();
        // Large enough that a few keys dominate, so that one key too many or too few shows.
        let scale = 9.0 / (size as f32).sqrt();
        let with = Heads { heads, kv_heads, size, scale, window: self.window, sinks: self.sinks.then_some(&sinks) };

        let (mut queries, mut want, mut parts, mut memory) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut tokens = 0;
        for (seed, &(start, len)) in (1..).step_by(3).zip(self.parts) {
            let mut q = random::values(len * heads * size, seed);
            let [mut k, mut v] = [1, 2].map(|i| random::values((start + len) * kv_heads * size, seed + i));
            queries.extend(halves(&mut q));
            let pages = self.pages(stream, &halves(&mut k), &halves(&mut v))?;
            want.extend(reference::attention(&with, &q, &k, &v));

            let unseen = self.window.map_or(0, |window| (start + 1).saturating_sub(window) / PAGE);
            let addresses =
                pages.iter().enumerate().map(|(index, page)| if index < unseen { 0 } else { page.address() });
            let table = device.buffer_of(&addresses.collect::<Vec<_>>())?;
            let [first_row, len, start] = [tokens, len, start].map(|number| number as i32);
            parts.push(Part { first_row, len, start, pages: table.address(), ..Part::default() });
            memory.push((pages, table));
            tokens += len as usize;
        }

        let (parts, sinks, staged) =
            (device.buffer_of(&parts)?, device.buffer_of(&sinks)?, device.buffer_of(&queries)?);
        let (q, out) = (poisoned(stream, staged.bytes())?, poisoned(stream, want.len() * 4)?);
        let scratch = poisoned(stream, attention.scratch_bytes(tokens))?;
        let call = Call {
            parts: Parts { address: parts.address(), count: self.parts.len(), tokens },
            layer_offset: LAYER_OFFSET,
            q: q.address(),
            out: out.address(),
            scratch: scratch.address(),
            scale,
            window: self.window,
            sinks: self.sinks.then_some(sinks.address()),
        };
        stream.replay(&stream.capture(|| {
            stream.copy(q.address(), staged.address(), staged.bytes())?;
            attention.launch(stream, &call)
        })?)?;
        Ok((stream.read_vec(out.address(), want.len())?, want))
    }

    /// A sequence's pages, with NaNs in all that it has not written.
    fn pages(&self, stream: &Stream, k: &[f16], v: &[f16]) -> Result<Vec<Buffer>> {
        let Shape { kv_heads, size, .. } = self.shape;
        let page = |(k, v): (&[f16], &[f16])| {
            let mut page = vec![f16::NAN; (LAYER_OFFSET + self.shape.page_bytes()) / 2];
            for (side, rows) in page[LAYER_OFFSET / 2..].chunks_mut(kv_heads * PAGE * size).zip([k, v]) {
                for (index, row) in rows.chunks(size).enumerate() {
                    side[(index % kv_heads * PAGE + index / kv_heads) * size..][..size].copy_from_slice(row);
                }
            }
            stream.device().buffer_of(&page)
        };
        k.chunks(PAGE * kv_heads * size).zip(v.chunks(PAGE * kv_heads * size)).map(page).collect()
    }
}
