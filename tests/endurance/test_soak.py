"""Crowds, hang-ups, switches, reloads, kills and damaged files: every reply stays that of a cold daemon."""

import contextlib
import http.client
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from conftest import Serve
from harness import Client, Daemon, wait_for

from .replies import FLAGS, NO_CACHE, PAIR, Reply, assert_same, complete, completion, text

CLIENTS = 16
# Small enough that state keeps moving between the tiers, and out of them.
LIMITS = "cache_gpu_mib = 2\ncache_ram_mib = 2\ncache_disk_mib = 8\ncache_disk_mib_per_hour = 1000000\n"


@dataclass
class Case:
    model: str
    prompt: list[int]
    cold: Reply

    def check(self, client: Client) -> int:
        reply = complete(client, self.model, self.prompt)
        assert_same(reply, self.cold)
        return reply.cached


@pytest.fixture
def cases(serve: Serve, long: bool) -> list[Case]:
    """Prompts that continue and fork from each other."""
    cold, source, prompts = serve(models=PAIR, flags=FLAGS, config=NO_CACHE), random.Random(0), [[1]]
    for _ in range(40 if long else 6):
        start = source.choice(prompts)[: source.choice([0, 100, 256, 700])]
        prompts.append(start + text(source, source.randrange(1, 300 if long else 100)))
    made = [Case(model, prompt, complete(cold.tcp, model, prompt)) for prompt in prompts for model in PAIR]
    cold.stop()
    return made


def footprint(daemon: Daemon) -> tuple[int, int, int]:
    """Private KiB, threads and descriptors."""
    assert daemon.process
    folder = Path(f"/proc/{daemon.process.pid}")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return (
        int(status.get("RssAnon", status["VmRSS"]).split()[0]),
        int(status["Threads"]),
        len(os.listdir(folder / "fd")),
    )


def test_soak(serve: Serve, cases: list[Case], long: bool) -> None:
    daemon = serve(models=PAIR, flags=FLAGS, config=LIMITS)
    end, rest = time.monotonic() + (600 if long else 2), float(os.environ.get("HEARTH_TEST_REST", 0))

    def client(seed: int) -> int:
        source, checked = random.Random(seed), 0
        while time.monotonic() < end:
            case, transport = source.choice(cases), source.choice([daemon.tcp, daemon.unix])
            if source.random() < 0.25:
                body = completion(case.model, case.prompt + text(source, 30), 1000) | {"stream": True}
                response = transport.post("/v1/completions", body)
                assert response.status == 200
                time.sleep(source.random() * 0.05)
                response.close()
            else:
                case.check(transport)
                checked += 1
            time.sleep(rest * source.random())
        return checked

    source, samples = random.Random(0), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        while time.monotonic() < end:
            # A new context reloads the models, and a new `parallel` does not.
            changes = f"parallel = {source.randint(2, 16)}\ncontext = {source.choice([4000, 4000, 3000])}\n"
            daemon.config.with_suffix(".new").write_text(LIMITS + changes)
            daemon.config.with_suffix(".new").replace(daemon.config)
            time.sleep(1 if long else 0.3)
            assert daemon.cli("unload", source.choice(list(PAIR))).returncode in (0, 1)
            samples.append(footprint(daemon))
        checked = sum(client.result() for client in clients)
    assert checked > 0 and "ERROR" not in daemon.log and "panicked" not in daemon.log
    print(f"{checked} replies checked")
    if long:
        # Peaks of the second quarter, when all is warm, and of the last.
        quarter = len(samples) // 4
        early, late = ([*map(max, *part)] for part in (samples[quarter : 2 * quarter], samples[-quarter:]))
        print(f"KiB, threads and descriptors: {early}, later {late}")
        assert late[0] < early[0] * 1.1 + 8192 and late[1] <= early[1] + CLIENTS // 2 and late[2] <= early[2] + CLIENTS


def test_kills_leave_a_cache_that_is_safe(serve: Serve, cases: list[Case], long: bool) -> None:
    daemon, source, cached = serve(models=PAIR, flags=FLAGS), random.Random(0), 0
    folder = daemon.state_dir / "prompts"

    def kill_while_it_writes() -> None:
        """At the first change in the cache's folder, or up to 3 ms later."""
        before, deadline = folder.exists() and folder.stat().st_mtime_ns, time.monotonic() + 30
        while (folder.exists() and folder.stat().st_mtime_ns) == before and time.monotonic() < deadline:
            time.sleep(0.0002)
        time.sleep(source.random() * 0.003)
        daemon.stop(signal.SIGKILL)

    for number in range(50 if long else 3):
        chosen = source.sample(cases, 3)
        cached += sum(case.check(daemon.tcp) for case in chosen)
        if number % 3 == 2:
            killer = threading.Timer(source.random() * 0.1, daemon.stop, [signal.SIGKILL])
            killer.start()
            with contextlib.suppress(OSError, http.client.HTTPException):
                complete(daemon.tcp, chosen[0].model, chosen[0].prompt + text(source, 50), 200)
            killer.join()
        else:
            complete(daemon.tcp, chosen[0].model, chosen[0].prompt + text(source, 20))
            kill_while_it_writes()
        daemon.start()
    cached += sum(case.check(daemon.tcp) for case in cases)
    assert cached > 0 and "dropping entry" not in daemon.log


@pytest.mark.parametrize("damage", ["truncated", "overwritten", "replaced"])
def test_a_file_that_changes_while_it_is_loaded(serve: Serve, damage: str) -> None:
    daemon = serve(models=PAIR, flags=FLAGS, start=False)
    path, prompt = daemon.models_dir / "victim.gguf", text(random.Random(0), 20)
    shutil.copyfile(PAIR["qwen35"], path)
    daemon.start()
    complete(daemon.tcp, "victim", prompt)
    events = daemon.tcp.post("/v1/completions", completion("victim", prompt, 4000) | {"stream": True}).events()
    next(events)
    if damage == "replaced":
        # The running reply keeps the old file, and later ones get the new one.
        Path(shutil.copyfile(PAIR["llama"], path.with_suffix(".new"))).replace(path)
        assert all("error" not in next(events) for _ in range(20))
        events.close()
    else:
        os.truncate(path, 4096) if damage == "truncated" else shutil.copyfile(PAIR["llama"], path)
        assert "victim.gguf" in list(events)[-1]["error"]["message"]
    expected = complete(daemon.tcp, "llama", prompt)
    if damage == "truncated":
        assert daemon.tcp.post("/v1/completions", completion("victim", prompt, 1)).status >= 400
    else:
        assert_same(complete(daemon.tcp, "victim", prompt), expected)
    assert wait_for(lambda: daemon.tcp.get("/health").status == 200)
