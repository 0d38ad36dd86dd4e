"""The model that the tests of the service and the command line talk to."""

from pathlib import Path

import pytest
from reciter import Line, recite


@pytest.fixture(scope="session")
def actor(tmp_path_factory: pytest.TempPathFactory) -> Path:
    lines = [
        Line("hello", "Good day to you.", thinking="A greeting."),
        Line("ramble", "on and on it goes, ", endless=True),
        Line("controls", "\x1b]0;title\x07 \u009b2J"),
        Line("markup", "Use <img src=x> like so:\n```html\n<b>bold</b>\n```\nDone."),
    ]
    return recite(tmp_path_factory.mktemp("models") / "actor.gguf", lines)
