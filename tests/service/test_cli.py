"""The commands, as a user types them."""

import hashlib
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import threading
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import pytest
from harness import BINARY, Daemon, Serve, wait_for

from .talk import GREETING, ask


def result(daemon: Daemon, *args: object) -> Any:
    done = daemon.cli(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Terminal:
    def __init__(self, side: int, process: subprocess.Popen[bytes]) -> None:
        self.side, self.process = side, process

    def until(self, text: str) -> str:
        shown = b""
        while text.encode() not in shown:
            assert select.select([self.side], [], [], 30)[0], f"no {text!r} in {shown!r}"
            shown += os.read(self.side, 1)
        return shown.decode()

    def enter(self, keys: str) -> None:
        self.until("> ")
        os.write(self.side, keys.encode())


@contextmanager
def terminal(daemon: Daemon, *args: str) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    env = {key: value for key, value in daemon.env.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    process = subprocess.Popen([BINARY, *args], env=env, preexec_fn=lambda: os.login_tty(theirs))
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_run_starts_a_daemon_for_itself_and_keeps_thinking_out_of_the_answer(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], start=False)
    done = daemon.cli("run", "actor", "say", "hello")
    assert (done.returncode, done.stdout, done.stderr.strip()) == (0, GREETING + "\n", "A greeting.")
    assert not daemon.socket.exists() and daemon.state_dir.stat().st_mode & 0o077 == 0
    assert daemon.cli("run", stdin="hello\n").stdout == GREETING + "\n"
    assert daemon.cli("run", "actor", "read this:", stdin="hello").stdout == GREETING + "\n"
    assert result(daemon, "run", "actor", "hello")["choices"][0]["message"]["content"] == GREETING


@pytest.fixture
def hub(actor: Path) -> Iterator[dict[str, str]]:
    """The environment for a stand-in for Hugging Face, on which each repository has `actor` under its own name."""
    data = actor.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            name = f"{self.path.split('/')[4]}-Q8_0.gguf"
            file = {"type": "file", "path": name, "size": len(data), "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
            body = json.dumps([file]).encode() if self.path.startswith("/api/") else data
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": ""}
        server.shutdown()


def test_run_pulls_what_is_absent_and_pull_fills_the_daemons_folder(serve: Serve, hub: dict, tmp_path: Path) -> None:
    daemon = serve(flags=["--models-dir", tmp_path], config="vram_mib = 0", env=hub)
    first, second = (daemon.cli("run", "someone/first", "hello") for _ in range(2))
    assert first.stdout == second.stdout == GREETING + "\n"
    assert "Downloading first-Q8_0.gguf" in first.stderr and second.stderr.strip() == "A greeting."
    pulled = result(daemon, "pull", "someone/second")
    assert pulled == {"name": "second-Q8_0", "path": str(tmp_path / "someone/second/second-Q8_0.gguf")}
    with terminal(daemon, "pull", "someone/third") as screen:
        assert "━━━━" in screen.until("hearth run third-Q8_0")


def test_add_links_what_all_may_read_and_copies_the_rest(serve: Serve, actor: Path) -> None:
    daemon = serve()
    daemon.models_dir.chmod(0o2775)
    for name, mode in [("open", 0o644), ("private", 0o600)]:
        file = daemon.home / f"{name}.gguf"
        file.write_bytes(actor.read_bytes())
        file.chmod(mode)
        assert "hearth add" in daemon.cli("run", file, "hello").stderr
        added = Path(result(daemon, "add", file)["path"])
        assert added.samefile(file) == (name == "open") and added.stat().st_mode & 0o040
        assert daemon.cli("run", name, "hello").stdout == GREETING + "\n"
        assert "there already" in daemon.cli("add", file).stderr
    (daemon.home / "bad.gguf").write_text("text")
    assert daemon.cli("add", daemon.home / "bad.gguf").returncode == 1
    assert sorted(path.name for path in daemon.models_dir.iterdir()) == ["open.gguf", "private.gguf"]


def test_the_program_alone_has_every_family(tmp_path: Path) -> None:
    def plugins(program: Path) -> dict[str, str | None]:
        done = subprocess.run([program, "doctor", "--json", "--vram-mib", "0"], capture_output=True, env={})
        return {plugin["name"]: plugin["file"] for plugin in json.loads(done.stdout)["plugins"]}

    beside, alone = plugins(BINARY), plugins(Path(shutil.copy(BINARY, tmp_path)))
    assert beside.keys() == alone.keys() and all(beside.values()) and not any(alone.values())


def test_errors_name_the_cause(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], start=False)
    cases = [
        (["run", "actress", "hello"], "actress"),
        (["run", "actor"], "there is no prompt"),
        (["rm", "actress"], "actress"),
        (["ps"], "no daemon is running"),
        (["pull", "nothing"], "nor in the catalog"),
        (["serve", "--threads", "0"], "--threads"),
        (["serve", "--config", daemon.home / "absent.toml"], "absent.toml"),
    ]
    for command, cause in cases:
        done = daemon.cli(*command)
        assert (done.returncode, done.stdout) == (1, "") and cause in done.stderr, command


def test_a_chat_dims_thinking_and_survives_ctrl_c(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], start=False)
    with terminal(daemon, "run") as chat:
        chat.enter("ramble\r")
        chat.until("on and on")
        os.write(chat.side, b"\x03")
        chat.until("stopped")
        wait_for(lambda: daemon.unix.call("/status")["counters"]["cancelled"] == 1)
        chat.enter("hello\r")
        assert "\x1b[2mA" in chat.until(GREETING)
        chat.enter("\x04")
        assert chat.process.wait(30) == 0
    assert not daemon.socket.exists()


