//! Reads a block of tool calls in any of the dialects' forms, and gives their arguments as JSON.

use hearth_plugin::{CallForm, Calls};
use serde_json::Value;

use super::cursor::{Cursor, Miss, Scan, or};
use super::json::Object;
use super::python::{self, Keywords};
use super::tagged::Arguments;
use crate::{Event, Tool};

/// Reads the calls of one reply.
pub struct CallParser {
    pub syntax: Calls,
    tools: Vec<Tool>,
    place: Place,
}

enum Place {
    /// After a call, still in its block.
    Between,
    /// In the object of arguments. If it is `nested`, the call's own object goes on after it.
    Object {
        object: Object,
        nested: bool,
    },
    /// In the rest of that outer object.
    Rest(Object),
    /// In a JSON call that does not begin with its name and arguments, and so is kept until it is whole.
    Whole {
        object: Object,
        json: String,
        text: String,
    },
    Tagged(Box<Arguments>),
    Python(Keywords),
}

/// What came of some text inside a block.
pub enum Step {
    /// This many bytes were read.
    Read(usize),
    /// More text is needed.
    Wait,
    /// The block ended after this many bytes. What turned out to be no call is given back.
    Left(usize, String),
}

impl CallParser {
    pub fn new(syntax: Calls, tools: Vec<Tool>) -> Self {
        Self { syntax, tools, place: Place::Between }
    }

    /// The markers at which [`Self::open`] may succeed.
    pub fn openers(&self) -> Vec<&str> {
        let unmarked = match &self.syntax.form {
            CallForm::Tagged(tags) => vec![tags.call_open.trim()],
            _ if self.syntax.open.is_empty() => vec!["{", "["],
            _ => Vec::new(),
        };
        [self.syntax.openers(), unmarked].concat()
    }

    /// Enters a block if `text` starts with one, and returns the bytes read. `first` is for the start of the answer.
    pub fn open(&mut self, text: &str, first: bool, events: &mut Vec<Event>) -> Scan<usize> {
        let cursor = Cursor::new(text);
        // Models sometimes skip the block's marker and start with the call's own.
        let unmarked = match &self.syntax.form {
            CallForm::Tagged(tags) => !tags.call_open.is_empty(),
            _ => first && self.syntax.open.is_empty(),
        };
        let marked = cursor.any(&self.syntax.openers()).and_then(|inside| self.head(inside, false, events));
        or(marked, || if unmarked { self.head(cursor, true, events) } else { Err(Miss::No) })
    }

