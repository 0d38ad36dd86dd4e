"""A model's file changes while it is loaded, and on a card pinned."""

import os
import random
import shutil
from pathlib import Path

import pytest
from conftest import Serve
from harness import wait_for

from .replies import Judge, complete, completion, text
from .subjects import BUDGET, PAIR, card, launch, say

(_, FIRST), (OTHER, SECOND) = PAIR.items()


@pytest.mark.parametrize("damage", ["truncated", "overwritten", "replaced", "deleted"])
def test_a_file_that_changes_while_it_is_loaded(serve: Serve, damage: str) -> None:
    daemon, prompt = launch(serve), text(random.Random(0), 20)
    path = Path(shutil.copyfile(FIRST, daemon.models_dir / "victim.gguf"))
    # The other model keeps the card open, and with it the pins of models that were on it.
    judge, expected = Judge(daemon.tcp, OTHER), complete(daemon.tcp, OTHER, prompt)
    complete(daemon.tcp, "victim", prompt)
    if BUDGET:
        pinned = wait_for(lambda: (now := card(daemon, "victim")) and now["pinned_bytes"], 60)
        say(f"{pinned >> 10} KiB or more are pinned")
    new = Path(shutil.copyfile(SECOND, path.with_suffix(".new"))) if damage == "replaced" else None
    events = daemon.tcp.post("/v1/completions", completion("victim", prompt, 4000) | {"stream": True}).events()
    next(event for event in events if event["choices"][0]["logprobs"])
    if damage in ("truncated", "overwritten"):
        os.truncate(path, 4096) if damage == "truncated" else shutil.copyfile(SECOND, path)
        assert "victim.gguf" in list(events)[-1]["error"]["message"]
    else:
        # The running reply keeps the old file, and later ones get the new one.
        new.replace(path) if new else path.unlink()
        assert all("error" not in next(events) for _ in range(20))
        events.close()
    judge.check(complete(daemon.tcp, OTHER, prompt), expected)
    wait_for(lambda: not daemon.holds(path))
    if damage in ("truncated", "deleted"):
        assert daemon.tcp.post("/v1/completions", completion("victim", prompt, 1)).status >= 400
    else:
        judge.check(complete(daemon.tcp, "victim", prompt), expected)
    assert daemon.tcp.call("/health") == {"status": "ok"}
    say(f"{damage}: the daemon works; {judge}")
    path.unlink(missing_ok=True)
    wait_for(lambda: not daemon.holds(path))
