"""The tiny models in reference/fixtures, and checks of a daemon's answers against transformers'."""

import json
import statistics
from pathlib import Path
from typing import Any

from harness import Client

FOLDER = Path(__file__).resolve().parent / "reference/fixtures"
MODELS = {path.stem: path for path in sorted(FOLDER.glob("*.gguf"))}
# In nats, for the median position and the worst. daemon/engine/tests/parity.rs has the same for a card, and the reason.
MEDIAN, WORST = 1.5e-2, 8e-2


def expected(fixture: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{fixture}.json").read_text())


def as_architecture(name: str) -> bytes:
    """The `llama` fixture under another architecture's name, which must be as long."""
    assert len(name) == len("llama")
    value = (5).to_bytes(8, "little")
    data = MODELS["llama"].read_bytes()
    return data.replace(b"llama.", f"{name}.".encode()).replace(value + b"llama", value + name.encode())


def check(client: Client, fixture: str, model: str | None = None, echo: bool = True, written: int = 0) -> Any:
    """Has `model` continue the fixture's prompt and `written` of its greedy tokens. Gives the reply's usage."""
    want = expected(fixture)
    prompt, greedy = want["prompt"] + want["greedy"][:written], want["greedy"][written:]
    request = {"model": model or fixture, "prompt": prompt, "max_tokens": len(greedy), "temperature": 0}
    # More than the reference's 8, since near-ties may swap places.
    reply = client.call("/v1/completions", request | {"echo": echo, "logprobs": 16, "return_tokens_as_token_ids": True})
    got = reply["choices"][0]["logprobs"]
    assert got["tokens"] == [f"token_id:{token}" for token in (prompt if echo else []) + greedy]

    # The first token of all has no probability.
    rows, first = (got["top_logprobs"][1:], 0) if echo else (got["top_logprobs"], len(prompt) - 1)
    errors = [
        max(abs(row[f"token_id:{token}"] - logprob) for token, logprob in zip(tokens, logprobs, strict=True))
        for row, tokens, logprobs in zip(rows, want["top_ids"][first:], want["top_logprobs"][first:], strict=True)
    ]
    assert statistics.median(errors) < MEDIAN and max(errors) < WORST, errors
    return reply["usage"]


def refusal(client: Client, model: str, prompt: list[int] | None = None) -> str:
    """The message with which a completion fails."""
    response = client.post("/v1/completions", {"model": model, "prompt": prompt or [1, 2, 3], "max_tokens": 1})
    assert response.status >= 400, response.text
    return response.json()["error"]["message"]