def test_its_own_daemon_ends_when_run_is_killed(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], start=False)
    with terminal(daemon, "run") as chat:
        chat.until("> ")
        assert "such as `hearth run`" in daemon.cli("serve", "--listen", "off").stderr
        chat.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not daemon.socket.exists())


def test_replies_and_file_names_cannot_drive_the_terminal(serve: Serve, actor: Path) -> None:
    name = "red\x1b[31m\u009b"
    daemon = serve({name: actor})
    (daemon.models_dir / f"bad-{name}.gguf").write_text("not a model")
    commands = [["run", name, "controls"], ["ls"], ["ps"], ["cache", "ls"], ["connect", "claude"], ["load", "other"]]
    shown = [daemon.cli(*command, *form) for command in commands for form in [[], ["--json"]]]
    for text in [daemon.log, *(done.stdout + done.stderr for done in shown)]:
        assert "\\u001b" in text or "\\u{1b}" in text
        assert not set(text) & {"\x1b", "\x07", "\u009b"}
    assert json.loads(shown[1].stdout)["choices"][0]["message"]["content"] == "\x1b]0;title\x07 \u009b2J"


def test_models_are_listed_loaded_unloaded_and_removed(serve: Serve, actor: Path) -> None:
    daemon = serve({"actor": actor, "double": actor}, config='[aliases]\nlead = "actor"\n"*" = "actor"')
    listed = [(model["name"], model["aliases"], model["bytes"]) for model in result(daemon, "ls")["models"]]
    assert listed == [("actor", ["lead"], actor.stat().st_size), ("double", [], actor.stat().st_size)]
    assert [line.split()[0] for line in daemon.cli("ls").stdout.splitlines()] == ["NAME", "actor", "double"]

    forecast = result(daemon, "load", "lead", "--dry-run")
    assert (forecast["ram_bytes"], forecast["disk_bytes"]) == (actor.stat().st_size, 0)
    assert forecast["summary"].endswith("all layers on the CPU, and a context of 131072 tokens; it fits")
    assert result(daemon, "ps")["models"] == []
    assert result(daemon, "load", "lead", "--keep-alive", "forever") == {"loaded": "actor"}
    assert daemon.cli("ps").stdout.splitlines()[-1].split() == "actor CPU 0 B 131072 0.0 stays loaded".split()
    assert result(daemon, "unload", "lead") == {"unloaded": ["actor"]}
    assert result(daemon, "ps")["models"] == []

    for slip in [["rm", "lead"], ["rm", "slip"], ["cache", "clear", "slip"], ["load", "slip"]]:
        assert daemon.cli(*slip).returncode == 1, slip
    assert ask(daemon.tcp, model="double") == GREETING
    assert result(daemon, "rm", "double")["files"] == [str(daemon.models_dir / "double.gguf")]
    assert result(daemon, "ps")["models"] == [] and actor.exists()
    assert [model["name"] for model in result(daemon, "ls")["models"]] == ["actor"]


