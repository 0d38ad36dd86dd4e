//! The items of a request's `input`, gathered into messages. Item ids stay out of the prompt.

use hearth_chat::{Call, Message, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::{SEARCH, Toolbox, flat_name};
use super::{REASONING_MARK, stateless};
use crate::content::{Definition, List, Part, append, arguments, role};
use crate::error::{ApiError, Result};

/// An item of any type.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Item {
    #[serde(rename = "type")]
    kind: Option<String>,
    role: String,
    content: List<Part>,
    summary: List<Part>,
    encrypted_content: Option<String>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Value,
    input: Value,
    output: List<Part>,
    tools: Vec<Definition>,
}

impl From<String> for Item {
    fn from(text: String) -> Self {
        Self { role: "user".into(), content: List(vec![text.into()]), ..Self::default() }
    }
}

impl Item {
    /// Adds it to the conversation, or its tools to the toolbox.
    pub fn add_to(self, messages: &mut Vec<Message>, toolbox: &mut Toolbox) -> Result<()> {
        let call = |arguments| Call {
            id: self.call_id.clone().unwrap_or_default(),
            name: flat_name(self.namespace.as_deref(), self.name.as_deref().unwrap_or(SEARCH)),
            arguments,
        };
        let result = |text| Message { call_id: self.call_id.clone(), ..Message::new(Role::Tool, text) };
        match self.kind.as_deref().unwrap_or("message") {
            "message" => match role(&self.role)? {
                Role::Assistant => append(&mut turn(messages).text, self.content.read(Role::Assistant)?),
                role => messages.push(Message::new(role, self.content.read(role)?)),
            },
            "reasoning" => {
                let ours = self.encrypted_content.as_deref().and_then(|text| text.strip_prefix(REASONING_MARK));
                let shown = if self.content.0.is_empty() { self.summary } else { self.content };
                let text = ours.map_or_else(|| shown.read(Role::Assistant), |text| Ok(text.into()))?;
                if !text.is_empty() {
                    append(turn(messages).thinking.get_or_insert_default(), text);
                }
            }
            "function_call" | "tool_search_call" => turn(messages).calls.push(call(arguments(self.arguments))),
            "custom_tool_call" => turn(messages).calls.push(call(json!({"input": self.input}).to_string())),
            "function_call_output" | "custom_tool_call_output" => messages.push(result(self.output.read(Role::Tool)?)),
            "tool_search_output" => {
                messages.push(Message { tool_references: toolbox.add(self.tools, true), ..result(String::new()) });
            }
            "additional_tools" => drop(toolbox.add(self.tools, false)),
            "item_reference" => return Err(stateless("an `item_reference`")),
            // The record of a hosted tool, in a conversation that began on another server.
            "web_search_call" | "file_search_call" => {}
            other => return Err(ApiError::invalid(format!("input items of type {other:?} are not supported"))),
        }
        Ok(())
    }
}

/// The assistant's current turn, which several items in a row make up.
fn turn(messages: &mut Vec<Message>) -> &mut Message {
    let turn = messages.pop_if(|last| last.role == Role::Assistant);
    messages.push_mut(turn.unwrap_or_else(|| Message::new(Role::Assistant, "")))
}
