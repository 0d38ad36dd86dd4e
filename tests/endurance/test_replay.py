"""An agent's conversation of 20 turns, with side requests, a model switch and a restart in the middle."""

import random
import signal
import string
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import pytest
from conftest import Serve
from fixtures import MODELS
from harness import Client, wait_for

from .replies import Judge, Reply, chat, complete, text
from .subjects import BUDGET, CHOSEN, COUNTING, NO_CACHE, PAIR, SCALE, card, complaints, launch, say

TURNS, SWITCH, RESTART, KILL = 20, 6, 10, 15
# Seconds of idleness after which the daemon writes to disk.
QUIET = 0.3
TEMPLATE = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}[assistant]\n"
Turn = Callable[[Client], Reply]


class Echoing:
    """A client that sends back exactly what was written."""

    def __init__(self, model: str, size: int) -> None:
        self.model, self.size, self.source = model, size, random.Random(1)
        self.history = text(self.source, 5 * size)

    def turn(self) -> Turn:
        prompt = self.history = self.history + text(self.source, self.size)
        return lambda client: complete(client, self.model, prompt)

    def hear(self, reply: Reply) -> int:
        """Returns how many tokens of the next prompt the daemon has read."""
        self.history = self.history + reply.ids
        return len(self.history) - 1


class Rewriting:
    """A chat client that sends back something else than was written, as agents do with tool calls and thinking."""

    def __init__(self, model: str, size: int) -> None:
        self.model, self.size, self.source = model, size, random.Random(2)
        self.messages: list[dict[str, str]] = []
        self.add("system", 5 * size)

    def add(self, role: str, length: int) -> None:
        content = "".join(self.source.choices(string.ascii_letters, k=length))
        self.messages = [*self.messages, {"role": role, "content": content}]

    def turn(self) -> Turn:
        self.add("user", self.size)
        messages = self.messages
        return lambda client: chat(client, self.model, messages)

    def hear(self, reply: Reply) -> int:
        self.add("assistant", 6)
        return reply.prompt


USUAL = [("qwen35", Echoing), ("qwen35", Rewriting), ("llama", Rewriting), ("flint", Rewriting)]


@pytest.mark.parametrize(("model", "kind"), list(product(PAIR, [Rewriting, Echoing])) if CHOSEN else USUAL)
def test_only_what_is_new_is_read(
    serve: Serve, tmp_path: Path, long: bool, model: str, kind: type[Echoing | Rewriting]
) -> None:
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    models = PAIR if model in PAIR else PAIR | {model: MODELS[model]}
    daemon, cold = (launch(serve, models, template=str(template), **more) for more in ({}, NO_CACHE))
    size = max(120, 50 * SCALE) if long else 30 if COUNTING else 10
    client, side, other = kind(model, size), random.Random(3), next(iter(PAIR.keys() - {model}))
    judge, known, read_before, cached, replied = Judge(cold.tcp, model), 0, 0, 0, 0.0
    for number in range(TURNS):
        assert not complaints(daemon)
        if number == SWITCH:
            complete(daemon.tcp, other, text(side, 20))
            daemon.unix.call("/admin/unload", {"model": model})
        elif number == RESTART:
            assert daemon.stop() == 0
            daemon.start()
        elif number == KILL:
            wait_for(partial(is_saved, daemon.state_dir / "prompts", replied, time.time()), 90)
            daemon.stop(signal.SIGKILL)
            daemon.start()
        turn = client.turn()
        reply, replied = turn(daemon.tcp), time.time()
        if long or number in (SWITCH, KILL):
            fresh = turn(cold.tcp)
            assert fresh.cached == 0
            judge.note(reply, fresh)
        if number in (SWITCH, RESTART, KILL):
            say(f"turn {number}: {reply.cached} of {reply.prompt} cached, {known} read before; {judge}")
        if reply.cached < known - 1:
            judge.faults.append(f"turn {number}: {reply.cached} of {known} cached")
        read_before, cached, known = read_before + known, cached + min(reply.cached, known), client.hear(reply)
        if long or number % 4 == 0:
            complete(daemon.tcp, model, text(side, 20), 2)
    resident = "".join(card(daemon, model).get("residency", []))
    say(f"{kind.__name__}: {cached} of {read_before} tokens that were read before came from the cache; {judge}")
    if BUDGET:
        say(f"{resident.count('1')} of {len(resident)} experts are on the GPU")
        assert card(daemon, model)
    assert cached >= 0.95 * read_before and not judge.faults, judge.faults


def is_saved(folder: Path, replied: float, idle: float) -> bool:
    """Whether the daemon has added to the folder since its reply, and has stopped although it is idle.

    It may have written all before the side request, whose own state can be too short to be worth writing.
    """
    changed = folder.stat().st_mtime
    still = time.time() - max(changed, idle + QUIET)
    return replied < changed and still > (3 if CHOSEN else 0.15) and not any(folder.glob("*.part"))
