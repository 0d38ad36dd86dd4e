"""The real coding agents, set up by `hearth connect`, each doing a task with a model that recites a script.

They run only where loopback is the only network, so that they can reach nothing but the daemon:

    unshare --net --map-root-user sh -c 'ip link set lo up && pytest tests/api/test_agents.py'
"""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import Serve
from reciter import Line, call, recite

pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"], reason="needs a network namespace with only loopback"
)

KEY = "dummy-key-0123456789"
COMMANDS = {
    "claude": (["-p"], ["-p", "--continue"]),
    "codex": (["exec"], ["exec", "resume", "--last"]),
    "opencode": (["run"], ["run", "--continue"]),
}
# Without these, opencode waits for downloads that cannot come.
OFFLINE = {
    f"OPENCODE_DISABLE_{name}": "1" for name in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"]
}


class Agent:
    """An agent with an empty home, in a repository of its own, and the daemon that it talks to."""

    def __init__(self, name: str, folder: Path, serve: Serve, lines: list[Line], config: str = "") -> None:
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
        self.name, self.turns, self.project, home = name, 0, folder / "project", folder / "home"
        subprocess.run(["git", "init", "-q", self.project], check=True)
        (self.project / "one.txt").write_text("swordfish\n")
        (self.project / "two.txt").write_text("halibut\n")
        model = recite(folder / "local-moe.gguf", lines, piece=8)
        self.daemon = serve([model], ["--threads", 1], f'api_keys = ["{KEY}"]\nlog_prompts = true\n{config}')

        printed = json.loads(self.daemon.cli("connect", name, "--json").stdout)
        self.shell = "" if printed["file"] else printed["settings"]
        file = home / (printed["file"] or "~/unused").removeprefix("~/")
        file.parent.mkdir(parents=True)
        file.write_text(printed["settings"])
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "HEARTH_API_KEY": KEY, **OFFLINE}

    def say(self, prompt: str) -> str:
        """The agent's answer to the next turn of its conversation."""
        command = ["sh", "-c", f'{self.shell}exec "$@"', "-", self.name, *COMMANDS[self.name][self.turns > 0], prompt]
        self.turns += 1
        done = subprocess.run(
            command,
            cwd=self.project,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def count(self, name: str) -> int:
        return self.daemon.unix.call("/status")["counters"][name]


def read(agent: str, file: str) -> str:
    """The call with which an agent reads a file."""
    return {
        "claude": call("Read", file_path=file),
        "codex": call("exec_command", cmd=f"cat {file}"),
        "opencode": call("read", filePath=file),
    }[agent]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_task_and_a_second_turn(name: str, tmp_path: Path, serve: Serve) -> None:
    lines = [
        Line("halibut", "Both name a fish.", "I have read them."),
        Line("Compare the notes", f"{read(name, 'one.txt')}\n{read(name, 'two.txt')}", "I must read both."),
        Line("Anything to add", "That is all, søren.", "No."),
    ]
    agent = Agent(name, tmp_path, serve, lines)
    assert agent.say("Compare the notes").strip() == "Both name a fish."
    assert "swordfish" in agent.daemon.log

    first_turn, cached = agent.count("read_tokens"), agent.count("cached_tokens")
    assert agent.say("Anything to add?").strip() == "That is all, søren."
    second_turn, cached = agent.count("read_tokens") - first_turn, agent.count("cached_tokens") - cached
    print(f"{name}: read {first_turn} tokens, then {second_turn} with {cached} cached")
    assert second_turn < cached / 20
    assert agent.count("failed") == 0
