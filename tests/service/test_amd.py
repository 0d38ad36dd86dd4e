"""With AMD's real library and no card."""

import os
from pathlib import Path

import pytest
from harness import Serve

from .talk import GREETING, ask


@pytest.mark.skipif("ROCM_PATH" not in os.environ or Path("/dev/kfd").exists(), reason="needs ROCm, and no AMD card")
def test_the_daemon_says_so_and_serves_from_the_cpu(serve: Serve, actor: Path) -> None:
    daemon = serve([actor])
    assert ask(daemon.tcp) == GREETING
    assert "AMD's driver offers no card" in daemon.log
    assert daemon.stop() == 0
