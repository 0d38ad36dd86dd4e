//! All that stands between one model's tokens and its clients' text.

use std::sync::OnceLock;

use hearth_plugin::{CallForm, Dialect, Header, Meta, Sampling};

use crate::Result;
use crate::guide::Lexicon;
use crate::prompt::Prompter;
use crate::prompt::memory::Memory;
use crate::tokenizer::{Kind, Tokenizer};

/// Sampling where neither the file nor the plugin has advice.
const FALLBACK: Sampling = Sampling {
    temperature: Some(0.7),
    top_k: Some(40),
    top_p: Some(0.95),
    min_p: Some(0.0),
    repeat_penalty: Some(1.0),
    presence_penalty: Some(0.0),
    frequency_penalty: Some(0.0),
};

/// A model's tokenizer, template and dialect.
pub struct Codec {
    pub tokenizer: Tokenizer,
    pub dialect: Dialect,
    pub sampling: Sampling,
    pub memory: Memory,
    /// An error if the template is missing or broken. Completions can still be served then.
    prompter: Result<Prompter>,
    lexicon: OnceLock<Result<Lexicon>>,
    /// The special tokens in the dialect's markers.
    markup: Vec<u32>,
}

impl Codec {
    pub fn new(header: &Header, template: &str, dialect: Dialect) -> Result<Self> {
        let tokenizer = Tokenizer::new(header, &dialect)?;
        Ok(Self {
            prompter: Prompter::new(template, &tokenizer, &dialect),
            markup: tokenizer.split(markers(&dialect).as_bytes()).filter_map(|(_, special)| special).collect(),
            sampling: sampling(header, &dialect),
            memory: Memory::new(),
            lexicon: OnceLock::new(),
            tokenizer,
            dialect,
        })
    }

    pub fn prompter(&self) -> Result<&Prompter> {
        self.prompter.as_ref().map_err(Clone::clone)
    }

    pub fn lexicon(&self) -> Result<&Lexicon> {
        self.lexicon.get_or_init(|| Lexicon::new(&self.tokenizer, &self.markup)).as_ref().map_err(Clone::clone)
    }

    /// What a token adds to a reply. A control token adds nothing, unless the parser needs to see it.
    pub fn written(&self, id: u32) -> &[u8] {
        let vocabulary = &self.tokenizer.vocabulary;
        if vocabulary.kind(id) == Kind::Control && !self.markup.contains(&id) { &[] } else { vocabulary.bytes(id) }
    }
}

/// The model's default sampling: the file's advice, then the plugin's.
fn sampling(header: &Header, dialect: &Dialect) -> Sampling {
    let number = |key| match header.metadata.get(&format!("general.sampling.{key}"))? {
        Meta::Float(number) => Some(*number as f32),
        Meta::Int(number) => Some(*number as f32),
        _ => None,
    };
    let advice = Sampling {
        temperature: number("temp"),
        top_k: number("top_k").map(|count| count as usize),
        top_p: number("top_p"),
        min_p: number("min_p"),
        repeat_penalty: number("penalty_repeat"),
        ..Sampling::default()
    };
    advice.or(dialect.sampling).or(FALLBACK)
}

/// All of a dialect's markers, one to a line.
pub fn markers(dialect: &Dialect) -> String {
    let mut all = Vec::new();
    if let Some(thinking) = &dialect.thinking {
        all.extend([&thinking.open, &thinking.close].into_iter().chain(thinking.answer.iter().flatten()));
        all.extend(&thinking.headers);
    }
    if let Some(calls) = &dialect.calls {
        all.extend([&calls.open, &calls.close]);
        match &calls.form {
            CallForm::Json { .. } | CallForm::Python => {}
            CallForm::Named { name_open, name_close, quote } => {
                all.extend([name_open, name_close].into_iter().chain(quote))
            }
            CallForm::Tagged(tags) => {
                all.extend([&tags.call_open, &tags.name_close, &tags.key_open, &tags.key_close]);
                all.extend([&tags.value_close, &tags.call_close].into_iter().chain(&tags.json_key_close));
            }
        }
    }
    all.iter().map(|marker| format!("{marker}\n")).collect()
}
