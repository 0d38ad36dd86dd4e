"""Crowds, hang-ups, switches, reloads and kills: every reply stays that of a cold daemon."""

import contextlib
import http.client
import os
import platform
import random
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import pytest
from conftest import Serve
from harness import Client, Daemon, wait_for

from .replies import Judge, Reply, complete, completion, text
from .subjects import BUDGET, COUNTING, NO_CACHE, PAIR, SCALE, complaints, footprint, gpu_mib, launch, save, say

CLIENTS = 16
# Small enough that state keeps moving between the tiers, and out of them.
UNIT = 256 if COUNTING else 1
LIMITS = {"cache_gpu_mib": 2 * UNIT, "cache_ram_mib": 2 * UNIT, "cache_disk_mib": 8 * UNIT}
LIMITS |= {"cache_disk_mib_per_hour": 50_000}
# How much more of each there may be at the end than after the first rounds: a factor, and what is added.
GROWTH = {"private MiB": (1.1, 8), "GPU MiB": (1, 32), "threads": (1, CLIENTS), "descriptors": (1, 8)}
# A field that makes a request large.
LARGE = {"metadata": {str(key): "x" * 10_000 for key in range(1200)}}


@dataclass
class Case:
    judge: Judge
    prompt: list[int]
    cold: Reply

    def check(self, client: Client) -> int:
        reply = complete(client, self.judge.model, self.prompt)
        self.judge.note(reply, self.cold)
        return reply.cached


@pytest.fixture
def cases(serve: Serve, long: bool) -> list[Case]:
    """Prompts that continue and fork from each other."""
    cold, source, prompts, made = launch(serve, **NO_CACHE), random.Random(0), [[1]], []
    for _ in range(24 if long else 6):
        start = source.choice(prompts)[: SCALE * source.choice([0, 100, 256, 700])]
        prompts.append(start + text(source, source.randrange(1, SCALE * (300 if long else 100))))
    for model in PAIR:
        judge = Judge(cold.tcp, model)
        made += [Case(judge, prompt, complete(cold.tcp, model, prompt)) for prompt in prompts]
        say(f"{model}: {len(prompts)} cold replies to up to {max(map(len, prompts))} tokens")
    assert cold.stop() == 0 and not complaints(cold)
    return made


def verdicts(cases: list[Case]) -> str:
    return "; ".join(sorted(map(str, {case.judge for case in cases})))


def faults(cases: list[Case]) -> list[str]:
    return [fault for judge in {case.judge for case in cases} for fault in judge.faults]


