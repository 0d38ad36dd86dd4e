//! How DeepSeek's models converse.

use hearth_plugin::{CallForm, Calls, Dialect, Encoding, Header, Sampling, Tags, Thinking, Words};

/// Digits in threes; runs of Han and kana; then words, punctuation and white space.
const WORDS: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

pub fn dialect(header: &Header) -> Dialect {
    let known = matches!(header.tokenizer("ggml.pre"), "joyai-llm" | "deepseek-v3");
    let tags = Tags {
        call_open: "<｜DSML｜invoke name=\"".into(),
        name_close: "\">\n".into(),
        key_open: "<｜DSML｜parameter name=\"".into(),
        key_close: "\" string=\"true\">".into(),
        json_key_close: Some("\" string=\"false\">".into()),
        value_close: "</｜DSML｜parameter>\n".into(),
        call_close: "</｜DSML｜invoke>\n".into(),
    };
    Dialect {
        encoding: known.then(|| Encoding::Bytes(Words { patterns: WORDS.map(String::from).into(), whole: false })),
        stop_tokens: vec!["<｜end▁of▁sentence｜>".into()],
        thinking: Some(Thinking {
            open: "<think>".into(),
            close: "</think>".into(),
            switch: Some("thinking".into()),
            ..Thinking::default()
        }),
        calls: Some(Calls {
            open: "<｜DSML｜tool_calls>\n".into(),
            close: "</｜DSML｜tool_calls>".into(),
            separator: "\n\n".into(),
            shared: true,
            form: CallForm::Tagged(tags),
            ..Calls::default()
        }),
        sampling: Sampling { temperature: Some(1.0), top_p: Some(1.0), ..Sampling::default() },
        ..Dialect::default()
    }
}
