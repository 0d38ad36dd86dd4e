//! Makes a template pay beforehand for the time and memory that its interpreter would charge afterwards, or never.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

/// The deepest nesting of calls, and of the data that is stored or written out.
pub const DEPTH: usize = 160;
/// The most bytes in a value that a template builds, as text.
const HEAVIEST: usize = 64 << 20;

pub fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

pub fn pay(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes as u64 / 64)
}

/// Python's methods of strings, lists and dictionaries.
pub fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let text = value.as_str().unwrap_or_default();
    let first = arguments.first().and_then(Value::as_str);
    let written = || arguments.iter().map(|argument| weigh(state, argument)).sum::<Result<usize, _>>();
    let bytes = match name {
        "split" => 64 * first.map_or_else(|| text.split_whitespace().count(), |at| text.matches(at).count()),
        "splitlines" => 64 * text.lines().count(),
        "strip" | "lstrip" | "rstrip" => text.len().saturating_mul(first.map_or(0, str::len)),
        // Each field can repeat an argument, padded to any number in the format.
        "format" => {
            let numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
            let widths = numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).fold(0, usize::saturating_add);
            text.matches('{').count().saturating_mul(written()?).saturating_add(widths)
        }
        _ => 0,
    };
    pay(state, bytes)?;
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)
}

/// Returns about the length of a value as text, or refuses it. The interpreter writes a list out whole before it
/// charges for that, and lists can share their items, so one that was cheap to make can be huge.
pub fn weigh(state: &State, value: &Value) -> Result<usize, Error> {
    let mut scale = Scale::default();
    scale.add(value, 0)?;
    state.consume_fuel(scale.values as u64 / 4)?;
    Ok(scale.bytes)
}

#[derive(Default)]
struct Scale {
    values: usize,
    bytes: usize,
}

impl Scale {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.values += 1;
        self.bytes += 32 + 4 * depth + value.as_str().map_or(0, str::len);
        // It could grow after it has been weighed.
        let is_namespace = || value.as_object().is_some_and(|object| object.type_name().ends_with("Namespace"));
        match value.kind() {
            _ if self.bytes > HEAVIEST => Err(failure("a value is too large")),
            _ if depth == DEPTH => Err(failure("a value is nested too deeply")),
            ValueKind::Map if depth > 0 && is_namespace() => Err(failure("a namespace cannot be part of a value")),
            ValueKind::Map => value.try_iter()?.try_for_each(|key| {
                self.add(&key, depth + 1)?;
                self.add(&value.get_item(&key)?, depth + 1)
            }),
            ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.try_for_each(|item| self.add(&item, depth + 1)),
            _ => Ok(()),
        }
    }
}

/// A value for a namespace, which is the only state that outlives a turn of a loop. Sums of lists are lazy, so a loop
/// could chain them without end, were they not made plain here.
pub fn stored(state: &State, value: Value, namespace: &Value) -> Result<Value, Error> {
    weigh(state, namespace)?;
    weigh(state, &Value::from(vec![value.clone()]))?;
    plain(state, &value)
}

fn plain(state: &State, value: &Value) -> Result<Value, Error> {
    let copy = |item: &Value| state.consume_fuel(1).and_then(|()| plain(state, item));
    match value.kind() {
        ValueKind::Map => {
            let pairs = value.try_iter()?.map(|key| Ok((copy(&key)?, copy(&value.get_item(&key)?)?)));
            pairs.collect::<Result<Vec<_>, _>>().map(Value::from_pairs)
        }
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.map(|item| copy(&item)).collect(),
        _ => Ok(value.clone()),
    }
}
