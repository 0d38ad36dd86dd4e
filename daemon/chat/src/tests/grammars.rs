//! Grammars of free text, schemas that nothing fits, and the short cuts that masks take.

use serde_json::{Value, json};

use super::*;
use crate::{Format, Grammar, ToolChoice};

const FAMILIES: [&str; 8] = ["qwen3", "qwen3.5", "granite", "llama", "glm", "deepseek", "gemma", "lfm"];

fn forcing(tool: Tool) -> Request {
    let tool = Tool { name: "f".into(), ..tool };
    request(Chat { tools: vec![tool], tool_choice: ToolChoice::Named("f".into()), ..hello() })
}

fn taking(property: Value) -> Tool {
    let parameters =
        json!({"type": "object", "properties": {"a": property}, "required": ["a"], "additionalProperties": false});
    Tool { parameters, strict: true, ..Tool::default() }
}

fn custom(grammar: Grammar) -> Tool {
    Tool { grammar: Some(grammar), strict: false, ..taking(json!({"type": "string"})) }
}

fn tagged(value: &str) -> String {
    format!("</think><tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>")
}

#[test]
fn free_text_is_held_to_its_grammar_in_every_dialect() {
    let lark = r#"
        // A list.
        ?start: "<\"" entry ~ 1..2 [end] LF
        entry: "+" KEY -> added  # an alias
             | "x"i /\/|\\/
        KEY.2: "a".."c" DIGIT?
        end: "$"
        %import common (LF, DIGIT)"#;
    let expected = r#"<"(\+[a-c][0-9]?|[xX][/\\]){1,2}\$?\n"#;
    let fits = regex_automata::meta::Regex::new(&format!("^{expected}$")).unwrap();
    for model in FAMILIES.map(Model::of_family) {
        for (seed, grammar) in
            [Grammar::Lark(lark.into()), Grammar::Regex(format!("^{expected}$"))].into_iter().enumerate()
        {
            let request = Request { seed: Some(seed as u64), ..forcing(custom(grammar)) };
            let calls = model.run(request, "</think>").calls();
            assert!(fits.is_match(calls[0][1]["a"].as_str().unwrap()), "{calls}");
        }
    }
}

#[test]
fn a_grammar_binds_an_unforced_call_unless_it_cannot_be_enforced() {
    let model = Model::of_family("qwen3.5");
    let passes = |lark: &str, text: &str| {
        let tools = vec![Tool { name: "f".into(), ..custom(Grammar::Lark(lark.into())) }];
        let request = Request { max_tokens: Some(400), ..request(Chat { tools, ..hello() }) };
        model.run(request, &tagged(text)).calls() == json!([["f", {"a": text}]])
    };
    let sum = "start: NUMBER (\"+\" NUMBER)*\n%import common.NUMBER\n%ignore \" \"";
    assert!(passes(sum, " 1.5 + 2 ") && !passes(sum, "1 .5") && !passes(sum, "1 - 2"));
    assert!(passes(r"start: /[\s\S]+/", "a\n<b>\n</p"));
    let doubling = (0..30).map(|n| format!("r{n}: r{0} r{0}\n", n + 1)).collect::<String>() + "r30: \"a\"\nstart: r0";
    for unenforceable in ["start: \"(\" start? \")\"", "start: /(?!a)b/", "start: MISSING", "start: (", &doubling] {
        assert!(passes(unenforceable, "anything"), "{unenforceable}");
    }
}

#[test]
fn a_schema_that_nothing_fits_is_refused_at_once() {
    let root = json!({"$ref": "#"});
    let pair = json!({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}});
    let lengths = json!({"type": "string", "minLength": 5, "maxLength": 2});
    let hopeless = [
        root.clone(),
        pair,
        json!({"anyOf": [root, root]}),
        taking(root.clone()).parameters,
        taking(json!({"type": "array", "items": root, "minItems": 1})).parameters,
        taking(lengths).parameters,
        taking(json!({"type": "string", "enum": ["ab"], "pattern": "^c"})).parameters,
        taking(json!({"type": "integer", "minimum": 2, "maximum": 1})).parameters,
        taking(json!(false)).parameters,
        json!({"type": "object", "required": ["a"], "additionalProperties": false}),
    ];
    let model = Model::of_family("qwen3.5");
    for (schema, strict) in hopeless.into_iter().zip([true, false].into_iter().cycle()) {
        let format = Format::Schema { schema: schema.clone(), strict };
        let tool = Tool { parameters: schema.clone(), strict: !strict, ..Tool::default() };
        for request in [Request { format, ..request(hello()) }, forcing(tool)] {
            assert!(model.refusal(request).contains("Unsatisfiable"), "{schema}");
        }
    }
}

