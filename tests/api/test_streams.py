"""What a stream says while it waits, and when the model fails after status 200."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from conftest import Serve
from harness import Response, wait_for

from .stage import CHAT, MESSAGES, OLLAMA, PROTOCOLS, RESPONSES, THOUGHT, refusal, request


def frames(response: Response) -> Iterator[Any]:
    """The JSON of each event or line. An event that has a name must be named after its type."""
    name = None
    for line in response.lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line and line != "data: [DONE]":
            data = json.loads(line.removeprefix("data: "))
            assert name == (data.get("type") if name or "error" not in data else None)
            yield data


def test_a_waiting_stream_gets_real_events(serve: Serve, models: dict[str, Path]) -> None:
    client = serve(models, ["--threads", 1], "parallel = 1").tcp
    busy = client.post(OLLAMA, request(OLLAMA, "for ever", stream=True))
    wait_for(lambda: client.call("/status")["counters"]["written_tokens"])
    fields = {"stream": True, "thinking": {"type": "adaptive"}}
    chat, responses, messages, ollama = (frames(client.post(p, request(p, "greet", **fields))) for p in PROTOCOLS)

    assert [next(chat)["choices"][0]["delta"] for _ in range(2)] == [{"role": "assistant", "content": ""}, {}]
    assert [next(responses)["type"] for _ in range(3)] == ["response.created", *["response.in_progress"] * 2]
    assert next(ollama)["message"] == {"role": "assistant", "content": ""}
    start, block, ping, delta = (next(messages) for _ in range(4))
    assert (start["type"], block["content_block"]["type"], ping["type"]) == ("message_start", "thinking", "ping")
    assert delta["delta"] == {"type": "thinking_delta", "thinking": ""}

    busy.close()
    assert (
        "".join(
            event["delta"].get("thinking", "") for event in messages if event.get("index") == 0 and "delta" in event
        )
        == THOUGHT
    )


def test_a_failure_reaches_the_client(serve: Serve, models: dict[str, Path], tmp_path: Path) -> None:
    broken = shutil.copy(models["actor"], tmp_path)
    next(tensor for tensor in gguf.GGUFReader(broken, "r+").tensors if tensor.name == "output.weight").data[:] = "nan"
    client = serve([broken], ["--threads", 1]).tcp
    last = {path: list(frames(client.post(path, request(path, "greet", stream=True))))[-1] for path in PROTOCOLS}

    cause = refusal(client, CHAT, request(CHAT, "greet"), 500)
    assert "not finite" in cause
    assert last[CHAT]["error"]["message"] == last[MESSAGES]["error"]["message"] == last[OLLAMA]["error"] == cause
    assert (last[RESPONSES]["type"], last[RESPONSES]["response"]["error"]["message"]) == ("response.failed", cause)
    assert client.call("/health") == {"status": "degraded"}
