//! Which waiting requests start, and which models are loaded for them.
//!
//! Requests start in order of arrival. When one needs a model for which another must yield, that other takes no
//! later requests but those that were waiting when it was loaded. So nobody starves, and one switch serves many.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use hearth_models::Model;

use super::cache::Folder;
use super::device::{Machine, Runner};
use super::resident::Resident;
use super::sequence::Sequence;
use super::worker::{Worker, guarded};
use super::{EngineError, Finish};
use crate::forecast::{Forecast, file_bytes};
use crate::machine::MachineOptions;
use crate::runner::Error;

/// What a model needs on a card beside its weights, for buffers and some state.
const HEADROOM: usize = 1 << 30;
/// How often a load begins again because another program took memory between its measuring and its allocating.
const RETRIES: usize = 4;

/// A model on its way from the thread that loaded it.
struct Handed(Resident);

// SAFETY: a runner is not `Send` for its counted references and the closures that hold them. All of those were made by
// its load and lie within it, so they move together.
unsafe impl Send for Handed {}

impl Worker {
    pub fn admit(&mut self) {
        let (mut place, mut yielding) = (0, None);
        while let Some(waiter) = self.queue.get(place).filter(|_| !self.shared.is_lost()) {
            let model = &waiter.request.model;
            match self.residents.iter().position(|resident| resident.serves(model)) {
                Some(index) => {
                    let resident = &self.residents[index];
                    let free = resident.sequences.len() < self.settings.parallel.max(1);
                    if free && (yielding != Some(index) || is_owed(resident, waiter)) {
                        self.begin(place, index);
                        continue;
                    }
                }
                None if yielding.is_none() => match self.in_the_way(model) {
                    None => {
                        self.load(model.clone());
                        continue;
                    }
                    Some(index) if self.is_drained(index) => {
                        self.unload(index, true);
                        continue;
                    }
                    busy => yielding = busy,
                },
                None => {}
            }
            place += 1;
        }
        let expired =
            |it: &Resident| it.expires(self.settings.of(&it.model.name)).is_some_and(|at| at <= Instant::now());
        if let Some(index) = self.residents.iter().position(expired) {
            self.unload(index, true);
        }
    }

    fn begin(&mut self, place: usize, index: usize) {
        let (mut sequence, resident) = (self.dequeue(place), &mut self.residents[index]);
        (resident.keep_alive, resident.last_used) = (sequence.request.keep_alive, Instant::now());
        let (tokens, maximum) = (sequence.tokens.len(), resident.runner.context());
        sequence.limit = sequence.limit.min(maximum);
        if (1..=maximum).contains(&tokens) {
            resident.sequences.push(sequence);
            // The next full status comes after its first pass, which may take seconds.
            return self.shared.status.send_modify(|status| {
                if let Some(model) = status.models.iter_mut().find(|model| model.name == resident.model.name) {
                    (model.running, model.expires) = (resident.sequences.len(), None);
                }
            });
        }
        // A request without tokens asks only for the load.
        sequence.outcome =
            Some(if tokens == 0 { Ok(Finish::Length) } else { Err(EngineError::TooLong { tokens, maximum }) });
        self.ended.push(sequence);
    }

    pub fn machine_is_stale(&self) -> bool {
        self.machine.as_ref().is_some_and(|(_, options)| self.watch.outdated || *options != self.settings.machine())
    }

    /// The next model that must be unloaded before this one can be loaded. Models that the CPU runs stay together,
    /// as the system pages their files in and out.
    fn in_the_way(&self, model: &Model) -> Option<usize> {
        let stale = self.machine_is_stale();
        let replaced = self.residents.iter().position(|resident| stale || resident.model.name == model.name);
        let size = |model: &Model| file_bytes(&model.gguf) + HEADROOM;
        let on_card = || self.residents.iter().enumerate().filter(|(_, resident)| resident.budget.is_some());
        // A small model may hold far more than its file, as room for its context.
        let needed = size(model) + on_card().map(|(_, it)| size(&it.model).max(it.held)).sum::<usize>();
        let fits = on_card().all(|(_, resident)| Some(needed) <= resident.budget);
        let first = on_card().min_by_key(|(_, it)| (!it.retiring, !it.sequences.is_empty(), it.last_used));
        replaced.or(first.filter(|_| !fits).map(|(index, _)| index))
    }

    fn is_drained(&self, index: usize) -> bool {
        let resident = &self.residents[index];
        let owed = |waiter: &Sequence| is_owed(resident, waiter) && resident.serves(&waiter.request.model);
        resident.sequences.is_empty() && !self.queue.iter().any(owed)
    }

