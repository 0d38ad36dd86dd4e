//! How Flint converses.

use hearth_plugin::{Calls, Dialect, Encoding, Header, Sampling, Thinking, Words};

/// The dialect of a file.
pub fn dialect(header: &Header) -> Dialect {
    let rest = format!(r"{}| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+", Words::cased());
    let han_and_kana = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+";
    let words = Words { patterns: vec![r"\p{N}{1,3}".into(), han_and_kana.into(), rest], whole: false };
    Dialect {
        encoding: (header.tokenizer("ggml.pre") == "flint").then_some(Encoding::Bytes(words)),
        add_bos: false,
        // A reply ends where another role begins.
        stop_tokens: ["<|end_of_text|>", "<|user|>", "<|observation|>", "<|developer|>"].map(String::from).into(),
        thinking: Some(Thinking { open: "<think>".into(), close: "</think>".into(), ..Thinking::default() }),
        calls: Some(Calls::key_value()),
        sampling: Sampling { temperature: Some(1.0), top_k: Some(20), top_p: Some(0.95), ..Sampling::default() },
    }
}
