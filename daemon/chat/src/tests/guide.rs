//! Budgets, tool choice and enforced JSON.

use serde_json::{Value, json};

use super::parse::{PARALLEL, both_calls};
use super::*;
use crate::{Format, Thinking, ToolChoice};

fn schema(schema: Value, strict: bool, chat: Chat) -> Request {
    Request { format: Format::Schema { schema, strict }, ..request(chat) }
}

fn verdict() -> Value {
    let properties = json!({"ok": {"type": "boolean"}});
    json!({"type": "object", "properties": properties, "required": ["ok"], "additionalProperties": false})
}

fn choosing(tool_choice: ToolChoice) -> Chat {
    Chat { tools: tools(), tool_choice, ..hello() }
}

fn with_tool(parameters: Value, strict: bool, tool_choice: ToolChoice) -> Request {
    let parameters = json!({"type": "object", "properties": {"path": parameters}, "required": ["path"]});
    request(Chat {
        tools: vec![Tool { name: "f".into(), parameters, strict, ..Tool::default() }],
        tool_choice,
        ..hello()
    })
}

#[test]
fn thinking_ends_at_its_budget_and_leaves_room_for_the_answer() {
    let (model, script) = (Model::of_family("qwen3"), "x".repeat(3000));
    let thinking = Thinking { budget: Some(5), ..Thinking::default() };
    let outcome = model.run(request(Chat { thinking, ..hello() }), "12345..answer");
    assert_eq!((&*outcome.thinking, &*outcome.text), ("12345", "answer"));

    let outcome = model.run(Request { max_tokens: Some(2000), ..request(hello()) }, &script);
    assert_eq!((outcome.thinking.len(), outcome.text.len(), outcome.finish()), (1500, 498, &Finish::Length));
    assert_eq!(outcome.end.unwrap().1.thinking, 1502);
}

#[test]
fn a_model_without_a_switch_is_kept_from_thinking() {
    let off = || request(Chat { thinking: Thinking { enabled: Some(false), ..Thinking::default() }, ..hello() });
    let outcome = Model::with_template("{# </think> #}{{ messages[0].content }}").run(off(), "<think>..Title");
    assert_eq!((&*outcome.thinking, &*outcome.text), ("", "Title"));
    let opens = Model::with_template("{# </think> #}<think>{{ '\n' }}");
    assert_eq!(opens.codec.tokenizer.decode(&opens.prepare(off()).unwrap().prompt.tokens), "<think>\n\n</think>\n\n");
}

#[test]
fn the_schema_binds_the_answer_and_leaves_the_thinking_free() {
    let model = Model::of_family("qwen3");
    let mut opens_itself = hello();
    opens_itself.template_kwargs.insert("lets_model_open".into(), true.into());
    for (chat, script, thinking) in [
        (hello(), "Not {JSON}.\n</think>\n\n{\"ok\": true}", "Not {JSON}."),
        (opens_itself.clone(), "<think>\nNot {JSON}.\n</think>\n\n{\"ok\": true}", "Not {JSON}."),
        (opens_itself, "{\"ok\": true}", ""),
    ] {
        let outcome = model.run(schema(verdict(), true, chat), script);
        assert_eq!((&*outcome.thinking, &*outcome.text), (thinking, "{\"ok\": true}"));
    }
    for (seed, script) in (0..20).zip(["Hm.</think>Sure! Here it is", "I stop while thinking"].iter().cycle()) {
        let request = Request { seed: Some(seed), max_tokens: Some(400), ..schema(verdict(), true, hello()) };
        let answer: Value = serde_json::from_str(&model.run(request, script).text).unwrap();
        assert!(answer == json!({"ok": true}) || answer == json!({"ok": false}));
    }
}

