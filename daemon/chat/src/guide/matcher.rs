//! Follows an answer through its grammar, and puts off the bounds on strings that it is far from reaching.
//!
//! Counting up to a bound takes the lexer new states at every character, and those are limited. But no string is longer
//! than the answer, so a grammar without the large bounds is exact for as long as the answer is shorter than they are.

use serde_json::Value;

use super::lexicon::brief;

/// Bounds up to this many characters are counted from the start.
const COUNTED: u64 = 4096;

/// A grammar, and the answer so far.
pub struct Matcher {
    pub current: llguidance::Matcher,
    /// Asking for forced bytes moves a matcher past them, and then it has no mask for a special token among them. So
    /// a twin is asked. A copy for each question would cost as much as the answer is long.
    scout: llguidance::Matcher,
    /// The grammars with more bounds, each with the length of the answer from which it is needed; the next one last.
    later: Vec<(llguidance::Matcher, usize)>,
    tokens: Vec<u32>,
    length: usize,
}

impl Matcher {
    pub fn new(exact: llguidance::Matcher) -> Self {
        Self { scout: exact.clone(), current: exact, later: Vec::new(), tokens: Vec::new(), length: 0 }
    }

    /// Starts with a grammar that lacks the bounds from `bound` up.
    pub fn precede(&mut self, loose: llguidance::Matcher, bound: usize) {
        self.scout = loose.clone();
        self.later.push((std::mem::replace(&mut self.current, loose), bound));
    }

    /// The bytes that must come next.
    pub fn forced(&mut self) -> Vec<u8> {
        self.scout.compute_ff_bytes()
    }

    pub fn consume(&mut self, tokens: &[u32]) -> Result<(), String> {
        let environment = self.current.tok_env().map_err(brief)?;
        let (trie, mut unseen) = (environment.tok_trie(), self.tokens.len());
        self.tokens.extend(tokens);
        self.length += tokens.iter().map(|&token| trie.token(token).len()).sum::<usize>();
        while let Some((next, _)) = self.later.pop_if(|(_, bound)| self.length + trie.max_token_len() > *bound) {
            (self.scout, self.current, unseen) = (next.clone(), next, 0);
        }
        let mut both = [&mut self.current, &mut self.scout].into_iter();
        both.try_for_each(|matcher| matcher.consume_tokens(&self.tokens[unseen..]).map_err(brief))
    }
}

/// The lengths above which bounds are put off in turn, from the highest down.
pub fn thresholds() -> impl Iterator<Item = u64> {
    (0..4).rev().map(|step| COUNTED << (2 * step))
}

/// Takes the bounds above `threshold` out of a schema, and returns the least of them.
pub fn loosen(schema: &mut Value, threshold: u64) -> Option<usize> {
    match schema {
        Value::Array(items) => items.iter_mut().filter_map(|item| loosen(item, threshold)).min(),
        Value::Object(keywords) => {
            let own = keywords.get("maxLength").and_then(Value::as_u64).filter(|&most| most > threshold);
            own.and_then(|_| keywords.shift_remove("maxLength"));
            let inner = keywords.iter_mut().filter(|(keyword, _)| !matches!(keyword.as_str(), "const" | "enum"));
            inner.filter_map(|(_, schema)| loosen(schema, threshold)).chain(own.map(|most| most as usize)).min()
        }
        _ => None,
    }
}
