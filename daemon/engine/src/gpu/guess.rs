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
use crate::plan::{Buffer, Guess, Step};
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
    feed: Buffer,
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
    /// Places its state where the `body` keeps it.
    pub fn new(lowering: &mut Lowering, guess: &Guess, body: &Program) -> Result<Lowered> {
        let &Guess { plans: [ref block, ref head], feed, .. } = guess;
        let own = block.steps.iter().filter(|step| matches!(step, Step::Experts(_))).count();
        let layers = lowering.layers.len() - own..lowering.layers.len();
        let starts = Vec::from_iter(guess.shared.iter().map(|step| step.map_or([0; 2], |step| body.starts[step])));
        let programs = [
            lowering.program_after(block, Mode::Few(1), layers.start, &starts)?,
            lowering.program(head, Mode::Shortlist)?,
        ];
        let offsets = programs.each_ref().map(|program| lowering.dense.reserve(program.layout(FEW, FEW).1));
        let hidden = body.starts[guess.hidden][1];
        let [incoming, outgoing] = [block.input, block.output].map(|buffer| block.widths[buffer]);
        let input = lowering.dense.reserve(4 * incoming);
        Ok(Lowered { programs, offsets, input, layers, width: incoming - outgoing, hidden, feed })
    }

    /// The other arguments are as for the model's own [`Delivery`].
    pub fn load(self, stream: &Stream, bases: Bases, description: u64, patches: usize) -> Result<Guesser> {
        let Lowered { programs, offsets, input, layers, width, hidden, feed } = self;
        let delivery = Delivery::new(stream.device(), description, (Format::F32, width), 1, patches)?;
        stream.device().compile(delivery.sources())?;
        let mut buffers = super::load::addresses(&programs, offsets, bases.dense);
        buffers[0][programs[0].input] = bases.dense + input as u64;
        buffers[1][programs[1].input] = buffers[0][feed];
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
