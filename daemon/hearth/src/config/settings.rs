//! Every setting, declared once: its key, type, default, flag and when a change applies.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use hearth_engine::{CacheLimits, GpuOptions, Kv};
use serde::{Deserialize, Serialize};

use super::folders;
use super::values::{Key, Level, List, Listen, Period, Within};

/// What is known about a key.
pub struct Setting {
    pub key: &'static str,
    pub help: &'static str,
    pub applies: Applies,
    /// Present where `hearth serve` has a flag of the same name.
    pub flag: Option<Flag>,
}

/// When a changed value takes effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Applies {
    /// From the next request on.
    Live,
    /// Once running requests have ended and the models have been loaded again.
    Reload,
    /// When the daemon next starts.
    Restart,
}

/// What a flag takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Flag {
    Number,
    Text(&'static str),
    /// It may be given several times.
    Folders,
}

/// Declares [`Config`], and [`Model`] for the keys that may also stand under `[models.NAME]`.
macro_rules! settings {
    (
        daemon { $( $(#[doc = $doc:literal])+ $key:ident: $type:ty = $default:expr, $applies:ident $(, $flag:expr)?; )+ }
        model { $( $(#[doc = $mdoc:literal])+ $mkey:ident: $mtype:ty, $mapplies:ident; )+ }
    ) => {
        /// The whole configuration. It is never changed in place: a new value replaces it.
        #[derive(Clone, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Config {
            $(pub $key: $type,)+
            $(pub $mkey: Option<$mtype>,)+
        }

        /// What is set for one model.
        #[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Model {
            $(pub $mkey: Option<$mtype>,)+
        }

        pub const SETTINGS: &[Setting] = &[
            $(settings!(@entry $key, $($doc)+, $applies $(, $flag)?),)+
            $(settings!(@entry $mkey, $($mdoc)+, $mapplies),)+
        ];

        impl Default for Config {
            fn default() -> Self {
                Self { $($key: $default,)+ $($mkey: None,)+ }
            }
        }

        impl Config {
            /// A model's own keys, with the top-level ones for those that it lacks.
            pub fn complete(&self, own: &Model) -> Model {
                Model { $($mkey: own.$mkey.clone().or_else(|| self.$mkey.clone()),)+ }
            }

            /// Takes one key's value from `other`, and says whether that changed it.
            pub fn take(&mut self, key: &str, other: &Config) -> bool {
                match key {
                    $(stringify!($key) => std::mem::replace(&mut self.$key, other.$key.clone()) != other.$key,)+
                    $(stringify!($mkey) => std::mem::replace(&mut self.$mkey, other.$mkey.clone()) != other.$mkey,)+
                    _ => unreachable!("{key} is not a setting"),
                }
            }
        }
    };
    (@entry $key:ident, $($doc:literal)+, $applies:ident $(, $flag:expr)?) => {
        Setting {
            key: stringify!($key),
            help: concat!($($doc),+).trim_ascii(),
            applies: Applies::$applies,
            flag: [$(Some($flag),)? None][0],
        }
    };
}

settings! {
    daemon {
        /// The address and port for HTTP, or "off". Port 0 takes any free one. Beyond loopback, `api_keys` is needed.
        listen: Listen = Listen::default(), Restart, Flag::Text("ADDR");
        /// The local socket, which serves the same routes and needs no key.
        socket: PathBuf = folders::socket(), Restart, Flag::Text("PATH");
        /// Folders of GGUF files, searched with their subfolders. Downloads go to the first.
        models_dir: List<PathBuf> = List(vec![folders::models()]), Live, Flag::Folders;
        /// Also serve what Hugging Face's tools, LM Studio and llama.cpp have downloaded.
        find_downloads: bool = true, Live;
        /// Holds the prompt cache, compiled kernels and expert use counts.
        state_dir: PathBuf = folders::state(), Restart, Flag::Text("DIR");
        /// Folders of further plugins, which go before those that came with the program.
        plugin_dir: List<PathBuf> = List(vec![folders::plugins()]), Live, Flag::Folders;

        /// The most GPU memory to hold, in MiB; 0 uses no GPU. By default what is free, less a margin.
        vram_mib: Option<usize> = None, Reload, Flag::Number;
        /// CPU workers. By default one for each physical core.
        threads: Option<NonZeroUsize> = None, Reload, Flag::Number;
        /// The most requests that run at once on a model.
        parallel: NonZeroUsize = const { NonZeroUsize::new(8).unwrap() }, Live;

        /// The most GPU memory for idle conversations, in MiB. By default whatever displaces no expert.
        cache_gpu_mib: Option<usize> = CacheLimits::default().gpu_mib, Live;
        /// The most RAM for idle conversations, in MiB. By default an eighth of all, up to 4096.
        cache_ram_mib: Option<usize> = CacheLimits::default().ram_mib, Live;
        /// The most disk space for conversations, in MiB; 0 keeps them off the disk.
        cache_disk_mib: usize = CacheLimits::default().disk_mib, Live;
        /// The most that the prompt cache writes in an hour, in MiB, to spare the drive.
        cache_disk_mib_per_hour: usize = CacheLimits::default().disk_mib_per_hour, Live;

        /// With any key here, each request over TCP must bear one.
        api_keys: List<Key> = List::default(), Live;
        /// Opens the management routes over TCP. Without it they are for the socket alone.
        admin_key: Option<Key> = None, Live;
        /// Listen beyond loopback with no key, where something else decides who may connect.
        allow_no_key: bool = false, Live;
        /// Host names that reach this server, besides localhost and IP addresses.
        allowed_hosts: List<String> = List::default(), Live;
        /// Web origins whose pages may call the API.
        allowed_origins: List<String> = List::default(), Live;
        /// A larger request body gets status 413.
        max_body_mib: usize = hearth_api::Settings::default().max_body_bytes >> 20, Live;
        /// With this many requests running or waiting, the next gets status 429.
        max_requests: usize = hearth_api::Settings::default().max_requests, Live;

        /// One of "error", "warn", "info" and "debug".
        log_level: Level = Level::Info, Live;
        /// Write request bodies to the log.
        log_prompts: bool = false, Live;
        /// How long running requests may go on after the daemon is told to stop.
        stop_grace: Period = Period::seconds(30), Live;
        /// A load that takes longer fails, and the other models go on serving.
        load_limit: Period = Period::seconds(600), Live;
        /// A step that takes longer counts as hung, and the daemon exits to be restarted.
        stall_limit: Period = Period::seconds(600), Live;

        /// The model for a request that names none. By default the only one, or else the last one used.
        default_model: Option<String> = None, Live;
        /// Further names for models. The alias "*" takes every name that is otherwise unknown.
        aliases: BTreeMap<String, String> = BTreeMap::new(), Live;
        /// Settings for one model, in place of the top-level ones.
        models: BTreeMap<String, Model> = BTreeMap::new(), Live;
        /// Overrides of what is otherwise found out about the card, for tests and faulty drivers.
        gpu: GpuOptions = GpuOptions::default(), Reload;
    }
    model {
        /// The most tokens in prompt and reply together. By default, and at most, what the model was trained for.
        context: NonZeroUsize, Reload;
        /// Precision of keys and values: "f16" by default, or "q8", which is lossy and takes 56% of the memory.
        kv: Kv, Reload;
        /// How long an idle model stays loaded, or "forever". By default 30 minutes.
        keep_alive: Period, Live;
        /// Whether to guess ahead where that pays, which leaves the answers the same. By default true.
        draft: bool, Live;
        /// Divides the logits; 0 always takes the likeliest token.
        temperature: Within<0, 100>, Live;
        /// Keep this many of the likeliest tokens; 0 keeps all.
        top_k: usize, Live;
        /// Keep the likeliest tokens that hold this share of the probability.
        top_p: Within<0, 1>, Live;
        /// Keep the tokens that are at least this likely, relative to the likeliest.
        min_p: Within<0, 1>, Live;
        /// Divides the logits of recent tokens; 1 is off.
        repeat_penalty: Within<1, 100>, Live;
        /// Taken once from the logit of each token that the reply holds.
        presence_penalty: Within<-2, 2>, Live;
        /// Taken from a token's logit for each time that the reply holds it.
        frequency_penalty: Within<-2, 2>, Live;
        /// Whether the model thinks before it answers.
        thinking: bool, Live;
        /// The most tokens of thinking.
        thinking_budget: usize, Live;
        /// Show the model its thinking of earlier turns too, which keeps the whole conversation cached.
        preserve_thinking: bool, Live;
        /// Make an overlong conversation fit by dropping its oldest turns, instead of refusing it.
        drop_oldest: bool, Live;
        /// A Jinja file to use in place of the model's chat template.
        template: PathBuf, Live;
        /// Further variables for the chat template.
        chat_template_kwargs: serde_json::Map<String, serde_json::Value>, Live;
    }
}
