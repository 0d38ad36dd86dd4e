//! Text to tokens and back, from a GGUF file's own vocabulary.

mod merge;
mod vocabulary;
mod words;

use std::borrow::Cow;
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use hearth_plugin::{Dialect, Encoding, Header, Meta};

use self::merge::Merger;
pub use self::vocabulary::Kind;
use self::vocabulary::{Spelling, Vocabulary, list, value};
use crate::recent::Recent;
use crate::{Error, Piece, Result};

/// Shorter runs of text are encoded about as fast as they are looked up.
const WORTH_KEEPING: usize = 32;

/// A model's tokenizer.
pub struct Tokenizer {
    pub vocabulary: Vocabulary,
    /// The control and added tokens, which are found in text before anything else.
    pub specials: Vec<u32>,
    finder: AhoCorasick,
    /// An error if the plugin does not know the encoding. Token ids can still be served then.
    merger: Result<Merger>,
    /// A conversation is sent again with each turn, so the tokens of its messages are kept.
    recent: Recent<Box<str>, Arc<[u32]>>,
    spelling: Spelling,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    add_bos: bool,
    /// Whether each run of text gets a space in front, as in SentencePiece.
    pub space_prefix: bool,
    /// The tokens that end a reply.
    pub stops: Vec<u32>,
}

impl Tokenizer {
    pub fn new(header: &Header, dialect: &Dialect) -> Result<Self> {
        let encoding = dialect.encoding.as_ref();
        let underlined = matches!(encoding, Some(Encoding::Characters(_) | Encoding::Scores));
        let spelling = if underlined { Spelling::Underline } else { Spelling::Alphabet };
        let vocabulary = Vocabulary::new(header, spelling);
        let special =
            |&(_, kind, bytes): &(_, _, &[u8])| matches!(kind, Kind::Control | Kind::Added) && !bytes.is_empty();
        let specials: Vec<u32> = vocabulary.iter().filter(special).map(|(id, ..)| id).collect();

        let ids = |key| {
            let ids = list(header, key).iter().filter_map(|id| if let Meta::Int(id) = id { Some(*id) } else { None });
            ids.filter(|id| (0..vocabulary.len() as i128).contains(id)).map(|id| id as u32)
        };
        let named = |id: &u32| dialect.stop_tokens.iter().any(|stop| stop.as_bytes() == vocabulary.bytes(*id));
        let stops = ["eos_token_id", "eot_token_id", "eom_token_id", "eog_token_ids"].into_iter().flat_map(ids);
        // A token that ends the thinking does not end the reply, whatever the file calls it.
        let close = dialect.thinking.as_ref().map_or(&[][..], |thinking| thinking.close.as_bytes());
        let stops = stops.filter(|&id| vocabulary.bytes(id).is_empty() || !close.starts_with(vocabulary.bytes(id)));
        let flag = |key, default| if let Some(&Meta::Bool(flag)) = value(header, key) { flag } else { default };
        let unknown = || {
            let (model, pre) = (header.tokenizer("ggml.model"), header.tokenizer("ggml.pre"));
            format!("the model's plugin does not know its tokenizer ({model:?}, split {pre:?}); send token ids")
        };
        let merger = encoding.ok_or_else(unknown).and_then(|encoding| Merger::new(header, &vocabulary, encoding));
        let (bos, eos) = (ids("bos_token_id").next(), ids("eos_token_id").next());
        Ok(Self {
            finder: finder(specials.iter().map(|&id| vocabulary.bytes(id)))?,
            merger: merger.map_err(Error::Model),
            recent: Recent::new(),
            spelling,
            bos,
            eos,
            add_bos: flag("add_bos_token", dialect.add_bos),
            space_prefix: underlined && flag("add_space_prefix", encoding == Some(&Encoding::Scores)),
            stops: stops.chain(specials.iter().copied().filter(named)).collect(),
            specials,
            vocabulary,
        })
    }

    /// The tokens of `text`, in which special tokens count as such.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, self.space_prefix, |plain| plain.into())
    }

    /// Like [`Self::encode`], but the text between special tokens passes through `restore` first.
    pub fn encode_with(&self, text: &str, space_prefix: bool, restore: fn(&str) -> Cow<str>) -> Result<Vec<u32>> {
        let merger = self.merger.as_ref().map_err(Error::clone)?;
        let mut tokens = Vec::new();
        for (plain, special) in self.split(text.as_bytes()) {
            let mut plain = restore(&text[plain]);
            if self.spelling == Spelling::Underline && !plain.is_empty() {
                plain = format!("{}{}", if space_prefix { " " } else { "" }, plain.replace('▁', " ")).into();
            }
            if plain.len() < WORTH_KEEPING {
                merger.encode(&plain, &mut tokens);
            } else if let Some(known) = self.recent.get(&*plain) {
                tokens.extend_from_slice(&known);
            } else {
                let start = tokens.len();
                merger.encode(&plain, &mut tokens);
                let bytes = plain.len() + size_of_val(&tokens[start..]);
                self.recent.insert(plain.into(), tokens[start..].into(), bytes);
            }
            tokens.extend(special);
        }
        Ok(tokens)
    }

    /// Cuts `text` into runs of plain text, which may be empty, each with the special token that follows it.
    pub fn split(&self, text: &[u8]) -> impl Iterator<Item = (Range<usize>, Option<u32>)> {
        let specials = self.finder.find_iter(text).map(|found| (found.range(), Some(self.specials[found.pattern()])));
        specials
            .chain(iter::once((text.len()..text.len(), None)))
            .scan(0, |at, (found, id)| Some((std::mem::replace(at, found.end)..found.start, id)))
    }

    /// Makes `tokens` start with the BOS token if the model wants one, unless they do already.
    pub fn begin(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos.filter(|bos| self.add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    /// The text of `tokens`, special ones included, less the space that encoding puts in front.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut bytes = Vec::new();
        let mut prefixed = self.space_prefix;
        for &id in tokens {
            let piece = self.vocabulary.bytes(id);
            bytes.extend(piece.strip_prefix(b" ").filter(|_| prefixed).unwrap_or(piece));
            prefixed = self.space_prefix && matches!(self.vocabulary.kind(id), Kind::Control | Kind::Added);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn piece(&self, id: u32) -> Piece {
        Piece { id, bytes: self.vocabulary.bytes(id).into() }
    }
}

/// Finds these tokens in text, the longest where several start together.
pub fn finder<'a>(tokens: impl Iterator<Item = &'a [u8]>) -> Result<AhoCorasick> {
    let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(tokens);
    finder.map_err(|error| Error::Model(format!("the model has too many special tokens: {error}")))
}
