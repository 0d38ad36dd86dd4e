//! What a launch needs to know of the step that it is part of.

use hearth_gpu::{Arg, Kernels, Launch, Parts, Source, Stream};

use super::stamps::Stamps;
use crate::plan::Cost;
use crate::runner::Result;

/// An address that is known only once the model is placed, or the step has begun.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// A buffer of the plan, or one that a step adds for itself.
    Buffer(usize),
    /// An offset in the dense allocation.
    Dense(usize),
    /// An offset in the mailbox.
    Mail(usize),
    /// The step's [`hearth_gpu::mail::Orders`].
    Orders,
    /// The step's [`hearth_gpu::Part`]s.
    Parts,
    /// The step's [`hearth_gpu::Token`]s.
    Tokens,
    /// An offset in the rows that the host has looked up.
    Looked(usize),
    /// The [`Outlet`](super::lower_head::Outlet).
    Outlet,
    /// A plain number.
    Value(u64),
}

/// The addresses that stay the same from step to step.
#[derive(Clone, Copy, Default)]
pub struct Bases {
    pub dense: u64,
    pub mail: u64,
    pub orders: u64,
    pub parts: u64,
    pub tokens: u64,
    pub looked: u64,
    pub outlet: u64,
    /// The length of the step's longest sequence, which only a pass may go by.
    pub longest: usize,
}

/// One run of a program.
pub struct Frame<'a> {
    pub stream: &'a Stream,
    pub bases: Bases,
    pub buffers: &'a [u64],
    pub tokens: usize,
    pub parts: usize,
    pub stamps: Option<&'a Stamps>,
}

/// A generated kernel's `Args`.
pub struct Args(Vec<u64>);

impl Arg for Args {
    fn bits(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Frame<'_> {
    pub fn get(&self, operand: Operand) -> u64 {
        match operand {
            Operand::Buffer(buffer) => self.buffers[buffer],
            Operand::Dense(offset) => self.bases.dense + offset as u64,
            Operand::Mail(offset) => self.bases.mail + offset as u64,
            Operand::Orders => self.bases.orders,
            Operand::Parts => self.bases.parts,
            Operand::Tokens => self.bases.tokens,
            Operand::Looked(offset) => self.bases.looked + offset as u64,
            Operand::Outlet => self.bases.outlet,
            Operand::Value(value) => value,
        }
    }

    /// Notes the time, if the step is being timed.
    pub fn stamp(&self, done: Cost) -> Result<()> {
        self.stamps.map_or(Ok(()), |stamps| stamps.after(self.stream, done))
    }

    pub fn args(&self, operands: &[Operand]) -> Args {
        Args(operands.iter().map(|&operand| self.get(operand)).collect())
    }

    pub fn parts(&self) -> Parts {
        Parts { address: self.bases.parts, count: self.parts, tokens: self.tokens }
    }
}

/// A generated kernel `(Args a, int n)` with its operands.
pub struct Fused {
    kernels: Kernels,
    operands: Vec<Operand>,
}

impl Fused {
    pub fn new(source: Source, operands: Vec<Operand>) -> Fused {
        Fused { kernels: Kernels::new([source]), operands }
    }

    pub fn launch(&self, frame: &Frame, launch: Launch, n: usize) -> Result<()> {
        Ok(self.kernels.launch(frame.stream, 0, launch, &[&frame.args(&self.operands), &(n as i32)])?)
    }
}
