//! Builds the daemon's parts from the configuration, and keeps them in step with it, the plugins and the models.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use hearth_api::Daemon;
use hearth_chat::Service;
use hearth_engine::Engine;
use hearth_models::{Library, Plugins};
use notify::RecommendedWatcher;
use tokio::sync::{mpsc, oneshot, watch};

use crate::config::{Applies, Config, Listen, SETTINGS, Source};
use crate::logging;

/// Editors save in several steps, and between them the file can be missing or empty.
const SETTLE: Duration = Duration::from_millis(100);

/// The running daemon.
pub struct Parts {
    pub engine: Engine,
    pub router: Router,
    /// The configuration in force.
    pub config: watch::Receiver<Config>,
    pub reload: Trigger,
}

/// Asks for a reload. Each message is dropped once its reload is done.
#[derive(Clone)]
pub struct Trigger(mpsc::UnboundedSender<oneshot::Sender<()>>);

impl Trigger {
    /// Asks at once; the result can be awaited, or dropped.
    pub fn pull(&self) -> oneshot::Receiver<()> {
        let (done, waiting) = oneshot::channel();
        let _ = self.0.send(done);
        waiting
    }
}

/// Starts the engine, and the thread that reloads. `listen` is what is really bound, which systemd may have chosen.
pub fn start(mut source: Source, config: Config, listen: Vec<SocketAddr>) -> Result<Parts> {
    check_exposure(&config, &listen)?;
    source.required |= source.path.exists();
    let plugins = Arc::new(config.plugins());
    report(&plugins);
    let chat = config.chat()?;
    let engine = Engine::start(config.engine()).context("cannot start the engine")?;
    let library = config.library();
    let service = Service::new(engine.clone(), library.clone(), plugins.clone(), chat.clone());
    let daemon = watch::Sender::new(Daemon {
        listen,
        keyed: !config.api_keys.0.is_empty(),
        config: source.path.display().to_string(),
        config_error: None,
        needs_restart: Vec::new(),
        library: library.clone(),
        plugins,
    });
    let (api, config) = (watch::Sender::new(config.api()), watch::Sender::new(config));
    let management = hearth_api::management(service.clone(), daemon.subscribe());
    let router = hearth_api::router(service.clone(), api.subscribe(), management);

    let (sender, mut asked) = mpsc::unbounded_channel();
    let parts = Parts { engine, router, config: config.subscribe(), reload: Trigger(sender) };
    let trigger = parts.reload.clone();
    let mut reloader = Reloader { source, service, chat, config, api, daemon, trigger, watchers: [None, None] };
    reloader.watch();
    std::thread::Builder::new().name("hearth-reload".into()).spawn(move || {
        reloader.watch_models(&library);
        reloader.check_names();
        while let Some(first) = asked.blocking_recv() {
            std::thread::sleep(SETTLE);
            let _waiting = Vec::from_iter(std::iter::from_fn(|| asked.try_recv().ok()).chain([first]));
            reloader.reload();
        }
    })?;
    Ok(parts)
}

struct Reloader {
    source: Source,
    service: Service,
    /// With the templates as they were last read.
    chat: hearth_chat::Settings,
    config: watch::Sender<Config>,
    api: watch::Sender<hearth_api::Settings>,
    daemon: watch::Sender<Daemon>,
    trigger: Trigger,
    /// Of the configuration with the files that it names, and of the model folders.
    watchers: [Option<RecommendedWatcher>; 2],
}

impl Reloader {
    fn reload(&mut self) {
        // Before reading, so that no later change is missed, and after, for the paths that are new.
        self.watch();
        let mut daemon = self.daemon.borrow().clone();
        let mut config = self.config.borrow().clone();
        let earlier = daemon.config_error.take();
        let changed = match self.read(&daemon.listen) {
            Ok(new) => adopt(&mut config, new, &mut daemon.needs_restart),
            Err(error) => {
                let error = daemon.config_error.insert(format!("{error:#}"));
                if earlier.as_ref() != Some(error) {
                    log::error!("{error}; the last good configuration stays in force");
                }
                Vec::new()
            }
        };

        let plugins = Arc::new(config.plugins());
        if plugins.loaded != daemon.plugins.loaded || plugins.refused.len() != daemon.plugins.refused.len() {
            report(&plugins);
        }
        (daemon.library, daemon.plugins, daemon.keyed) = (config.library(), plugins, !config.api_keys.0.is_empty());
        logging::set_level(config.log_level);
        self.watch_models(&daemon.library);
        self.service.configure(daemon.library.clone(), daemon.plugins.clone(), self.chat.clone());
        // This also wakes the engine, to unload what has just been withdrawn.
        self.service.engine().configure(config.engine());
        self.api.send_replace(config.api());
        self.config.send_replace(config);
        self.daemon.send_replace(daemon);
        if !changed.is_empty() {
            self.watch();
            self.check_names();
            log::info!("configuration reloaded: {}", changed.join(", "));
        }
    }

    fn read(&mut self, listen: &[SocketAddr]) -> Result<Config> {
        self.source.required |= self.source.path.exists();
        let config = self.source.load()?;
        check_exposure(&config, listen)?;
        self.chat = config.chat()?;
        Ok(config)
    }

    fn watch(&mut self) {
        let config = self.config.borrow();
        let paths = config.plugin_dir.0.iter().chain(config.templates()).chain([&self.source.path]);
        self.watchers[0] = self.watcher(&Vec::from_iter(paths.cloned()), |_| true).or(self.watchers[0].take());
    }

    fn watch_models(&mut self, library: &Library) {
        let matters =
            |path: &Path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf")) || path.is_dir();
        self.watchers[1] = self.watcher(&library.places(), matters).or(self.watchers[1].take());
    }

    fn watcher(&self, paths: &[PathBuf], matters: fn(&Path) -> bool) -> Option<RecommendedWatcher> {
        let trigger = self.trigger.clone();
        let watcher = super::watch::watch(paths, matters, move || drop(trigger.pull()));
        watcher.inspect_err(|error| log::warn!("cannot watch files, so changes need SIGHUP: {error}")).ok()
    }

    fn check_names(&self) {
        self.config.borrow().unknown_names().iter().for_each(|warning| log::warn!("{warning}"));
    }
}

/// Takes over the values that can change now and gives their keys. The keys of the others go to `waiting`.
fn adopt(config: &mut Config, mut new: Config, waiting: &mut Vec<&'static str>) -> Vec<&'static str> {
    let earlier = std::mem::take(waiting);
    let fixed = SETTINGS.iter().filter(|setting| setting.applies == Applies::Restart);
    waiting.extend(fixed.map(|setting| setting.key).filter(|key| new.take(key, config)));
    if !waiting.is_empty() && *waiting != earlier {
        log::warn!("a restart is needed for: {}", waiting.join(", "));
    }
    SETTINGS.iter().map(|setting| setting.key).filter(|key| config.take(key, &new)).collect()
}

fn check_exposure(config: &Config, listen: &[SocketAddr]) -> Result<()> {
    listen.iter().try_for_each(|&address| config.check_exposure(Listen(Some(address))))
}

fn report(plugins: &Plugins) {
    plugins.refused.iter().for_each(|error| log::warn!("{error}"));
    log::info!("plugins: {}", Vec::from_iter(plugins.loaded.iter().map(|plugin| plugin.name())).join(", "));
}
