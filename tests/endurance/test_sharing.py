"""Another program takes a real NVIDIA card's memory. The test fills the card, so nothing else should be using it."""

import ctypes
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
from conftest import Serve
from harness import Daemon, wait_for

from .replies import Judge, complete, completion, text
from .subjects import BUDGET, COUNTING, PAIR, card, complaints, launch, save, say

MODEL, WANTED, STEP = next(iter(PAIR)), 2048, 128


class Neighbour:
    """This process, as a user of the card. Sizes are in MiB."""

    def __init__(self) -> None:
        self.cuda, self.held, context = ctypes.CDLL("libcuda.so.1"), [], ctypes.c_void_p()
        assert self.cuda.cuInit(0) == self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert self.cuda.cuCtxSetCurrent(context) == 0

    def free(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert self.cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return free.value >> 20

    def take(self, mib: int) -> bool:
        """Like a game, it asks first, and leaves the driver a little."""
        address = ctypes.c_uint64()
        if self.free() < mib + 64 or self.cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(mib << 20)):
            return False
        self.held.append(address)
        return True

    def give_back(self, count: int) -> None:
        for _ in range(count):
            assert self.cuda.cuMemFree_v2(self.held.pop()) == 0


@pytest.fixture
def neighbour() -> Iterator[Neighbour]:
    """It leaves a card of `vram_mib`."""
    if not (Path("/dev/nvidiactl").exists() and COUNTING and BUDGET):
        pytest.skip("needs an NVIDIA card, two models from tests/bench/synth.py and a `vram_mib`")
    neighbour = Neighbour()
    assert neighbour.take(neighbour.free() - BUDGET)
    yield neighbour
    neighbour.give_back(len(neighbour.held))


def held_mib(daemon: Daemon) -> int:
    return wait_for(lambda: card(daemon, MODEL))["held_bytes"] >> 20


def test_the_expert_cache_yields_and_comes_back(serve: Serve, neighbour: Neighbour, long: bool) -> None:
    daemon, prompt, enough = launch(serve, vram_mib=None), text(random.Random(0), 2000), Event()
    judge, first = Judge(daemon.tcp, MODEL), complete(daemon.tcp, MODEL, prompt)
    before, began = held_mib(daemon), time.monotonic()
    assert "0" in "".join(card(daemon, MODEL)["residency"]), "the model must be larger than the card"

    def listen() -> int:
        """One reply counts on through all that follows."""
        body = completion(MODEL, [1000], 50_000) | {"stream": True, "logprobs": 0}
        count = 0
        for event in daemon.tcp.post("/v1/completions", body).events():
            assert "error" not in event, event
            for token in (event["choices"][0]["logprobs"] or {}).get("tokens", []):
                count += 1
                assert token == f"token_id:{1000 + count}"
            if enough.is_set():
                return count
        pytest.fail("the reply has ended")

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(listen)
        try:
            wait_for(lambda: daemon.unix.call("/status")["models"][0]["running"])
            for _ in range(WANTED // STEP):
                wait_for(lambda: neighbour.take(STEP), 60)
                time.sleep(0.1)
            wait_for(lambda: held_mib(daemon) < before - WANTED + 512)
            say(f"the neighbour has {WANTED} MiB after {time.monotonic() - began:.1f} s")
        finally:
            enough.set()
        say(f"{before} MiB have become {held_mib(daemon)}, during a reply of {reply.result()} tokens")
    again = complete(daemon.tcp, MODEL, prompt)
    judge.check(again, first)
    assert again.cached > 0

    neighbour.give_back(WANTED // STEP)
    if long:
        wait_for(lambda: held_mib(daemon) > before - 256, 120)
        say(f"it has grown back to {held_mib(daemon)} MiB")
    for budget in BUDGET * 3 // 4, BUDGET * 5 // 8:
        save(daemon, vram_mib=budget)
        wait_for(lambda: not card(daemon, MODEL))
        judge.check(complete(daemon.tcp, MODEL, prompt), first)
        say(f"with vram_mib = {budget} it has taken {BUDGET - neighbour.free()} MiB")
        assert budget - 512 < BUDGET - neighbour.free() <= budget
    daemon.unix.call("/admin/unload", {})
    wait_for(lambda: neighbour.free() > BUDGET - 64)
    assert not complaints(daemon)
