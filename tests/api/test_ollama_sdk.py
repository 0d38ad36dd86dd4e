"""Ollama's SDK against the daemon."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx
import ollama
import pytest
from harness import Daemon

from .stage import FORECAST, FORECASTS, GREETING, OTHERWISE, REPORT, THOUGHT, function, user

both = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def sdk(daemon: Daemon, uds: str | None) -> ollama.Client:
    return ollama.Client(daemon.url, transport=httpx.HTTPTransport(uds=uds), trust_env=False)


def lines(method: Any, stream: bool, **fields: Any) -> list[Any]:
    reply = method(model="actor:latest", stream=stream, **fields)
    found = list(reply) if stream else [reply]
    assert [line.done for line in found] == [False] * (len(found) - 1) + [True]
    return found


def joined(parts: list[Any], key: str) -> str:
    return "".join(getattr(part, key) or "" for part in parts)


@both
def test_chat(sdk: ollama.Client, stream: bool) -> None:
    for think, thought in [(True, THOUGHT), ("low", THOUGHT), (False, "")]:
        found = lines(sdk.chat, stream, messages=[user("greet")], think=think)
        messages = [line.message for line in found]
        assert (joined(messages, "content"), joined(messages, "thinking")) == (GREETING, thought)
        assert found[-1].done_reason == "stop" and found[-1].eval_count and found[-1].eval_duration


@both
def test_calls_tools(sdk: ollama.Client, stream: bool) -> None:
    found = lines(sdk.chat, stream, messages=[user("weather")], tools=[function()])
    calls = [call for line in found for call in line.message.tool_calls or []]
    assert [call.function.arguments for call in calls] == FORECASTS

    result = {"role": "tool", "tool_name": "forecast", "content": "drizzle"}
    messages = [user("weather"), {"role": "assistant", "tool_calls": calls}, result, result]
    found = lines(sdk.chat, stream, messages=messages, tools=[function()])
    assert joined([line.message for line in found], "content") == REPORT


@both
def test_generate(sdk: ollama.Client, stream: bool) -> None:
    assert joined(lines(sdk.generate, stream, prompt="greet", system="Be brief."), "response") == GREETING
    assert joined(lines(sdk.generate, stream, prompt="greet", raw=True), "response") == OTHERWISE
    for form in ["json", FORECAST]:
        assert (
            json.loads(joined(lines(sdk.generate, stream, prompt="as JSON", format=form), "response")) == FORECASTS[0]
        )
    cut = lines(sdk.generate, stream, prompt="1", raw=True, options={"num_predict": 1, "num_ctx": 8, "seed": -1})
    assert (joined(cut, "response"), cut[-1].done_reason) == ("and ", "length")


def test_models(sdk: ollama.Client) -> None:
    assert [model.model for model in sdk.list().models] == ["actor:latest", "small:latest"]
    assert sdk.pull("actor").status == next(sdk.pull("actor", stream=True)).status == "success"
    assert sdk.show("actor").capabilities == ["completion", "tools", "thinking"]
    assert sdk.show("small").modelinfo["llama.context_length"] == 256
    with pytest.raises(ollama.ResponseError, match="^there is no model") as refused:
        sdk.show("absent")
    assert refused.value.status_code == 404


def test_no_prompt_loads_and_unloads(sdk: ollama.Client) -> None:
    def expiry() -> list[timedelta]:
        return [model.expires_at - datetime.now(UTC) for model in sdk.ps().models if model.model == "small:latest"]

    assert sdk.generate("small", keep_alive="2h").done_reason == "load"
    assert expiry() == [pytest.approx(timedelta(hours=2), abs=timedelta(minutes=1))]
    sdk.generate("small", keep_alive=-1)
    assert expiry()[0] > timedelta(days=365)
    assert sdk.chat("small", [], keep_alive=0).done_reason == "unload"
    assert expiry() == []