#[test]
fn thinking_cannot_close_with_a_token_that_runs_on_against_the_schema() {
    let header = bytes_header("{{ messages[0].content }}<h");
    let markers = hearth_plugin::Thinking { open: "<h".into(), close: "/h".into(), ..Default::default() };
    let model = Model::new(&header, Dialect { thinking: Some(markers), ..qwen::dialect(&header) });
    // `he` is one token, which would close the thinking and start the answer with `e`.
    let outcome = model.run(schema(verdict(), true, hello()), "a/he b/h{\"ok\": true}");
    assert_eq!(outcome.text, "{\"ok\": true}");
}

#[test]
fn a_schema_goes_with_tools_and_with_a_prefill() {
    for (family, written) in &PARALLEL[..7] {
        let run =
            |script: &str| Model::of_family(family).run(schema(verdict(), true, choosing(ToolChoice::Auto)), script);
        assert_eq!(run(&format!("</think>\n\n{written}")).calls(), both_calls(), "{family}");
        assert_eq!(run("</think>{\"ok\":false}").text, "{\"ok\":false}");
    }
    let model = Model::of_family("qwen3");
    let prefilled = |prefill: &str| schema(verdict(), true, Chat { prefill: Some(prefill.into()), ..hello() });
    assert_eq!(model.run(prefilled("{\"ok\": t"), "").text.replace(char::is_whitespace, ""), "rue}");
    assert!(model.refusal(prefilled("Sure")).contains("prefill"));
    let quoting = Request { format: Format::Json, ..request(choosing(ToolChoice::Auto)) };
    let text = "{\"a\": \"<function=run>\"}";
    assert_eq!(Model::of_family("qwen3.5").run(quoting, &format!("</think>{text}")).text, text);
}

#[test]
fn a_forced_call_is_made_whatever_the_model_would_write() {
    for family in ["qwen3", "qwen3.5", "granite", "llama", "glm", "deepseek", "gemma", "lfm"] {
        let model = Model::of_family(family);
        let properties = json!({"mode": {"enum": ["r", "rw"]}, "n": {"type": "integer", "minimum": 1, "maximum": 3},
            "id": {"type": "string", "pattern": "^[a-c]+$", "maxLength": 3}, "flag": {"type": "boolean"}});
        let parameters =
            json!({"properties": properties, "required": ["n", "mode", "id"], "additionalProperties": false});
        for seed in 0..8 {
            let mut chat = choosing(ToolChoice::Named("open".into()));
            chat.tools.push(Tool {
                name: "open".into(),
                parameters: parameters.clone(),
                strict: true,
                ..Tool::default()
            });
            let outcome = model.run(Request { seed: Some(seed), ..request(chat) }, "No.</think>I would rather not.");
            let calls = outcome.calls();
            assert_eq!((&*outcome.text, outcome.finish(), outcome.calls.len()), ("", &Finish::Calls, 1), "{outcome:?}");
            let (name, arguments) = (&calls[0][0], &calls[0][1]);
            assert!(name == "open" && (1..=3).contains(&arguments["n"].as_i64().unwrap()), "{family}: {calls}");
            assert!(arguments["mode"] == "r" || arguments["mode"] == "rw", "{family}: {calls}");
            let id = arguments["id"].as_str().unwrap();
            assert!((1..=3).contains(&id.len()) && id.chars().all(|c| "abc".contains(c)), "{family}: {calls}");
        }
    }
}

#[test]
fn tool_choice_limits_the_calls() {
    let (model, script) = (Model::of_family("qwen3.5"), format!("</think>{}", PARALLEL[1].1));
    let calls = |chat| model.run(request(chat), &script).calls();
    assert_eq!(calls(choosing(ToolChoice::Required)), both_calls());
    assert_eq!(calls(Chat { single_call: true, ..choosing(ToolChoice::Auto) }), json!([both_calls()[0]]));
    let outcome = model.run(request(choosing(ToolChoice::None)), &script);
    assert!(outcome.calls.is_empty() && *outcome.finish() == Finish::Stop && !outcome.text.contains("tool_call"));
    assert!(model.refusal(request(choosing(ToolChoice::Named("x".into())))).contains("\"x\""));
}

