//! Turns the engine's tokens into a reply's events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use hearth_engine::{self as engine, Token};

use crate::codec::Codec;
use crate::parse::Parser;
use crate::prompt::memory::Thread;
use crate::text::{Stops, Utf8};
use crate::{Call, Event, Finish, Logprobs, Message, Result, Role, Usage};

/// Reads one reply.
pub struct Reader {
    codec: Arc<Codec>,
    /// Events that are ready for the client.
    pub events: VecDeque<Event>,
    /// Whether the last event has been made. The engine need not write on then.
    pub done: bool,
    utf8: Utf8,
    /// Absent for a completion, which is all text.
    parser: Option<Parser>,
    stops: Stops,
    /// With 0 all calls are dropped. Otherwise one more than this ends the reply.
    most_calls: usize,
    calls: usize,
    /// Whether the next token starts with a space that is not part of the text.
    prefixed: bool,
    /// The prompt's text and its first token, while they are still to be echoed.
    echo: Option<String>,
    unscored: Option<u32>,
    /// The reply so far, if its thinking is to be remembered.
    kept: Option<(Thread, Message)>,
    pub usage: Usage,
    begun: Instant,
}

impl Reader {
    pub fn new(codec: Arc<Codec>, stops: Stops, prompt: &[u32], echo: bool) -> Self {
        let shown = prompt.strip_prefix(&codec.tokenizer.begin(Vec::new())[..]).unwrap_or(prompt);
        Self {
            events: VecDeque::new(),
            done: false,
            utf8: Utf8::default(),
            parser: None,
            most_calls: 0,
            calls: 0,
            prefixed: false,
            echo: echo.then(|| codec.tokenizer.decode(shown)),
            unscored: None,
            kept: None,
            usage: Usage { prompt: prompt.len(), ..Usage::default() },
            begun: Instant::now(),
            codec,
            stops,
        }
    }

    /// Makes this the reader of a chat's reply, which is `fresh` unless it continues a prefill.
    pub fn converse(&mut self, parser: Parser, most_calls: usize, thread: Option<Thread>, fresh: bool) {
        (self.parser, self.most_calls) = (Some(parser), most_calls);
        self.kept = thread.map(|thread| (thread, Message::new(Role::Assistant, "")));
        self.prefixed = fresh && self.codec.tokenizer.space_prefix;
    }

    /// Reports the prompt's first token too, which the engine cannot score.
    pub fn score_from(&mut self, first: Option<u32>) {
        self.unscored = first;
    }

    pub fn read(&mut self, event: engine::Event) -> Result<()> {
        match event {
            engine::Event::Started { cached } => {
                self.usage.cached = cached;
                self.events.push_back(Event::Progress { cached, read: cached });
                let first = self.unscored.take().map(|id| self.codec.tokenizer.piece(id));
                self.events
                    .extend(first.map(|token| Event::Logprobs(Logprobs { token, logprob: None, top: Vec::new() })));
            }
            engine::Event::Progress { read } => {
                self.events.push_back(Event::Progress { cached: self.usage.cached, read })
            }
            engine::Event::Scored(token) => self.score(token),
            engine::Event::Token(token) => self.token(token),
            engine::Event::Finished(finish, usage) => {
                self.echo();
                let (cut, rest) = (finish == engine::Finish::Length, self.utf8.finish());
                self.usage.written = usage.written;
                (self.usage.reading_time, self.usage.writing_time) = (usage.waiting + usage.reading, usage.writing);
                self.text(&rest, Some(cut));
                self.end(match cut {
                    true => Finish::Length,
                    false if self.calls > 0 => Finish::Calls,
                    false => Finish::Stop,
                });
            }
            engine::Event::Failed(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn echo(&mut self) {
        self.events.extend(self.echo.take().filter(|text| !text.is_empty()).map(Event::Text));
    }

    fn score(&mut self, Token { id, logprobs }: Token) {
        let Some(engine::Logprobs { chosen, top }) = logprobs else { return };
        let tokenizer = &self.codec.tokenizer;
        let top = top.into_iter().map(|(id, logprob)| (tokenizer.piece(id), logprob)).collect();
        self.events.push_back(Event::Logprobs(Logprobs { token: tokenizer.piece(id), logprob: Some(chosen), top }));
    }

    fn token(&mut self, token: Token) {
        self.echo();
        let (usage, id) = (&mut self.usage, token.id);
        if usage.written == 0 {
            usage.reading_time = self.begun.elapsed();
        }
        usage.writing_time = self.begun.elapsed().saturating_sub(usage.reading_time);
        usage.written += 1;
        usage.thinking += usize::from(self.parser.as_ref().is_some_and(Parser::is_thinking));
        self.score(token);
        let bytes = self.codec.written(id);
        let prefixed = std::mem::take(&mut self.prefixed);
        let text = self.utf8.push(bytes.strip_prefix(b" ").filter(|_| prefixed).unwrap_or(bytes));
        self.text(&text, None);
    }

    /// Passes text through the parser. At the reply's `end`, that says whether it was cut short.
    fn text(&mut self, text: &str, end: Option<bool>) {
        let Some(parser) = &mut self.parser else { return self.pass(Event::Text(text.into())) };
        let mut events = Vec::new();
        parser.push(text, &mut events);
        if let Some(cut) = end {
            parser.finish(cut, &mut events);
        }
        events.into_iter().for_each(|event| self.pass(event));
    }

    /// Applies the stop strings and the limit on calls.
    fn pass(&mut self, event: Event) {
        match event {
            _ if self.done => {}
            Event::Text(text) => {
                let (text, stop) = self.stops.push(&text);
                self.send(Event::Text(text));
                if let Some(stop) = stop {
                    self.end(Finish::StopString(stop));
                }
            }
            Event::Call { .. } | Event::Arguments(_) if self.most_calls == 0 => {}
            Event::Call { .. } if self.calls == self.most_calls => self.end(Finish::Calls),
            Event::Call { .. } => {
                self.calls += 1;
                self.release();
                self.send(event);
            }
            _ => self.send(event),
        }
    }

    /// Sends the text that waited to see whether it was a stop string.
    fn release(&mut self) {
        let held = self.stops.finish();
        self.send(Event::Text(held));
    }

    fn send(&mut self, event: Event) {
        match (&event, self.kept.as_mut().map(|(_, reply)| reply)) {
            (Event::Text(text), _) if text.is_empty() => return,
            (Event::Text(text), Some(reply)) => reply.text += text,
            (Event::Thinking(text), Some(reply)) => *reply.thinking.get_or_insert_default() += text,
            (Event::Call { name }, Some(reply)) => reply.calls.push(Call { name: name.clone(), ..Call::default() }),
            _ => {}
        }
        self.events.push_back(event);
    }

    fn end(&mut self, finish: Finish) {
        if std::mem::replace(&mut self.done, true) {
            return;
        }
        self.release();
        if let Some((thread, reply)) = self.kept.take() {
            self.codec.memory.keep(thread, &reply);
        }
        self.events.push_back(Event::Done { finish, usage: self.usage });
    }
}
