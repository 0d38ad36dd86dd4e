//! A loaded model: runs steps, and makes the state that they work on.

use hearth_models::Gguf;
use hearth_plugin::Graph;
use hearth_quant::{Kv, Matrix};
use xxhash_rust::xxh3::xxh3_64;

use crate::cpu::{Guesser, Segment};
use crate::forecast::Forecast;
use crate::gpu;
use crate::logits::{Logits, RUN, Shortlist, maximum};
use crate::machine::Machine;
use crate::plan::{Checked, Cost, Drafting, Invalid, Plan, Stance};
use crate::state::{Kind, PAGE, Part, Region};
use crate::status::Placement;

/// The most tokens that take the path for writing. A larger step is a reading pass.
pub const FEW: usize = 8;

/// Tokens in a pass on the CPU: enough that each expert gets dozens, and its buffers stay near 200 MB.
const CPU_PASS: usize = 2048;

/// Changes whenever the bytes of saved state change their meaning.
const STATE_VERSION: usize = 1;

/// Why a model cannot load or a step cannot run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The plugin's graph does not fit the file.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// The card has no room. Dropping some state makes room.
    #[error("the GPU's memory budget is used up")]
    Full,
    /// The system gave no more RAM.
    #[error("out of RAM: {0}")]
    Ram(#[from] std::io::Error),
    /// The card cannot run this model.
    #[error("{0}")]
    Unfit(String),
    /// The card failed, and only a new process can use it again.
    #[error("the GPU failed: {0}")]
    Lost(String),
}

/// The result of loading or running.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How to run one model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunnerOptions {
    /// The longest sequence, where less than the model allows.
    pub context: Option<usize>,
    /// How layers that attend to every token keep their keys and values.
    pub kv: Kv,
}

/// A loaded model. The CPU runs its first layers, which may be none or all, and the card the others.
pub struct Runner {
    table: Matrix,
    context: usize,
    first_layers: Option<Segment>,
    rest: Rest,
    cpu_dense_bytes: usize,
    embedded: Vec<f32>,
    forecast: Forecast,
    repeatable: bool,
    /// Only where there is a draft block.
    chain: Option<Chain>,
}

/// The guesses that are being made.
struct Chain {
    /// The block's incoming row.
    row: Vec<f32>,
    stance: Stance,
    /// The position of the token before the first guess.
    start: usize,
}

enum Rest {
    /// The head alone, the maxima of its logits, and the draft block.
    Cpu(Box<Segment>, Vec<f32>, Option<Box<Guesser>>),
    Card(Box<gpu::Model>),
}

impl Runner {
    /// Validates the graph, plans it and places it. A card that cannot take the model is passed over with a warning.
    pub fn load(machine: &Machine, file: &Gguf, graph: &Graph, options: &RunnerOptions) -> Result<Runner> {
        let (ram, card) = (machine.ram(), machine.card());
        // On unified memory, RAM under what the card holds would be a second copy, so it counts as scarce.
        let unified = card.iter().flatten().any(|card| card.options.unified_memory);
        let mut checked = Checked::new(file, graph)?.within(if unified { 0 } else { ram });
        checked.kv = options.kv;
        checked.read_ahead();
        let mut context = options.context.map_or(graph.context, |limit| limit.min(graph.context));
        let mut stance = None;
        let on_card = card.and_then(|card| {
            let Some(card) = card else { return Ok(None) };
            let available = card.available()?;
            let placed = gpu::Placed::fitting(&card, &checked, available, context, options.context)?;
            placed.compile()?;
            stance = placed.stance;
            let (cut, forecast) = (placed.cut, placed.forecast(&card, available, context));
            let model =
                gpu::Model::load(&card, machine.pool(true), Some(file), placed, checked.table.rows, &mut context)?;
            Ok(Some(((cut, model), forecast)))
        });
        let (on_card, forecast) = unless_unfit(on_card)?.unzip();
        let forecast = Forecast { context, ..forecast.unwrap_or(on_the_cpu(context)).with_host(file, &checked, ram) };

        let mut cpu_dense_bytes = 0;
        let mut on_cpu = |plan: Plan| {
            cpu_dense_bytes += plan.dense_bytes();
            Segment::new(plan, machine.pool(false).clone())
        };
        let (first_layers, rest) = match on_card {
            Some((0, model)) => (None, Rest::Card(Box::new(model))),
            Some((cut, model)) => (Some(on_cpu(checked.plan(0, Some(cut))?)), Rest::Card(Box::new(model))),
            None => {
                let last = checked.cuts().pop().expect("a checked graph has a head");
                let (body, guess) = checked.drafting().map(|Drafting { body, guess }| (body, guess)).unzip();
                let body = on_cpu(body.map_or_else(|| checked.plan(0, Some(last)), Ok)?);
                stance = guess.as_ref().map(|guess| guess.stance);
                let guesser = guess.map(|guess| Box::new(Guesser::new(guess, &body)));
                (Some(body), Rest::Cpu(Box::new(on_cpu(checked.plan(last, None)?)), vec![], guesser))
            }
        };
        let chain = stance.map(|stance| Chain { row: vec![0.0; checked.draft_width()], stance, start: 0 });
        Ok(Runner {
            table: checked.table,
            context,
            first_layers,
            rest,
            cpu_dense_bytes,
            embedded: vec![],
            forecast,
            chain,
            repeatable: machine.options.gpu.fixed_placement,
        })
    }

