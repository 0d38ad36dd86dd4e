//! `POST /v1/responses`, without stored state: each request brings its whole history.

mod input;
mod output;
mod tools;

use axum::extract::State;
use axum::response::Response;
use hearth_chat::{Input, Message, Role, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Api;
use crate::body::Body;
use crate::content::{Definition, List, nullable};
use crate::error::{ApiError, Result};
use crate::options::Options;

/// Starts our `encrypted_content`, which is the reasoning itself: some clients send back nothing else of it. What
/// another server wrote there lacks the mark, and is ignored.
const REASONING_MARK: &str = "hearth.v1:";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    instructions: Option<String>,
    input: List<input::Item>,
    #[serde(deserialize_with = "nullable")]
    tools: Vec<Definition>,
    #[serde(deserialize_with = "nullable")]
    include: Vec<String>,
    reasoning: Value,
    previous_response_id: Option<String>,
    conversation: Value,
}

/// The request's fields that a response must repeat.
#[derive(Deserialize)]
struct Repeated {
    tools: Option<Value>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
}

pub async fn create(State(api): State<Api>, body: Body) -> Result<Response> {
    let (fields, mut options) = (body.parse::<Fields>()?, body.parse::<Options>()?);
    if fields.previous_response_id.is_some() || !fields.conversation.is_null() {
        return Err(stateless("`previous_response_id` and `conversation`"));
    }
    let mut toolbox = tools::Toolbox::default();
    toolbox.add(fields.tools, false);
    let mut messages = Vec::from_iter(fields.instructions.map(|text| Message::new(Role::System, text)));
    for item in fields.input.0 {
        item.add_to(&mut messages, &mut toolbox)?;
    }
    let mut chat = options.chat(messages, toolbox.tools)?;
    if let ToolChoice::Named(name) = &mut chat.tool_choice {
        *name = tools::flat_name(options.tool_choice["namespace"].as_str(), name);
    }
    let stream = options.stream == Some(true);
    let request = options.request(Input::Chat(chat))?;

    let repeated: Repeated = body.parse()?;
    let output = output::Output {
        repeated: json!({
            "tools": repeated.tools.unwrap_or(json!([])),
            "tool_choice": repeated.tool_choice.unwrap_or(json!("auto")),
            "parallel_tool_calls": repeated.parallel_tool_calls != Some(false),
            "max_output_tokens": request.max_tokens,
        }),
        targets: toolbox.targets,
        summary: fields.reasoning["summary"].as_str().is_some_and(|detail| detail != "none"),
        encrypted: fields.include.iter().any(|name| name == "reasoning.encrypted_content"),
        sequence: 0,
    };
    api.reply(request, stream, output).await
}

fn stateless(what: &str) -> ApiError {
    ApiError::invalid(format!("this server stores no responses, so {what} cannot work: send the whole history"))
}
