//! A loaded model and the sequences that run on it: one step, from restoring state to keeping it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hearth_models::Model;
use xxhash_rust::xxh3::xxh3_128;

use super::cache::{Activity, Cache, Folder, Shelf, State, common};
use super::device::{Machine, Part, Runner};
use super::draft::{Costs, settle};
use super::schedule::{self, Cut, STALL, Schedule};
use super::sequence::Sequence;
use super::{Counters, EngineError, ModelSettings, ModelStatus};
use crate::runner::{Error, FEW, RunnerOptions};
use crate::state::{Kind, PAGE};

/// A pass that ends this far from the last snapshot leaves another, for prompts that part in the middle.
const SNAPSHOT_SPACING: usize = 2048;
/// Idle state leaves the card until a pass of this many tokens fits.
const DECENT_PASS: usize = 512;
/// Running sequences are parked until one of this many does. A load leaves room for it beside any one sequence.
const LEAST_PASS: usize = 96;

pub struct Resident {
    pub model: Arc<Model>,
    pub runner: Runner,
    pub shelf: Shelf,
    /// What it was loaded with.
    pub options: RunnerOptions,
    /// The card's budget, if the model is on one.
    pub budget: Option<usize>,
    /// What of it this model has allocated.
    pub held: usize,
    /// Oldest first.
    pub sequences: Vec<Sequence>,
    /// Whether it takes no more requests, and is unloaded when it has none.
    pub retiring: bool,
    pub loaded: Instant,
    pub last_used: Instant,
    /// What the latest request asked for, in place of the setting.
    pub keep_alive: Option<Duration>,
    /// Seconds of steps, by which models take turns.
    pub spent: f64,
    schedule: Schedule,
    costs: Costs,
    /// Whether the card has been full since a sequence last ended. No other state is restored until one does.
    full: bool,
    /// Recent tokens and seconds, of writing and of reading.
    recent: [(f64, f64); 2],
}

impl Resident {
    pub fn load(
        machine: &Machine,
        model: Arc<Model>,
        settings: &ModelSettings,
        uses: &Folder,
    ) -> Result<Resident, Error> {
        let options = settings.runner();
        let mut runner = Runner::load(machine, &model.gguf, &model.graph, &options)?;
        let mut counts = runner.uses();
        if uses.read(model.gguf.identity().into(), bytemuck::cast_slice_mut(&mut counts)).is_ok() {
            runner.set_uses(&counts);
        }
        // All that state depends on. The name keeps two runners of one file from sharing regions.
        let identity = (&model.name, model.gguf.identity(), &model.graph, runner.layout());
        let root = xxh3_128(&serde_json::to_vec(&identity).map_err(std::io::Error::from)?);
        Ok(Resident {
            shelf: Shelf { root, model: model.name.as_str().into() },
            options,
            budget: runner.status().card.map(|card| card.budget_bytes),
            held: runner.status().card.map_or(0, |card| card.held_bytes),
            sequences: vec![],
            retiring: false,
            loaded: Instant::now(),
            last_used: Instant::now(),
            keep_alive: None,
            spent: 0.0,
            schedule: Schedule::new(runner.on_card()),
            costs: Costs::new(),
            full: false,
            recent: Default::default(),
            model,
            runner,
        })
    }

    pub fn save_uses(&self, uses: &Folder) {
        let counts = self.runner.uses();
        if !counts.is_empty()
            && let Err(error) =
                uses.write(self.model.gguf.identity().into(), &self.model.name, bytemuck::cast_slice(&counts))
        {
            log::warn!("cannot save the expert use counts in {}: {error}", uses.0.display());
        }
    }

    pub fn serves(&self, model: &Arc<Model>) -> bool {
        let (ours, theirs) = (&self.model, model);
        let same_file = || Arc::ptr_eq(&ours.gguf, &theirs.gguf) || ours.gguf.identity() == theirs.gguf.identity();
        let equal = || ours.name == theirs.name && same_file() && ours.graph == theirs.graph;
        !self.retiring && (Arc::ptr_eq(ours, theirs) || equal())
    }

    /// Whether the card has room for less context than the model and its settings allow.
    pub fn is_narrowed(&self) -> bool {
        !self.retiring
            && self.runner.context() < self.options.context.unwrap_or(usize::MAX).min(self.model.graph.context)
    }

    pub fn activity(&self) -> Activity {
        match self.sequences.iter().map(|sequence| sequence.tokens.len() - sequence.done).max() {
            None => Activity::Idle,
            Some(..=FEW) => Activity::Writing,
            Some(_) => Activity::Reading,
        }
    }

