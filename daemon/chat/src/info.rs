//! What clients are told about a model.

use std::ops::Deref;

use hearth_models::Entry;

/// A model that can be served. It dereferences to what is known of its file.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelInfo {
    /// Its file.
    pub entry: Entry,
    /// Its other names.
    pub aliases: Vec<String>,
    /// The most tokens in prompt and reply together, as configured.
    pub context: usize,
}

/// A model, and how it converses. It dereferences to what a list shows.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelDetails {
    /// What a list shows.
    pub info: ModelInfo,
    /// Its chat template.
    pub template: String,
    /// Whether that template knows tools. Other models are told about them in the system message.
    pub tools: bool,
    /// Whether it can think.
    pub thinking: bool,
}

impl Deref for ModelInfo {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

impl Deref for ModelDetails {
    type Target = ModelInfo;

    fn deref(&self) -> &ModelInfo {
        &self.info
    }
}
