//! How LFM models converse.

use hearth_plugin::{CallForm, Calls, Dialect, Encoding, Header, Thinking, Words};

/// The dialect of a file.
pub fn dialect(header: &Header) -> Dialect {
    let words = Words { whole: true, ..Words::customary(r"\p{L}", 3) };
    let (open, close) = ("<|tool_call_start|>".into(), "<|tool_call_end|>".into());
    let thinking = Thinking { open: "<think>".into(), close: "</think>".into(), ..Thinking::default() };
    Dialect {
        encoding: (header.tokenizer("ggml.pre") == "lfm2").then_some(Encoding::Bytes(words)),
        add_bos: true,
        stop_tokens: ["<|im_end|>", "<|endoftext|>"].map(String::from).into(),
        thinking: header.chat_template().contains("think>").then_some(thinking),
        calls: Some(Calls { open, close, shared: true, form: CallForm::Python, ..Calls::default() }),
        ..Dialect::default()
    }
}