    /// Runs one step. An error ends all its sequences, and the runner with them.
    pub fn step(
        &mut self,
        cache: &mut Cache,
        counters: &mut Counters,
        rivals: bool,
        draft: bool,
    ) -> Result<(), EngineError> {
        let vocabulary = self.runner.vocabulary();
        let demands: Vec<_> = self.sequences.iter().map(|sequence| sequence.demand(vocabulary)).collect();
        let (longest, mut starved) = (demands.iter().map(|demand| demand.tokens).max().unwrap_or(0), false);
        let room = || {
            let most = room_to_read(&self.runner, cache, longest.min(DECENT_PASS));
            starved = most < longest.min(LEAST_PASS);
            most
        };
        let mut shares = self.schedule.plan(&demands, room, rivals);
        if starved && self.park(cache, counters) {
            return Ok(());
        }
        let sure: usize = shares.iter().sum();
        let (made, making) = if draft && (1..FEW).contains(&sure) && self.runner.can_guess() {
            self.add_guesses(&mut shares, sure).map_err(|error| failure(error, sure))?
        } else {
            (0, 0.0)
        };
        let total: usize = shares.iter().sum();
        // New pages may have left less room for a pass. The next turn then plans with the pages in hand.
        if total == 0 || !self.reserve(&shares, cache, counters)? || total > FEW && total > self.runner.max_tokens() {
            return Ok(());
        }

        let began = Instant::now();
        let mut parts: Vec<_> = self.sequences.iter_mut().zip(&shares).filter_map(|(it, &n)| it.part(n)).collect();
        let logits = self.runner.run(&mut parts).map_err(|error| failure(error, total))?;
        let mut seconds = began.elapsed().as_secs_f64();
        self.model.gguf.intact().map_err(|error| EngineError::Step(error.to_string()))?;
        counters.steps += 1;
        let (mut rows, mut stood, mut failures) = (0..0, 0, vec![]);
        for (index, &share) in shares.iter().enumerate().filter(|(_, share)| **share > 0) {
            let sequence = &mut self.sequences[index];
            let written = sequence.usage.written;
            rows = rows.end..rows.end + sequence.outputs(share);
            counters.read_tokens += share.min(sequence.usage.prompt.saturating_sub(sequence.done)) as u64;
            sequence.last_step = counters.steps;
            let outcome = sequence.advance(share, rows.clone().map(|row| logits.row(row)));
            failures.extend(outcome.err().map(|error| (index, error)));
            counters.written_tokens += (sequence.usage.written - written) as u64;
            stood += sequence.done - demands[index].start;
        }
        if total > sure {
            let (began, sequences) = (Instant::now(), self.sequences.iter_mut().zip(&demands));
            let mut parts: Vec<_> = sequences.filter_map(|(sequence, demand)| sequence.kept(demand.start)).collect();
            self.runner.keep(&mut parts).map_err(|error| failure(error, total))?;
            seconds += began.elapsed().as_secs_f64();
            counters.guessed_tokens += (total - sure) as u64;
            counters.accepted_tokens += (stood - sure) as u64;
        }
        for (index, error) in failures {
            if error == EngineError::NotFinite {
                cache.distrust(&self.shelf, &self.sequences[index].tokens);
                self.retiring = true;
            }
            self.sequences[index].fail(error);
        }

        self.costs.record(total, seconds);
        self.costs.record_block(made, making);
        seconds += making;
        self.schedule.record(&demands, &shares, seconds);
        *if total > FEW { &mut counters.read_seconds } else { &mut counters.write_seconds } += seconds;
        let (recent, decay) = (&mut self.recent[usize::from(total > FEW)], (-seconds / 2.0).exp());
        *recent = (recent.0 * decay + stood as f64, recent.1 * decay + seconds);
        (0..shares.len()).filter(|&index| shares[index] > 0).try_for_each(|index| self.checkpoint(index, cache))
    }

    /// Adds to the shares, which have `sure` tokens in all, the guesses that are worth their time. Returns how many of
    /// them the draft block made, and in how many seconds.
    fn add_guesses(&mut self, shares: &mut [usize], sure: usize) -> Result<(usize, f64), Error> {
        let has_block = self.runner.has_draft_block();
        self.sequences.iter_mut().zip(&*shares).for_each(|(sequence, &share)| sequence.guess(share, has_block));
        // On the CPU a seed repeats a reply, as long as the sizes of its steps do not follow the clock.
        let timeless = !self.runner.on_card() && self.sequences.iter().any(|sequence| sequence.seeded);
        let (began, costs) = (Instant::now(), if timeless { &mut Costs::new() } else { &mut self.costs });
        let (mut drafters, mut parts): (Vec<_>, Vec<_>) = self.sequences.iter_mut().map(Sequence::drafting).unzip();
        let (counts, made) = settle(costs, sure, &mut drafters, |index, before| {
            let first = parts[index].as_mut().expect("a sequence that is writing has its state");
            let tokens = before.last().map_or(first.tokens, std::slice::from_ref);
            let mut part = Part { tokens, start: first.start + before.len(), block: first.block, ..*first };
            self.runner.guess(&mut part, !before.is_empty()).map(|list| (list.best(), list.lead()))
        })?;
        shares.iter_mut().zip(counts).for_each(|(share, count)| *share += count);
        Ok((made, began.elapsed().as_secs_f64()))
    }

