//! Runs a draft block on the card. A guess is a writing step of one token with programs of its own, whose experts are
//! the cache's last layers.

use std::ops::Range;

use hearth_gpu::Device;
use hearth_quant::Format;

use super::delivery::Delivery;
use super::lower::{Lowering, Mode, Program};
use super::model::Model;
use crate::logits::Logits;
use crate::plan::{Plan, Step};
use crate::runner::{FEW, Result};
use crate::state::Part;

/// The plans of a [`Drafting`](crate::plan::Drafting)'s guess, lowered but not yet on the card.
pub struct Lowered {
    /// The block and its head.
    pub programs: [Program; 2],
    /// Their buffers' offsets in the dense allocation.
    offsets: [usize; 2],
    layers: Range<usize>,
    /// Values in an incoming row.
    width: usize,
    /// Where the hidden state lies in a block.
    hidden: usize,
}

/// The same on the card.
pub struct Guesser {
    pub programs: [Program; 2],
    pub buffers: [Vec<u64>; 2],
    pub layers: Range<usize>,
    pub delivery: Delivery,
    hidden: usize,
}

impl Lowered {
    /// `state` is the body's bytes of a page and of a block.
    pub fn new(lowering: &mut Lowering, [block, head]: &[Plan; 2], state: [usize; 2]) -> Result<Lowered> {
        let own = block.steps.iter().filter(|step| matches!(step, Step::Experts(_))).count();
        let layers = lowering.layers.len() - own..lowering.layers.len();
        let mut at = |plan, page| lowering.program_after(plan, Mode::Few(1), layers.start, page);
        let rows = at(block, 0)?.state[0];
        let programs = [at(block, state[0] - rows)?, at(head, 0)?];
        let offsets = programs.each_ref().map(|program| lowering.dense.reserve(program.layout(FEW, FEW).1));
        let hidden = state[1] - programs[0].output_bytes.next_multiple_of(256);
        Ok(Lowered { programs, offsets, layers, width: block.widths[block.input], hidden })
    }

    /// The other arguments are as for the model's own [`Delivery`].
    pub fn load(
        self,
        device: &Device,
        dense: u64,
        description: u64,
        vocabulary: usize,
        patches: usize,
    ) -> Result<Guesser> {
        let Lowered { programs, offsets, layers, width, hidden } = self;
        let delivery = Delivery::new(device, description, (Format::F32, width), 1, vocabulary, patches)?;
        device.compile(delivery.sources())?;
        let buffers = super::load::addresses(&programs, offsets, dense);
        Ok(Guesser { programs, buffers, layers, delivery, hidden })
    }
}

impl Model {
    /// As on the CPU: see [`crate::cpu::Guesser::guess`].
    pub fn guess(&mut self, part: &Part, row: &mut [f32], chained: bool) -> Result<Logits<'_>> {
        let Guesser { programs, buffers, delivery, hidden, .. } = self.guesser.as_mut().expect("it has a draft block");
        let width = row.len() - programs[0].output_bytes / 4;
        let from = if chained { buffers[0][programs[0].output] } else { part.block.address() + *hidden as u64 };
        self.stream.read(&mut row[width..], from)?;
        self.ticket = self.ticket % (u32::MAX - 1) + 1;
        self.cache.reclaim();
        let row = bytemuck::cast_slice(row);
        delivery.set_rows(&self.misses.pool, 1, &|_| row);
        self.write(std::slice::from_ref(part), 1, true)?;
        Ok(self.guesser.as_ref().expect("it has a draft block").delivery.logits(1))
    }
}
