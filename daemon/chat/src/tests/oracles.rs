//! Comparisons with llama.cpp and transformers, on published vocabularies and templates. To run them:
//!
//! ```text
//! LLAMA_CPP=<checkout> LLAMA_TOKENIZE=<binary> PYTHON=<with transformers> \
//!     GGUFS=<folder, optional> TEMPLATES=<folder, optional> cargo test -p hearth-chat oracles -- --ignored --nocapture
//! ```

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hearth_models::Gguf;
use serde_json::{Value, json};

use super::*;
use crate::Call;
use crate::tokenizer::Tokenizer;

const VOCABULARIES: [&str; 8] =
    ["qwen2", "qwen35", "llama-bpe", "llama-spm", "refact", "starcoder", "gpt-2", "gemma-4"];
const TEMPLATES: [&str; 17] = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen-QwQ-32B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "GLM-4.7-Flash",
    "deepseek-ai-DeepSeek-V4",
    "google-gemma-4-31B-it",
    "LFM2.5-8B-A1B",
    "openai-gpt-oss-120b",
];

fn setting(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| panic!("{name} is not set")).into()
}

/// The files of one kind in the folder that a setting names.
fn files(setting: &str, kind: &str) -> impl Iterator<Item = PathBuf> {
    let files = std::env::var_os(setting).into_iter().flat_map(|folder| Path::new(&folder).read_dir().unwrap());
    files.map(|file| file.unwrap().path()).filter(move |path| path.extension().is_some_and(|end| end == kind))
}

fn dialect(header: &Header) -> Dialect {
    match (header.tokenizer("ggml.model"), header.tokenizer("ggml.pre")) {
        ("gemma4", _) => gemma::dialect(header),
        (_, "flint") => flint::dialect(header),
        (_, "gpt-4o") => gpt_oss::dialect(header),
        (_, "lfm2") => lfm::dialect(header),
        (_, "qwen2" | "qwen35") => qwen::dialect(header),
        _ => llama::dialect(header),
    }
}

/// Runs a program that reads `input` and prints JSON.
fn ask(command: &mut Command, input: &str) -> Value {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs llama.cpp"]
fn ids_equal_those_of_llama_cpp() {
    let models = setting("LLAMA_CPP").join("models");
    let theirs = std::fs::read_to_string(models.join("ggml-vocab-qwen2.gguf.inp")).unwrap();
    let odd = super::tokenizer::odd_text(&mut fastrand::Rng::with_seed(5), 20_000);
    let text =
        [&theirs, include_str!("parse.rs"), include_str!("../tokenizer/merge.rs"), &odd, "<s> a<s>b <|im_end|> c"]
            .concat();
    for path in VOCABULARIES
        .map(|name| models.join(format!("ggml-vocab-{name}.gguf")))
        .into_iter()
        .chain(files("GGUFS", "gguf"))
    {
        let gguf = Gguf::open(&path).unwrap();
        let tokenizer = Tokenizer::new(gguf.header(), &dialect(gguf.header())).unwrap();
        let ours = tokenizer.begin(tokenizer.encode(&text).unwrap());
        let mut command = Command::new(setting("LLAMA_TOKENIZE"));
        command.args(["--stdin", "--ids", "--no-escape", "--log-disable", "-m"]).arg(&path);
        let theirs: Vec<u32> = serde_json::from_value(ask(&mut command, &text)).unwrap();
        let same = ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let from_there = |tokens: &[u32]| {
            tokens
                .iter()
                .skip(same.saturating_sub(2))
                .take(8)
                .map(|&id| (id, tokenizer.decode(&[id])))
                .collect::<Vec<_>>()
        };
        assert_eq!(from_there(&ours), from_there(&theirs), "{path:?} at token {same}");
        println!("{path:?}: {same} tokens equal");
    }
}

/// Conversations as transformers takes them.
fn conversations() -> Vec<Value> {
    let message = |role, text| json!({"role": role, "content": text});
    let (system, user) = (message("system", "Be brief."), message("user", "What is in <b>é & 'x'</b>?\n"));
    let thought = json!({"role": "assistant", "content": "Nothing.", "reasoning_content": "Let me see.", "thinking": "Let me see."});
    let function =
        |tool: &Tool| json!({"name": tool.name, "description": "Does <it> & é.", "parameters": tool.parameters});
    let tools: Value = tools().iter().map(|tool| json!({"type": "function", "function": function(tool)})).collect();
    let arguments =
        json!({"command": "ls \"a\" && <b>\né", "timeout": 5, "quiet": true, "tags": ["a", "b"], "note": null});
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "run", "arguments": arguments}});
    let calling = |calls| json!({"role": "assistant", "content": "", "reasoning_content": "I need a tool.", "thinking": "I need a tool.", "tool_calls": calls});
    let result = |id| json!({"role": "tool", "content": "a.txt\n\"b\"", "tool_call_id": id, "name": "run"});
    let (first, second) = ("000000000", "000000001");
    let (one, two) = (calling(json!([call(first)])), calling(json!([call(first), call(second)])));
    vec![
        json!({"messages": [user]}),
        json!({"messages": [system, user, thought, user]}),
        json!({"messages": [user], "enable_thinking": true, "thinking": true}),
        json!({"messages": [user], "enable_thinking": false, "thinking": false}),
        json!({"messages": [user], "reasoning_effort": "low"}),
        json!({"messages": [user], "reasoning_effort": "high"}),
        json!({"messages": [user], "tools": tools}),
        json!({"messages": [system, user, one, result(first)], "tools": tools}),
        json!({"messages": [user, two, result(first), result(second), thought, user], "tools": tools}),
    ]
}

