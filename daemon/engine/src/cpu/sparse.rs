//! The steps that work on blocks of tokens: where their rows lie, and the calls of the kernels.

use std::ops::Range;

use hearth_cpu::{KeyPage, Query, with_scratch};
use hearth_quant::Function;
use hearth_quant::sparse::Seen;

use super::Work;
use super::rows::Rows;
use super::steps::{cut, fixed, placed, within};
use crate::plan::{Expr, Pool, Role, Select, Sparse};
use crate::state::{PAGE, Part};

impl Work {
    pub fn pool_blocks(&self, step: &Pool, rows: &Rows, parts: &mut [Part], block: &Range<usize>, out: &mut [f32]) {
        let (&Pool { span, blocks, .. }, width, level) = (step, step.x.width, rows.level);
        let (size, kept, places) = (width / blocks, blocks * span, step.ring());
        for (tokens, part) in placed(parts) {
            let (start, ring) = (part.start, fixed::<f32>(part, block));
            // A token's values, and then its scores.
            let read = |position: usize, to: &mut [f32]| {
                let ((values, scores), token) = (to.split_at_mut(width), tokens.start + position - start);
                values.copy_from_slice(rows.view(step.x, token));
                match step.scores {
                    Some(view) => scores.copy_from_slice(rows.view(view, token)),
                    None => scores.fill(0.0),
                }
                step.bias.iter().for_each(|bias| level.add(scores, &bias[position % span * width..][..width]));
            };
            self.pool.rows(cut(out, &tokens, size), size, &|token, out| {
                let end = start + token + 1;
                out.fill(0.0);
                if !end.is_multiple_of(span) {
                    return;
                }
                with_scratch(2 * (kept * width + size), |room: &mut [f32]| {
                    let (tops, room) = room.split_at_mut(size);
                    let (sums, inputs) = room.split_at_mut(size);
                    let mut halves = vec![];
                    for (position, input) in (end.saturating_sub(kept)..end).zip(inputs.chunks_mut(2 * width)) {
                        match position < start {
                            true => input.copy_from_slice(&ring[position % places * 2 * width..][..2 * width]),
                            false => read(position, input),
                        }
                        let (first, (values, scores)) =
                            ((position + kept - end) / span * size, input.split_at_mut(width));
                        halves.push((&values[first..][..size], &mut scores[first..][..size]));
                    }
                    tops.fill(f32::MIN);
                    sums.fill(0.0);
                    for (_, scores) in &halves {
                        tops.iter_mut().zip(scores.iter()).for_each(|(top, score)| *top = top.max(*score));
                    }
                    level.scale(tops, -1.0);
                    for (values, scores) in halves {
                        level.add(scores, tops);
                        level.apply(scores, Function::Exp);
                        level.add(sums, scores);
                        level.add_product(out, values, scores);
                    }
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out /= *sum);
                });
            });
            for position in (start..start + tokens.len()).rev().take(places) {
                read(position, &mut ring[position % places * 2 * width..][..2 * width]);
            }
        }
    }

    pub fn select(&mut self, step: &Select, rows: &Rows, parts: &mut [Part], bytes: &Range<usize>, out: &mut [f32]) {
        let (q, layout) = (rows.all(&self.pool, &step.q, &mut self.inputs[0]), step.page());
        for (tokens, part) in placed(parts) {
            each_block(rows, &step.k, step.span, &tokens, part, |block, key| {
                // SAFETY: no other sequence uses a page that gets new rows.
                let page = unsafe { &mut *halves(part, block / layout.keys, bytes) };
                layout.store(rows.level, key, block % layout.keys, page);
            });
            if step.role == Role::Append {
                continue;
            }
            let query = |(token, position): (usize, usize)| Query {
                q: &q[token * step.q.width..][..step.q.width],
                weights: step.weights.map(|view| rows.view(view, token)),
                keys: (position + 1) / step.span,
            };
            let queries: Vec<_> = tokens.clone().zip(part.start..).map(query).collect();
            self.kernels.select(layout, &pages(part, bytes), &queries, cut(out, &tokens, step.count));
        }
    }

    pub fn sparse(
        &mut self,
        step: &Sparse,
        rows: &Rows,
        parts: &mut [Part],
        state: &[Range<usize>; 2],
        out: &mut [f32],
    ) {
        let ([q, fresh, _], width, reach, level) = (&mut self.inputs, step.row_width(), step.reach(), rows.level);
        let (q, fresh) = (rows.all(&self.pool, &step.q, q), fresh.take::<u16>(rows.tokens * width));
        self.pool.rows(fresh, width, &|token, row| {
            for (expr, to) in [&step.k].into_iter().chain(&step.v).zip(row.chunks_mut(step.k.width)) {
                rows.lend(expr, token, &[], |values| level.store_halves(values, to));
            }
        });
        for (tokens, part) in placed(parts) {
            let (start, fresh) = (part.start, &fresh[tokens.start * width..tokens.end * width]);
            // Pages hold the rows of tokens or, beside a window, those of blocks.
            let each = if step.window.is_some() { PAGE / step.span } else { PAGE };
            // SAFETY: no other sequence uses a page that gets new rows, and each of these is dropped before the next.
            let paged = |index: usize| unsafe {
                &mut (&mut *halves(part, index / each, &state[0]))[index % each * width..][..width]
            };
            if step.window.is_none() {
                (start..).zip(fresh.chunks(width)).for_each(|(position, row)| paged(position).copy_from_slice(row));
            }
            if step.role == Role::Append {
                continue;
            }
            if let Some(pooled) = &step.pooled {
                each_block(rows, pooled, step.span, &tokens, part, |block, row| level.store_halves(row, paged(block)));
            }

            // SAFETY: the part has its block to itself.
            let ring: &mut [u16] = bytemuck::cast_slice_mut(unsafe { &mut *within(part.block.host(), &state[1]) });
            let (pages, kept) = (pages(part, &state[0]), &*ring);
            let row = |token: usize, index: usize| {
                let chosen = step.chosen.map(|view| rows.view(view, tokens.start + token));
                let (rows, at) = match (reach.row(start + token, chosen, index), step.window) {
                    (Seen::Token(position), Some(_)) if position >= start => (fresh, position - start),
                    (Seen::Token(position), Some(_)) => (kept, position % reach.ring()),
                    (Seen::Token(index) | Seen::Block(index), _) => (pages[index / each], index % each),
                };
                &rows[at * width..][..width]
            };
            let counts: Vec<_> = (start..start + tokens.len()).map(|position| reach.count(position)).collect();
            let q = &q[tokens.start * step.q.width..tokens.end * step.q.width];
            self.kernels.attend_lists(&step.heads(), q, &counts, &row, cut(out, &tokens, step.q.width));

            for (token, row) in fresh.chunks(width).enumerate().rev().take(reach.ring()) {
                ring[(start + token) % reach.ring() * width..][..width].copy_from_slice(row);
            }
        }
    }
}

impl Select {
    /// The layout of its keys in RAM.
    pub fn page(&self) -> KeyPage {
        KeyPage { size: self.k.width, keys: PAGE / self.span }
    }
}

/// Shows `work` the number of each block that the part finishes, and the row of `expr` there.
fn each_block(rows: &Rows, expr: &Expr, span: usize, tokens: &Range<usize>, part: &Part, work: impl Fn(usize, &[f32])) {
    for (token, end) in tokens.clone().zip(part.start + 1..).filter(|(_, end)| end.is_multiple_of(span)) {
        rows.lend(expr, token, &[], |row| work(end / span - 1, row));
    }
}

/// A step's share of a page.
fn halves(part: &Part, page: usize, bytes: &Range<usize>) -> *mut [u16] {
    std::ptr::slice_from_raw_parts_mut(within(part.pages[page].host(), bytes).cast(), bytes.len() / 2)
}

fn pages<'a>(part: &'a Part, bytes: &Range<usize>) -> Vec<&'a [u16]> {
    // SAFETY: the part keeps its pages alive, and they get their new rows before this.
    (0..part.pages.len()).map(|page| unsafe { &*halves(part, page, bytes) }).collect()
}
