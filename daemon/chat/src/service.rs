//! The entry point: runs requests against the models of a library.

use std::sync::{Arc, Mutex};

use hearth_engine::{Engine, Events};
use hearth_models::{Entry, Library, Model, Plugins};

use crate::prepare::{Prepared, Preparer};
use crate::reader::Reader;
use crate::recent::lock;
use crate::shelf::{Config, Opened, Shelf};
use crate::{Error, Event, ModelDetails, ModelInfo, Piece, Request, Result, Settings};

/// Serves conversations. Clones share everything.
#[derive(Clone)]
pub struct Service(Arc<Shared>);

struct Shared {
    engine: Engine,
    config: Mutex<Arc<Config>>,
    shelf: Shelf,
}

/// A reply that is being written. Dropping it cancels the request.
pub struct Reply {
    model: String,
    reader: Reader,
    /// Absent once the reply has ended or failed.
    engine: Option<Events>,
}

impl Service {
    /// Serves the models of `library` on `engine`.
    pub fn new(engine: Engine, library: Library, plugins: Arc<Plugins>, settings: Settings) -> Self {
        let config = Mutex::new(Arc::new(Config { library, plugins, settings }));
        Self(Arc::new(Shared { engine, config, shelf: Shelf::default() }))
    }

    /// Replaces the configuration, and withdraws the models that `library` no longer offers. Running requests keep the
    /// configuration and the model that they began with.
    pub fn configure(&self, library: Library, plugins: Arc<Plugins>, settings: Settings) {
        *lock(&self.0.config) = Arc::new(Config { library: library.clone(), plugins, settings });
        self.0.shelf.retain(|model| library.offers(model));
    }

    /// The engine behind it.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// Queues a request. Every refusal comes from here, before any event.
    pub async fn start(&self, request: Request) -> Result<Reply> {
        self.with(request.model.clone(), move |shared, config, opened| {
            let (engine, model) = (&shared.engine, opened.model.clone());
            let Request { logprobs, keep_alive, .. } = request;
            // The weights can load while the tokenizer is built, unless that would unload a model for a request
            // that may yet be refused.
            if !opened.is_ready() && engine.status().models.is_empty() {
                let (engine, model) = (engine.clone(), model.clone());
                tokio::spawn(async move { engine.load(model, keep_alive).await });
            }
            let (settings, context) = (config.settings.of(&model.name), engine.context(&model));
            let Prepared { prompt, max_tokens, stop_tokens, sampling, constraint, score_prompt, reader } =
                Preparer { codec: &opened.codec()?, settings, context }.prepare(request)?;
            let name = model.name.clone();
            let events = engine.submit(hearth_engine::Request {
                boundaries: prompt.boundaries,
                max_tokens,
                stop_tokens,
                sampling,
                logprobs,
                score_prompt,
                constraint,
                keep_alive,
                ..hearth_engine::Request::new(model, prompt.tokens)
            })?;
            *lock(&shared.shelf.last) = Some(name.clone());
            Ok(Reply { model: name, reader, engine: Some(events) })
        })
        .await
    }

    /// The number of tokens in a request's prompt, whether or not it fits.
    pub async fn count(&self, request: Request) -> Result<usize> {
        self.with(request.model, move |shared, config, opened| {
            let (settings, context) = (config.settings.of(&opened.model.name), shared.engine.context(&opened.model));
            Ok(Preparer { codec: &opened.codec()?, settings, context }.prompt(request.input)?.tokens.len())
        })
        .await
    }

    /// The tokens of `text`, in which control tokens count as such. `add_bos` adds the BOS if the model wants one.
    pub async fn tokenize(&self, model: &str, text: String, add_bos: bool) -> Result<Vec<Piece>> {
        self.with(model.into(), move |_, _, opened| {
            let tokenizer = &opened.codec()?.tokenizer;
            let tokens = tokenizer.encode(&text)?;
            let tokens = if add_bos { tokenizer.begin(tokens) } else { tokens };
            Ok(tokens.into_iter().map(|id| tokenizer.piece(id)).collect())
        })
        .await
    }

    /// The text of `tokens`, control tokens included.
    pub async fn detokenize(&self, model: &str, tokens: Vec<u32>) -> Result<String> {
        self.with(model.into(), move |_, _, opened| {
            let tokenizer = &opened.codec()?.tokenizer;
            let vocabulary = tokenizer.vocabulary.len();
            match tokens.iter().find(|&&token| token as usize >= vocabulary) {
                Some(&token) => Err(hearth_engine::EngineError::UnknownToken { token, vocabulary }.into()),
                None => Ok(tokenizer.decode(&tokens)),
            }
        })
        .await
    }

    /// The models that can be served, by name. Bad files are logged and left out.
    pub async fn models(&self) -> Vec<ModelInfo> {
        let list = |shared: &Shared, config: &Config| {
            let entries = config.library.list(&config.plugins).models;
            Ok(entries.into_iter().map(|entry| shared.info(config, entry)).collect())
        };
        self.blocking(list).await.unwrap_or_default()
    }

    /// The model with this name or alias, described.
    pub async fn show(&self, model: &str) -> Result<ModelDetails> {
        self.with(model.into(), |shared, config, opened| {
            Ok(ModelDetails {
                info: shared.info(config, opened.model.entry()),
                template: opened.template.clone(),
                tools: opened.dialect.calls.is_some(),
                thinking: opened.dialect.thinking.is_some(),
            })
        })
        .await
    }

    /// The model with this name or alias, as the engine takes it.
    pub async fn model(&self, model: &str) -> Result<Arc<Model>> {
        self.with(model.into(), |_, _, opened| Ok(opened.model.clone())).await
    }

    async fn with<T: Send + 'static>(
        &self,
        model: String,
        work: impl FnOnce(&Shared, &Config, &Opened) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.blocking(move |shared, config| work(shared, config, &*shared.shelf.open(config, &model)?)).await
    }

    /// Reading files and encoding prompts must not hold up the streams of other requests.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared, &Config) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (shared, config) = (self.0.clone(), lock(&self.0.config).clone());
        let result = tokio::task::spawn_blocking(move || work(&shared, &config)).await;
        result.map_err(|error| Error::Engine(format!("the request could not be prepared: {error}")))?
    }
}

impl Shared {
    fn info(&self, config: &Config, entry: Entry) -> ModelInfo {
        let aliases = config.settings.aliases.iter().filter(|&(alias, name)| alias != "*" && *name == entry.name);
        ModelInfo {
            aliases: aliases.map(|(alias, _)| alias.clone()).collect(),
            context: self.engine.context_of(&entry.name, entry.context),
            entry,
        }
    }
}

impl Reply {
    /// The name of the model that writes it.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The number of tokens in its prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.reader.usage.prompt
    }

    /// The next event; nothing after [`Event::Done`] or an error. Cancelling the wait loses nothing.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        while self.reader.events.is_empty() {
            let event = self.engine.as_mut()?.recv().await;
            let event = event.ok_or_else(|| Error::Unavailable("the engine has stopped".into()));
            let read = event.and_then(|event| self.reader.read(event));
            self.engine.take_if(|_| read.is_err() || self.reader.done);
            if let Err(error) = read {
                return Some(Err(error));
            }
        }
        self.reader.events.pop_front().map(Ok)
    }
}
