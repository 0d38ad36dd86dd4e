"""Greedy replies with their log-probabilities, and when two of them count as the same."""

import os
import random
import shlex
from dataclasses import dataclass
from typing import Any

from fixtures import MODELS, WORST
from harness import Client

FLAGS = shlex.split(os.environ.get("HEARTH_TEST_FLAGS", "--threads 1"))
# One whose state cannot be rewound, and one whose state is all in pages.
PAIR = {name: MODELS[name] for name in ("qwen35", "llama")}
NO_CACHE = "cache_gpu_mib = 0\ncache_ram_mib = 0\ncache_disk_mib = 0\n"


@dataclass
class Reply:
    tokens: list[str]
    top: list[dict[str, float]]
    prompt: int
    cached: int

    @property
    def ids(self) -> list[int]:
        return [int(token.removeprefix("token_id:")) for token in self.tokens]


def text(source: random.Random, length: int) -> list[int]:
    return [source.randrange(376) for _ in range(length)]


def completion(model: str, prompt: list[int], tokens: int) -> dict[str, Any]:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "logit_bias": {"377": -100}}
    return body | {"logprobs": 8, "return_tokens_as_token_ids": True}


def complete(client: Client, model: str, prompt: list[int], tokens: int = 6) -> Reply:
    reply = client.call("/v1/completions", completion(model, prompt, tokens))
    logprobs = reply["choices"][0]["logprobs"]
    assert len(logprobs["tokens"]) == tokens
    return Reply(logprobs["tokens"], logprobs["top_logprobs"], *counts(reply))


def chat(client: Client, model: str, messages: list[dict[str, str]], tokens: int = 6) -> Reply:
    body = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0, "logit_bias": {"377": -100}}
    reply = client.call("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 8})
    rows = reply["choices"][0]["logprobs"]["content"]
    top = [{str(other["bytes"]): other["logprob"] for other in row["top_logprobs"]} for row in rows]
    return Reply([str(row["bytes"]) for row in rows], top, *counts(reply))


def counts(reply: Any) -> tuple[int, int]:
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_same(got: Reply, cold: Reply) -> None:
    """Steps of other sizes round differently, so replies may part at a near-tie, but nowhere else."""
    assert got.tokens and cold.tokens
    for ours, theirs, our_top, their_top in zip(got.tokens, cold.tokens, got.top, cold.top, strict=False):
        both = our_top.keys() & their_top.keys()
        assert len(both) >= 4 and all(abs(our_top[token] - their_top[token]) < WORST for token in both), (got, cold)
        if ours != theirs:
            assert their_top[theirs] - their_top[ours] < 2 * WORST, (got, cold)
            return
