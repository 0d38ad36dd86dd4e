//! The pre-tokenizer: cuts text into the words within which tokens merge.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

/// Merging takes some 50 times a word's size in memory, so longer words are cut.
const LONGEST: usize = 64 << 10;

/// Regular expressions that cut text in turn.
pub struct Splitter(Vec<Regex>);

impl Splitter {
    /// A pattern's ending `\s+(?!\S)` needs look-ahead, which no linear-time engine has. It becomes a second pattern,
    /// `\s+`, whose matches give back their last character.
    pub fn new(patterns: &[String]) -> Result<Self, String> {
        let compile = |pattern: &String| {
            let regex = match pattern.split_once(r"|\s+(?!\S)") {
                Some((head, "" | r"|\s+")) => Regex::new_many(&[head, r"\s+"]),
                _ => Regex::new(pattern),
            };
            regex.map_err(|error| format!("the pre-tokenizer {pattern:?} is not valid: {error}"))
        };
        patterns.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// Visits the words of `text` in order.
    pub fn split<'a>(&self, text: &'a str, visit: &mut impl FnMut(&'a str)) {
        split(&self.0, text, visit);
    }
}

fn split<'a>(patterns: &[Regex], text: &'a str, visit: &mut impl FnMut(&'a str)) {
    let mut at = 0;
    let Some((regex, later)) = patterns.split_first() else {
        while at < text.len() {
            let end = text.floor_char_boundary(at + LONGEST);
            visit(&text[std::mem::replace(&mut at, end)..end]);
        }
        return;
    };
    while at < text.len() {
        // Most words start where the last one ended, and an anchored search need not look back for the start.
        let input = Input::new(text).range(at..);
        let end = match regex.search_half(&input.clone().anchored(Anchored::Yes)) {
            Some(found) if found.pattern().as_usize() == 1 && found.offset() < text.len() => {
                text.floor_char_boundary(found.offset() - 1)
            }
            Some(found) => found.offset(),
            None => regex.search(&input).map_or(text.len(), |found| found.start()),
        };
        let end = end.max(text.ceil_char_boundary(at + 1));
        split(later, &text[at..end], visit);
        at = end;
    }
}
