//! Turns a conversation into the messages and tools that a template takes, making up for what it cannot render.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};

use hearth_plugin::{CallForm, Calls};
use serde_json::{Value, json};

use super::jinja::spaced;
use super::shield::veil;
use super::{Prompter, definition};
use crate::{Call, Message, Role, Tool};

/// Builds the list of messages. All text in it is shielded.
pub struct History<'a> {
    prompter: &'a Prompter,
    tools: &'a [Tool],
    /// The tools that no message has referred to yet. Each is shown once, so references cannot inflate a prompt.
    unshown: HashMap<&'a str, &'a Tool>,
    turns: Vec<Turn>,
    /// The number and the tool of each unanswered call, by the client's id. Such ids vary, so they stay out of the
    /// prompt. Where they repeat, results are taken in order.
    calls: HashMap<&'a str, VecDeque<(usize, &'a str)>>,
    call_count: usize,
}

struct Turn {
    role: Role,
    text: String,
    /// Further fields of the template's message.
    fields: Value,
}

impl<'a> History<'a> {
    /// The template's `messages`. With `preserve`, they show the reasoning of earlier turns too.
    pub fn arrange(prompter: &'a Prompter, messages: &[&'a Message], tools: &'a [Tool], preserve: bool) -> Value {
        let unshown = tools.iter().map(|tool| (&*tool.name, tool)).collect();
        let mut history = Self { prompter, tools, unshown, turns: Vec::new(), calls: HashMap::new(), call_count: 0 };
        let head = messages.iter().take_while(|message| message.role == Role::System).count();
        let mut system: Vec<String> = messages[..head].iter().map(|message| history.text(message)).collect();
        system.extend(history.teach_tools());
        if !system.is_empty() {
            let role = if prompter.habits.system { Role::System } else { Role::User };
            history.push(role, system.join("\n\n"), json!({}));
        }
        let last_query = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        for (index, message) in messages.iter().enumerate().skip(head) {
            let habits = &prompter.habits;
            let text = history.text(message);
            match message.role {
                Role::System if habits.late_system => history.push(Role::System, text, json!({})),
                // Joined to what precedes it, it stays in place and does not pass for the user's next question.
                Role::System => history.join(text, &[Role::User, Role::Tool]),
                Role::User if habits.repeats => history.push(Role::User, text, json!({})),
                Role::User => history.join(text, &[Role::User]),
                Role::Assistant => {
                    let shown = if index < last_query { habits.earlier_thinking } else { habits.thinking };
                    history.assistant(message, text, preserve && !shown);
                }
                Role::Tool => history.result(message, text),
            }
        }
        history.turns.into_iter().map(Turn::into_message).collect()
    }

    fn push(&mut self, role: Role, text: String, fields: Value) {
        self.turns.push(Turn { role, text, fields });
    }

    /// Adds `text` to the last message if that has one of these roles, or else as the user's.
    fn join(&mut self, text: String, roles: &[Role]) {
        match self.turns.last_mut().filter(|last| roles.contains(&last.role)) {
            Some(last) => last.text.extend(["\n\n", &text]),
            None => self.push(Role::User, text, json!({})),
        }
    }

    /// A message's text, and the deferred tools that it refers to.
    fn text(&mut self, message: &Message) -> String {
        let mut text = Cow::from(&message.text);
        for name in &message.tool_references {
            let tool = self.unshown.remove(&**name);
            let line = tool.map_or_else(|| name.clone(), |tool| spaced(&definition(tool)));
            let separator = if text.is_empty() { "" } else { "\n" };
            text.to_mut().extend([separator, &line]);
        }
        self.prompter.shield.text(&text)
    }

    /// Instructions on the tools, for a template that has none.
    fn teach_tools(&self) -> Option<String> {
        let Prompter { habits, shield, calls, .. } = self.prompter;
        let offered = self.tools.iter().filter(|tool| !tool.deferred && !habits.tools);
        let lines: Vec<String> = offered.map(|tool| shield.text(&spaced(&definition(tool)))).collect();
        let example = write_calls(calls, &[("NAME".into(), json!({"PARAMETER": "VALUE"}))]);
        (!lines.is_empty())
            .then(|| format!("You can call these tools:\n{}\n\nTo call one, write:\n{example}", lines.join("\n")))
    }

    /// With `inline`, the reasoning goes into the text, where the template cannot drop it.
    fn assistant(&mut self, message: &'a Message, mut text: String, inline: bool) {
        let Prompter { habits, shield, calls: syntax, thinking: markers, .. } = self.prompter;
        let mut fields = json!({});
        if let Some(thinking) = message.thinking.as_deref().map(|thinking| shield.text(thinking)) {
            // Reasoning that is a message of its own cannot stand within another.
            fields = match markers.as_ref().filter(|markers| inline && markers.headers.is_empty()) {
                Some(markers) => {
                    text = [&veil(&markers.open), thinking.trim(), &veil(&markers.close), &text].concat();
                    json!({"reasoning_content": ""})
                }
                None if habits.calls && !habits.preamble && !message.calls.is_empty() && !text.is_empty() => {
                    text = [thinking, text].join("\n\n");
                    json!({})
                }
                // Templates know it by one name or the other.
                None => json!({"reasoning_content": thinking, "thinking": thinking}),
            };
        }
        let first = self.call_count;
        for call in &message.calls {
            self.calls.entry(&call.id).or_default().push_back((self.call_count, &call.name));
            self.call_count += 1;
        }
        let calls = message.calls.iter().map(|call| (shield.text(&call.name), shield.json(&arguments(call))));
        let calls: Vec<_> = calls.collect();
        if calls.is_empty() {
            return self.push(Role::Assistant, text, fields);
        }
        if !habits.calls {
            let separator = if text.is_empty() { "" } else { &syntax.separator };
            return self.push(Role::Assistant, text + separator + &write_calls(syntax, &calls), fields);
        }
        let entry = |(number, (name, arguments))| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"id": id(number), "type": "function", "function": function})
        };
        let entries: Vec<Value> = (first..).zip(calls).map(entry).collect();
        for group in entries.chunks(if habits.parallel { entries.len() } else { 1 }) {
            fields["tool_calls"] = group.into();
            self.push(Role::Assistant, std::mem::take(&mut text), std::mem::replace(&mut fields, json!({})));
        }
    }

    fn result(&mut self, message: &Message, text: String) {
        if !self.prompter.habits.results {
            return self.join(format!("<tool_response>\n{text}\n</tool_response>"), &[Role::User]);
        }
        let call = self.calls.get_mut(message.call_id.as_deref().unwrap_or_default()).and_then(VecDeque::pop_front);
        let (number, name) = call.unwrap_or((self.call_count.saturating_sub(1), ""));
        self.push(Role::Tool, text, json!({"tool_call_id": id(number), "name": self.prompter.shield.text(name)}));
    }
}

