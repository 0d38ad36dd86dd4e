//! Why a request is refused, or fails.

use hearth_engine::EngineError;

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request is refused, or fails. The messages are written for the client.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// No model has this name (HTTP 404).
    #[error("{}", unknown_model(name, known))]
    UnknownModel {
        /// The name asked for.
        name: String,
        /// The names there are.
        known: Vec<String>,
    },
    /// The prompt is longer than the context (400). Coding agents recognise this wording, and compact.
    #[error("prompt is too long: {prompt} tokens > {maximum} maximum")]
    Overflow {
        /// Tokens in the prompt.
        prompt: usize,
        /// The most that a prompt may have.
        maximum: usize,
    },
    /// The request is at fault: a bad setting or schema, or messages that the template refuses (400).
    #[error("{0}")]
    Invalid(String),
    /// The model's file cannot be served, and trying again will not help (400, since clients retry a 500).
    #[error("{0}")]
    Model(String),
    /// Too many requests are waiting (429).
    #[error("too many requests are waiting; try again shortly")]
    QueueFull,
    /// The service is stopping, or must restart (503).
    #[error("{0}")]
    Unavailable(String),
    /// The engine failed (500).
    #[error("{0}")]
    Engine(String),
}

impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        let message = error.to_string();
        match error {
            EngineError::TooLong { tokens, maximum } => Self::Overflow { prompt: tokens, maximum },
            EngineError::EmptyPrompt
            | EngineError::UnknownToken { .. }
            | EngineError::Sampling { .. }
            | EngineError::Constraint(_) => Self::Invalid(message),
            EngineError::QueueFull { .. } => Self::QueueFull,
            EngineError::Load { .. } => Self::Model(message),
            EngineError::DeviceLost(_) | EngineError::Stalled(_) | EngineError::Stopping => Self::Unavailable(message),
            _ => Self::Engine(message),
        }
    }
}

fn unknown_model(name: &str, known: &[String]) -> String {
    let cause = if name.is_empty() { "no model is named".into() } else { format!("there is no model named {name:?}") };
    match known {
        [] => format!("{cause}, and none is installed; `hearth pull` lists some"),
        _ => format!("{cause}; the models are {known:?}"),
    }
}
