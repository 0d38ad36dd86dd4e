//! Prints results, as JSON or for people. All that goes to standard output passes through here, and is made safe.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::Value;

use crate::terminal;

/// The form that was asked for.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value`, or for people what `plain` makes of it.
    pub fn show(self, value: &Value, plain: impl FnOnce(&Value) -> String) -> Result<()> {
        let text = if self.json { format!("{value:#}") } else { plain(value) };
        Ok(print(&format!("{}\n", text.trim_end()))?)
    }
}

pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(terminal::lines(text).as_bytes())?;
    out.flush()
}

/// A remark beside the result, on standard error.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", terminal::lines(text));
}

/// Aligned columns, with a row for each item of the array `items`.
pub fn table<const N: usize>(heads: [&str; N], items: &Value, row: impl Fn(&Value) -> [String; N]) -> String {
    let rows: Vec<_> = [heads.map(String::from)].into_iter().chain(list(items).map(row)).collect();
    let widths: [_; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max());
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}  ", width.unwrap_or(0)));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn list(items: &Value) -> impl Iterator<Item = &Value> {
    items.as_array().into_iter().flatten()
}

/// A value on one line: a string without its quotes, a list with commas.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => terminal::line(text),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

pub fn bytes(count: &Value) -> String {
    indicatif::BinaryBytes(count.as_u64().unwrap_or(0)).to_string()
}
