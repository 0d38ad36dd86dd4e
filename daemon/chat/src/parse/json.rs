//! Follows an object as a model writes it, and mends the slips that models make in JSON.

use super::cursor::{Cursor, Miss};

/// Copies one object, from its opening brace.
#[derive(Default)]
pub struct Object {
    /// The brackets still to be closed.
    closers: Vec<char>,
    place: Place,
    /// A dialect's own string delimiter, within which nothing is escaped. Keys are then bare.
    quote: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Outside,
    BeforeKey,
    BareKey,
    String,
    Escape,
    Quoted,
}

impl Object {
    pub fn new(quote: Option<String>) -> Self {
        Self { quote, ..Self::default() }
    }

    /// An object whose brace has passed already.
    pub fn opened() -> Self {
        Self { closers: vec!['}'], ..Self::default() }
    }

    /// Appends the JSON for as much of `text` as it can. Returns that length, and whether the object is complete.
    pub fn copy(&mut self, text: &str, json: &mut String) -> (usize, bool) {
        let mut at = 0;
        while let Some(character) = text[at..].chars().next() {
            if let Some(quote) = &self.quote
                && !matches!(self.place, Place::String | Place::Escape | Place::BareKey)
            {
                match Cursor::new(&text[at..]).exact(quote) {
                    Ok(after) => {
                        self.place = if self.place == Place::Quoted { Place::Outside } else { Place::Quoted };
                        json.push('"');
                        at += after.at;
                        continue;
                    }
                    Err(Miss::Wait) => break,
                    Err(Miss::No) => {}
                }
            }
            // A tag outside any string means that the model forgot its closing brackets.
            if character == '<' && self.close(json) {
                return (at, true);
            }
            at += character.len_utf8();
            self.step(character, json);
            if self.closers.is_empty() {
                return (at, true);
            }
        }
        (at, false)
    }

    /// Appends the missing brackets. Inside a string it refuses: half a command must not pass for the whole.
    pub fn close(&mut self, json: &mut String) -> bool {
        let outside = matches!(self.place, Place::Outside | Place::BeforeKey);
        if outside {
            json.extend(self.closers.drain(..).rev());
        }
        outside
    }

    fn step(&mut self, character: char, json: &mut String) {
        self.place = match (self.place, character) {
            (Place::Quoted, _) | (Place::String, '\0'..' ') => {
                return *json += &escape(character.encode_utf8(&mut [0; 4]));
            }
            (Place::String, '\\') => Place::Escape,
            (Place::String, '"') => Place::Outside,
            (Place::String | Place::Escape, _) => Place::String,
            (Place::BareKey, ':') => {
                json.push('"');
                Place::Outside
            }
            (Place::BareKey, _) => Place::BareKey,
            (_, '"') => Place::String,
            (_, '{') => {
                self.closers.push('}');
                Place::BeforeKey
            }
            (_, '[') => {
                self.closers.push(']');
                Place::Outside
            }
            (_, '}' | ']') => {
                self.closers.pop();
                Place::Outside
            }
            (_, ',') if self.closers.last() == Some(&'}') => Place::BeforeKey,
            (Place::BeforeKey, _) if self.quote.is_some() && !character.is_whitespace() => {
                json.push('"');
                Place::BareKey
            }
            (place, _) => place,
        };
        json.push(character);
    }
}

/// `text` as the inside of a JSON string.
pub fn escape(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
