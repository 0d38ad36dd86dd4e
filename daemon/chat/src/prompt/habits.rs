//! What a template can render, found by trying it on small conversations.

use serde_json::{Value, json};

use crate::tokenizer::Tokenizer;

/// The efforts of thinking that the protocols know, in order.
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

/// What a template does by itself. [`super::history`] makes up for the rest.
#[derive(Debug, Default)]
pub struct Habits {
    /// It shows a system message at the start.
    pub system: bool,
    /// It shows a later one, and in its place.
    pub late_system: bool,
    /// It takes two user messages in a row.
    pub repeats: bool,
    /// It shows the tools on offer.
    pub tools: bool,
    /// It shows an assistant's call.
    pub calls: bool,
    /// It shows several in one message.
    pub parallel: bool,
    /// It shows a tool's result.
    pub results: bool,
    /// It shows reasoning that follows the last user message.
    pub thinking: bool,
    /// It takes text beside both reasoning and a call.
    pub preamble: bool,
    /// It shows earlier reasoning too, if asked to.
    pub earlier_thinking: bool,
    /// The `reasoning_effort`s that it does not refuse.
    efforts: Vec<&'static str>,
    /// The special tokens with which turns begin.
    pub openers: Vec<u32>,
}

impl Habits {
    /// `render` takes variables for the template. Its tool syntax is of no use unless the dialect `knows_calls`.
    pub fn new(render: impl Fn(Value) -> Option<String>, tokenizer: &Tokenizer, knows_calls: bool) -> Self {
        // Each probe looks for words in order, which no template has of its own.
        let shows = |variables, words: &[&str]| {
            let text = render(variables).unwrap_or_default();
            words.iter().try_fold(&*text, |rest, word| Some(rest.split_once(word)?.1)).is_some()
        };
        let message = |role, text| json!({"role": role, "content": text});
        let (system, user, next) = (message("system", "q1"), message("user", "q2"), message("user", "q3"));
        let answer = message("assistant", "q4");
        let result = json!({"role": "tool", "content": "q5", "name": "q6", "tool_call_id": "q6q6q6q6q"});
        let calling = |names: &[&str]| {
            let call =
                |name| json!({"id": "q6q6q6q6q", "type": "function", "function": {"name": name, "arguments": {}}});
            let calls: Value = names.iter().map(call).collect();
            json!({"role": "assistant", "content": "", "reasoning_content": "q8", "thinking": "q8", "tool_calls": calls})
        };
        let thought = json!({"role": "assistant", "content": "q4", "reasoning_content": "q8", "thinking": "q8"});
        let schema = json!({"type": "object", "properties": {}});
        let tool = json!({"type": "function", "function": {"name": "q9", "description": "", "parameters": schema}});
        let mut announced = calling(&["q6"]);
        announced["content"] = "q4".into();
        let round = json!({"messages": [user, calling(&["q6"]), result]});

        // A turn begins with the first special token since the last text that does not end that text's turn.
        let turns = render(json!({"messages": [user, answer, next]})).unwrap_or_default();
        let opener = |(before, text)| {
            let between = turns.split_once(before)?.1.split_once(text)?.0;
            let specials: Vec<u32> = tokenizer.split(between.as_bytes()).filter_map(|(_, special)| special).collect();
            specials.iter().find(|id| !tokenizer.stops.contains(id)).or(specials.last()).copied()
        };
        let takes = |effort: &&str| {
            render(json!({"messages": [user], "enable_thinking": true, "thinking": true, "reasoning_effort": effort}))
                .is_some()
        };
        Self {
            efforts: EFFORTS.into_iter().filter(takes).collect(),
            system: shows(json!({"messages": [system, user]}), &["q1"]),
            late_system: shows(json!({"messages": [user, answer, system, next]}), &["q4", "q1", "q3"]),
            repeats: shows(json!({"messages": [user, next]}), &["q2", "q3"]),
            tools: knows_calls && shows(json!({"messages": [user], "tools": [tool]}), &["q9"]),
            calls: knows_calls && shows(json!({"messages": [user, calling(&["q7"]), result]}), &["q7"]),
            parallel: shows(json!({"messages": [user, calling(&["q6", "q7"]), result]}), &["q7"]),
            results: knows_calls && shows(round.clone(), &["q5"]),
            thinking: shows(round, &["q8"]),
            preamble: render(json!({"messages": [user, announced, result]})).is_some(),
            earlier_thinking: shows(
                json!({"messages": [user, thought, next], "preserve_thinking": true, "clear_thinking": false}),
                &["q8"],
            ),
            openers: [("q2", "q4"), ("q4", "q3")].into_iter().filter_map(opener).collect(),
        }
    }

    /// The effort that was asked for, or else the next higher one that the template takes, or its highest.
    pub fn effort(&self, asked: &str) -> Option<&str> {
        let mut higher = EFFORTS.into_iter().skip_while(|&effort| effort != asked).peekable();
        higher.peek()?;
        higher.find(|effort| self.efforts.contains(effort)).or(self.efforts.last().copied())
    }
}
