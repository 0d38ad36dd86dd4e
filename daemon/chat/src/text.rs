//! Text that arrives in pieces: whole characters from bytes, and stop strings.

use crate::{Error, Result};

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;

/// Makes text of bytes that may end inside a character.
#[derive(Default)]
pub struct Utf8(Vec<u8>);

impl Utf8 {
    /// The text that `bytes` complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.0.extend(bytes);
        let last = self.0.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let rest = self.0.split_off(self.0.len() - if unfinished { last.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.0, rest)).into_owned()
    }

    /// What is left of a character that was never finished.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.0)).into_owned()
    }
}

/// Finds stop strings, holding back text that may be the start of one.
pub struct Stops {
    strings: Vec<String>,
    held: String,
}

impl Stops {
    pub fn new(mut strings: Vec<String>) -> Result<Self> {
        strings.retain(|string| !string.is_empty());
        if strings.len() > MOST_STOPS || strings.iter().any(|string| string.len() > LONGEST_STOP) {
            return Err(Error::Invalid(format!("stop takes at most {MOST_STOPS} strings of {LONGEST_STOP} bytes")));
        }
        Ok(Self { strings, held: String::new() })
    }

    /// The text that can be passed on, and the stop string that follows it, if any: the first to be complete.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held += text;
        let found = self.strings.iter().filter_map(|string| Some((self.held.find(string)?, string)));
        if let Some((at, string)) = found.min_by_key(|&(at, string)| (at + string.len(), at)) {
            self.held.truncate(at);
            return (std::mem::take(&mut self.held), Some(string.clone()));
        }
        let starts_one = |&at: &usize| self.strings.iter().any(|string| string.starts_with(&self.held[at..]));
        let free = self.held.char_indices().map(|(at, _)| at).find(starts_one).unwrap_or(self.held.len());
        (self.held.drain(..free).collect(), None)
    }

    /// The text that was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
