//! The settings of a request: sampling, limits, thinking, tool choice and format.
//!
//! The protocols' names for them never clash, so they are read once, and each works with every protocol.

use std::collections::BTreeMap;

use hearth_chat::{Chat, Format, Input, Message, Request, Sampling, Thinking, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::content::{List, nullable};
use crate::error::{ApiError, Result};

/// Ollama's clients add this to a name that has no tag, and then look for the result in the list of models.
pub const TAG: &str = ":latest";

/// All that a request says beside its prompt.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Options {
    #[serde(deserialize_with = "nullable")]
    model: String,
    pub stream: Option<bool>,
    n: Option<usize>,

    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    max_output_tokens: Option<i64>,
    num_predict: Option<i64>,
    stop: List<String>,
    stop_sequences: List<String>,
    ignore_eos: Option<bool>,

    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<i128>,
    #[serde(deserialize_with = "nullable")]
    logit_bias: BTreeMap<u32, f32>,

    #[serde(deserialize_with = "nullable")]
    reasoning: Reasoning,
    reasoning_effort: Option<String>,
    pub thinking: Option<ThinkingSwitch>,
    thinking_budget_tokens: Option<i64>,
    enable_thinking: Option<bool>,
    preserve_thinking: Option<bool>,
    #[serde(deserialize_with = "nullable")]
    chat_template_kwargs: Map<String, Value>,

    pub tool_choice: Value,
    parallel_tool_calls: Option<bool>,

    response_format: Option<AnswerFormat>,
    output_format: Option<AnswerFormat>,
    #[serde(deserialize_with = "nullable")]
    output_config: OutputConfig,
    #[serde(deserialize_with = "nullable")]
    text: OutputConfig,
}

#[derive(Default, Deserialize)]
struct Reasoning {
    enabled: Option<bool>,
    effort: Option<String>,
    max_tokens: Option<usize>,
}

/// Anthropic's `thinking`.
#[derive(Deserialize)]
pub struct ThinkingSwitch {
    #[serde(rename = "type")]
    kind: String,
    budget_tokens: Option<usize>,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<AnswerFormat>,
}

#[derive(Deserialize)]
struct AnswerFormat {
    #[serde(rename = "type")]
    kind: Option<String>,
    schema: Option<Value>,
    strict: Option<bool>,
    /// Chat completions keep `schema` and `strict` one level down.
    json_schema: Option<Box<AnswerFormat>>,
}

impl Options {
    /// The request to continue a conversation.
    pub fn chat(&mut self, messages: Vec<Message>, tools: Vec<Tool>) -> Result<Chat> {
        let switch = self.thinking.as_ref();
        let switched = switch.and_then(|switch| match switch.kind.as_str() {
            "enabled" => Some(true),
            "disabled" => Some(false),
            _ => None,
        });
        let thinking = Thinking {
            enabled: self.enable_thinking.or(self.reasoning.enabled).or(switched),
            budget: natural(self.thinking_budget_tokens)
                .or(self.reasoning.max_tokens)
                .or(switch.and_then(|switch| switch.budget_tokens)),
            effort: self.reasoning_effort.take().or(self.reasoning.effort.take()).or(self.output_config.effort.take()),
        };
        let mut template_kwargs = std::mem::take(&mut self.chat_template_kwargs);
        template_kwargs.extend(self.preserve_thinking.map(|keep| ("preserve_thinking".into(), keep.into())));
        Ok(Chat {
            messages,
            tools,
            tool_choice: tool_choice(&self.tool_choice)?,
            single_call: self.parallel_tool_calls == Some(false)
                || self.tool_choice["disable_parallel_tool_use"] == true,
            thinking,
            template_kwargs,
            prefill: None,
        })
    }

    /// The request to reply to `input`.
    pub fn request(self, input: Input) -> Result<Request> {
        if self.n.is_some_and(|n| n != 1) {
            return Err(ApiError::invalid("`n` must be 1: send one request for each reply"));
        }
        let format = self.response_format.or(self.output_format).or(self.output_config.format).or(self.text.format);
        Ok(Request {
            model: untagged(&self.model).into(),
            input,
            format: format.map_or(Ok(Format::Text), AnswerFormat::read)?,
            max_tokens: natural(
                self.max_completion_tokens.or(self.max_output_tokens).or(self.max_tokens).or(self.num_predict),
            ),
            stop: [self.stop.0, self.stop_sequences.0].concat(),
            ignore_eos: self.ignore_eos == Some(true),
            sampling: Sampling {
                temperature: self.temperature,
                top_k: self.top_k.map(|count| count.try_into().unwrap_or(0)),
                top_p: self.top_p,
                min_p: self.min_p,
                repeat_penalty: self.repeat_penalty.or(self.repetition_penalty),
                presence_penalty: self.presence_penalty,
                frequency_penalty: self.frequency_penalty,
            },
            seed: self.seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
            logit_bias: self.logit_bias.into_iter().collect(),
            ..Request::default()
        })
    }
}

/// A model's name, without the tag that it has in Ollama's lists. Clients take it from there to the other protocols.
pub fn untagged(model: &str) -> &str {
    model.strip_suffix(TAG).unwrap_or(model)
}

/// Clients write -1 for "no limit".
fn natural(number: Option<i64>) -> Option<usize> {
    number?.try_into().ok()
}

fn tool_choice(choice: &Value) -> Result<ToolChoice> {
    if let Some(name) = choice["name"].as_str().or(choice["function"]["name"].as_str()) {
        return Ok(ToolChoice::Named(name.into()));
    }
    match choice.as_str().or(choice["type"].as_str()) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required" | "any") => Ok(ToolChoice::Required),
        _ => Err(ApiError::invalid("`tool_choice` must be auto, none or required, or name a tool")),
    }
}

impl AnswerFormat {
    fn read(self) -> Result<Format> {
        let (schema, strict) =
            self.json_schema.map_or((self.schema, self.strict), |inner| (inner.schema, inner.strict));
        match (self.kind.as_deref(), schema) {
            (Some("text"), _) => Ok(Format::Text),
            (Some("json_object"), None) => Ok(Format::Json),
            (Some("json_object" | "json_schema"), Some(schema)) => {
                Ok(Format::Schema { schema, strict: strict == Some(true) })
            }
            _ => Err(ApiError::invalid("the format's type must be text, json_object, or json_schema with a `schema`")),
        }
    }
}
