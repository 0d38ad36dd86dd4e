//! A loaded model: runs steps, and makes the state that they work on.

use hearth_models::Gguf;
use hearth_plugin::Graph;
use hearth_quant::Matrix;
use xxhash_rust::xxh3::xxh3_64;

use crate::cpu::Segment;
use crate::logits::{Logits, RUN, maximum};
use crate::machine::Machine;
use crate::plan::{Checked, Invalid};
use crate::state::{Kind, Part, Region};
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
pub type Result<T> = std::result::Result<T, Error>;

/// How to run one model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunnerOptions {
    /// The longest sequence, where less than the model allows.
    pub context: Option<usize>,
}

/// A loaded model.
pub struct Runner {
    table: Matrix,
    context: usize,
    body: Segment,
    head: Segment,
    dense_bytes: usize,
    embedded: Vec<f32>,
    maxima: Vec<f32>,
}

impl Runner {
    /// Validates the graph, plans it and places it.
    pub fn load(machine: &Machine, file: &Gguf, graph: &Graph, options: &RunnerOptions) -> Result<Runner> {
        let checked = Checked::new(file, graph)?;
        let last = checked.cuts().pop().expect("a checked graph has a head");
        let (body, head) = (checked.plan(0, Some(last))?, checked.plan(last, None)?);
        Ok(Runner {
            context: options.context.map_or(graph.context, |limit| limit.min(graph.context)),
            dense_bytes: body.dense_bytes() + head.dense_bytes(),
            body: Segment::new(body, machine.pool.clone()),
            head: Segment::new(head, machine.pool.clone()),
            table: checked.table,
            embedded: vec![],
            maxima: vec![],
        })
    }

    /// Runs one step.
    ///
    /// # Panics
    /// If a token is not in the vocabulary, or a part lacks pages.
    pub fn run(&mut self, parts: &mut [Part]) -> Result<Logits<'_>> {
        let (width, vocabulary) = (self.table.cols, self.table.rows);
        self.embedded.resize(parts.iter().map(|part| part.tokens.len() * width).sum(), 0.0);
        for (&token, row) in parts.iter().flat_map(|part| part.tokens).zip(self.embedded.chunks_mut(width)) {
            self.table.format.decode(self.table.row(token as usize), row);
        }
        let rows = self.body.run(parts, &self.embedded);
        let wanted: Vec<f32> = Part::output_rows(parts).flat_map(|row| &rows[row * width..][..width]).copied().collect();
        let values = if wanted.is_empty() { &[] } else { self.head.run(&mut [], &wanted) };
        self.maxima.clear();
        self.maxima.extend(values.chunks(vocabulary).flat_map(|row| row.chunks(RUN)).map(maximum));
        Ok(Logits { vocabulary, values, maxima: &self.maxima })
    }

    /// New state. A block starts as that of an empty sequence.
    pub fn alloc(&mut self, kind: Kind) -> Result<Region> {
        Ok(Region::new(self.bytes(kind))?)
    }

    /// Copies state of one kind, without leaving the card.
    pub fn copy(&mut self, from: &Region, to: &mut Region) -> Result<()> {
        // SAFETY: `to` is borrowed exclusively, and no step can write to `from` while this runner is.
        unsafe { (*to.host()).copy_from_slice(&*from.host()) };
        Ok(())
    }

    /// The size of saved state.
    pub fn bytes(&self, kind: Kind) -> usize {
        match kind {
            Kind::Page => self.body.page_bytes(),
            Kind::Block => self.body.block_bytes(),
        }
    }

    /// Saved state fits only a runner of the same model and layout.
    pub fn layout(&self) -> u64 {
        xxh3_64(bytemuck::cast_slice(&[STATE_VERSION, self.bytes(Kind::Page), self.bytes(Kind::Block)]))
    }

    /// The most tokens that a step can take now.
    pub fn max_tokens(&self) -> usize {
        CPU_PASS
    }

    /// Whether state on the card displaces experts, so that idle state should leave it.
    pub fn crowded(&self) -> bool {
        false
    }

    /// Whether any of the model is on a card.
    pub fn on_card(&self) -> bool {
        false
    }

    /// The number of tokens that the model knows.
    pub fn vocabulary(&self) -> usize {
        self.table.rows
    }

    /// The longest sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Where the model is, and how its expert cache does.
    pub fn status(&self) -> Placement {
        Placement { cpu_dense_bytes: self.dense_bytes, card: None }
    }

    /// How much each expert has been used, to be saved. Empty where there is no expert cache.
    pub fn uses(&self) -> Vec<f32> {
        vec![]
    }

    /// Restores [`Runner::uses`]. Counts of another length are ignored.
    pub fn set_uses(&mut self, _uses: &[f32]) {}
}
