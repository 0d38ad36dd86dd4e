//! Harmony, in which gpt-oss converses: reasoning, answer and call are messages of their own, each on a channel.

use hearth_plugin::{CallForm, Calls, Dialect, Encoding, Header, Sampling, Thinking, Words};

const ANALYSIS: &str = "<|channel|>analysis<|message|>";
/// Ends one of the model's messages, and starts its next.
const NEXT: &str = "<|end|><|start|>assistant";

/// The dialect of a file.
pub fn dialect(header: &Header) -> Dialect {
    let rest = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let words = Words { patterns: vec![format!("{}|{rest}", Words::cased())], whole: false };
    let headers = [
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        ANALYSIS,
        NEXT,
    ];
    let headers = headers.map(String::from).into();
    Dialect {
        encoding: (header.tokenizer("ggml.pre") == "gpt-4o").then_some(Encoding::Bytes(words)),
        add_bos: false,
        stop_tokens: ["<|return|>", "<|call|>", "<|endoftext|>"].map(String::from).into(),
        thinking: Some(Thinking { open: ANALYSIS.into(), close: NEXT.into(), headers, ..Thinking::default() }),
        calls: Some(Calls {
            open: "<|channel|>commentary to=functions.".into(),
            // The recipient may also come before the channel.
            variants: ["<|channel|>analysis to=functions.", "to=functions."].map(String::from).into(),
            form: CallForm::Named {
                name_open: "".into(),
                name_close: " <|constrain|>json<|message|>".into(),
                quote: None,
            },
            ..Calls::default()
        }),
        sampling: Sampling::default(),
    }
}
