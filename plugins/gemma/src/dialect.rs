//! How Gemma 4 converses.

use hearth_plugin::{CallForm, Calls, Dialect, Encoding, Header, Sampling, Thinking, Words};

/// The dialect of a file.
pub fn dialect(header: &Header) -> Dialect {
    let lines = Words { patterns: vec![r"[^\n]+|\n+".into()], whole: false };
    let form = CallForm::Named { name_open: "call:".into(), name_close: "".into(), quote: Some("<|\"|>".into()) };
    Dialect {
        encoding: (header.tokenizer("ggml.model") == "gemma4").then_some(Encoding::Characters(lines)),
        add_bos: true,
        // A tool's result belongs to the model's turn, so after its calls the model opens one.
        stop_tokens: ["<eos>", "<turn|>", "<|tool_response>"].map(String::from).into(),
        thinking: Some(Thinking {
            open: "<|channel>thought\n".into(),
            close: "<channel|>".into(),
            switch: Some("enable_thinking".into()),
            ..Thinking::default()
        }),
        calls: Some(Calls { open: "<|tool_call>".into(), close: "<tool_call|>".into(), form, ..Calls::default() }),
        sampling: Sampling::default(),
    }
}
