"""One daemon for the tests that change nothing in it."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from conftest import daemons
from harness import Client, Daemon
from reciter import recite

from .stage import LINES, OTHERWISE


@pytest.fixture(scope="package")
def models(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    folder = tmp_path_factory.mktemp("models")
    return {
        "actor": recite(folder / "actor.gguf", LINES, OTHERWISE),
        "small": recite(folder / "small.gguf", LINES, OTHERWISE, thinks=False, context=256),
    }


@pytest.fixture(scope="package")
def daemon(models: dict[str, Path]) -> Iterator[Daemon]:
    for serve in daemons():
        yield serve(models, ["--threads", 1], 'default_model = "actor"')


@pytest.fixture
def client(daemon: Daemon) -> Client:
    return daemon.tcp


@pytest.fixture(scope="package", params=["tcp", "socket"])
def uds(request: pytest.FixtureRequest, daemon: Daemon) -> str | None:
    """Runs a test on both transports: the socket's path, or None for TCP."""
    return str(daemon.socket) if request.param == "socket" else None
