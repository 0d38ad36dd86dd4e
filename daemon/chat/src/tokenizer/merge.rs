//! Byte-pair encoding: turns plain text into tokens by merging neighbours, best pair first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use ahash::AHashMap;
use hearth_plugin::{Encoding, Header, Meta};

use super::vocabulary::{Kind, Spelling, Vocabulary, list, text};
use super::words::Splitter;

/// The id of a symbol that is no token.
const NONE: u32 = u32::MAX;

/// Encodes text. It never makes a control or an added token.
pub struct Merger {
    splitter: Splitter,
    ids: AHashMap<Box<[u8]>, u32>,
    /// The token that stands for each byte alone.
    bytes: [u32; 256],
    order: Order,
    /// Whether merging starts from characters, not bytes.
    characters: bool,
    whole: bool,
}

/// Which pair merges first.
enum Order {
    /// The rank and the result of each pair.
    Pairs(AHashMap<(u32, u32), (u32, u32)>),
    /// The rank of each token, whichever pair makes it.
    Tokens(Vec<u32>),
}

/// A run of a word's bytes, stored at the index of its first. `end` is 0 once it has merged into the one before.
#[derive(Clone, Copy, Default)]
struct Symbol {
    id: u32,
    before: usize,
    end: usize,
}

/// Buffers that one word after another uses.
#[derive(Default)]
struct Scratch {
    symbols: Vec<Symbol>,
    /// Possible merges: their rank, start, end and result.
    queue: BinaryHeap<Reverse<(u32, usize, usize, u32)>>,
}

impl Merger {
    pub fn new(header: &Header, vocabulary: &Vocabulary, encoding: &Encoding) -> Result<Self, String> {
        let characters = !matches!(encoding, Encoding::Bytes(_));
        let mut ids = AHashMap::with_capacity(vocabulary.len());
        let mut bytes = [NONE; 256];
        for (id, kind, piece) in vocabulary.iter() {
            if let &[byte] = piece
                && (kind == Kind::Byte || kind == Kind::Text && !characters)
            {
                bytes[usize::from(byte)] = id;
            }
            if kind == Kind::Text {
                ids.insert(piece.into(), id);
            }
        }
        let (patterns, order, whole) = match encoding {
            Encoding::Bytes(words) => (words.patterns.clone(), pairs(header, &ids, Spelling::Alphabet), words.whole),
            Encoding::Characters(words) => {
                (words.patterns.clone(), pairs(header, &ids, Spelling::Underline), words.whole)
            }
            Encoding::Scores => {
                // SentencePiece knows no words, but where no token spans two, cutting saves time and changes nothing.
                let spans = |piece: &[u8]| piece.windows(2).any(|pair| pair[0] != b' ' && pair[1] == b' ');
                let patterns = if ids.keys().any(|piece| spans(piece)) { vec![] } else { vec![" *[^ ]*".into()] };
                (patterns, Order::Tokens(list(header, "scores").iter().map(rank).collect()), false)
            }
        };
        Ok(Self { splitter: Splitter::new(&patterns)?, ids, bytes, order, characters, whole })
    }

    /// Appends the tokens of `text`.
    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let mut scratch = Scratch::default();
        let mut earlier = AHashMap::<&str, Range<usize>>::new();
        self.splitter.split(text, &mut |word| match earlier.entry(word) {
            Entry::Occupied(same) => tokens.extend_from_within(same.get().clone()),
            Entry::Vacant(new) => {
                let start = tokens.len();
                match self.whole.then(|| self.ids.get(word.as_bytes())).flatten() {
                    Some(&id) => tokens.push(id),
                    None => self.merge(word, &mut scratch, tokens),
                }
                new.insert(start..tokens.len());
            }
        });
    }

    fn merge(&self, text: &str, scratch: &mut Scratch, tokens: &mut Vec<u32>) {
        let word = text.as_bytes();
        scratch.symbols.clear();
        scratch.symbols.resize(word.len(), Symbol::default());
        let (mut before, mut start) = (0, 0);
        while start < word.len() {
            let end = if self.characters { text.ceil_char_boundary(start + 1) } else { start + 1 };
            let id = if self.characters { self.id(&word[start..end]) } else { self.bytes[usize::from(word[start])] };
            scratch.symbols[start] = Symbol { id, before, end };
            self.propose(word, start, scratch);
            (before, start) = (start, end);
        }
        while let Some(Reverse((_, start, end, id))) = scratch.queue.pop() {
            let symbols = &mut scratch.symbols;
            let middle = symbols[start].end;
            if middle == 0 || middle >= end || symbols[middle].end != end {
                continue;
            }
            symbols[middle].end = 0;
            symbols[start] = Symbol { id, end, ..symbols[start] };
            if let Some(next) = symbols.get_mut(end) {
                next.before = start;
                self.propose(word, end, scratch);
            }
            self.propose(word, start, scratch);
        }
        for (start, symbol) in scratch.symbols.iter().enumerate().filter(|(_, symbol)| symbol.end != 0) {
            if symbol.id != NONE {
                tokens.push(symbol.id);
            } else {
                let bytes = word[start..symbol.end].iter().map(|&byte| self.bytes[usize::from(byte)]);
                tokens.extend(bytes.filter(|&id| id != NONE));
            }
        }
    }

    /// Queues the merge of the symbol at `at` with the one before it, if there is such a merge.
    fn propose(&self, word: &[u8], at: usize, Scratch { symbols, queue }: &mut Scratch) {
        let Symbol { id: right, before, end } = symbols[at];
        let merge = match &self.order {
            _ if at == 0 => None,
            Order::Pairs(pairs) => pairs.get(&(symbols[before].id, right)).copied(),
            Order::Tokens(ranks) => {
                let id = self.id(&word[before..end]);
                ranks.get(id as usize).map(|&rank| (rank, id))
            }
        };
        queue.extend(merge.map(|(rank, id)| Reverse((rank, before, end, id))));
    }

    fn id(&self, piece: &[u8]) -> u32 {
        self.ids.get(piece).copied().unwrap_or(NONE)
    }
}

/// The file's merges, less those that name or make no token.
fn pairs(header: &Header, ids: &AHashMap<Box<[u8]>, u32>, spelling: Spelling) -> Order {
    let merges = list(header, "merges");
    let mut pairs = AHashMap::with_capacity(merges.len());
    let mut both = Vec::new();
    for (rank, merge) in (0..).zip(merges) {
        let Some((left, right)) = text(merge).split_once(' ') else { continue };
        both.clear();
        spelling.read(left, &mut both);
        let middle = both.len();
        spelling.read(right, &mut both);
        if let [Some(&left), Some(&right), Some(&id)] = [&both[..middle], &both[middle..], &both].map(|p| ids.get(p)) {
            pairs.entry((left, right)).or_insert((rank, id));
        }
    }
    Order::Pairs(pairs)
}

/// A number that falls as the score rises.
fn rank(score: &Meta) -> u32 {
    let bits = if let Meta::Float(score) = score { (*score as f32 + 0.0).to_bits() } else { 0 };
    if bits >> 31 == 1 { bits } else { !bits & (u32::MAX >> 1) }
}
