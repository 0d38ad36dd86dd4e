//! Validates a plugin's graph against the file. Kernels rely on what is established here.

use std::collections::HashSet;

use bytes::Bytes;
use hearth_models::Gguf;
use hearth_plugin::{Attention, Draft, Graph, Id, Op, Weight};
use hearth_quant::{Kv, Matrix, Stack};

use super::{Lookup, Stance, sparse, weights};

pub(super) const MOST_OPS: usize = 1 << 16;
const MOST_EXPERTS: usize = 512;
const MOST_USED: usize = 16;
/// Every snapshot holds whole windows.
pub(super) const WIDEST_WINDOW: usize = 1 << 14;
/// The most tokens that a convolution spans.
const MOST_TAPS: usize = 12;
/// Each costs a copy of a matrix.
const MOST_RUNS: usize = 16;
const WIDEST_REPEAT: usize = 1 << 20;

/// Why a graph cannot run.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub(super) String);

/// A graph whose ops fit each other and the file.
pub struct Checked<'a> {
    pub(super) file: &'a Gguf,
    pub(super) ops: &'a [Op],
    pub(super) widths: Vec<usize>,
    pub(super) context: usize,
    pub(super) draft: Option<&'a Draft>,
    /// For the ops of a draft: its model, and where it runs.
    pub(super) model: Option<&'a Checked<'a>>,
    pub(super) stance: Stance,
    /// The embedding table.
    pub table: Matrix,
    /// Whether its experts may have to come from disk.
    pub(super) paged: bool,
    /// How its plans keep the keys and values of layers that see every token.
    pub kv: Kv,
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}
pub(super) use ensure;

impl<'a> Checked<'a> {
    /// Checks every shape, and that no tensor of the file is left unexplained.
    pub fn new(file: &'a Gguf, graph: &'a Graph) -> Result<Self, Invalid> {
        let Some(Op::Embed { table }) = graph.ops.first() else {
            return Err(Invalid("the graph does not begin with an embedding".into()));
        };
        let table = weights::matrix(file, table).map_err(Invalid)?;
        let (widths, context, draft) = (vec![table.cols], graph.context, graph.draft.as_ref());
        let (ops, model, stance) = (&graph.ops, None, Stance::Advancing);
        let mut checked =
            Checked { file, ops, widths, context, draft, model, stance, table, paged: false, kv: Kv::F16 };
        for (id, op) in graph.ops.iter().enumerate().skip(1) {
            let width = checked.width(op).map_err(|cause| Invalid(format!("op {id} of the graph: {cause}")))?;
            checked.widths.push(width);
        }
        checked.whole(graph).map_err(Invalid)?;
        Ok(checked)
    }

    /// Notes whether `ram` bytes hold its matrices. Tables do not count, since only a few of their rows are read.
    pub fn within(self, ram: usize) -> Self {
        let matrices = self.tensors_of(|op| matches!(op, Op::Linear { .. } | Op::Experts { .. }));
        Checked { paged: matrices.map(|it| it.len()).sum::<usize>() > ram, ..self }
    }

    /// Bytes of the tables that are read by hashes of token ids.
    pub fn table_bytes(&self) -> usize {
        self.tensors_of(|op| matches!(op, Op::LookUp { .. })).map(|table| table.len()).sum()
    }

    /// Starts to read the dense matrices from disk, and then the experts if RAM holds them all.
    pub fn read_ahead(&self) {
        let experts = self.tensors_of(|op| matches!(op, Op::Experts { .. })).filter(|_| !self.paged);
        crate::paging::read_ahead(self.tensors_of(|op| matches!(op, Op::Linear { .. })).chain(experts));
    }

    /// The bytes of some ops' weights, each once.
    fn tensors_of(&self, wanted: fn(&&Op) -> bool) -> impl Iterator<Item = Bytes> {
        let (weights, mut seen) = (self.ops.iter().filter(wanted).flat_map(weights_of), HashSet::new());
        let names = weights.map(|weight| &weight.tensor).filter(move |name| seen.insert(*name));
        names.filter_map(|name| Some(self.file.tensor(name)?.data.clone()))
    }

