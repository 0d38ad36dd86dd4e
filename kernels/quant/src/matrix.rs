//! Views of stored weights. They share the file's mapping and copy nothing.

use std::sync::Arc;

use bytes::Bytes;

use crate::Format;

/// Consecutive rows of `cols` values. A product with it gives one value for each row.
#[derive(Clone)]
pub struct Matrix {
    /// How the values are stored.
    pub format: Format,
    /// Values in a row.
    pub cols: usize,
    /// The number of rows.
    pub rows: usize,
    /// Exactly the rows' bytes.
    pub data: Bytes,
}

impl Matrix {
    /// Bytes in a row.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.cols)
    }

    /// The bytes of one row.
    #[inline]
    pub fn row(&self, index: usize) -> &[u8] {
        &self.data[index * self.row_bytes()..][..self.row_bytes()]
    }
}

/// Matrices of one shape, one for each expert.
#[derive(Clone)]
pub struct Stack {
    /// How the values are stored.
    pub format: Format,
    /// Values in a row.
    pub cols: usize,
    /// Rows in a matrix.
    pub rows: usize,
    /// The number of matrices.
    pub count: usize,
    /// Bytes from one matrix to the next: more than a matrix where two stacks interleave.
    pub stride: usize,
    /// From the first matrix's first byte to the last one's last.
    pub data: Bytes,
    /// For each matrix in turn, a value to add to each row's product.
    pub biases: Option<Arc<[f32]>>,
}

impl Stack {
    /// Bytes in a matrix.
    #[inline]
    pub fn matrix_bytes(&self) -> usize {
        self.rows * self.format.bytes(self.cols)
    }

    /// The bytes of one matrix.
    #[inline]
    pub fn matrix(&self, index: usize) -> &[u8] {
        &self.data[index * self.stride..][..self.matrix_bytes()]
    }

    /// The biases of one matrix.
    #[inline]
    pub fn bias(&self, index: usize) -> Option<&[f32]> {
        self.biases.as_ref().map(|all| &all[index * self.rows..][..self.rows])
    }

    /// One matrix, as a view of its own.
    pub fn get(&self, index: usize) -> Matrix {
        Matrix { format: self.format, cols: self.cols, rows: self.rows, data: self.data.slice_ref(self.matrix(index)) }
    }
}
