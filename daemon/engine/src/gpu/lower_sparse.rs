//! Launches for the steps that work on blocks of tokens, for looked-up rows, and for very wide rows.

use hearth_gpu::{Launch, Select, SelectInputs, SelectShape, Sparse, SparseInputs, SparseShape};

use super::code::Code;
use super::frame::Operand;
use super::lookups::Lookups;
use super::lower::{ROW_THREADS, Writer};
use crate::plan::{self, Buffer, Expr, Lookup, Role, View};
use crate::runner::Result;

/// From this width on, several blocks share the row of each of a few tokens.
const WIDE: usize = 8192;
const POOL_THREADS: usize = 128;

/// The arguments that give a kernel the step.
fn step_of(code: &mut Code) -> String {
    format!("(const Part*){}, (const Token*){}", code.argument(Operand::Parts), code.argument(Operand::Tokens))
}

/// A call that keeps `value` in pages from `offset` on, for each token that finishes a block, in rows of `width`.
fn append(code: &mut Code, value: &Expr, span: usize, width: usize, offset: usize) -> String {
    let (row, step, offset) = (code.row(value), step_of(code), code.argument(Operand::Value(offset as u64)));
    format!("append_block<{span}, {width}>({row}, {step}, {offset})")
}

impl Writer<'_, '_> {
    /// The blocks that store one token's row.
    pub fn row_blocks(&self, value: &Expr) -> usize {
        if self.dependent() && value.width >= WIDE { value.width.div_ceil(8 * ROW_THREADS) } else { 1 }
    }

    pub fn store_shared(&mut self, value: &Expr, out: Buffer) {
        self.store_beside(value, "float", Operand::Buffer(out), |_| vec![]);
    }

    /// Stores `value` as rows of a C type, while one more block for each token makes each of the `calls`.
    fn store_beside(&mut self, value: &Expr, kind: &str, out: Operand, calls: impl FnOnce(&mut Code) -> Vec<String>) {
        let mut code = self.code();
        let calls = calls(&mut code);
        let mut body =
            String::from_iter((0..).zip(&calls).map(|(y, call)| format!("if (blockIdx.y == {y}) return {call};\n")));
        body += &format!("store_shared_rows({}, ({kind}*){}, {});", code.row(value), code.argument(out), calls.len());
        let kernel = code.kernel("store_shared", "blocks.cuh", &ROW_THREADS.to_string(), &body);
        let kernel = self.fused(kernel);
        self.push_rows(kernel, calls.len() + self.row_blocks(value));
    }

    pub fn look_up(&mut self, lookup: &Lookup, out: Buffer) {
        let (from, width) = (Operand::Looked(Lookups::offset(&self.program.lookups)), lookup.width());
        self.program.lookups.push(lookup.clone());
        let mut code = self.code();
        let body =
            format!("copy_rows<{width}>({}, (float*){});", code.argument(from), code.argument(Operand::Buffer(out)));
        let kernel = code.kernel("looked_up", "row_terms.cuh", &ROW_THREADS.to_string(), &body);
        let kernel = self.fused(kernel);
        self.push_rows(kernel, width.div_ceil(ROW_THREADS));
    }

