//! What models write, and what clients get of it.

use serde_json::{Value, json};

use super::*;
use crate::parse::{CallParser, Parser};
use crate::prompt::Start;

/// Parses `text` whole, by characters and in random pieces, which must all give the same.
fn parse(family: &str, start: Start, text: &str, cut: bool) -> Outcome {
    let thinking = qwen::dialect(&header([("chat_template", Meta::Text("</think>".into()))])).thinking;
    let (syntax, characters) = (syntax(family), text.chars().collect::<Vec<_>>());
    let mut random = fastrand::Rng::with_seed(1);
    let [whole, others @ ..] = [usize::MAX, 1, 3, 12].map(|longest| {
        let mut parser = Parser::new(thinking.clone(), Some(CallParser::new(syntax.clone(), tools())), start, false);
        let (mut events, mut rest) = (Vec::new(), &characters[..]);
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(random.usize(1..=longest).min(rest.len()));
            parser.push(&String::from_iter(piece), &mut events);
        }
        parser.finish(cut, &mut events);
        Outcome::of(events)
    });
    others.iter().for_each(|other| assert_eq!(*other, whole, "{text:?}"));
    whole
}

#[track_caller]
pub fn check(family: &str, written: &str, text: &str, calls: Value) {
    let outcome = parse(family, Start::Open, written, false);
    assert_eq!((&*outcome.text, outcome.calls()), (text, calls), "{written:?}");
}

fn tagged(arguments: &[(&str, &str)]) -> String {
    let arguments = arguments.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function=run>\n{}</function>\n</tool_call>", String::from_iter(arguments))
}

#[test]
fn thinking_is_separated() {
    for (start, written, thinking, text) in [
        (Start::Thinking, "Hm.\n\nSo a < b.\n</think>\n\n  x = 1\n", "Hm.\n\nSo a < b.", "  x = 1\n"),
        (Start::Open, "\n<think>\nHm.\n</think>\n\nWrite <think>.", "Hm.", "Write <think>."),
        (Start::Open, "<think>\n\n</think>\n\n", "", ""),
        (Start::Open, " <thin ice", "", " <thin ice"),
        (Start::Thinking, "Maybe a <tool_call> is due.</think>No.", "Maybe a <tool_call> is due.", "No."),
        (Start::Answer, "\n<think>", "", "\n<think>"),
    ] {
        let outcome = parse("qwen3.5", start, written, false);
        assert_eq!((&*outcome.thinking, &*outcome.text), (thinking, text), "{written:?}");
    }
}

#[test]
fn tagged_strings_pass_byte_for_byte() {
    let values = ["pwd && ls -la", "<a b=\"c\">\\n &amp; </a>", "\n  two\n\nlines \n", "", "42", "null", "é😀\t"];
    let markup = ["a\n</parameter> b", "<parameter=x>\n</function> </tool_call>", "</think><tool_call>"];
    for value in values.into_iter().chain(markup) {
        check("qwen3.5", &tagged(&[("command", value)]), "", json!([["run", {"command": value}]]));
    }
}

#[test]
fn tagged_values_follow_the_schema_in_any_order() {
    let written = tagged(&[("tags", "[\"a\"]"), ("quiet", "True"), ("timeout", " 5"), ("command", "7"), ("note", "8")]);
    let arguments = json!({"tags": ["a"], "quiet": true, "timeout": 5, "command": "7", "note": "8"});
    check("qwen3.5", &written, "", json!([["run", arguments]]));
    let written = tagged(&[("note", "null"), ("timeout", "soon"), ("new", "{\"a\": 1}")]);
    check("qwen3.5", &written, "", json!([["run", {"note": null, "timeout": "soon", "new": {"a": 1}}]]));
}

#[test]
fn a_call_may_begin_inside_the_thinking() {
    let written = format!("I will look.\n{}\n</think>\n", tagged(&[("command", "ls")]));
    let outcome = parse("qwen3.5", Start::Thinking, &written, false);
    assert_eq!((&*outcome.thinking, &*outcome.text), ("I will look.", ""));
    assert_eq!(outcome.calls(), json!([["run", {"command": "ls"}]]));
}

