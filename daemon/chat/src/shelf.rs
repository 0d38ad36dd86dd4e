//! Finds the model that a request names, and keeps those that have been used ready.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use hearth_models::{Library, Model, Plugins};
use hearth_plugin::{Dialect, Header, Meta};

use crate::codec::Codec;
use crate::recent::lock;
use crate::{Error, Result, Settings};

/// The configuration, as one request sees it from start to end.
pub struct Config {
    pub library: Library,
    pub plugins: Arc<Plugins>,
    pub settings: Settings,
}

/// The models that have been used.
#[derive(Default)]
pub struct Shelf {
    opened: Mutex<HashMap<String, Arc<Opened>>>,
    /// The name of the one that last got a request.
    pub last: Mutex<Option<String>>,
}

/// A model, with the template and the dialect that it is used with.
pub struct Opened {
    pub model: Arc<Model>,
    pub template: String,
    pub dialect: Dialect,
    codec: OnceLock<Result<Arc<Codec>>>,
}

impl Opened {
    /// The first call builds it, while any others wait.
    pub fn codec(&self) -> Result<Arc<Codec>> {
        let build = || Codec::new(self.model.gguf.header(), &self.template, self.dialect.clone()).map(Arc::new);
        self.codec.get_or_init(build).clone()
    }

    pub fn is_ready(&self) -> bool {
        self.codec.get().is_some()
    }
}

impl Shelf {
    /// Withdraws the models that fail a test, so that the engine lets go of them too.
    pub fn retain(&self, keeps: impl Fn(&Model) -> bool) {
        let all = Vec::from_iter(lock(&self.opened).values().map(|opened| opened.model.clone()));
        for model in all.iter().filter(|model| !keeps(model)) {
            log::info!(model = model.name.as_str(); "{} is gone or has changed", model.gguf.path().display());
            model.gguf.withdraw();
        }
        lock(&self.opened).retain(|_, opened| !opened.model.gguf.is_withdrawn());
    }

    pub fn open(&self, config: &Config, name: &str) -> Result<Arc<Opened>> {
        // Not every file system reports changes.
        self.retain(|model| model.gguf.is_current());
        let model = self.resolve(config, name)?;
        let header = model.gguf.header();
        let own = config.settings.of(&model.name).template.as_deref();
        let template = own.unwrap_or(header.chat_template());
        let mut opened = lock(&self.opened);
        if let Some(same) = opened.get(&model.name).filter(|o| Arc::ptr_eq(&o.model, &model) && o.template == template)
        {
            return Ok(same.clone());
        }
        let dialect = match own {
            Some(own) => config.plugins.dialect(&with_template(header, own)).map_err(unfit)?,
            None => model.dialect.clone(),
        };
        let new = Arc::new(Opened { template: template.into(), dialect, codec: OnceLock::new(), model });
        opened.insert(new.model.name.clone(), new.clone());
        Ok(new)
    }

    fn resolve(&self, Config { library, plugins, settings }: &Config, name: &str) -> Result<Arc<Model>> {
        let known = || library.list(plugins).models.into_iter().map(|entry| entry.name).collect::<Vec<_>>();
        let name = match (name, &settings.default_model) {
            ("", Some(default)) => default.clone(),
            ("", None) => match &known()[..] {
                [only] => only.clone(),
                _ => lock(&self.last).clone().unwrap_or_default(),
            },
            _ => name.into(),
        };
        for candidate in [settings.aliases.get(&name).unwrap_or(&name)].into_iter().chain(settings.aliases.get("*")) {
            match library.open(candidate, plugins) {
                Err(hearth_models::Error::NotFound { .. }) => {}
                found => return found.map_err(unfit),
            }
        }
        Err(Error::UnknownModel { name, known: known() })
    }
}

/// A plugin chooses the dialect by the template, so it has to see the one that is used.
fn with_template(header: &Header, template: &str) -> Header {
    let mut header = header.clone();
    header.metadata.insert("tokenizer.chat_template".into(), Meta::Text(template.into()));
    header
}

fn unfit(error: hearth_models::Error) -> Error {
    Error::Model(error.to_string())
}
