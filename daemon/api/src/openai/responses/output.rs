//! A reply as a response object, and as the events that build one.

use std::collections::HashMap;

use hearth_chat::Finish;
use serde_json::{Value, json};

use super::REASONING_MARK;
use super::tools::{Style, Target};
use crate::answer::{Answer, Block, Kind};
use crate::reply::{Frames, Protocol, Step, merge};

pub struct Output {
    /// The request's fields that the response repeats.
    pub repeated: Value,
    pub targets: HashMap<String, Target>,
    /// Gives the reasoning as its own summary, which is all that a client who asks for one displays.
    pub summary: bool,
    /// Whether reasoning carries `encrypted_content`.
    pub encrypted: bool,
    /// Events sent.
    pub sequence: usize,
}

/// The names under which the text of a message or of reasoning is sent.
struct Names {
    item: &'static str,
    /// The item's list of parts, and the key of the index into it.
    list: (&'static str, &'static str),
    part: &'static str,
    /// The stems of the part's events and of the text's.
    events: (&'static str, &'static str),
}

const CONTENT: (&str, &str) = ("content", "content_index");
const MESSAGE: Names =
    Names { item: "msg", list: CONTENT, part: "output_text", events: ("content_part", "output_text") };
const REASONING: Names =
    Names { item: "rs", list: CONTENT, part: "reasoning_text", events: ("content_part", "reasoning_text") };
const SUMMARY: Names = Names {
    item: "rs",
    list: ("summary", "summary_index"),
    part: "summary_text",
    events: ("reasoning_summary_part", "reasoning_summary_text"),
};

impl Output {
    /// `None` for a call.
    fn names(&self, block: &Block) -> Option<Names> {
        match block.kind {
            Kind::Thinking => Some(if self.summary { SUMMARY } else { REASONING }),
            Kind::Text => Some(MESSAGE),
            Kind::Call(_) => None,
        }
    }

    fn style(&self, block: &Block) -> Style {
        let Kind::Call(name) = &block.kind else { return Style::Function };
        self.targets.get(name).map_or(Style::Function, |target| target.style)
    }

    fn item_id(&self, block: &Block) -> String {
        format!("{}_{}", self.names(block).map_or("fc", |names| names.item), block.id)
    }

    fn item(&self, block: &Block, status: &str) -> Value {
        let mut item = match &block.kind {
            Kind::Thinking => json!({"type": "reasoning", "summary": []}),
            Kind::Text => json!({"type": "message", "role": "assistant"}),
            Kind::Call(name) => self.call(name, block),
        };
        (item["id"], item["status"]) = (self.item_id(block).into(), status.into());
        if let Some(names) = self.names(block) {
            item[names.list.0] = (!block.text.is_empty()).then(|| part(&names, block)).into_iter().collect();
        }
        if block.kind == Kind::Thinking && self.encrypted {
            item["encrypted_content"] = format!("{REASONING_MARK}{}", block.text).into();
        }
        item
    }

    fn call(&self, flat_name: &str, block: &Block) -> Value {
        let target = self.targets.get(flat_name);
        let name = target.map_or(flat_name, |target| &target.name);
        let mut call = match self.style(block) {
            Style::Function => json!({"type": "function_call", "name": name, "arguments": block.text}),
            Style::Custom => json!({"type": "custom_tool_call", "name": name, "input": custom_input(block)}),
            Style::Search => {
                json!({"type": "tool_search_call", "execution": "client", "arguments": block.arguments().unwrap_or_default()})
            }
        };
        call["call_id"] = format!("call_{}", block.id).into();
        if let Some(namespace) = target.and_then(|target| target.namespace.as_deref()) {
            call["namespace"] = namespace.into();
        }
        call
    }