    /// The places where the model can be cut in two, because a single result crosses: the residual. The last one
    /// is where the head begins.
    pub fn cuts(&self) -> Vec<Id> {
        let mut last_use = vec![0; self.ops.len()];
        for (id, op) in self.ops.iter().enumerate() {
            op.inputs().into_iter().for_each(|input| last_use[input] = id);
        }
        let head = self.ops.iter().rposition(|op| matches!(op, Op::Linear { .. })).unwrap_or(0);
        let (mut cuts, mut reach) = (vec![], 0);
        for (id, op) in self.ops[..head].iter().enumerate().filter(|(_, op)| !matches!(op, Op::Constant { .. })) {
            if reach <= id && !matches!(op, Op::RmsNorm { .. }) {
                cuts.push(id);
            }
            reach = reach.max(last_use[id]);
        }
        cuts
    }

    fn whole(&self, graph: &Graph) -> Result<(), String> {
        ensure!(self.ops.len() <= MOST_OPS, "the graph has {} ops, and the limit is {MOST_OPS}", self.ops.len());
        ensure!(graph.context > 0, "the graph allows no tokens");
        let (logits, tokens) = (self.widths[self.ops.len() - 1], self.table.rows);
        ensure!(logits == tokens, "the graph gives {logits} logits for {tokens} tokens");
        let head = self.cuts().last().map(|&cut| &self.ops[cut + 1..]);
        ensure!(
            head.is_some_and(|ops| ops.iter().all(needs_one_row)),
            "the graph does not end in a head on one token's row"
        );

        let named = self.ops.iter().flat_map(weights_of).map(|weight| &weight.tensor);
        let known: HashSet<&String> = named.chain(&graph.ignored).collect();
        let mut unused = self.file.header().tensors.keys().filter(|name| !known.contains(name));
        match unused.next() {
            Some(name) => Err(format!(
                "the plugin does not use the tensor {name:?} (nor {} more), so its answers would be wrong",
                unused.count()
            )),
            None => Ok(()),
        }
    }

    /// The width of the keys that the model's op `of` keeps, if a draft can attend to them so.
    pub(super) fn recalled_width(&self, of: Id, with: &Attention) -> Result<usize, String> {
        let model = self.model.ok_or("only a draft may read another graph's keys and values")?;
        match model.ops.get(of) {
            Some(Op::Attention { k, with: own, .. })
                if (own.head_size, own.window) == (with.head_size, with.window) =>
            {
                Ok(model.widths[*k])
            }
            _ => Err(format!("the model's op {of} is no attention with that head size and window")),
        }
    }