    pub fn pool(&mut self, step: &plan::Pool) {
        let (&plan::Pool { x, span, blocks, .. }, widths) = (step, &self.plan.widths);
        let (size, offset, dependent) = (x.width / blocks, self.state(1, step.ring_bytes()), self.dependent());
        let bias = step.bias.as_ref().map(|bias| self.all.dense.place_vector(bias));

        let mut code = self.code();
        let mut read = |view: View| {
            let (rows, stride) = (code.argument(Operand::Buffer(view.buffer)), widths[view.buffer]);
            format!("load<1>({rows}, row * {stride} + {} + column)[0]", view.start)
        };
        let (value, mut score) = (read(x), step.scores.map_or("0.f".into(), read));
        if let Some(bias) = bias {
            score += &format!(" + load<1>({}, position % {span} * {} + column)[0]", code.argument(bias), x.width);
        }
        let [offset, out] = [Operand::Value(offset as u64), Operand::Buffer(step.out)].map(|it| code.argument(it));
        let body = format!(
            "pool<{size}, {span}, {blocks}, {}>({}, {offset}, (float*){out},
    [&](i64 row, int position, int column) {{ return float2{{{value}, {score}}}; }});",
            step.ring(),
            step_of(&mut code)
        );
        let kernel = code.kernel("pool_blocks", "blocks.cuh", &format!("{POOL_THREADS}, 1"), &body);
        let kernel = self.fused(kernel);
        self.push(move |frame| {
            let launch = Launch::new([frame.tokens, size.div_ceil(POOL_THREADS), 1], POOL_THREADS);
            kernel.launch(frame, Launch { dependent, ..launch }, 0)
        });
    }

    pub fn select(&mut self, step: &plan::Select) -> Result<()> {
        let (&plan::Select { span, count, context, out, .. }, size, width) = (step, step.k.width, step.q.width);
        let shape = SelectShape { heads: width / size, size, span, count, context };
        let (select, page_offset) = (Select::new(self.all.device.info(), shape)?, self.state(0, shape.page_bytes()));
        let q = self.temporary(move |tokens, _| 2 * width * tokens);
        self.store_beside(&step.q, "u16", q, |code| vec![append(code, &step.k, span, size, page_offset)]);
        if step.role == Role::Append {
            return Ok(());
        }
        self.needs(select.sources());

        let scratch = self.temporary(move |tokens, _| shape.scratch_bytes(tokens));
        let (weights, dependent) = (step.weights.map(|view| (view.buffer, self.columns(view))), self.dependent());
        self.push(move |frame| {
            let inputs = SelectInputs {
                parts: frame.parts(),
                tokens: frame.bases.tokens,
                longest: (!dependent).then_some(frame.bases.longest),
                page_offset,
                q: frame.get(q),
                weights: weights.map(|(buffer, at)| (frame.buffers[buffer] + 4 * at.start as u64, at.stride)),
                scratch: frame.get(scratch),
                out: frame.buffers[out],
            };
            Ok(select.launch(frame.stream, &inputs)?)
        });
        Ok(())
    }

    pub fn sparse(&mut self, step: &plan::Sparse) -> Result<()> {
        let (hearth_quant::Heads { heads, kv_heads, size, scale, window, .. }, width) =
            (step.heads(), step.row_width());
        let shape = SparseShape { heads, kv_heads, size, has_values: step.v.is_some(), reach: step.reach() };
        let sparse = Sparse::new(self.all.device.info(), shape)?;
        let (offsets, scratch) =
            ([0, 1].map(|kind| self.state(kind, step.state_bytes()[kind])), sparse.scratch_bytes());
        let q = self.temporary(move |tokens, _| 2 * heads * size * tokens);
        let fresh = self.temporary(move |tokens, _| window.map_or(0, |_| 2 * width * tokens));
        let scratch = self.temporary(move |_, _| scratch);
        self.store_beside(&step.q, "u16", q, |code| {
            let pooled = step.pooled.as_ref().map(|pooled| append(code, pooled, step.span, width, offsets[0]));
            let rows = [&step.k].into_iter().chain(&step.v).zip([0, step.k.width]);
            let rows = rows.map(|(value, start)| match window {
                None => append(code, value, 1, width, offsets[0] + 2 * start),
                Some(_) => {
                    let (row, to) = (code.row(value), code.argument(fresh));
                    format!("store_rows({row}, (u16*){to} + (i64)blockIdx.x * {} + {start})", width - value.width)
                }
            });
            rows.chain(pooled).collect()
        });
        if step.role == Role::Append {
            return Ok(());
        }
        self.needs(sparse.sources());

        let sinks = step.sinks.as_ref().map(|sinks| self.all.dense.place_vector(sinks));
        let (chosen, out, dependent) = (step.chosen, step.out, self.dependent());
        self.push(move |frame| {
            let inputs = SparseInputs {
                parts: frame.parts(),
                tokens: frame.bases.tokens,
                offsets,
                q: frame.get(q),
                fresh: frame.get(fresh),
                chosen: chosen.map_or(0, |chosen| frame.buffers[chosen.buffer]),
                sinks: sinks.map(|sinks| frame.get(sinks)),
                scratch: frame.get(scratch),
                out: frame.buffers[out],
                scale,
                dependent,
            };
            Ok(sparse.launch(frame.stream, &inputs)?)
        });
        Ok(())
    }
}
