//! Turns a plan into launches. Products and experts differ between writing and reading and have modules of their own.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use hearth_gpu::attention::{Attention, Call, Shape};
use hearth_gpu::{Columns, Conv, ConvInputs, ConvShape, DeltaInputs, DeltaRule, Device, Epilogue, Launch, Source};

use super::cache::Layer;
use super::code::Code;
use super::dense::Dense;
use super::frame::{Frame, Fused, Operand};
use super::lower_experts::aside;
use super::pass::PassExperts;
use crate::plan::{self, Bounds, Buffer, Cost, End, Expr, Lookup, Plan, Role, Step, View};
use crate::runner::Result;

/// As in `row.cuh`.
pub const ROW_THREADS: usize = 256;
const LARGEST_HALF: f32 = 65504.0;

/// The steps that a program is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Up to this many tokens share each read of the weights, and kernels overlap.
    Few(usize),
    /// The same for a head, which hands the host its logits.
    Head(usize),
    /// A draft block's head for one token, which hands the host a shortlist.
    Shortlist,
    /// Many tokens, on matrix units.
    Pass,
}

impl Mode {
    /// The tokens that share a read of the weights, unless it is a pass.
    fn together(self) -> Option<usize> {
        match self {
            Mode::Few(tokens) | Mode::Head(tokens) => Some(tokens),
            Mode::Shortlist => Some(1),
            Mode::Pass => None,
        }
    }
}

/// Queues some work for a step.
type Queue = Box<dyn Fn(&Frame) -> Result<()>>;

pub enum Task {
    /// Needs nothing of the host.
    Launch(Queue),
    /// The kernel before has posted a few tokens' misses.
    Posted,
    /// The next kernel needs the CPU's share of this expert layer.
    Answer(usize),
    /// The experts of a pass.
    Experts(Box<PassExperts>),
}

impl Task {
    /// Whether it is the card's work, and not a mark for the host.
    pub fn is_work(&self) -> bool {
        !matches!(self, Task::Posted | Task::Answer(_))
    }

    /// Queues it with no help from the host: misses are left to whoever listens for their flags.
    pub fn queue(&self, frame: &Frame) -> Result<()> {
        match self {
            Task::Launch(launch) => launch(frame),
            Task::Posted | Task::Answer(_) => Ok(()),
            Task::Experts(_) => unreachable!("a pass runs its experts itself"),
        }
    }
}

/// A buffer's bytes for some tokens in some parts.
type Size = Box<dyn Fn(usize, usize) -> usize>;

/// A plan as the card runs it.
pub struct Program {
    /// Each with its step's kind. A step's first task bears all its cost.
    pub tasks: Vec<(Task, Cost)>,
    /// What has to run before the first step, once the weights are on the card.
    pub once: Vec<Queue>,
    /// Its kernels, apart from attention's.
    pub sources: HashSet<Source>,
    pub input: Buffer,
    pub output: Buffer,
    /// Bytes in an outgoing row.
    pub output_bytes: usize,
    /// For each buffer, the steps that need it and its size.
    lives: Vec<RangeInclusive<usize>>,
    sizes: Vec<Size>,
    /// Bytes of a page and of a block.
    pub state: [usize; 2],
    /// Where each step's state begins in those.
    pub starts: Vec<[usize; 2]>,
    /// What the host has to look up for it.
    pub lookups: Vec<Lookup>,
    /// The tasks that run again on the tokens of a tentative part that stand.
    pub redone: Vec<usize>,
}

impl Program {
    /// Each buffer's offset, and the bytes of all.
    pub fn layout(&self, tokens: usize, parts: usize) -> (Vec<usize>, usize) {
        let sizes: Vec<usize> = self.sizes.iter().map(|size| size(tokens, parts).next_multiple_of(256)).collect();
        plan::pack(&self.lives, &sizes)
    }
}

/// What the programs of one model have in common.
pub struct Lowering<'a> {
    pub device: &'a Device,
    pub dense: Dense,
    /// The layers that have experts.
    pub layers: Vec<Layer>,
    attentions: HashMap<Shape, Arc<Attention>>,
}

impl<'a> Lowering<'a> {
    pub fn new(device: &'a Device, plans: &[&Plan]) -> Self {
        let mut dense = Dense::default();
        let layers = Layer::all_of(plans, &mut dense);
        Lowering { device, dense, layers, attentions: HashMap::new() }
    }