class Crowd:
    """Clients, and an administrator who keeps changing things under them."""

    def __init__(self, daemon: Daemon, cases: list[Case]) -> None:
        self.daemon, self.cases, self.source = daemon, cases, random.Random(0)
        self.checked: list[int] = []
        self.failures: list[str] = []
        self.saves = self.peak_gpu_mib = 0

    def run(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            for _ in range(CLIENTS):
                pool.submit(self.client, random.Random(self.source.random()), end)
            while (left := end - time.monotonic()) > 0:
                self.meddle(halved=0.4 < left / seconds < 0.65, pause=min(1, seconds / 7))

    def client(self, source: random.Random, end: float) -> None:
        while time.monotonic() < end:
            case, transport = source.choice(self.cases), source.choice([self.daemon.tcp, self.daemon.unix])
            try:
                if source.random() < 0.25:
                    hang_up(transport, case, source)
                else:
                    self.checked.append(case.check(transport))
            except Exception as error:
                self.failures.append(repr(error)[:400])
                time.sleep(1)
            time.sleep(float(os.environ.get("HEARTH_TEST_REST", 0)) * source.random())

    def meddle(self, halved: bool, pause: float) -> None:
        """A new context reloads the models, a new budget opens the card anew, and a new `parallel` does neither."""
        changes = {"parallel": self.source.randint(2, 16), "context": SCALE * self.source.choice([4000] * 5 + [3000])}
        save(self.daemon, **LIMITS, **changes, **({"vram_mib": BUDGET // 2} if halved and BUDGET else {}))
        self.saves += 1
        time.sleep(pause)
        self.peak_gpu_mib = max(self.peak_gpu_mib, gpu_mib(self.daemon))
        if self.saves % 4 == 1:
            self.daemon.unix.call("/admin/unload", {"model": self.source.choice(list(PAIR))})

    def rest(self, pause: float) -> dict[str, int]:
        """The daemon's footprint, always in the same state: both models used in turn, and the cache empty."""
        save(self.daemon, **LIMITS, context=SCALE * 3500)
        wait_for(lambda: self.daemon.unix.call("/admin/models")["models"][0]["context"] == SCALE * 3500)
        for case in self.cases[0], self.cases[-1]:
            case.check(self.daemon.unix)
        self.daemon.unix.call("/admin/cache/clear", {})
        time.sleep(pause)
        return footprint(self.daemon)

    def __str__(self) -> str:
        counters = self.daemon.unix.call("/status")["counters"]
        totals = ", ".join(f"{counters[key]} {key}" for key in ["failed", "cancelled", "loads", "parked"])
        return f"{len(self.checked)} replies, {len(self.failures)} errors, {self.saves} saves, {totals}"


def hang_up(client: Client, case: Case, source: random.Random) -> None:
    """Leaves at some moment, or in the middle of the reply."""
    body = completion(case.judge.model, case.prompt + text(source, 30), 1000) | {"stream": True}
    with contextlib.closing(client.post("/v1/completions", body)) as response:
        assert response.status == 200, response.text
        for event in islice(response.events(), source.choice([0, 4])):
            assert "error" not in event, event
        time.sleep(source.random() * 0.05)


def test_soak(serve: Serve, cases: list[Case], long: bool) -> None:
    crowd, rests = Crowd(launch(serve, **LIMITS), cases), []
    seconds = float(os.environ.get("HEARTH_TEST_SECONDS", 600 if long else 2))
    rounds = max(1, round(seconds / 75))
    for number in range(rounds):
        known = len(crowd.failures)
        crowd.run(seconds / rounds)
        for line in (crowd.failures[known:] + complaints(crowd.daemon))[:6]:
            say(line)
        rests.append(crowd.rest(pause=2 if rounds > 1 else 0))
        say(f"round {number + 1} of {rounds}: {crowd}; peak GPU MiB {crowd.peak_gpu_mib}; at rest {rests[-1]}")
        say(verdicts(cases))
    assert crowd.checked and not crowd.failures and not faults(cases) and not complaints(crowd.daemon)
    assert not BUDGET or crowd.peak_gpu_mib <= BUDGET
    for what, (factor, more) in GROWTH.items() if rounds > 1 else ():
        assert rests[-1][what] <= max(rest[what] for rest in rests[: max(1, rounds // 3)]) * factor + more, what
    if BUDGET and not crowd.peak_gpu_mib:
        pytest.skip("all else holds, but nvidia-smi does not list the daemon's GPU memory")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep what they see fit")
def test_an_idle_daemon_gives_freed_memory_back(serve: Serve) -> None:
    daemon, model = launch(serve, **NO_CACHE), next(iter(PAIR))
    complete(daemon.tcp, model, [1])
    before = footprint(daemon)["private MiB"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: daemon.tcp.call("/v1/completions", completion(model, [1], 1) | LARGE), range(8)))
    wait_for(lambda: footprint(daemon)["private MiB"] < before + 8, 10)


def test_kills_leave_a_cache_that_is_safe(serve: Serve, cases: list[Case], long: bool) -> None:
    daemon, source, cached, starts = launch(serve, cache_disk_mib=16 * UNIT + 256), random.Random(0), [], []
    folder, kills = daemon.state_dir / "prompts", 50 if long else 3

    def kill_while_it_writes() -> None:
        """At the first change in the cache's folder, or a little later."""
        before, deadline = folder.exists() and folder.stat().st_mtime_ns, time.monotonic() + 5
        while (folder.exists() and folder.stat().st_mtime_ns) == before and time.monotonic() < deadline:
            time.sleep(0.0002)
        time.sleep(source.random() * (0.5 if COUNTING else 0.003))
        daemon.stop(signal.SIGKILL)

    for number in range(1, kills + 1):
        model, began = source.choice(list(PAIR)), time.monotonic()
        chosen = source.sample([case for case in cases if case.judge.model == model], 3)
        cached.append(chosen[0].check(daemon.tcp))
        starts.append(time.monotonic() - began)
        cached += [case.check(daemon.tcp) for case in chosen[1:]]
        if number % 3 == 0:
            killer = threading.Timer(source.random() * 0.1 * SCALE, daemon.stop, [signal.SIGKILL])
            killer.start()
            with contextlib.suppress(OSError, http.client.HTTPException):
                complete(daemon.tcp, model, chosen[0].prompt + text(source, 50), 200)
            killer.join()
        else:
            complete(daemon.tcp, model, chosen[0].prompt + text(source, 20 * SCALE))
            kill_while_it_writes()
        assert not complaints(daemon)
        daemon.start()
        if number % 5 == 0:
            say(f"{number} kills: {len(cached)} replies, {sum(map(bool, cached))} of them from the cache")
    last = [case.check(daemon.tcp) for case in sorted(cases, key=lambda case: case.judge.model)]
    say(f"{kills} kills: {len(cached + last)} replies, {sum(cached + last)} tokens from the cache")
    say(f"{statistics.median(starts):.1f} s to the first reply; {verdicts(cases)}")
    assert sum(cached + last) > 0 and not faults(cases) and not complaints(daemon)
