//! Products and experts for a few tokens.
//!
//! Each launch is whole waves of one block for each multiprocessor, with room beside each block for one of the next launch.
//! Blocks without work hold their place, or some multiprocessors would get two of the next launch and take twice as long.

use hearth_gpu::matvec::{RowTile, rows_per_block};
use hearth_gpu::{Error, Info, Launch, MatrixShape};
use hearth_quant::{Matrix, Stack};

use super::code::Code;
use super::frame::{Frame, Fused, Operand};
use super::lower::{Mode, Task, Writer};
use super::mailbox::Mailbox;
use crate::plan::{End, Experts, Expr, Step};
use crate::runner::Result;

/// Warps in a block, as they are tried until its shared memory fits.
const WARPS: [usize; 4] = [16, 8, 4, 2];
/// Shared memory that kernels declare for themselves.
const STATIC_SHARED: usize = 1024;

/// The first kernel of a layer's experts. Its block 0 posts.
pub struct Up {
    kernel: Fused,
    launch: Launch,
}

impl Up {
    /// Launches these of its blocks for each token.
    pub fn launch(&self, frame: &Frame, blocks: std::ops::Range<usize>) -> Result<()> {
        let grid = [blocks.end.min(self.launch.grid[0]) - blocks.start, frame.tokens, 1];
        self.kernel.launch(frame, Launch { grid, ..self.launch }, blocks.start)
    }
}

pub fn shape_of(matrix: &Matrix) -> MatrixShape {
    MatrixShape { format: matrix.format, rows: matrix.rows, cols: matrix.cols }
}

/// The shape of each group of a matrix whose input has `width` values, and the number of groups.
pub fn group_of(matrix: &Matrix, width: usize) -> Result<(MatrixShape, usize)> {
    let groups = width / matrix.cols;
    if groups > 1 && !(matrix.data.len() / groups).is_multiple_of(16) {
        return Err(Error::Unsupported("a grouped product whose matrices are no multiple of 16 bytes".into()).into());
    }
    Ok((MatrixShape { rows: matrix.rows / groups, ..shape_of(matrix) }, groups))
}

fn floats(count: usize) -> usize {
    (4 * count).next_multiple_of(16)
}

/// The first choice whose shared memory fits, with its bytes.
fn fitting<T>(info: &Info, what: &str, choices: impl IntoIterator<Item = Result<(T, usize)>>) -> Result<(T, usize)> {
    let fits = |choice: &Result<(T, usize)>| {
        !choice.as_ref().is_ok_and(|c| c.1 + STATIC_SHARED > info.capabilities.shared_per_block)
    };
    choices
        .into_iter()
        .find(fits)
        .unwrap_or_else(|| Err(Error::Unsupported(format!("{what}: its rows are too long")).into()))
}

/// Two blocks must fit in a multiprocessor's registers.
fn bounds(warps: usize) -> String {
    format!("{}, 2", 32 * warps)
}

/// The lone product in `step`, if the experts in `next` need it only in their end, as they do a shared expert's.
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

