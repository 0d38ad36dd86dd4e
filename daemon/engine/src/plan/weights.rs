//! Finds the weights that a graph names in the file.

use hearth_models::{Gguf, Tensor};
use hearth_plugin::{Experts, Weight};
use hearth_quant::{Format, Matrix, Stack};

use super::Vector;

/// Vectors are decoded into private memory, so a graph may not pass off a large matrix as one.
const LARGEST_VECTOR: usize = 1 << 22;

fn tensor<'a>(file: &'a Gguf, weight: &Weight) -> Result<&'a Tensor, String> {
    file.tensor(&weight.tensor).ok_or_else(|| format!("the file has no tensor {:?}", weight.tensor))
}

/// The weight as one matrix for each expert.
pub fn stack(file: &Gguf, weight: &Weight) -> Result<Stack, String> {
    match rows(file, weight)? {
        Stack { format: Format::I32, .. } => {
            Err(format!("{:?} holds integers, where weights are needed", weight.tensor))
        }
        stack => Ok(stack),
    }
}

/// The experts' gate, up or down, by its place among those three, with its biases.
pub fn experts(file: &Gguf, with: &Experts, place: usize) -> Result<Stack, String> {
    let biases = with.biases.as_ref().map(|biases| vector(file, &biases[place])).transpose()?;
    Ok(Stack { biases, ..stack(file, [&with.gate, &with.up, &with.down][place])? })
}

/// The weight's rows in any format. Those of a table of integers decode exactly up to 2²⁴.
pub fn rows(file: &Gguf, weight: &Weight) -> Result<Stack, String> {
    let Tensor { format, shape, data, .. } = tensor(file, weight)?;
    let size = |axis: usize| shape.get(axis).copied().unwrap_or(1);
    let (cols, all_rows, count) = (size(0), size(1), shape.iter().skip(2).product());
    let rows = weight.rows.clone().unwrap_or(0..all_rows);
    if cols == 0 || count == 0 || rows.is_empty() || rows.end > all_rows {
        return Err(format!("{:?} of shape {shape:?} has no rows {rows:?}", weight.tensor));
    }
    let (row, stride) = (format.bytes(cols), format.bytes(cols) * all_rows);
    let data = data.slice(rows.start * row..(count - 1) * stride + rows.end * row);
    let whole = Stack { format: *format, cols, rows: rows.len(), count, stride, data, biases: None };
    let Some(columns) = weight.columns.clone() else { return Ok(whole) };
    let in_blocks = [columns.start, columns.end].iter().all(|edge| edge.is_multiple_of(format.block_len()));
    if columns.is_empty() || columns.end > cols || !in_blocks || count > 1 {
        return Err(format!("{:?} of shape {shape:?} has no whole blocks in columns {columns:?}", weight.tensor));
    }
    let bytes = format.bytes(columns.start)..format.bytes(columns.end);
    let data = Vec::from_iter(whole.data.chunks(row).map(|row| &row[bytes.clone()])).concat();
    Ok(Stack { cols: columns.len(), stride: data.len(), data: data.into(), ..whole })
}

/// The weight as one matrix.
pub fn matrix(file: &Gguf, weight: &Weight) -> Result<Matrix, String> {
    match stack(file, weight)? {
        Stack { format, cols, rows, count: 1, data, .. } => Ok(Matrix { format, cols, rows, data }),
        Stack { count, .. } => Err(format!("{:?} holds {count} matrices, where one is needed", weight.tensor)),
    }
}

/// The weight's matrices as one, each under the one before.
pub fn joined(file: &Gguf, weight: &Weight) -> Result<Matrix, String> {
    match stack(file, weight)? {
        Stack { format, cols, rows, count, data, .. } if weight.rows.is_none() => {
            Ok(Matrix { format, cols, rows: count * rows, data })
        }
        _ => matrix(file, weight),
    }
}

/// The weight's matrix once for each run of a row of `width`, each copy under the one before.
pub fn repeated(file: &Gguf, weight: &Weight, width: usize) -> Result<Matrix, String> {
    let one = matrix(file, weight)?;
    let count = width / one.cols;
    Ok(Matrix { rows: count * one.rows, data: one.data.repeat(count).into(), ..one })
}

/// The number of values in a weight that is small enough for [`vector`].
pub fn len(file: &Gguf, weight: &Weight) -> Result<usize, String> {
    let Stack { cols, rows, count, .. } = rows(file, weight)?;
    match cols * rows * count {
        len @ ..=LARGEST_VECTOR => Ok(len),
        len => Err(format!("{:?} has {len} values, and a vector may have {LARGEST_VECTOR}", weight.tensor)),
    }
}

/// All values of the weight.
pub fn vector(file: &Gguf, weight: &Weight) -> Result<Vector, String> {
    let (stack, mut values) = (rows(file, weight)?, vec![0.0; len(file, weight)?]);
    for (index, part) in values.chunks_mut(stack.cols * stack.rows).enumerate() {
        stack.format.decode(stack.matrix(index), part);
    }
    Ok(values.into())
}
