//! A request's system prompt, messages and tools, as a conversation.

use hearth_chat::{Call, Chat, Message, Role, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use crate::body::Body;
use crate::content::{Definition, List, Part, append, arguments, nullable, role, take_prefill};
use crate::error::Result;
use crate::options::Options;

/// Claude Code's first system block starts so, and differs between conversations: it would spoil the cached prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
struct Fields {
    #[serde(default)]
    system: List<Part>,
    messages: Vec<Turn>,
    #[serde(default, deserialize_with = "nullable")]
    tools: Vec<Definition>,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: List<Block>,
}

/// A content block of any type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Block {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "thinking")]
    text: Option<String>,
    #[serde(alias = "tool_use_id")]
    id: String,
    #[serde(alias = "tool_name")]
    name: String,
    input: Value,
    content: List<Block>,
    is_error: Option<bool>,
    source: Value,
}

impl From<String> for Block {
    fn from(text: String) -> Self {
        Self { text: Some(text), ..Self::default() }
    }
}

pub fn chat(body: &Body, options: &mut Options) -> Result<Chat> {
    let Fields { mut system, messages: turns, tools } = body.parse()?;
    system.0.retain(|part| !part.text.as_ref().is_some_and(|text| text.starts_with(BILLING_HEADER)));
    let mut system = system.read(Role::System)?;

    // Tools without a schema are those that Anthropic's servers run.
    let (tools, hosted): (Vec<Tool>, Vec<Tool>) =
        tools.into_iter().map(Tool::from).partition(|tool| !tool.parameters.is_null());
    for Tool { name, .. } in &hosted {
        append(
            &mut system,
            format!("The tool {name} is not available. If it is needed, say so; do not invent results."),
        );
    }

    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::new(Role::System, system)));
    for turn in turns {
        turn.add_to(&mut messages)?;
    }
    let prefill = take_prefill(&mut messages);
    let mut chat = Chat { prefill, ..options.chat(messages, tools)? };
    if hosted.iter().any(|tool| chat.tools.is_empty() || chat.tool_choice == ToolChoice::Named(tool.name.clone())) {
        chat.tool_choice = ToolChoice::Auto;
    }
    // In this protocol a model thinks only when asked to.
    if options.thinking.is_none() && !chat.template_kwargs.contains_key("enable_thinking") {
        chat.thinking.enabled.get_or_insert(false);
    }
    Ok(chat)
}

impl Turn {
    /// Each tool result becomes a message of its own, before the rest of the turn.
    fn add_to(self, messages: &mut Vec<Message>) -> Result<()> {
        let mut message = Message::new(role(&self.role)?, "");
        let before = messages.len();
        for block in self.content.0 {
            if block.kind == "tool_result" {
                messages.push(block.into_result()?);
            } else {
                block.add_to(&mut message)?;
            }
        }
        if messages.len() == before || !message.text.is_empty() {
            messages.push(message);
        }
        Ok(())
    }
}

impl Block {
    fn into_result(self) -> Result<Message> {
        let mut result = Message { call_id: Some(self.id), ..Message::new(Role::Tool, "") };
        self.content.0.into_iter().try_for_each(|block| block.add_to(&mut result))?;
        if self.is_error == Some(true) {
            result.text.insert_str(0, "Error: ");
        }
        Ok(result)
    }

    fn add_to(self, message: &mut Message) -> Result<()> {
        match self.kind.as_str() {
            "thinking" => {
                if let Some(text) = self.text.filter(|text| !text.is_empty()) {
                    append(message.thinking.get_or_insert_default(), text);
                }
            }
            "redacted_thinking" => {}
            "tool_use" => message.calls.push(Call { id: self.id, name: self.name, arguments: arguments(self.input) }),
            "tool_reference" => message.tool_references.push(self.name),
            "search_result" => self.content.0.into_iter().try_for_each(|block| block.add_to(message))?,
            _ => {
                let document = self.source["data"].as_str().filter(|_| self.source["type"] == "text");
                let part = Part { kind: self.kind, text: self.text.or(document.map(Into::into)), refusal: None };
                append(&mut message.text, part.read(message.role)?);
            }
        }
        Ok(())
    }
}
