//! A conversation becomes a prompt.

mod adapt;
mod fuel;
mod habits;
mod history;
pub mod jinja;
pub mod memory;
mod shield;

use hearth_engine::Boundaries;
use hearth_plugin::{Calls, Dialect, Thinking};
use serde_json::{Map, Value, json};

use self::habits::Habits;
use self::history::History;
use self::jinja::{Template, fuel_for};
use self::shield::Shield;
use crate::tokenizer::Tokenizer;
use crate::{Chat, Error, Message, Result, Role, Tool};

/// The work allowed to the template for each of the small conversations that show its habits.
const PROBE_FUEL: u64 = 100_000;

/// A model's template, and all that is needed to use it safely.
pub struct Prompter {
    template: Template,
    habits: Habits,
    shield: Shield,
    /// The variables that every rendering gets.
    variables: Map<String, Value>,
    /// The dialect's syntax, or the one that a model without any is taught.
    pub calls: Calls,
    thinking: Option<Thinking>,
}

/// What is settled about a conversation before it is rendered.
#[derive(Default)]
pub struct Options {
    /// Whether the model thinks; `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// How hard it thinks, in the protocol's word.
    pub effort: Option<String>,
    /// Whether it sees its reasoning of earlier turns.
    pub preserve_thinking: bool,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
}

/// What a model reads.
#[derive(Default)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub boundaries: Boundaries,
    pub start: Start,
}

/// Where a prompt leaves the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    /// It may open its reasoning, or answer.
    Open,
    /// Inside its reasoning.
    Thinking,
    /// Before its answer, with the reasoning closed.
    Closed,
    /// In the middle of its answer.
    #[default]
    Answer,
}

impl Prompter {
    pub fn new(source: &str, tokenizer: &Tokenizer, dialect: &Dialect) -> Result<Self> {
        if source.is_empty() {
            return Err(Error::Model("the model has no chat template: set one, or ask for a completion".into()));
        }
        let template = Template::new(source)?;
        let spell = |token: Option<u32>| Value::from(tokenizer.decode(token.as_slice()));
        let variables = Map::from_iter([
            ("bos_token".into(), spell(tokenizer.bos)),
            ("eos_token".into(), spell(tokenizer.eos)),
            ("tools".into(), Value::Null),
            ("documents".into(), Value::Null),
            ("add_generation_prompt".into(), true.into()),
        ]);
        let probe = |given: Value| {
            let mut variables = variables.clone();
            variables.extend(given.as_object()?.clone());
            template.render(&variables, PROBE_FUEL).ok()
        };
        let markers = crate::codec::markers(dialect);
        Ok(Self {
            habits: Habits::new(probe, tokenizer, dialect.calls.is_some()),
            shield: Shield::new(tokenizer, |token| source.contains(token) || markers.contains(token))?,
            calls: dialect.calls.clone().unwrap_or_else(Calls::customary),
            thinking: dialect.thinking.clone(),
            template,
            variables,
        })
    }

    /// The prompt for `messages`, which are those of `chat` or some of them.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        chat: &Chat,
        messages: &[&Message],
        options: &Options,
    ) -> Result<Prompt> {
        let (text, start) = self.render(chat, messages, options)?;
        let tokens = tokenizer.begin(tokenizer.encode_with(&text, tokenizer.space_prefix, shield::restore)?);
        // The first turn starts at the top, or right after the BOS token, where there is nothing to keep.
        let turns: Vec<usize> = (2..tokens.len()).filter(|&at| self.habits.openers.contains(&tokens[at])).collect();
        let headed = !chat.tools.is_empty() || messages[0].role == Role::System;
        let boundaries = Boundaries {
            system: turns.first().copied().filter(|_| headed),
            // Markers of reasoning in the reply's header may be gone when the reply comes back as history.
            stable: turns.last().copied().filter(|_| start != Start::Open && !options.preserve_thinking),
            messages: turns,
        };
        Ok(Prompt { tokens, boundaries, start })
    }

    /// The text of the prompt, still shielded.
    fn render(&self, chat: &Chat, messages: &[&Message], options: &Options) -> Result<(String, Start)> {
        if messages.is_empty() {
            return Err(Error::Invalid("the conversation has no messages".into()));
        }
        let mut variables = self.variables.clone();
        if options.preserve_thinking {
            variables.extend([("preserve_thinking".into(), true.into()), ("clear_thinking".into(), false.into())]);
        }
        let effort = options.effort.as_deref().and_then(|asked| self.habits.effort(asked));
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        variables.extend(options.variables.iter().map(|(name, value)| (name.clone(), self.shield.json(value))));
        let switch = self.thinking.as_ref().and_then(|thinking| thinking.switch.as_deref());
        variables.extend(options.thinking.map(|on| (switch.unwrap_or("enable_thinking").into(), on.into())));
        variables.insert("messages".into(), History::arrange(self, messages, &chat.tools, options.preserve_thinking));
        let offered = chat.tools.iter().filter(|tool| !tool.deferred && self.habits.tools);
        let tools: Vec<Value> = offered.map(|tool| self.shield.json(&definition(tool))).collect();
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }
        let mut text = shield::unveil(&self.template.render(&variables, fuel_for(messages.len()))?);

        let mut start = Start::Open;
        let prefill = chat.prefill.as_deref().filter(|prefill| !prefill.is_empty());
        if let Some(Thinking { open, close, .. }) = &self.thinking {
            let inside = text.trim_end().ends_with(open.trim());
            if inside && options.thinking != Some(false) && prefill.is_none() {
                start = Start::Thinking;
            } else if inside || text.trim_end().ends_with(close.trim()) {
                text += if inside { close } else { "" };
                start = Start::Closed;
            }
        }
        let header = self.thinking.as_ref().and_then(|thinking| thinking.headers.first());
        Ok(match prefill {
            Some(prefill) => (text + header.map_or("", String::as_str) + &self.shield.text(prefill), Start::Answer),
            None => (text, start),
        })
    }
}

/// A tool in the form that templates expect, which is OpenAI's.
fn definition(tool: &Tool) -> Value {
    let function = json!({"name": tool.name, "description": tool.description, "parameters": tool.schema()});
    json!({"type": "function", "function": function})
}
