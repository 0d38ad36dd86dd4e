//! Running a request, and sending its reply whole or as a stream.
//!
//! The response owns the [`Reply`]. When the client hangs up, the server drops the response or the handler that waits
//! for it, and that cancels the work.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use hearth_chat::{Error, Event, Reply, Request};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::Api;
use crate::answer::{Answer, Block, Kind};
use crate::body::Slot;
use crate::error::{ApiError, Result};

/// A stream that has been silent for this long gets its protocol's keep-alive.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// How a protocol writes a reply.
pub trait Protocol: Send + 'static {
    /// That of its streams.
    const CONTENT_TYPE: &str = "text/event-stream";

    /// The body of a reply that is not streamed.
    fn whole(&mut self, answer: &Answer) -> Value;

    /// Writes what the client should see of one step, which `answer` already includes.
    fn stream(&mut self, step: Step, answer: &Answer, out: &mut Frames);

    /// The block to open when a keep-alive is due and there is none yet.
    fn waiting_block(&self) -> Option<Kind> {
        None
    }
}

/// What happens in a stream. A block that is named is the answer's last.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    /// Comes at once, before the model is loaded.
    Start,
    Open(&'a Block),
    Delta(&'a Block, &'a str),
    Close(&'a Block),
    /// Nothing has been sent for a while. Agents time out on comments, so this must write a real event.
    Idle,
    Done,
    Failed(&'a ApiError),
}

/// Bytes on their way to the client. Writing to memory cannot fail.
#[derive(Default)]
pub struct Frames(Vec<u8>);

impl Frames {
    /// A line of JSON.
    pub fn line(&mut self, value: &Value) {
        let _ = writeln!(self.0, "{value}");
    }

    /// A server-sent event without a name.
    pub fn data(&mut self, data: impl std::fmt::Display) {
        let _ = write!(self.0, "data: {data}\n\n");
    }

    /// A server-sent event that is named after its `type`.
    pub fn event(&mut self, value: &Value) {
        let _ = writeln!(self.0, "event: {}", value["type"].as_str().unwrap_or_default());
        self.data(value);
    }
}

impl Api {
    /// Answers `request`. Whatever can be refused is refused before the status is sent.
    pub(crate) async fn reply<P: Protocol>(&self, request: Request, stream: bool, mut protocol: P) -> Result<Response> {
        let mut reply = self.service.start(request).await?;
        let mut answer = Answer::new(reply.model(), reply.prompt_tokens());
        if !stream {
            while answer.finish.is_none() {
                record(&mut answer, next(&mut reply).await?, |_, _| {});
            }
            return Ok(Json(protocol.whole(&answer)).into_response());
        }
        let mut out = Frames::default();
        protocol.stream(Step::Start, &answer, &mut out);
        let stream = Stream { reply, answer, protocol, out, over: false, _slot: self.slots.take() };
        let frames = futures_util::stream::unfold(stream, async |mut stream| {
            stream.next().await.map(|bytes| (Ok::<_, Infallible>(bytes), stream))
        });
        let headers = [(header::CONTENT_TYPE, P::CONTENT_TYPE), (header::CACHE_CONTROL, "no-cache")];
        // Without the last header, nginx holds tokens back.
        Ok((headers, [("x-accel-buffering", "no")], Body::from_stream(frames)).into_response())
    }
}

struct Stream<P> {
    reply: Reply,
    answer: Answer,
    protocol: P,
    out: Frames,
    over: bool,
    _slot: Slot,
}

impl<P: Protocol> Stream<P> {
    /// The next bytes to send, as soon as there are any.
    async fn next(&mut self) -> Option<Vec<u8>> {
        let Self { reply, answer, protocol, out, over, .. } = self;
        let deadline = Instant::now() + KEEP_ALIVE;
        while out.0.is_empty() && !*over {
            let waiting_block = protocol.waiting_block().filter(|_| answer.blocks.is_empty());
            let mut tell = |step: Step, answer: &Answer| protocol.stream(step, answer, out);
            match timeout_at(deadline, next(reply)).await {
                Ok(Ok(event)) => {
                    let sends_logprobs = matches!(event, Event::Text(_) | Event::Thinking(_) | Event::Arguments(_));
                    record(answer, event, tell);
                    if sends_logprobs {
                        answer.logprobs.clear();
                    }
                    *over = answer.finish.is_some();
                }
                Ok(Err(error)) => {
                    tell(Step::Failed(&error), answer);
                    *over = true;
                }
                Err(_) => {
                    if let Some(kind) = waiting_block {
                        open(answer, kind, &mut tell);
                    }
                    tell(Step::Idle, answer);
                }
            }
        }
        Some(std::mem::take(&mut out.0)).filter(|bytes| !bytes.is_empty())
    }
}

async fn next(reply: &mut Reply) -> Result<Event> {
    Ok(reply.next().await.unwrap_or_else(|| Err(Error::Engine("the reply broke off".into())))?)
}

/// Adds an event to the answer, and tells of the steps that this takes.
fn record(answer: &mut Answer, event: Event, mut tell: impl FnMut(Step, &Answer)) {
    let (kind, text) = match event {
        Event::Progress { .. } => return,
        Event::Logprobs(logprobs) => return answer.logprobs.push(logprobs),
        Event::Call { name } => return open(answer, Kind::Call(name), tell),
        Event::Thinking(text) => (Some(Kind::Thinking), text),
        Event::Text(text) => (Some(Kind::Text), text),
        Event::Arguments(text) => (None, text),
        Event::Done { finish, usage } => {
            (answer.finish, answer.usage) = (Some(finish), usage);
            close(answer, &mut tell);
            return tell(Step::Done, answer);
        }
    };
    if let Some(kind) = kind.filter(|kind| answer.blocks.last().is_none_or(|last| last.kind != *kind)) {
        open(answer, kind, &mut tell);
    }
    if let Some(last) = answer.blocks.len().checked_sub(1) {
        answer.blocks[last].text.push_str(&text);
        tell(Step::Delta(&answer.blocks[last], &text), answer);
    }
}

fn open(answer: &mut Answer, kind: Kind, mut tell: impl FnMut(Step, &Answer)) {
    close(answer, &mut tell);
    answer.blocks.push(Block::new(kind));
    tell(Step::Open(&answer.blocks[answer.blocks.len() - 1]), answer);
}

fn close(answer: &Answer, mut tell: impl FnMut(Step, &Answer)) {
    if let Some(last) = answer.blocks.last() {
        tell(Step::Close(last), answer);
    }
}

/// The fields of two JSON objects, those of `more` winning.
pub fn merge(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