impl Writer<'_, '_> {
    pub fn few_products(&mut self, x: &Expr, products: &[(Matrix, End)], most: usize) -> Result<()> {
        let info = self.all.device.info();
        let shapes: Vec<MatrixShape> = products.iter().map(|(matrix, _)| shape_of(matrix)).collect();
        // A block's rows lie in one group.
        let (group, groups) = group_of(&products[0].0, x.width)?;
        let dividing = |least: usize| (least..group.rows).find(|&rows| group.rows.is_multiple_of(rows));
        let fit = |rows| if groups > 1 { dividing(rows).unwrap_or(group.rows) } else { rows };
        let choices = [most, most.div_ceil(2), 1].into_iter().flat_map(|tokens| WARPS.map(|warps| (tokens, warps)));
        let choices = choices.map(|(tokens, warps)| {
            let tiles = shapes.iter().zip(rows_per_block(&shapes, info.sms).into_iter().map(fit));
            let tiles = tiles
                .map(|(&shape, rows)| Ok(RowTile::new(info, shape, rows, warps)?.lean()))
                .collect::<Result<Vec<_>>>()?;
            let own = tiles.iter().map(|tile| tile.stream_bytes(tokens) + tile.input_bytes(tokens)).max().unwrap_or(0);
            Ok(((tokens, warps, tiles), own + floats(tokens * x.norms())))
        });
        let ((tokens, warps, tiles), shared) = fitting(info, "a product", choices)?;

        let published = matches!(self.mode, Mode::Head(_)).then_some(self.plan.output);
        let mut code = self.code();
        let (mut row, mut body, mut blocks) = (code.row(x), String::new(), 0);
        if groups > 1 {
            row = format!("shifted({row}, blockIdx.x / {} * {})", group.rows / tiles[0].rows, group.cols);
        }
        for (index, ((matrix, end), tile)) in products.iter().zip(tiles).enumerate() {
            let (weights, out, first, rows) = (code.weights(&matrix.data), end.out, blocks, matrix.rows);
            let mut end = code.end(end);
            if Some(out) == published {
                let [stored, mirror] = [Operand::Buffer(out), Operand::Outlet].map(|operand| code.argument(operand));
                end = format!("mirrored<{rows}>({end}, {stored}, {mirror})");
            }
            blocks += rows.div_ceil(tile.rows);
            code.define(&format!("struct Tile{index} {tile};"));
            let call = format!(
                "product<Tile{index}, {}, {tokens}>({weights}, {rows}, blockIdx.x - {first}, n, {row}, {end})",
                32 * warps
            );
            body += &format!("if (blockIdx.x < {blocks}) return {call};\n");
        }
        let kernel =
            code.kernel("products", "matvec.cuh", &bounds(warps), &(body + "dependent_release(), dependent_wait();"));
        let (kernel, blocks) = (self.fused(kernel), blocks.max(info.sms));
        self.push(move |frame| {
            let launch = Launch::new([blocks, frame.tokens.div_ceil(tokens), 1], 32 * warps);
            kernel.launch(frame, launch.shared(shared).dependent(), frame.tokens)
        });
        Ok(())
    }

