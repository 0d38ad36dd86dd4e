//! The one request that every protocol maps onto.

use std::time::Duration;

use hearth_plugin::Sampling;
use serde_json::{Map, Value};

/// A request for one reply.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// A model's name or alias. Empty means the default model.
    pub model: String,
    /// What the model reads.
    pub input: Input,
    /// The form that the answer must have.
    pub format: Format,
    /// The most tokens to write, thinking included; clamped to the room left. 0 only reads the prompt.
    pub max_tokens: Option<usize>,
    /// Strings that end the answer, and are not part of it.
    pub stop: Vec<String>,
    /// Writes on past the model's stop tokens, for benchmarks.
    pub ignore_eos: bool,
    /// Overrides of the model's sampling defaults.
    pub sampling: Sampling,
    /// Makes sampling repeatable.
    pub seed: Option<u64>,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// Reports each token's log-probability, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Starts the text with the prompt, and with `logprobs` scores the prompt too. Not for [`Input::Chat`].
    pub echo: bool,
    /// How long the model stays loaded afterwards, in place of its setting.
    pub keep_alive: Option<Duration>,
}

/// What a model reads.
#[derive(Clone, Debug)]
pub enum Input {
    /// A conversation, rendered by the model's template.
    Chat(Chat),
    /// Text to continue. The caller is the template here, so control tokens in it count as such.
    Text(String),
    /// Tokens to continue, exactly as given.
    Tokens(Vec<u32>),
}

impl Default for Input {
    fn default() -> Self {
        Self::Chat(Chat::default())
    }
}

/// A conversation.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// Its messages, oldest first. System messages may stand anywhere.
    pub messages: Vec<Message>,
    /// The tools on offer.
    pub tools: Vec<Tool>,
    /// Whether the model may or must call them.
    pub tool_choice: ToolChoice,
    /// Ends the reply after its first call.
    pub single_call: bool,
    /// Whether and how long the model thinks.
    pub thinking: Thinking,
    /// Further variables for the template. `enable_thinking` and `preserve_thinking` work with every template.
    pub template_kwargs: Map<String, Value>,
    /// The start of the answer, which the model continues. It is not repeated in the reply.
    pub prefill: Option<String>,
}

/// One message.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// The text, with its parts already joined.
    pub text: String,
    /// An assistant's reasoning, if the client sent it back.
    pub thinking: Option<String>,
    /// An assistant's tool calls.
    pub calls: Vec<Call>,
    /// The call that a tool's result answers.
    pub call_id: Option<String>,
    /// Names of deferred tools whose definitions are shown here, after the text.
    pub tool_references: Vec<String>,
}

impl Message {
    /// A message of text alone.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, text: text.into(), ..Self::default() }
    }
}

/// The speaker of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Instructions, under whatever name the protocol has for them.
    System,
    /// The user.
    #[default]
    User,
    /// The model.
    Assistant,
    /// The result of one tool call.
    Tool,
}

/// A tool call in the history.
#[derive(Clone, Debug, Default)]
pub struct Call {
    /// The protocol's id; may be empty.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object as text. Broken JSON is tolerated.
    pub arguments: String,
}

/// A tool on offer.
#[derive(Clone, Debug, Default)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What it does; may be empty.
    pub description: String,
    /// The JSON schema of its arguments; null for none.
    pub parameters: Value,
    /// Enforces the schema in full, and refuses one that cannot be enforced.
    pub strict: bool,
    /// Keeps it out of the prompt's head: it is shown where a message refers to it.
    pub deferred: bool,
    /// The form of the string that is its one argument. It is enforced where it can be.
    pub grammar: Option<Grammar>,
}

/// A description of some texts.
#[derive(Clone, Debug)]
pub enum Grammar {
    /// In Lark's syntax.
    Lark(String),
    /// A regular expression that must match the whole.
    Regex(String),
}

/// Whether the model may or must call tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// As it sees fit.
    #[default]
    Auto,
    /// It may not.
    None,
    /// It must call at least one.
    Required,
    /// It must call this one, once.
    Named(String),
}

/// Whether and how long a model thinks.
#[derive(Clone, Debug, Default)]
pub struct Thinking {
    /// `None` leaves it to the model's settings, and then to its template.
    pub enabled: Option<bool>,
    /// The most tokens of thinking. Room for the answer is kept in any case.
    pub budget: Option<usize>,
    /// `none`, `minimal`, `low`, `medium`, `high` and so on: given to the template, and a default for `budget`.
    pub effort: Option<String>,
}

/// The form of an answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Format {
    /// Free text.
    #[default]
    Text,
    /// Any JSON object.
    Json,
    /// JSON that fits a schema.
    Schema {
        /// The schema.
        schema: Value,
        /// Refuses a schema that cannot be enforced in full, instead of relaxing it.
        strict: bool,
    },
}
