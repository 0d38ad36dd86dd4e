//! The dialects that are furthest from the customary one: Python's calls, and replies made of several messages.

use super::parse::check;
use super::*;
use crate::{Format, Thinking, ToolChoice};

const THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
const CALL: &str = r#"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"command": "ls"}<|call|>"#;

fn harmony() -> Model {
    let mut header = bytes_header("{{ messages[0].content }}<|start|>assistant");
    let end = 256 + MERGES.len() + CONTROL.iter().position(|&token| token == "<|end|>").unwrap();
    header.metadata.insert("tokenizer.ggml.eot_token_id".into(), Meta::Int(end as i128));
    Model::new(&header, Dialect { encoding: qwen::dialect(&header).encoding, ..gpt_oss::dialect(&header) })
}

fn offering(tool_choice: ToolChoice) -> Request {
    request(Chat { tools: tools(), tool_choice, ..hello() })
}

#[test]
fn python_arguments_become_json() {
    for (written, arguments) in [
        ("quiet=True, note=None, timeout=-1e+2,", json!({"quiet": true, "note": null, "timeout": -1e2})),
        ("tags=['a', ('b',)], at={'x': [False]}", json!({"tags": ["a", ["b"]], "at": {"x": [false]}})),
        (r"command='\'\n\u00e9 \d\u'", json!({"command": "'\né \\d\\u"})),
        (
            "command='echo 'a', \"b\"\nf('c') it's', timeout=5",
            json!({"command": "echo 'a', \"b\"\nf('c') it's", "timeout": 5}),
        ),
    ] {
        check("lfm", &format!("<|tool_call_start|>[run({written})]<|tool_call_end|>"), "", json!([["run", arguments]]));
    }
    check("lfm", "<|tool_call_start|>run(command='ls'", "", json!([["run", {"command": "ls"}]]));
}

#[test]
fn messages_on_channels_become_thinking_text_and_calls() {
    let (model, ls) = (harmony(), json!([["run", {"command": "ls"}]]));
    let recipient_first = r#" to=functions.run<|channel|>commentary json<|message|>{"command": "ls"}<|call|>"#;
    let announced = format!("<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant{CALL}");
    for (script, text, calls) in [
        ("<|channel|>final<|message|>Set to=1.", "Set to=1.", &json!([])),
        (CALL, "", &ls),
        (recipient_first, "", &ls),
        (&announced, "One moment.", &ls),
    ] {
        for (lead, thinking) in [(THOUGHT, "Hm."), ("", "")] {
            let outcome = model.run(offering(ToolChoice::Auto), &format!("{lead}{script}"));
            assert_eq!((&*outcome.thinking, &*outcome.text, &outcome.calls()), (thinking, text, calls), "{script}");
        }
    }
}

#[test]
fn messages_on_channels_can_be_steered() {
    let (model, answer) = (harmony(), format!("{THOUGHT}<|channel|>final<|message|>{{}}"));
    for request in [Request { format: Format::Json, ..request(hello()) }, offering(ToolChoice::None)] {
        let outcome = model.run(request, &answer);
        assert_eq!((&*outcome.thinking, &*outcome.text), ("Hm.", "{}"));
    }
    let outcome = model.run(offering(ToolChoice::Named("now".into())), &answer);
    assert_eq!((&*outcome.text, outcome.calls()), ("", json!([["now", {}]])));

    let brief = Chat { thinking: Thinking { budget: Some(2), ..Thinking::default() }, ..hello() };
    // The closing takes the place of 11 tokens.
    let outcome =
        model.run(request(brief), "<|channel|>analysis<|message|>12...........<|channel|>final<|message|>So.");
    assert_eq!((&*outcome.thinking, &*outcome.text), ("12", "So."));
    assert!(model.render(Chat { prefill: Some("So".into()), ..hello() }).ends_with("<|channel|>final<|message|>So"));
}