    /// The response, which lists its output once it is finished.
    fn response(&self, answer: &Answer) -> Value {
        let Answer { usage, blocks, .. } = answer;
        let mut response = merge(
            self.repeated.clone(),
            json!({
                "id": format!("resp_{}", answer.id), "object": "response", "created_at": answer.created,
                "model": answer.model, "status": "in_progress", "store": false,
                "output": [], "usage": null, "error": null, "incomplete_details": null,
            }),
        );
        if answer.finish.is_some() {
            let status_of = |index| if index + 1 == blocks.len() { status(answer) } else { "completed" };
            response["status"] = status(answer).into();
            response["output"] =
                blocks.iter().enumerate().map(|(index, block)| self.item(block, status_of(index))).collect();
            response["usage"] = json!({
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.written,
                "output_tokens_details": {"reasoning_tokens": usage.thinking},
                "total_tokens": usage.prompt + usage.written,
            });
        }
        if answer.finish == Some(Finish::Length) {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response
    }

    /// The events of a step that concerns a block, between its item's `added` and `done`.
    fn within(&self, step: Step, block: &Block) -> Vec<(String, Value)> {
        let Some(names) = self.names(block) else {
            let events = match (step, self.style(block)) {
                (Step::Delta(_, text), Style::Function) => {
                    vec![("function_call_arguments.delta", json!({"delta": text}))]
                }
                (Step::Close(_), Style::Function) => {
                    let name = &self.item(block, "")["name"];
                    vec![("function_call_arguments.done", json!({"name": name, "arguments": block.text}))]
                }
                (Step::Close(_), Style::Custom) => vec![
                    ("custom_tool_call_input.delta", json!({"delta": custom_input(block)})),
                    ("custom_tool_call_input.done", json!({"input": custom_input(block)})),
                ],
                _ => Vec::new(),
            };
            return events.into_iter().map(|(name, fields)| (name.into(), fields)).collect();
        };
        let ((_, index), (of_part, of_text)) = (names.list, names.events);
        let part_event = |what| (format!("{of_part}.{what}"), json!({index: 0, "part": part(&names, block)}));
        match step {
            Step::Delta(_, text) => {
                vec![(format!("{of_text}.delta"), json!({index: 0, "delta": text, "logprobs": []}))]
            }
            Step::Close(_) => {
                vec![
                    (format!("{of_text}.done"), json!({index: 0, "text": block.text, "logprobs": []})),
                    part_event("done"),
                ]
            }
            _ => vec![part_event("added")],
        }
    }

    fn send(&mut self, name: &str, fields: Value, out: &mut Frames) {
        out.event(&merge(json!({"type": format!("response.{name}"), "sequence_number": self.sequence}), fields));
        self.sequence += 1;
    }
}

impl Protocol for Output {
    fn whole(&mut self, answer: &Answer) -> Value {
        self.response(answer)
    }

    fn stream(&mut self, step: Step, answer: &Answer, out: &mut Frames) {
        match step {
            Step::Start => {
                for name in ["created", "in_progress"] {
                    self.send(name, json!({"response": self.response(answer)}), out);
                }
            }
            Step::Open(block) | Step::Delta(block, _) | Step::Close(block) => {
                let mut events = self.within(step, block);
                let item = |name: &str, status| (name.into(), json!({"item": self.item(block, status)}));
                match step {
                    Step::Open(_) => events.insert(0, item("output_item.added", "in_progress")),
                    Step::Close(_) => events.push(item("output_item.done", status(answer))),
                    _ => {}
                }
                let place = json!({"item_id": self.item_id(block), "output_index": answer.blocks.len() - 1});
                for (name, fields) in events {
                    self.send(&name, merge(place.clone(), fields), out);
                }
            }
            Step::Idle => self.send("in_progress", json!({"response": self.response(answer)}), out),
            Step::Done => {
                // Codex sets no limit, and fails its turn on `response.incomplete`. Told of a full context by
                // `response.completed`, it compacts and goes on.
                let name = if self.repeated["max_output_tokens"].is_null() { "completed" } else { status(answer) };
                self.send(name, json!({"response": self.response(answer)}), out);
            }
            Step::Failed(error) => {
                let failure = json!({"status": "failed", "error": {"code": error.code, "message": error.message}});
                self.send("failed", json!({"response": merge(self.response(answer), failure)}), out);
            }
        }
    }
}

fn status(answer: &Answer) -> &'static str {
    if answer.finish == Some(Finish::Length) { "incomplete" } else { "completed" }
}

fn part(names: &Names, block: &Block) -> Value {
    let part = json!({"type": names.part, "text": block.text});
    if block.kind == Kind::Text { merge(part, json!({"annotations": []})) } else { part }
}

/// If the model wrote something other than `input`, the tool gets it all, and can tell the model what is wrong.
fn custom_input(block: &Block) -> Value {
    let input = block.arguments().and_then(|mut arguments| arguments.remove("input")).filter(Value::is_string);
    input.unwrap_or_else(|| block.text.as_str().into())
}
