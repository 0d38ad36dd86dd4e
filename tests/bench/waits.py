#!/usr/bin/env python3
"""Time what a user waits for beside plain reading and writing, on two models from synth.py. Prints one JSON object.

HEARTH_BIN=target/release/hearth PYTHONPATH=tests tests/bench/waits.py q4.gguf q3.gguf -- --vram-mib 8192
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import measure
from harness import Daemon, running

TOKENS = 512


def arrivals(daemon: Daemon, path: str, body: dict[str, Any]) -> list[float]:
    return [time.perf_counter() for _ in daemon.tcp.post(path, body | {"model": "a", "stream": True}).events()]


def sampled_share(daemon: Daemon) -> float:
    """The speed of a sampled chat with penalties, as a share of greedy writing from the same token ids."""
    sampling = {"temperature": 0.7, "top_p": 0.95, "presence_penalty": 0.5, "repeat_penalty": 1.05}
    chat = {"messages": [{"role": "user", "content": "Count."}], "max_tokens": TOKENS, **sampling}
    text = "<|im_start|>user\nCount.<|im_end|>\n<|im_start|>assistant\n"
    greedy = {"prompt": text, "max_tokens": TOKENS, "temperature": 0}

    def seconds(path: str, body: dict[str, Any]) -> float:
        times = arrivals(daemon, path, body)
        return times[-1] - times[1]

    return statistics.median(seconds("/v1/completions", greedy) / seconds("/v1/chat/completions", chat) for _ in "123")


def longest_stall(daemon: Daemon, client: measure.Client, depth: int) -> float:
    """The longest gap in one reply while another request's long prompt is read."""
    body = {"prompt": client.text(64), "max_tokens": 3 * TOKENS, "temperature": 0}
    with ThreadPoolExecutor(1) as threads:
        writer = threads.submit(arrivals, daemon, "/v1/completions", body)
        time.sleep(0.5)
        client.ask(client.text(depth), 2)
        return max(later - earlier for earlier, later in pairwise(writer.result()))


def idle_cpu(daemon: Daemon) -> float:
    """Clock ticks of CPU time in an idle second."""
    assert daemon.process

    def ticks(pid: int = daemon.process.pid) -> int:
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    time.sleep(4)
    before = ticks()
    time.sleep(1)
    return ticks() - before


def figures(daemon: Daemon, depth: int) -> Iterator[tuple[str, float]]:
    def first_token(model: str, prompt: list[int]) -> float:
        return measure.Client(daemon.url, model, 0).ask(prompt, 8)[0]

    client = measure.Client(daemon.url, "a", time.time_ns())
    yield "first_use_s", first_token("a", client.text(64))
    first_token("b", client.text(64))
    client.ask(client.text(512), TOKENS)
    yield "switch_s", max(first_token(model, client.text(64)) for model in "baba")
    client.ask(client.text(512), TOKENS)
    yield "sampled_share", sampled_share(daemon)
    yield "longest_stall_s", longest_stall(daemon, client, depth)
    prefix = client.text(14_000)
    first_token("a", prefix)
    yield "idle_ticks", idle_cpu(daemon)
    daemon.stop()
    started = time.perf_counter()
    body = {"model": "a", "prompt": prefix + client.text(64), "max_tokens": 1}
    usage = daemon.start().tcp.call("/v1/completions", body)["usage"]
    yield "restart_s", time.perf_counter() - started
    yield "restart_cached_tokens", usage["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs=2)
    parser.add_argument("--depth", type=int, default=65536, help="tokens in the prompt that stalls a reply")
    parser.add_argument("flags", nargs="*", help="for hearth serve")
    args = parser.parse_intermixed_args()
    with running(dict(zip("ab", args.models, strict=True)), args.flags) as daemon:
        print(json.dumps({key: round(value, 3) for key, value in figures(daemon, args.depth)}))


if __name__ == "__main__":
    main()