def test_the_cache_is_listed_and_cleared_with_no_daemon_running(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], start=False)
    prompt = result(daemon, "run", "actor", "hello " * 200)["usage"]["prompt_tokens"]
    [entry] = result(daemon, "cache", "ls")["cache"]
    assert entry["model"] == "actor" and entry["tokens"] >= 0.9 * prompt and entry["disk_bytes"] > 0
    assert daemon.cli("cache", "clear").stdout == f"Cleared {entry['tokens']} tokens\n"
    assert result(daemon, "cache", "ls")["cache"] == []


def test_connect_gives_settings_that_parse_with_the_context_and_without_the_key(serve: Serve, actor: Path) -> None:
    name = 'it\'s "my" $model'
    daemon = serve({name: actor}, config='context = 32768\napi_keys = "secret"')
    claude, codex, opencode = (daemon.cli("connect", agent).stdout for agent in ["claude", "codex", "opencode"])
    assert "secret" not in claude + codex + opencode

    shell = subprocess.check_output(["sh", "-c", claude + "env"], env={"HEARTH_API_KEY": "mine"}, text=True)
    env = dict(line.split("=", 1) for line in shell.splitlines())
    keys = ["ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
    assert [env[key] for key in keys] == [daemon.url, name, "mine", "32768"]

    settings = tomllib.loads(codex)
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == (name, 32768)
    assert (provider["base_url"], provider["env_key"]) == (f"{daemon.url}/v1", "HEARTH_API_KEY")

    provider = json.loads(opencode)["provider"]["hearth"]
    assert provider["options"] == {"baseURL": f"{daemon.url}/v1", "apiKey": "{env:HEARTH_API_KEY}"}
    assert provider["models"] == {name: {"limit": {"context": 32768, "output": 8192}}}


def test_config_prints_a_valid_default_and_warns_of_unknown_models(serve: Serve) -> None:
    daemon = serve(start=False)
    daemon.config.write_text(daemon.cli("config", "default").stdout + "[models.gone]\ntop_k = 1\n")
    [warning] = result(daemon, "config", "check")["warnings"]
    assert "gone" in warning
    shown = tomllib.loads(daemon.cli("config", "--threads", 3).stdout)
    assert (shown["threads"], shown["socket"], shown["models"]) == (3, str(daemon.socket), {"gone": {"top_k": 1}})


def test_doctor_checks_the_kernels_and_fails_on_a_bad_plugin(serve: Serve) -> None:
    daemon = serve(start=False)
    report = result(daemon, "doctor", "--vram-mib", 0)
    assert report["faults"] == [] and report["gpu"] is None and report["ram"] > 0 and report["plugins"]
    assert report["cpu_kernels"] and all(check["cosine"] >= 0.9999 for check in report["cpu_kernels"])

    (daemon.home / "broken.so").write_text("not a library")
    done = daemon.cli("doctor", "--vram-mib", 0, "--plugin-dir", daemon.home)
    assert done.returncode == 1 and "broken.so" in done.stdout
