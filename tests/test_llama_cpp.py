"""Each fixture, quantized by llama.cpp's tool, against llama-server on the same file. Skipped without them:

LLAMA_CPP_BIN=~/llama.cpp/build/bin pytest tests/test_llama_cpp.py -s

Both programs round activations to 8 bits, each in its own way, and models with random weights magnify that. So the
measure is llama.cpp's own distance from an F32 copy of the quantized weights, for which it rounds no activation.
"""

import os
import socket
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import Serve
from fixtures import MODELS, expected
from harness import TIMEOUT, Client, wait_for

TOOLS = Path(os.environ.get("LLAMA_CPP_BIN", ""))
pytestmark = pytest.mark.skipif(not (TOOLS / "llama-server").exists(), reason="needs $LLAMA_CPP_BIN")
Row = dict[int, float]


@contextmanager
def llama_server(model: Path) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    flags = ["--port", str(client.target), "--threads", "1", "--ctx-size", "512", "--parallel", "1", "--log-disable"]
    process = subprocess.Popen([TOOLS / "llama-server", "--model", model, *flags])

    def ready() -> bool:
        assert process.poll() is None, "llama-server ended"
        with suppress(ConnectionError):
            return client.get("/health").status == 200
        return False

    try:
        wait_for(ready, TIMEOUT)
        yield client
    finally:
        process.kill()
        process.wait()


def quantize(source: Path, target: Path, *how: str) -> Path:
    command = [TOOLS / "llama-quantize", "--allow-requantize", *how[:-1], source, target, how[-1], "1"]
    subprocess.run(command, check=True, capture_output=True)
    return target


def their_rows(model: Path, prompts: list[list[int]]) -> list[Row]:
    with llama_server(model) as client:
        return [their_row(client, prompt) for prompt in prompts]


def their_row(client: Client, prompt: list[int]) -> Row:
    # The bias keeps the one token that is written from being half a character, or the end.
    body = {"prompt": prompt, "n_predict": 1, "n_probs": 64, "temperature": 0, "logit_bias": [[ord("a"), 100]]}
    [written] = client.call("/completion", body | {"cache_prompt": False})["completion_probabilities"]
    return {top["id"]: top["logprob"] for top in written["top_logprobs"]}


def distance(rows: list[Row], theirs: list[Row]) -> float:
    """For the median position, the largest difference among the best tokens of `rows`, in nats."""
    best = [sorted(row, key=row.__getitem__)[-8:] for row in rows]
    pairs = zip(best, rows, theirs, strict=True)
    return statistics.median(max(abs(row[id] - other.get(id, -99)) for id in ids) for ids, row, other in pairs)


@pytest.mark.parametrize("name", MODELS)
def test_quantized_like_llama_cpp(serve: Serve, tmp_path: Path, name: str) -> None:
    # The fixtures' rows are too short for blocks of 256, so the tool mostly falls back to blocks of 32.
    path = quantize(MODELS[name], tmp_path / f"{name}.gguf", "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M")
    floats = quantize(path, tmp_path / "floats.gguf", "--pure", "F32")
    want = expected(name)
    prompt, positions = want["prompt"], range(3, len(want["prompt"]) - 1, 8)
    theirs, exact = (their_rows(model, [prompt[: at + 1] for at in positions]) for model in (path, floats))

    request = {"model": name, "prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 8}
    reply = serve(models=[path]).tcp.call("/v1/completions", request | {"return_tokens_as_token_ids": True})
    rows = reply["choices"][0]["logprobs"]["top_logprobs"]
    ours = [{int(id.removeprefix("token_id:")): value for id, value in rows[at + 1].items()} for at in positions]
    apart, our_error, their_error = distance(ours, theirs), distance(ours, exact), distance(theirs, exact)
    print(f"{name}: {apart:.3f} nats apart; from the F32 copy, Hearth {our_error:.3f} and llama.cpp {their_error:.3f}")
    assert apart < 2 * their_error and our_error < 1.5 * their_error
