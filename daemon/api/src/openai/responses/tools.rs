//! Namespaced, custom and search tools, turned into the plain functions that models are trained on.

use std::collections::HashMap;

use hearth_chat::{Grammar, Tool};
use serde_json::json;

use crate::content::{Definition, append};

/// The name under which the model sees the client's search for further tools.
pub const SEARCH: &str = "tool_search";

/// The tools of a request.
#[derive(Default)]
pub struct Toolbox {
    pub tools: Vec<Tool>,
    /// By the name that the model sees.
    pub targets: HashMap<String, Target>,
}

/// A tool as the client knows it.
pub struct Target {
    pub namespace: Option<String>,
    pub name: String,
    pub style: Style,
}

/// The kind of item that calls a tool.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Function,
    /// It takes free text, which the model writes as the one argument `input`.
    Custom,
    Search,
}

/// The name that the model sees. It keeps to the characters that every tool syntax allows.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

impl Toolbox {
    /// Adds the tools that the client runs, and returns the names that the model sees. Hosted tools are skipped.
    pub fn add(&mut self, definitions: Vec<Definition>, deferred: bool) -> Vec<String> {
        let mut names = Vec::new();
        for mut definition in definitions {
            let Some(mut members) = definition.tools.take() else {
                names.extend(self.add_one(None, definition, deferred));
                continue;
            };
            // A namespace's own description is said once, with its first member.
            if let (Some(first), Some(mut about)) = (members.first_mut(), definition.description) {
                append(&mut about, first.description.take().unwrap_or_default());
                first.description = Some(about);
            }
            names.extend(
                members.into_iter().filter_map(|member| self.add_one(Some(&definition.name), member, deferred)),
            );
        }
        names
    }

    fn add_one(&mut self, namespace: Option<&str>, mut definition: Definition, deferred: bool) -> Option<String> {
        let source = definition.format["definition"].as_str().map(String::from);
        let syntax = if definition.format["syntax"] == "regex" { Grammar::Regex } else { Grammar::Lark };
        let style = match definition.kind.as_deref() {
            Some("function") | None => Style::Function,
            Some("custom") => {
                let mut about = "The tool's whole input, as plain text.".to_owned();
                if let Some(grammar) = &source {
                    append(&mut about, format!("It must match this grammar:\n{grammar}"));
                }
                let properties = json!({"input": {"type": "string", "description": about}});
                definition.parameters = json!({"type": "object", "properties": properties, "required": ["input"]});
                Style::Custom
            }
            Some(SEARCH) if !definition.parameters.is_null() => {
                definition.name = SEARCH.into();
                Style::Search
            }
            Some(_) => return None,
        };
        let flat = flat_name(namespace, &definition.name);
        let mut tool = Tool::from(definition);
        tool.deferred |= deferred;
        tool.grammar = source.filter(|_| style == Style::Custom).map(syntax);
        let name = std::mem::replace(&mut tool.name, flat.clone());
        if self.targets.insert(flat.clone(), Target { namespace: namespace.map(Into::into), name, style }).is_none() {
            self.tools.push(tool);
        }
        Some(flat)
    }
}
