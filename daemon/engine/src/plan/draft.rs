//! Plans a model's draft block.
//!
//! What the block keeps of a token depends on no later token, so the model's body computes that in its last steps, and
//! it is shared, cached and undone like all other state. The rest of the block runs only to make a guess, which writes
//! nothing but rows that a later step will overwrite.

use hearth_plugin::{Draft, Id, Op};

use super::check::{Checked, MOST_OPS, ensure, needs_one_row};
use super::{Buffer, Conv, End, Expr, Plan, Role, Step, Term, View};

/// A whole model with its draft block.
pub struct Drafting {
    /// The model up to its head, with the steps that keep the block's state.
    pub body: Plan,
    /// What makes a guess.
    pub guess: Guess,
}

/// The plans of one guess. They have no state but the body's.
pub struct Guess {
    /// The block, from a token's embedding followed by a hidden state to the next hidden state, and the head.
    pub plans: [Plan; 2],
    /// The block's buffer that the head reads. It lives to the block's end.
    pub feed: Buffer,
    /// For each step of the block, the body's step whose state it works on.
    pub shared: Vec<Option<usize>>,
    /// The body's step whose state in a block is the last hidden state.
    pub hidden: usize,
    /// Where a chain of guesses runs.
    pub stance: Stance,
}

/// The positions of a chain's guesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    /// Each is that of its token.
    Advancing,
    /// All are that of the last token with rows, and the rotations in the plan make up the difference.
    Behind,
}

impl Stance {
    /// That of a draft's ops. It refuses those with state that a guess would spoil.
    fn of(ops: &[Op]) -> Result<Stance, String> {
        let has = |kind: fn(&Op) -> bool| ops.iter().any(kind);
        ensure!(!has(|op| matches!(op, Op::Tally { .. } | Op::LookUp { .. })), "it reads a table by token ids");
        ensure!(!has(|op| matches!(op, Op::Conv { .. } | Op::DeltaRule { .. })), "it has recurrent state");
        if !has(|op| matches!(op, Op::Recall { .. })) {
            return Ok(Stance::Advancing);
        }
        ensure!(!has(|op| op.state().is_some()), "it both reads the model's state and has its own");
        Ok(Stance::Behind)
    }

    /// Where a guess runs whose token is at `position`, in a chain whose first is at `start`, which is not 0.
    pub fn position(self, start: usize, position: usize) -> usize {
        if self == Stance::Behind { start - 1 } else { position }
    }
}

