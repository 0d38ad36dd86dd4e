//! A reply as a message, and as the events that build one.

use hearth_chat::Finish;
use serde_json::{Value, json};

use crate::answer::{Answer, Block, Kind};
use crate::reply::{Frames, Protocol, Step, merge};

pub struct Output {
    /// Whether the client expects thinking blocks.
    pub thinking: bool,
}

impl Protocol for Output {
    fn whole(&mut self, answer: &Answer) -> Value {
        let message = json!({
            "id": format!("msg_{}", answer.id),
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": answer.blocks.iter().map(content).collect::<Value>(),
            "usage": usage(answer),
        });
        merge(message, stop(answer))
    }

    fn stream(&mut self, step: Step, answer: &Answer, out: &mut Frames) {
        let index = answer.blocks.len().saturating_sub(1);
        let delta = |delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
        match step {
            Step::Start => out.event(&json!({"type": "message_start", "message": self.whole(answer)})),
            Step::Open(block) => {
                out.event(&json!({"type": "content_block_start", "index": index, "content_block": content(block)}));
            }
            Step::Delta(block, text) => out.event(&delta(match block.kind {
                Kind::Thinking => json!({"type": "thinking_delta", "thinking": text}),
                Kind::Text => json!({"type": "text_delta", "text": text}),
                Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
            })),
            Step::Close(block) => {
                if block.kind == Kind::Thinking {
                    out.event(&delta(json!({"type": "signature_delta", "signature": block.id})));
                }
                out.event(&json!({"type": "content_block_stop", "index": index}));
            }
            // Claude Code gives up after ten minutes of pings alone, but not while deltas come, even empty ones.
            Step::Idle => {
                out.event(&json!({"type": "ping"}));
                if let Some(block) = answer.blocks.last() {
                    self.stream(Step::Delta(block, ""), answer, out);
                }
            }
            Step::Done => {
                out.event(&json!({"type": "message_delta", "delta": stop(answer), "usage": usage(answer)}));
                out.event(&json!({"type": "message_stop"}));
            }
            Step::Failed(error) => out.event(&error.body()),
        }
    }

    fn waiting_block(&self) -> Option<Kind> {
        Some(if self.thinking { Kind::Thinking } else { Kind::Text })
    }
}

fn content(block: &Block) -> Value {
    match &block.kind {
        // The signature proves nothing, but some clients send back only thinking that has one.
        Kind::Thinking => {
            json!({"type": "thinking", "thinking": block.text, "signature": if block.text.is_empty() { "" } else { &block.id }})
        }
        Kind::Text => json!({"type": "text", "text": block.text}),
        Kind::Call(name) => {
            let input = block.arguments().unwrap_or_default();
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
        }
    }
}

fn stop(answer: &Answer) -> Value {
    let (reason, sequence) = match &answer.finish {
        None => (None, None),
        Some(Finish::Stop) => (Some("end_turn"), None),
        Some(Finish::Calls) => (Some("tool_use"), None),
        Some(Finish::StopString(text)) => (Some("stop_sequence"), Some(text)),
        Some(Finish::Length) => (Some("max_tokens"), None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Here the prompt is the sum of the three input counts.
fn usage(Answer { usage, .. }: &Answer) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.written,
    })
}
