//! One request on its way: its tokens, its state, and what it tells its client.
//!
//! Its progress is three lengths: `done` tokens are in the state, the `tokens` so far are at least one more while it
//! runs, and `limit` is the most that they may become.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedSender, WeakUnboundedSender, unbounded_channel};

use super::cache::{Ending, Found};
use super::device::{Part, Region};
use super::draft::Drafter;
use super::sample::{Sampler, logprobs};
use super::schedule::{Cut, Demand};
use super::{EngineError, Event, Events, Finish, Request, Token, Usage};
use crate::logits::Row;
use crate::state::PAGE;

/// The most logits that one step gives for scoring a prompt: 64 MiB.
const SCORED_LOGITS: usize = 16 << 20;

pub struct Sequence {
    /// Its `prompt` has moved to `tokens`.
    pub request: Request,
    pub tokens: Vec<u32>,
    pub done: usize,
    pub limit: usize,
    pub pages: Vec<Arc<Region>>,
    /// Absent until the state is restored, and again while it is parked.
    pub block: Option<Region>,
    pub cuts: VecDeque<Cut>,
    pub last_snapshot: usize,
    pub last_step: u64,
    /// The sequence that is reading the same start, and the position at which this one takes over.
    pub leader: Option<(u64, usize)>,
    pub id: u64,
    pub arrived: Instant,
    pub usage: Usage,
    /// Set when it is over.
    pub outcome: Option<Result<Finish, EngineError>>,
    /// Whether its client gave a seed.
    pub seeded: bool,
    pub drafter: Drafter,
    /// The tokens of its part in the step under way, if some are guesses.
    tried: Vec<u32>,
    started: bool,
    /// Prompt tokens that need no scoring, or have had it.
    scored: usize,
    sampler: Sampler,
    events: UnboundedSender<Event>,
}

impl Sequence {
    pub fn new(mut request: Request, id: u64, vocabulary: usize) -> (Sequence, Events) {
        let ((events, receiver), tokens) = (unbounded_channel(), std::mem::take(&mut request.prompt));
        let sequence = Sequence {
            seeded: request.sampling.seed.is_some(),
            sampler: Sampler::new(std::mem::take(&mut request.sampling), &tokens, vocabulary),
            usage: Usage { prompt: tokens.len(), ..Usage::default() },
            scored: if request.score_prompt { 1 } else { tokens.len() },
            limit: tokens.len().saturating_add(request.max_tokens),
            request,
            tokens,
            done: 0,
            pages: vec![],
            block: None,
            cuts: VecDeque::new(),
            last_snapshot: 0,
            last_step: 0,
            leader: None,
            id,
            arrived: Instant::now(),
            outcome: None,
            drafter: Drafter::new(),
            tried: vec![],
            started: false,
            events,
        };
        (sequence, receiver)
    }

    /// A way to its client for as long as it lives.
    pub fn client(&self) -> WeakUnboundedSender<Event> {
        self.events.downgrade()
    }

