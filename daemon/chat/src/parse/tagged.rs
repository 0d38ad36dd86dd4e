//! Turns the arguments of a tagged call into JSON. The markup only looks like XML: nothing in a value is escaped.

use hearth_plugin::{Calls, Tags};
use serde_json::Value;

use super::cursor::{Cursor, Miss, Scan, or, plain};
use super::json::escape;
use crate::schema::Types;

/// Reads one call's arguments, from after its name.
pub struct Arguments {
    tags: Tags,
    /// The markers around the block.
    block_open: String,
    block_close: String,
    schema: Value,
    any: bool,
    value: Option<Bare>,
}

/// A value that is being read. A string is passed on as it comes; anything else is kept until it is whole.
struct Bare {
    types: Types,
    kept: String,
    begun: bool,
}

impl Arguments {
    pub fn new(tags: &Tags, block: &Calls, schema: Value) -> Self {
        let (block_open, block_close) = (block.open.clone(), block.close.clone());
        Self { tags: tags.clone(), block_open, block_close, schema, any: false, value: None }
    }

    /// Appends the JSON for as much of `text` as it can. Returns that length, and whether the call is complete.
    pub fn copy(&mut self, text: &str, ended: bool, json: &mut String) -> (usize, bool) {
        let mut at = 0;
        while at < text.len() {
            let rest = &text[at..];
            let step = if self.value.is_some() { self.value(rest, ended, json) } else { self.key(rest, json) };
            match step {
                Ok(length) => at += length,
                Err(Miss::Wait) => break,
                Err(Miss::No) => match self.end(Cursor::new(rest)) {
                    Ok(after) => return (at + after.at, self.close(json)),
                    Err(Miss::Wait) => break,
                    Err(Miss::No) => at += rest.ceil_char_boundary(1),
                },
            }
        }
        (at, false)
    }

    /// Ends the object. Inside a value it refuses: half a command must not pass for the whole.
    pub fn close(&self, json: &mut String) -> bool {
        if self.value.is_none() {
            *json += if self.any { "}" } else { "{}" };
        }
        self.value.is_none()
    }

    fn end<'a>(&self, cursor: Cursor<'a>) -> Scan<Cursor<'a>> {
        or(cursor.any(&[&self.tags.call_close]), || cursor.any(&[&self.block_close]).and(Ok(cursor)))
    }

    fn key(&mut self, text: &str, json: &mut String) -> Scan<usize> {
        let Tags { key_open, key_close, json_key_close, .. } = &self.tags;
        let ends = |character| character == '\n' || key_close.trim().starts_with(character);
        let (key, cursor) = Cursor::new(text).take(key_open)?.word(ends)?;
        let key = key.trim_end();
        let types = || if json_key_close.is_some() { Types::string() } else { Types::of(&self.schema, key) };
        let (after, types) = or(cursor.take(key_close).map(|after| (after, types())), || {
            Ok((cursor.any(json_key_close.as_deref().as_slice())?, Types::default()))
        })?;
        let (before, quote) = (if self.any { ',' } else { '{' }, if types.only_string() { "\"" } else { "" });
        *json += &format!("{before}\"{}\":{quote}", escape(key));
        self.any = true;
        self.value = Some(Bare { types, kept: String::new(), begun: false });
        Ok(after.at)
    }

    fn value(&mut self, text: &str, ended: bool, json: &mut String) -> Scan<usize> {
        let end = self.value_end(text, ended);
        let Tags { key_close, value_close, call_close, .. } = &self.tags;
        let Some(value) = &mut self.value else { return Err(Miss::No) };
        if !value.begun {
            let padding = &key_close[key_close.trim_end().len()..];
            let length = or(Cursor::new(text).exact(padding).map(|after| after.at), || Ok(0))?;
            value.begun = true;
            return Ok(length);
        }
        if end == Err(Miss::No) {
            let markers = [value_close, value_close.trim(), call_close.trim()];
            let length = plain(text, |character| markers.iter().any(|marker| marker.starts_with(character)));
            match value.types.only_string() {
                true => *json += &escape(&text[..length]),
                false => value.kept += &text[..length],
            }
            return Ok(length);
        }
        let length = end?;
        *json += &if value.types.only_string() { "\"".into() } else { value.types.read(&value.kept) };
        self.value = None;
        Ok(length)
    }

    /// A value may quote its own closing marker, so the marker counts only before what can follow a value.
    fn value_end(&self, text: &str, ended: bool) -> Scan<usize> {
        let Tags { key_open, value_close, call_close, .. } = &self.tags;
        let followed = |cursor: Cursor, markers: &[&str]| match cursor.any(markers) {
            Err(Miss::Wait) if ended => Ok(()),
            found => found.map(drop),
        };
        let start = Cursor::new(text);
        let padding = &value_close[..value_close.len() - value_close.trim_start().len()];
        let cursor = or(start.exact(padding), || Ok(start))?;
        let closed = cursor
            .exact(value_close.trim())
            .and_then(|after| followed(after, &[key_open, call_close, &self.block_close]).and(Ok(after.at)));
        // Models sometimes leave the last value open, which shows only once the whole block has ended.
        or(closed, || match call_close.trim() {
            "" => Err(Miss::No),
            marker => followed(cursor.exact(marker)?.take(&self.block_close)?, &[&self.block_open]).and(Ok(cursor.at)),
        })
    }
}
