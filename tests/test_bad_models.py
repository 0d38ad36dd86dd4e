"""A bad model file or prompt gets an error that names the cause, and the daemon keeps serving."""

import os
import shutil
import struct

import pytest
from conftest import Serve
from fixtures import MODELS, as_architecture, check, refusal
from harness import Daemon

GOOD = MODELS["llama"].read_bytes()


def patched(after: bytes, skip: int, new: bytes) -> bytes:
    at = GOOD.index(after) + len(after) + skip
    return GOOD[:at] + new + GOOD[at + len(new) :]


BAD = {
    "empty": (b"", "not a GGUF file"),
    "web-page": (b"<!DOCTYPE html>", "not a GGUF file"),
    "cut-in-header": (GOOD[:3000], "truncated"),
    "cut-in-weights": (GOOD[:-1000], "ends past the end of the file"),
    "huge-key-count": (patched(b"GGUF", 12, struct.pack("<Q", 2**62)), "keys do not fit"),
    "huge-string": (patched(b"general.name", 4, struct.pack("<Q", 2**40)), 'key "general.name"'),
    "no-layers": (patched(b"llama.block_count", 4, struct.pack("<I", 0)), "llama.block_count is 0"),
    "many-heads": (patched(b"llama.attention.head_count", 4, struct.pack("<I", 2**32 - 1)), "head_count is"),
    "other-width": (patched(b"llama.embedding_length", 4, struct.pack("<I", 128)), "[96, 384], but"),
    "other-architecture": (as_architecture("mamba"), 'no plugin serves the architecture "mamba"'),
    "other-quant": (patched(b"token_embd.weight", 20, struct.pack("<I", 99)), '"token_embd.weight": quant type 99'),
}


@pytest.fixture(scope="module")
def daemon(serve_module: Serve) -> Daemon:
    daemon = serve_module(models=[MODELS["qwen3"]], start=False)
    for name, (data, _) in BAD.items():
        (daemon.models_dir / f"{name}.gguf").write_bytes(data)
    return daemon.start()


def test_bad_files_are_named_and_not_listed(daemon: Daemon) -> None:
    listed = {model["id"] for model in daemon.tcp.call("/v1/models")["data"]}
    assert "qwen3" in listed and not listed & set(BAD)
    assert all(f"{name}.gguf" in daemon.log for name in BAD)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file(daemon: Daemon, name: str) -> None:
    message = refusal(daemon.tcp, name)
    assert BAD[name][1] in message and f"{name}.gguf" in message
    check(daemon.tcp, "qwen3", echo=False)


def test_an_unexplained_tensor(daemon: Daemon) -> None:
    (daemon.models_dir / "stray.gguf").write_bytes(GOOD.replace(b"blk.1.ffn_up.bias", b"blk.1.ffn_xy.bias"))
    assert "blk.1.ffn_xy.bias" in refusal(daemon.tcp, "stray")
    check(daemon.tcp, "qwen3", echo=False)


def test_a_prompt_beyond_the_context(daemon: Daemon) -> None:
    message = refusal(daemon.tcp, "qwen3", [65] * 5000)
    assert "5000" in message and "4096" in message
    check(daemon.tcp, "qwen3", echo=False)


def test_a_file_replaced_while_loaded(daemon: Daemon) -> None:
    path, new = daemon.models_dir / "replaced.gguf", daemon.models_dir / "new"
    shutil.copy(MODELS["llama"], path)
    check(daemon.tcp, "llama", "replaced", echo=False)
    os.replace(shutil.copy(MODELS["mixtral"], new), path)
    check(daemon.tcp, "mixtral", "replaced", echo=False)
    shutil.copy(MODELS["granitemoe"], path)
    check(daemon.tcp, "granitemoe", "replaced", echo=False)


@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
def test_a_file_damaged_during_a_reply(daemon: Daemon, damage: str) -> None:
    path = daemon.models_dir / f"{damage}.gguf"
    # A reply that cannot end before the damage is done.
    path.write_bytes(patched(b"llama.context_length", 4, struct.pack("<I", 2**17)))
    request = {"model": damage, "prompt": [1, 2, 3], "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    events = daemon.tcp.post("/v1/completions", request).events()
    next(event for event in events if event["choices"][0]["text"])
    with path.open("r+b") as file:
        if damage == "truncated":
            file.truncate(20_000)
        else:
            file.write(bytes(len(GOOD)))
    assert f"{damage}.gguf was truncated or overwritten" in list(events)[-1]["error"]["message"]

    assert f"{damage}.gguf" in refusal(daemon.tcp, damage)
    check(daemon.tcp, "qwen3", echo=False)
    path.write_bytes(GOOD)
    check(daemon.tcp, "llama", damage, echo=False)
