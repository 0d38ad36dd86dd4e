//! Products and experts for a few tokens: one launch for each step of the plan, shaped to fill the card once.

use hearth_gpu::matvec::{RowTile, rows_per_block};
use hearth_gpu::{Error, Launch, MatrixShape};
use hearth_quant::{Matrix, Stack};

use super::frame::{Frame, Fused, Operand};
use super::lower::{Task, Writer};
use super::mailbox::Mailbox;
use crate::plan::{End, Experts, Expr, Step, View};
use crate::runner::Result;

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

fn norm_bytes(norms: usize) -> usize {
    (4 * norms).next_multiple_of(16)
}

impl Writer<'_, '_> {
    /// The most warps whose block fits, by the shared memory that it takes with so many.
    fn warps(&self, shared: impl Fn(usize) -> usize) -> Option<usize> {
        [16, 8, 4]
            .into_iter()
            .filter(|&w| w <= super::knob("WARPS", 16.0) as usize)
            .find(|&warps| shared(warps) <= self.all.device.info().capabilities.shared_per_block)
    }

    pub fn few_products(&mut self, x: &Expr, products: &[(Matrix, End)], most: usize) -> Result<()> {
        let info = self.all.device.info();
        let shapes: Vec<MatrixShape> = products.iter().map(|(matrix, _)| shape_of(matrix)).collect();
        let tiles =
            shapes.iter().zip(rows_per_block(&shapes, info.sms)).map(|(&shape, rows)| RowTile::new(info, shape, rows));
        let mut tiles = tiles.collect::<Result<Vec<_>, _>>()?;
        // Beyond the size of L2, early bytes would be gone before their use.
        let fits_l2 = products.iter().map(|(matrix, _)| matrix.data.len()).sum::<usize>()
            <= (super::knob("L2", 32.0) as usize) << 20;
        tiles.iter_mut().for_each(|tile| tile.prefetch &= fits_l2);

        let norms = x.norms();
        let shared = |warps, tokens| {
            let own = tiles.iter().map(|tile| tile.ring_bytes(warps) + tile.input_bytes(tokens));
            own.max().unwrap_or(0) + norm_bytes(tokens * norms)
        };
        let fitting =
            [most, most.div_ceil(2), 1].into_iter().find_map(|t| Some((self.warps(|warps| shared(warps, t))?, t)));
        let (warps, tokens) =
            fitting.ok_or_else(|| Error::Unsupported(format!("a product with rows of {}", x.width)))?;

        let mut code = self.code();
        let (row, mut body, mut blocks) = (code.row(x), String::new(), 0);
        for (index, ((matrix, end), tile)) in products.iter().zip(&tiles).enumerate() {
            let (weights, end, first, rows) = (code.weights(&matrix.data), code.end(end), blocks, matrix.rows);
            blocks += rows.div_ceil(tile.rows);
            code.define(&format!("struct Tile{index} {tile};"));
            body += &format!(
                "if (blockIdx.x < {blocks}) \
                 return product<Tile{index}, {warps}, {tokens}, {rows}>({weights}, blockIdx.x - {first}, n, {row}, {end});\n"
            );
        }
        let kernel = code.kernel("products", "matvec.cuh", &bounds(warps), &body);
        let (kernel, shared) = (self.fused(kernel), shared(warps, tokens));
        self.push(move |frame| {
            let launch = Launch::new([blocks, frame.tokens.div_ceil(tokens), 1], 32 * warps);
            kernel.launch(frame, launch.shared(shared).dependent(), frame.tokens)
        });
        Ok(())
    }

