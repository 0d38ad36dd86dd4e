//! The configuration as each part of the daemon takes it.

use std::fs;

use anyhow::{Context, Result};
use hearth_models::{Library, Plugins};

use super::Config;
use super::settings::Model;

impl Config {
    pub fn library(&self) -> Library {
        let library = Library::new(self.models_dir.0.clone());
        if self.find_downloads { library.with_downloads() } else { library }
    }

    pub fn plugins(&self) -> Plugins {
        Plugins::load(&self.plugin_dir.0).or_linked(&hearth_families::LINKED)
    }

    pub fn engine(&self) -> hearth_engine::Settings {
        let model = |own: &Model| {
            let (model, default) = (self.complete(own), hearth_engine::ModelSettings::default());
            hearth_engine::ModelSettings {
                context: model.context.map(usize::from),
                kv: model.kv.unwrap_or(default.kv),
                keep_alive: model.keep_alive.map_or(default.keep_alive, |period| period.0),
                draft: model.draft.unwrap_or(default.draft),
            }
        };
        hearth_engine::Settings {
            threads: self.threads.map(usize::from),
            vram_mib: self.vram_mib,
            gpu: self.gpu.clone(),
            cache_dir: self.state_dir.clone(),
            parallel: self.parallel.get(),
            // The API holds requests to the limit. Each may also queue the load of its model.
            queue: self.max_requests.saturating_mul(2),
            load_limit: self.load_limit.0,
            cache: hearth_engine::CacheLimits {
                gpu_mib: self.cache_gpu_mib,
                ram_mib: self.cache_ram_mib,
                disk_mib: self.cache_disk_mib,
                disk_mib_per_hour: self.cache_disk_mib_per_hour,
            },
            model: model(&Model::default()),
            models: self.models.iter().map(|(name, own)| (name.clone(), model(own))).collect(),
        }
    }

    /// Reads the templates that are named.
    pub fn chat(&self) -> Result<hearth_chat::Settings> {
        let model = |own: &Model| -> Result<_> {
            let model = self.complete(own);
            let template = model.template.map(|path| {
                fs::read_to_string(&path).with_context(|| format!("cannot read the `template` {}", path.display()))
            });
            Ok(hearth_chat::ModelSettings {
                sampling: hearth_chat::Sampling {
                    temperature: model.temperature.map(f32::from),
                    top_k: model.top_k,
                    top_p: model.top_p.map(f32::from),
                    min_p: model.min_p.map(f32::from),
                    repeat_penalty: model.repeat_penalty.map(f32::from),
                    presence_penalty: model.presence_penalty.map(f32::from),
                    frequency_penalty: model.frequency_penalty.map(f32::from),
                },
                thinking: model.thinking,
                thinking_budget: model.thinking_budget,
                preserve_thinking: model.preserve_thinking.unwrap_or_default(),
                drop_oldest: model.drop_oldest.unwrap_or_default(),
                template: template.transpose()?.map(|text| text.trim_start_matches('\u{feff}').to_owned()),
                template_kwargs: model.chat_template_kwargs.unwrap_or_default(),
            })
        };
        Ok(hearth_chat::Settings {
            default_model: self.default_model.clone(),
            aliases: self.aliases.clone(),
            model: model(&Model::default())?,
            models: self.models.iter().map(|(name, own)| Ok((name.clone(), model(own)?))).collect::<Result<_>>()?,
        })
    }

    pub fn api(&self) -> hearth_api::Settings {
        hearth_api::Settings {
            api_keys: self.api_keys.0.iter().map(|key| key.0.clone()).collect(),
            admin_key: self.admin_key.clone().map(|key| key.0),
            allowed_hosts: self.allowed_hosts.0.clone(),
            allowed_origins: self.allowed_origins.0.clone(),
            max_body_bytes: self.max_body_mib.saturating_mul(1 << 20),
            max_requests: self.max_requests,
            log_prompts: self.log_prompts,
        }
    }
}
