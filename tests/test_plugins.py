"""Plugins built apart from Hearth, in tests/plugins: added, replaced and refused while the daemon runs."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from conftest import Serve
from fixtures import MODELS, as_architecture, check, refusal
from harness import ROOT, Daemon, wait_for

TARGET = ROOT / "target/plugins"


@pytest.fixture(scope="module")
def daemon(serve_module: Serve, tmp_path_factory: pytest.TempPathFactory) -> Daemon:
    build = ["cargo", "build", "--quiet", "--target-dir", str(TARGET)]
    subprocess.run(build, cwd=ROOT / "tests/plugins", check=True)
    daemon = serve_module(models=[MODELS["qwen3"]], flags=["--plugin-dir", tmp_path_factory.mktemp("plugins")])
    for name in ("plain", "newer"):
        (daemon.models_dir / f"{name}.gguf").write_bytes(as_architecture(name))
    return daemon


@pytest.fixture
def slot(daemon: Daemon) -> Iterator[Path]:
    """The path for a plugin. Afterwards the plugin is removed, and the daemon must have survived."""
    path = Path(daemon.flags[1], "family.so")
    yield path
    path.unlink()
    expect(daemon, 'no plugin serves the architecture "plain"')
    check(daemon.tcp, "qwen3", echo=False)


def install(slot: Path, plugin: str, mode: int = 0o644, share: float = 1) -> None:
    """Writes in place, as `cp` does, which is the harder case."""
    code = (TARGET / f"debug/lib{plugin}.so").read_bytes()
    slot.touch(mode)
    slot.chmod(mode)
    slot.write_bytes(code[: int(len(code) * share)])


def expect(daemon: Daemon, cause: str) -> None:
    request = {"model": "plain", "prompt": [1], "max_tokens": 1}
    wait_for(lambda: cause.replace('"', '\\"') in daemon.tcp.post("/v1/completions", request).text, timeout=10)


def expect_served(daemon: Daemon) -> None:
    expect(daemon, "text_completion")
    check(daemon.tcp, "llama", "plain")


def test_added_and_replaced_without_a_restart(daemon: Daemon, slot: Path) -> None:
    install(slot, "example")
    expect_served(daemon)
    install(slot, "panics")
    expect(daemon, "plugin panics: it panicked: lost among 36 tensors")
    install(slot, "example")
    expect_served(daemon)


def test_the_first_abi_still_works_and_an_unknown_op_is_named(daemon: Daemon, slot: Path) -> None:
    install(slot, "first")
    expect_served(daemon)
    assert "plugin first: it needs a newer Hearth: unknown variant `time_travel`" in refusal(daemon.tcp, "newer")


def test_another_abi(daemon: Daemon, slot: Path) -> None:
    install(slot, "second")
    expect(daemon, "family.so is refused: it is built for another ABI (hearth-plugin 2.0.0)")


def test_half_a_file(daemon: Daemon, slot: Path) -> None:
    install(slot, "example", share=0.1)
    expect(daemon, "family.so is refused: it is truncated")


def test_a_file_that_others_can_write(daemon: Daemon, slot: Path) -> None:
    install(slot, "example", mode=0o646)
    expect(daemon, "family.so is refused: other users can write to it")
    slot.chmod(0o644)
    expect_served(daemon)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_of_another_user(daemon: Daemon, slot: Path) -> None:
    install(slot, "example")
    os.chown(slot, 54321, -1)
    expect(daemon, "another user owns it")


def test_the_manual_shows_the_example_as_it_is() -> None:
    assert (ROOT / "tests/plugins/example/src/lib.rs").read_text() in (ROOT / "docs/plugins.md").read_text()
