//! The engine as other threads see it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use hearth_models::Model;
use hearth_plugin::Op;
use tokio::sync::mpsc::WeakUnboundedSender;
use tokio::sync::{oneshot, watch};

use super::cache::{Cache, Folder};
use super::sequence::Sequence;
use super::worker::Worker;
use super::{CacheEntry, EngineError, EngineStatus, Event, Events, Request, Settings};
use crate::forecast::Forecast;

/// A handle on the engine's thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Handle>);

struct Handle {
    commands: mpsc::Sender<Command>,
    shared: Arc<Shared>,
    requests: AtomicU64,
    /// Those who must be told if the engine's thread hangs.
    clients: Mutex<Vec<WeakUnboundedSender<Event>>>,
}

/// What the handles can see without waiting for a step.
pub struct Shared {
    pub settings: watch::Sender<Settings>,
    pub status: watch::Sender<EngineStatus>,
    /// The loaded models whose context the card limits, and to what.
    pub narrowed: watch::Sender<HashMap<String, usize>>,
    /// Why no more requests are taken.
    pub closed: watch::Sender<Option<EngineError>>,
    /// When the present turn began, unless the engine is asleep.
    pub turn: watch::Sender<Option<Instant>>,
    /// Requests that were accepted and have not left the queue.
    pub waiting: AtomicUsize,
}

pub enum Command {
    Submit(Box<Sequence>),
    Configure,
    Unload(String, oneshot::Sender<bool>),
    Forecast(Arc<Model>, oneshot::Sender<Option<Result<Forecast, EngineError>>>),
    List(oneshot::Sender<Vec<CacheEntry>>),
    Clear(Option<String>, oneshot::Sender<Vec<CacheEntry>>),
    Stop(Duration, oneshot::Sender<()>),
    Wake,
}

impl Engine {
    /// Starts the engine's thread. It touches no device until a model is needed.
    pub fn start(settings: Settings) -> io::Result<Engine> {
        let (commands, inbox) = mpsc::channel();
        let waker = commands.clone();
        let wake = move || drop(waker.send(Command::Wake));
        let cache = Cache::open(Folder(settings.cache_dir.join("prompts")), settings.cache, wake)?;
        let shared = Arc::new(Shared {
            settings: watch::Sender::new(settings),
            status: watch::Sender::default(),
            narrowed: watch::Sender::default(),
            closed: watch::Sender::default(),
            turn: watch::Sender::default(),
            waiting: AtomicUsize::new(0),
        });
        let theirs = shared.clone();
        thread::Builder::new().name("hearth-engine".into()).spawn(move || Worker::new(theirs, cache).run(inbox))?;
        Ok(Engine(Arc::new(Handle { commands, shared, requests: AtomicU64::new(0), clients: Mutex::default() })))
    }

    /// Queues a request. Whatever is wrong with the request itself is refused here, before any model is loaded.
    pub fn submit(&self, request: Request) -> Result<Events, EngineError> {
        let (tokens, maximum) = (request.prompt.len(), self.context(&request.model));
        if tokens == 0 {
            return Err(EngineError::EmptyPrompt);
        } else if tokens > maximum {
            return Err(EngineError::TooLong { tokens, maximum });
        }
        request.sampling.check()?;
        let vocabulary = vocabulary(&request.model)?;
        let biased = request.sampling.logit_bias.iter().map(|(token, _)| token);
        if let Some(&token) = request.prompt.iter().chain(biased).find(|&&token| token as usize >= vocabulary) {
            return Err(EngineError::UnknownToken { token, vocabulary });
        }
        self.enqueue(request, vocabulary)
    }

    fn enqueue(&self, request: Request, vocabulary: usize) -> Result<Events, EngineError> {
        let Handle { commands, shared, requests, clients } = &*self.0;
        shared.closed.borrow().clone().map_or(Ok(()), Err)?;
        let most = shared.settings.borrow().queue.max(1);
        let counted = shared.waiting.fetch_update(Relaxed, Relaxed, |waiting| (waiting < most).then_some(waiting + 1));
        counted.map_err(|waiting| EngineError::QueueFull { waiting })?;
        let (sequence, events) = Sequence::new(request, requests.fetch_add(1, Relaxed), vocabulary);
        let mut clients = clients.lock().expect("queueing does not panic");
        clients.retain(|client| client.strong_count() > 0);
        clients.push(sequence.client());
        commands.send(Command::Submit(Box::new(sequence))).map_err(|_| EngineError::Stopping)?;
        Ok(events)
    }

    /// The most tokens in prompt and reply together. It may shrink when the model is loaded onto a small card.
    pub fn context(&self, model: &Model) -> usize {
        self.context_of(&model.name, model.graph.context)
    }

