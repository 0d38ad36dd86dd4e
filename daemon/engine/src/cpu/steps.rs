//! Each kind of step, as calls of the kernels.

use std::ops::Range;

use hearth_cpu::{Past, with_scratch};
use hearth_quant::{Delta, Heads, Route};

use super::Work;
use super::rows::Rows;
use crate::plan::{Attention, Conv, DeltaRule, Experts, Role, Step};
use crate::state::{PAGE, Part};

impl Work {
    /// `state` is the step's bytes in a page and in the block, and `outs` are the buffers that it writes.
    pub fn run(
        &mut self,
        step: &Step,
        rows: &Rows,
        parts: &mut [Part],
        state @ [_, block]: &[Range<usize>; 2],
        mut outs: Vec<&mut [f32]>,
    ) {
        match step {
            Step::Store { value, .. } => rows.store(&self.pool, value, outs[0]),
            Step::Products { x, products } => {
                let (groups, x) = (x.width / products[0].0.cols, rows.all(&self.pool, x, &mut self.inputs[0]));
                let targets = products.iter().zip(&mut outs).map(|((matrix, _), out)| (matrix, &mut **out));
                self.kernels.grouped_products(x, groups, targets.collect());
                products.iter().zip(outs).for_each(|((_, end), out)| rows.finish(&self.pool, end, out));
            }
            Step::Attention(step) => self.attention(step, rows, parts, state, outs[0]),
            Step::Pool(step) => self.pool_blocks(step, rows, parts, block, outs[0]),
            Step::Select(step) => self.select(step, rows, parts, &state[0], outs[0]),
            Step::Sparse(step) => self.sparse(step, rows, parts, state, outs[0]),
            Step::Lookup { lookup, .. } => {
                for (tokens, part) in placed(parts) {
                    let (ids, start, out) = (part.tokens, part.start, cut(outs[0], &tokens, lookup.width()));
                    lookup.fill(&self.pool, ids, start, part.tentative, fixed(part, block), out);
                }
            }
            Step::Conv(step) => {
                for (tokens, part) in placed(parts) {
                    let out = cut(outs[0], &tokens, step.end.value.width);
                    self.conv(step, rows, tokens, part.tentative, fixed(part, block), out);
                }
            }
            Step::DeltaRule(step) => {
                for (tokens, part) in placed(parts) {
                    let views = [step.q, step.k, step.v, step.log_decay, step.beta];
                    let inputs = |token| views.map(|view| rows.view(view, tokens.start + token));
                    let out = cut(outs[0], &tokens, step.v.width);
                    self.kernels.delta_rule(&step.shape(), part.tentative, fixed(part, block), &inputs, out);
                }
            }
            Step::Experts(step) => self.experts(step, rows, outs[0]),
        }
    }

    fn attention(
        &mut self,
        step: &Attention,
        rows: &Rows,
        parts: &mut [Part],
        state: &[Range<usize>; 2],
        out: &mut [f32],
    ) {
        let [q, k, v] = &mut self.inputs;
        let inputs = [(&step.q, q), (&step.k, k), (&step.v, v)];
        let inputs = inputs.map(|(expr, scratch)| (rows.all(&self.pool, expr, scratch), expr.width));
        for (tokens, part) in placed(parts) {
            let (pages, page_tokens) = match step.window {
                Some(window) => (vec![within(part.block.host(), &state[1])], hearth_cpu::ring_tokens(window)),
                None => (part.pages.iter().map(|page| within(page.host(), &state[0])).collect(), PAGE),
            };
            let past = Past { pages: &pages, page_tokens, start: part.start, kv: step.kv };
            let inputs = inputs.map(|(rows, width)| &rows[tokens.start * width..tokens.end * width]);
            let out = cut(out, &tokens, step.q.width);
            // SAFETY: the part keeps its state alive, and no other sequence writes to those that get new rows.
            unsafe {
                match step.role {
                    Role::Whole => self.kernels.attend(&step.heads(), &past, inputs, out),
                    Role::Append => self.kernels.append(&step.heads(), &past, inputs[1], inputs[2]),
                    Role::Recall => self.kernels.recall(&step.heads(), &past, inputs[0], out),
                }
            }
        }
    }

