"""Greedy replies with their log-probabilities, and when two of them count as the same."""

import random
import statistics
from dataclasses import dataclass
from typing import Any

from fixtures import WORST
from harness import Client

from .subjects import COUNTING, SCALE

TOKENS, TOP = (16, 20) if COUNTING else (6, 8)
# 377 ends a fixture's reply.
GREEDY = {"temperature": 0, "logit_bias": {} if COUNTING else {"377": -100}}
# Of the distance between replies to unrelated prompts, the share that rounding may account for.
NOISE = 0.65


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
    return [source.randrange(100_000 if COUNTING else 376) for _ in range(length)]


def completion(model: str, prompt: list[int], tokens: int) -> dict[str, Any]:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, **GREEDY}
    return body | {"logprobs": TOP, "return_tokens_as_token_ids": True}


def complete(client: Client, model: str, prompt: list[int], tokens: int = TOKENS) -> Reply:
    reply = client.call("/v1/completions", completion(model, prompt, tokens))
    logprobs = reply["choices"][0]["logprobs"]
    assert len(logprobs["tokens"]) == tokens
    return Reply(logprobs["tokens"], logprobs["top_logprobs"], *counts(reply))


def chat(client: Client, model: str, messages: list[dict[str, str]], tokens: int = TOKENS) -> Reply:
    body = {"model": model, "messages": messages, "max_tokens": tokens, **GREEDY}
    reply = client.call("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": TOP})
    rows = reply["choices"][0]["logprobs"]["content"]
    top = [{str(other["bytes"]): other["logprob"] for other in row["top_logprobs"]} for row in rows]
    return Reply([str(row["bytes"]) for row in rows], top, *counts(reply))


def counts(reply: Any) -> tuple[int, int]:
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def distance(one: Reply, other: Reply) -> float:
    """The mean gap in nats. A token that only one of them lists is, in the other, at most as likely as the last."""
    gaps = []
    for ours, theirs in zip(one.top, other.top, strict=True):
        floors = min(ours.values()), min(theirs.values())
        gaps += [abs(ours.get(token, floors[0]) - theirs.get(token, floors[1])) for token in ours | theirs]
    return statistics.mean(gaps)


class Judge:
    """Compares one model's replies with a cold daemon's. Steps of other sizes, and other devices, round differently.

    A fixture's replies may therefore part at a near-tie, but nowhere else. A model that counts writes the same whatever
    came before its last token, and rounding changes its routing. So its log-probabilities must lie clearly nearer to
    the cold ones than those after another prompt with the same last token do.
    """

    def __init__(self, cold: Client, model: str) -> None:
        self.model, self.unrelated = model, 0.0
        self.gaps: list[float] = []
        self.faults: list[str] = []
        if COUNTING:
            prompts = ([*text(random.Random(f"unrelated {seed}"), 64 * SCALE), 5000] for seed in range(2))
            self.unrelated = distance(*(complete(cold, model, prompt) for prompt in prompts))

    def note(self, got: Reply, cold: Reply) -> None:
        """Keeps a fault for the end, so that a long run still gives all its figures."""
        try:
            self.check(got, cold)
        except AssertionError as fault:
            self.faults.append(str(fault)[:400])

    def check(self, got: Reply, cold: Reply) -> None:
        assert got.tokens and cold.tokens
        if COUNTING:
            assert got.tokens == cold.tokens, f"{self.model} wrote {got.tokens} for {cold.tokens}"
            self.gaps.append(gap := distance(got, cold))
            assert gap < NOISE * self.unrelated, f"{gap:.3f} nats, {got.cached} of {got.prompt} cached; {self}"
            return
        for ours, theirs, our_top, their_top in zip(got.tokens, cold.tokens, got.top, cold.top, strict=False):
            gaps = [abs(our_top[token] - their_top[token]) for token in our_top.keys() & their_top.keys()]
            self.gaps += gaps
            assert len(gaps) >= 4 and max(gaps) < WORST, (got, cold)
            if ours != theirs:
                assert their_top[theirs] - their_top[ours] < 2 * WORST, (got, cold)
                return

    def __str__(self) -> str:
        gaps, beside = self.gaps or [0], f", unrelated {self.unrelated:.3f}" if COUNTING else ""
        beside += f", {len(self.faults)} WRONG" if self.faults else ""
        return f"{self.model}: nats from cold: median {statistics.median(gaps):.3f}, worst {max(gaps):.3f}{beside}"