    /// The same for a model that is not open, which was `trained` for so many tokens.
    pub fn context_of(&self, name: &str, trained: usize) -> usize {
        let (settings, narrowed) = (self.0.shared.settings.borrow(), self.0.shared.narrowed.borrow());
        settings.of(name).context.into_iter().chain(narrowed.get(name).copied()).fold(trained, usize::min)
    }

    /// Replaces the settings.
    pub fn configure(&self, mut settings: Settings) {
        self.0.shared.settings.send_modify(|current| {
            settings.cache_dir = current.cache_dir.clone();
            *current = settings;
        });
        self.0.commands.send(Command::Configure).ok();
    }

    /// The status as of a recent step. It waits for none.
    pub fn status(&self) -> EngineStatus {
        EngineStatus { waiting: self.0.shared.waiting.load(Relaxed), ..self.0.shared.status.borrow().clone() }
    }

    /// How long the present step has taken, for a watchdog. It should be ten seconds at most, but may have to wait for
    /// a slow disk. A load has a deadline of its own.
    pub fn stalled(&self) -> Duration {
        self.0.shared.turn.borrow().map_or(Duration::ZERO, |began| began.elapsed())
    }

    /// For a watchdog that has found the engine hung: fails all requests with this cause, and takes no more.
    pub fn give_up(&self, cause: String) {
        let (error, shared) = (EngineError::Stalled(cause), &self.0.shared);
        shared.close(error.clone());
        shared.status.send_modify(|status| status.fault = Some(error.to_string()));
        let clients = self.0.clients.lock().expect("queueing does not panic");
        for client in clients.iter().filter_map(WeakUnboundedSender::upgrade) {
            client.send(Event::Failed(error.clone())).ok();
        }
    }

    /// What a load would put where, once other models have made room.
    pub async fn forecast(&self, model: Arc<Model>) -> Result<Forecast, EngineError> {
        self.ask(|answer| Command::Forecast(model, answer)).await.unwrap_or(Err(EngineError::Stopping))
    }

    /// Loads a model, in its turn among the requests.
    pub async fn load(&self, model: Arc<Model>, keep_alive: Option<Duration>) -> Result<(), EngineError> {
        match self.enqueue(Request { keep_alive, ..Request::new(model, vec![]) }, 0)?.recv().await {
            Some(Event::Failed(error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Unloads a model once its running requests have ended. Returns whether it was loaded.
    pub async fn unload(&self, name: &str) -> bool {
        self.ask(|answer| Command::Unload(name.into(), answer)).await
    }

    /// What the prompt cache holds.
    pub async fn cache(&self) -> Vec<CacheEntry> {
        self.ask(Command::List).await
    }

    /// Empties the prompt cache, for one model or for all, and returns what it held.
    pub async fn clear_cache(&self, name: Option<&str>) -> Vec<CacheEntry> {
        self.ask(|answer| Command::Clear(name.map(String::from), answer)).await
    }

    /// Takes no more requests, gives those that it has `grace` to end, saves the caches and unloads all models.
    pub async fn stop(&self, grace: Duration) {
        self.0.shared.close(EngineError::Stopping);
        self.ask(|answer| Command::Stop(grace, answer)).await
    }

    /// Waits until the GPU is lost, and says why. Only a new process can use it again.
    pub async fn lost(&self) -> String {
        let mut closed = self.0.shared.closed.subscribe();
        let lost = closed.wait_for(|closed| matches!(closed, Some(EngineError::DeviceLost(_)))).await;
        lost.ok().and_then(|error| error.as_ref().map(EngineError::to_string)).unwrap_or_default()
    }

    /// An engine that has stopped answers with the default.
    async fn ask<T: Default>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> T {
        let (sender, answer) = oneshot::channel();
        self.0.commands.send(command(sender)).ok();
        answer.await.unwrap_or_default()
    }
}

impl Shared {
    pub fn is_lost(&self) -> bool {
        matches!(*self.closed.borrow(), Some(EngineError::DeviceLost(_)))
    }

    pub fn close(&self, why: EngineError) {
        self.closed.send_modify(|closed| _ = closed.get_or_insert(why));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.commands.send(Command::Stop(Duration::ZERO, oneshot::channel().0)).ok();
    }
}

/// The number of tokens that a model knows, from its file.
fn vocabulary(model: &Model) -> Result<usize, EngineError> {
    if let Some(Op::Embed { table }) = model.graph.ops.first()
        && let Some(&[_, rows]) = model.gguf.tensor(&table.tensor).map(|tensor| &tensor.shape[..])
    {
        return Ok(table.rows.as_ref().map_or(rows, ExactSizeIterator::len).min(rows));
    }
    let cause = "its graph does not begin with a table of the file's token embeddings".into();
    Err(EngineError::Load { model: model.name.clone(), cause })
}
