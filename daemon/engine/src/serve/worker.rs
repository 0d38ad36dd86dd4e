//! The engine's thread. It owns the models, the queue and the prompt cache, and sleeps when there is nothing to do.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::cache::{Activity, Cache, Folder};
use super::device::Machine;
use super::handle::{Command, Shared};
use super::resident::Resident;
use super::sequence::Sequence;
use super::share::Watch;
use super::{Counters, EngineError, EngineStatus, ModelStatus, Settings};
use crate::heap;
use crate::machine::MachineOptions;

/// How old the status may get while requests run.
const STATUS_AGE: Duration = Duration::from_millis(250);
/// How often expert use counts are saved, at most.
const USES_AGE: Duration = Duration::from_secs(60);
/// The time that a stop may spend on writing the prompt cache.
const FLUSH: Duration = Duration::from_secs(20);
/// Idle time before freed memory is given back, so that requests in a row reuse it.
const REST: Duration = Duration::from_secs(1);

pub struct Worker {
    pub shared: Arc<Shared>,
    pub settings: Settings,
    pub cache: Cache,
    pub queue: VecDeque<Sequence>,
    pub residents: Vec<Resident>,
    pub machine: Option<(Arc<Machine>, MachineOptions)>,
    pub watch: Watch,
    /// Sequences that are over. Their clients hear of it once the status shows it.
    pub ended: Vec<Sequence>,
    /// Those who wait for a model of this name to be unloaded.
    pub unloading: Vec<(String, oneshot::Sender<bool>)>,
    pub counters: Counters,
    pub fault: Option<String>,
    pub uses: Folder,
    uses_saved: Option<(Instant, u64)>,
    published: Instant,
    /// When memory was last freed, unless it has been given back since.
    pub freed: Option<Instant>,
    /// The `spent` of the model that last had a turn.
    spent: f64,
    /// When a stop stops waiting for requests.
    deadline: Option<Instant>,
    stoppers: Vec<oneshot::Sender<()>>,
}

impl Worker {
    pub fn new(shared: Arc<Shared>, mut cache: Cache) -> Worker {
        heap::bound();
        cache.take_stock();
        let settings = shared.settings.borrow().clone();
        Worker {
            uses: Folder(settings.cache_dir.join("experts")),
            shared,
            settings,
            cache,
            queue: VecDeque::new(),
            residents: vec![],
            machine: None,
            watch: Watch::default(),
            ended: vec![],
            unloading: vec![],
            counters: Counters::default(),
            fault: None,
            uses_saved: None,
            published: Instant::now(),
            freed: None,
            spent: 0.0,
            deadline: None,
            stoppers: vec![],
        }
    }

    pub fn run(mut self, inbox: mpsc::Receiver<Command>) {
        while !self.deadline.is_some_and(|deadline| self.is_idle() || Instant::now() >= deadline) {
            self.shared.turn.send_replace(Some(Instant::now()));
            if let Err(cause) = guarded(|| self.turn()) {
                self.recover(EngineError::Step(cause));
            }
            if !self.ended.is_empty() || self.is_idle() || self.published.elapsed() > STATUS_AGE {
                self.publish(None);
            }
            if self.is_idle() && self.deadline.is_none() && !self.tidy() {
                self.sleep(&inbox);
            }
            inbox.try_iter().for_each(|command| self.obey(command));
        }
        self.wind_up();
    }

    fn turn(&mut self) {
        self.reap();
        self.watch_card();
        self.admit();
        self.step();
        self.reap();
        if self.is_idle() {
            self.publish(None);
            self.give_back();
            self.watch_card();
            self.tend();
            self.save_uses();
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(sequence) => self.queue.push_back(*sequence),
            Command::Configure => {
                self.settings = self.shared.settings.borrow().clone();
                self.cache.set_limits(self.settings.cache);
                let stale = self.machine_is_stale();
                for resident in &mut self.residents {
                    resident.retiring |= stale || resident.options != self.settings.of(&resident.model.name).runner();
                }
            }
            Command::Unload(name, answer) => {
                // A dropped sender says that it was not loaded.
                if let Some(resident) = self.residents.iter_mut().find(|resident| resident.model.name == name) {
                    resident.retiring = true;
                    self.unloading.push((name, answer));
                }
            }
            Command::Forecast(model, answer) => drop(answer.send(Some(self.forecast(&model)))),
            Command::List(answer) => drop(answer.send(self.cache.list())),
            Command::Clear(name, answer) => {
                let removed = self.cache.clear(name.as_deref());
                self.freed = Some(Instant::now());
                self.publish(None);
                answer.send(removed).ok();
            }
            Command::Stop(grace, answer) => {
                self.stop_by(Instant::now() + grace.min(Duration::from_secs(u32::MAX.into())));
                self.stoppers.push(answer);
            }
            Command::Wake => {}
        }
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.residents.iter().all(|resident| resident.sequences.is_empty())
    }

    /// Fills the expert caches a little. Returns whether there is more to do; a failure shows at the next step.
    fn tidy(&mut self) -> bool {
        self.residents.iter_mut().any(|resident| resident.runner.tidy().unwrap_or(false))
    }

    fn sleep(&mut self, inbox: &mpsc::Receiver<Command>) {
        if self.freed.take_if(|freed| freed.elapsed() >= REST).is_some() {
            heap::trim();
        }
        let expiries = self.residents.iter().filter_map(|it| it.expires(self.settings.of(&it.model.name)));
        let due = expiries.chain(self.cache.due()).chain(self.watch.due).chain(self.freed.map(|at| at + REST)).min();
        self.shared.turn.send_replace(None);
        let timeout = due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
        if let Ok(command) = inbox.recv_timeout(timeout) {
            self.obey(command);
        }
    }