    /// Loads a model, or fails all who wait for it.
    fn load(&mut self, model: Arc<Model>) {
        let began = Instant::now();
        self.publish(Some(&model.name));
        if self.machine_is_stale() {
            self.machine = None;
        }
        let error = match self.load_in_time(model.clone()) {
            Ok(resident) if self.settings.gpu.required && !resident.runner.on_card() => {
                let cause = "no GPU can take it, and `gpu.required` is set; see the log and `hearth doctor`".into();
                EngineError::Load { model: model.name.clone(), cause }
            }
            Ok(resident) => {
                let device = if resident.runner.on_card() { "with the GPU" } else { "for the CPU" };
                let (seconds, placed) = (began.elapsed().as_secs_f64(), resident.runner.placed());
                log::info!(model = model.name.as_str();
                    "loaded {} {device} in {seconds:.2} s: {placed}", model.name);
                self.residents.push(resident);
                self.counters.loads += 1;
                return self.publish(None);
            }
            Err(Error::Lost(cause)) => EngineError::DeviceLost(cause),
            Err(error) => EngineError::Load { model: model.name.clone(), cause: error.to_string() },
        };
        while let Some(place) = self.queue.iter().position(|waiter| Arc::ptr_eq(&waiter.request.model, &model)) {
            let mut waiter = self.dequeue(place);
            waiter.fail(error.clone());
            self.ended.push(waiter);
        }
        self.note(error);
    }

    /// Loads on another thread, which is left behind if a disk or a driver holds it past the deadline.
    fn load_in_time(&mut self, model: Arc<Model>) -> Result<Resident, Error> {
        let (machine, settings) = (self.machine()?, self.settings.of(&model.name).clone());
        let (uses, limit, (sender, outcome)) = (Folder(self.uses.0.clone()), self.settings.load_limit, mpsc::channel());
        thread::Builder::new().name("hearth-load".into()).spawn(move || {
            let attempt = guarded(move || {
                model.gguf.intact().map_err(|error| Error::Unfit(error.to_string()))?;
                let load = || Resident::load(&machine, model.clone(), &settings, &uses).map(Handed);
                (0..RETRIES).map(|_| load()).find(|outcome| !matches!(outcome, Err(Error::Full))).unwrap_or_else(load)
            });
            sender.send(attempt.unwrap_or_else(|panic| Err(Error::Unfit(panic)))).ok();
            // A busy engine may never rest, and each load leaves its waste in another heap.
            crate::heap::trim();
        })?;
        self.shared.turn.send_replace(None);
        let outcome = outcome.recv_timeout(limit);
        self.shared.turn.send_replace(Some(Instant::now()));
        let late =
            |_| Error::Unfit(format!("it took more than {limit:?} (`load_limit`); its disk or the GPU may hang"));
        outcome.map_err(late)?.map(|handed| handed.0)
    }

    fn machine(&mut self) -> Result<Arc<Machine>, Error> {
        if let Some((machine, _)) = &self.machine {
            return Ok(machine.clone());
        }
        let options = self.settings.machine();
        self.watch.outdated = false;
        let machine = Machine::new(&MachineOptions { spared: self.watch.spared, ..options.clone() })?;
        Ok(self.machine.insert((Arc::new(machine), options)).0.clone())
    }

    pub fn forecast(&mut self, model: &Model) -> Result<Forecast, EngineError> {
        self.shared.turn.send_replace(Some(Instant::now()));
        let options = self.settings.of(&model.name).runner();
        let attempt = guarded(|| Runner::forecast(&*self.machine()?, &model.gguf, &model.graph, &options));
        let outcome = attempt.and_then(|outcome| outcome.map_err(|error| error.to_string()));
        outcome.map_err(|cause| EngineError::Load { model: model.name.clone(), cause })
    }

    /// With no model loaded or wanted, lets go of the card, the pinned RAM and the CPU's workers. A switch keeps them.
    pub fn give_back(&mut self) {
        if self.residents.is_empty() && self.queue.is_empty() {
            (self.machine, self.watch.spared) = (None, 0);
        }
    }

    /// Drops a model that has no sequences. With `save`, its idle state and its use counts outlive it.
    pub fn unload(&mut self, index: usize, save: bool) {
        let resident = self.residents.remove(index);
        self.cache.release(&resident.shelf, save);
        if save {
            resident.save_uses(&self.uses);
        }
        let name = resident.model.name.clone();
        drop(resident);
        self.freed = Some(Instant::now());
        self.give_back();
        log::info!(model = name.as_str(); "unloaded {name}");
        let answers: Vec<_> = self.unloading.extract_if(.., |(waited_for, _)| *waited_for == name).collect();
        if !answers.is_empty() {
            self.publish(None);
        }
        answers.into_iter().for_each(|(_, answer)| _ = answer.send(true));
    }
}

/// Whether a request was waiting when its model was loaded.
fn is_owed(resident: &Resident, waiter: &Sequence) -> bool {
    waiter.arrived <= resident.loaded
}
