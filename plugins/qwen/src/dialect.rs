//! How Qwen models converse.

use hearth_plugin::{Dialect, Encoding, Header, Sampling, Words};

/// The dialect of a file. Its template tells JSON calls (Qwen3) from tagged ones (Qwen3-Coder, Qwen3.5).
pub fn dialect(header: &Header) -> Dialect {
    let words = match header.tokenizer("ggml.pre") {
        "qwen2" | "deepseek-r1-qwen" => Some(Words::customary(r"\p{L}", 1)),
        "qwen35" => Some(Words::customary(r"\p{L}\p{M}", 1)),
        _ => None,
    };
    let customary = Dialect::customary(header);
    let (temperature, top_p) = if customary.thinking.is_some() { (0.6, 0.95) } else { (0.7, 0.8) };
    Dialect {
        encoding: words.map(Encoding::Bytes),
        stop_tokens: ["<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
            .map(String::from)
            .into(),
        sampling: Sampling {
            temperature: Some(temperature),
            top_k: Some(20),
            top_p: Some(top_p),
            ..Sampling::default()
        },
        ..customary
    }
}
