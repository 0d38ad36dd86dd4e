//! Separates a reply into thinking, text and tool calls as it is written.
//!
//! The result is the same however the text is cut: whatever may be the start of a marker waits for the next piece.

mod calls;
mod cursor;
mod json;
mod python;
mod tagged;

use std::mem;

use hearth_plugin::Thinking;

pub use self::calls::CallParser;
use self::calls::Step;
use self::cursor::{Cursor, Miss, Scan, or, plain};
use crate::Event;
use crate::prompt::Start;

/// Parses one reply.
pub struct Parser {
    markers: Thinking,
    calls: Option<CallParser>,
    /// The answer is JSON, within which nothing is markup.
    verbatim: bool,
    place: Place,
    /// The first characters of all markers.
    starts: Vec<char>,
    /// Closing markers that are still to come, though what they close has ended, and headers. They are dropped.
    strays: Vec<String>,
    /// Text that may be the start of a marker.
    pending: String,
    /// White space that is held back, since it belongs to the markup if any follows.
    blank: String,
    /// Whether the thinking, or the answer, has had nothing but white space so far.
    fresh: bool,
    /// Whether white space at its start belongs to the markup before it.
    trim: bool,
    /// Whether the last thing written was a call.
    after_call: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Thinking,
    /// In the answer. While `open`, the model may still start with thinking.
    Text {
        open: bool,
    },
    Calls,
}

impl Parser {
    pub fn new(markers: Option<Thinking>, calls: Option<CallParser>, start: Start, verbatim: bool) -> Self {
        let markers = markers.unwrap_or_default();
        let of_calls = calls.iter().flat_map(|calls| calls.openers().into_iter().chain([&*calls.syntax.close]));
        let all = [&markers.open, &markers.close].into_iter().chain(markers.answer.iter().flatten());
        let all = all.chain(&markers.headers);
        Self {
            starts: all.map(String::as_str).chain(of_calls).filter_map(|marker| marker.trim().chars().next()).collect(),
            place: if start == Start::Thinking { Place::Thinking } else { Place::Text { open: true } },
            fresh: start != Start::Answer,
            trim: verbatim || start != Start::Open,
            strays: markers.headers.clone(),
            pending: String::new(),
            blank: String::new(),
            after_call: false,
            markers,
            calls,
            verbatim,
        }
    }

    pub fn is_thinking(&self) -> bool {
        self.place == Place::Thinking
    }

    /// Takes the next piece of the reply.
    pub fn push(&mut self, text: &str, events: &mut Vec<Event>) {
        self.pending += text;
        self.run(false, events);
    }

    /// Takes the end of the reply, which the output limit may have `cut` short.
    pub fn finish(&mut self, cut: bool, events: &mut Vec<Event>) {
        self.run(true, events);
        if let Some(calls) = self.calls.as_mut().filter(|_| self.place == Place::Calls) {
            let text = calls.finish(cut, events);
            self.leave_calls(&text, events);
        }
        let markup = self.is_thinking() || self.after_call || self.fresh && self.trim;
        if !markup && !self.blank.is_empty() {
            events.push(Event::Text(mem::take(&mut self.blank)));
        }
    }

    fn run(&mut self, ended: bool, events: &mut Vec<Event>) {
        let mut pending = mem::take(&mut self.pending);
        let mut at = 0;
        while at < pending.len() {
            let text = &pending[at..];
            at += match self.calls.as_mut().filter(|_| self.place == Place::Calls) {
                Some(calls) => match calls.step(text, ended, events) {
                    Step::Read(length) => length,
                    Step::Wait => break,
                    Step::Left(length, text) => {
                        self.leave_calls(&text, events);
                        length
                    }
                },
                None => match self.marker(text, events) {
                    Ok(length) => length,
                    Err(Miss::Wait) if !ended => break,
                    Err(Miss::Wait) if self.block_marker(text).is_ok() => text.len(),
                    Err(_) => {
                        let length = plain(text, |character| self.starts.contains(&character));
                        self.say(&text[..length], events);
                        length
                    }
                },
            };
        }
        pending.drain(..at);
        self.pending = pending;
    }

