//! What a tool's schema says about the type of an argument, which tagged calls leave unsaid.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::Tool;

/// The most subschemas that are looked at for one argument, since references can form loops.
const VISITS: usize = 64;

impl Tool {
    /// The schema of the arguments, which is that of an empty object for a tool without any.
    pub(crate) fn schema(&self) -> Cow<'_, Value> {
        match &self.parameters {
            Value::Null => Cow::Owned(json!({"type": "object", "properties": {}})),
            schema => Cow::Borrowed(schema),
        }
    }
}

/// The JSON types that a value may have. None at all means that the schema does not say.
#[derive(Default)]
pub struct Types(Vec<String>);

impl Types {
    /// The types of the property `key` of the object that `root` describes.
    pub fn of(root: &Value, key: &str) -> Self {
        Self::within(root, &root["properties"][key])
    }

    fn within(root: &Value, schema: &Value) -> Self {
        let mut types = Vec::new();
        let mut open = vec![schema];
        for _ in 0..VISITS {
            let Some(schema) = open.pop() else { break };
            let list = |keyword| schema[keyword].as_array().into_iter().flatten();
            let choices = Vec::from_iter(list("enum").chain(schema.get("const")).map(type_name));
            let named = list("type").chain([&schema["type"]]).filter_map(Value::as_str);
            types.extend(if choices.is_empty() { named.collect() } else { choices });
            open.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list));
            open.extend(target(root, schema));
        }
        types.sort_unstable();
        types.dedup();
        Self(types.into_iter().map(String::from).collect())
    }

    /// The part of `schema` that describes its strings, behind references and among alternatives of other types.
    pub fn string_schema<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
        let inner = |schema: &&'a Value| {
            let mut strings = schema["anyOf"].as_array().into_iter().flatten();
            let only = strings.find(|branch| Self::within(root, branch).has("string"));
            only.filter(|_| !strings.any(|branch| Self::within(root, branch).has("string"))).or(target(root, schema))
        };
        std::iter::successors(Some(schema), inner).take(VISITS).last().unwrap_or(schema)
    }

    pub fn string() -> Self {
        Self(vec!["string".into()])
    }

    pub fn only_string(&self) -> bool {
        self.0 == ["string"]
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|own| own == name)
    }

    /// The JSON for a value that was written bare. It is a string unless it reads as something else that may be meant.
    pub fn read(&self, text: &str) -> String {
        // Templates print these three as Python does, and models follow them.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let meant = |value: Value| match type_name(&value) {
            _ if !self.has("string") => true,
            "string" => false,
            "number" => self.has("number") || self.has("integer"),
            name => self.has(name),
        };
        if serde_json::from_str(json).is_ok_and(meant) { json.into() } else { Value::from(text).to_string() }
    }
}

fn target<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

fn type_name(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
