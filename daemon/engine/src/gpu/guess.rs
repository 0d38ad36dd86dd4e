//! Runs a draft block on the card. A guess is a writing step of one token with programs of its own, whose experts are
//! the cache's last layers.

use std::ops::Range;

use hearth_gpu::Stream;
use hearth_quant::Format;

use super::delivery::Delivery;
use super::frame::{Bases, Frame};
use super::lower::{Lowering, Mode, Program};
use super::model::Model;
use crate::logits::Shortlist;
use crate::plan::{Plan, Step};
use crate::runner::{FEW, Result};
use crate::state::Part;

/// The plans of a [`Drafting`](crate::plan::Drafting)'s guess, lowered but not yet on the card.
pub struct Lowered {
    /// The block and its head.
    pub programs: [Program; 2],
    /// Their buffers' offsets in the dense allocation.
    offsets: [usize; 2],
    /// That of the incoming row, which lies apart so that one guess's outgoing row can be copied to it.
    input: usize,
    layers: Range<usize>,
    /// Values in an embedding.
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
        let mut at = |plan, mode, page| lowering.program_after(plan, mode, layers.start, page);
        let rows = at(block, Mode::Few(1), 0)?.state[0];
        let programs = [at(block, Mode::Few(1), state[0] - rows)?, at(head, Mode::Shortlist, 0)?];
        let offsets = programs.each_ref().map(|program| lowering.dense.reserve(program.layout(FEW, FEW).1));
        let hidden = state[1] - programs[0].output_bytes.next_multiple_of(256);
        let [incoming, outgoing] = [block.input, block.output].map(|buffer| block.widths[buffer]);
        let input = lowering.dense.reserve(4 * incoming);
        Ok(Lowered { programs, offsets, input, layers, width: incoming - outgoing, hidden })
    }

    /// The other arguments are as for the model's own [`Delivery`].
    pub fn load(self, stream: &Stream, bases: Bases, description: u64, patches: usize) -> Result<Guesser> {
        let Lowered { programs, offsets, input, layers, width, hidden } = self;
        let delivery = Delivery::new(stream.device(), description, (Format::F32, width), 1, patches)?;
        stream.device().compile(delivery.sources())?;
        let mut buffers = super::load::addresses(&programs, offsets, bases.dense);
        buffers[0][programs[0].input] = bases.dense + input as u64;
        let frame = Frame { stream, bases, buffers: &[], tokens: 0, parts: 0, stamps: None };
        programs.iter().flat_map(|program| &program.once).try_for_each(|queue| queue(&frame))?;
        Ok(Guesser { programs, buffers, layers, delivery, hidden })
    }
}

impl Model {
    /// As on the CPU, see [`crate::cpu::Guesser::guess`], but the hidden state stays on the card.
    pub fn guess(&mut self, part: &Part, row: &[f32], chained: bool) -> Result<Shortlist<'_>> {
        let Guesser { programs: [block, _], buffers: [buffers, _], delivery, hidden, .. } =
            self.guesser.as_mut().expect("it has a draft block");
        let embedding = bytemuck::cast_slice(&row[..row.len() - block.output_bytes / 4]);
        let from = if chained { buffers[block.output] } else { part.block.address() + *hidden as u64 };
        delivery.set_rows(&self.misses.pool, 1, &|_| embedding);
        self.stream.copy(buffers[block.input] + embedding.len() as u64, from, block.output_bytes)?;
        self.ticket = self.ticket % (u32::MAX - 1) + 1;
        self.cache.reclaim();
        self.write(std::slice::from_ref(part), 1, true)?;
        Ok(self.outlet.shortlist())
    }
}