    /// Reads up to a call's arguments. An `unmarked` call could be anything, so it must name a tool on offer.
    fn head(&mut self, cursor: Cursor, unmarked: bool, events: &mut Vec<Event>) -> Scan<usize> {
        let name = |cursor| {
            let (name, after) = Cursor::word(cursor, |c| c.is_whitespace() || "<>{(\"".contains(c))?;
            if unmarked && self.tool(name).is_none() { Err(Miss::No) } else { Ok((name, after)) }
        };
        let before_object = |cursor| Cursor::take(cursor, "{").and(Ok(cursor.blank()));
        let (name, after, place) = match &self.syntax.form {
            CallForm::Json { arguments } => {
                let brace = before_object(or(cursor.take("["), || Ok(cursor))?)?;
                let inside = brace.take("{")?;
                inside.take("\"")?;
                let streamed = || {
                    let (name, after) = name(inside.take("\"name\"")?.take(":")?.take("\"")?)?;
                    let key = after.take("\"")?.take(",")?.take("\"")?.any(&[arguments, "arguments", "parameters"])?;
                    Ok((name, before_object(key.take("\"")?.take(":")?)?))
                };
                match streamed() {
                    Ok((name, after)) => (name, after, Place::Object { object: Object::default(), nested: true }),
                    Err(Miss::Wait) => return Err(Miss::Wait),
                    Err(Miss::No) => {
                        let text = if unmarked { cursor.until(brace).into() } else { String::new() };
                        self.place = Place::Whole { object: Object::default(), json: String::new(), text };
                        return Ok(brace.at);
                    }
                }
            }
            CallForm::Named { name_open, name_close, quote } => {
                let (name, after) = name(cursor.take(name_open)?)?;
                let object = Object::new(quote.clone());
                let after = match name_close.rfind('<') {
                    Some(tag) => after.past(name_close[tag..].trim())?,
                    None => after.take(name_close)?,
                };
                (name, before_object(after)?, Place::Object { object, nested: false })
            }
            CallForm::Python => {
                let (name, after) = python::word(or(cursor.take("["), || Ok(cursor))?)?;
                after.exact("(")?;
                (name, after, Place::Python(Keywords::default()))
            }
            CallForm::Tagged(tags) => {
                let (name, after) = name(cursor.take(&tags.call_open)?)?;
                if tags.name_close.trim().is_empty() {
                    after.any(&[&tags.key_open, &tags.call_close, &self.syntax.close])?;
                }
                let schema = self.tool(name).map(|tool| tool.parameters.clone()).unwrap_or_default();
                let arguments = Arguments::new(tags, &self.syntax, schema);
                (name, after.take(&tags.name_close)?, Place::Tagged(arguments.into()))
            }
        };
        events.push(Event::Call { name: name.into() });
        self.place = place;
        Ok(after.at)
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// Reads on inside a block. `ended` says that no more text will come.
    pub fn step(&mut self, text: &str, ended: bool, events: &mut Vec<Event>) -> Step {
        let mut arguments = String::new();
        let (length, complete) = match &mut self.place {
            Place::Between => return self.between(Cursor::new(text), events),
            Place::Object { object, .. } => object.copy(text, &mut arguments),
            Place::Rest(object) => object.copy(text, &mut String::new()),
            Place::Tagged(tagged) => tagged.copy(text, ended, &mut arguments),
            Place::Python(keywords) => keywords.copy(text, ended, &mut arguments),
            Place::Whole { object, json, text: kept } => {
                let (length, complete) = object.copy(text, json);
                *kept += &text[..length];
                (length, complete)
            }
        };
        events.extend((!arguments.is_empty()).then_some(Event::Arguments(arguments)));
        if !complete {
            return if length == 0 { Step::Wait } else { Step::Read(length) };
        }
        match std::mem::replace(&mut self.place, Place::Between) {
            Place::Object { nested: true, .. } => self.place = Place::Rest(Object::opened()),
            Place::Whole { json, text, .. } if self.whole(&json, events).is_none() => return Step::Left(length, text),
            _ => {}
        }
        Step::Read(length)
    }

    fn between(&mut self, cursor: Cursor, events: &mut Vec<Event>) -> Step {
        let Calls { open, close, shared, form, .. } = &self.syntax;
        let (listed, unmarked) = (matches!(form, CallForm::Json { .. } | CallForm::Python), open.is_empty());
        let closed = cursor.any(&[close]).map(|after| Step::Left(after.at, String::new()));
        let more = *shared || listed || matches!(form, CallForm::Tagged(tags) if !tags.call_open.is_empty());
        let step =
            or(closed, || if more { self.head(cursor, unmarked, events).map(Step::Read) } else { Err(Miss::No) });
        match or(step, || {
            cursor.any(if listed { &[",", ";", "]", "}"] } else { &[] }).map(|after| Step::Read(after.at))
        }) {
            Ok(step) => step,
            Err(Miss::Wait) => Step::Wait,
            Err(Miss::No) => Step::Left(0, String::new()),
        }
    }

    /// Gives the call that a whole object holds, if it is one.
    fn whole(&self, json: &str, events: &mut Vec<Event>) -> Option<()> {
        let outer: Value = serde_json::from_str(json).ok()?;
        let call = outer.get("function").filter(|inner| inner.is_object()).unwrap_or(&outer);
        let name = call["name"].as_str().filter(|name| !self.syntax.open.is_empty() || self.tool(name).is_some())?;
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            Some(Value::String(text)) if !text.is_empty() => text.clone(),
            Some(object @ Value::Object(_)) => object.to_string(),
            _ => "{}".into(),
        };
        events.extend([Event::Call { name: name.into() }, Event::Arguments(arguments)]);
        Some(())
    }

    /// Ends a block that the reply left open, and returns what turned out to be no call. A call that was `cut` short
    /// by the output limit stays incomplete.
    pub fn finish(&mut self, cut: bool, events: &mut Vec<Event>) -> String {
        let mut arguments = String::new();
        match std::mem::replace(&mut self.place, Place::Between) {
            Place::Object { mut object, .. } if !cut => _ = object.close(&mut arguments),
            Place::Tagged(tagged) if !cut => _ = tagged.close(&mut arguments),
            Place::Python(mut keywords) if !cut => _ = keywords.close(&mut arguments),
            Place::Whole { mut object, mut json, text } => {
                let called = !cut && object.close(&mut json) && self.whole(&json, events).is_some();
                // What the limit cut short after a marker was to be a call, and is markup.
                if !called && (!cut || self.syntax.open.is_empty()) {
                    return text;
                }
            }
            _ => {}
        }
        events.extend((!arguments.is_empty()).then_some(Event::Arguments(arguments)));
        String::new()
    }
}
