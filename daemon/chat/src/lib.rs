//! Conversations to tokens and back.
//!
//! Every protocol builds one [`Request`] and renders one stream of [`Event`]s. Between them stands the `Service`:
//!
//! ```text
//! Service::new(Engine, Library, Arc<Plugins>, Settings) -> Service     // Clone + Send + Sync
//! service.configure(Library, Arc<Plugins>, Settings)
//! service.engine() -> &Engine
//! service.start(Request).await -> Result<Reply>                        // every refusal comes from here
//!     reply.model() -> &str, reply.prompt_tokens() -> usize
//!     reply.next().await -> Option<Result<Event>>                      // cancel-safe; dropping the reply cancels
//! service.count(Request).await -> Result<usize>                        // the prompt's tokens, however many
//! service.tokenize(model: &str, text: String, add_bos: bool).await -> Result<Vec<Piece>>
//! service.detokenize(model: &str, Vec<u32>).await -> Result<String>
//! service.models().await -> Vec<ModelInfo>                             // bad files are logged and left out
//! service.show(model: &str).await -> Result<ModelInfo>
//! service.model(model: &str).await -> Result<Arc<Model>>               // for Engine::load, and for the header
//! ```

mod error;
mod event;
mod info;
mod request;
mod settings;

pub use error::{Error, Result};
pub use event::{Event, Finish, Logprobs, Piece, Usage};
pub use hearth_plugin::Sampling;
pub use info::ModelInfo;
pub use request::{Call, Chat, Format, Input, Message, Request, Role, Thinking, Tool, ToolChoice};
pub use settings::{ModelSettings, Settings};
