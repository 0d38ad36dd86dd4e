//! A small vocabulary, the dialects, and a stand-in for the engine that tries to write a script.

mod dialects;
mod grammars;
mod guide;
mod oracles;
mod parse;
mod prompt;
mod template;
mod tokenizer;

#[path = "../../../../plugins/deepseek/src/dialect.rs"]
mod deepseek;
#[path = "../../../../plugins/flint/src/dialect.rs"]
mod flint;
#[path = "../../../../plugins/gemma/src/dialect.rs"]
mod gemma;
#[path = "../../../../plugins/gpt-oss/src/dialect.rs"]
mod gpt_oss;
#[path = "../../../../plugins/lfm/src/dialect.rs"]
mod lfm;
#[path = "../../../../plugins/llama/src/dialect.rs"]
mod llama;
#[path = "../../../../plugins/qwen/src/dialect.rs"]
mod qwen;

use std::sync::Arc;

use hearth_engine as engine;
use hearth_plugin::{Calls, Dialect, Header, Meta};
use serde_json::{Value, json};

use crate::codec::Codec;
use crate::prepare::{Prepared, Preparer};
use crate::{Chat, Event, Finish, Input, Message, ModelSettings, Request, Result, Role, Tool, Usage};

const TEMPLATE: &str = include_str!("template.jinja");
const CONTROL: [&str; 11] = [
    "<|im_end|>",
    "<|im_start|>",
    "<|begin|>",
    "<|tool_call|>",
    "｜DSML｜",
    "<|\"|>",
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
];
const ADDED: [&str; 9] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<td>",
];
const MERGES: [&str; 7] = ["h e", "l l", "he ll", "Ġ Ġ", "Ċ Ċ", "> Ċ", "\" }"];

fn texts<T: ToString>(items: impl IntoIterator<Item = T>) -> Meta {
    Meta::List(items.into_iter().map(|item| Meta::Text(item.to_string())).collect())
}

fn header<const N: usize>(keys: [(&str, Meta); N]) -> Header {
    Header { metadata: keys.map(|(key, value)| (format!("tokenizer.{key}"), value)).into(), ..Header::default() }
}

/// A byte-level vocabulary: the 256 bytes, then the merges, the control tokens and the added tokens.
fn bytes_header(template: &str) -> Header {
    let printable = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..);
    let mut hidden = 256..;
    let alphabet = (0..256).map(|byte| Some(byte).filter(printable).or_else(|| hidden.next()).unwrap());
    let tokens = alphabet.map(|code| char::from_u32(code).unwrap().to_string());
    let tokens = tokens
        .chain(MERGES.map(|merge| merge.replace(' ', "")))
        .chain(CONTROL.into_iter().chain(ADDED).map(String::from));
    let plain = 256 + MERGES.len();
    let types = [vec![1; plain], vec![3; CONTROL.len()], vec![4; ADDED.len()]].concat();
    header([
        ("ggml.pre", Meta::Text("qwen2".into())),
        ("ggml.tokens", texts(tokens)),
        ("ggml.token_type", Meta::List(types.into_iter().map(Meta::Int).collect())),
        ("ggml.merges", texts(MERGES)),
        ("ggml.eos_token_id", Meta::Int(plain as i128)),
        ("ggml.bos_token_id", Meta::Int(plain as i128 + 2)),
        ("chat_template", Meta::Text(template.into())),
    ])
}

/// The ways of writing calls, by the family that has each.
fn syntax(family: &str) -> Calls {
    let of_llama = |template| llama::dialect(&bytes_header(template)).calls.unwrap();
    match family {
        "qwen3" => of_llama("<tool_call>"),
        "qwen3.5" => of_llama("<tool_call><function="),
        "granite" => of_llama("<|tool_call|>"),
        "llama" => of_llama("ipython"),
        "glm" => flint::dialect(&Header::default()).calls.unwrap(),
        "lfm" => lfm::dialect(&Header::default()).calls.unwrap(),
        "deepseek" => deepseek::dialect(&Header::default()).calls.unwrap(),
        _ => gemma::dialect(&Header::default()).calls.unwrap(),
    }
}

fn tools() -> Vec<Tool> {
    let tool = |name: &str, parameters| Tool { name: name.into(), parameters, ..Tool::default() };
    let properties = json!({
        "command": {"type": "string"},
        "timeout": {"type": "integer", "minimum": 0, "maximum": 99},
        "quiet": {"type": "boolean"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["command"],
        "additionalProperties": false, "$defs": {"tag": {"enum": ["a", "b"]}}});
    vec![tool("run", schema), tool("now", json!({"type": "object", "properties": {}, "additionalProperties": false}))]
}

fn chat(messages: &[(Role, &str)]) -> Chat {
    Chat { messages: messages.iter().map(|&(role, text)| Message::new(role, text)).collect(), ..Chat::default() }
}

fn hello() -> Chat {
    chat(&[(Role::User, "hello")])
}

fn request(chat: Chat) -> Request {
    Request { input: Input::Chat(chat), ..Request::default() }
}

/// A reply's events, joined.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    thinking: String,
    text: String,
    calls: Vec<(String, String)>,
    end: Option<(Finish, Usage)>,
}

