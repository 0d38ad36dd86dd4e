"""Short ways to talk to the `actor` model."""

from collections.abc import Iterator
from typing import Any

from harness import Client

GREETING = "Good day to you."


def request(text: str = "hello", model: str = "actor", **fields: Any) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0, **fields}


def ask(client: Client, text: str = "hello", model: str = "actor") -> str:
    return client.call("/v1/chat/completions", request(text, model))["choices"][0]["message"]["content"]


def ramble(client: Client, **fields: Any) -> Iterator[Any]:
    """The rest of an endless reply that has begun."""
    events = client.post("/v1/chat/completions", request("ramble", stream=True, **fields)).events()
    next(event for event in events if event["choices"][0]["delta"].get("content"))
    return events