    pub fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }

    pub fn is_over(&self) -> bool {
        self.outcome.is_some() || self.is_abandoned()
    }

    /// Ends it without a state to keep.
    pub fn fail(&mut self, error: EngineError) {
        self.block = None;
        self.outcome.get_or_insert(Err(error));
    }

    /// The tokens whose state may come from the cache: not the last, nor any whose logits are still wanted.
    pub fn restorable(&self) -> &[u32] {
        &self.tokens[..if self.scored < self.usage.prompt { self.scored } else { self.tokens.len() } - 1]
    }

    /// Takes on restored state. Returns whether this is its start, and not a return from parking.
    pub fn resume(&mut self, block: Region, found: Found) -> bool {
        (self.block, self.done, self.last_snapshot) = (Some(block), found.cached, found.cached);
        if std::mem::replace(&mut self.started, true) {
            self.cuts.retain(|cut| cut.at > found.cached);
            return false;
        }
        (self.usage.cached, self.usage.waiting) = (found.cached, self.arrived.elapsed());
        self.send(Event::Started { cached: found.cached });
        let Found { cached, common, ending } = found;
        let why = match ending {
            _ if self.request.score_prompt => "a prompt that is scored is read in full",
            Ending::Exhausted => "the rest is new",
            Ending::Fork => "it differs from earlier prompts",
            Ending::Rewrite => "it differs from the reply that was written",
        };
        let gap = if cached < common { ", and there is no later snapshot before that" } else { "" };
        let (model, prompt) = (&self.request.model.name, self.usage.prompt);
        log::info!("{model}: {cached} of {prompt} prompt tokens are cached; from token {common} on {why}{gap}");
        true
    }

    pub fn demand(&self, vocabulary: usize) -> Demand {
        let mut tokens = self.cuts.front().map_or(self.tokens.len(), |cut| cut.at) - self.done;
        if self.scored < self.usage.prompt {
            tokens = tokens.min(SCORED_LOGITS.div_ceil(vocabulary));
        }
        let runs = self.block.is_some() && self.outcome.is_none();
        Demand { tokens: if runs { tokens } else { 0 }, start: self.done, last_step: self.last_step }
    }

    /// Has its drafter guess what follows the next `share` tokens, as far as the reply may go.
    pub fn guess(&mut self, share: usize, has_block: bool) {
        let writing = self.usage.written > 0 && share == 1 && self.done + 1 == self.tokens.len();
        let forced = self.request.constraint.as_mut().filter(|_| writing).map_or(vec![], |rule| rule.forced());
        let most = if writing { self.limit.saturating_sub(self.tokens.len() + 1) } else { 0 };
        let reach = if has_block { (self.pages.len() * PAGE).saturating_sub(self.done) } else { 0 };
        self.drafter.guess(&self.tokens, &forced, most, reach);
    }

    /// Its drafter, and the part from which a draft block would guess.
    pub fn drafting(&mut self) -> (&mut Drafter, Option<Part<'_>>) {
        let (tokens, start, pages) = (&self.tokens[self.tokens.len() - 1..], self.done, &self.pages[..]);
        let part = |block| Part { tokens, start, pages, block, outputs: 1, tentative: false };
        (&mut self.drafter, self.block.as_mut().map(part))
    }

    /// How many of its next `share` tokens need logits. Those past its last are guesses.
    pub fn outputs(&self, share: usize) -> usize {
        let first = if self.scored < self.usage.prompt { self.scored } else { self.tokens.len() } - 1;
        (self.done + share).saturating_sub(first).min(share)
    }

    pub fn part(&mut self, share: usize) -> Option<Part<'_>> {
        let (outputs, start) = (self.outputs(share), self.done);
        let block = self.block.as_mut().filter(|_| share > 0)?;
        self.tried.clear();
        if let Some(guesses @ 1..) = (start + share).checked_sub(self.tokens.len()) {
            self.tried.extend(self.tokens[start..].iter().chain(&self.drafter.guesses[..guesses]));
        }
        let tentative = !self.tried.is_empty();
        let tokens = if tentative { &self.tried } else { &self.tokens[start..start + share] };
        Some(Part { tokens, start, pages: &self.pages, block, outputs, tentative })
    }

    /// After a step that ran its part from `start` on: what stands of it, if it was tentative.
    pub fn kept(&mut self, start: usize) -> Option<Part<'_>> {
        let block = self.block.as_mut().filter(|_| !self.tried.is_empty() && start < self.done)?;
        let tokens = &self.tokens[start..self.done];
        Some(Part { tokens, start, pages: &self.pages, block, outputs: 0, tentative: false })
    }

    /// Takes in a step that ran `share` of its tokens and gave `rows` for the last of them.
    pub fn advance<'a>(&mut self, share: usize, rows: impl Iterator<Item = Row<'a>>) -> Result<(), EngineError> {
        self.done = (self.done + share).min(self.tokens.len());
        for (index, row) in rows.enumerate() {
            if self.scored < self.usage.prompt {
                let top = self.request.logprobs.unwrap_or(0);
                let id = self.tokens[self.scored];
                self.send(Event::Scored(Token { id, logprobs: Some(logprobs(row, id, top)?) }));
                self.scored += 1;
            } else {
                self.write(row)?;
                if self.outcome.is_some() || self.tried.get(index + 1) != self.tokens.last() {
                    return Ok(());
                }
                self.done += 1;
            }
        }
        if self.done + crate::runner::FEW < self.usage.prompt {
            self.send(Event::Progress { read: self.done });
        }
        Ok(())
    }

    fn write(&mut self, row: Row) -> Result<(), EngineError> {
        if self.usage.written == 0 {
            self.usage.reading = self.arrived.elapsed() - self.usage.waiting;
        }
        if self.tokens.len() < self.limit {
            let constraint = &mut self.request.constraint;
            let mask = constraint.as_mut().map_or(Ok(None), |rule| rule.allowed()).map_err(EngineError::Constraint)?;
            let id = self.sampler.choose(row, mask)?;
            self.usage.written += 1;
            if self.request.stop_tokens.contains(&id) {
                self.outcome = Some(Ok(Finish::Stop(id)));
                return Ok(());
            }
            constraint.as_mut().map_or(Ok(()), |rule| rule.accept(id)).map_err(EngineError::Constraint)?;
            let logprobs = self.request.logprobs.map(|top| logprobs(row, id, top)).transpose()?;
            self.send(Event::Token(Token { id, logprobs }));
            self.sampler.accept(id);
            self.tokens.push(id);
            self.drafter.follow(&self.tokens);
        }
        if self.tokens.len() >= self.limit {
            self.outcome = Some(Ok(Finish::Length));
        }
        Ok(())
    }

    fn send(&self, event: Event) {
        // A client that has left is noticed before the next step.
        self.events.send(event).ok();
    }
}

/// However a sequence ends, its client gets a last event.
impl Drop for Sequence {
    fn drop(&mut self) {
        let before = self.usage.waiting + self.usage.reading;
        self.usage.writing = if self.started { self.arrived.elapsed() - before } else { Duration::ZERO };
        if self.started {
            let (model, Usage { prompt, cached, written, .. }) = (self.request.model.name.as_str(), self.usage);
            let outcome =
                self.outcome.as_ref().map_or("cancelled", |it| if it.is_ok() { "finished" } else { "failed" });
            let seconds = self.arrived.elapsed().as_secs_f64();
            log::info!(model, outcome, prompt, cached, written, seconds;
                "{model}: request {outcome} after {written} tokens and {seconds:.2} s");
        }
        let last = match self.outcome.take().unwrap_or(Err(EngineError::Stopping)) {
            Ok(finish) => Event::Finished(finish, self.usage),
            Err(error) => Event::Failed(error),
        };
        self.send(last);
    }
}
