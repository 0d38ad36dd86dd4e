"""Faults that users of other local servers have reported, each cut down to a test."""

import json
import socket
from pathlib import Path
from typing import Any

import pytest
from conftest import Serve
from harness import Client, wait_for
from reciter import Line, call, recite

from .stage import (
    CHAT,
    FORECAST,
    FORECASTS,
    GREETING,
    MESSAGES,
    PROTOCOLS,
    RESPONSES,
    SOURCE,
    function,
    message,
    refusal,
    request,
    shown,
    turns,
    user,
)

SAVE = {"properties": {"command": {"type": "string"}, "text": {"type": "string"}, "lines": {"type": "integer"}}}
SAVED = {"command": "pwd && ls -la", "text": SOURCE, "lines": 2}


@pytest.mark.parametrize("path", PROTOCOLS)
def test_system_messages_may_stand_anywhere(client: Client, path: str) -> None:
    roles = ["developer", "developer", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, [*"ABCDE", "greet"], strict=True)]
    assert GREETING in client.post(path, request(path, messages)).text
    found = turns(shown(client, path, messages))
    assert found[:3] == [("system", "A\n\nB"), ("user", "C"), ("assistant", "D")]
    assert "".join(text for _, text in found[3:]).split() in (["E", "greet"], ["Egreet"])


@pytest.mark.parametrize("path", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_input_is_never_dropped(client: Client, path: str, stream: bool) -> None:
    body = request(path, [user("The password is 7."), user("1" * 300), user("Which?")], model="small", stream=stream)
    count = client.call(f"{MESSAGES}/count_tokens", {**body, "messages": body.get("messages", body.get("input"))})
    assert refusal(client, path, body) == f"prompt is too long: {count['input_tokens']} tokens > 256 maximum"
    if not path.startswith("/api/"):
        error = client.post(path, body).json()["error"]
        assert (error["type"], error["code"]) == ("invalid_request_error", "context_length_exceeded")


def test_a_call_parses_however_it_is_cut(serve: Serve, tmp_path: Path) -> None:
    written = call("save", lines=2, text=SOURCE, command="pwd && ls -la")
    lines = [Line("closed", written, "Hm."), Line("early", "", f"Hm.\n{written}"), Line("broken", written[:-30])]
    models = {f"cut{piece}": recite(tmp_path / f"{piece}.gguf", lines, piece=piece) for piece in [2, 3, 7, 50]}
    models["marked"] = recite(tmp_path / "marked.gguf", lines[:1], markers=["</think>", "<tool_call>", "</tool_call>"])
    client = serve(models, ["--threads", 1]).tcp
    for model in models:
        fields = {"model": model, "tools": [function("save", SAVE)], "max_tokens": 400}
        for prompt in ["closed", "early"][: 1 if model == "marked" else 2]:
            reply = message(client, prompt, **fields)
            assert [json.loads(call["function"]["arguments"]) for call in reply["tool_calls"]] == [SAVED], model
            assert (reply["reasoning_content"], reply["content"]) == ("Hm.", None), (model, prompt)
        assert "<" not in (message(client, "broken", **fields)["content"] or "")


@pytest.mark.parametrize("rule", [{"maxLength": 524288}, {"pattern": r"\S"}, {"pattern": r"(?=p)(.)\1?"}])
def test_an_awkward_tool_schema_is_accepted(client: Client, rule: dict[str, Any]) -> None:
    tools = [function("save", {"properties": {**SAVE["properties"], "command": {"type": "string", **rule}}})]
    assert message(client, "greet", tools=tools)["content"] == GREETING
    for choice in ["auto", "required"]:
        prompt = "source" if choice == "auto" else "greet"
        assert message(client, prompt, tools=tools, tool_choice=choice, temperature=0, max_tokens=200)["tool_calls"]


def test_a_strict_schema_that_cannot_be_enforced_is_refused(client: Client) -> None:
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    form = {"type": "json_schema", "json_schema": {"name": "tags", "schema": schema, "strict": True}}
    for fields in [{"tools": [function("tag", schema, strict=True)]}, {"response_format": form}]:
        cause = refusal(client, CHAT, request(CHAT, "greet", **fields))
        assert "tags" in cause and "uniqueItems" in cause


def test_a_schema_binds_the_answer_and_not_the_thinking(client: Client) -> None:
    form = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": FORECAST}}
    reply = message(client, "as JSON", response_format=form)
    assert (reply["reasoning_content"], json.loads(reply["content"])) == ("Thinking {stays} free.", FORECASTS[0])
    assert message(client, "weather", response_format=form, tools=[function()])["tool_calls"]

    # Here the model wants to greet, and cannot.
    schema = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}
    form = {"type": "json_schema", "schema": schema}
    for model in ["actor", "small"]:
        assert json.loads(message(client, "greet", model=model, response_format=form)["content"]) == {"ok": 1}
    titled = client.call(MESSAGES, request(MESSAGES, "greet", output_config={"format": form}))
    assert [json.loads(block["text"]) for block in titled["content"]] == [{"ok": 1}]
    output = client.call(RESPONSES, request(RESPONSES, "greet", text={"format": form}))["output"]
    assert json.loads(output[-1]["content"][0]["text"]) == {"ok": 1}


def send(port: int, path: str, body: Any) -> socket.socket:
    """Sends a request, and does not wait for its response."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_its_client_hangs_up(serve: Serve, models: dict[str, Path], stream: bool) -> None:
    daemon = serve(models, ["--threads", 1], "parallel = 1")

    def count(name: str) -> int:
        status = daemon.tcp.call("/status")
        return (status | status["counters"])[name]

    with send(daemon.port, CHAT, request(CHAT, "for ever", stream=stream)):
        wait_for(lambda: count("written_tokens"))
        with send(daemon.port, CHAT, request(CHAT, "greet", stream=stream)):
            wait_for(lambda: count("waiting"))
        wait_for(lambda: not count("waiting"))
    assert message(daemon.tcp, "greet")["content"] == GREETING
    assert (count("cancelled"), count("finished")) == (2, 1)

    # The part of a long prompt that was read serves the next request that starts alike.
    before, prompt = count("read_tokens"), [48 + index % 7 for index in range(130_000)]
    with send(daemon.port, "/v1/completions", {"model": "actor", "prompt": prompt, "stream": stream}):
        read = wait_for(lambda: count("read_tokens") - before)
    retry = daemon.tcp.call("/v1/completions", {"model": "actor", "prompt": prompt[: read + 5], "max_tokens": 1})
    assert retry["usage"]["prompt_tokens_details"]["cached_tokens"] >= read
    assert count("read_tokens") - before < len(prompt)
