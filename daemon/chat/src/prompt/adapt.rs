//! Rewrites a template's source for the interpreter, and so that the values it builds pass through [`super::fuel`].

use std::sync::LazyLock;

use minijinja::machinery::parse;
use minijinja::syntax::SyntaxConfig;
use regex_automata::meta::Regex;
use serde_json::Value;

use super::fuel::failure;

/// The filters that can put one value in many places.
const SHARING: [&str; 6] = ["batch", "chain", "groupby", "map", "slice", "zip"];

pub fn adapt(source: &str, syntax: SyntaxConfig) -> Result<String, minijinja::Error> {
    let source = rewrite_tags(source);
    let tree = serde_json::to_value(parse(&source, "template", syntax)?).map_err(failure)?;
    let mut walk = Walk { source: &source, insertions: Vec::new() };
    walk.visit(&tree, "");
    walk.insertions.sort();
    let (mut adapted, mut at) = (String::new(), 0);
    for (offset, text) in walk.insertions {
        adapted.extend([&source[at..offset], text]);
        at = offset;
    }
    Ok(adapted + &source[at..])
}

/// Generation blocks only mark text for training, so they become plain blocks. What is assigned to a namespace passes
/// through the filter `stored`.
fn rewrite_tags(source: &str) -> String {
    static TAGS: LazyLock<Regex> = LazyLock::new(|| {
        let expression = r#"(?s:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^'"])*?"#;
        let assignment = format!(r"(set[^=%|]*?(\w+)\s*\.[^=%|]*=)({expression})");
        Regex::new(&format!(r"(\{{%[-+]?\s*)(?:(generation)|(endgeneration)|{assignment})(\s*[-+]?%\}})"))
            .expect("valid")
    });
    let (mut adapted, mut at) = (String::new(), 0);
    for tag in TAGS.captures_iter(source) {
        let Some(whole) = tag.get_match() else { continue };
        let form = match (tag.get_group(2), tag.get_group(3)) {
            (Some(_), _) => "${1}if true$7",
            (_, Some(_)) => "${1}endif$7",
            _ => "$1$4($6) | stored($5)$7",
        };
        adapted += &source[at..whole.start()];
        tag.interpolate_string_into(source, form, &mut adapted);
        at = whole.end();
    }
    adapted + &source[at..]
}

/// Finds the expressions that must pass through the filter `weighed`, in a syntax tree as JSON.
struct Walk<'a> {
    source: &'a str,
    insertions: Vec<(usize, &'static str)>,
}

impl Walk<'_> {
    /// Returns where the first expression in `tree` starts, but for any parentheses. `operator` is that of its parent.
    fn visit(&mut self, tree: &Value, operator: &str) -> Option<usize> {
        let Value::Object(fields) = tree else {
            return tree.as_array()?.iter().filter_map(|item| self.visit(item, operator)).min();
        };
        let Some(kind) = tree["expr"].as_str() else {
            // What is assigned to only looks like an expression, and a block's filters have no operand.
            let inner = fields.iter().filter(|(name, _)| !matches!(name.as_str(), "target" | "filter"));
            return inner.filter_map(|(_, field)| self.visit(field, operator)).min();
        };
        let (node, span) = (&tree["inner"][0], &tree["inner"][1]);
        let [own, end] = ["start_offset", "end_offset"].map(|key| span[key].as_u64().unwrap_or_default() as usize);
        let constant = |side: &str| node[side]["expr"] == "Const";
        let inner = match node["op"].as_str().filter(|_| !constant("left") && !constant("right")) {
            Some("Add") => "Add",
            Some("Eq" | "Ne" | "Lt" | "Lte" | "Gt" | "Gte" | "In") => "Compare",
            _ => kind,
        };
        // Other spans start at their operator, or at the token before them.
        let leads = match kind {
            "UnaryOp" => ["-", "not"].iter().any(|sign| self.source[own..].starts_with(sign)),
            "Tuple" => self.source[own..].starts_with('('),
            _ => matches!(kind, "Var" | "Const" | "List" | "Map"),
        };
        let within = if kind == "Const" { None } else { self.visit(node, inner) };
        let start = within.into_iter().chain(leads.then_some(own)).min()?;
        let weighed = match kind {
            "List" | "Map" | "Tuple" | "Call" => true,
            "BinOp" => node["op"] == "Mul" || inner == "Add" && operator != "Add",
            "Filter" => SHARING.iter().any(|&name| node["name"] == name),
            "Var" | "GetAttr" | "GetItem" => operator == "Compare",
            _ => false,
        };
        if weighed {
            self.insertions.extend([(start, "(("), (end, ") | weighed)")]);
        }
        Some(start)
    }
}
