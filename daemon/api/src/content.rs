//! The shapes of messages and tools that the protocols have in common.

use std::fmt;
use std::marker::PhantomData;

use hearth_chat::{Call, Message, Role, Tool};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use crate::error::{ApiError, Result};

/// A list, which may also be written as one string. Unlike an untagged enum, it keeps the place of an error.
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de> + From<String>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de> + From<String>> Visitor<'de> for Either<T> {
            type Value = Vec<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a string or a list")
            }

            fn visit_unit<E>(self) -> Result<Vec<T>, E> {
                Ok(Vec::new())
            }

            fn visit_str<E>(self, text: &str) -> Result<Vec<T>, E> {
                Ok(vec![text.to_owned().into()])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        deserializer.deserialize_any(Either(PhantomData)).map(Self)
    }
}

/// For `deserialize_with`: clients write `null` for what they leave out.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// A part of a message's content.
#[derive(Default, Deserialize)]
pub struct Part {
    #[serde(rename = "type")]
    pub kind: String,
    pub text: Option<String>,
    pub refusal: Option<String>,
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self { kind: "text".into(), text: Some(text), refusal: None }
    }
}

impl Part {
    /// Its text. Other media are refused, but not in a tool's result: there an error would stop an agent for good,
    /// since it sends the same history again.
    pub fn read(self, role: Role) -> Result<String> {
        match self.text.or(self.refusal) {
            Some(text) => Ok(text),
            None if role == Role::Tool => Ok(format!("[{} left out: this model reads only text]", self.kind)),
            None => Err(text_only(&self.kind)),
        }
    }
}

impl List<Part> {
    /// The text of all parts.
    pub fn read(self, role: Role) -> Result<String> {
        self.0.into_iter().try_fold(String::new(), |mut text, part| {
            append(&mut text, part.read(role)?);
            Ok(text)
        })
    }
}

/// The refusal of an image or other media.
pub fn text_only(kind: &str) -> ApiError {
    ApiError::invalid(format!("this model reads only text, and the request has a part of type {kind:?}: remove it"))
}

/// Adds a paragraph.
pub fn append(text: &mut String, more: String) {
    if text.is_empty() {
        *text = more;
    } else if !more.is_empty() {
        text.extend(["\n\n", &more]);
    }
}

/// The role that any of the protocols calls `name`.
pub fn role(name: &str) -> Result<Role> {
    match name {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(ApiError::invalid(format!("unknown role {name:?}: use system, user, assistant or tool"))),
    }
}

/// A call's arguments as JSON text, whether they came as such or as an object.
pub fn arguments(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => "{}".into(),
        object => object.to_string(),
    }
}

/// Takes a final assistant message off the conversation, to be continued.
pub fn take_prefill(messages: &mut Vec<Message>) -> Option<String> {
    let last = messages.pop_if(|last| last.role == Role::Assistant && last.calls.is_empty())?;
    Some(last.text).filter(|text| !text.is_empty())
}

/// The fields that OpenAI's chat completions and Ollama's chat share.
#[derive(Deserialize)]
pub struct Conversation {
    #[serde(default, deserialize_with = "nullable")]
    messages: Vec<Turn>,
    #[serde(default, deserialize_with = "nullable")]
    tools: Vec<Wrapped<Definition>>,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    #[serde(default)]
    content: List<Part>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    thinking: Option<String>,
    #[serde(default, deserialize_with = "nullable")]
    images: Vec<serde::de::IgnoredAny>,
    #[serde(default, deserialize_with = "nullable")]
    tool_calls: Vec<Wrapped<Invocation>>,
    tool_call_id: Option<String>,
    tool_name: Option<String>,
}

#[derive(Deserialize)]
struct Wrapped<T> {
    id: Option<String>,
    function: T,
}

#[derive(Deserialize)]
struct Invocation {
    name: String,
    #[serde(default)]
    arguments: Value,
}

impl Conversation {
    /// Its messages and tools.
    pub fn read(self) -> Result<(Vec<Message>, Vec<Tool>)> {
        let messages = self.messages.into_iter().map(Turn::read).collect::<Result<_>>()?;
        Ok((messages, self.tools.into_iter().map(|tool| tool.function.into()).collect()))
    }
}

impl Turn {
    fn read(mut self) -> Result<Message> {
        let role = role(&self.role)?;
        if !self.images.is_empty() {
            self.content.0.push(Part { kind: "image".into(), ..Part::default() });
        }
        // Ollama's clients tie a result to its call by the tool's name.
        let call = |Wrapped { id, function }: Wrapped<Invocation>| Call {
            id: id.unwrap_or_else(|| function.name.clone()),
            name: function.name,
            arguments: arguments(function.arguments),
        };
        Ok(Message {
            thinking: [self.reasoning_content, self.reasoning, self.thinking]
                .into_iter()
                .flatten()
                .find(|text| !text.is_empty()),
            calls: self.tool_calls.into_iter().map(call).collect(),
            call_id: self.tool_call_id.or(self.tool_name),
            ..Message::new(role, self.content.read(role)?)
        })
    }
}

/// A tool on offer. Which of the fields it has depends on the protocol and on its `kind`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Definition {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub name: String,
    pub description: Option<String>,
    #[serde(alias = "input_schema")]
    pub parameters: Value,
    pub strict: Option<bool>,
    pub defer_loading: Option<bool>,
    /// The grammar of a custom tool's free text.
    pub format: Value,
    /// The members of a namespace.
    pub tools: Option<Vec<Definition>>,
}

impl From<Definition> for Tool {
    fn from(tool: Definition) -> Self {
        Self {
            name: tool.name,
            description: tool.description.unwrap_or_default(),
            parameters: tool.parameters,
            strict: tool.strict == Some(true),
            deferred: tool.defer_loading == Some(true),
            grammar: None,
        }
    }
}