impl Checked<'_> {
    /// The plans for a model that has a draft block. One that cannot run is passed over with a warning.
    pub fn drafting(&self) -> Option<Drafting> {
        let path = self.file.draft().path().display();
        self.plan_draft(self.draft?).inspect_err(|cause| log::warn!("the draft in {path} is not used: {cause}")).ok()
    }

    /// Values in the incoming row of a [`Guess`].
    pub fn draft_width(&self) -> usize {
        self.table.cols + self.draft.map_or(0, |draft| self.widths[draft.hidden])
    }

    fn plan_draft(&self, draft: &Draft) -> Result<Drafting, String> {
        let (&Draft { ref ops, hidden, carry }, cuts) = (draft, self.cuts());
        let last = cuts[cuts.len() - 1];
        let begins = ops.len() <= MOST_OPS && ops.starts_with(&[self.ops[0].clone(), Op::Hidden]);
        let placed = cuts.contains(&hidden) || (last..self.ops.len()).contains(&hidden);
        ensure!(
            begins && placed && (2..ops.len() - 1).contains(&carry),
            "it does not lead from the embedding and a hidden state of the model to another"
        );
        let block = self.block(ops, self.widths[hidden])?;
        let (plans, feed) = block.plan_guess(carry, block.feed(carry)?)?;

        let (mut body, state) = self.body_with(hidden, last)?;
        let (delay, before) = body.delayed(state);
        block.add_keeping(&mut body, before)?;
        let mut own = (delay + 1..body.steps.len()).filter(|&step| body.steps[step].has_state());
        let attentions = Vec::from_iter((0..delay).filter(|&step| matches!(body.steps[step], Step::Attention(_))));
        let source = |op: &Op| match *op {
            Op::Recall { of, .. } => {
                Some(attentions[self.ops[..of].iter().filter(|op| matches!(op, Op::Attention { .. })).count()])
            }
            _ => op.state().and_then(|_| own.next()),
        };
        let mut sources = ops.iter().filter_map(source);
        let shared = plans[0].steps.iter().map(|step| step.has_state().then(|| sources.next()).flatten()).collect();
        Ok(Drafting { body, guess: Guess { plans, feed, shared, hidden: delay, stance: block.stance } })
    }

    /// Checks the shapes of a draft's ops, whose hidden state has this width.
    fn block<'d>(&'d self, ops: &'d [Op], hidden: usize) -> Result<Checked<'d>, String> {
        let (file, widths, table) = (self.file.draft(), vec![self.table.cols, hidden], self.table.clone());
        let mut block =
            Checked { file, ops, widths, draft: None, model: Some(self), stance: Stance::of(ops)?, table, ..*self };
        for (id, op) in ops.iter().enumerate().skip(2) {
            let width = block.width(op).map_err(|cause| format!("op {id}: {cause}"))?;
            block.widths.push(width);
        }
        Ok(block)
    }

    /// The one result of a block that its head reads.
    fn feed(&self, carry: Id) -> Result<Id, String> {
        let head = &self.ops[carry + 1..];
        let early = |&input: &Id| input <= carry && !matches!(self.ops[input], Op::Constant { .. });
        let mut inputs = head.iter().flat_map(Op::inputs).filter(early);
        let feed = inputs.next().filter(|&feed| feed >= 2 && inputs.all(|other| other == feed));
        let fits = [self.widths[carry], self.widths[self.ops.len() - 1]] == [self.widths[1], self.table.rows];
        let follows = |feed| feed + 1 == carry && self.ops[carry].inputs() == [feed];
        let feed = feed.filter(|&feed| feed == carry || follows(feed) && needs_one_row(&self.ops[carry]));
        let feed = feed.filter(|_| fits && head.iter().all(needs_one_row));
        feed.ok_or("it does not end in the next hidden state and a head".into())
    }

    /// The model up to the cut `last`, and the rows of the op `hidden`.
    fn body_with(&self, hidden: Id, last: Id) -> Result<(Plan, Expr), String> {
        let first = hidden.min(last);
        let mut body = self.plan(0, Some(first)).map_err(|invalid| invalid.0)?;
        let (known, ids) = ([(first, body.load(body.output))], self.needed(first + 1, &[hidden, last]));
        let [state, out] = self.extend(&mut body, &known, &ids, [hidden, last])?;
        body.output = body.store(out);
        Ok((body, state))
    }

    /// Adds to the body the steps that keep the state of a block, given the hidden state `before` each token.
    fn add_keeping(&self, body: &mut Plan, before: Expr) -> Result<(), String> {
        let ops = self.ops;
        let stateful = Vec::from_iter((0..ops.len()).filter(|&id| ops[id].state().is_some()));
        let mut keeping = ops[..=stateful.last().copied().unwrap_or(1)].to_vec();
        // The keys stand in for the queries, which then need not be computed.
        for op in &mut keeping {
            match op {
                Op::Attention { q, k, with, .. } => (*q, with.sinks) = (*k, None),
                Op::Select { q, k, weights, .. } => (*q, *weights) = (*k, None),
                Op::SparseAttention { q, k, chosen, with, .. } => {
                    (*q, *chosen, with.attention.sinks) = (*k, None, None)
                }
                _ => {}
            }
        }
        let mut widths = self.widths.clone();
        for &id in &stateful {
            widths[id] = self.width(&keeping[id])?;
        }
        let keeping = Checked { ops: &keeping, widths, table: self.table.clone(), ..*self };
        let (ids, attends) = (keeping.needed(2, &stateful), |id: Id| !matches!(ops[id], Op::Pool { .. }));
        let mut read = ids.iter().flat_map(|&id| keeping.ops[id].inputs());
        let late = |id: Id| matches!(ops[id], Op::Experts { .. }) || stateful.contains(&id) && attends(id);
        ensure!(!read.any(late), "its state depends on its attention or its experts");

        let (first, known) = (body.steps.len(), [(0, body.load(body.input)), (1, before)]);
        keeping.extend(body, &known, &ids, [])?;
        for step in &mut body.steps[first..] {
            // A ring is renewed by attending, which costs little with so few queries and rows.
            match step {
                Step::Attention(step) if step.window.is_none() => step.role = Role::Append,
                Step::Sparse(step) if step.window.is_none() => step.role = Role::Append,
                Step::Select(step) => step.role = Role::Append,
                _ => {}
            }
        }
        Ok(())
    }

    /// A block's two plans, and the buffer between them.
    fn plan_guess(&self, carry: Id, feed: Id) -> Result<([Plan; 2], Buffer), String> {
        let [width, hidden] = [self.widths[0], self.widths[1]];
        let (mut block, mut head) = (Plan::from_rows(width + hidden), Plan::from_rows(self.widths[feed]));
        let part = |start, width| Expr { width, term: Term::Load { buffer: 0, start } };
        let known = [(0, part(0, width)), (1, part(width, hidden))];
        let [rows] = self.extend(&mut block, &known, &Vec::from_iter(2..=feed), [feed])?;
        let (fed, last) = (block.store(rows), self.ops.len() - 1);
        let (known, ids) = ([(feed, block.load(fed))], Vec::from_iter(feed + 1..=carry));
        let [rows] = self.extend(&mut block, &known, &ids, [carry])?;
        block.output = block.store(rows);
        let known = [(feed, head.load(head.input))];
        let [logits] = self.extend(&mut head, &known, &self.needed(carry + 1, &[last]), [last])?;
        head.output = head.store(logits);
        Ok(([block, head], fed))
    }

    /// The ops from `first` on that lead to these results, in order.
    fn needed(&self, first: Id, results: &[Id]) -> Vec<Id> {
        let mut needed = vec![false; self.ops.len()];
        results.iter().for_each(|&id| needed[id] = true);
        for id in (first..self.ops.len()).rev() {
            self.ops[id].inputs().into_iter().for_each(|input| needed[input] |= needed[id]);
        }
        (first..self.ops.len()).filter(|&id| needed[id]).collect()
    }
}

