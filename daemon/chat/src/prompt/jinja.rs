//! Runs a chat template as transformers does, within limits, since it comes from a downloaded file.

use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value};
use serde_json::Map;

use super::adapt::adapt;
use super::fuel::{self, DEPTH, failure};
use crate::stack::roomy;
use crate::{Error, Result};

/// Several times the size of any published template.
const LONGEST_SOURCE: usize = 128 << 10;
/// A prompt may have this many bytes, and `GROWTH` for each of its variables'. Tokenizing it is not paid with fuel.
const SLACK: usize = 1 << 20;
const GROWTH: usize = 16;
/// The most bytes of a template's own message that reach the client.
const LONGEST_MESSAGE: usize = 1 << 20;
const WHAT: &str = "chat template";

/// The work that rendering this many messages may do. A unit pays for an instruction or for 64 bytes made, so this
/// bounds time and memory together. Some templates search all the messages at each of them.
pub fn fuel_for(messages: usize) -> u64 {
    (8 * (messages as u64).pow(2)).clamp(8_000_000, 64_000_000)
}

/// A compiled template.
pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let broken = |error| Error::Model(format!("the model's chat template is not valid: {error}"));
        if source.len() > LONGEST_SOURCE {
            return Err(Error::Model(format!("the model's chat template has over {LONGEST_SOURCE} bytes")));
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?;
        environment.set_syntax(syntax.clone());
        environment.remove_global("debug");
        environment.set_debug(false);
        environment.set_recursion_limit(DEPTH);
        environment.set_unknown_method_callback(fuel::method);
        environment.add_filter("tojson", tojson);
        for (filter, method) in [("split", "split"), ("lines", "splitlines")] {
            environment.add_filter(filter, move |state: &mut State, text: &Value, arguments: Rest<Value>| {
                fuel::method(state, text, method, &arguments)
            });
        }
        // As in Python: `None` cannot be iterated, and strings and dictionaries are sequences.
        let iterable = |value: &Value| !value.is_none() && value.try_iter().is_ok();
        environment.add_test("iterable", iterable);
        environment.add_test("sequence", iterable);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", |state: &State, format: &str| {
            // Three bytes of a format can ask for a hundred.
            fuel::pay(state, 64 * format.len())?;
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        environment.add_filter("stored", fuel::stored);
        environment.add_filter("weighed", |state: &State, value: Value| fuel::weigh(state, &value).and(Ok(value)));
        roomy(WHAT, || {
            adapt(source, syntax).and_then(|source| environment.add_template_owned("template", source)).map_err(broken)
        })?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, serde_json::Value>, fuel: u64) -> Result<String> {
        let mut environment = self.0.clone();
        environment.set_fuel(Some(fuel));
        let excess = || Error::Invalid("the model's chat template passed its limit of time, memory or output".into());
        let refusal = |error: minijinja::Error| {
            if error.kind() == ErrorKind::OutOfFuel {
                return excess();
            }
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            let mut message = format!("the model's chat template cannot render this conversation: {error}{cause}");
            message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
            Error::Invalid(message)
        };
        let render = || environment.get_template("template")?.render(Serde(variables));
        let text = roomy(WHAT, || render().map_err(refusal))?;
        let fits = text.len() <= SLACK || text.len() <= SLACK + GROWTH * variables.values().map(size).sum::<usize>();
        if fits { Ok(text) } else { Err(excess()) }
    }
}

/// About the bytes of a value as JSON.
fn size(value: &serde_json::Value) -> usize {
    8 + match value {
        serde_json::Value::String(text) => text.len(),
        serde_json::Value::Array(items) => items.iter().map(size).sum(),
        serde_json::Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + size(value)).sum(),
        _ => 0,
    }
}

/// JSON on one line, spaced as templates write it.
pub fn spaced(value: &serde_json::Value) -> String {
    let mut json = Json::new(None);
    json.write(&Serde(value).into(), 0, &|_| Ok(())).map_or_else(|_| value.to_string(), |()| json.text)
}

/// Python's `json.dumps`. Jinja's own filter escapes `<` and `'` for HTML, which no model was trained on.
fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = Json::new(options.get::<Option<u8>>("indent")?.map(usize::from));
    json.sorted = options.get::<Option<bool>>("sort_keys")?.unwrap_or_default();
    if let Some([comma, colon]) = options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        (json.comma, json.colon) = (comma.clone(), colon.clone());
    }
    // Lists can share their items, so a small value can have a huge text: it pays as it grows.
    json.write(value, 0, &|bytes| state.consume_fuel(1 + bytes as u64 / 4))?;
    Ok(json.text)
}

struct Json {
    text: String,
    paid: usize,
    indent: Option<usize>,
    comma: String,
    colon: String,
    sorted: bool,
}

type Written = Result<(), minijinja::Error>;

impl Json {
    fn new(indent: Option<usize>) -> Self {
        let comma = if indent.is_some() { "," } else { ", " };
        Self { text: String::new(), paid: 0, indent, comma: comma.into(), colon: ": ".into(), sorted: false }
    }

    fn write(&mut self, value: &Value, depth: usize, pay: &impl Fn(usize) -> Written) -> Written {
        pay(self.text.len() - std::mem::replace(&mut self.paid, self.text.len()))?;
        let (open, close) = match value.kind() {
            ValueKind::Map => ('{', '}'),
            ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
            _ => {
                let length = value.as_str().map_or(0, str::len);
                pay(length)?;
                self.paid += length;
                return serde_json::to_string(value).map(|scalar| self.text += &scalar).map_err(failure);
            }
        };
        if depth == DEPTH {
            return Err(failure("the value is nested too deeply"));
        }
        let mut items = value.try_iter()?.map(|item| pay(0).map(|()| item)).collect::<Result<Vec<_>, _>>()?;
        if self.sorted && open == '{' {
            items.sort();
        }
        self.text.push(open);
        for (index, item) in items.iter().enumerate() {
            self.text += if index > 0 { &self.comma } else { "" };
            self.new_line(depth + 1);
            if open == '{' {
                self.write(&item.to_string().into(), depth + 1, pay)?;
                self.text += &self.colon;
                self.write(&value.get_item(item)?, depth + 1, pay)?;
            } else {
                self.write(item, depth + 1, pay)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}