    /// Acts on a marker at the start of `text`, and returns its length.
    fn marker(&mut self, text: &str, events: &mut Vec<Event>) -> Scan<usize> {
        let in_json = self.verbatim && !self.fresh && !self.after_call && !self.is_thinking();
        if in_json || !text.starts_with(&*self.starts) {
            return Err(Miss::No);
        }
        let cursor = Cursor::new(text);
        let (marker, next) = match self.place {
            Place::Thinking => (&*self.markers.close, Place::Text { open: false }),
            Place::Text { open: true } if self.fresh => (&*self.markers.open, Place::Thinking),
            _ => ("", self.place),
        };
        let turned = cursor.any(&[marker]).map(|after| {
            self.enter(next);
            after.at
        });
        or(or(turned, || self.call(text, events)), || {
            let dropped = self.strays.iter().chain(self.markers.answer.iter().flatten());
            let dropped: Vec<&str> = dropped.filter(|_| !self.is_thinking()).map(String::as_str).collect();
            cursor.any(&dropped).map(|after| after.at)
        })
    }

    fn enter(&mut self, place: Place) {
        (self.place, self.fresh, self.trim) = (place, true, true);
        self.blank.clear();
    }

    fn call(&mut self, text: &str, events: &mut Vec<Event>) -> Scan<usize> {
        let thinking = self.is_thinking();
        let calls = self.calls.as_mut().ok_or(Miss::No)?;
        let opened = calls.open(text, self.fresh && !thinking, events);
        let close = calls.syntax.close.clone();
        let length = or(opened, || {
            // With no call after it, the marker is a broken call where it starts a line, and a mention elsewhere.
            let starts_line = !thinking && (self.fresh || self.blank.contains('\n'));
            if starts_line { self.block_marker(text) } else { Err(Miss::No) }
        })?;
        self.expect(close);
        if thinking {
            self.expect(self.markers.close.clone());
            self.enter(Place::Calls);
        } else if opened.is_ok() {
            self.place = Place::Calls;
        }
        Ok(length)
    }

    fn expect(&mut self, stray: String) {
        if !self.strays.contains(&stray) {
            self.strays.push(stray);
        }
    }

    fn block_marker(&self, text: &str) -> Scan<usize> {
        Ok(Cursor::new(text).any(&self.calls.as_ref().ok_or(Miss::No)?.syntax.openers())?.at)
    }

    /// Returns to the answer, with `text` if the block held that instead of a call.
    fn leave_calls(&mut self, text: &str, events: &mut Vec<Event>) {
        self.place = Place::Text { open: false };
        if text.is_empty() {
            (self.after_call, self.trim) = (true, true);
            self.blank.clear();
        }
        self.say(text, events);
    }

    /// Passes on thinking or text.
    fn say(&mut self, text: &str, events: &mut Vec<Event>) {
        let may_be_markup = self.is_thinking() || self.calls.is_some() || self.fresh && text.trim().is_empty();
        let (body, blank) = text.split_at(if may_be_markup { text.trim_end().len() } else { text.len() });
        if !body.is_empty() {
            let mut said = mem::take(&mut self.blank) + body;
            if self.fresh && self.trim {
                // The first line keeps its indentation.
                let lead = &said[..said.len() - said.trim_start().len()];
                let indent = lead.rsplit('\n').next().filter(|&indent| indent != " " && !self.verbatim);
                said.drain(..lead.len() - indent.map_or(0, str::len));
            }
            (self.fresh, self.after_call) = (false, false);
            events.push(if self.is_thinking() { Event::Thinking(said) } else { Event::Text(said) });
        }
        self.blank += blank;
    }
}
