//! The configuration: defaults, then `hearth.toml`, then flags, checked as a whole.

pub mod folders;
mod parts;
mod settings;
#[cfg(test)]
mod tests;
mod values;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use settings::Flag;
pub use settings::{Applies, Config, SETTINGS};
use toml::de::DeTable;
use toml::{Table, Value};
pub use values::{Level, Listen, Period};

/// The commented default file.
pub const DEFAULT: &str = include_str!("../../../../config/hearth.toml");

/// Where a configuration comes from: the command line's file and flags.
#[derive(Clone)]
pub struct Source {
    pub path: PathBuf,
    /// The file was asked for, or has been seen, so that it is an error for it to be missing.
    pub required: bool,
    flags: Table,
}

impl Source {
    /// Reads and checks the configuration.
    pub fn load(&self) -> Result<Config> {
        let text = match fs::read_to_string(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.required => String::new(),
            text => text.with_context(|| format!("cannot read {}", self.path.display()))?,
        };
        self.parse(&text)
    }

    fn parse(&self, text: &str) -> Result<Config> {
        let file = self.path.display();
        let mut config: Config = toml::from_str(text).map_err(|error| anyhow!("{file}:{}", explain(&error, text)))?;
        config.resolve(self.folder());
        for (key, value) in &self.flags {
            let given = Table::from_iter([(key.clone(), value.clone())]).try_into::<Config>();
            let mut given = given.map_err(|error| anyhow!("--{}: {}", flag_name(key), error.message()))?;
            given.resolve(&env::current_dir()?);
            config.take(key, &given);
        }
        ensure!(!config.models_dir.0.is_empty(), "{file}: `models_dir` needs at least one folder");
        config.check_exposure(config.listen)?;
        config.chat()?;
        Ok(config)
    }

    /// The socket that is configured, whatever else may be wrong with the file.
    pub fn socket(&self) -> PathBuf {
        let text = fs::read_to_string(&self.path).unwrap_or_default();
        let file = DeTable::parse_recoverable(&text).0.into_inner();
        let written = file.get("socket").and_then(|socket| socket.get_ref().as_str());
        let written = written.map(|socket| folders::resolve(socket.as_ref(), self.folder()));
        self.flags.get("socket").and_then(Value::as_str).map(PathBuf::from).or(written).unwrap_or_else(folders::socket)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The same, with no TCP port.
    pub fn without_port(mut self) -> Self {
        self.flags.insert("listen".into(), "off".into());
        self
    }

    /// The flags that were given, for another `hearth` to get the same configuration.
    pub fn arguments(&self) -> Vec<String> {
        let mut arguments = Vec::from_iter(self.required.then(|| format!("--config={}", self.path.display())));
        for (key, value) in &self.flags {
            for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                let text = value.as_str().map_or_else(|| value.to_string(), String::from);
                arguments.push(format!("--{}={text}", flag_name(key)));
            }
        }
        arguments
    }
}

impl Config {
    /// Refuses to serve the network at `listen` to all comers, unless that is asked for.
    pub fn check_exposure(&self, listen: Listen) -> Result<()> {
        let Some(address) = listen.0.filter(|address| !address.ip().to_canonical().is_loopback()) else {
            return Ok(());
        };
        ensure!(
            !self.api_keys.0.is_empty() || self.allow_no_key,
            "listening on {address} lets other machines in: set `api_keys`, or waive that with `allow_no_key = true`"
        );
        Ok(())
    }

    /// A warning for each model that is named but not there, and for each closed folder. Neither is an error,
    /// as a model may yet be pulled.
    pub fn unknown_names(&self) -> Vec<String> {
        let library = self.library();
        let own = self.models.keys().filter_map(|name| match library.find(name) {
            Ok((found, _)) => (found != *name).then(|| format!("[models.{name:?}] must be spelt [models.{found:?}]")),
            Err(_) => Some(format!("[models.{name:?}] names no model; `hearth ls` lists them")),
        });
        let default = self.default_model.iter().filter(|name| !self.aliases.contains_key(*name));
        let missing = self.aliases.values().chain(default).filter(|name| library.find(name).is_err());
        let missing = missing.map(|name| format!("an alias or `default_model` names {name:?}, which is no model"));
        own.chain(missing).chain(library.closed().map(|error| error.to_string())).collect()
    }