    /// `tail` holds the rows before the first of `tokens`, the oldest first.
    fn conv(&self, step: &Conv, rows: &Rows, tokens: Range<usize>, tentative: bool, tail: &mut [f32], out: &mut [f32]) {
        let (width, kept) = (step.x.width, tail.len() / step.x.width);
        let fresh = |index: usize| rows.view(step.x, tokens.start + index - kept);
        self.pool.rows(out, step.end.value.width, &|token, out| {
            with_scratch(width, |sum| {
                bytemuck::fill_zeroes(sum);
                for (index, taps) in (token..).zip(step.taps.chunks(width)) {
                    rows.level.add_product(sum, taps, if index < kept { &tail[index * width..] } else { fresh(index) });
                }
                rows.evaluate(&step.end.value, tokens.start + token, sum, out);
            });
        });
        if tentative {
            return;
        }
        let staying = kept.saturating_sub(tokens.len());
        tail.copy_within((kept - staying) * width.., 0);
        for (index, row) in tail.chunks_mut(width).enumerate().skip(staying) {
            row.copy_from_slice(fresh(tokens.len() + index));
        }
    }

    fn experts(&mut self, step: &Experts, rows: &Rows, out: &mut [f32]) {
        let mixing = step.mixing;
        self.routes.resize(rows.tokens * step.used, Route::default());
        self.pool.rows(&mut self.routes, step.used, &|token, routes| {
            hearth_cpu::route(
                token as u32,
                rows.view(step.rank, token),
                rows.view(step.weights, token),
                mixing,
                routes,
            );
            if let Some(scales) = &step.scales {
                routes.iter_mut().for_each(|route| route.factor *= scales[route.expert as usize]);
            }
        });
        let stacks = [&step.gate, &step.up, &step.down];
        let chosen = self.routes.iter().map(|route| route.expert as usize);
        if step.paged {
            crate::paging::fetch(&self.pool, stacks, chosen.clone());
        }
        let x = rows.all(&self.pool, &step.x, &mut self.inputs[0]);
        self.kernels.experts(stacks, step.activation, x, &self.routes, out);
        if step.paged {
            crate::paging::release_rare(&self.pool, stacks, chosen);
        }
        rows.finish(&self.pool, &step.end, out);
    }
}

/// Each part with its tokens' places among all of the step.
pub fn placed<'a, 'b>(parts: &'a mut [Part<'b>]) -> impl Iterator<Item = (Range<usize>, &'a mut Part<'b>)> {
    parts.iter_mut().scan(0, |end, part| {
        *end += part.tokens.len();
        Some((*end - part.tokens.len()..*end, part))
    })
}

pub fn cut<'a>(rows: &'a mut [f32], tokens: &Range<usize>, width: usize) -> &'a mut [f32] {
    &mut rows[tokens.start * width..tokens.end * width]
}

pub fn within(region: *mut [u8], bytes: &Range<usize>) -> *mut [u8] {
    assert!(bytes.end <= region.len(), "the region was made for another model");
    std::ptr::slice_from_raw_parts_mut(region.cast::<u8>().wrapping_add(bytes.start), bytes.len())
}

pub fn fixed<'a, T: bytemuck::Pod>(part: &'a mut Part, bytes: &Range<usize>) -> &'a mut [T] {
    // SAFETY: the bytes lie in the block, which the part has to itself.
    bytemuck::cast_slice_mut(unsafe { &mut *within(part.block.host(), bytes) })
}

impl Attention {
    /// Its shape and options, as kernels take them.
    pub fn heads(&self) -> Heads<'_> {
        let (size, sinks) = (self.head_size, self.sinks.as_deref());
        let (heads, kv_heads) = (self.q.width / size, self.k.width / size);
        Heads { heads, kv_heads, size, scale: self.scale, window: self.window, sinks }
    }
}

impl DeltaRule {
    /// Its shape, as kernels take it.
    pub fn shape(&self) -> Delta {
        let size = self.head_size;
        let (key_heads, heads) = (self.k.width / size, self.beta.width);
        Delta { key_heads, heads, size, decays_by_key: self.log_decay.width > heads, epsilon: self.epsilon }
    }
}
