//! Runs a chat template as transformers does, within limits, since it comes from a downloaded file.

use std::error::Error as _;
use std::sync::LazyLock;
use std::thread;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value};
use regex_automata::meta::Regex;
use serde_json::Map;

use crate::{Error, Result};

/// The work that one rendering may do. A unit pays for an instruction or for 64 bytes made, so this bounds time
/// (a fraction of a second), memory and output together.
pub const FUEL: u64 = 8_000_000;
/// The deepest nesting of calls, and of the data that is stored or written as JSON.
const DEPTH: usize = 160;
/// Several times the size of any published template.
const LONGEST_SOURCE: usize = 128 << 10;
const STACK: usize = 256 << 20;

/// A compiled template.
pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let broken = |error| Error::Model(format!("the model's chat template is not valid: {error}"));
        if source.len() > LONGEST_SOURCE {
            return Err(Error::Model(format!("the model's chat template has over {LONGEST_SOURCE} bytes")));
        }
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?);
        environment.set_debug(false);
        environment.set_recursion_limit(DEPTH);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // As in Python: `None` cannot be iterated, and strings and dictionaries are sequences.
        let iterable = |value: &Value| !value.is_none() && value.try_iter().is_ok();
        environment.add_test("iterable", iterable);
        environment.add_test("sequence", iterable);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        environment.add_filter("stored", |state: &State, value: &Value| stored(state, value, 0));
        roomy(|| environment.add_template_owned("template", adapt(source)).map_err(broken))?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, serde_json::Value>, fuel: u64) -> Result<String> {
        let mut environment = self.0.clone();
        environment.set_fuel(Some(fuel));
        let refusal = |error: minijinja::Error| {
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            Error::Invalid(match error.kind() {
                ErrorKind::OutOfFuel => "the model's chat template passed its limit of time or output".into(),
                _ => format!("the model's chat template cannot render this conversation: {error}{cause}"),
            })
        };
        roomy(|| environment.get_template("template").and_then(|t| t.render(Serde(variables))).map_err(refusal))
    }
}

/// Compiling expressions and freeing values recurse as deep as a template nests them, so they get a large stack.
/// Its pages cost nothing until they are used.
fn roomy<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("template".into()).stack_size(STACK).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| Error::Engine(format!("cannot start a thread: {error}")))?;
        thread.join().map_err(|_| Error::Model("the model's chat template made its interpreter fail".into()))?
    })
}

/// Rewrites two kinds of tags. Generation blocks only mark text for training, so they become plain blocks. What is
/// assigned to a namespace passes through [`stored`].
fn adapt(source: &str) -> String {
    static TAGS: LazyLock<Regex> = LazyLock::new(|| {
        let expression = r#"(?s:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^'"])*?"#;
        let assignment = format!(r"(set[^=%|]*\.[^=%|]*=)({expression})");
        Regex::new(&format!(r"(\{{%[-+]?\s*)(?:(generation)|(endgeneration)|{assignment})(\s*[-+]?%\}})"))
            .expect("valid")
    });
    let (mut adapted, mut at) = (String::new(), 0);
    for tag in TAGS.captures_iter(source) {
        let Some(whole) = tag.get_match() else { continue };
        let form = match (tag.get_group(2), tag.get_group(3)) {
            (Some(_), _) => "${1}if true$6",
            (_, Some(_)) => "${1}endif$6",
            _ => "$1$4($5) | stored$6",
        };
        adapted += &source[at..whole.start()];
        tag.interpolate_string_into(source, form, &mut adapted);
        at = whole.end();
    }
    adapted + &source[at..]
}

/// A plain copy of limited depth. Namespaces are the only state that outlives a turn of a loop, so this keeps a loop
/// from nesting a value without end, or within itself.
fn stored(state: &State, value: &Value, depth: usize) -> Result<Value, minijinja::Error> {
    let copy = |item: &Value| state.consume_fuel(1).and_then(|()| stored(state, item, depth + 1));
    match value.kind() {
        _ if depth == DEPTH => Err(failure("the value is nested too deeply")),
        ValueKind::Map => {
            let pairs = value.try_iter()?.map(|key| Ok((copy(&key)?, copy(&value.get_item(&key)?)?)));
            pairs.collect::<Result<Vec<_>, _>>().map(Value::from_pairs)
        }
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.map(|item| copy(&item)).collect(),
        _ => Ok(value.clone()),
    }
}

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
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
            _ => return serde_json::to_string(value).map(|scalar| self.text += &scalar).map_err(failure),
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
