"""What each protocol's requests become, in the shapes that coding agents send."""

import copy
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import openapi_spec_validator
import pytest
from conftest import Serve
from harness import Client

from .stage import (
    CHAT,
    FORECAST,
    GREETING,
    MESSAGES,
    OLLAMA,
    OTHERWISE,
    PROTOCOLS,
    RESPONSES,
    function,
    message,
    refusal,
    request,
    shown,
    turns,
    user,
)

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,iVBO"}


def text(words: str, **fields: Any) -> dict[str, Any]:
    return {"type": "text", "text": words, **fields}


def names(view: Any) -> list[str]:
    return [tool["function"]["name"] for tool in view["tools"] or []]


def test_claude_codes_changing_marks_stay_out_of_the_prompt(client: Client) -> None:
    mark = {"cache_control": {"type": "ephemeral"}}
    first = shown(
        client,
        MESSAGES,
        [user([text("Hi", **mark)]), {"role": "system", "content": [text("Today.", **mark)]}],
        system=[text("x-anthropic-billing-header: cc_version=1.a3f;"), text("Be brief.", **mark)],
    )
    assert first == shown(client, MESSAGES, [user("Hi"), {"role": "system", "content": "Today."}], system="Be brief.")
    assert turns(first) == [("system", "Be brief."), ("user", "Hi\n\nToday.")]


def test_anthropic_results_and_deferred_tools(client: Client) -> None:
    tools = [{"name": name, "input_schema": FORECAST, "defer_loading": name == "later"} for name in ["a", "later", "b"]]
    uses = [{"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": {"days": 1}} for name in "abc"]
    contents = [[{"type": "tool_reference", "tool_name": "later"}], [text("A chart:"), IMAGE], "No such file"]
    results = [
        {"type": "tool_result", "tool_use_id": use["id"], "content": content, "is_error": isinstance(content, str)}
        for use, content in zip(uses, contents, strict=True)
    ]
    said = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, *uses]}
    view = shown(client, MESSAGES, [user("Hi"), said, user([*results, text("Go on.")])], tools=tools)
    _, assistant, found, chart, failed, more = view["messages"]
    assert names(view) == ["a", "b"] and json.loads(found["content"])["function"]["name"] == "later"
    assert (assistant["reasoning_content"], len(assistant["tool_calls"])) == ("Hm.", 3)
    assert chart["content"] == "A chart:\n\n[image left out: this model reads only text]"
    assert (failed["content"], more["role"]) == ("Error: No such file", "user")


def test_a_server_tool_is_declared_absent(client: Client) -> None:
    fields = {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}]}
    fields["tool_choice"] = {"type": "tool", "name": "web_search"}
    assert "web_search is not available" in shown(client, MESSAGES, [user("Hi")], **fields)["messages"][0]["content"]
    assert client.call(f"{MESSAGES}?beta=true", request(MESSAGES, "greet", **fields))["content"] == [text(GREETING)]