impl Outcome {
    fn of(events: impl IntoIterator<Item = Event>) -> Self {
        let mut outcome = Self::default();
        for event in events {
            assert!(outcome.end.is_none(), "{event:?} follows the end");
            match event {
                Event::Thinking(text) | Event::Text(text) | Event::Arguments(text) if text.is_empty() => {
                    panic!("empty")
                }
                Event::Thinking(text) => outcome.thinking += &text,
                Event::Text(text) => outcome.text += &text,
                Event::Call { name } => outcome.calls.push((name, String::new())),
                Event::Arguments(text) => outcome.calls.last_mut().unwrap().1 += &text,
                Event::Done { finish, usage } => outcome.end = Some((finish, usage)),
                Event::Progress { .. } | Event::Logprobs(_) => {}
            }
        }
        outcome
    }

    /// The calls as `[[name, arguments], …]`. Arguments that are not JSON stay text.
    fn calls(&self) -> Value {
        let call = |(name, text): &(String, String)| json!([name, serde_json::from_str(text).unwrap_or(json!(text))]);
        self.calls.iter().map(call).collect()
    }

    fn finish(&self) -> &Finish {
        &self.end.as_ref().unwrap().0
    }
}

struct Model {
    codec: Arc<Codec>,
    settings: ModelSettings,
    context: usize,
}

impl Model {
    fn new(header: &Header, dialect: Dialect) -> Self {
        let codec = Arc::new(Codec::new(header, header.chat_template(), dialect).unwrap());
        Self { codec, settings: ModelSettings::default(), context: 4096 }
    }

    fn with_template(template: &str) -> Self {
        let header = bytes_header(template);
        Self::new(&header, qwen::dialect(&header))
    }

    fn of_family(family: &str) -> Self {
        let header = bytes_header(TEMPLATE);
        Self::new(&header, Dialect { calls: Some(syntax(family)), ..qwen::dialect(&header) })
    }

    fn prepare(&self, request: Request) -> Result<Prepared> {
        Preparer { codec: &self.codec, settings: &self.settings, context: self.context }.prepare(request)
    }

    fn render(&self, chat: Chat) -> String {
        self.codec.tokenizer.decode(&self.prepare(request(chat)).unwrap().prompt.tokens)
    }

    fn refusal(&self, request: Request) -> String {
        self.prepare(request).err().expect("a refusal").to_string()
    }

    /// Writes `script` and stops. Where the script is barred it takes a random token that is not, and goes on.
    fn run(&self, request: Request, script: &str) -> Outcome {
        let mut random = fastrand::Rng::with_seed(request.seed.unwrap_or(0));
        let Prepared { max_tokens, stop_tokens, sampling, mut constraint, mut reader, .. } =
            self.prepare(request).unwrap();
        let tokenizer = &self.codec.tokenizer;
        let mut script = tokenizer.encode(script).unwrap().into_iter();
        let (mut finish, mut written) = (engine::Finish::Length, 0);
        reader.read(engine::Event::Started { cached: 0 }).unwrap();
        while written < max_tokens && !reader.done {
            let mask = constraint.as_mut().and_then(|constraint| constraint.allowed().unwrap());
            let allowed = |&id: &u32| {
                let banned = sampling.logit_bias.contains(&(id, f32::NEG_INFINITY));
                !banned && mask.is_none_or(|mask| mask[id as usize / 32] >> (id % 32) & 1 == 1)
            };
            let wish = script.next().unwrap_or(tokenizer.stops[0]);
            let id = Some(wish).filter(allowed).unwrap_or_else(|| {
                let choices: Vec<u32> = (0..tokenizer.vocabulary.len() as u32).filter(allowed).collect();
                choices[random.usize(..choices.len())]
            });
            written += 1;
            if stop_tokens.contains(&id) {
                finish = engine::Finish::Stop(id);
                break;
            }
            constraint.iter_mut().for_each(|constraint| constraint.accept(id).unwrap());
            reader.read(engine::Event::Token(engine::Token { id, logprobs: None })).unwrap();
        }
        reader.read(engine::Event::Finished(finish, engine::Usage { written, ..Default::default() })).unwrap();
        Outcome::of(reader.events)
    }
}
