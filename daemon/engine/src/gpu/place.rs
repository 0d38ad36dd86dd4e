//! Decides how much of a model goes on the card, from the programs themselves and not from a second formula.

use hearth_gpu::Source;
use hearth_plugin::Id;
use hearth_quant::Format;

use super::card::{Card, page_tables};
use super::delivery;
use super::guess::Lowered;
use super::lower::{Lowering, Mode, Program};
use super::staging::Staging;
use crate::forecast::Forecast;
use crate::plan::{Checked, Drafting, Guess, Plan, Stance};
use crate::runner::{Error, FEW, Result};
use crate::state::PAGE;

/// The longest pass. Longer ones hide no more of the link's time.
pub const LONGEST_PASS: usize = 16384;
/// The shortest pass that there must always be room for.
const SHORTEST_PASS: usize = 128;
/// Layers leave the card until there is room for this context, unless the user has named one.
const USUAL_CONTEXT: usize = 32768;
/// Tokens that share a read of the weights. More would be bound by arithmetic, and take several reads instead.
pub const TOGETHER: usize = 4;

/// The part of a model from one cut on, lowered for a card but not yet on it.
pub struct Placed<'a> {
    /// The cut before its first layer.
    pub cut: Id,
    /// That of the model's draft block, if that is part of it.
    pub stance: Option<Stance>,
    pub(super) lowering: Lowering<'a>,
    /// The body and the head for one token, and the same for several.
    pub(super) few: [[Program; 2]; 2],
    pub(super) pass: Program,
    pub(super) guess: Option<Lowered>,
    /// Offsets in the dense allocation: the step's description, and the buffers of the body and of the head.
    pub(super) description: usize,
    pub(super) buffers: [usize; 2],
    /// The format and the width of incoming rows.
    pub(super) input: (Format, usize),
}

impl<'a> Placed<'a> {
    /// As many of the last layers as fit in `available` bytes with `context` tokens of state.
    pub fn fitting(
        card: &'a Card,
        graph: &Checked,
        available: usize,
        most: usize,
        context: Option<usize>,
    ) -> Result<Placed<'a>> {
        let cuts = graph.cuts();
        let context = context.unwrap_or(USUAL_CONTEXT).min(most);
        let fits = |placed: &Placed| placed.lowering.dense.bytes + placed.room_for(context, SHORTEST_PASS) <= available;
        // A draft block needs the embedding beside the last layer, and is not worth moving a layer to the CPU.
        if let Some(Drafting { body, guess }) = graph.drafting().filter(|_| !card.options.fixed_placement) {
            match Placed::of(card, [body, graph.plan(cuts[cuts.len() - 1], None)?], Some(guess), graph.table.format) {
                Ok(placed) if fits(&placed) => return Ok(placed),
                Ok(_) => log::info!("the draft block is not used: the GPU has no room for it"),
                Err(error) => log::warn!("the draft block is not used: {error}"),
            }
        }
        let whole = Placed::from(card, graph, &cuts, 0)?;
        if fits(&whole) {
            return Ok(whole);
        }
        let first =
            cuts.partition_point(|&cut| !Placed::from(card, graph, &cuts, cut).is_ok_and(|placed| fits(&placed)));
        match cuts.get(first) {
            Some(&cut) => Placed::from(card, graph, &cuts, cut),
            None => Err(Error::Unfit(format!(
                "not even the model's head fits in the {} MiB that are left",
                available >> 20
            ))),
        }
    }

    fn from(card: &'a Card, graph: &Checked, cuts: &[Id], cut: Id) -> Result<Placed<'a>> {
        let last = cuts[cuts.len() - 1];
        let input = if cut == 0 { graph.table.format } else { Format::F32 };
        Ok(Placed { cut, ..Placed::of(card, [graph.plan(cut, Some(last))?, graph.plan(last, None)?], None, input)? })
    }

    /// A body, whose incoming rows have the format `input`, and a head; and the same for a guess.
    pub(super) fn of(card: &'a Card, plans: [Plan; 2], guess: Option<Guess>, input: Format) -> Result<Placed<'a>> {
        let mut lowering = Lowering::new(
            &card.device,
            &Vec::from_iter(plans[..1].iter().chain(guess.iter().flat_map(|guess| &guess.plans))),
        );
        let mut few = |tokens| -> Result<_> {
            Ok([lowering.program(&plans[0], Mode::Few(tokens))?, lowering.program(&plans[1], Mode::Head(tokens))?])
        };
        let few = [few(1)?, few(TOGETHER)?];
        let pass = lowering.program(&plans[0], Mode::Pass)?;
        let stance = guess.as_ref().map(|guess| guess.stance);
        let guess = guess.map(|guess| Lowered::new(&mut lowering, &guess, &pass)).transpose()?;
        let bytes = |program: &Program| program.layout(FEW, FEW).1;
        let buffers = [0, 1].map(|index| lowering.dense.reserve(bytes(&few[0][index]).max(bytes(&few[1][index]))));
        let description = lowering.dense.reserve(delivery::DESCRIPTION_BYTES);
        let input = (input, plans[0].widths[plans[0].input]);
        Ok(Placed { cut: 0, stance, lowering, few, pass, guess, description, buffers, input })
    }

    /// The card's part of a forecast, for `available` bytes and a context of at most `most`.
    pub fn forecast(&self, card: &Card, available: usize, most: usize) -> Forecast {
        let experts: usize = self.lowering.layers.iter().map(|layer| layer.count() * layer.slot_bytes).sum();
        let allowed = experts * card.options.resident_percent.map_or(100, usize::from).min(100) / 100;
        let pinned = if self.lowering.layers.iter().any(|layer| layer.paged) { 0 } else { experts };
        let dense = self.lowering.dense.bytes;
        let arena = available.saturating_sub(dense + page_tables(pinned));
        Forecast {
            card: Some(card.device.info().name.clone()),
            gpu_dense_bytes: dense,
            gpu_expert_bytes: allowed.min(arena.saturating_sub(self.room_for(0, SHORTEST_PASS))),
            cpu_layers: self.cut > 0,
            context: self.context_in(arena).min(most),
            ..Forecast::default()
        }
    }

    /// The kernels of all its programs.
    pub(super) fn sources(&self) -> impl Iterator<Item = Source> {
        let guess = self.guess.iter().flat_map(|guess| &guess.programs);
        self.few.as_flattened().iter().chain([&self.pass]).chain(guess).flat_map(|program| &program.sources).cloned()
    }

    /// Compiles them, on all cores, so that no step has to.
    pub fn compile(&self) -> Result<()> {
        self.lowering.device.compile(&Vec::from_iter(self.sources()))?;
        Ok(())
    }

    /// The arena's bytes for one sequence of `context` tokens, its snapshot, and a pass of `tokens`.
    pub(super) fn room_for(&self, context: usize, tokens: usize) -> usize {
        let [page, block] = self.pass.state;
        // Pages come and go, so not all free room lies together: a pass gets twice its size.
        let pass = self.pass.layout(tokens, 1).1 + Staging::bytes(&self.lowering.layers, tokens)[0];
        (context.div_ceil(PAGE) + 1) * page + 2 * block + 2 * pass
    }

    /// The longest sequence that an arena of this size can hold.
    pub(super) fn context_in(&self, arena: usize) -> usize {
        arena
            .saturating_sub(self.room_for(0, SHORTEST_PASS))
            .checked_div(self.pass.state[0])
            .map_or(usize::MAX, |pages| pages * PAGE)
    }
}
