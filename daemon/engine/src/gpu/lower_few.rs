//! Products for a few tokens.
//!
//! Each launch is whole waves of one block for each multiprocessor, with room beside each block for one of the next launch.
//! Blocks without work hold their place, or some multiprocessors would get two of the next launch and take twice as long.

use hearth_gpu::matvec::{RowTile, input_bytes, rows_per_block};
use hearth_gpu::{Error, Info, Launch, MatrixShape};
use hearth_quant::{Format, Matrix};

use super::frame::{Fused, Operand};
use super::lower::{Mode, Writer};
use super::place::TOGETHER;
use crate::plan::{End, Expr};
use crate::runner::Result;

/// Warps in a block, as they are tried until its shared memory fits.
pub const WARPS: [usize; 4] = [16, 8, 4, 2];
/// From this width on, a kernel of its own computes the input of several tokens sooner than every block would.
const PREPARED_WIDTH: usize = 512;
/// Shared memory that kernels declare for themselves.
pub const STATIC_SHARED: usize = 1024;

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

pub fn floats(count: usize) -> usize {
    (4 * count).next_multiple_of(16)
}

/// The first choice whose shared memory fits, with its bytes.
pub fn fitting<T>(
    info: &Info,
    what: &str,
    choices: impl IntoIterator<Item = Result<(T, usize)>>,
) -> Result<(T, usize)> {
    let fits = |choice: &Result<(T, usize)>| {
        !choice.as_ref().is_ok_and(|c| c.1 + STATIC_SHARED > info.capabilities.shared_per_block)
    };
    choices
        .into_iter()
        .find(fits)
        .unwrap_or_else(|| Err(Error::Unsupported(format!("{what}: its rows are too long")).into()))
}

/// Two blocks must fit in a multiprocessor's registers.
pub fn bounds(warps: usize) -> String {
    format!("{}, 2", 32 * warps)
}

/// The tokens that share a read and the warps in a block, as they are tried.
pub fn ways(most: usize) -> impl Iterator<Item = (usize, usize)> {
    [most, most.div_ceil(2), 1].into_iter().flat_map(|tokens| WARPS.map(|warps| (tokens, warps)))
}

impl Writer<'_, '_> {
    pub fn few_products(&mut self, x: &Expr, products: &[(Matrix, End)], most: usize) -> Result<()> {
        let info = self.all.device.info();
        let shapes: Vec<MatrixShape> = products.iter().map(|(matrix, _)| shape_of(matrix)).collect();
        // A block's rows lie in one group.
        let (group, groups) = group_of(&products[0].0, x.width)?;
        let dividing = |least: usize| (least..group.rows).find(|&rows| group.rows.is_multiple_of(rows));
        let fit = |rows| if groups > 1 { dividing(rows).unwrap_or(group.rows) } else { rows };
        let prepares = most > 1 && groups == 1 && x.width >= PREPARED_WIDTH;
        let prepared = if prepares { self.prepare_inputs(x, shapes.iter().map(|shape| shape.format)) } else { vec![] };
        // Half as many warps have the registers to keep several tokens' inputs.
        let halved = most > 1 && info.capabilities.async_copy;
        let choices = ways(most).filter(|&(_, warps)| !halved || warps < WARPS[0]).map(|(tokens, warps)| {
            let tiles = shapes.iter().zip(rows_per_block(&shapes, info.sms).into_iter().map(fit));
            let tiles = tiles
                .map(|(&shape, rows)| RowTile::new(info, shape, rows, warps))
                .map(|tile| Ok(if halved { tile?.deep() } else { tile? }.lean()))
                .collect::<Result<Vec<_>>>()?;
            let own = tiles.iter().map(|tile| tile.product_bytes(tokens)).max().unwrap_or(0);
            Ok(((tokens, warps, tiles), own + floats(tokens * x.norms())))
        });
        let ((tokens, warps, mut tiles), shared) = fitting(info, "a product", choices)?;
        let one_wave =
            shapes.iter().zip(&tiles).map(|(shape, tile)| shape.rows.div_ceil(tile.rows)).sum::<usize>() <= info.sms;
        tiles.iter_mut().for_each(|tile| tile.paced = one_wave && info.capabilities.dependent_launch);

        let published = matches!(self.mode, Mode::Head(_)).then_some(self.plan.output);
        let mut code = self.code();
        let (mut row, mut body, mut blocks) = (if prepares { String::new() } else { code.row(x) }, String::new(), 0);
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
            if let Some(&(_, rows)) = prepared.iter().find(|input| input.0 == matrix.format) {
                row = format!("Prepared{{(u8*){}}}", code.argument(rows));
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
        let (kernel, launch) = (self.fused(kernel), Launch::new([blocks, 1, 1], 32 * warps).shared(shared));
        self.push_wave(kernel, launch, tokens);
        Ok(())
    }

    /// Queues `launch` for each `together` tokens, with at least a block for each multiprocessor.
    ///
    /// Blocks go wherever room comes free first. After a small kernel that may be two to one multiprocessor, and all later
    /// launches would stay paired. So such a launch asks for more than half of the shared memory.
    pub fn push_wave(&mut self, kernel: Fused, launch: Launch, together: usize) {
        let Info { sms, ref capabilities, .. } = *self.all.device.info();
        let (blocks, follows) = (launch.grid[0].max(sms), self.spread);
        let can_part = capabilities.dependent_launch && blocks == sms;
        let alone = launch.shared.max(capabilities.shared_per_block / 2 + 1);
        self.push(move |frame| {
            let grid = [blocks, frame.tokens.div_ceil(together), 1];
            // The launch before may have had several waves.
            let parts = can_part && grid[1] == 1 && (!follows || frame.tokens > TOGETHER);
            let shared = if parts { alone } else { launch.shared };
            kernel.launch(frame, Launch { grid, shared, ..launch.dependent() }, frame.tokens)
        });
        self.spread = blocks == sms;
    }

    /// Has each token's `x` computed once, in the form of each of `formats`, and gives where those are.
    fn prepare_inputs(&mut self, x: &Expr, formats: impl Iterator<Item = Format>) -> Vec<(Format, Operand)> {
        let mut inputs: Vec<(Format, Operand)> = vec![];
        for format in formats {
            let bytes = input_bytes(format, x.width);
            if inputs.iter().all(|input| input.0 != format) {
                inputs.push((format, self.temporary(move |tokens, _| tokens * bytes)));
            }
        }
        let (mut code, threads, shared) = (self.code(), 32 * WARPS[0], floats(x.norms()));
        let mut call = format!("prepare_input<{threads}>({}, blockIdx.x", code.row(x));
        for &(format, rows) in &inputs {
            call += &format!(", Input<{format:?}, {}>{{(u8*){}}}.from(blockIdx.x)", x.width, code.argument(rows));
        }
        let kernel = code.kernel("inputs", "matvec.cuh", &bounds(WARPS[0]), &(call + ");"));
        let kernel = self.fused(kernel);
        self.push(move |frame| {
            kernel.launch(frame, Launch::new([frame.tokens, 1, 1], threads).shared(shared).dependent(), 0)
        });
        inputs
    }
}
