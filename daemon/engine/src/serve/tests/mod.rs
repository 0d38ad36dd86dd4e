//! The whole engine on a pretended device. Every reply is checked against what its own prompt alone gives.

mod caching;
pub mod device;
mod serving;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use device::{ORDINARY, VOCABULARY};
use hearth_models::{Gguf, Model, Tensor};
use hearth_plugin::{Graph, Op, Weight};
use hearth_quant::Format;

use super::*;

const CONTEXT: usize = 20_000;
const NO_CARD: usize = 0;

struct Bench {
    engine: Engine,
    settings: Settings,
    dir: tempfile::TempDir,
}

/// A request under way.
struct Asked {
    prompt: Vec<u32>,
    events: Events,
}

/// A request that writes one token each time it is let, and holds up the engine's thread in between.
struct Gate {
    asked: Asked,
    reached: mpsc::Receiver<()>,
    open: mpsc::Sender<()>,
}

struct Waits(mpsc::Sender<()>, mpsc::Receiver<()>);

impl Bench {
    fn new(room: usize) -> Bench {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings { vram_mib: Some(room), ..Settings::new(dir.path().join("cache")) };
        Bench { engine: Engine::start(settings.clone()).unwrap(), settings, dir }
    }

    fn set(&mut self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings);
        self.engine.configure(self.settings.clone());
    }

    fn restart(&mut self) {
        wait(self.engine.stop(Duration::ZERO));
        self.engine = Engine::start(self.settings.clone()).unwrap();
    }

    /// Each call writes a different file.
    fn model(&self, name: &str) -> Arc<Model> {
        let path = self.dir.path().join(format!("{name}-{}.gguf", fastrand::u64(..)));
        let data = std::iter::repeat_with(|| fastrand::u8(..)).take(4 * VOCABULARY).collect();
        let table = Tensor { format: Format::F32, shape: vec![1, VOCABULARY], data };
        Gguf::write(&path, &BTreeMap::new(), &BTreeMap::from([("table".into(), table)])).unwrap();
        let ops = vec![Op::Embed { table: Weight { tensor: "table".into(), rows: None, columns: None } }];
        let graph = Graph { ops, context: CONTEXT, ignored: vec![], draft: None };
        Arc::new(Model { name: name.into(), gguf: Arc::new(Gguf::open(path).unwrap()), graph, dialect: <_>::default() })
    }

    fn send(&self, request: Request) -> Asked {
        Asked { prompt: request.prompt.clone(), events: self.engine.submit(request).unwrap() }
    }

    fn ask(&self, model: &Arc<Model>, prompt: &[u32], max_tokens: usize) -> Asked {
        self.send(Request { max_tokens, ..Request::new(model.clone(), prompt.to_vec()) })
    }

    /// How much of a prompt comes from the cache.
    fn cached(&self, model: &Arc<Model>, prompt: &[u32]) -> usize {
        self.ask(model, prompt, 3).done().1.cached
    }

    /// Returns when the engine is held up.
    fn gate(&self, model: &Arc<Model>, max_tokens: usize) -> Gate {
        let ((arrive, reached), (open, pass)) = (mpsc::channel(), mpsc::channel());
        let constraint = Some(Box::new(Waits(arrive, pass)) as _);
        let asked = self.send(Request { max_tokens, constraint, ..Request::new(model.clone(), vec![1]) });
        reached.recv().unwrap();
        Gate { asked, reached, open }
    }

    fn until(&self, holds: impl Fn(&EngineStatus) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !holds(&self.engine.status()) {
            assert!(Instant::now() < deadline, "{:?}", self.engine.status());
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn holds_card(&self) -> bool {
        device::OPEN.lock().unwrap().contains(&self.settings.cache_dir)
    }

    fn loaded(&self) -> Vec<String> {
        self.engine.status().models.into_iter().map(|model| model.name).collect()
    }
}

impl Asked {
    /// The prompt with its reply, which is checked.
    fn result(mut self) -> Result<(Vec<u32>, Usage), EngineError> {
        loop {
            match self.events.blocking_recv().expect("a last event") {
                Event::Token(token) => {
                    assert_eq!(token.id, device::next(&self.prompt), "at token {}", self.prompt.len());
                    self.prompt.push(token.id);
                }
                Event::Finished(finish, usage) => {
                    let stopped = usize::from(finish != Finish::Length);
                    assert_eq!(usage.prompt + usage.written, self.prompt.len() + stopped);
                    return Ok((self.prompt, usage));
                }
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        }
    }

    fn done(self) -> (Vec<u32>, Usage) {
        self.result().unwrap()
    }
}

impl Gate {
    fn step(&self) {
        self.open.send(()).unwrap();
        self.reached.recv().unwrap();
    }

    fn release(self) -> Asked {
        self.asked
    }
}

impl Constraint for Waits {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        self.0.send(()).ok();
        self.1.recv().ok();
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(..ORDINARY)).collect()
}

fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}
