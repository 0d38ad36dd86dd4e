//! Plans a model's draft block.
//!
//! A token's rows in the block's attention depend on no later token, so the model's body computes them as its last
//! steps, and they are shared, cached and undone like all others. The rest of the block runs only to make a guess.

use hearth_plugin::{Draft, Id, Op};

use super::check::{Checked, MOST_OPS};
use super::{Attention, Buffer, Conv, End, Expr, Plan, Step, Term, View};

/// A whole model with its draft block.
pub struct Drafting {
    /// The model up to its head. Its last state in a page is the block's rows, and in a block the last hidden state.
    pub body: Plan,
    /// From a token's embedding followed by a hidden state to the next hidden state, and from that to logits. The first
    /// has only one piece of state: the body's last in a page.
    pub guess: [Plan; 2],
}

impl Checked<'_> {
    /// The plans for a model that has a draft block. One that cannot run is passed over with a warning.
    pub fn drafting(&self) -> Option<Drafting> {
        self.plan_draft(self.draft?).inspect_err(|cause| log::warn!("the draft block is not used: {cause}")).ok()
    }

    /// Values in the incoming row of a [`Drafting`]'s guess.
    pub fn draft_width(&self) -> usize {
        self.table.cols + self.draft.map_or(0, |draft| self.widths[draft.hidden])
    }

    fn plan_draft(&self, draft: &Draft) -> Result<Drafting, String> {
        let last = self.cuts().pop().expect("a checked graph has a head");
        let block = self.check_draft(draft, last)?;
        let (width, hidden) = (self.table.cols, block.widths[1]);
        let mut stateful = draft.ops.iter().enumerate().filter(|(_, op)| op.state().is_some());
        let (Some((at, &Op::Attention { k, v, ref with, .. })), None) = (stateful.next(), stateful.next()) else {
            return Err("its state is not that of one attention".into());
        };
        let routes = |op: &Op| matches!(op, Op::Experts { .. });
        let head = &draft.ops[draft.carry + 1..];
        if with.window.is_some() || at > draft.carry || draft.ops[..at].iter().chain(head).any(routes) {
            return Err("it is not full attention, then any experts, then a head".into());
        }

        if draft.ops.iter().any(|op| matches!(op, Op::Tally { .. })) {
            return Err("it reads a table by token ids".into());
        }

        let mut body = self.plan(0, Some(last)).map_err(|invalid| invalid.0)?;
        let known = [(last, load(body.output, 0, self.widths[last]))];
        let [state] = self.extend(&mut body, &known, &self.needed(last + 1, &[draft.hidden]), [draft.hidden])?;
        let (x, before) = (View { buffer: body.store(state), start: 0, width: hidden }, body.buffer(hidden));
        let end = End { value: Expr { width: hidden, term: Term::Result }, out: before };
        body.steps.push(Step::Conv(Conv { x, taps: [1.0, 0.0].repeat(hidden).into(), end }));
        let known = [(0, load(body.input, 0, width)), (1, load(before, 0, hidden))];
        let [k, v] = block.extend(&mut body, &known, &block.needed(2, &[k, v]), [k, v])?;
        let (q, out, head_size, scale) = (v.clone(), body.buffer(v.width), with.head_size, with.scale);
        let append =
            Attention { q, k, v, head_size, scale, window: None, sinks: None, kv: self.kv, append_only: true, out };
        body.steps.push(Step::Attention(append));

        let mut guess = Plan { steps: vec![], widths: vec![width + hidden], input: 0, output: 0 };
        let known = [(0, load(0, 0, width)), (1, load(0, width, hidden))];
        let [carry] = block.extend(&mut guess, &known, &Vec::from_iter(2..=draft.carry), [draft.carry])?;
        guess.output = guess.store(carry);
        Ok(Drafting { body, guess: [guess, block.plan(draft.carry, None).map_err(|invalid| invalid.0)?] })
    }

    /// Checks the block's shapes. `last` is where the model's head begins.
    fn check_draft<'d>(&'d self, draft: &'d Draft, last: Id) -> Result<Checked<'d>, String> {
        let Draft { ref ops, hidden, carry } = *draft;
        let begins = ops.len() <= MOST_OPS && ops.starts_with(&[self.ops[0].clone(), Op::Hidden]);
        if !begins || !(last..self.ops.len()).contains(&hidden) || !(2..ops.len() - 1).contains(&carry) {
            return Err("it does not lead from the embedding and a hidden state of the head to another".into());
        }
        let widths = vec![self.table.cols, self.widths[hidden]];
        let mut block = Checked { ops, widths, draft: None, table: self.table.clone(), ..*self };
        for (id, op) in ops.iter().enumerate().skip(2) {
            let width = block.width(op).map_err(|cause| format!("op {id}: {cause}"))?;
            block.widths.push(width);
        }
        let early = |input: Id| input < carry && !matches!(ops[input], Op::Constant { .. });
        let fits = [block.widths[carry], block.widths[ops.len() - 1]] == [block.widths[1], self.table.rows];
        if !fits
            || ops[carry + 1..].iter().any(|op| matches!(op, Op::Rope { .. }) || op.inputs().into_iter().any(early))
        {
            return Err("it does not end in a head on the next hidden state".into());
        }
        Ok(block)
    }

    /// The ops from `first` on that lead to these results, in order.
    fn needed(&self, first: Id, results: &[Id]) -> Vec<Id> {
        let mut needed = Vec::from_iter((0..self.ops.len()).map(|id| results.contains(&id)));
        for id in (first..self.ops.len()).rev() {
            self.ops[id].inputs().into_iter().for_each(|input| needed[input] |= needed[id]);
        }
        (first..self.ops.len()).filter(|&id| needed[id]).collect()
    }
}

fn load(buffer: Buffer, start: usize, width: usize) -> Expr {
    Expr { width, term: Term::Load { buffer, start } }
}

impl Plan {
    fn buffer(&mut self, width: usize) -> Buffer {
        self.widths.push(width);
        self.widths.len() - 1
    }

    fn store(&mut self, value: Expr) -> Buffer {
        let out = self.buffer(value.width);
        self.steps.push(Step::Store { value, out });
        out
    }
}
