#!/usr/bin/env python3
"""Time Hearth and llama.cpp on the CPU, each in a memory cgroup that holds half of a model from synth.py.

Each starts with none of the file in RAM, so use a copy that nothing else has open. Both get the same prompts, and every
answer is checked. Needs the right to make a cgroup under PARENT. The engines take turns, so that other
load on the machine falls on both. Prints a JSON object for each run, and then each engine's medians.

On a busy machine, set OMP_WAIT_POLICY=passive: llama.cpp's threads spin at each barrier, on the core of the one that
they await, and so write ten times more slowly. On an idle one, spinning is faster.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import Client, free_port

HERE = Path(__file__).resolve().parent


@contextmanager
def limited(parent: Path, limit: int, command: list[object]) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command in a cgroup of its own, of either version."""
    group = parent / f"over-ram-{os.getpid()}"
    group.mkdir()
    try:
        next(path for name in ["memory.max", "memory.limit_in_bytes"] if (path := group / name).exists()).write_text(
            str(limit)
        )
        enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
        with subprocess.Popen([str(word) for word in enter + command], stdout=subprocess.DEVNULL) as server:
            try:
                yield server
            finally:
                server.kill()
                server.wait()
    finally:
        group.rmdir()


def read_bytes(server: subprocess.Popen[bytes]) -> int:
    fields = dict(line.split(": ") for line in Path(f"/proc/{server.pid}/io").read_text().splitlines())
    return int(fields["read_bytes"])


def measure(server: subprocess.Popen[bytes], client: Client, tokens: int, prompt: int) -> dict[str, float]:
    while True:
        try:
            urllib.request.urlopen(f"{client.url}/health").close()
            break
        except urllib.error.URLError:
            if server.poll() is not None:
                raise SystemExit("the server ended") from None
            time.sleep(0.1)
    client.ask(client.text(8), tokens)
    before = read_bytes(server)
    write = statistics.median(client.ask(client.text(8), tokens)[1] for _ in range(3))
    disk = (read_bytes(server) - before) / (3 * (8 + tokens)) / 1e6
    read = prompt / client.ask(client.text(prompt), 4)[0]
    return {"write": round(write, 2), "disk_mb_per_token": round(disk, 1), "read": round(read, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("parent", type=Path, help="a cgroup with the memory controller")
    parser.add_argument("--hearth", default=HERE.parent.parent / "target/release/hearth")
    parser.add_argument("--llama-server", help="without it, only Hearth runs")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--tokens", type=int, default=32, help="tokens written per answer")
    parser.add_argument("--prompt", type=int, default=512, help="tokens in the prompt whose reading is timed")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "hearth.toml").write_text("cache_disk_mib = 0\ncache_ram_mib = 0\nfind_downloads = false\n")
        hearth = [args.hearth, "serve", "--config", f"{home}/hearth.toml", "--models-dir", args.model.parent]
        hearth += ["--state-dir", home, "--socket", f"{home}/socket", "--listen", f"127.0.0.1:{port}", "--vram-mib", 0]
        commands = {"hearth": hearth}
        if args.llama_server:
            # Repacking would copy the experts to private memory, which cannot be paged.
            llama = [args.llama_server, "-m", args.model, "--port", port, "-ngl", 0, "--no-repack", "--no-warmup"]
            commands["llama.cpp"] = [*llama, "-c", 2 * args.prompt, "-np", 1, "--cache-ram", 0, "-lv", 1]
        limit = args.model.stat().st_size // 2
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
        for seed, (name, command) in itertools.product(range(args.rounds), commands.items()):
            with args.model.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with limited(args.parent, limit, [*command, "--threads", args.threads]) as server:
                client = Client(f"http://127.0.0.1:{port}", args.model.stem, seed)
                runs[name].append(measure(server, client, args.tokens, args.prompt))
            print(json.dumps({"server": name, "load": round(os.getloadavg()[0], 1), **runs[name][-1]}), flush=True)
    for name, own in runs.items():
        medians = {key: round(statistics.median(run[key] for run in own), 1) for key in own[0]}
        print(json.dumps({"server": name, "limit_mib": limit >> 20, **medians}))


if __name__ == "__main__":
    main()