#[test]
fn schemas_that_only_look_hopeless_are_served() {
    let model = Model::of_family("qwen3.5");
    for (property, strict, written, value) in [
        (json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}), true, r#"{"a":null}"#, json!({"a": null})),
        (json!({"type": ["string", "null"], "enum": ["C", "F"]}), true, "C", json!("C")),
        (json!({"type": "array", "not": {"maxItems": 0}}), false, "[1]", json!([1])),
    ] {
        let request = forcing(Tool { strict, ..taking(property) });
        assert_eq!(model.run(request, &tagged(written)).calls(), json!([["f", {"a": value}]]));
    }
    let closed = taking(json!({"type": "string", "format": "colour"}));
    assert!(model.refusal(forcing(closed)).contains("\"format\" at #/properties/a"));
}

#[test]
fn a_large_bound_holds_although_it_is_put_off() {
    let model = Model { context: 9000, ..Model::of_family("qwen3") };
    let format = Format::Schema {
        schema: json!({"anyOf": [{"type": "string", "maxLength": 4100}, {"type": "array", "items": {"maxLength": 99999}}]}),
        strict: true,
    };
    let outcome = model.run(Request { format, ..request(hello()) }, &format!("</think>\"{}", "x".repeat(4200)));
    assert_eq!(outcome.text, format!("\"{}\"", "x".repeat(4100)));
}

#[test]
fn a_bare_string_can_end_far_from_its_bound() {
    let model = Model::of_family("qwen3.5");
    for most in [4000, 524288] {
        let tool = taking(json!({"type": "string", "minLength": 1, "maxLength": most}));
        assert_eq!(model.run(forcing(tool), &tagged("é")).calls(), json!([["f", {"a": "é"}]]));
    }
}

#[test]
fn an_object_may_have_hundreds_of_optional_properties() {
    let with = |count| {
        let properties: Value = (0..count).map(|index| (format!("p{index}"), json!({"type": "null"}))).collect();
        let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
        Request { format: Format::Schema { schema, strict: true }, ..request(hello()) }
    };
    let model = Model::of_family("qwen3");
    assert_eq!(model.run(with(600), "</think>{\"p599\":null}").text, "{\"p599\":null}");
    assert!(model.refusal(with(1001)).contains("over 1000 properties"));
}

#[test]
fn masks_equal_those_of_trying_every_token() {
    let mut random = fastrand::Rng::with_seed(1);
    // As a byte-level vocabulary spells them: a space, a line break, `é` and its first half.
    let pieces = ["a", "a", "a", "b", "b", "b", "Ġ", "Ġ", "Ã©", "Ã©", "Ċ", "Ã", "<", "\"", ">"];
    let mut word =
        |length| (0..length).map(|_| pieces[random.usize(..6 + length % 3 * 4 + length % 2)]).collect::<String>();
    let words: Vec<Meta> = (0..300).map(|index| Meta::Text(word(2 + index % 40))).collect();
    let mut header = bytes_header(TEMPLATE);
    for (key, more) in [("token_type", vec![Meta::Int(1); words.len()]), ("tokens", words)] {
        let Some(Meta::List(list)) = header.metadata.get_mut(&format!("tokenizer.ggml.{key}")) else { panic!() };
        list.extend(more);
    }
    let model = Model::new(&header, qwen::dialect(&header));
    let lexicon = model.codec.lexicon().unwrap();
    for grammar in [
        r#"TEXT "." TEXT\nTEXT: (/(?s:.{3,70})/ & ~(/(?s:.*)/ "\u000a<b" /(?s:.*)/)) "\u000a<b>""#,
        r#"TEXT "a"\nTEXT: /(?s:.{0,45})/ & ~(/(?s:.*)/ "é " /(?s:.*)/)"#,
        r#"/.{9}/ /[ab]/ /.{33}/ "b""#,
        r#"%json {"type": "array", "minItems": 2, "items": {"type": "string", "maxLength": 40, "pattern": "\\S"}}"#,
    ] {
        let grammar = format!("start: {}", grammar.replace(r"\nTEXT", "\nTEXT"));
        let mut ours = lexicon.compile(grammar.clone()).unwrap();
        let mut theirs = llguidance::Matcher::new(Ok(lexicon.parser(grammar.clone()).unwrap()));
        for _ in 0..30 {
            let allowed = theirs.compute_mask_or_eos().unwrap().to_list();
            assert_eq!(ours.compute_mask_or_eos().unwrap().to_list(), allowed, "{grammar}");
            let token = allowed[random.usize(..allowed.len())];
            if model.codec.tokenizer.stops.contains(&token) {
                break;
            }
            [&mut ours, &mut theirs].into_iter().for_each(|matcher| matcher.consume_token(token).unwrap());
        }
    }
}
