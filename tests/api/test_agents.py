"""The real coding agents, set up by `hearth connect`, each doing a task with a model that recites a script.

They run only where loopback is the only network, so that they can reach nothing but the daemon:

    unshare --net --map-root-user sh -c 'ip link set lo up && pytest tests/api/test_agents.py'
"""

import base64
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import Serve
from harness import wait_for
from reciter import Line, call, recite

pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"], reason="needs a network namespace with only loopback"
)

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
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
        (self.project / "dot.png").write_bytes(base64.b64decode(PNG))
        model = recite(folder / "local-moe.gguf", lines, piece=8)
        self.daemon = serve([model], ["--threads", 1], f'api_keys = ["{KEY}"]\nlog_prompts = true\n{config}')

        printed = json.loads(self.daemon.cli("connect", name, "--json").stdout)
        self.shell = "" if printed["file"] else printed["settings"]
        self.file = file = home / (printed["file"] or "~/unused").removeprefix("~/")
        file.parent.mkdir(parents=True)
        file.write_text(printed["settings"])
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "HEARTH_API_KEY": KEY, **OFFLINE}

    def say(self, prompt: str, *flags: str, status: int = 0) -> str:
        """The agent's answer to the next turn of its conversation."""
        command = ["sh", "-c", f'{self.shell}exec "$@"', "-", self.name, *COMMANDS[self.name][self.turns > 0]]
        command += [prompt, *flags]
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
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def count(self, name: str) -> int:
        return self.daemon.unix.call("/status")["counters"][name]

    def edit(self, old: str, new: str) -> None:
        """Changes the settings that `hearth connect` gave."""
        assert old in self.file.read_text()
        self.file.write_text(self.file.read_text().replace(old, new))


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


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_an_image_in_a_result_does_not_stop_the_agent(name: str, tmp_path: Path, serve: Serve) -> None:
    look = call("view_image", path="dot.png") if name == "codex" else read(name, "dot.png")
    agent = Agent(name, tmp_path, serve, [Line("reads only text", "I cannot see."), Line("Look at it", look)])
    assert agent.say("Look at it").strip() == "I cannot see."


def test_claude_finds_a_deferred_tool_without_losing_the_cache(tmp_path: Path, serve: Serve) -> None:
    lines = [
        Line("No scheduled jobs", "None are due."),
        Line('"name": "CronList"', call("CronList")),
        Line("List the jobs", call("ToolSearch", query="select:CronList", max_results=1)),
    ]
    agent = Agent("claude", tmp_path, serve, lines)
    assert agent.say("List the jobs").strip() == "None are due."
    assert agent.count("cached_tokens") > 1.8 * agent.count("read_tokens")


def test_claude_compacts_after_an_overflow(tmp_path: Path, serve: Serve) -> None:
    lines = [
        Line("<summary>", "<summary>We spoke of digits.</summary>"),
        Line("spoke of digits", "I recall."),
        Line("Note this", "Noted."),
    ]
    agent = Agent("claude", tmp_path, serve, lines, "context = 44000")
    agent.shell += "unset CLAUDE_CODE_MAX_CONTEXT_TOKENS\n"
    assert [agent.say(f"Note this: {digit * 5000}").strip() for digit in "012"] == ["Noted."] * 2 + ["I recall."]


def test_codex_takes_a_namespaced_call_and_a_schema(tmp_path: Path, serve: Serve) -> None:
    lines = [Line('"goal":null', '{"goal": false}'), Line("Any aims", call("goals__get_goal"))]
    agent = Agent("codex", tmp_path, serve, lines)
    schema = {"type": "object", "properties": {"goal": {"type": "boolean"}}, "required": ["goal"]}
    (agent.project / "schema.json").write_text(json.dumps(schema))
    assert json.loads(agent.say("Any aims?", "--output-schema", "schema.json")) == {"goal": False}


def test_codex_takes_a_custom_call(tmp_path: Path, serve: Serve) -> None:
    patch = "*** Begin Patch\n*** Add File: new.txt\n+a < b\n*** End Patch"
    lines = [Line("A new.txt", "Written."), Line("Add a file", call("apply_patch", input=patch))]
    agent = Agent("codex", tmp_path, serve, lines, 'aliases = {"*" = "local-moe"}')
    assert agent.say("Add a file", "--model", "gpt-5.5", "--sandbox", "workspace-write").strip() == "Written."
    assert (agent.project / "new.txt").read_text() == "a < b\n"


def test_codex_takes_the_daemon_for_ollama(tmp_path: Path, serve: Serve) -> None:
    agent = Agent("codex", tmp_path, serve, [Line("Greet me", "Hello.")])
    agent.daemon.config.write_text("api_keys = []")
    wait_for(lambda: agent.daemon.tcp.get("/api/tags").status == 200)
    agent.file.unlink()
    agent.env["CODEX_OSS_BASE_URL"] = f"{agent.daemon.url}/v1"
    assert agent.say("Greet me", "--oss", "--local-provider", "ollama", "--model", "local-moe").strip() == "Hello."


@pytest.mark.parametrize("package", ["anthropic", "openai"])
def test_opencode_with_other_protocols(package: str, tmp_path: Path, serve: Serve) -> None:
    lines = [Line("swordfish", "A fish.", "Seen."), Line("Read the note", read("opencode", "one.txt"), "Reading.")]
    agent = Agent("opencode", tmp_path, serve, lines)
    agent.edit("openai-compatible", package)
    assert agent.say("Read the note").strip() == "A fish."
