"""Anthropic's SDK against the daemon. It checks every response and event against its own types."""

from typing import Any

import anthropic
import httpx2
import pytest
from harness import Daemon

from .stage import FORECAST, FORECASTS, GREETING, OTHERWISE, REPORT, THOUGHT, user

THINK = {"type": "enabled", "budget_tokens": 512}
TOOLS = [{"name": "forecast", "input_schema": FORECAST}]
both = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def sdk(daemon: Daemon, uds: str | None) -> anthropic.Anthropic:
    http = httpx2.Client(transport=httpx2.HTTPTransport(uds=uds), trust_env=False)
    return anthropic.Anthropic(base_url=daemon.url, api_key="any", http_client=http, _strict_response_validation=True)


def ask(sdk: anthropic.Anthropic, stream: bool, messages: list[Any], **fields: Any) -> Any:
    fields = {"model": "actor", "max_tokens": 1024, "messages": messages, **fields}
    if not stream:
        return sdk.messages.create(**fields)
    with sdk.messages.stream(**fields) as events:
        return events.get_final_message()


@both
def test_thinks_only_when_asked(sdk: anthropic.Anthropic, stream: bool) -> None:
    plain = ask(sdk, stream, [user("greet")], system="Be brief.")
    assert ([block.text for block in plain.content], plain.stop_reason) == ([GREETING], "end_turn")
    for thinking in [THINK, {"type": "adaptive"}]:
        thought, text = ask(sdk, stream, [user("greet")], thinking=thinking).content
        assert (thought.thinking, text.text) == (THOUGHT, GREETING) and thought.signature


@both
def test_stops(sdk: anthropic.Anthropic, stream: bool) -> None:
    stopped = ask(sdk, stream, [user("greet")], stop_sequences=["wörld"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hello, ",
        "stop_sequence",
        "wörld",
    )
    cut = ask(sdk, stream, [user("greet")], max_tokens=1)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 1)


@both
def test_prefill_is_continued(sdk: anthropic.Anthropic, stream: bool) -> None:
    reply = ask(sdk, stream, [user("greet"), {"role": "assistant", "content": "Well,"}])
    assert [block.text for block in reply.content] == [OTHERWISE]


@both
def test_calls_tools(sdk: anthropic.Anthropic, stream: bool) -> None:
    messages = [user("weather")]
    first = ask(sdk, stream, messages, tools=TOOLS, thinking=THINK)
    calls = first.content[1:]
    assert ([call.input for call in calls], first.stop_reason) == (FORECASTS, "tool_use")
    counted = sdk.messages.count_tokens(model="actor", messages=messages, tools=TOOLS, thinking=THINK).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "drizzle"} for call in calls]
    messages += [{"role": "assistant", "content": first.content}, user(results)]
    second = ask(sdk, stream, messages, tools=TOOLS, thinking=THINK)
    assert second.content[-1].text == REPORT and second.id != first.id
    assert second.usage.cache_read_input_tokens > counted - 20

    single = ask(sdk, stream, messages[:1], tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert [call.input for call in single.content] == FORECASTS[:1]


def test_models_and_errors(sdk: anthropic.Anthropic) -> None:
    assert [model.id for model in sdk.models.list()] == ["actor", "small"]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(sdk, True, [user("1" * 300)], model="small")