    /// What [`Runner::load`] would put where if no other model were loaded. It compiles and allocates nothing.
    pub fn forecast(machine: &Machine, file: &Gguf, graph: &Graph, options: &RunnerOptions) -> Result<Forecast> {
        let ram = machine.ram();
        let mut checked = Checked::new(file, graph)?.within(ram);
        checked.kv = options.kv;
        let context = options.context.map_or(graph.context, |limit| limit.min(graph.context));
        let on_card = machine.card().and_then(|card| {
            let Some(card) = card else { return Ok(None) };
            let placed = gpu::Placed::fitting(&card, &checked, card.capacity(), context, options.context)?;
            Ok(Some(placed.forecast(&card, card.capacity(), context)))
        });
        Ok(unless_unfit(on_card)?.unwrap_or(on_the_cpu(context)).with_host(file, &checked, ram))
    }

    /// What went where.
    pub fn placed(&self) -> &Forecast {
        &self.forecast
    }

    fn card(&self) -> Option<&gpu::Model> {
        if let Rest::Card(model) = &self.rest { Some(model) } else { None }
    }

    fn card_mut(&mut self) -> Option<&mut gpu::Model> {
        if let Rest::Card(model) = &mut self.rest { Some(model) } else { None }
    }

    /// Runs one step. After an error the parts' state is of no further use.
    ///
    /// # Panics
    /// If a token is not in the vocabulary, or a part lacks pages.
    pub fn run(&mut self, parts: &mut [Part]) -> Result<Logits<'_>> {
        assert!(
            parts.iter().all(|part| part.start + part.tokens.len() <= part.pages.len() * PAGE)
                || self.bytes(Kind::Page) == 0
        );
        let (table, tokens) =
            (&self.table, Vec::from_iter(parts.iter().flat_map(|part| part.tokens).map(|&id| id as usize)));
        assert!(tokens.len() <= FEW || parts.iter().all(|part| !part.tentative), "a pass cannot be undone");
        let rows = self.first_layers.as_mut().map(|layers| {
            self.embedded.resize(tokens.len() * table.cols, 0.0);
            for (&token, row) in tokens.iter().zip(self.embedded.chunks_mut(table.cols)) {
                table.format.decode(table.row(token), row);
            }
            layers.run(parts, &self.embedded)
        });
        let row =
            |index: usize| rows.map(|rows| &rows[index * (rows.len() / tokens.len())..][..rows.len() / tokens.len()]);
        match &mut self.rest {
            Rest::Card(model) => {
                model.run(parts, &|index| row(index).map_or_else(|| table.row(tokens[index]), bytemuck::cast_slice))
            }
            Rest::Cpu(head, maxima, _) => {
                let wanted: Vec<f32> = Part::output_rows(parts).filter_map(row).flatten().copied().collect();
                let values = if wanted.is_empty() { &[] } else { head.run(&mut [], &wanted) };
                maxima.clear();
                maxima.extend(values.chunks(table.rows).flat_map(|row| row.chunks(RUN)).map(maximum));
                Ok(Logits { vocabulary: table.rows, values, maxima })
            }
        }
    }

    /// Whether parts may be tentative. They may not where replies must repeat bit for bit: a token's last bits depend on
    /// how many share its step, and that on measured times.
    pub fn can_guess(&self) -> bool {
        !self.repeatable
    }

    /// Whether the model's own draft block is loaded.
    pub fn has_draft_block(&self) -> bool {
        self.chain.is_some()
    }

    /// The draft block's candidates for what follows the part's one token. That is the sequence's next, or if `chained` a
    /// guess that follows the token of the call before. The state stays as it is, but for rows that a step will write.
    ///
    /// # Panics
    /// If there is no draft block, or the part lacks a page or an earlier token.
    pub fn guess(&mut self, part: &mut Part, chained: bool) -> Result<Shortlist<'_>> {
        assert!(part.tokens.len() == 1 && (1..part.pages.len() * PAGE).contains(&part.start));
        let (table, Chain { row, stance, start }) = (&self.table, self.chain.as_mut().expect("it has a draft block"));
        *start = if chained { *start } else { part.start };
        let part = &mut Part { start: stance.position(*start, part.start), block: part.block, ..*part };
        table.format.decode(table.row(part.tokens[0] as usize), &mut row[..table.cols]);
        match &mut self.rest {
            Rest::Card(model) => model.guess(part, row, chained),
            Rest::Cpu(_, _, guesser) => {
                let logits = guesser.as_mut().expect("it has a draft block").guess(part, row, chained);
                Ok(Shortlist { logits, tokens: None })
            }
        }
    }

    /// Completes a step that had tentative parts. `parts` are those again, in order and no longer tentative, each cut
    /// to the tokens that stand. Their state is then as if they had never had the others.
    pub fn keep(&mut self, parts: &mut [Part]) -> Result<()> {
        self.first_layers.iter_mut().for_each(|layers| layers.keep(parts));
        self.card_mut().map_or(Ok(()), |model| model.keep(parts))
    }

    /// Runs one step, and gives the seconds of each piece of work in it.
    pub fn profile(&mut self, parts: &mut [Part]) -> Result<Vec<(Cost, f64)>> {
        self.first_layers.iter_mut().for_each(|layers| layers.timings = Some(vec![]));
        match &mut self.rest {
            Rest::Cpu(head, ..) => head.timings = Some(vec![]),
            Rest::Card(model) => model.start_timing()?,
        }
        let outcome = self.run(parts).map(drop);
        let mut timings = self.first_layers.as_mut().and_then(|layers| layers.timings.take()).unwrap_or_default();
        match &mut self.rest {
            Rest::Cpu(head, ..) => {
                let of_head = |(cost, seconds)| (Cost { kind: Cost::HEAD, ..cost }, seconds);
                timings.extend(head.timings.take().into_iter().flatten().map(of_head));
            }
            Rest::Card(model) => timings.extend(model.timings()?),
        }
        outcome.map(|()| timings)
    }

    /// Measures the bytes a second that the card's memory moves.
    pub fn card_bandwidth(&mut self) -> Result<Option<f64>> {
        self.card_mut().map(gpu::Model::bandwidth).transpose()
    }

    /// New state. A block starts as that of an empty sequence.
    pub fn alloc(&mut self, kind: Kind) -> Result<Region> {
        let card = self.card_mut().map(|model| model.alloc(kind)).transpose()?;
        Ok(Region::new(self.host_bytes(kind), card)?)
    }

    /// Copies state of one kind, without leaving the card.
    pub fn copy(&mut self, from: &Region, to: &mut Region) -> Result<()> {
        // SAFETY: `to` is borrowed exclusively, and no step can write to `from` while this runner is.
        unsafe { (*to.host()).copy_from_slice(&*from.host()) };
        match (self.card(), &from.card, &to.card) {
            (Some(model), Some(from), Some(to)) => model.copy(from, to),
            _ => Ok(()),
        }
    }

    fn host_bytes(&self, kind: Kind) -> usize {
        let layers = self.first_layers.as_ref();
        match kind {
            Kind::Page => layers.map_or(0, Segment::page_bytes),
            Kind::Block => layers.map_or(0, Segment::block_bytes) + self.card().map_or(0, gpu::Model::host_block_bytes),
        }
    }

    /// The size of saved state.
    pub fn bytes(&self, kind: Kind) -> usize {
        self.host_bytes(kind) + self.card().map_or(0, |model| model.bytes(kind))
    }

    /// Saved state fits only a runner of the same model and layout. Each [`Kv`] has pages of another size.
    pub fn layout(&self) -> u64 {
        let sizes = [Kind::Page, Kind::Block].map(|kind| [STATE_VERSION, self.host_bytes(kind), self.bytes(kind)]);
        xxh3_64(bytemuck::cast_slice(&sizes))
    }

    /// The most tokens that a step can take now.
    pub fn max_tokens(&self) -> usize {
        let on_cpu = if self.first_layers.is_some() { CPU_PASS } else { usize::MAX };
        self.card().map_or(on_cpu, |model| model.max_tokens().min(on_cpu))
    }

    /// Uses a few idle milliseconds to fill the expert cache. Returns whether there is more to do.
    pub fn tidy(&mut self) -> Result<bool> {
        self.card_mut().map_or(Ok(false), gpu::Model::tidy)
    }

    /// Whether state on the card displaces experts, so that idle state should leave it.
    pub fn crowded(&self) -> bool {
        self.card().is_some_and(gpu::Model::crowded)
    }

    /// Whether any of the model is on a card.
    pub fn on_card(&self) -> bool {
        self.card().is_some()
    }

    /// The number of tokens that the model knows.
    pub fn vocabulary(&self) -> usize {
        self.table.rows
    }

    /// The longest sequence: the model's own limit, the user's, or what the card has room for.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Where the model is, and how its expert cache does.
    pub fn status(&self) -> Placement {
        Placement { cpu_dense_bytes: self.cpu_dense_bytes, card: self.card().map(gpu::Model::status) }
    }

    /// How much each expert has been used, to be saved. Empty where there is no expert cache.
    pub fn uses(&self) -> Vec<f32> {
        self.card().map_or(vec![], gpu::Model::uses)
    }

    /// Restores [`Runner::uses`]. Counts of another length are ignored.
    pub fn set_uses(&mut self, uses: &[f32]) {
        if let Some(model) = self.card_mut() {
            model.set_uses(uses);
        }
    }
}

/// Passes over a card that cannot take the model.
fn unless_unfit<T>(on_card: Result<Option<T>>) -> Result<Option<T>> {
    on_card.or_else(|error| match error {
        Error::Unfit(cause) => {
            log::warn!("the GPU is not used: {cause}");
            Ok(None)
        }
        error => Err(error),
    })
}

fn on_the_cpu(context: usize) -> Forecast {
    Forecast { cpu_layers: true, context, ..Forecast::default() }
}
