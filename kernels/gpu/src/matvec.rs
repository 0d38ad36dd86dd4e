//! How `source/matvec_stream.cuh` cuts a matrix up, and the shared memory that it then takes.

use std::fmt;

use hearth_quant::Format;

use crate::{Error, Info, MatrixShape, Result};

/// Bytes in a warp's ring: two tasks of the widest formats, or four of the narrowest.
const RING: usize = 4800;

/// The `Tile` of a block's rows of one matrix.
#[derive(Clone, Copy, Debug)]
pub struct RowTile {
    format: Format,
    cols: usize,
    /// Rows for a block.
    pub rows: usize,
    /// The warps that share them.
    pub warps: usize,
    lanes: usize,
    per_lane: usize,
    stages: usize,
    aligned: bool,
    /// Whether a product keeps its input in shared memory.
    staged: bool,
    /// Whether its first copies have time.
    pub paced: bool,
}

impl RowTile {
    /// A tile of `rows` rows of `shape`, for `warps` warps. The matrix starts at a multiple of 16 bytes.
    pub fn new(info: &Info, shape: MatrixShape, rows: usize, warps: usize) -> Result<RowTile> {
        let MatrixShape { format, cols, .. } = shape;
        if !cols.is_multiple_of(8) {
            return Err(Error::Unsupported(format!("a matrix with rows of {cols} values, which is no multiple of 8")));
        }
        let per_lane = if format.is_float() { 8 / format.block_bytes() } else { 1 };
        let lanes = cols.div_ceil(unit(format) * per_lane).next_power_of_two().clamp(4, 32);
        // Long rows of floats would crowd out other blocks for nothing where each value is used once, or not fit at all.
        let crowds = cols > 8192 && (rows == 1 || 4 * cols + 2 * RING > info.capabilities.shared_per_block);
        let staged = !(format.is_float() && crowds);
        let mut tile =
            RowTile { format, cols, rows, warps, lanes, per_lane, stages: 1, aligned: true, staged, paced: false };
        let steps = [rows * format.bytes(cols), 32 / lanes * format.bytes(cols), tile.task_bytes()];
        tile.aligned &= steps.iter().all(|bytes| bytes.is_multiple_of(16));
        // Without asynchronous copies a second stage would hide nothing.
        if info.capabilities.async_copy {
            tile.stages = (RING / tile.stage()).clamp(2, 6).min(tile.tasks().div_ceil(warps));
        }
        Ok(tile)
    }

    /// The same with no more warps than tasks, which saves the others' rings.
    pub fn lean(self) -> RowTile {
        RowTile { warps: self.warps.min(self.tasks()), ..self }
    }

    /// The same with rings twice as deep, for half as many warps.
    pub fn deep(self) -> RowTile {
        RowTile { stages: (2 * self.stages).min(self.tasks().div_ceil(self.warps)), ..self }
    }

    /// Whether one piece of code can serve both.
    pub fn same_as(&self, other: &RowTile) -> bool {
        (self.format, self.aligned) == (other.format, other.aligned)
    }

    fn chunks(&self) -> usize {
        self.cols.div_ceil(unit(self.format) * self.lanes * self.per_lane)
    }

    fn tasks(&self) -> usize {
        self.rows.div_ceil(32 / self.lanes) * self.chunks()
    }

    fn task_bytes(&self) -> usize {
        32 / self.lanes * self.format.bytes(self.cols.min(self.lanes * self.per_lane * unit(self.format)))
    }

    fn stage(&self) -> usize {
        (self.task_bytes() + if self.aligned { 0 } else { 15 }).next_multiple_of(16)
    }

    /// Bytes of shared memory for the rings.
    pub fn ring_bytes(&self) -> usize {
        self.warps * self.stages * self.stage()
    }

    /// The same for the partial sums of `tokens` tokens.
    pub fn sums_bytes(&self, tokens: usize) -> usize {
        (4 * tokens * self.chunks() * self.rows).next_multiple_of(16)
    }

    /// The same for both and the input.
    pub fn product_bytes(&self, tokens: usize) -> usize {
        let input = if self.staged { input_bytes(self.format, self.cols) } else { 0 };
        self.ring_bytes() + self.sums_bytes(tokens) + tokens * input
    }
}

/// Bytes in a row of input for a matrix of this format.
pub fn input_bytes(format: Format, cols: usize) -> usize {
    if format.is_float() { 4 * cols } else { (cols.div_ceil(64) * 88).next_multiple_of(16) }
}

/// Values that a lane decodes at once.
fn unit(format: Format) -> usize {
    if format.is_float() { 8 } else { 64 }
}

/// The body of a C++ struct.
impl fmt::Display for RowTile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let RowTile { format, cols, rows, warps, lanes, per_lane, stages, aligned, staged, paced } = self;
        let (chunks, stage) = (self.chunks(), self.stage());
        write!(
            f,
            "{{ using Format = {format:?}; enum : int {{ K = {cols}, ROWS = {rows}, WARPS = {warps}, LANES = {lanes}, \
             PER_LANE = {per_lane}, CHUNKS = {chunks}, STAGES = {stages}, STAGE = {stage}, ALIGNED = {aligned}, \
             STAGED = {staged}, PACED = {paced} }}; }}"
        )
    }
}

/// Rows for a block of each of the matrices of one launch, such that blocks read about the same bytes and, where the
/// matrices are not huge, all run at once.
pub fn rows_per_block(shapes: &[MatrixShape], blocks: usize) -> Vec<usize> {
    const MOST_ROWS: usize = 256;
    let row_bytes = |shape: &MatrixShape| shape.format.bytes(shape.cols);
    let rows =
        |bytes: usize| shapes.iter().map(move |shape| (bytes / row_bytes(shape)).clamp(1, shape.rows.min(MOST_ROWS)));
    let count = |bytes| shapes.iter().zip(rows(bytes)).map(|(shape, rows)| shape.rows.div_ceil(rows)).sum::<usize>();
    let most = MOST_ROWS * shapes.iter().map(row_bytes).max().unwrap_or(1);
    // Whole waves, since the last one lasts as long however few blocks it has.
    let allowed = count(most).next_multiple_of(blocks);
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = (low + high) / 2;
        (low, high) = if count(middle) <= allowed { (low, middle) } else { (middle + 1, high) };
    }
    rows(high).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matrices_of_one_launch_share_one_wave_by_their_bytes() {
        let shape = |format, rows| MatrixShape { format, rows, cols: 2048 };
        let shapes =
            [shape(Format::Q8_0, 8192), shape(Format::Q8_0, 4096), shape(Format::F32, 32), shape(Format::F32, 1)];
        assert_eq!(rows_per_block(&shapes, 132), [96, 96, 25, 1]);
        assert_eq!(rows_per_block(&[shape(Format::Q6_K, 248_320)], 132), [236]);
    }
}