    pub fn few_experts(&mut self, step: &Experts, most: usize) -> Result<()> {
        let (info, layer, steps) = (self.all.device.info(), &self.all.layers[self.layer], &self.plan.steps);
        let Experts { used, mixing, activation, gate, up, down, .. } = step;
        let (used, width, hidden, count) = (*used, gate.cols, gate.rows, gate.count);
        let aside = self.step.checked_sub(1).and_then(|before| aside(&steps[before], steps.get(self.step)));
        let tile = |stack: &Stack, rows, warps| {
            RowTile::new(info, MatrixShape { format: stack.format, rows: stack.rows, cols: stack.cols }, rows, warps)
        };
        // Tokens have blocks of their own, two to a multiprocessor. One block of each posts.
        let blocks = (info.sms / most.div_ceil(2)).max(used + 1);
        let up_rows = hidden.div_ceil((blocks - 1) / used);
        let up_choices = WARPS.map(|warps| {
            let tiles = [tile(gate, up_rows, warps / 2)?, tile(up, up_rows, warps / 2)?];
            let inputs = if tiles[0].same_as(&tiles[1]) { &tiles[..1] } else { &tiles[..] };
            let mut shared = tiles
                .iter()
                .map(|tile| tile.stream_bytes(1))
                .chain(inputs.iter().map(|tile| tile.input_bytes(1)))
                .sum::<usize>();
            shared += floats(step.x.norms()) + layer.directory_bytes().next_multiple_of(16) + 80;
            let aside = aside.map(|(x, matrix, _)| {
                let tile = RowTile::new(info, shape_of(matrix), matrix.rows.div_ceil(blocks), warps / 2)?.lean();
                shared += tile.stream_bytes(1) + tile.input_bytes(1) + floats(x.norms());
                Ok::<_, Error>(tile)
            });
            Ok(((warps, tiles, aside.transpose()?), shared))
        });
        let ((up_warps, [gate_tile, up_tile], aside_tile), up_shared) = fitting(info, "an expert", up_choices)?;
        let down_choices = WARPS.map(|warps| {
            let tile = tile(down, width.div_ceil(blocks).next_multiple_of(4), (warps / used).max(1))?;
            Ok((tile, used * tile.stream_bytes(1) + tile.input_bytes(used) + floats(used)))
        });
        let (down_tile, down_shared) = fitting(info, "an expert", down_choices)?;
        let launch = move |warps, shared| Launch::new([blocks, 1, 1], 32 * warps).shared(shared).dependent();

        let choose = |[a, b, c]: [usize; 3]| format!("(int i) {{ return i == 0 ? {a} : i == 1 ? {b} : {c}; }}");
        let (activation, biases) = (hearth_gpu::activation_type(*activation), layer.biases);
        let biased = biases.is_some();
        let shape = format!(
            "struct Shape {{
    enum : int {{ WIDTH = {width}, HIDDEN = {hidden}, COUNT = {count}, USED = {used}, SAME_FORMAT = {} }};
    static constexpr Mixing MIXING = Mixing::{mixing:?};
    static constexpr bool BIASED = {biased};
    using Activate = {activation};
    struct Gate {gate_tile};\n    struct Up {up_tile};\n    struct Down {down_tile};
    static DEVICE u64 offset{}\n    static DEVICE u64 stride{}\n}};",
            gate_tile.same_as(&up_tile),
            choose(layer.offsets),
            choose([gate.stride, up.stride, down.stride]),
        );
        let (directory, places) = (Operand::Dense(layer.directory), Mailbox::places(&self.all.layers));
        let exchange = [
            ("const Orders", Operand::Orders),
            ("Post", Operand::Mail(places.posts(self.layer))),
            ("Answer", Operand::Mail(places.answer(self.layer))),
            ("u32", Operand::Dense(self.all.dense.reserve(8))),
            ("float", Operand::Mail(places.to_cpu)),
            ("float", Operand::Mail(places.from_cpu)),
            ("Pick", self.temporary(move |tokens, _| 16 * used * tokens)),
            ("float", self.temporary(move |tokens, _| 4 * used * hidden * tokens)),
        ];
        let routing = [step.rank, step.weights].map(|view| (Operand::Buffer(view.buffer), self.columns(view)));

        let mut kernel = |name: &str, warps: usize, call: &dyn Fn(&mut Code, &str) -> String| {
            let mut code = self.code();
            code.define(&shape);
            let io = exchange.into_iter().chain(biases.into_iter().flatten().map(|biases| ("const float", biases)));
            let io: Vec<_> = io.map(|(kind, operand)| format!("({kind}*){}", code.argument(operand))).collect();
            let body = call(&mut code, &format!("Exchange{{{}}}", io.join(", ")));
            let kernel = code.kernel(name, "few_experts.cuh", &bounds(warps), &body);
            self.fused(kernel)
        };
        let up_kernel = kernel("experts_begin", up_warps, &|code, io| {
            let [rank, weights] = routing.map(|(rows, columns)| {
                format!("(const float*){} + blockIdx.y * {} + {}", code.argument(rows), columns.stride, columns.start)
            });
            let aside = aside.zip(aside_tile).map_or("Nothing{}".into(), |((x, matrix, end), tile)| {
                code.define(&format!("struct Aside {tile};"));
                let (weights, x, end) = (code.weights(&matrix.data), code.row(x), code.end(end));
                let kind = format!("Product<Aside, {}, 1, decltype({x}), decltype({end})>", 32 * up_warps);
                format!("{kind}(shared, {weights}, {}, n + blockIdx.x, {x}, {end})", matrix.rows)
            });
            let scales = step
                .scales
                .as_ref()
                .map_or("nullptr".into(), |scales| format!("(const float*){}", code.constant(scales)));
            let (directory, x) = (code.argument(directory), code.row(&step.x));
            format!(
                "experts_up<Shape>(n + blockIdx.x, (const Directory<{count}>*){directory}, {io}, {rank}, {weights}, {scales}, {x},
    [&](Shared& shared) {{ return {aside}; }});"
            )
        });
        let down_warps = used * down_tile.warps;
        let down_kernel = kernel("experts_end", down_warps, &|code, io| {
            format!("experts_down<Shape>({io}, {});", code.end(&step.end))
        });

        self.insert(Task::Up(Up { kernel: up_kernel, launch: launch(up_warps, up_shared) }));
        self.insert(Task::Answer(self.layer));
        self.push(move |frame| {
            down_kernel.launch(frame, Launch { grid: [blocks, frame.tokens, 1], ..launch(down_warps, down_shared) }, 0)
        });
        Ok(())
    }
}
