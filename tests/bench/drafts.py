"""Times a trained model with and without drafts: on a file that it rewrites, and on text that cannot be guessed.

PYTHONPATH=tests HEARTH_BIN=target/release/hearth python tests/bench/drafts.py MODEL.gguf
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from harness import ROOT, Daemon, running

SOURCE = (ROOT / "daemon/engine/src/logits.rs").read_text()
# A small model would only copy, so the prompt goes as far as the first change, and the old name is barred.
OLD, NEW = "values", "scores"
BEGUN = SOURCE[: SOURCE.index(OLD)] + NEW
REWRITE = f"```rust\n{SOURCE}```\n\nThe same file, with `{OLD}` renamed to `{NEW}` everywhere:\n\n```rust\n{BEGUN}"
# Even draws from 30 tokens: pairs recur, so the lookup has guesses, which are right once in 30.
NOISE = {"seed": 1, "top_k": 30, "top_p": 1, "min_p": 0, "logit_bias": {str(token): 100 for token in range(1000, 1030)}}
CONFIG = "temperature = 100\n[models.plain]\ndraft = false\n"


def reply(daemon: Daemon, body: dict[str, Any]) -> tuple[str, dict[str, float]]:
    """The text, and what it added to the counters."""
    before = daemon.tcp.call("/status")["counters"]
    text = daemon.tcp.call("/v1/completions", body)["choices"][0]["text"]
    return text, {key: value - before[key] for key, value in daemon.tcp.call("/status")["counters"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    models = {"plain": args.model, "drafted": args.model}
    with running(models, config=CONFIG) as daemon:
        spellings = [daemon.tcp.call("/tokenize", {"model": "plain", "content": x + OLD}) for x in ("", " ")]
        barred = {str(spelling["tokens"][0]): -100 for spelling in spellings}
        cases: dict[str, dict[str, Any]] = {
            "rewrite": {"prompt": REWRITE, "temperature": 0, "logit_bias": barred},
            "noise": {"prompt": "Go on.", **NOISE},
        }
        for case, body in cases.items():
            body["max_tokens"] = args.tokens
            runs = [[reply(daemon, {**body, "model": name}) for name in models] for _ in range(args.runs)]
            plain, drafted = (
                statistics.median(added["written_tokens"] / added["write_seconds"] for _, added in side)
                for side in zip(*runs, strict=True)
            )
            right, guessed = (sum(run[1][1][f"{key}_tokens"] for run in runs) for key in ("accepted", "guessed"))
            same = sum(run[0][0] == run[1][0] for run in runs)
            print(f"{case}: {plain:.1f} and {drafted:.1f} tokens/s, {drafted / plain:.2f}x;", end=" ")
            print(f"{right} of {guessed} guesses right; the same text in {same} of {args.runs} runs")


if __name__ == "__main__":
    main()
