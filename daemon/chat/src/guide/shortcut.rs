//! Computes masks inside strings, where nearly every token is allowed, without trying each of them.
//!
//! If the lexer takes any `n` plain characters from where it stands, then it takes every token of up to `n` of them,
//! and only the other tokens need trying. llguidance proves the same from the form of a lexeme, which fails where a
//! string has several conditions at once. Here the lexer's own states are followed, so any form will do.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use ahash::AHashMap;
use llguidance::derivre::StateID;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use crate::recent::lock;

/// The lengths, in characters, by which tokens are grouped.
const LENGTHS: [usize; 4] = [4, 8, 16, 32];
/// A lexer that can be in more states than this after some characters is not followed further.
const MOST_STATES: usize = 256;
const TAIL: RangeInclusive<u8> = 0x80..=0xBF;
/// The plain characters in UTF-8 (table 3-7 of the Unicode Standard): all but `"`, `<`, `\` and ASCII's controls.
const PLAIN: [&[RangeInclusive<u8>]; 12] = [
    &[b' '..=b'!'],
    &[b'#'..=b';'],
    &[b'='..=b'['],
    &[b']'..=b'~'],
    &[0xC2..=0xDF, TAIL],
    &[0xE0..=0xE0, 0xA0..=0xBF, TAIL],
    &[0xE1..=0xEC, TAIL, TAIL],
    &[0xED..=0xED, 0x80..=0x9F, TAIL],
    &[0xEE..=0xEF, TAIL, TAIL],
    &[0xF0..=0xF0, 0x90..=0xBF, TAIL, TAIL],
    &[0xF1..=0xF3, TAIL, TAIL, TAIL],
    &[0xF4..=0xF4, 0x80..=0x8F, TAIL, TAIL],
];

/// A vocabulary, split once for each of the [`LENGTHS`].
pub struct Groups {
    all: TokEnv,
    groups: [Group; LENGTHS.len()],
}

struct Group {
    length: usize,
    /// The tokens of up to `length` plain characters.
    plain: SimpleVob,
    others: TokTrie,
}

impl Groups {
    pub fn new(all: TokEnv) -> Self {
        let trie = all.tok_trie();
        let is_plain =
            |text: &&str| text.bytes().all(|byte| PLAIN[..4].iter().any(|it| it[0].contains(&byte)) || byte > 0x7F);
        let count = |id| str::from_utf8(trie.token(id)).ok().filter(is_plain).map_or(0, |text| text.chars().count());
        let counts: Vec<usize> = (0..trie.vocab_size() as u32).map(count).collect();
        let groups = LENGTHS.map(|length| {
            let mut plain = trie.alloc_token_set();
            counts.iter().enumerate().for_each(|(id, count)| plain.set(id, (1..=length).contains(count)));
            Group { length, others: trie.filter(&plain.negated()), plain }
        });
        Self { all, groups }
    }
}

/// Computes the masks of one grammar.
pub struct Shortcut {
    groups: Arc<Groups>,
    /// The states to which one plain character leads from each, if all of them stay within the lexeme.
    successors: Mutex<AHashMap<StateID, Option<Vec<StateID>>>>,
}

impl Shortcut {
    pub fn new(groups: Arc<Groups>) -> Self {
        Self { groups, successors: Mutex::default() }
    }

    /// How many plain characters are sure to be allowed, whichever they are.
    fn reach(&self, recognizer: &mut ParserRecognizer) -> usize {
        let (mut known, longest) = (lock(&self.successors), LENGTHS[LENGTHS.len() - 1]);
        let mut states = vec![recognizer.lexer_state()];
        for reach in 0..longest {
            let mut next = Vec::new();
            for &state in &states {
                match known.entry(state).or_insert_with(|| successors(recognizer, state)) {
                    Some(after) if next.len() <= MOST_STATES => add(&mut next, after.iter().copied()),
                    _ => return reach,
                }
            }
            if next == states {
                break;
            }
            states = next;
        }
        longest
    }
}

impl BiasComputer for Shortcut {
    fn compute_bias(&self, recognizer: &mut ParserRecognizer, start: &[u8]) -> SimpleVob {
        let reach = if start.is_empty() { self.reach(recognizer) } else { 0 };
        let (mut mask, others) = match self.groups.groups.iter().rfind(|group| group.length <= reach) {
            Some(group) => (group.plain.clone(), &group.others),
            None => (self.trie().alloc_token_set(), self.trie()),
        };
        others.add_bias(recognizer, &mut mask, start);
        mask
    }

    fn trie(&self) -> &TokTrie {
        self.groups.all.tok_trie()
    }
}

fn successors(recognizer: &mut ParserRecognizer, state: StateID) -> Option<Vec<StateID>> {
    let (lexer, mut all) = (recognizer.lexer_mut(), Vec::new());
    for character in PLAIN {
        let mut states = vec![state];
        for bytes in character {
            for state in std::mem::take(&mut states) {
                add(&mut states, bytes.clone().map(|byte| lexer.transition_start_state(state, Some(byte), &None)));
            }
            if states.iter().any(|state| state.is_dead() || state.has_lowest_match()) {
                return None;
            }
        }
        add(&mut all, states);
    }
    Some(all)
}

fn add(set: &mut Vec<StateID>, states: impl IntoIterator<Item = StateID>) {
    for state in states {
        if !set.contains(&state) {
            set.push(state);
        }
    }
}
