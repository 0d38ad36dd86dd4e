#!/usr/bin/env python3
"""Measure a model's perplexity on a text file through a running daemon.

The chunks and the scored tokens are those of `llama-perplexity -f TEXT -c CONTEXT --chunks N`, so that the two figures
can be compared: each chunk is read on its own, and its second half is scored.
"""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

from measure import post


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8437")
    parser.add_argument("--context", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--chunks", type=int, help="default: all")
    args = parser.parse_args()

    def tokenize(text: str) -> list[int]:
        request = {"model": args.model, "content": text, "add_special": True}
        return json.load(post(f"{args.url}/tokenize", request))["tokens"]

    bos, tokens = tokenize(""), tokenize(args.text.read_bytes().decode().removesuffix("\n"))
    starts = range(0, len(tokens) - args.context + 1, args.context)[: args.chunks]
    if not starts:
        sys.exit(f"{args.text} has {len(tokens)} tokens, less than one chunk")
    losses: list[float] = []
    for number, start in enumerate(starts, 1):
        chunk = bos + tokens[start + len(bos) : start + args.context]
        request = {"model": args.model, "prompt": chunk, "max_tokens": 0, "echo": True, "logprobs": 0}
        logprobs = json.load(post(f"{args.url}/v1/completions", request))["choices"][0]["logprobs"]["token_logprobs"]
        losses += [-logprob for logprob in logprobs[args.context // 2 + 1 : args.context]]
        print(f"[{number}]{math.exp(statistics.fmean(losses)):.4f}", end=",", file=sys.stderr, flush=True)
    perplexity = math.exp(statistics.fmean(losses))
    error = perplexity * statistics.stdev(losses) / math.sqrt(len(losses))
    print(f"\nperplexity {perplexity:.4f} +/- {error:.5f}: {len(losses)} of {len(starts) * args.context} tokens scored")


if __name__ == "__main__":
    main()