#[test]
fn a_strict_tool_is_enforced_once_the_model_calls_it() {
    let strict = || with_tool(json!({"enum": ["a"]}), true, ToolChoice::Auto);
    let model = Model::of_family("qwen3.5");
    assert_eq!(model.run(strict(), "</think>Just text.").text, "Just text.");
    let outcome = model.run(strict(), "</think>Here.\n<tool_call>\n<function=f>\n<parameter=path>\nb\n</parameter>");
    assert_eq!((&*outcome.text, outcome.calls()), ("Here.", json!([["f", {"path": "a"}]])));
    let variant = r#"</think><tool_call>[{"name": "f", "arguments": {"path": "b"}}]"#;
    assert_eq!(Model::of_family("granite").run(strict(), variant).calls(), json!([["f", {"path": "a"}]]));
}

#[test]
fn awkward_schemas_are_accepted_or_named() {
    let huge = 9007199254740991i64;
    let enforceable = [
        json!({"type": "string", "maxLength": 524288}),
        json!({"type": "string", "pattern": "\\S"}),
        json!({"type": "string", "pattern": "^[\\s\\S]{0,300}$", "minLength": 1}),
        json!({"type": "integer", "minimum": -huge, "maximum": huge}),
        json!({"type": "array", "items": {"type": "string", "format": "uri"}, "maxItems": 1_000_000}),
    ];
    let unenforceable = [
        (json!({"type": "string", "pattern": "^(?!x)"}), "pattern"),
        (json!({"type": "array", "not": {"maxItems": 0}}), "not"),
        (json!({"type": "string", "format": "colour"}), "format"),
    ];
    for model in ["qwen3", "qwen3.5"].map(Model::of_family) {
        for (property, strict) in
            enforceable.iter().map(|p| (p, true)).chain(unenforceable.iter().map(|(p, _)| (p, false)))
        {
            assert_eq!(model.run(with_tool(property.clone(), strict, ToolChoice::Auto), "</think>Hi").text, "Hi");
            let forced = Request { max_tokens: Some(100), ..with_tool(property.clone(), strict, ToolChoice::Required) };
            assert_eq!(model.run(forced, "</think>").calls[0].0, "f");
        }
        for (property, keyword) in &unenforceable {
            let refusal = model.refusal(with_tool(property.clone(), true, ToolChoice::Auto));
            assert!(refusal.contains(&format!("\"{keyword}\" at #/properties/path")), "{refusal}");
        }
    }
    let vast = schema(json!({"const": "x".repeat(3 << 20)}), false, hello());
    assert!(Model::of_family("qwen3").refusal(vast).contains("grammar of over"));
    let nested = json!({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"properties": {"b": {"type": "strng"}}}}});
    let refusal = Model::of_family("qwen3").refusal(schema(nested, false, hello()));
    assert!(refusal.contains("\"type\" at #/$defs/a/properties/b"), "{refusal}");
}

#[test]
fn what_a_schema_forces_is_offered_as_guesses_that_its_masks_allow() {
    let model = Model::of_family("qwen3");
    let name = "a_rather_long_name";
    let properties = json!({name: {"type": "boolean"}});
    let shape = json!({"type": "object", "properties": properties, "required": [name], "additionalProperties": false});
    let mut guide = model.prepare(schema(shape, true, hello())).unwrap().constraint.unwrap();
    let tokenizer = &model.codec.tokenizer;
    tokenizer.encode("Hm.</think>{\"").unwrap().into_iter().for_each(|token| guide.accept(token).unwrap());
    let forced = guide.forced();
    assert!(tokenizer.decode(&forced).starts_with("a_rather_long_name\""), "{:?}", tokenizer.decode(&forced));
    for token in forced {
        assert_eq!(guide.allowed().unwrap().unwrap()[token as usize / 32] >> (token % 32) & 1, 1);
        guide.accept(token).unwrap();
    }
}