impl Turn {
    fn into_message(mut self) -> Value {
        self.fields["role"] = Value::from(match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        });
        self.fields["content"] = self.text.into();
        self.fields
    }
}

/// Some templates insist on ids of nine letters or digits.
fn id(number: usize) -> String {
    format!("{number:09}")
}

/// Templates need an object. Clients send back broken JSON as they got it, and the model should see its mistake.
fn arguments(call: &Call) -> Value {
    match serde_json::from_str(&call.arguments) {
        Ok(Value::Object(arguments)) => arguments.into(),
        _ if call.arguments.trim().is_empty() => json!({}),
        _ => json!({"invalid_json": call.arguments}),
    }
}

/// Writes calls, each a name and an object, as the model would.
fn write_calls(syntax: &Calls, calls: &[(String, Value)]) -> String {
    let write = |(name, arguments): &(String, Value)| match &syntax.form {
        CallForm::Json { arguments: key } => spaced(&json!({"name": name, key: arguments})),
        CallForm::Named { name_open, name_close, .. } => format!("{name_open}{name}{name_close}{}", spaced(arguments)),
        CallForm::Python => {
            let arguments = arguments.as_object().into_iter().flatten();
            let arguments = Vec::from_iter(arguments.map(|(key, value)| format!("{key}={}", spaced(value))));
            format!("{name}({})", arguments.join(", "))
        }
        CallForm::Tagged(tags) => {
            let argument = |(key, value): (&String, &Value)| {
                let (close, value) = match value {
                    Value::String(text) => (&tags.key_close, text.clone()),
                    other => (tags.json_key_close.as_ref().unwrap_or(&tags.key_close), spaced(other)),
                };
                format!("{}{key}{close}{value}{}", tags.key_open, tags.value_close)
            };
            let arguments: String = arguments.as_object().into_iter().flatten().map(argument).collect();
            format!("{}{name}{}{arguments}{}", tags.call_open, tags.name_close, tags.call_close)
        }
    };
    let calls: Vec<String> = calls.iter().map(write).collect();
    let Calls { open, close, separator, .. } = syntax;
    match (syntax.shared, &syntax.form) {
        (true, CallForm::Json { .. } | CallForm::Python) => format!("{open}[{}]{close}", calls.join(", ")),
        (true, _) => format!("{open}{}{close}", calls.concat()),
        (false, _) => format!("{open}{}{close}", calls.join(&format!("{close}{separator}{open}"))),
    }
}
