//! What a caller asks of the engine, and what it hears back.

use std::sync::Arc;
use std::time::Duration;

use hearth_models::Model;

/// A prompt to continue.
pub struct Request {
    /// The model, which is loaded if need be.
    pub model: Arc<Model>,
    /// At least one token.
    pub prompt: Vec<u32>,
    /// Where later prompts are likely to part from this one.
    pub boundaries: Boundaries,
    /// The most tokens to write, held to the room left in the context. With 0 the prompt is only read.
    pub max_tokens: usize,
    /// Tokens that end the reply. They are counted but not sent.
    pub stop_tokens: Vec<u32>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Give each token's log-probability, and this many of the likeliest tokens with theirs.
    pub logprobs: Option<usize>,
    /// Also send [`Event::Scored`] for each prompt token but the first. The prompt is then read in full.
    pub score_prompt: bool,
    /// Limits which tokens may be written.
    pub constraint: Option<Box<dyn Constraint>>,
    /// How long the model stays loaded after this request, in place of its setting.
    pub keep_alive: Option<Duration>,
}

impl Request {
    /// A greedy request that writes until the context is full.
    pub fn new(model: Arc<Model>, prompt: Vec<u32>) -> Request {
        Request {
            model,
            prompt,
            boundaries: Boundaries::default(),
            max_tokens: usize::MAX,
            stop_tokens: Vec::new(),
            sampling: Sampling::default(),
            logprobs: None,
            score_prompt: false,
            constraint: None,
            keep_alive: None,
        }
    }
}

/// Positions in a prompt, each the number of tokens before it. They are hints for the prompt cache of a model whose
/// state cannot be rewound, and never change a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Boundaries {
    /// The end of the system prompt and tools, which other conversations may share.
    pub system: Option<usize>,
    /// The end of each message, in order.
    pub messages: Vec<usize>,
    /// The end of what the next turn will repeat, if the template will then render the reply's header differently.
    pub stable: Option<usize>,
}

/// How a token is chosen. Bias, penalties and the constraint come first, then top-k, top-p and min-p, then the
/// temperature. The default is greedy and changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Keep this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keep the fewest likeliest tokens that hold this share of the probability.
    pub top_p: f32,
    /// Keep the tokens that are at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of the last `repeat_last` tokens.
    pub repeat_penalty: f32,
    /// How far back `repeat_penalty` looks, in prompt and reply.
    pub repeat_last: usize,
    /// Taken from the logit of each token that the reply holds.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that the reply holds it.
    pub frequency_penalty: f32,
    /// Added to these tokens' logits. Negative infinity bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Sampling {
        Sampling {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            repeat_last: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

/// A rule over the reply's tokens, such as a grammar. It runs on the engine's thread, between steps.
pub trait Constraint: Send {
    /// The tokens that may come next, or `None` for all. Token `t` is bit `t % 32` of word `t / 32`, and tokens
    /// past the last word are barred. To end the reply, allow only stop tokens.
    fn allowed(&mut self) -> Result<Option<&[u32]>, String>;

    /// Takes note of the token that was written. It is not called for a stop token.
    fn accept(&mut self, token: u32) -> Result<(), String>;

    /// Tokens that spell what must come next. They serve as guesses, so other spellings may still be allowed.
    fn forced(&mut self) -> Vec<u32> {
        Vec::new()
    }
}

/// A request's events. Dropping the receiver cancels the request.
pub type Events = tokio::sync::mpsc::UnboundedReceiver<Event>;

/// What happens to a request. The last event is `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue, and its model is loaded.
    Started {
        /// Prompt tokens that need not be read.
        cached: usize,
    },
    /// Another part of a long prompt has been read.
    Progress {
        /// Prompt tokens done so far, cached ones included.
        read: usize,
    },
    /// The next prompt token, if [`Request::score_prompt`] is set.
    Scored(Token),
    /// The next token of the reply.
    Token(Token),
    /// The reply is complete.
    Finished(Finish, Usage),
    /// The request cannot go on.
    Failed(EngineError),
}

/// A token of the prompt or the reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Present if asked for.
    pub logprobs: Option<Logprobs>,
}

/// Natural logarithms of the model's own probabilities, before any [`Sampling`] setting or constraint.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// That of the token itself.
    pub chosen: f32,
    /// The likeliest tokens, in order.
    pub top: Vec<(u32, f32)>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model chose this stop token.
    Stop(u32),
    /// `max_tokens` or the end of the context was reached.
    Length,
}

/// What a request took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Tokens in the prompt.
    pub prompt: usize,
    /// Those of them that came from the cache.
    pub cached: usize,
    /// Tokens written, a stop token included.
    pub written: usize,
    /// Time in the queue, the model's loading included.
    pub waiting: Duration,
    /// Time from then to the first token.
    pub reading: Duration,
    /// Time from then to the last.
    pub writing: Duration,
}

/// Why a request or a command was refused or failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says it")]
pub enum EngineError {
    #[error("prompt is too long: {tokens} tokens > {maximum} maximum")]
    TooLong { tokens: usize, maximum: usize },
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("token id {token} is out of range: the model has {vocabulary} tokens")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("{setting} must be {range}")]
    Sampling { setting: &'static str, range: &'static str },
    #[error("{waiting} requests are waiting already; try again shortly")]
    QueueFull { waiting: usize },
    #[error("cannot load {model}: {cause}")]
    Load { model: String, cause: String },
    #[error("the reply cannot meet its constraint: {0}")]
    Constraint(String),
    #[error("the model gave logits that are not finite; its file or the device may be faulty")]
    NotFinite,
    #[error("there is no memory for the state of {tokens} tokens")]
    NoRoom { tokens: usize },
    #[error("the engine failed: {0}")]
    Step(String),
    #[error("the GPU was lost, and the service must restart: {0}")]
    DeviceLost(String),
    #[error("the service must restart: {0}")]
    Stalled(String),
    #[error("the service is stopping")]
    Stopping,
}
