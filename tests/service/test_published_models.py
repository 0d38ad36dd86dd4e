"""Trained models, pulled by name from Hugging Face. That is 3 GB, so it runs only with $HEARTH_DOWNLOAD set."""

import os

import pytest
from harness import Serve

from .talk import ask

pytestmark = pytest.mark.skipif(not os.environ.get("HEARTH_DOWNLOAD"), reason="downloads; set HEARTH_DOWNLOAD=1")


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_pulled_model_answers_sensibly(serve: Serve, name: str) -> None:
    daemon = serve(start=False)
    first = daemon.cli("run", name, "What is the capital of France?", "--temperature", 0, timeout=1800)
    assert "Paris" in first.stdout, first.stderr
    daemon.start()
    assert "Rome" in ask(daemon.tcp, "What is the capital of Italy?", name)
    assert "Tokyo" in ask(daemon.unix, "What is the capital of Japan?", name)
    assert "has not changed" in daemon.cli("pull", name).stderr
