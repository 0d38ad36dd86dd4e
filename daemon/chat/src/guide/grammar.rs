//! Writes the grammar of a reply, in llguidance's Lark syntax, from the dialect's markers and the request's schemas.

use std::collections::BTreeSet;

use hearth_plugin::{CallForm, Calls, Thinking};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::schema::Types;
use crate::tokenizer::Tokenizer;
use crate::{Error, Result, Tool};

/// White space within JSON: enough to indent, and too little for a model to lose itself in.
const SPACE: &str = r" |\n[ \t]{0,24}";
/// Any text, as a regular expression.
const ANY: &str = "(?s:.*)";
/// The lexeme of any bytes. llguidance sees at once that nothing lies outside it, while for `ANY` it has to search.
const ALL: &str = r"ALL: ~/[^\s\S]/";
/// The most bytes in a grammar's text.
const LARGEST: usize = 2 << 20;
/// Parametric rules have this many bits, one for each argument that has been written.
const BITS: usize = 64;

/// What a reply may consist of.
#[derive(Clone)]
pub struct Shape<'a> {
    /// The model may start by thinking. The reasoning itself is free, and is not shown to the grammar.
    pub thinking: Option<&'a Thinking>,
    /// What comes before an answer that is no call.
    pub header: &'a str,
    /// The answer may be JSON with this schema, which may be strict.
    pub json: Option<(Value, bool)>,
    /// The answer may be text that does not start like a bare call.
    pub text: bool,
    /// The answer may be calls to these tools.
    pub tools: Vec<Tool>,
    pub calls: &'a Calls,
    /// It has one call at most.
    pub single: bool,
}

impl Shape<'_> {
    /// The text of the grammar.
    pub fn write(&self, tokenizer: &Tokenizer) -> Result<String> {
        let mut grammar = Grammar { tokenizer, rules: Vec::new(), bytes: 0 };
        let mut answers = Vec::new();
        let json = self.json.clone().map(|(schema, strict)| grammar.rule(json_rule(schema, strict)));
        answers.extend(json.map(|json| format!("{} {json}", grammar.marker(self.header))));
        answers.extend(self.text.then(|| format!(r"/[^{{\[\s]{ANY}/")));
        if !self.tools.is_empty() {
            answers.push(grammar.blocks(self)?);
        }
        grammar.check_size()?;
        let thinking = self.thinking.map_or_else(String::new, |Thinking { open, close, .. }| {
            format!("({} GAP? {} GAP?)?", grammar.marker(open.trim()), grammar.marker(close.trim()))
        });
        let (answers, rules) = (answers.join(" | "), grammar.rules.join("\n"));
        Ok(format!("start: GAP? {thinking} ({answers})\nGAP: /[ \\n]{{1,2}}/\n{ALL}\n{rules}\n"))
    }
}

/// The rule for JSON that fits `schema`.
pub fn json_rule(schema: Value, strict: bool) -> String {
    let mut schema = if schema == true { json!({}) } else { schema };
    if let Value::Object(keywords) = &mut schema {
        keywords.insert("x-guidance".into(), json!({"whitespace_pattern": SPACE, "lenient": !strict}));
    }
    format!("%json {schema}")
}

/// How arguments are written where they are no JSON object.
struct Spelling<'a> {
    key_open: &'a str,
    /// What stands around a bare string, if strings are not JSON, and around a JSON value.
    text: Option<[&'a str; 2]>,
    json: [&'a str; 2],
    /// What stands between two arguments.
    separator: &'a str,
}

struct Grammar<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
    bytes: usize,
}

