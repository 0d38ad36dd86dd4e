//! Finds the keywords of a JSON schema that cannot be enforced, to drop them or to name them.

use serde_json::{Map, Value, json};

use super::grammar::json_rule;
use super::lexicon::{Lexicon, UNSATISFIABLE};

/// The most bytes of schema that one request may try, with each trial counted as 4 KiB more than it is.
const TRIALS: usize = 16 << 20;
/// Keywords that hold the definitions which references point to.
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// Tries the parts of schemas one by one.
pub struct Relaxer<'a> {
    lexicon: &'a Lexicon,
    trials: usize,
    strict: bool,
    /// The present schema's definitions, each emptied, so that a fault shows where it is and not where it is used.
    stubs: Map<String, Value>,
}

impl<'a> Relaxer<'a> {
    pub fn new(lexicon: &'a Lexicon) -> Self {
        Self { lexicon, trials: 0, strict: false, stubs: Map::new() }
    }

    /// Drops what cannot be enforced, or names it if the schema is `strict` or its very structure is at fault.
    pub fn relax(&mut self, schema: &mut Value, strict: bool) -> Result<(), String> {
        self.strict = strict;
        self.stubs.clear();
        if self.fault(schema, strict).is_none() {
            return Ok(());
        }
        let stub =
            |definitions: &Map<_, _>| definitions.keys().map(|name: &String| (name.clone(), json!({}))).collect();
        let stubs = DEFINITIONS.iter().filter_map(|&key| Some((key.into(), stub(schema[key].as_object()?))));
        self.stubs = stubs.collect();
        self.visit(schema, "#")?;
        self.stubs.clear();
        self.fault(schema, strict).map_or(Ok(()), Err)
    }

    fn visit(&mut self, schema: &mut Value, path: &str) -> Result<(), String> {
        let defines = DEFINITIONS.iter().any(|key| schema.get(key).is_some());
        if !defines && self.unsupported(schema).is_none() {
            return Ok(());
        }
        let Value::Object(keywords) = schema else { return Err(format!("{path} is not a schema")) };
        for (keyword, value) in keywords.iter_mut() {
            let inner: Vec<(String, &mut Value)> = match (keyword.as_str(), value) {
                ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                    named.iter_mut().map(|(name, schema)| (format!("/{name}"), schema)).collect()
                }
                ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(list)) => {
                    list.iter_mut().enumerate().map(|(index, schema)| (format!("/{index}"), schema)).collect()
                }
                ("items" | "additionalProperties", schema) => vec![(String::new(), schema)],
                _ => continue,
            };
            inner.into_iter().try_for_each(|(step, schema)| self.visit(schema, &format!("{path}/{keyword}{step}")))?;
        }
        // The subschemas are sound now, so the keywords are put back one at a time.
        for (keyword, value) in std::mem::take(keywords) {
            schema[&keyword] = value;
            let Some(fault) = self.unsupported(schema) else { continue };
            if self.trials > TRIALS {
                return Err("it is too large, and parts of it are not supported".into());
            }
            if self.strict || ["type", "properties", "required"].contains(&&*keyword) {
                return Err(format!("the keyword {keyword:?} at {path}: {fault}"));
            }
            schema.as_object_mut().map(|keywords| keywords.shift_remove(&keyword));
        }
        Ok(())
    }

    /// A part that nothing fits, such as `false`, can be meant. If the whole is such, relaxing would only hide it.
    fn unsupported(&mut self, schema: &Value) -> Option<String> {
        self.fault(schema, self.strict).filter(|fault| !is_unsatisfiable(fault))
    }

    /// Why a schema does not compile.
    pub fn fault(&mut self, schema: &Value, strict: bool) -> Option<String> {
        if self.trials > TRIALS {
            return Some("it is too large to check".into());
        }
        let mut schema = schema.clone();
        if let Value::Object(keywords) = &mut schema {
            keywords.extend(self.stubs.clone());
        }
        let grammar = format!("start: {}", json_rule(schema, strict));
        self.trials += grammar.len() + 4096;
        let fault = self.lexicon.compile(grammar).err()?;
        Some(fault.split_once("JSON schema: ").map_or(&*fault, |(_, cause)| cause).into())
    }
}

pub fn is_unsatisfiable(fault: &str) -> bool {
    fault.starts_with(UNSATISFIABLE)
}
