//! Routed experts for a few tokens: the three kernels of `few_routes.cuh` and `few_experts.cuh`.

use hearth_gpu::matvec::{RowTile, input_bytes};
use hearth_gpu::{Launch, MatrixShape};
use hearth_quant::{Matrix, Stack};

use super::code::Code;
use super::frame::{Fused, Operand};
use super::lower::{Task, Writer};
use super::lower_few::{STATIC_SHARED, WARPS, bounds, fitting, floats, shape_of, ways};
use super::mailbox::Mailbox;
use crate::plan::{End, Experts, Expr, Step};
use crate::runner::{FEW, Result};

/// Rows in an item of `experts_up`.
const UP_ROWS: usize = 32;
/// The most rows for a block of `experts_down`, which keeps a sum for each of them, token and choice.
const DOWN_ROWS: usize = 64;

/// The lone product in `step`, if the experts in `next` need it only in their end, as they do a shared expert's. It then
/// runs beside their routing.
pub fn aside<'a>(step: &'a Step, next: Option<&Step>) -> Option<(&'a Expr, &'a Matrix, &'a End)> {
    let (Step::Products { x, products }, Some(Step::Experts(experts))) = (step, next) else { return None };
    let (matrix, end) = products.first().filter(|(matrix, _)| products.len() == 1 && matrix.cols == x.width)?;
    let needed = experts
        .x
        .reads()
        .into_iter()
        .chain([experts.rank.buffer, experts.weights.buffer])
        .any(|buffer| buffer == end.out);
    (!needed).then_some((x, matrix, end))
}

/// What the three kernels of a layer share: the definition of their `Shape`, and the members of their `Exchange`.
struct Common {
    shape: String,
    exchange: Vec<(&'static str, Operand)>,
}

impl Writer<'_, '_> {
    /// `together` tokens share a read of a product aside, and all of a step's share a read of an expert.
    pub fn few_experts(&mut self, step: &Experts, together: usize) -> Result<()> {
        let (info, layer) = (self.all.device.info(), &self.all.layers[self.layer]);
        let Experts { used, mixing, activation, gate, up, down, .. } = step;
        let (used, width, hidden, count) = (*used, gate.cols, gate.rows, gate.count);
        let (most, blocks) = (if together == 1 { 1 } else { FEW }, info.sms.max(2));
        let tile = |stack: &Stack, rows, warps| {
            RowTile::new(info, MatrixShape { format: stack.format, rows: stack.rows, cols: stack.cols }, rows, warps)
        };
        let up_choices = WARPS.map(|warps| {
            let tiles = [tile(gate, UP_ROWS, warps / 2)?, tile(up, UP_ROWS, warps / 2)?];
            Ok((tiles, tiles.iter().map(|tile| tile.ring_bytes() + tile.sums_bytes(2 * most)).sum()))
        });
        let ([gate_tile, up_tile], up_shared) = fitting(info, "an expert", up_choices)?;
        let down_blocks = width.div_ceil(DOWN_ROWS).next_multiple_of(blocks);
        let jobs_bytes = 16 + (24 * most * used).next_multiple_of(16);
        let down_choices = WARPS.map(|warps| {
            // Several tokens have several times the jobs of one.
            let teams = warps.min(used * most.min(2));
            let tile = tile(down, width.div_ceil(down_blocks).next_multiple_of(4), warps / teams)?;
            Ok(((teams, tile), teams * tile.ring_bytes() + tile.sums_bytes(most * used) + jobs_bytes))
        });
        let ((teams, down_tile), down_shared) = fitting(info, "an expert", down_choices)?;

        // For several tokens' inputs, which must leave room for a block of the next launch where launches overlap.
        let limit = info.capabilities.shared_per_block;
        let limit = if info.capabilities.dependent_launch && limit > 2 * up_shared {
            limit / 2 - 2 * STATIC_SHARED
        } else {
            limit
        };
        let row = input_bytes(gate.format, width);
        let up_room =
            if most > 1 { (limit.saturating_sub(up_shared + STATIC_SHARED) / row).min(most) * row } else { 0 };

        let choose = |[a, b, c]: [usize; 3]| format!("(int i) {{ return i == 0 ? {a} : i == 1 ? {b} : {c}; }}");
        let (activation, biases) = (hearth_gpu::activation_type(*activation), layer.biases);
        let (biased, same) = (biases.is_some(), gate_tile.same_as(&up_tile));
        let shape = format!(
            "struct Shape {{
    enum : int {{ WIDTH = {width}, HIDDEN = {hidden}, COUNT = {count}, USED = {used}, TOKENS = {most}, SAME_FORMAT = {same} }};
    static constexpr Mixing MIXING = Mixing::{mixing:?};
    static constexpr bool BIASED = {biased};
    using Activate = {activation};
    struct Gate {gate_tile};\n    struct Up {up_tile};\n    struct Down {down_tile};
    static DEVICE u64 offset{}\n    static DEVICE u64 stride{}\n}};",
            choose(layer.offsets),
            choose([gate.stride, up.stride, down.stride]),
        );
        let (directory, places) = (Operand::Dense(layer.directory), Mailbox::places(&self.all.layers));
        let mut rows = |stack: &Stack, each: usize| {
            let bytes = each * input_bytes(stack.format, stack.cols);
            self.temporary(move |tokens, _| tokens * bytes)
        };
        let (gate_input, hidden_rows) = (rows(gate, 1), rows(down, used));
        let up_input = if same { gate_input } else { rows(up, 1) };
        let mut exchange = vec![
            ("const Orders", Operand::Orders),
            ("const Directory<Shape::COUNT>", directory),
            ("Post", Operand::Mail(places.posts(self.layer))),
            ("Answer", Operand::Mail(places.answer(self.layer))),
            ("u32", Operand::Dense(self.all.dense.reserve(8))),
            ("float", Operand::Mail(places.to_cpu)),
            ("float", Operand::Mail(places.from_cpu)),
            ("Jobs<Shape>", self.temporary(move |tokens, _| 32 + 24 * tokens.max(FEW) * used)),
            ("u8", gate_input),
            ("u8", up_input),
            ("u8", hidden_rows),
        ];
        exchange.extend(biases.into_iter().flatten().map(|biases| ("const float", biases)));
        let common = Common { shape, exchange };