    /// The width of the op's result.
    pub(super) fn width(&self, op: &Op) -> Result<usize, String> {
        let inputs: Option<Vec<usize>> = op.inputs().iter().map(|&id| self.widths.get(id).copied()).collect();
        let inputs = inputs.ok_or("it reads an op that comes later")?;
        let width = inputs.first().copied().unwrap_or(0);
        let runs = |size: usize| {
            ensure!(size > 0 && width.is_multiple_of(size), "a row of {width} is not made of runs of {size}");
            Ok(width / size)
        };
        let sized = |weight: &Option<Weight>, allowed: &[usize]| {
            let Some(weight) = weight else { return Ok(()) };
            let len = weights::len(self.file, weight)?;
            ensure!(allowed.contains(&len), "{:?} has {len} values, where {} are needed", weight.tensor, allowed[0]);
            Ok(())
        };
        match op {
            Op::Embed { .. } => return Err("only the first op may be an embedding".into()),
            Op::Hidden => return Err("only the second op of a draft may be the hidden state".into()),
            Op::Constant { weight } => return weights::len(self.file, weight),
            Op::Linear { weight, .. } => {
                let Matrix { cols, rows, .. } = weights::matrix(self.file, weight)?;
                ensure!(cols == width, "{:?} takes {cols} values and gets {width}", weight.tensor);
                return Ok(rows);
            }
            Op::RmsNorm { size, weight, .. } => {
                runs(*size)?;
                sized(weight, &[*size, width])?;
            }
            Op::Slice { start, len, period, .. } => {
                let inside = *len > 0 && start.checked_add(*len).is_some_and(|end| end <= *period);
                ensure!(inside, "a run of {period} has no {len} values from {start} on");
                return Ok(runs(*period)? * len);
            }
            Op::Apply { .. } | Op::Scale { .. } | Op::Offset { .. } | Op::Clamp { .. } => {}
            Op::Repeat { count, len, .. } => {
                runs(*len)?;
                ensure!((1..=WIDEST_REPEAT / width).contains(count), "a row of {width} cannot repeat {count} times");
                return Ok(count * width);
            }
            Op::Sum { count, len, .. } => return Ok(runs(count.saturating_mul(*len))? * len),
            Op::Sinkhorn { with, .. } => {
                let fits = with.size <= 8 && with.size * with.size == width && (1..=1000).contains(&with.iterations);
                ensure!(fits, "a row of {width} cannot be balanced by {with:?}");
            }
            Op::GroupedLinear { weight, .. } => {
                let Matrix { cols, rows, .. } = weights::joined(self.file, weight)?;
                let groups = runs(cols)?;
                ensure!(
                    rows.is_multiple_of(groups),
                    "{groups} groups cannot share the {rows} rows of {:?}",
                    weight.tensor
                );
                return Ok(rows);
            }
            Op::LinearEach { weight, .. } => {
                let Matrix { cols, rows, .. } = weights::matrix(self.file, weight)?;
                ensure!(runs(cols)? <= MOST_RUNS, "a row of {width} has more than {MOST_RUNS} runs of {cols}");
                return Ok(runs(cols)? * rows);
            }
            Op::Recall { of, with, .. } => {
                runs(self.recalled_width(*of, with)?)?;
                sized(&with.sinks, &[runs(with.head_size)?])?;
            }
            Op::Pool { with, .. } => return sparse::pool_width(self.file, with, &inputs),
            Op::Select { with, .. } => return sparse::selection_width(with, &inputs, self.context),
            Op::SparseAttention { with, .. } => {
                sparse::check_attention(op, self.ops, &self.widths)?;
                sized(&with.attention.sinks, &[runs(with.attention.head_size)?])?;
            }
            Op::LookUp { .. } | Op::Tally { .. } => return Ok(Lookup::new(self.file, op, self.table.rows)?.width()),
            Op::Add { .. } | Op::Mul { .. } => drop(runs(inputs[1])?),
            Op::Rope { with, .. } => {
                let (pairs, size) = (with.frequencies.len(), with.head_size);
                ensure!(pairs > 0 && 2 * pairs <= size, "a head of {size} cannot turn {pairs} pairs");
                runs(size)?;
                sized(&with.divisors, &[pairs])?;
            }
            Op::Attention { with, .. } => {
                let (heads, size, k, v) = (runs(with.head_size)?, with.head_size, inputs[1], inputs[2]);
                ensure!(size.is_multiple_of(16) && size <= 512, "heads of {size} values are not supported");
                let grouped = k == v && k.is_multiple_of(size) && width.is_multiple_of(k);
                ensure!(grouped, "{heads} heads of {size} do not fit keys of {k} and values of {v}");
                let window = with.window.unwrap_or(1);
                ensure!(
                    (1..=WIDEST_WINDOW).contains(&window),
                    "a window has 1 to {WIDEST_WINDOW} tokens, not {window}"
                );
                sized(&with.sinks, &[heads])?;
            }
            Op::Conv { taps, gap, .. } => {
                let len = weights::len(self.file, taps)?;
                let fits = len.is_multiple_of(width)
                    && (2..=MOST_TAPS).contains(&((len / width - 1) * (gap.min(&MOST_TAPS) + 1) + 1));
                ensure!(fits, "{:?} does not span 2 to {MOST_TAPS} tokens for each of {width} channels", taps.tensor);
            }
            Op::DeltaRule { with, .. } => {
                let (size, heads) = (with.head_size, inputs[4]);
                ensure!([32, 64, 128].contains(&size), "recurrent heads of {size} values are not supported");
                let decays = [heads, heads * size].contains(&inputs[3]);
                let fits = heads.is_multiple_of(runs(size)?) && inputs[1..3] == [width, heads * size] && decays;
                ensure!(fits, "q, k, v, decay and beta of widths {inputs:?} do not fit heads of {size}");
                return Ok(inputs[2]);
            }
            Op::Experts { with, .. } => {
                let shape = |weight| weights::stack(self.file, weight).map(|s: Stack| [s.cols, s.rows, s.count]);
                let shapes = [shape(&with.gate)?, shape(&with.up)?, shape(&with.down)?];
                let (hidden, count, used) = (shapes[0][1], inputs[1], with.used);
                let needed = [[width, hidden, count], [width, hidden, count], [hidden, width, count]];
                ensure!(shapes == needed, "gate, up and down have the shapes {shapes:?} and need {needed:?}");
                for (bias, rows) in with.biases.iter().flat_map(|biases| biases.iter().zip([hidden, hidden, width])) {
                    sized(&Some(bias.clone()), &[rows * count])?;
                }
                sized(&with.scales, &[count])?;
                ensure!(with.limit.is_none_or(|limit| limit > 0.0), "the experts' limit is not above zero");
                ensure!(inputs[2] == count, "{count} experts have {} weights", inputs[2]);
                let allowed = count <= MOST_EXPERTS && (1..=count.min(MOST_USED)).contains(&used);
                ensure!(allowed, "it uses {used} of {count} experts; the limits are {MOST_USED} and {MOST_EXPERTS}");
            }
        }
        Ok(width)
    }
}

