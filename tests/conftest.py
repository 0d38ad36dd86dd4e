"""Fixtures that run the built `hearth`: target/debug/hearth, or the binary in $HEARTH_BIN.

def test_health(serve):
    daemon = serve(models=[path], flags=["--threads", 1], config='keep_alive = "1m"')
    assert daemon.tcp.get("/health").status == 200
"""

import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from harness import BINARY, Daemon, Serve


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--long", action="store_true", help="run the replay, the soak and the kills at full length")


@pytest.fixture
def long(request: pytest.FixtureRequest) -> bool:
    return request.config.getoption("--long")


def daemons() -> Iterator[Serve]:
    """Makes daemons from the arguments of `Daemon`, running unless `start=False`, and cleans up after them."""
    assert BINARY.exists(), f"{BINARY} is missing: run `cargo build`"
    made: list[Daemon] = []
    # pytest's own temporary paths can be too long for a socket's address.
    with tempfile.TemporaryDirectory(prefix="hearth-") as root:

        def make(*args: Any, start: bool = True, **options: Any) -> Daemon:
            made.append(Daemon(Path(root, str(len(made))), *args, **options))
            return made[-1].start() if start else made[-1]

        yield make
        for daemon in made:
            if daemon.process:
                daemon.stop(signal.SIGKILL)
                print(daemon.log[-20_000:])


serve = pytest.fixture(daemons, name="serve")
serve_module = pytest.fixture(daemons, name="serve_module", scope="module")