        self.route(step, &common, together, most)?;
        self.insert(Task::Posted);
        let warps = 2 * gate_tile.warps;
        let kernel =
            self.expert_kernel(&common, "experts_begin", warps, |_| format!("experts_up<Shape, {up_room}>(io, n);"));
        self.push_wave(kernel, Launch::new([blocks, 1, 1], 32 * warps).shared(up_shared + up_room), FEW);
        // Its blocks without work have ended by the time that the next launch starts.
        self.spread = false;
        self.insert(Task::Answer(self.layer));
        let warps = teams * down_tile.warps;
        let kernel = self.expert_kernel(&common, "experts_end", warps, |code| {
            format!("experts_down<Shape, {teams}>(io, n, {});", code.end(&step.end))
        });
        self.push_wave(kernel, Launch::new([down_blocks, 1, 1], 32 * warps).shared(down_shared), FEW);
        Ok(())
    }

    /// Block 0 routes, the next `most` prepare a token each, and the others are the product aside, if there is one.
    fn route(&mut self, step: &Experts, common: &Common, together: usize, most: usize) -> Result<()> {
        let (info, steps) = (self.all.device.info(), &self.plan.steps);
        let aside = self.step.checked_sub(1).and_then(|before| aside(&steps[before], steps.get(self.step)));
        let tables = self.all.layers[self.layer].directory_bytes() + 32 + 8 * (step.gate.count + most * step.used);
        let (first, own) = (1 + most, tables.max(floats(step.x.norms())));
        let choices = ways(together).map(|(tokens, warps)| {
            let Some((x, matrix, _)) = aside else { return Ok(((FEW, warps, None), own)) };
            let rows = matrix.rows.div_ceil(info.sms.saturating_sub(first).max(1));
            let tile = RowTile::new(info, shape_of(matrix), rows, warps)?.lean();
            Ok(((tokens, warps, Some(tile)), own.max(tile.product_bytes(tokens) + floats(tokens * x.norms()))))
        });
        let ((tokens, warps, tile), shared) = fitting(info, "a product", choices)?;
        let [rank, weights] = [step.rank, step.weights].map(|view| (Operand::Buffer(view.buffer), self.columns(view)));
        let (aside, threads) = (aside.zip(tile), 32 * warps);

        let kernel = self.expert_kernel(common, "experts_route", warps, |code| {
            let strides = format!("{}, {}", rank.1.stride, weights.1.stride);
            let [rank, weights] =
                [rank, weights].map(|(rows, columns)| format!("(const float*){} + {}", code.argument(rows), columns.start));
            let scales = step.scales.as_ref().map_or("0".into(), |scales| code.constant(scales));
            let mut body = format!(
                "if (blockIdx.x + blockIdx.y == 0) return route_tokens<Shape, {threads}, {strides}>(io, n, {rank}, {weights}, (const float*){scales});
if (blockIdx.x <= n && blockIdx.y == 0) return prepare_token<Shape, {threads}>(io, blockIdx.x - 1, {});\n",
                code.row(&step.x)
            );
            if let Some(((x, matrix, end), tile)) = aside {
                code.define(&format!("struct Aside {tile};"));
                let (weights, x, end, rows) = (code.weights(&matrix.data), code.row(x), code.end(end), matrix.rows);
                body += &format!(
                    "if (blockIdx.x >= {first}) return product<Aside, {threads}, {tokens}>({weights}, {rows}, blockIdx.x - {first}, n, {x}, {end});\n"
                );
            }
            body + "dependent_release(), dependent_wait();"
        });
        let blocks = first + aside.map_or(0, |((_, matrix, _), tile)| matrix.rows.div_ceil(tile.rows));
        self.push_wave(kernel, Launch::new([blocks, 1, 1], threads).shared(shared), tokens);
        Ok(())
    }

    /// A kernel whose `body` can use `io`.
    fn expert_kernel(
        &mut self,
        common: &Common,
        name: &str,
        warps: usize,
        body: impl FnOnce(&mut Code) -> String,
    ) -> Fused {
        let mut code = self.code();
        code.define(&common.shape);
        let io = Vec::from_iter(
            common.exchange.iter().map(|&(kind, operand)| format!("({kind}*){}", code.argument(operand))),
        );
        let body = format!("const Exchange<Shape> io{{{}}};\n{}", io.join(", "), body(&mut code));
        let kernel = code.kernel(name, "few_experts.cuh", &bounds(warps), &body);
        self.fused(kernel)
    }
}
