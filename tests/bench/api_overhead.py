"""What the API layer adds to a 100 KB request whose prefix is cached, for each protocol.

A conversation of source code grows by one message a request. From the time that a client waits for the one-token
reply, the time of the engine's steps is taken off: what is left is HTTP, JSON, the template, the tokenizer and the
search of the cache. Prints medians in milliseconds.

    HEARTH_BIN=target/release/hearth PYTHONPATH=tests python tests/bench/api_overhead.py
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import ROOT, Client, running
from reciter import recite

SIZE, MESSAGE, TOOLS = 100_000, 2000, 12
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat", "/v1/messages/count_tokens"]


def body(path: str, turn: int) -> bytes:
    """Like an agent's request: tools, a system prompt and many turns."""
    source = "".join(file.read_text() for file in sorted(ROOT.glob("daemon/*/src/**/*.rs")))
    parts = [source[start : start + MESSAGE] for start in range(0, SIZE, MESSAGE)]
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in ["path", "text"]}}
    tools: list[dict[str, Any]] = [{"name": f"tool{i}", "description": parts[i]} for i in range(TOOLS)]
    if path.startswith("/v1/messages"):
        tools = [tool | {"input_schema": schema} for tool in tools]
    elif path == "/v1/responses":
        tools = [tool | {"type": "function", "parameters": schema} for tool in tools]
    else:
        tools = [{"type": "function", "function": tool | {"parameters": schema}} for tool in tools]
    texts = [*parts[TOOLS + 1 :], *["Go on.", "Yes."] * turn]
    messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]
    messages.insert(0, {"role": "system", "content": parts[TOOLS]})
    fields = {"tools": tools, "stream": False, "max_tokens": 1, "options": {"num_predict": 1}}
    return json.dumps({"input" if path == "/v1/responses" else "messages": messages, **fields}).encode()


def engine_seconds(client: Client) -> float:
    counters = client.call("/status")["counters"]
    return float(counters["read_seconds"] + counters["write_seconds"])


def measure(client: Client, path: str, runs: int) -> dict[str, float]:
    waits, added = [], []
    for turn in range(runs + 1):
        data, before = body(path, turn), engine_seconds(client)
        start = time.perf_counter()
        response = client.post(path, data)
        text = response.text
        waits.append(time.perf_counter() - start)
        assert response.status == 200, text
        added.append(waits[-1] - (engine_seconds(client) - before))
    median = {"wait_ms": statistics.median(waits[1:]), "added_ms": statistics.median(added[1:])}
    return {"bytes": len(data)} | {key: round(seconds * 1000, 2) for key, seconds in median.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, nargs="?", help="a GGUF file; by default a tiny one")
    parser.add_argument("--paths", nargs="+", default=PATHS)
    parser.add_argument("--runs", type=int, default=31)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running([args.model or recite(Path(folder, "tiny.gguf"))]) as daemon:
        for path in args.paths:
            print(path, json.dumps(measure(daemon.tcp, path, args.runs)))


if __name__ == "__main__":
    main()