impl Grammar<'_> {
    /// Adds a rule, and returns its name.
    fn rule(&mut self, body: String) -> String {
        self.named("rule", "", body)
    }

    /// A rule whose name is in capitals is one lexeme.
    fn named(&mut self, stem: &str, options: &str, body: String) -> String {
        let name = format!("{stem}{}", self.rules.len());
        self.bytes += body.len();
        self.rules.push(format!("{name}{options}: {body}"));
        name
    }

    fn check_size(&self) -> Result<()> {
        if self.bytes > LARGEST {
            return Err(Error::Invalid(format!("the schemas to enforce make a grammar of over {LARGEST} bytes")));
        }
        Ok(())
    }

    /// A marker as literals and special tokens.
    fn marker(&self, text: &str) -> String {
        let parts = self.tokenizer.split(text.as_bytes()).flat_map(|(plain, special)| {
            [(!plain.is_empty()).then(|| literal(&text[plain])), special.map(|id| format!("<[{id}]>"))]
        });
        parts.flatten().collect::<Vec<_>>().join(" ")
    }

    fn blocks(&mut self, &Shape { ref tools, calls, single, .. }: &Shape) -> Result<String> {
        let each: Vec<String> = tools.iter().map(|tool| self.call(tool, calls)).collect::<Result<_>>()?;
        let call = self.rule(each.join(" | "));
        let body = match (calls.shared, &calls.form) {
            (true, CallForm::Json { .. } | CallForm::Python) => {
                let more = if single { String::new() } else { format!("(/,({SPACE})?/ {call})*") };
                format!(r"/\[({SPACE})?/ {call} {more} /({SPACE})?\]/")
            }
            (true, _) if !single => format!("{call}+"),
            _ => call,
        };
        let open = if calls.open.is_empty() { String::new() } else { self.marker(calls.open.trim_end()) + " GAP?" };
        let block = self.rule(format!("{open} {body} {}", self.marker(&calls.close)));
        let repeats = !single && !calls.shared && !calls.open.is_empty();
        Ok(if repeats { format!("{block} ({} {block})*", self.marker(&calls.separator)) } else { block })
    }

    fn call(&mut self, tool: &Tool, calls: &Calls) -> Result<String> {
        let mut schema = tool.schema().into_owned();
        if let Value::Object(keywords) = &mut schema {
            keywords.entry("type").or_insert("object".into());
        }
        let body = match &calls.form {
            CallForm::Json { arguments } => {
                let (name, object) = (literal(&literal(&tool.name)), self.rule(json_rule(schema, tool.strict)));
                let head =
                    format!(r#"/\{{({SPACE})?"name": ?/ {name} /,({SPACE})?/ {} /: ?/"#, literal(&literal(arguments)));
                format!(r"{} {object} /({SPACE})?\}}/", self.named("HEAD", "", head))
            }
            CallForm::Named { name_open, name_close, quote: Some(quote) } => {
                let head = self.marker(&format!("{name_open}{}{name_close}{{", tool.name));
                let spelling = Spelling {
                    key_open: "",
                    text: Some([&format!(":{quote}"), quote]),
                    json: [":", ""],
                    separator: ",",
                };
                format!(r#"{head} {} "}}""#, self.arguments(tool, &schema, &spelling)?)
            }
            CallForm::Python => {
                // JSON's strings and numbers are Python's too, and the parser takes its constants.
                let spelling = Spelling { key_open: "", text: None, json: ["=", ""], separator: ", " };
                format!(r#"{} {} ")""#, literal(&format!("{}(", tool.name)), self.arguments(tool, &schema, &spelling)?)
            }
            CallForm::Named { name_open, name_close, quote: None } => {
                let head = self.marker(&format!("{name_open}{}{name_close}", tool.name));
                format!("{head} {}", self.rule(json_rule(schema, tool.strict)))
            }
            CallForm::Tagged(tags) => {
                let head = self.marker(&format!("{}{}{}", tags.call_open, tool.name, tags.name_close));
                let spelling = Spelling {
                    key_open: &tags.key_open,
                    text: Some([&tags.key_close, &tags.value_close]),
                    json: [tags.json_key_close.as_ref().unwrap_or(&tags.key_close), &tags.value_close],
                    separator: "",
                };
                format!("{head} {} {}", self.arguments(tool, &schema, &spelling)?, self.marker(&tags.call_close))
            }
        };
        Ok(self.rule(body))
    }

    /// Arguments in any order, each at most once, the required ones all.
    fn arguments(&mut self, tool: &Tool, schema: &Value, spelling: &Spelling) -> Result<String> {
        let whole = ["anyOf", "oneOf", "allOf", "$ref", "not", "if", "minProperties", "dependentRequired"];
        if let Some(keyword) = whole.iter().find(|keyword| tool.strict && schema.get(keyword).is_some()) {
            return Err(unenforceable(tool, &format!("the keyword {keyword:?} at #")));
        }
        let required = schema["required"].as_array().into_iter().flatten();
        let required: BTreeSet<&str> = required.filter_map(Value::as_str).collect();
        let mut keys = Vec::from_iter(required.iter().copied());
        let properties = schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
        keys.extend(properties.map(String::as_str).filter(|key| !required.contains(key)));
        let mut arguments =
            keys.iter().map(|key| self.argument(tool, schema, key, spelling)).collect::<Result<Vec<_>>>()?;
        // Those for which there are no bits follow in the schema's order.
        let ordered = (BITS..).zip(arguments.split_off(keys.len().min(BITS)));
        let separator = self.marker(spelling.separator);
        let ordered = ordered
            .map(|(index, rule)| format!(" ({separator} {rule}){}", if index < required.len() { "" } else { "?" }));
        let ordered: String = ordered.collect();
        if arguments.is_empty() {
            return Ok(String::new());
        }
        let lead = match spelling.separator {
            "" => String::new(),
            _ => {
                self.named("rule", "::_", format!("\"\" %if is_zeros(_)\n | {separator} %if not(is_zeros(_))")) + "::_"
            }
        };
        let name = format!("rule{}", self.rules.len());
        let mut body = match required.len().min(BITS) {
            0 => "\"\"".into(),
            count => format!("\"\" %if is_ones([0:{count}])"),
        };
        for (bit, argument) in arguments.iter().enumerate() {
            body += &format!("\n | {lead} {argument} {name}::set_bit({bit}) %if bit_clear({bit})");
        }
        Ok(format!("{}::0x0{ordered}", self.named("rule", "::_", body)))
    }

    fn argument(&mut self, tool: &Tool, root: &Value, key: &str, spelling: &Spelling) -> Result<String> {
        let types = Types::of(root, key);
        let head = |close: &str| format!("{}{key}{close}", spelling.key_open);
        let mut forms = Vec::new();
        let bare = spelling.text.filter(|_| types.has("string"));
        if let Some([open, close]) = bare {
            let head = self.marker(&head(open));
            let text = self.bare(tool, root, key, close)?;
            forms.push(format!("{head} {text}"));
        }
        if bare.is_none() || !types.only_string() {
            let mut schema = json!({"allOf": [root["properties"].get(key).unwrap_or(&json!({}))]});
            if relocate(&mut schema) {
                let mut root = root.clone();
                relocate(&mut root);
                root.as_object_mut().map(|keywords| keywords.shift_remove("$id"));
                schema["$defs"] = json!({"root": root});
            }
            // In quotes, a string would be read with them.
            if bare.is_some() {
                schema["type"] = json!(["null", "boolean", "number", "array", "object"]);
            }
            let value = self.rule(json_rule(schema, tool.strict));
            let head = self.marker(&head(spelling.json[0]));
            forms.push(format!("{head} {value} {}", self.marker(spelling.json[1])));
        }
        // Each argument with a reference gets a copy of the schema, so this can grow faster than the request.
        self.check_size()?;
        Ok(self.rule(forms.join(" | ")))
    }

    /// A string without quotes, and the marker that closes it.
    fn bare(&mut self, tool: &Tool, root: &Value, key: &str, close: &str) -> Result<String> {
        let schema = Types::string_schema(root, &root["properties"][key]);
        let mut limits = Vec::new();
        let choices = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        let choices: Vec<String> = choices.filter_map(Value::as_str).map(literal).collect();
        limits.extend((!choices.is_empty()).then(|| format!("({})", choices.join(" | "))));
        if tool.strict {
            let others = ["format", "anyOf", "oneOf", "allOf", "not", "if"];
            if let Some(keyword) = others.iter().find(|keyword| schema.get(keyword).is_some()) {
                return Err(unenforceable(tool, &format!("the keyword {keyword:?} at #/properties/{key}")));
            }
            limits.extend(schema["pattern"].as_str().map(whole_match));
        }
        let [least, most] = ["minLength", "maxLength"].map(|keyword| schema[keyword].as_u64().filter(|_| tool.strict));
        let most = most.map(|most| most.min(u32::MAX.into()).to_string()).unwrap_or_default();
        limits.push(format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0)));
        // The lexeme takes in the marker's leading text, or it would swallow that as part of the value.
        let (lead, special) = self.tokenizer.split(close.as_bytes()).next().unwrap_or_default();
        limits.extend(special.is_none().then(|| format!("~(ALL {} ALL)", literal(close.trim_end()))));
        let text = self.named("TEXT", "", format!("({}) {}", limits.join(" & "), literal(&close[lead.clone()])));
        Ok(format!("{text} {}", self.marker(&close[lead.end..])))
    }
}