fn to_chat(conversation: &Value) -> Chat {
    let text = |value: &Value| value.as_str().map(String::from);
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default().into_iter();
    let call = |call: Value| Call {
        id: text(&call["id"]).unwrap(),
        name: text(&call["function"]["name"]).unwrap(),
        arguments: call["function"]["arguments"].to_string(),
    };
    let message = |message: Value| Message {
        role: [Role::System, Role::User, Role::Assistant, Role::Tool]
            .into_iter()
            .find(|role| message["role"] == format!("{role:?}").to_lowercase())
            .unwrap(),
        text: text(&message["content"]).unwrap(),
        thinking: text(&message["reasoning_content"]),
        calls: list(&message["tool_calls"]).map(call).collect(),
        call_id: text(&message["tool_call_id"]),
        ..Message::default()
    };
    let tool = |tool: Value| Tool {
        name: text(&tool["function"]["name"]).unwrap(),
        description: text(&tool["function"]["description"]).unwrap(),
        parameters: tool["function"]["parameters"].clone(),
        ..Tool::default()
    };
    Chat {
        messages: list(&conversation["messages"]).map(message).collect(),
        tools: list(&conversation["tools"]).map(tool).collect(),
        thinking: crate::Thinking {
            enabled: conversation["enable_thinking"].as_bool(),
            effort: text(&conversation["reasoning_effort"]),
            budget: None,
        },
        ..Chat::default()
    }
}

#[test]
#[ignore = "needs llama.cpp's copies of the templates, and transformers"]
fn prompts_equal_those_of_transformers() {
    let folder = setting("LLAMA_CPP").join("models/templates");
    let name = |path: &Path| path.file_stem().unwrap().display().to_string();
    let paths =
        TEMPLATES.map(|name| folder.join(format!("{name}.jinja"))).into_iter().chain(files("TEMPLATES", "jinja"));
    let published = paths.map(|path| (name(&path), std::fs::read_to_string(path).unwrap()));
    let in_files =
        files("GGUFS", "gguf").map(|path| (name(&path), Gguf::open(&path).unwrap().header().chat_template().into()));
    let (names, templates): (Vec<String>, Vec<String>) = published.chain(in_files).unzip();
    let input = json!({"templates": templates, "conversations": conversations()}).to_string();
    let theirs = ask(Command::new(setting("PYTHON")).args(["-c", include_str!("render.py")]), &input);
    let mut differences = Vec::new();
    for (index, (name, template)) in names.iter().zip(&templates).enumerate() {
        let header = bytes_header(template);
        let named = |family| name.to_lowercase().replace('-', "").contains(family);
        let family = match () {
            () if named("flint") || named("glm") => flint::dialect,
            () if named("deepseek") => deepseek::dialect,
            () if named("gemma") => gemma::dialect,
            () if named("lfm") => lfm::dialect,
            () if named("gptoss") => gpt_oss::dialect,
            () => llama::dialect,
        };
        let dialect = Dialect { encoding: qwen::dialect(&header).encoding, add_bos: false, ..family(&header) };
        let closing = dialect.thinking.clone().unwrap_or_default().close;
        let model = Model { context: usize::MAX, ..Model::new(&header, dialect) };
        let mut verdicts = Vec::new();
        for (conversation, theirs) in conversations().iter().zip(theirs[index].as_array().unwrap()) {
            let chat = to_chat(conversation);
            let ours =
                model.prepare(request(chat.clone())).map(|ready| model.codec.tokenizer.decode(&ready.prompt.tokens));
            let (ours, theirs) = (ours.unwrap_or_else(|error| error.to_string()), theirs.as_str());
            let made_up_for = theirs.is_some_and(|theirs| {
                let lacks =
                    |needed: bool, word: &str| needed && theirs.matches(word).count() < ours.matches(word).count();
                lacks(!chat.tools.is_empty(), "Does <it>")
                    || lacks(chat.messages.iter().any(|message| !message.calls.is_empty()), "&& <b>")
                    || chat.thinking.enabled == Some(false) && ours == format!("{theirs}{closing}")
            });
            verdicts.push(match theirs {
                Some(theirs) if theirs == ours => "equal",
                None if !ours.starts_with("the model's chat template") => "refused by transformers alone",
                _ if made_up_for => "made up for",
                _ => {
                    differences.push(format!("{name}\n  ours: {ours:?}\ntheirs: {theirs:?}"));
                    "DIFFERENT"
                }
            });
        }
        println!("{name}: {}", verdicts.join(", "));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
