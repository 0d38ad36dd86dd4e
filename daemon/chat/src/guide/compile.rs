//! Compiles the grammar of a reply. What cannot be enforced is relaxed where the request allows, or else refused.

use hearth_plugin::CallForm;
use serde_json::{Value, json};

use super::grammar::{Shape, unanchored};
use super::lark;
use super::lexicon::Lexicon;
use super::matcher::{Matcher, loosen, thresholds};
use super::relax::{Relaxer, is_unsatisfiable};
use crate::stack::roomy;
use crate::tokenizer::Tokenizer;
use crate::{Error, Grammar, Result, Tool};

/// The time to compile an object, and for a mask within it, grows with the square of its properties.
const MOST_PROPERTIES: usize = 1000;

/// Compiles for one model.
pub struct Compiler<'a> {
    pub lexicon: &'a Lexicon,
    pub tokenizer: &'a Tokenizer,
}

impl Compiler<'_> {
    pub fn compile(&self, mut shape: Shape) -> Result<Matcher> {
        if schemas(&mut shape).any(|schema| is_too_wide(schema)) {
            return Err(Error::Invalid(format!(
                "an object in a schema to enforce has over {MOST_PROPERTIES} properties"
            )));
        }
        roomy("grammar", || {
            let (tools, alone) = (std::mem::take(&mut shape.tools), Shape { json: None, ..shape.clone() });
            let is_sound = |tool: &Tool| {
                let grammar = Shape { tools: vec![tool.clone()], ..alone.clone() }.write(self.tokenizer);
                grammar.is_ok_and(|grammar| self.lexicon.compile(grammar).is_ok())
            };
            shape.tools = tools.into_iter().map(|tool| with_pattern(&tool).filter(is_sound).unwrap_or(tool)).collect();
            let mut matcher = Matcher::new(self.relaxed(&mut shape)?);
            for threshold in thresholds() {
                let Some(bound) = schemas(&mut shape).filter_map(|schema| loosen(schema, threshold)).min() else {
                    continue;
                };
                // Without its bounds, a `oneOf` may have branches that overlap.
                let Ok(loose) = self.lexicon.compile(shape.write(self.tokenizer)?) else { break };
                matcher.precede(loose, bound);
            }
            Ok(matcher)
        })
    }

    /// Relaxes the schemas that are not strict as far as need be.
    fn relaxed(&self, shape: &mut Shape) -> Result<llguidance::Matcher> {
        // Where arguments are written one by one, the grammar does not show a fault of the schema as a whole.
        let whole = matches!(shape.calls.form, CallForm::Json { .. } | CallForm::Named { quote: None, .. });
        let only = shape.tools.len() == 1 && shape.json.is_none();
        let mut relaxer = Relaxer::new(self.lexicon);
        let mut binding = shape.tools.iter().filter(|tool| !whole && (tool.strict || only));
        if binding.all(|tool| relaxer.fault(&tool.schema(), tool.strict).is_none())
            && let Ok(matcher) = self.lexicon.compile(shape.write(self.tokenizer)?)
        {
            return Ok(matcher);
        }
        let refuse = |what: &str, fault| Error::Invalid(format!("the schema of {what} cannot be enforced: {fault}"));
        if let Some((schema, strict)) = &mut shape.json {
            relaxer.relax(schema, *strict).map_err(|fault| refuse("the response format", fault))?;
        }
        for tool in &mut shape.tools {
            tool.parameters = tool.schema().into_owned();
            match relaxer.relax(&mut tool.parameters, tool.strict) {
                Err(fault) if tool.strict || only && is_unsatisfiable(&fault) => {
                    return Err(refuse(&format!("the tool {:?}", tool.name), fault));
                }
                Err(_) => tool.parameters = json!({"type": "object"}),
                Ok(()) => {}
            }
        }
        self.lexicon.compile(shape.write(self.tokenizer)?).map_err(|fault| refuse("the reply", fault))
    }
}

fn schemas<'a>(shape: &'a mut Shape) -> impl Iterator<Item = &'a mut Value> {
    shape.tools.iter_mut().map(|tool| &mut tool.parameters).chain(shape.json.as_mut().map(|(schema, _)| schema))
}

fn is_too_wide(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(is_too_wide),
        Value::Object(keywords) => {
            let count = schema["properties"].as_object().map_or(0, |properties| properties.len());
            count > MOST_PROPERTIES || keywords.values().any(is_too_wide)
        }
        _ => false,
    }
}

/// A strict tool whose schema says what its grammar does.
fn with_pattern(tool: &Tool) -> Option<Tool> {
    let pattern = match tool.grammar.as_ref()? {
        Grammar::Lark(source) => lark::pattern(source)?,
        Grammar::Regex(pattern) => unanchored(pattern).0.into(),
    };
    let key = tool.parameters["properties"].as_object()?.keys().next()?;
    let properties = json!({key: {"type": "string", "pattern": format!("^(?:{pattern})$")}});
    let parameters = json!({"properties": properties, "required": [key], "additionalProperties": false});
    Some(Tool { name: tool.name.clone(), parameters, strict: true, ..Tool::default() })
}