    fn tend(&mut self) {
        let doing = |activity| self.residents.iter().any(|resident| resident.activity() == activity);
        let activity = [Activity::Writing, Activity::Reading].into_iter().find(|&activity| doing(activity));
        let crowded = || self.residents.iter().any(|resident| resident.runner.crowded());
        self.cache.tend(activity.unwrap_or(Activity::Idle), crowded);
    }

    /// Gives a step to the busy model that has had the least time.
    fn step(&mut self) {
        let busy = || self.residents.iter().enumerate().filter(|(_, resident)| !resident.sequences.is_empty());
        let Some((index, _)) = busy().min_by(|a, b| a.1.spent.total_cmp(&b.1.spent)) else { return };
        let (rivals, began) = (busy().count() > 1, Instant::now());
        let restored = self.residents[index].restore(&mut self.cache, &mut self.counters);
        // Now the cache knows what is in use, and the rest can be saved while the step runs.
        self.tend();
        let resident = &mut self.residents[index];
        let draft = self.settings.of(&resident.model.name).draft;
        let result = restored.and_then(|()| resident.step(&mut self.cache, &mut self.counters, rivals, draft));
        // Time that a model was idle for earns it nothing.
        self.spent = self.spent.max(resident.spent);
        resident.spent = self.spent + began.elapsed().as_secs_f64();
        if let Err(error) = result {
            self.abort(index, error);
        }
    }

    fn reap(&mut self) {
        while let Some(index) = self.queue.iter().position(Sequence::is_over) {
            let sequence = self.dequeue(index);
            self.ended.push(sequence);
        }
        self.residents.iter_mut().for_each(|resident| resident.reap(&mut self.cache, &mut self.ended));
    }

    pub fn dequeue(&mut self, index: usize) -> Sequence {
        self.shared.waiting.fetch_sub(1, Relaxed);
        self.queue.remove(index).expect("the index is within the queue")
    }

    /// Nothing says what a panic left half done, so no runner is trusted. Without one, it came from the queue.
    fn recover(&mut self, error: EngineError) {
        if self.residents.is_empty() {
            self.queue.iter_mut().for_each(|waiter| waiter.fail(error.clone()));
        }
        while !self.residents.is_empty() {
            self.abort(0, error.clone());
        }
    }

    /// Fails a model's requests and drops its runner, with the state that only it holds. The next request loads it anew.
    fn abort(&mut self, index: usize, error: EngineError) {
        for mut sequence in self.residents[index].sequences.drain(..) {
            sequence.fail(error.clone());
            sequence.pages.clear();
            self.ended.push(sequence);
        }
        self.unload(index, false);
        self.note(error);
    }

    /// Shows a failure of the engine's own in the status. After the loss of the device, the engine stops.
    pub fn note(&mut self, error: EngineError) {
        log::error!("{error}");
        self.fault = Some(error.to_string());
        if let EngineError::DeviceLost(_) = error {
            self.shared.close(error);
            self.stop_by(Instant::now());
        }
    }

    fn stop_by(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    fn save_uses(&mut self) {
        let steps = self.counters.steps;
        if steps > 0 && self.uses_saved.is_none_or(|(time, then)| then < steps && time.elapsed() > USES_AGE) {
            self.residents.iter().for_each(|resident| resident.save_uses(&self.uses));
            self.uses_saved = Some((Instant::now(), steps));
        }
    }

    /// Updates the status, and then lets the sequences that are over say so.
    pub fn publish(&mut self, loading: Option<&str>) {
        let ended = std::mem::take(&mut self.ended);
        if !ended.is_empty() {
            self.freed = Some(Instant::now());
        }
        for sequence in ended.iter().filter(|sequence| !sequence.tokens.is_empty()) {
            match &sequence.outcome {
                None => self.counters.cancelled += 1,
                Some(Ok(_)) => (self.counters.finished, self.fault) = (self.counters.finished + 1, None),
                Some(Err(_)) => self.counters.failed += 1,
            }
        }
        if ended.iter().any(|sequence| sequence.outcome == Some(Err(EngineError::NotFinite))) {
            self.note(EngineError::NotFinite);
        }
        let models = self.residents.iter().map(|resident| resident.status(self.settings.of(&resident.model.name)));
        let loading = loading.map(|name| ModelStatus { name: name.into(), loading: true, ..ModelStatus::default() });
        self.shared.status.send_replace(EngineStatus {
            models: models.chain(loading).collect(),
            waiting: self.queue.len(),
            cache: self.cache.size(),
            counters: Counters { disk_written_bytes: self.cache.written(), ..self.counters },
            fault: self.fault.clone(),
        });
        let narrowed = self.residents.iter().filter(|resident| resident.is_narrowed());
        self.shared.narrowed.send_replace(narrowed.map(|it| (it.model.name.clone(), it.runner.context())).collect());
        self.published = Instant::now();
    }

    /// Ends what still runs, keeping what it has read, and saves all that is worth saving.
    fn wind_up(mut self) {
        self.shared.close(EngineError::Stopping);
        let why = self.shared.closed.borrow().clone().map(Err);
        let running = self.residents.iter_mut().flat_map(|resident| &mut resident.sequences);
        running.chain(&mut self.queue).for_each(|sequence| sequence.outcome = why.clone());
        self.reap();
        self.publish(None);
        self.cache.flush(Instant::now() + FLUSH);
        while let Some(resident) = self.residents.first() {
            resident.save_uses(&self.uses);
            self.unload(0, false);
        }
        self.give_back();
        self.publish(None);
        self.shared.turn.send_replace(None);
    }
}

/// Turns a panic into its message.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        message.unwrap_or("a panic").into()
    })
}
