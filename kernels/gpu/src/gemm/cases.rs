//! Dense products against the reference.

use hearth_quant::{Format, random, reference};

use super::{Gemm, MatrixShape, TILES};
use crate::check::{Case, halves, padded, poisoned};
use crate::tile::Tile;
use crate::{Epilogue, Info};

/// The decoders have their own cases, so these cover each tile, and each way in which rows align and end.
pub(crate) fn cases(info: &Info) -> Vec<Case> {
    let products = [
        (Format::Q8_0, 256, 512, 150, 0),
        (Format::Q4_0, 131, 352, 9, 1),
        (Format::MXFP4, 131, 352, 9, 1),
        (Format::Q6_K, 132, 768, 70, 1),
        (Format::Q2_K, 70, 768, 65, 2),
        (Format::Q5_1, 40, 1120, 33, 3),
        (Format::F32, 1, 1032, 290, 3),
        (Format::F16, 64, 264, 20, 2),
    ];
    let case = |(format, rows, cols, tokens, tile): (_, _, _, _, usize)| {
        // AMD's cards never take the first tile.
        let tile = if info.capabilities.native_mma { tile } else { tile.max(1) };
        case(info, MatrixShape { format, rows, cols }, tokens, TILES[tile])
    };
    products.map(case).into()
}

fn case(info: &Info, shape: MatrixShape, tokens: usize, tile: Tile) -> Case {
    let MatrixShape { format, rows, cols } = shape;
    let gemm = Gemm::with_tiles(info, shape, &Epilogue::store(rows), &[tile]).expect("the rows are whole blocks");
    Case::new(format!("product, {format:?} {rows} × {cols}, {tokens} tokens"), gemm.sources().to_vec(), move |stream| {
        let (matrix, mut x) = (random::matrix(format, rows, cols, 1), random::values(tokens * cols, 2));
        let (stored, input) =
            (stream.device().buffer_of(&padded(&matrix.data))?, stream.device().buffer_of(&halves(&mut x))?);
        let out = poisoned(stream, 4 * tokens * rows)?;
        gemm.launch(stream, stored.address(), input.address(), tokens, &[&out])?;
        Ok((stream.read_vec(out.address(), tokens * rows)?, reference::product(&matrix, &x)))
    })
}