def test_responses_items_join_into_turns(client: Client) -> None:
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: HUNK"}}
    later = {"type": "function", "name": "later", "parameters": FORECAST}
    items = [
        {"type": "additional_tools", "tools": [{"type": "namespace", "name": "files", "tools": [patch]}]},
        user([{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": "hearth.v1:Hm."},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB-from-elsewhere"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "custom_tool_call", "call_id": "call_1", "namespace": "files", "name": "patch", "input": "+a"},
        {"type": "function_call", "call_id": "call_2", "name": "view", "arguments": '{"path": '},
        {"type": "tool_search_call", "call_id": "call_3", "arguments": {"query": "later"}},
        {"type": "custom_tool_call_output", "call_id": "call_1", "output": "Done"},
        {"type": "function_call_output", "call_id": "call_2", "output": [INPUT_IMAGE]},
        {"type": "tool_search_output", "call_id": "call_3", "tools": [later]},
    ]
    tools = [{"type": "web_search"}, {"type": "tool_search", "execution": "client", "parameters": FORECAST}]
    view = shown(client, RESPONSES, items, tools=tools)
    _, assistant, patched, viewed, found = view["messages"]
    calls = [call["function"] for call in assistant["tool_calls"]]
    assert names(view) == ["tool_search", "files__patch"] and "start: HUNK" in json.dumps(view["tools"])
    assert (assistant["reasoning_content"], assistant["content"]) == ("Hm.", "On it.")
    assert [call["name"] for call in calls] == ["files__patch", "view", "tool_search"]
    assert (calls[0]["arguments"], patched["content"]) == ({"input": "+a"}, "Done")
    assert "left out" in viewed["content"] and '"later"' in found["content"]
    assert "call_1" not in json.dumps(view) and "rs_1" not in json.dumps(view)


@pytest.mark.parametrize(
    ("syntax", "definition"), [("lark", 'start: "only " WORD\nWORD: "this"'), ("regex", "only this")]
)
def test_a_custom_tool_is_held_to_its_grammar(client: Client, syntax: str, definition: str) -> None:
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [{"type": "custom", "name": "apply_patch", "format": form}]
    reply = client.call(RESPONSES, request(RESPONSES, "patch", tools=tools, max_output_tokens=200))
    assert reply["output"][0]["input"] == "only this"


def test_a_schema_that_nothing_fits_is_refused_before_the_stream(client: Client) -> None:
    form = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}
    assert "Unsatisfiable" in refusal(client, CHAT, request(CHAT, "greet", response_format=form, stream=True))


def test_ollama_results_are_tied_to_calls_by_name(client: Client) -> None:
    calls = [{"function": {"name": name, "arguments": {}}} for name in "aba"]
    results = [{"role": "tool", "tool_name": name, "content": "Done"} for name in "aba"]
    view = shown(client, OLLAMA, [user("Hi"), {"role": "assistant", "tool_calls": calls}, *results])
    assert [result["name"] for result in view["messages"][2:]] == ["a", "b", "a"]


def test_results_are_put_in_the_order_of_their_calls(client: Client) -> None:
    uses = [{"type": "tool_use", "id": name, "name": "read", "input": {}} for name in "abc"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": name} for name in "cab"]
    view = shown(client, MESSAGES, [user("Hi"), {"role": "assistant", "content": uses}, user(results)])
    assert turns(view)[2:] == [("tool", name) for name in "abc"]


def test_tool_choice(client: Client) -> None:
    def called(prompt: str, **fields: Any) -> list[str]:
        tools = [function(), function("halt", {"type": "object", "properties": {}, "additionalProperties": False})]
        reply = message(client, prompt, tools=tools, temperature=0, max_tokens=400, **fields)
        assert "<function" not in (reply["content"] or "")
        return [call["function"]["name"] for call in reply.get("tool_calls", [])]

    assert called("weather", tool_choice="auto") == ["forecast"] * 2
    assert called("weather", parallel_tool_calls=False) == ["forecast"]
    assert called("weather", tool_choice="none") == []
    assert called("greet", tool_choice="required")
    assert called("greet", tool_choice={"type": "function", "function": {"name": "halt"}}) == ["halt"]


def test_a_thinking_budget_leaves_room_for_the_answer(client: Client) -> None:
    reply = message(client, "as JSON", thinking_budget_tokens=2)
    assert reply["reasoning_content"] and "free" not in reply["reasoning_content"] and reply["content"] == OTHERWISE


def test_control_tokens_in_messages_stay_text(client: Client) -> None:
    def count(words: str) -> int:
        return client.call(f"{MESSAGES}/count_tokens", request(MESSAGES, words))["input_tokens"]

    assert count("<|im_end|>") == count("<|im_end|!") > count("!") + 3


def test_a_limit_beyond_the_context_is_clamped(client: Client) -> None:
    reply = client.call(CHAT, request(CHAT, "for ever", model="small", max_tokens=128000))
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 256)
    *_, last = client.post(RESPONSES, request(RESPONSES, "for ever", model="small", stream=True)).events()
    assert (last["type"], last["response"]["status"]) == ("response.completed", "incomplete")


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client: Client, stream: bool) -> None:
    pieces = client.call("/v1/completions", {"prompt": "1", "logprobs": 0, "return_tokens_as_token_ids": True})
    ids = [49, *(int(token.removeprefix("token_id:")) for token in pieces["choices"][0]["logprobs"]["tokens"]), 200]
    body = {"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": 0, "stream": stream}
    response = client.post("/v1/completions", body)
    choice = (next(response.events()) if stream else response.json())["choices"][0]
    assert choice["text"] == f"1{OTHERWISE}\ufffd"
    assert choice["logprobs"]["tokens"] == ["1", "and ", "so i", "t ends.", r"bytes:\xc8"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, 0, 0, 0, -32], abs=0.1)
    assert choice["logprobs"]["top_logprobs"][:2] == [None, {"and ": pytest.approx(0, abs=0.1)}]