/// Two calls in each syntax.
pub const PARALLEL: [(&str, &str); 8] = [
    (
        "qwen3",
        "<tool_call>\n{\"name\": \"run\", \"arguments\": {\"command\": \"a}\\\"<\", \"timeout\": 5}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        "qwen3.5",
        "<tool_call>\n<function=run>\n<parameter=timeout>\n5\n</parameter>\n<parameter=command>\na}\"<\n</parameter>\n\
        </function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    (
        "granite",
        concat!(
            r#"<|tool_call|>[{"name": "run", "arguments": {"command": "a}\"<", "timeout": 5}}, "#,
            r#"{"name": "now", "arguments": {}}]"#
        ),
    ),
    (
        "glm",
        "<tool_call>run<arg_key>command</arg_key><arg_value>a}\"<</arg_value><arg_key>timeout</arg_key>\
        <arg_value>5</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    (
        "deepseek",
        "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"run\">\n\
        <｜DSML｜parameter name=\"command\" string=\"true\">a}\"<</｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"timeout\" string=\"false\">5</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
        <｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    (
        "gemma",
        "<|tool_call>call:run{command:<|\"|>a}\"<<|\"|>,timeout:5}<tool_call|><|tool_call>call:now{}<tool_call|>",
    ),
    ("lfm", r#"<|tool_call_start|>[run(command="a}\"<", timeout=5), now()]<|tool_call_end|>"#),
    (
        "llama",
        r#"{"name": "run", "parameters": {"command": "a}\"<", "timeout": 5}}; {"name": "now", "parameters": {}}"#,
    ),
];

pub fn both_calls() -> Value {
    json!([["run", {"command": "a}\"<", "timeout": 5}], ["now", {}]])
}

#[test]
fn every_syntax_gives_parallel_calls() {
    for (family, written) in PARALLEL {
        check(family, written, "", both_calls());
        if family != "llama" {
            check(family, &format!("One moment.\n\n{written}\n"), "One moment.", both_calls());
        }
    }
}

#[test]
fn slips_are_mended() {
    let ls = || json!([["run", {"command": "ls"}]]);
    for (family, written) in [
        ("qwen3", r#"<tool_call>{"arguments": {"command": "ls"}, "name": "run"}</tool_call>"#),
        ("qwen3", r#"<tool_call>{"name": "run", "arguments": "{\"command\": \"ls\"}"}</tool_call>"#),
        ("qwen3", r#"<tool_call>{"name": "run", "arguments": {"command": "ls"</tool_call>"#),
        ("qwen3", r#"<tool_call>{"name": "run", "arguments": {"command": "ls"}}}"#),
        ("qwen3.5", "<function=run>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>"),
        ("qwen3.5", "<tool_call><function=run><parameter=command>ls</function></tool_call>"),
        ("qwen3.5", "<tool_call>\n<function=run>\n<parameter=command>\nls\n</parameter>"),
        ("granite", "<|tool_call|>[\n  {\n    \"name\": \"run\",\n    \"arguments\": {\"command\": \"ls\"}\n  }\n]"),
        ("granite", r#"<tool_call>[{"name": "run", "arguments": {"command": "ls"}}]"#),
        ("llama", r#"{"type": "function", "name": "run", "parameters": {"command": "ls"}}"#),
    ] {
        check(family, written, "", ls());
    }
    let raw_line = "<tool_call>{\"name\": \"run\", \"arguments\": {\"command\": \"a\nb\"}}</tool_call>";
    check("qwen3", raw_line, "", json!([["run", {"command": "a\nb"}]]));
}

#[test]
fn what_is_no_call_stays_text() {
    for (family, text) in [
        ("qwen3", "Calls go in `<tool_call>` tags; a < b, {\"name\": \"run\"}.\n"),
        ("qwen3.5", "<function=other> is not on offer <tool"),
        ("llama", r#"{"name": "Ada", "parameters": {}} is a person"#),
        ("llama", r#"[{"a": 1}, 2] {"unclosed": "#),
        ("llama", r#"Try {"name": "run", "parameters": {}}"#),
    ] {
        check(family, text, text, json!([]));
    }
    check("qwen3", "<tool_call>I cannot.</tool_call>", "I cannot.", json!([]));
}

#[test]
fn a_reply_that_is_cut_short_shows_no_markup_and_no_false_call() {
    for (family, written) in &PARALLEL[..7] {
        let opener = syntax(family).open.trim().len();
        for (end, _) in written.char_indices().filter(|&(end, _)| end >= opener) {
            let outcome = parse(family, Start::Open, &written[..end], true);
            assert!(syntax(family).open.starts_with(outcome.text.trim()), "{:?}", outcome.text);
            let arguments = &outcome.calls()[0][1];
            assert!(!arguments.is_object() || *arguments == both_calls()[0][1], "{arguments}");
        }
    }
}

#[test]
fn any_jumble_of_markup_parses_the_same_however_it_is_cut() {
    let mut random = fastrand::Rng::with_seed(2);
    for (family, written) in PARALLEL {
        let mut parts: Vec<&str> = written.split_inclusive(['>', '{', '}', '"', '\n']).collect();
        parts.extend(["<think>", "</think>", " ", "\n", "é"]);
        for _ in 0..150 {
            let runs = (0..4).flat_map(|_| {
                parts.iter().skip(random.usize(..parts.len() * 2).saturating_sub(parts.len())).take(random.usize(..12))
            });
            let text: String = runs.copied().collect();
            parse(family, if random.bool() { Start::Open } else { Start::Thinking }, &text, random.bool());
        }
    }
}

#[test]
fn stop_strings_end_the_answer_but_not_the_thinking() {
    let model = Model::of_family("qwen3");
    let stopped = |stop: &[&str], script| {
        model.run(Request { stop: stop.iter().map(|&stop| stop.into()).collect(), ..request(hello()) }, script)
    };
    let outcome = stopped(&["END", "😀!"], "END?</think>é😀 EN 😀! more");
    assert_eq!((&*outcome.thinking, &*outcome.text), ("END?", "é😀 EN "));
    assert_eq!(*outcome.finish(), Finish::StopString("😀!".into()));
    assert_eq!(stopped(&["END"], "</think>the EN").text, "the EN");
}

#[test]
fn a_completion_is_plain_text_that_may_echo_its_prompt() {
    let request = Request { input: Input::Text("<|im_start|>é".into()), echo: true, ..Request::default() };
    let outcome = Model::of_family("qwen3").run(request, " <think>a</think><|begin|>");
    assert_eq!((&*outcome.text, outcome.finish()), ("<|im_start|>é <think>a</think>", &Finish::Stop));
}
