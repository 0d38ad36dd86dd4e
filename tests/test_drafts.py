"""Drafting through HTTP. As in test_reference.py, $HEARTH_TEST_FLAGS adds flags to `hearth serve`."""

import json
import os
import re
import shlex
from typing import Any

import pytest
from fixtures import FOLDER, MODELS, check
from harness import Daemon, Serve

FLAGS = shlex.split(os.environ.get("HEARTH_TEST_FLAGS", ""))
DRAFTED = [path.name.removesuffix(".draft.json") for path in sorted(FOLDER.glob("*.draft.json"))]
FILES = {path.stem: path for path in FOLDER.glob("drafts/*.gguf")}


@pytest.fixture(scope="module")
def daemon(serve_module: Serve) -> Daemon:
    models = {name: MODELS[name] for name in DRAFTED} | FILES | dict.fromkeys(["plain", "drafted"], MODELS["qwen3"])
    return serve_module(models=models, flags=FLAGS, config="[models.plain]\ndraft = false")


def counted(daemon: Daemon) -> dict[str, int]:
    """Right and wrong guesses so far."""
    # A stop string ends a reply before the engine has counted its last steps.
    daemon.tcp.call("/v1/completions", {"model": "plain", "prompt": [1], "max_tokens": 1})
    found = re.findall(r'hearth_guesses_total\{outcome="(\w+)"} (\d+)', daemon.tcp.get("/metrics").text)
    return {outcome: int(count) for outcome, count in found}


@pytest.mark.parametrize("name", DRAFTED)
def test_a_model_s_draft_is_used_and_changes_no_answer(daemon: Daemon, name: str) -> None:
    before = counted(daemon)
    check(daemon.tcp, name, echo=False)
    assert counted(daemon) != before and "is not used" not in daemon.log


def both(daemon: Daemon, request: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The choice, which must be the same with and without drafts, and the guesses that were right."""
    before = counted(daemon)
    plain = daemon.tcp.call("/v1/completions", request | {"model": "plain"})
    assert counted(daemon) == before
    drafted = daemon.tcp.call("/v1/completions", request | {"model": "drafted"})
    assert drafted["choices"] == plain["choices"]
    return drafted["choices"][0], counted(daemon)["right"] - before["right"]


def test_a_stop_string_among_guesses_ends_the_reply(daemon: Daemon) -> None:
    # The penalty wears the first token down, until the second takes over.
    bias = {ord("x"): 100, ord("y"): 40}
    request = {"prompt": [ord("x")] * 12, "max_tokens": 90, "temperature": 0, "logit_bias": bias}
    choice, right = both(daemon, request | {"frequency_penalty": 2, "stop": "xy"})
    assert (set(choice["text"]), choice["finish_reason"]) == ({"x"}, "stop") and right >= 7


def test_what_a_schema_forces_is_taken_in_a_step(daemon: Daemon) -> None:
    # The vocabulary spells capitals in one way only, and nothing here repeats.
    text = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    form = {"type": "json_schema", "json_schema": {"name": "letters", "schema": {"const": text}}}
    choice, right = both(daemon, {"prompt": [1, 2, 3], "max_tokens": 40, "temperature": 0, "response_format": form})
    assert json.loads(choice["text"]) == text and right >= 7


def test_a_draft_file_comes_and_goes_while_the_daemon_runs(serve: Serve) -> None:
    daemon = serve(models={"m": MODELS["gemma4"]}, flags=FLAGS)
    draft, whole = daemon.models_dir / "mtp-m-Q8_0.gguf", FILES["mtp-gemma4"].read_bytes()
    check(daemon.tcp, "gemma4", "m", echo=False)
    for contents, line in [
        (whole[:50_000], "a draft is not used: .*mtp-m-Q8_0.gguf"),
        (FILES["mtp-deepseek4"].read_bytes(), "a draft is not used: .*mtp-m-Q8_0.gguf"),
        (whole, "its draft is .*mtp-m-Q8_0.gguf"),
    ]:
        logged = len(daemon.log)
        draft.unlink(missing_ok=True)
        draft.write_bytes(contents)
        check(daemon.tcp, "gemma4", "m", echo=False)
        assert re.search(line, daemon.log[logged:])
    assert [model["id"] for model in daemon.tcp.call("/v1/models")["data"]] == ["m"]
    draft.unlink()
    check(daemon.tcp, "gemma4", "m", echo=False)
