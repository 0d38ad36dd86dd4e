//! Turns a grammar in Lark's syntax into one regular expression. As a schema's `pattern`, that can hold a string
//! however a dialect quotes it.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex_automata::meta::Regex;

/// The most bytes in a grammar, and in the expression made of it.
const LARGEST: usize = 64 << 10;
/// The deepest nesting of rules. One that contains itself passes it.
const DEPTH: usize = 40;
/// The terminals of Lark's library `common`.
const COMMON: [(&str, &str); 20] = [
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
    ("DIGIT", "[0-9]"),
    ("HEXDIGIT", "[0-9a-fA-F]"),
    ("INT", "[0-9]+"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("DECIMAL", r"[0-9]+\.[0-9]*|\.[0-9]+"),
    ("FLOAT", r"[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("NUMBER", r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("SIGNED_NUMBER", r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("LCASE_LETTER", "[a-z]"),
    ("UCASE_LETTER", "[A-Z]"),
    ("LETTER", "[A-Za-z]"),
    ("WORD", "[A-Za-z]+"),
    ("CNAME", "[_A-Za-z][_A-Za-z0-9]*"),
    ("ESCAPED_STRING", r#""(?:[^"\\\n]|\\.)*""#),
    ("SH_COMMENT", r"#[^\n]*"),
];

/// The expression for the rule `start`. There is none for a grammar that is recursive, too large or not understood.
pub fn pattern(source: &str) -> Option<String> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        // Comments, aliases and priorities come first, and say nothing about what matches.
        let silent = r"(?://|#).*|->[ \t]*[A-Za-z0-9_]+|\.-?[0-9]+";
        let spoken = r#""(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\\n])+/[imsux]*|%?[A-Za-z0-9_]+|\{[0-9,]+\}|\.\.|[^ \t\r]"#;
        Regex::new_many(&[silent, spoken]).expect("valid")
    });
    if source.len() > LARGEST {
        return None;
    }
    let spoken = TOKEN.find_iter(source).filter(|token| token.pattern().as_usize() == 1);
    let tokens: Vec<&str> = spoken.map(|token| &source[token.range()]).collect();
    let mut statements: Vec<Vec<&str>> = Vec::new();
    for line in tokens.split(|&token| token == "\n") {
        match line {
            [] => {}
            ["|", ..] => statements.last_mut()?.extend(line),
            _ => statements.push(line.into()),
        }
    }
    let (mut writer, mut ignored) = (Writer::default(), Vec::new());
    for statement in &statements {
        match statement.as_slice() {
            ["%import", "common", ..] => {}
            ["%ignore", body @ ..] => ignored.push(body),
            ["?" | "!", name, ":", body @ ..] | [name, ":", body @ ..] => _ = writer.rules.insert(name, body),
            _ => return None,
        }
    }
    if !ignored.is_empty() {
        writer.write(&ignored.join(&"|"), false, 0)?;
        writer.gap = format!("(?:{})*", std::mem::take(&mut writer.pattern));
    }
    writer.write(&["start"], true, 0)?;
    Some(writer.pattern + &writer.gap)
}

#[derive(Default)]
struct Writer<'a> {
    rules: HashMap<&'a str, &'a [&'a str]>,
    /// What may stand between two terminals.
    gap: String,
    pattern: String,
}

impl Writer<'_> {
    /// Writes the body of a rule, which has `gaps`, or of a terminal.
    fn write(&mut self, mut body: &[&str], gaps: bool, depth: usize) -> Option<()> {
        while !body.is_empty() {
            let gap = if gaps { &self.gap } else { "" };
            let terminal = |pattern: &str| format!("(?:{gap}(?:{pattern}))");
            let (text, rest) = match *body {
                ["(" | "[", ..] => ("(?:".into(), 1),
                ["]", ..] => (")?".into(), 1),
                [sign @ (")" | "|" | "?" | "*" | "+"), ..] => (sign.into(), 1),
                [count, ..] if count.starts_with('{') => (count.replace("{,", "{0,"), 1),
                ["~", least, "..", most, ..] => (format!("{{{least},{most}}}"), 4),
                ["~", count, ..] => (format!("{{{count}}}"), 2),
                [first, "..", last, ..] => (terminal(&format!("[{}-{}]", literal(first)?, literal(last)?)), 3),
                [text, ..] if text.starts_with('"') => match text.strip_suffix('i') {
                    Some(text) => (terminal(&format!("(?i){}", literal(text)?)), 1),
                    None => (terminal(&literal(text)?), 1),
                },
                [regex, ..] if regex.starts_with('/') => {
                    let (regex, flags) = regex[1..].rsplit_once('/')?;
                    (terminal(&format!("(?{flags}:{regex})")), 1)
                }
                [name, ..] => match self.rules.get(name) {
                    None => (terminal(COMMON.iter().find(|common| common.0 == name)?.1), 1),
                    Some(_) if depth == DEPTH => return None,
                    Some(&inner) => {
                        let is_rule = name.contains(char::is_lowercase);
                        self.pattern.extend(["(?:", if is_rule { "" } else { gap }, "(?:"]);
                        self.write(inner, gaps && is_rule, depth + 1)?;
                        ("))".into(), 1)
                    }
                },
                [] => break,
            };
            self.pattern += &text;
            body = body.get(rest..).filter(|_| self.pattern.len() <= LARGEST)?;
        }
        Some(())
    }
}

/// The expression for a string in quotes.
fn literal(quoted: &str) -> Option<String> {
    let escape = |c: char| if c.is_alphanumeric() { c.into() } else { format!(r"\x{{{:x}}}", c as u32) };
    Some(serde_json::from_str::<String>(quoted).ok()?.chars().map(escape).collect())
}