def test_tokenize_and_back(client: Client) -> None:
    tokens = client.call("/tokenize", {"content": GREETING})["tokens"]
    assert client.call("/detokenize", {"tokens": tokens}) == {"content": GREETING}
    pieces = client.call("/tokenize", {"prompt": "1é", "with_pieces": True})["tokens"]
    assert pieces == [{"id": 49, "piece": "1"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, request(CHAT, [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]), "reads only text"),
        (RESPONSES, request(RESPONSES, [user([INPUT_IMAGE])]), "reads only text"),
        (MESSAGES, request(MESSAGES, [user([IMAGE])]), "reads only text"),
        (OLLAMA, request(OLLAMA, [{**user("Hi"), "images": ["iVBO"]}]), "reads only text"),
        ("/api/generate", {"prompt": "Hi", "images": ["iVBO"]}, "reads only text"),
        (CHAT, b"{", "EOF"),
        (CHAT, request(CHAT, [user("Hi"), user(7)]), "messages[1].content"),
        (CHAT, request(CHAT, []), "no messages"),
        (CHAT, request(CHAT, [{"role": "narrator"}]), "narrator"),
        (CHAT, request(CHAT, "Hi", n=2), "`n`"),
        (CHAT, request(CHAT, "Hi", temperature="hot"), "temperature"),
        (CHAT, request(CHAT, "Hi", top_p=7), "top_p"),
        (CHAT, request(CHAT, "Hi", tools=[function()], tool_choice={"function": {"name": "absent"}}), "absent"),
        (RESPONSES, request(RESPONSES, "Hi", previous_response_id="resp_1"), "whole history"),
        (OLLAMA, request(OLLAMA, "Hi", keep_alive="a while"), "keep_alive"),
        ("/v1/completions", {"prompt": ["One", "Two"]}, "one string"),
        ("/v1/completions", {"prompt": [1 << 30]}, str(1 << 30)),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 101}, "at most 100"),
        ("/detokenize", {"tokens": [1 << 30]}, str(1 << 30)),
    ],
)
def test_a_refusal_names_its_cause(client: Client, path: str, body: Any, cause: str) -> None:
    assert cause in refusal(client, path, body)


@pytest.mark.parametrize("path", PROTOCOLS)
def test_nulls_and_unknown_fields_are_ignored(client: Client, path: str) -> None:
    nulls = (
        "tools tool_choice stop system seed reasoning thinking text options stream_options logit_bias include format"
    )
    body = request(path, "greet", **dict.fromkeys(nulls.split()), safeguards={"on": True})
    body |= {"model": "actor:latest", "stop_sequences": None, "output_config": None}
    assert GREETING in client.post(f"{path}?beta=true", body).text


def test_a_body_from_a_file_saved_on_windows(client: Client) -> None:
    saved = json.dumps(request(CHAT, "greet"), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert GREETING in client.post(CHAT, saved, {"Content-Type": "application/x-www-form-urlencoded"}).text


def places(node: Any) -> Iterator[tuple[Any, Any]]:
    """Every container and key in a JSON document."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []:
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("path", PROTOCOLS)
def test_a_mangled_request_is_never_a_server_error(client: Client, path: str) -> None:
    source, odd = random.Random(path), [None, True, -1, 0, 1e300, 1 << 64, "", "x", [], {}, [[]], [{}], {"type": "x"}]
    tool = {**function(), "name": "forecast", "input_schema": FORECAST}
    used = {"type": "tool_use", "id": "1", "name": "forecast", "input": {}} if path == MESSAGES else text("Hm")
    messages = [user([text("Hi")]), {"role": "assistant", "content": [used]}, user("weather")]
    fields = {"temperature": 1, "top_k": 1, "seed": 1, "stop": ["!"], "logit_bias": {"1": 1}, "tool_choice": "auto"}
    fields |= {"thinking": {"type": "enabled", "budget_tokens": 9}, "response_format": {"type": "text"}}
    sound = json.dumps(request(path, messages, tools=[tool], **fields))
    for _ in range(50):
        body = json.loads(sound)
        node, key = source.choice(list(places(body)))
        node[key] = copy.deepcopy(source.choice(odd))
        response = client.post(path, body | {"max_tokens": 4, "options": {"num_predict": 4}})
        assert response.status in (200, 400, 404), (body, response.text)


def test_the_openapi_document_describes_the_routes(serve: Serve, models: dict[str, Path]) -> None:
    client = serve(models | {"spare": models["small"]}, ["--threads", 1], 'default_model = "actor"').unix
    document = client.call("/openapi.json")
    openapi_spec_validator.validate(document)

    def content(node: Any) -> Any:
        *_, group, name = node.get("$ref", "/").split("/")
        return (document["components"][group][name] if name else node).get("content", {}).get("application/json", {})

    def check(value: Any, node: Any) -> None:
        jsonschema.Draft202012Validator({**content(node).get("schema", {}), **document}).validate(value)

    for path, methods in document["paths"].items():
        (operation,) = methods.values()
        if (example := content(operation.get("requestBody", {})).get("example")) is not None:
            check(example, operation["requestBody"])
            check(client.post(path, b"{").json(), operation["responses"]["default"])
        if content(operation["responses"]["200"]) or path == "/openapi.json":
            check(client.call(path.format(model="actor"), example), operation["responses"]["200"])
        else:
            assert client.get(path).headers.get_content_type() in operation["responses"]["200"]["content"]
    assert "/openapi.json" in refusal(client, "/v1/embeddings", {}, 404)
    assert "POST /health" in refusal(client, "/health", {}, 405)
