//! A reply as Ollama's lines of JSON.

use std::time::{Instant, SystemTime};

use hearth_chat::Finish;
use serde_json::{Value, json};

use crate::answer::{Answer, Block, Kind, timestamp, unix_seconds};
use crate::reply::{Frames, Protocol, Step, merge};

pub struct Output {
    /// Whether this is `/api/chat`, which has a message where `/api/generate` has bare fields.
    pub chat: bool,
    pub start: Instant,
}

impl Output {
    /// A line that adds nothing.
    pub fn empty(&self, answer: &Answer) -> Value {
        self.line(answer, "", "", Vec::new())
    }

    fn line(&self, answer: &Answer, text: &str, thinking: &str, calls: Vec<Value>) -> Value {
        let mut said =
            if self.chat { json!({"role": "assistant", "content": text}) } else { json!({"response": text}) };
        if !thinking.is_empty() {
            said["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            said["tool_calls"] = calls.into();
        }
        let line =
            json!({"model": answer.model, "created_at": timestamp(unix_seconds(SystemTime::now())), "done": false});
        merge(line, if self.chat { json!({"message": said}) } else { said })
    }

    fn done(&self, line: Value, Answer { usage, finish, .. }: &Answer) -> Value {
        let ending = json!({
            "done": true,
            "done_reason": if *finish == Some(Finish::Length) { "length" } else { "stop" },
            "total_duration": self.start.elapsed().as_nanos() as u64,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_cached_count": usage.cached,
            "prompt_eval_duration": usage.reading_time.as_nanos() as u64,
            "eval_count": usage.written,
            "eval_duration": usage.writing_time.as_nanos() as u64,
        });
        merge(line, ending)
    }
}

/// Arguments are an object here, so a call is sent whole, and one that the output limit cut short is not sent.
fn call((index, (name, block)): (usize, (&str, &Block))) -> Option<Value> {
    let function = json!({"index": index, "name": name, "arguments": block.arguments()?});
    Some(json!({"id": format!("call_{}", block.id), "function": function}))
}

impl Protocol for Output {
    const CONTENT_TYPE: &str = "application/x-ndjson";

    fn whole(&mut self, answer: &Answer) -> Value {
        let calls = answer.calls().enumerate().filter_map(call).collect();
        self.done(self.line(answer, &answer.joined(&Kind::Text), &answer.joined(&Kind::Thinking), calls), answer)
    }

    fn stream(&mut self, step: Step, answer: &Answer, out: &mut Frames) {
        out.line(&match step {
            Step::Delta(Block { kind: Kind::Text, .. }, text) => self.line(answer, text, "", Vec::new()),
            Step::Delta(Block { kind: Kind::Thinking, .. }, text) => self.line(answer, "", text, Vec::new()),
            Step::Close(Block { kind: Kind::Call(_), .. }) => {
                self.line(answer, "", "", Vec::from_iter(answer.calls().enumerate().last().and_then(call)))
            }
            Step::Start | Step::Open(_) | Step::Delta(..) | Step::Close(_) => return,
            Step::Idle => self.empty(answer),
            Step::Done => self.done(self.empty(answer), answer),
            Step::Failed(error) => error.ollama_body(),
        });
    }
}
