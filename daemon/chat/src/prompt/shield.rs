//! Keeps what a client wrote from becoming a control token.
//!
//! A template returns one string, in which nothing tells its own `<|end|>` from one that a message quotes. So before
//! rendering, each such token in the client's text is broken by a mark, which is taken out again once the
//! template's tokens have been found. Marks are pairs of Unicode noncharacters, which exist for such internal use.

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, Input};
use serde_json::Value;

use crate::Result;
use crate::tokenizer::{Kind, Tokenizer, finder};

/// Starts each mark.
const ESCAPE: &str = "\u{FDD0}";
/// Stands for the client's own `ESCAPE`.
const ESCAPED: &str = "\u{FDD0}\u{FDD1}";
/// Hides a token from the template and from the tokenizer.
const BREAK: &str = "\u{FDD0}\u{FDD2}";
/// Hides a token from the template alone.
const VEIL: &str = "\u{FDD0}\u{FDD3}";

/// Breaks a model's structural tokens.
pub struct Shield(AhoCorasick);

impl Shield {
    /// Guards the control tokens, and the added ones that `is_markup` picks. Other added tokens are ordinary words.
    pub fn new(tokenizer: &Tokenizer, is_markup: impl Fn(&str) -> bool) -> Result<Self> {
        let vocabulary = &tokenizer.vocabulary;
        let guarded = tokenizer.specials.iter().filter(|&&id| {
            let text = String::from_utf8_lossy(vocabulary.bytes(id));
            vocabulary.kind(id) == Kind::Control || text.contains(['<', '[']) && is_markup(&text)
        });
        finder(guarded.map(|&id| vocabulary.bytes(id))).map(Self)
    }

    pub fn text(&self, text: &str) -> String {
        // Templates put names between angle brackets, which must not complete a token either.
        let mut text = format!("<{}>", text.replace(ESCAPE, ESCAPED));
        // A template that deletes these must not join the halves of a token. Unlike `any`, `fold` is vectorized.
        let unprintable = |character: char| character < ' ' && !matches!(character, '\t' | '\n' | '\r');
        if text.bytes().fold(false, |any, byte| any | unprintable(byte.into())) {
            text = Vec::from_iter(text.split_inclusive(unprintable)).join(BREAK);
        }
        let mut shielded = String::with_capacity(text.len());
        let mut at = 0;
        while let Some(found) = self.0.find(Input::new(&text).range(at..)) {
            let inside = text.ceil_char_boundary(found.start() + 1);
            shielded.extend([&text[at..inside], BREAK]);
            at = inside;
        }
        shielded += &text[at..];
        shielded[1..shielded.floor_char_boundary(shielded.len() - 1)].into()
    }

    /// Shields every string and key.
    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, value)| (self.text(key), self.json(value))).collect(),
            other => other.clone(),
        }
    }
}

/// Hides a marker of ours from a template that would cut it out. It still becomes its token.
pub fn veil(marker: &str) -> String {
    marker.chars().flat_map(|character| VEIL.chars().chain([character])).collect()
}

/// Undoes [`veil`], in a rendered prompt.
pub fn unveil(rendered: &str) -> String {
    rendered.replace(VEIL, "")
}

/// Undoes the shield, in the text between a prompt's special tokens.
pub fn restore(text: &str) -> Cow<'_, str> {
    if text.contains(ESCAPE) { text.replace(BREAK, "").replace(ESCAPED, ESCAPE).into() } else { text.into() }
}
