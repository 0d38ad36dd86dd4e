//! The ends of a head: logits for the host's sampler, or a shortlist for a guess.

use hearth_gpu::{Device, Error, HostBuffer, Launch};
use hearth_quant::Matrix;

use super::code::Code;
use super::frame::Operand;
use super::lower::{ROW_THREADS, Writer};
use crate::logits::{Logits, RUN, Shortlist};
use crate::plan::{End, Expr, Step, Term, Vector};
use crate::runner::{FEW, Result};

/// Tokens on a shortlist.
const CLASSES: usize = 4096;

/// Mapped memory that heads write to: the values of [`FEW`] rows of logits and then their maxima, or one shortlist.
pub struct Outlet {
    memory: HostBuffer,
    vocabulary: usize,
}

impl Outlet {
    pub fn new(device: &Device, vocabulary: usize) -> Result<Outlet> {
        Ok(Outlet { memory: device.alloc_host(4 * FEW * (vocabulary + vocabulary.div_ceil(RUN)))?, vocabulary })
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    fn floats(&self) -> &[f32] {
        // SAFETY: no kernel is running, and starting one needs the model's borrow to have ended.
        bytemuck::cast_slice(unsafe { &*self.memory.host() })
    }

    /// What the model's head last wrote. The card must be idle.
    pub fn logits(&self, rows: usize) -> Logits<'_> {
        let (vocabulary, (values, maxima)) = (self.vocabulary, self.floats().split_at(FEW * self.vocabulary));
        Logits { vocabulary, values: &values[..rows * vocabulary], maxima: &maxima[..rows * vocabulary.div_ceil(RUN)] }
    }

    /// The same for a draft block's head.
    pub fn shortlist(&self) -> Shortlist<'_> {
        let (logits, rest) = self.floats().split_at(self.vocabulary.min(CLASSES));
        Shortlist { logits, tokens: Some(bytemuck::cast_slice(&rest[..logits.len()])) }
    }
}

impl Writer<'_, '_> {
    /// Hands the host the maxima, and the logits too unless a product has written them there on its way.
    pub fn publish(&mut self) {
        let (out, vocabulary) = (self.plan.output, self.plan.widths[self.plan.output]);
        let gives = |(_, end): &(Matrix, End)| end.out == out;
        let there = |step: &Step| matches!(step, Step::Products { products, .. } if products.iter().any(gives));
        let copies = !self.plan.steps.iter().any(there);
        let mut code = self.code();
        let [from, to] = [Operand::Buffer(out), Operand::Outlet].map(|operand| code.argument(operand));
        let body = format!(
            "publish_logits<{vocabulary}, {RUN}, {copies}>((float*){from}, (float*){to}, (float*){to} + {});",
            FEW * vocabulary
        );
        let kernel = code.kernel("publish", "edges.cuh", &RUN.to_string(), &body);
        let kernel = self.fused(kernel);
        self.push(move |frame| {
            kernel.launch(frame, Launch::new([vocabulary.div_ceil(RUN), frame.tokens, 1], RUN).dependent(), 0)
        });
    }

    /// Stands in for a head's last product, for one token.
    pub fn shortlist(&mut self, step: &Step) -> Result<()> {
        let plain = match step {
            Step::Products { x, products } => match &products[..] {
                [(matrix, End { value: Expr { term: Term::Result, .. }, .. })] => Some((x, matrix)),
                _ => None,
            },
            _ => None,
        };
        let Some((x, matrix @ &Matrix { format, rows, cols, .. })) = plain.filter(|(x, it)| x.width == it.cols) else {
            return Err(Error::Unsupported("a draft block whose head does not end in a plain product".into()).into());
        };
        let sketch = Operand::Dense(self.all.dense.reserve(rows * (cols.next_multiple_of(1024) / 4 + 4)));
        let columns = self.all.dense.place_vector(&means_and_deviations(matrix));
        let (classes, threads) = (rows.min(CLASSES), ROW_THREADS.to_string());
        let warps = |count: usize| Launch::new([count.div_ceil(ROW_THREADS / 32), 1, 1], ROW_THREADS);
        let head = |code: &mut Code| {
            let (weights, [columns, sketch]) =
                (code.weights(&matrix.data), [columns, sketch].map(|it| code.argument(it)));
            format!("(const u8*){weights}, {columns}, (Sketch<{cols}, {rows}>*){sketch}")
        };

        let mut code = self.code();
        let call = head(&mut code);
        let body = format!("draw_sketch<{format:?}>({call});");
        let kernel = code.kernel("sketch", "shortlist.cuh", &threads, &body);
        let kernel = self.fused(kernel);
        self.program.once.push(Box::new(move |frame| kernel.launch(frame, warps(rows), 0)));

        let mut code = self.code();
        let (call, x) = (head(&mut code), code.row(x));
        let body = format!(
            "shortlist<{format:?}, {rows}, {classes}>({call}, {x}, (float*){});",
            code.argument(Operand::Outlet)
        );
        let kernel = code.kernel("likeliest", "shortlist.cuh", &format!("{threads}, 2"), &body);
        let kernel = self.fused(kernel);
        self.push(move |frame| kernel.launch(frame, warps(classes).dependent(), 0));
        Ok(())
    }
}

/// Those of each column, by a sample of the rows.
fn means_and_deviations(matrix: &Matrix) -> Vector {
    let sample = (0..matrix.rows).step_by(matrix.rows.div_ceil(512));
    let (count, [mut row, mut means, mut squares]) = (sample.len() as f32, [(); 3].map(|()| vec![0.0; matrix.cols]));
    for index in sample {
        matrix.format.decode(matrix.row(index), &mut row);
        for ((value, mean), square) in row.iter().zip(&mut means).zip(&mut squares) {
            *mean += value / count;
            *square += value * value / count;
        }
    }
    let deviations = means.iter().zip(squares).map(|(mean, square)| (square - mean * mean).max(1e-12).sqrt());
    means.iter().copied().chain(deviations).collect()
}