    pub fn few_experts(&mut self, step: &Experts) -> Result<()> {
        let (info, layer) = (self.all.device.info(), &self.all.layers[self.layer]);
        let Experts { used, mixing, activation, gate, up, down, .. } = step;
        let (used, width, hidden, count) = (*used, gate.cols, gate.rows, gate.count);
        let tile = |stack: &Stack, rows: usize| {
            RowTile::new(info, MatrixShape { format: stack.format, rows: stack.rows, cols: stack.cols }, rows)
        };
        // One multiprocessor is left to the block that posts.
        let up_rows = hidden.div_ceil(((info.sms - 1) / used).max(1));
        let down_rows = width.div_ceil(info.sms).next_multiple_of(4);
        let [gate_tile, up_tile, down_tile] = [tile(gate, up_rows)?, tile(up, up_rows)?, tile(down, down_rows)?];
        let up_shared = |warps: usize| {
            let own = [gate_tile, up_tile].map(|tile| tile.ring_bytes(warps / 2) + tile.input_bytes(1));
            own[0] + own[1] + norm_bytes(step.x.norms()) + layer.directory_bytes().next_multiple_of(16) + 64
        };
        let down_shared = |warps| down_tile.ring_bytes(warps) + down_tile.input_bytes(used);
        let warps = self.warps(|warps| up_shared(warps).max(down_shared(warps)));
        let warps = warps.ok_or_else(|| Error::Unsupported(format!("{used} experts of {width} by {hidden}")))?;
        let launch = |blocks, shared| Launch::new([blocks, 1, 1], 32 * warps).shared(shared).dependent();
        let up_launch = launch(1 + used * hidden.div_ceil(up_rows), up_shared(warps));
        let down_launch = launch(width.div_ceil(down_rows), down_shared(warps));

        let choose = |[a, b, c]: [usize; 3]| format!("(int i) {{ return i == 0 ? {a} : i == 1 ? {b} : {c}; }}");
        let shape = format!(
            "struct Shape {{
    enum : int {{ WIDTH = {width}, HIDDEN = {hidden}, COUNT = {count}, USED = {used}, WARPS = {warps}, SAME_FORMAT = {} }};
    static constexpr Mixing MIXING = Mixing::{mixing:?};
    static constexpr Function ACTIVATION = Function::{activation:?};
    struct Gate {gate_tile};\n    struct Up {up_tile};\n    struct Down {down_tile};
    static DEVICE u64 offset{}\n    static DEVICE u64 stride{}\n}};",
            gate.format == up.format,
            choose(layer.offsets),
            choose([gate.stride, up.stride, down.stride]),
        );
        let (directory, places) = (Operand::Dense(layer.directory), Mailbox::places(&self.all.layers));
        let exchange = [
            ("const Orders", Operand::Orders),
            ("Post", Operand::Mail(places.posts(self.layer))),
            ("Answer", Operand::Mail(places.answer(self.layer))),
            ("float", Operand::Mail(places.to_cpu)),
            ("float", Operand::Mail(places.from_cpu)),
            ("Pick", self.temporary(move |tokens, _| 16 * used * tokens)),
            ("float", self.temporary(move |tokens, _| 4 * used * hidden * tokens)),
        ];
        let routing = [step.rank, step.weights].map(|view: View| (Operand::Buffer(view.buffer), self.columns(view)));

        let mut kernel = |name: &str, call: &dyn Fn(&mut super::code::Code, &str) -> String| {
            let mut code = self.code();
            code.define(&shape);
            let io = exchange.map(|(kind, operand)| format!("({kind}*){}", code.argument(operand))).join(", ");
            let body = call(&mut code, &format!("Exchange{{{io}}}"));
            let kernel = code.kernel(name, "few_experts.cuh", &bounds(warps), &body);
            self.fused(kernel)
        };
        let up_kernel = kernel("experts_begin", &|code, io| {
            let [rank, weights] = routing.map(|(rows, columns)| {
                format!("(const float*){} + blockIdx.y * {} + {}", code.argument(rows), columns.stride, columns.start)
            });
            let (directory, x) = (code.argument(directory), code.row(&step.x));
            format!(
                "experts_up<Shape>(n + blockIdx.x, (const Directory<{count}>*){directory}, {io}, {rank}, {weights}, {x});"
            )
        });
        let down_kernel =
            kernel("experts_end", &|code, io| format!("experts_down<Shape>({io}, {});", code.end(&step.end)));

        // Products that only the end needs, as of a shared expert, run while the CPU is at work.
        let before = self.step.checked_sub(1).map(|before| &self.plan.steps[before]);
        let needed: Vec<_> = step.x.reads().into_iter().chain([step.rank.buffer, step.weights.buffer]).collect();
        let aside = before.is_some_and(|before| {
            matches!(before, Step::Products { .. }) && !before.writes().iter().any(|buffer| needed.contains(buffer))
        }) && super::knob("ASIDE", 1.0) > 0.0;
        self.insert(aside.into(), Task::Up(Up { kernel: up_kernel, launch: up_launch }));
        self.insert(0, Task::Answer(self.layer));
        self.push(move |frame| {
            down_kernel.launch(frame, Launch { grid: [down_launch.grid[0], frame.tokens, 1], ..down_launch }, 0)
        });
        Ok(())
    }
}

/// Registers are held to where the next kernel's block fits beside this one's.
fn bounds(warps: usize) -> String {
    format!("{}, {}", 32 * warps, (32 / warps).min(2))
}
