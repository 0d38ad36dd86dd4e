//! How Llama, Granite and the many models that borrow their architecture converse.

use hearth_plugin::{CallForm, Calls, Dialect, Encoding, Header, Thinking, Words};

const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const STOP_TOKENS: [&str; 7] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"];

/// The dialect of a file. The architecture says nothing about it: the tokenizer's keys and the template do.
pub fn dialect(header: &Header) -> Dialect {
    let split = |patterns: &[&str]| Words { patterns: patterns.iter().map(|&p| p.into()).collect(), whole: false };
    let (encoding, add_bos) = match (header.tokenizer("ggml.model"), header.tokenizer("ggml.pre")) {
        ("llama", _) => (Some(Encoding::Scores), true),
        ("gpt2", "llama3" | "llama-v3" | "llama-bpe" | "falcon3") => {
            (Some(Encoding::Bytes(Words { whole: true, ..Words::customary(r"\p{L}", 3) })), true)
        }
        ("gpt2", "dbrx" | "smaug-bpe") => (Some(Encoding::Bytes(Words::customary(r"\p{L}", 3))), false),
        ("gpt2", "qwen2") => (Some(Encoding::Bytes(Words::customary(r"\p{L}", 1))), false),
        ("gpt2", "refact" | "starcoder" | "smollm") => (Some(Encoding::Bytes(split(&[r"\p{N}", GPT2_WORDS]))), false),
        ("gpt2", "gpt-2") => (Some(Encoding::Bytes(split(&[GPT2_WORDS]))), false),
        _ => (None, false),
    };
    let mut dialect =
        Dialect { encoding, add_bos, stop_tokens: STOP_TOKENS.map(String::from).into(), ..Dialect::customary(header) };

    let template = header.chat_template();
    if template.contains("<|tool_call|>") {
        // Granite 3: one JSON list. The small models often leave the bars out of the marker.
        let variants = vec!["<tool_call>".into()];
        dialect.calls = Some(Calls { open: "<|tool_call|>".into(), variants, shared: true, ..Calls::default() });
    } else if dialect.calls.is_none() && template.contains("ipython") {
        // Llama 3: the answer is one bare JSON object.
        dialect.calls = Some(Calls { form: CallForm::Json { arguments: "parameters".into() }, ..Calls::default() });
    }
    if template.contains("<response></response>") {
        // Granite 3.3.
        dialect.thinking = Some(Thinking {
            open: "<think>".into(),
            close: "</think>".into(),
            switch: Some("thinking".into()),
            answer: Some(["<response>".into(), "</response>".into()]),
            ..Thinking::default()
        });
    }
    dialect
}