/// Points a schema's references into a copy of its root at `#/$defs/root`, and says whether it has any.
fn relocate(schema: &mut Value) -> bool {
    let relocate_field = |(keyword, value): (&String, &mut Value)| match (keyword.as_str(), value) {
        ("$ref", Value::String(target)) => {
            if target == "#" || target.starts_with("#/") {
                target.insert_str(1, "/$defs/root");
            }
            true
        }
        (_, value) => relocate(value),
    };
    match schema {
        Value::Array(items) => items.iter_mut().fold(false, |any, item| relocate(item) | any),
        Value::Object(fields) => fields.iter_mut().fold(false, |any, field| relocate_field(field) | any),
        _ => false,
    }
}

/// A schema's pattern may match anywhere in a string, and a lexeme's must match all of it.
fn whole_match(pattern: &str) -> String {
    let (inside, anchors) = unanchored(pattern);
    let [before, after] = anchors.map(|anchored| if anchored { "" } else { "ALL" });
    format!("({before} /(?:{})/ {after})", regex_to_lark(inside, "dw"))
}

/// A pattern without its `^` and `$`, and whether it had each.
pub fn unanchored(pattern: &str) -> (&str, [bool; 2]) {
    let start = pattern.strip_prefix('^');
    let rest = start.unwrap_or(pattern);
    let end = rest.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    (end.unwrap_or(rest), [start.is_some(), end.is_some()])
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn unenforceable(tool: &Tool, fault: &str) -> Error {
    Error::Invalid(format!("the schema of the tool {:?} cannot be enforced: {fault}", tool.name))
}
