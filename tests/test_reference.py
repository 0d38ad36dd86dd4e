"""Each architecture against transformers, through HTTP. Needs only the binary with its plugins, and pytest.

$HEARTH_TEST_FLAGS adds flags to `hearth serve`, and $HEARTH_TEST_CONFIG is the text of its hearth.toml:

    HEARTH_BIN=target/release/hearth HEARTH_TEST_FLAGS="--vram-mib 2048" pytest tests/test_reference.py
"""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import Serve
from fixtures import MODELS, check, expected
from harness import Daemon, wait_for


@pytest.fixture(scope="module")
def daemon(serve_module: Serve) -> Daemon:
    flags = shlex.split(os.environ.get("HEARTH_TEST_FLAGS", ""))
    return serve_module(models=MODELS, flags=flags, config=os.environ.get("HEARTH_TEST_CONFIG", ""))


@pytest.mark.parametrize("name", MODELS)
def test_read_at_once_then_written(daemon: Daemon, name: str) -> None:
    check(daemon.tcp, name)


@pytest.mark.parametrize("name", MODELS)
def test_continued_from_the_prompt_cache(daemon: Daemon, name: str) -> None:
    check(daemon.unix, name, echo=False)
    usage = check(daemon.unix, name, echo=False, written=5)
    assert usage["prompt_tokens_details"]["cached_tokens"] >= len(expected(name)["prompt"]) - 1


@pytest.mark.parametrize("name", MODELS)
def test_beside_other_requests(daemon: Daemon, name: str) -> None:
    other = {"model": name, "prompt": expected(name)["prompt"][::-7], "max_tokens": 60, "seed": 1}
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(daemon.tcp.call, "/v1/completions", other)]
        jobs += [pool.submit(check, daemon.tcp, name, echo=n == 0, written=n) for n in (0, 1, 7)]
        for job in jobs:
            job.result()


def test_kv_in_8_bits_is_close_and_shares_no_cached_state(serve: Serve) -> None:
    daemon, prompt = serve(models=[MODELS["qwen3"]]), expected("qwen3")["prompt"]

    def ask() -> tuple[int, list[float]]:
        request = {"model": "qwen3", "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 4}
        reply = daemon.tcp.call("/v1/completions", request)
        best = sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], best

    _, whole = ask()
    assert ask()[0] > 0
    daemon.config.write_text('[models.qwen3]\nkv = "q8"')
    packed = wait_for(lambda: answer[1] if (answer := ask())[0] == 0 else None)
    assert packed != whole and packed == pytest.approx(whole, abs=0.1)
    assert ask()[0] > 0