    pub fn program(&mut self, plan: &Plan, mode: Mode) -> Result<Program> {
        self.program_after(plan, mode, 0, &[])
    }

    /// For a plan that follows this many layers of experts, and whose steps have their state at these `starts`.
    pub fn program_after(&mut self, plan: &Plan, mode: Mode, layer: usize, starts: &[[usize; 2]]) -> Result<Program> {
        let sizes = plan.widths.iter().map(|&width| Box::new(move |tokens, _| 4 * width * tokens) as Size).collect();
        let (input, output) = (plan.input, plan.output);
        let lives = if mode == Mode::Pass { plan.lives() } else { plan.tentative_lives() };
        let program = Program {
            tasks: vec![],
            once: vec![],
            sources: HashSet::new(),
            input,
            output,
            output_bytes: 4 * plan.widths[output],
            lives,
            sizes,
            state: [0; 2],
            starts: vec![],
            lookups: vec![],
            redone: vec![],
        };
        let (cost, bounds) = Default::default();
        let mut writer = Writer { all: self, plan, mode, program, step: 0, layer, spread: false, cost, bounds };
        for (index, step) in plan.steps.iter().enumerate() {
            // A step that runs inside the next one has its cost counted there.
            let (own, carried) = (step.cost(), writer.cost);
            (writer.step, writer.cost) = (index, Cost { bytes: own.bytes + carried.bytes, ..own });
            writer.program.state = starts.get(index).copied().unwrap_or(writer.program.state);
            writer.program.starts.push(writer.program.state);
            if mode == Mode::Shortlist && index + 1 == plan.steps.len() {
                writer.shortlist(step)?;
            } else if mode == Mode::Pass || aside(step, plan.steps.get(index + 1)).is_none() {
                writer.add(step)?;
            }
        }
        if let Mode::Head(_) = mode {
            writer.publish();
        }
        Ok(writer.program)
    }
}

/// Writes one program.
pub struct Writer<'a, 'd> {
    pub all: &'a mut Lowering<'d>,
    pub plan: &'a Plan,
    pub mode: Mode,
    pub program: Program,
    /// The step being written, and the index of the next layer with experts.
    pub step: usize,
    pub layer: usize,
    /// Whether the last launch has one block on each multiprocessor.
    pub spread: bool,
    cost: Cost,
    bounds: OnceCell<Bounds>,
}

impl Writer<'_, '_> {
    fn add(&mut self, step: &Step) -> Result<()> {
        let (tasks, buffers) = (self.program.tasks.len(), self.program.lives.len());
        match (step, self.mode.together()) {
            (Step::Store { value, out }, _) if self.row_blocks(value) > 1 => self.store_shared(value, *out),
            (Step::Pool(step), _) => self.pool(step),
            (Step::Select(step), _) => self.select(step)?,
            (Step::Sparse(step), _) => self.sparse(step)?,
            (Step::Lookup { lookup, out }, _) => self.look_up(lookup, *out),
            (Step::Store { value, out }, _) => self.store(value, "float", Operand::Buffer(*out)),
            (Step::Products { x, products }, Some(tokens)) => self.few_products(x, products, tokens)?,
            (Step::Products { x, products }, None) => self.pass_products(x, products)?,
            (Step::Attention(step), _) => self.attention(step)?,
            (Step::Conv(step), _) => self.conv(step)?,
            (Step::DeltaRule(step), _) => self.delta_rule(step)?,
            (Step::Experts(step), Some(tokens)) => self.few_experts(step, tokens)?,
            (Step::Experts(step), None) => self.pass_experts(step)?,
        }
        if step.is_redone() && self.mode != Mode::Pass {
            self.program.redone.extend(tasks..self.program.tasks.len());
            self.program.lives[buffers..].iter_mut().for_each(|life| *life = *life.start()..=usize::MAX);
        }
        self.layer += usize::from(matches!(step, Step::Experts(_)));
        Ok(())
    }

    pub fn dependent(&self) -> bool {
        self.mode != Mode::Pass
    }