    /// The template files that are named.
    pub fn templates(&self) -> impl Iterator<Item = &PathBuf> {
        self.models.values().flat_map(|model| &model.template).chain(&self.template)
    }

    fn resolve(&mut self, base: &Path) {
        let single = [&mut self.socket, &mut self.state_dir].into_iter();
        let lists = self.models_dir.0.iter_mut().chain(&mut self.plugin_dir.0);
        let templates = self.models.values_mut().flat_map(|model| &mut model.template).chain(&mut self.template);
        for path in single.chain(lists).chain(templates).chain(&mut self.gpu.nvrtc) {
            *path = folders::resolve(path, base);
        }
    }
}

/// An error's line and cause. The line's text is left out, as it may hold a secret.
fn explain(error: &toml::de::Error, text: &str) -> String {
    let before = &text[..text.floor_char_boundary(error.span().map_or(0, |span| span.start))];
    let line = before.rsplit('\n').next().unwrap_or_default().trim_start_matches([' ', '\t', '\u{feff}']);
    let number = before.matches('\n').count() + 1;
    // serde words it as: unknown field `a`, expected one of `b`, `c`
    let mut quoted = error.message().split('`').skip(1).step_by(2);
    let Some(key) = quoted.next().filter(|_| error.message().starts_with("unknown field")) else {
        let key = line.split_once('=').map(|(key, _)| format!("{}: ", key.trim())).unwrap_or_default();
        let types = [("a nonzero usize", "a whole number above 0"), ("usize", "a whole number"), ("f64", "a number")];
        let reword =
            |message: String, (rust, plain)| message.replace(&format!("expected {rust}"), &format!("expected {plain}"));
        // Text that was pasted from a web page has spaces that look right and are not.
        let odd =
            text.lines().nth(number - 1).and_then(|line| line.chars().find(|c| c.is_whitespace() && !c.is_ascii()));
        let hint = odd.map(|odd| format!("; the line has U+{:04X}, which is no plain space", u32::from(odd)));
        let cause = types.into_iter().fold(error.message().into(), reword);
        return format!("{number}: {key}{cause}{}", hint.unwrap_or_default());
    };
    let nearest = quoted.map(|known| (strsim::jaro_winkler(key, known), known)).max_by(|a, b| a.0.total_cmp(&b.0));
    let advice = match nearest {
        _ if line.starts_with("[models.") => "a name with a dot in it needs quotes: [models.\"name-1.5\"]".into(),
        _ if SETTINGS.iter().any(|setting| setting.key == key) => "it belongs above the first [table]".into(),
        Some((likeness, known)) if likeness > 0.75 => format!("did you mean `{known}`?"),
        _ => "`hearth config default` lists the keys".into(),
    };
    format!("{number}: unknown key `{key}`; {advice}")
}

fn flag_name(key: &str) -> String {
    key.replace('_', "-")
}

fn flags() -> impl Iterator<Item = (&'static str, &'static str, Flag)> {
    SETTINGS.iter().filter_map(|setting| Some((setting.key, setting.help, setting.flag?)))
}

impl clap::Args for Source {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config").long("config").value_name("FILE").env("HEARTH_CONFIG");
        let config = config.help("The configuration file [default: ~/.config/hearth/hearth.toml]");
        let settings = flags().map(|(key, help, flag)| {
            let arg = Arg::new(key).long(flag_name(key)).long_help(help);
            let arg = arg.help(help.split(". ").next().unwrap_or(help).trim_end_matches('.'));
            match flag {
                Flag::Number => arg.value_name("N").value_parser(clap::value_parser!(u32)),
                Flag::Text(name) => arg.value_name(name),
                Flag::Folders => arg.value_name("DIR").action(ArgAction::Append),
            }
        });
        command.args([config].into_iter().chain(settings).map(|arg| arg.global(true).help_heading("Settings")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Source {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = flags().filter_map(|(key, _, flag)| {
            let value = match flag {
                Flag::Number => Value::from(*matches.get_one::<u32>(key)?),
                Flag::Text(_) => Value::from(matches.get_one::<String>(key)?.as_str()),
                Flag::Folders => Value::from(Vec::from_iter(matches.get_many::<String>(key)?.cloned())),
            };
            Some((key.to_owned(), value))
        });
        let file = matches.get_one::<String>("config");
        let path = std::path::absolute(file.map_or_else(folders::config, PathBuf::from))?;
        Ok(Self { path, required: file.is_some(), flags: given.collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|source| *self = source)
    }
}
