//! Follows the keyword arguments of a call in Python's syntax, and gives them as a JSON object.

use super::cursor::{Cursor, Miss, Scan, or};
use super::json::escape;

/// Copies one call's arguments, from their opening parenthesis.
#[derive(Default)]
pub struct Keywords {
    /// The JSON brackets still to be closed. The first is the call's own.
    closers: Vec<char>,
    /// The quote of the string that it is in.
    quote: Option<char>,
    /// Whether a comma waits for what follows it, since JSON allows none before a bracket.
    comma: bool,
}

impl Keywords {
    /// Appends the JSON for as much of `text` as it can. Returns that length, and whether the call is complete.
    /// `ended` says that no more text will come.
    pub fn copy(&mut self, text: &str, ended: bool, json: &mut String) -> (usize, bool) {
        let mut at = 0;
        while let Some(character) = text[at..].chars().next() {
            let rest = &text[at..];
            let read = match self.quote {
                Some(quote) => self.string(quote, character, rest, ended, json),
                // A tag outside any string means that the model forgot its closing brackets.
                None if character == '<' => return (at, self.close(json)),
                None => self.outside(character, rest, json),
            };
            at += match read {
                Ok(length) => length,
                Err(Miss::Wait) => break,
                Err(Miss::No) => {
                    let plain = &rest[..character.len_utf8()];
                    *json += &escape(plain);
                    plain.len()
                }
            };
            if self.closers.is_empty() {
                return (at, true);
            }
        }
        (at, false)
    }

    /// Appends the missing brackets. Inside a string it refuses: half a command must not pass for the whole.
    pub fn close(&mut self, json: &mut String) -> bool {
        if self.quote.is_none() {
            json.extend(self.closers.drain(..).rev());
        }
        self.quote.is_none()
    }

    /// Reads an escape or the closing quote.
    fn string(&mut self, quote: char, character: char, rest: &str, ended: bool, json: &mut String) -> Scan<usize> {
        let cursor = Cursor::new(rest);
        if character == '\\' {
            let escaped = rest[1..].chars().next().ok_or(Miss::Wait)?;
            let digits = rest.bytes().skip(2).take(4).take_while(u8::is_ascii_hexdigit).count();
            match escaped {
                '\'' => json.push(escaped),
                'u' if digits < 4 => return Err(if rest.len() == 2 + digits { Miss::Wait } else { Miss::No }),
                '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u' => *json += &rest[..2],
                _ => return Err(Miss::No),
            }
            return Ok(2);
        }
        // Templates write strings without escapes, so a quote ends one only if the call can go on from there.
        let after = cursor.exact(quote.encode_utf8(&mut [0; 4]))?;
        let follows = if self.closers.len() > 1 {
            after.any(&[",", ":", "]", "}", ")"])
        } else {
            let last = or(after.take(",").and_then(|after| after.take(")")), || after.take(")"));
            let last = last.and_then(|after| after.any(&[",", "]", "<"]));
            or(last, || word(after.take(",")?)?.1.take("="))
        };
        match follows {
            Err(Miss::Wait) if ended => {}
            follows => drop(follows?),
        }
        self.quote = None;
        json.push('"');
        Ok(1)
    }

    /// Reads a bracket, a word or a sign.
    fn outside(&mut self, character: char, rest: &str, json: &mut String) -> Scan<usize> {
        let mut length = character.len_utf8();
        let said = match character {
            ',' => {
                self.comma = true;
                return Ok(length);
            }
            ')' | ']' | '}' => {
                self.comma = false;
                self.closers.pop().into_iter().collect()
            }
            '(' | '[' | '{' => {
                let object = character == '{' || self.closers.is_empty();
                self.closers.push(if object { '}' } else { ']' });
                if object { "{" } else { "[" }.into()
            }
            '\'' | '"' => {
                self.quote = Some(character);
                "\"".into()
            }
            _ if character.is_whitespace() => return Ok(length),
            _ => match word(Cursor::new(rest)) {
                Ok((word, after)) => {
                    let (said, end) = match after.take("=") {
                        Ok(after) => (format!("\"{word}\":"), after),
                        Err(Miss::Wait) => return Err(Miss::Wait),
                        Err(Miss::No) if word == "None" => ("null".into(), after),
                        Err(Miss::No) => (word.to_lowercase(), after),
                    };
                    length = end.at;
                    said
                }
                Err(Miss::Wait) => return Err(Miss::Wait),
                Err(Miss::No) => character.into(),
            },
        };
        json.extend(std::mem::take(&mut self.comma).then_some(','));
        *json += &said;
        Ok(length)
    }
}

/// A name, a constant or a number. Those of tools and their arguments need not be Python's identifiers.
pub fn word(cursor: Cursor<'_>) -> Scan<(&str, Cursor<'_>)> {
    cursor.word(|character| !character.is_alphanumeric() && !"_-.$".contains(character))
}