    pub fn code(&mut self) -> Code<'_> {
        let dependent = self.dependent();
        Code::new(&mut self.all.dense, &self.plan.widths, dependent)
    }

    pub fn fused(&mut self, (source, operands): (Source, Vec<Operand>)) -> Fused {
        self.needs(std::slice::from_ref(&source));
        Fused::new(source, operands)
    }

    pub fn needs(&mut self, sources: &[Source]) {
        self.program.sources.extend(sources.iter().cloned());
    }

    pub fn push(&mut self, launch: impl Fn(&Frame) -> Result<()> + 'static) {
        self.insert(Task::Launch(Box::new(launch)));
    }

    pub fn insert(&mut self, task: Task) {
        self.spread &= !task.is_work();
        self.program.tasks.push((task, self.cost));
        self.cost = Cost::none(self.cost.kind);
    }

    /// A buffer for this step alone. For a few tokens the step before may run inside it.
    pub fn temporary(&mut self, size: impl Fn(usize, usize) -> usize + 'static) -> Operand {
        self.program.lives.push(self.step.saturating_sub(self.dependent().into())..=self.step);
        self.program.sizes.push(Box::new(size));
        Operand::Buffer(self.program.sizes.len() - 1)
    }

    /// The offset of `bytes` more bytes in a page (0) or a block (1).
    pub fn state(&mut self, kind: usize, bytes: usize) -> usize {
        let offset = self.program.state[kind];
        self.program.state[kind] += bytes.next_multiple_of(256);
        offset
    }

    pub fn columns(&self, view: View) -> Columns {
        Columns { start: view.start, stride: self.plan.widths[view.buffer] }
    }

    /// A kernel that stores `value` as rows of a C type, with a block for each token.
    pub fn store_kernel(&mut self, value: &Expr, kind: &str, out: Operand) -> Fused {
        let mut code = self.code();
        let body = format!("store_rows({}, ({kind}*){});", code.row(value), code.argument(out));
        let kernel = code.kernel("store", "row.cuh", &ROW_THREADS.to_string(), &body);
        self.fused(kernel)
    }

    fn store(&mut self, value: &Expr, kind: &str, out: Operand) {
        let kernel = self.store_kernel(value, kind, out);
        self.push_rows(kernel, 1);
    }

    /// Stores `value` as f16, for the matrix units. Where it may be too large, each row has a unit, which is given too.
    pub fn halves_in_units(&mut self, value: &Expr) -> (Operand, Option<Operand>) {
        let bytes = 2 * value.width;
        let out = self.temporary(move |tokens, _| bytes * tokens);
        if self.bounds.get_or_init(|| self.plan.bounds()).of(value) <= LARGEST_HALF {
            self.store(value, "u16", out);
            return (out, None);
        }
        let units = self.temporary(|tokens, _| 4 * tokens);
        let mut code = self.code();
        let (row, [to, to_units]) = (code.row(value), [out, units].map(|operand| code.argument(operand)));
        let body = format!("store_in_units({row}, (u16*){to}, (float*){to_units});");
        let kernel = code.kernel("store", "row_units.cuh", &ROW_THREADS.to_string(), &body);
        let kernel = self.fused(kernel);
        self.push_rows(kernel, 1);
        (out, Some(units))
    }

    pub fn push_rows(&mut self, kernel: Fused, rows: usize) {
        let dependent = self.dependent();
        self.push(move |frame| {
            kernel.launch(frame, Launch { dependent, ..Launch::new([frame.tokens, rows, 1], ROW_THREADS) }, 0)
        });
    }

    /// `units` has a factor on each token's results.
    pub fn epilogue(&mut self, end: &End, units: Option<Operand>) -> (Epilogue, Vec<Operand>) {
        let mut code = self.code();
        let unit =
            units.map_or_else(String::new, |units| format!(" * load_settled<1>({}, token)[0]", code.argument(units)));
        let body = format!("{}(token, column, result{unit});", code.end(end));
        let (header, operands) = code.finish();
        (Epilogue { header, parameters: "Args a".into(), body }, operands)
    }

    fn attention(&mut self, step: &plan::Attention) -> Result<()> {
        let plan::Attention { head_size: size, scale, window, kv, out, .. } = *step;
        let shape = Shape { heads: step.q.width / size, kv_heads: step.k.width / size, size, window, kv };
        if !self.all.attentions.contains_key(&shape) {
            self.all.attentions.insert(shape, Arc::new(Attention::new(self.all.device.info(), shape)?));
        }
        let attention = self.all.attentions[&shape].clone();
        let kept = shape.kept();
        let layer_offset = self.state(window.is_some().into(), kept.bytes());
        let q = self.temporary(move |tokens, _| 2 * shape.heads * size * tokens);
        let sizer = attention.clone();
        let scratch = self.temporary(move |tokens, _| sizer.scratch_bytes(tokens));

        let mut code = self.code();
        let mut body = format!("if (blockIdx.y == 0) store_rows({}, (u16*){});", code.row(&step.q), code.argument(q));
        let (parts, tokens) = (code.argument(Operand::Parts), code.argument(Operand::Tokens));
        let (offset, spill) = (code.argument(Operand::Value(layer_offset as u64)), code.argument(scratch));
        let (header, append) = match kv {
            hearth_quant::Kv::F16 => ("row.cuh", "append_rows"),
            hearth_quant::Kv::Q8 => ("row_packed.cuh", "append_packed"),
        };
        let rows = if step.role == Role::Recall { &[][..] } else { &[&step.k, &step.v] };
        for (index, value) in rows.iter().enumerate() {
            body += &format!(
                "\nif (blockIdx.y == {}) {append}<{size}, {}>({}, (const Part*){parts}, (const Token*){tokens}, \
                 {kept}{{{offset}, {spill}}});",
                index + 1,
                index * shape.kv_heads,
                code.row(value)
            );
        }
        let kernel = code.kernel("attention_inputs", header, &ROW_THREADS.to_string(), &body);
        let kernel = self.fused(kernel);
        self.push_rows(kernel, 1 + rows.len());
        if step.role == Role::Append {
            return Ok(());
        }
        self.needs(attention.sources());

        let sinks = step.sinks.as_ref().map(|sinks| self.all.dense.place_vector(sinks));
        let pass = !self.dependent();
        self.push(move |frame| {
            let call = Call {
                parts: frame.parts(),
                longest: pass.then_some(frame.bases.longest),
                layer_offset,
                q: frame.get(q),
                out: frame.buffers[out],
                scratch: frame.get(scratch),
                scale,
                sinks: sinks.map(|sinks| frame.get(sinks)),
            };
            Ok(attention.launch(frame.stream, &call)?)
        });
        Ok(())
    }

    fn conv(&mut self, step: &plan::Conv) -> Result<()> {
        let (x, dependent) = (step.x, self.dependent());
        let shape = ConvShape { channels: x.width, taps: step.taps.len() / x.width, x: self.columns(x) };
        let (epilogue, operands) = self.epilogue(&step.end, None);
        let conv = Conv::new(shape, &epilogue)?;
        let (state_offset, taps) = (self.state(1, shape.state_bytes()), self.all.dense.place_vector(&step.taps));
        self.needs(conv.sources());
        self.push(move |frame| {
            let (parts, x, taps) = (frame.parts(), frame.buffers[x.buffer], frame.get(taps));
            let inputs = ConvInputs { parts, state_offset, x, taps, dependent };
            Ok(conv.launch(frame.stream, &inputs, &[&frame.args(&operands)])?)
        });
        Ok(())
    }

    fn delta_rule(&mut self, step: &plan::DeltaRule) -> Result<()> {
        let plan::DeltaRule { q, k, v, log_decay, beta, out, .. } = *step;
        let (shape, views) = (step.shape(), [q, k, v, log_decay, beta]);
        let rule =
            std::rc::Rc::new(DeltaRule::new(self.all.device.info(), shape, views.map(|view| self.columns(view)))?);
        let (state_offset, sizer) = (self.state(1, rule.state_bytes()), rule.clone());
        let scratch =
            (!self.dependent()).then(|| self.temporary(move |tokens, parts| sizer.scratch_bytes(tokens, parts)));
        self.needs(rule.sources());
        self.push(move |frame| {
            let (rows, out) = (views.map(|view| frame.buffers[view.buffer]), frame.buffers[out]);
            let inputs = DeltaInputs { parts: frame.parts(), state_offset, rows, out };
            Ok(match scratch {
                Some(scratch) => rule.read(frame.stream, &inputs, frame.get(scratch)),
                None => rule.write(frame.stream, &inputs),
            }?)
        });
        Ok(())
    }
}