/// Whether an op can be part of a head, which knows nothing of a token but its row.
pub(super) fn needs_one_row(op: &Op) -> bool {
    op.state().is_none() && !matches!(op, Op::Rope { .. } | Op::Experts { .. } | Op::Tally { .. } | Op::Recall { .. })
}

fn weights_of(op: &Op) -> Vec<&Weight> {
    match op {
        Op::Embed { table: weight } | Op::Constant { weight } | Op::Linear { weight, .. } => vec![weight],
        Op::Conv { taps: weight, .. } | Op::LinearEach { weight, .. } => vec![weight],
        Op::RmsNorm { weight, .. } => weight.iter().collect(),
        Op::Rope { with, .. } => with.divisors.iter().collect(),
        Op::Attention { with, .. } | Op::Recall { with, .. } => with.sinks.iter().collect(),
        Op::Experts { with, .. } => {
            let biases = with.biases.as_deref().into_iter().flatten();
            [&with.gate, &with.up, &with.down].into_iter().chain(biases).chain(&with.scales).collect()
        }
        Op::Hidden => vec![],
        Op::Slice { .. } | Op::Apply { .. } | Op::Scale { .. } | Op::Add { .. } | Op::Mul { .. } => vec![],
        Op::Offset { .. } | Op::Clamp { .. } | Op::Repeat { .. } | Op::Sum { .. } | Op::Sinkhorn { .. } => vec![],
        Op::GroupedLinear { weight, .. } | Op::LookUp { table: weight, .. } | Op::Tally { table: weight, .. } => {
            vec![weight]
        }
        Op::Pool { with, .. } => with.bias.iter().collect(),
        Op::SparseAttention { with, .. } => with.attention.sinks.iter().collect(),
        Op::DeltaRule { .. } | Op::Select { .. } => vec![],
    }
}
