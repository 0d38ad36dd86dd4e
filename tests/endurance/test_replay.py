"""An agent's conversation of 20 turns, with side requests, a model switch and a restart in the middle."""

import random
import signal
import string
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
from conftest import Serve
from fixtures import MODELS
from harness import Client, wait_for

from .replies import FLAGS, NO_CACHE, PAIR, Reply, assert_same, chat, complete, text

TURNS, SWITCH, RESTART, KILL = 20, 6, 10, 15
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


@pytest.mark.parametrize(
    ("model", "kind"), [("qwen35", Echoing), ("qwen35", Rewriting), ("llama", Rewriting), ("flint", Rewriting)]
)
def test_only_what_is_new_is_read(
    serve: Serve, tmp_path: Path, long: bool, model: str, kind: type[Echoing | Rewriting]
) -> None:
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    config = f"template = '{tmp_path / 'chat.jinja'}'\n"
    models = PAIR | {model: MODELS[model]}
    daemon, cold = (serve(models=models, flags=FLAGS, config=config + more) for more in ("", NO_CACHE))
    client, side, other = kind(model, 120 if long else 10), random.Random(3), next(iter(PAIR.keys() - {model}))
    known = read_before = cached = 0
    for number in range(TURNS):
        if number == SWITCH:
            assert daemon.cli("unload", model).returncode == 0
            complete(daemon.tcp, other, text(side, 20))
        elif number == RESTART:
            assert daemon.stop() == 0
            daemon.start()
        elif number == KILL:
            wait_for(partial(is_saved, daemon.state_dir / "prompts", time.time() + 0.1))
            daemon.stop(signal.SIGKILL)
            daemon.start()
        turn = client.turn()
        reply = turn(daemon.tcp)
        if long or number in (SWITCH, KILL):
            fresh = turn(cold.tcp)
            assert fresh.cached == 0
            assert_same(reply, fresh)
        assert reply.cached >= known - 1, f"turn {number}"
        read_before, cached, known = read_before + known, cached + min(reply.cached, known), client.hear(reply)
        if long or number % 4 == 0:
            complete(daemon.tcp, model, text(side, 20), 2)
    print(f"{model}: {cached} of {read_before} tokens that were read before came from the cache")
    assert cached >= 0.95 * read_before


def is_saved(folder: Path, since: float) -> bool:
    """Whether an idle daemon has added to the folder since a time, and then stopped."""
    changed = folder.stat().st_mtime
    return since < changed < time.time() - 0.15
