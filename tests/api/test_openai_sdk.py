"""OpenAI's SDK against the daemon. It checks every response and event against its own types."""

import json
import math
from typing import Any

import httpx2
import openai
import pydantic
import pytest
from harness import Daemon

from .stage import FORECAST, FORECASTS, GREETING, OTHERWISE, PATCH, REPORT, THOUGHT, function, user


class Forecast(pydantic.BaseModel):
    city: str
    days: int


@pytest.fixture(scope="module")
def sdk(daemon: Daemon, uds: str | None) -> openai.OpenAI:
    http = httpx2.Client(transport=httpx2.HTTPTransport(uds=uds), trust_env=False)
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="any", http_client=http, _strict_response_validation=True)


def chat(sdk: openai.OpenAI, stream: bool, messages: list[Any], **fields: Any) -> Any:
    if not stream:
        return sdk.chat.completions.create(model="actor", messages=messages, **fields)
    fields["stream_options"] = {"include_usage": True}
    with sdk.chat.completions.stream(model="actor", messages=messages, **fields) as events:
        return events.until_done().current_completion_snapshot


def respond(sdk: openai.OpenAI, stream: bool, items: Any, **fields: Any) -> Any:
    if not stream:
        return sdk.responses.create(model="actor", input=items, **fields)
    with sdk.responses.stream(model="actor", input=items, **fields) as opened:
        events: list[Any] = list(opened)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in events[-1].response.output]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text
    return events[-1].response


both = pytest.mark.parametrize("stream", [False, True])


def test_models(sdk: openai.OpenAI) -> None:
    assert [model.id for model in sdk.models.list()] == ["actor", "small"]
    assert sdk.models.retrieve("small").to_dict()["max_model_len"] == 256
    with pytest.raises(openai.NotFoundError, match="actor") as refused:
        sdk.models.retrieve("absent")
    assert refused.value.code == "model_not_found"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(sdk: openai.OpenAI) -> None:
    whole = sdk.completions.create(model="actor", prompt="1 2", logprobs=2)
    (choice,) = whole.choices
    assert (choice.text, choice.finish_reason, whole.usage.prompt_tokens) == (OTHERWISE, "stop", 3)
    assert "".join(choice.logprobs.tokens) == OTHERWISE
    assert choice.logprobs.text_offset == [0, 4, 8]
    assert [sorted(top.values()) for top in choice.logprobs.top_logprobs] == [pytest.approx([-32, 0], abs=0.1)] * 3

    # The SDK's type for a chunk has no room for the null `finish_reason` that OpenAI sends too.
    lenient = sdk.copy(_extra_kwargs={"_strict_response_validation": False})
    chunks = [c.choices[0] for c in lenient.completions.create(model="actor", prompt=[49], max_tokens=2, stream=True)]
    assert [(c.text, c.finish_reason) for c in chunks] == [("and ", None), ("so i", None), ("", "length")]


@both
def test_chat(sdk: openai.OpenAI, stream: bool) -> None:
    reply = chat(sdk, stream, [user("greet")], logprobs=True, top_logprobs=1)
    (choice,) = reply.choices
    assert (choice.message.content, choice.message.reasoning_content) == (GREETING, THOUGHT)
    assert choice.finish_reason == "stop"
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode().endswith(GREETING)
    assert all(math.isclose(token.top_logprobs[0].logprob, 0, abs_tol=1e-3) for token in choice.logprobs.content)
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens

    cut = chat(sdk, stream, [user("greet")], stop=" Good", reasoning_effort="none").choices[0]
    assert (cut.message.content, getattr(cut.message, "reasoning_content", None)) == ("Hello, wörld 🌍!", None)


@both
def test_chat_calls_tools(sdk: openai.OpenAI, stream: bool) -> None:
    messages, tools = [user("weather")], [function(strict=True)]
    first = chat(sdk, stream, messages, tools=tools)
    calls = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls" and not first.choices[0].message.content
    assert [json.loads(call.function.arguments) for call in calls] == FORECASTS
    assert calls[0].id != calls[1].id

    results = [{"role": "tool", "tool_call_id": call.id, "content": "drizzle"} for call in calls]
    second = chat(sdk, stream, [*messages, first.choices[0].message, *results], tools=tools)
    assert second.choices[0].message.content == REPORT
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 20


def test_parsed_answers(sdk: openai.OpenAI) -> None:
    expected = Forecast(city="Oslo", days=3)
    completion = sdk.chat.completions.parse(model="actor", messages=[user("as JSON")], response_format=Forecast)
    assert completion.choices[0].message.parsed == expected
    assert sdk.responses.parse(model="actor", input="as JSON", text_format=Forecast).output_parsed == expected


@both
def test_responses(sdk: openai.OpenAI, stream: bool) -> None:
    reply = respond(sdk, stream, "greet", instructions="Be brief.")
    assert (reply.status, reply.output_text, reply.output[0].content[0].text) == ("completed", GREETING, THOUGHT)
    assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens
    assert respond(sdk, stream, "greet", reasoning={"summary": "auto"}).output[0].summary[0].text == THOUGHT

    cut = respond(sdk, stream, "greet", max_output_tokens=1, reasoning={"effort": "none"})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@both
def test_responses_call_tools(sdk: openai.OpenAI, stream: bool) -> None:
    goal = {"type": "function", "name": "get_goal", "parameters": {"type": "object", "properties": {}}}
    tools = [
        {"type": "function", "name": "forecast", "parameters": FORECAST, "strict": False},
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [goal]},
        {"type": "web_search"},
    ]
    first = respond(sdk, stream, "weather", tools=tools)
    assert [json.loads(call.arguments) for call in first.output[1:]] == FORECASTS
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "drizzle"} for c in first.output[1:]]
    second = respond(sdk, stream, [user("weather"), *first.output, *results], tools=tools)
    assert second.output_text == REPORT
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 20

    (custom,) = respond(sdk, stream, "patch", tools=tools).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", PATCH)
    (member,) = respond(sdk, stream, "goal", tools=tools).output
    assert (member.namespace, member.name, member.arguments) == ("goals", "get_goal", "{}")