impl Step {
    fn has_state(&self) -> bool {
        !matches!(self, Step::Store { .. } | Step::Products { .. } | Step::Experts(_))
    }
}

impl Plan {
    fn from_rows(width: usize) -> Plan {
        Plan { steps: vec![], widths: vec![width], input: 0, output: 0 }
    }

    fn load(&self, buffer: Buffer) -> Expr {
        Expr { width: self.widths[buffer], term: Term::Load { buffer, start: 0 } }
    }

    fn buffer(&mut self, width: usize) -> Buffer {
        self.widths.push(width);
        self.widths.len() - 1
    }

    /// A buffer that holds just `value`.
    fn store(&mut self, value: Expr) -> Buffer {
        match value.term {
            Term::Load { buffer, .. } if self.widths[buffer] == value.width => buffer,
            _ => {
                let out = self.buffer(value.width);
                self.steps.push(Step::Store { value, out });
                out
            }
        }
    }

    /// Adds a step that gives each token the row of the one before, and so keeps the last. Returns both.
    fn delayed(&mut self, rows: Expr) -> (usize, Expr) {
        let width = rows.width;
        let (x, out) = (View { buffer: self.store(rows), start: 0, width }, self.buffer(width));
        let end = End { value: Expr { width, term: Term::Result }, out };
        self.steps.push(Step::Conv(Conv { x, taps: [1.0, 0.0].repeat(width).into(), end }));
        (self.steps.len() - 1, self.load(out))
    }
}
