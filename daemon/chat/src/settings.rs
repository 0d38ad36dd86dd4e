//! What can be set while the service runs.

use std::collections::BTreeMap;

use hearth_plugin::Sampling;
use serde_json::{Map, Value};

/// The settings of a [`Service`](crate::Service). A change affects later requests only.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The model for a request that names none. Without it, the only model there is, or else the last one used.
    pub default_model: Option<String>,
    /// Further names, each for a model. The alias `*` stands for every name that is otherwise unknown.
    pub aliases: BTreeMap<String, String>,
    /// For each model that `models` does not name.
    pub model: ModelSettings,
    /// By model name.
    pub models: BTreeMap<String, ModelSettings>,
}

impl Settings {
    /// The settings of the model with this name.
    pub fn of(&self, model: &str) -> &ModelSettings {
        self.models.get(model).unwrap_or(&self.model)
    }
}

/// Defaults for one model's requests. A request overrides them, and they override the model's file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelSettings {
    /// Sampling.
    pub sampling: Sampling,
    /// Whether the model thinks.
    pub thinking: Option<bool>,
    /// The most tokens of thinking.
    pub thinking_budget: Option<usize>,
    /// Shows the model its reasoning of earlier turns too, which keeps the whole conversation cached.
    pub preserve_thinking: bool,
    /// Makes an overlong conversation fit by dropping its oldest turns, instead of refusing it.
    pub drop_oldest: bool,
    /// The text of a Jinja template, to use in place of the file's.
    pub template: Option<String>,
    /// Further variables for the template.
    pub template_kwargs: Map<String, Value>,
}