    /// Gives state to the sequences that have none, for as long as the others can wait.
    pub fn restore(&mut self, cache: &mut Cache, counters: &mut Counters) -> Result<(), EngineError> {
        let mut deadline = None;
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            let waits = (self.full || self.schedule.is_repaying()) && self.holders().next().is_some();
            if sequence.block.is_some() || sequence.outcome.is_some() || waits || self.follows_another(index, cache) {
                continue;
            }
            if self.holders().next().is_some() && room_to_read(&self.runner, cache, LEAST_PASS) < LEAST_PASS {
                self.full = true;
                continue;
            }
            let began = Instant::now();
            let deadline = *deadline.get_or_insert(began + Duration::from_secs_f64(STALL / 2.0));
            let sequence = &mut self.sequences[index];
            let mut pages = std::mem::take(&mut sequence.pages);
            match cache.restore(&mut self.runner, &self.shelf, sequence.restorable(), &mut pages, deadline) {
                Ok(Some((block, found))) => {
                    sequence.pages = pages;
                    if sequence.resume(block, found) {
                        counters.cached_tokens += found.cached as u64;
                        if self.runner.bytes(Kind::Block) > 0 {
                            let (len, hints) = (sequence.tokens.len(), &sequence.request.boundaries);
                            sequence.cuts = schedule::cuts(len, hints, found, self.runner.on_card()).into();
                        }
                    }
                }
                Ok(None) => {
                    sequence.pages = pages;
                    self.schedule.stall(began.elapsed().as_secs_f64());
                    break;
                }
                Err(Error::Full) if self.holders().next().is_some() => self.full = true,
                Err(error) => self.fail(index, error)?,
            }
        }
        Ok(())
    }

    /// Whether another sequence is reading the start of this one's prompt, which is then read only once.
    fn follows_another(&mut self, index: usize, cache: &Cache) -> bool {
        let follower = &self.sequences[index];
        let leader = follower.leader.or_else(|| {
            let shared = self.holders().map(|other| {
                let leader = &self.sequences[other];
                (common(&leader.tokens[..leader.usage.prompt], follower.restorable()), other)
            });
            let worth = schedule::worth_a_pass(self.runner.on_card());
            let (at, other) = shared.filter(|&(at, other)| at >= self.sequences[other].done + worth).max()?;
            let pays = at >= cache.cached(&self.runner, &self.shelf, follower.restorable()) + worth;
            pays.then_some((self.sequences[other].id, at))
        });
        self.sequences[index].leader = leader;
        let Some((id, at)) = leader else { return false };
        let reading = |other: &&mut Sequence| other.id == id && other.block.is_some() && other.done < at;
        let Some(leader) = self.sequences.iter_mut().find(reading) else { return false };
        if self.runner.bytes(Kind::Block) > 0
            && let Err(place) = leader.cuts.binary_search_by_key(&at, |cut| cut.at)
        {
            leader.cuts.insert(place, Cut { at, shared: true });
        }
        true
    }

    /// Takes the pages that the shares need. On a full card the youngest sequence is parked instead.
    fn reserve(&mut self, shares: &[usize], cache: &mut Cache, counters: &mut Counters) -> Result<bool, EngineError> {
        for (index, &share) in shares.iter().enumerate().filter(|(_, share)| **share > 0) {
            while self.sequences[index].pages.len() * PAGE < self.sequences[index].done + share {
                match cache.alloc(&mut self.runner, Kind::Page) {
                    Ok(page) => self.sequences[index].pages.push(Arc::new(page)),
                    Err(error) => {
                        if !(matches!(error, Error::Full) && self.park(cache, counters)) {
                            self.fail(index, error)?;
                        }
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    /// Takes the youngest sequence off the card, unless none would be left to run.
    fn park(&mut self, cache: &mut Cache, counters: &mut Counters) -> bool {
        let youngest = self.sequences.iter().rposition(|it| it.block.is_some() || !it.pages.is_empty());
        let Some(youngest) = youngest.filter(|&youngest| self.holders().any(|other| other != youngest)) else {
            return false;
        };
        self.shelve(youngest, cache);
        self.full = true;
        counters.parked += 1;
        true
    }

    /// After a step that read some of a prompt, shares its pages, and takes a snapshot where one is due.
    fn checkpoint(&mut self, index: usize, cache: &mut Cache) -> Result<(), EngineError> {
        let sequence = &mut self.sequences[index];
        let (done, prompt) = (sequence.done, sequence.usage.prompt);
        let Some(block) = sequence.block.as_ref().filter(|_| done <= prompt && sequence.outcome.is_none()) else {
            return Ok(());
        };
        let cut = sequence.cuts.pop_front_if(|cut| cut.at == done);
        let due = cut.is_some() || done >= sequence.last_snapshot + SNAPSHOT_SPACING;
        let mut snapshot = None;
        if due && self.runner.bytes(Kind::Block) > 0 {
            let copy = cache.alloc(&mut self.runner, Kind::Block);
            match copy.and_then(|mut copy| self.runner.copy(block, &mut copy).map(|()| copy)) {
                Ok(copy) => snapshot = Some((copy, cut.is_some_and(|cut| cut.shared))),
                Err(error @ Error::Lost(_)) => return Err(failure(error, done)),
                Err(error) => log::debug!("no snapshot at token {done}: {error}"),
            }
            sequence.last_snapshot = done;
        }
        let state = State { tokens: &sequence.tokens[..done], pages: &sequence.pages, snapshot, prompt };
        cache.keep(&self.runner, &self.shelf, state);
        Ok(())
    }

    /// Hands a sequence's state to the cache.
    fn shelve(&mut self, index: usize, cache: &mut Cache) {
        let sequence = &mut self.sequences[index];
        let pages = std::mem::take(&mut sequence.pages);
        if let Some(block) = sequence.block.take() {
            let snapshot = (self.runner.bytes(Kind::Block) > 0).then_some((block, false));
            let (tokens, prompt) = (&sequence.tokens[..sequence.done], sequence.usage.prompt);
            cache.keep(&self.runner, &self.shelf, State { tokens, pages: &pages, snapshot, prompt });
        }
    }

    /// Parks all its sequences, to go on with another runner.
    pub fn evacuate(&mut self, cache: &mut Cache) -> Vec<Sequence> {
        (0..self.sequences.len()).for_each(|index| self.shelve(index, cache));
        std::mem::take(&mut self.sequences)
    }

    /// Removes the sequences that have ended or lost their client. What they have read is kept.
    pub fn reap(&mut self, cache: &mut Cache, ended: &mut Vec<Sequence>) {
        while let Some(index) = self.sequences.iter().position(Sequence::is_over) {
            self.shelve(index, cache);
            ended.push(self.sequences.remove(index));
            (self.full, self.last_used) = (false, Instant::now());
        }
    }

    /// The sequences that have state.
    fn holders(&self) -> impl Iterator<Item = usize> {
        (0..self.sequences.len()).filter(|&index| self.sequences[index].block.is_some())
    }

    /// A lack of memory costs one request. A lost device costs all.
    fn fail(&mut self, index: usize, error: Error) -> Result<(), EngineError> {
        let sequence = &mut self.sequences[index];
        match failure(error, sequence.tokens.len()) {
            error @ EngineError::DeviceLost(_) => return Err(error),
            error => sequence.outcome = Some(Err(error)),
        }
        Ok(())
    }

    /// When it is to be unloaded, if it stays idle.
    pub fn expires(&self, settings: &ModelSettings) -> Option<Instant> {
        let done = self.retiring || self.model.gguf.is_withdrawn();
        let keep_alive = if done { Duration::ZERO } else { self.keep_alive.unwrap_or(settings.keep_alive) };
        self.last_used.checked_add(keep_alive).filter(|_| self.sequences.is_empty())
    }

    pub fn status(&self, settings: &ModelSettings) -> ModelStatus {
        let [write_rate, read_rate] = self.recent.map(|(tokens, seconds)| tokens / seconds.max(1e-9));
        let left = self.expires(settings).map(|expires| expires.saturating_duration_since(Instant::now()));
        ModelStatus {
            name: self.model.name.clone(),
            loading: false,
            on_card: self.runner.on_card(),
            placement: self.runner.status(),
            context: self.runner.context(),
            running: self.sequences.len(),
            expires: left.and_then(|left| Some(SystemTime::UNIX_EPOCH.elapsed().ok()?.checked_add(left)?.as_secs())),
            read_rate,
            write_rate,
        }
    }
}

/// The longest pass, once idle state has left the card as far as one of `tokens` needs.
fn room_to_read(runner: &Runner, cache: &mut Cache, tokens: usize) -> usize {
    loop {
        let most = runner.max_tokens();
        if most >= tokens || !cache.make_room() {
            return most;
        }
    }
}

fn failure(error: Error, tokens: usize) -> EngineError {
    match error {
        Error::Full | Error::Ram(_) => EngineError::NoRoom { tokens },
        Error::Lost(cause) => EngineError::DeviceLost(cause),
        error => EngineError::Step(error.to_string()),
    }
}
