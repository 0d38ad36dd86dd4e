//! A file's tokens, as the bytes that they stand for.

use hearth_plugin::{Header, Meta};

/// What a token is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A piece of text, made by merging.
    Text,
    /// One byte of a character that has no token.
    Byte,
    /// Structure, such as the start of a turn.
    Control,
    /// Text that is always one token.
    Added,
    /// Padding.
    Unused,
}

/// How a file writes the bytes of its tokens and merges.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// One printable character for each byte, as in GPT-2.
    Alphabet,
    /// As themselves, but with `▁` for a space.
    Underline,
}

impl Spelling {
    /// Appends the bytes that `text` stands for.
    pub fn read(self, text: &str, bytes: &mut Vec<u8>) {
        for character in text.chars() {
            // The alphabet keeps Latin-1's printable characters, and numbers the other bytes from 256 on.
            match (self, u32::from(character)) {
                (Self::Alphabet, code @ 0..256) => bytes.push(code as u8),
                (Self::Alphabet, code @ 256..=288) => bytes.push((code - 256) as u8),
                (Self::Alphabet, code @ 289..=322) => bytes.push((code - 289 + 127) as u8),
                (Self::Alphabet, 323) => bytes.push(173),
                (Self::Underline, 0x2581) => bytes.push(b' '),
                _ => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
    }
}

/// The bytes and the kind of each token.
pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Where each token starts in `bytes`, and where the last ends.
    starts: Vec<usize>,
    kinds: Vec<Kind>,
}

impl Vocabulary {
    pub fn new(header: &Header, spelling: Spelling) -> Self {
        let types = list(header, "token_type");
        let mut vocabulary = Self { bytes: Vec::new(), starts: vec![0], kinds: Vec::new() };
        for (id, token) in list(header, "tokens").iter().enumerate() {
            let (token, bytes) = (text(token), &mut vocabulary.bytes);
            // The numbers are GGUF's token types.
            let kind = match types.get(id) {
                Some(Meta::Int(2 | 3)) => Kind::Control,
                Some(Meta::Int(4)) => Kind::Added,
                Some(Meta::Int(5)) => Kind::Unused,
                Some(Meta::Int(6)) => Kind::Byte,
                _ => Kind::Text,
            };
            match kind {
                Kind::Text => spelling.read(token, bytes),
                Kind::Byte => bytes.extend(token.get(3..5).and_then(|hex| u8::from_str_radix(hex, 16).ok())),
                Kind::Control | Kind::Added => bytes.extend(token.as_bytes()),
                Kind::Unused => {}
            }
            vocabulary.starts.push(bytes.len());
            vocabulary.kinds.push(kind);
        }
        vocabulary
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    /// A token's bytes. A model may have more logits than tokens: those have none.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.starts.get(id as usize..id as usize + 2).map_or(&[], |ends| &self.bytes[ends[0]..ends[1]])
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Unused)
    }

    /// Each token's id, kind and bytes.
    pub fn iter(&self) -> impl Iterator<Item = (u32, Kind, &[u8])> {
        (0..self.len() as u32).map(|id| (id, self.kind(id), self.bytes(id)))
    }
}

/// The value of `tokenizer.ggml.<key>`.
pub fn value<'a>(header: &'a Header, key: &str) -> Option<&'a Meta> {
    header.metadata.get(&format!("tokenizer.ggml.{key}"))
}

/// The items of `tokenizer.ggml.<key>`; a single value counts as one.
pub fn list<'a>(header: &'a Header, key: &str) -> &'a [Meta] {
    match value(header, key) {
        Some(Meta::List(items)) => items,
        other => other.map_or(&[], std::slice::from_ref),
    }
}

pub fn text(item: &Meta) -> &str {
    if let Meta::Text(text) = item { text } else { "" }
}
