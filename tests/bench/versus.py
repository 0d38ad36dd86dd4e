#!/usr/bin/env python3
"""Time Hearth and llama.cpp on one generated file, in one budget of GPU memory, on the same prompts, without drafts.

Hearth has its defaults. llama.cpp gets a server for each cell, whose settings follow from its own estimate of what they
need: for reading the largest batch that fits, for writing the largest expert cache. Its servers load side by side and
are timed one after another. A server that fails costs only its own cells. Nothing else may use the card meanwhile.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from measure import Client, free_port, post
from yardstick import Peaks

HERE = Path(__file__).resolve().parent
# What llama.cpp's estimate leaves out: the driver's context on an H100, and cuBLAS.
DRIVER_MIB = 600
# How far its largest batch may be expected to exceed the budget.
LENIENCE = 1.02
BATCHES, WRITING_BATCH = (16384, 8192, 4096, 2048, 1024, 512), 512
SPARE_CONTEXT = 4096

Cells = Iterator[tuple[str, float]]


class Server:
    """A process on a port of its own, which logs to a file."""

    def __init__(self, command: Callable[[int], Sequence[object]], folder: Path) -> None:
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen([str(word) for word in command(port)], stdout=log, stderr=log)

    def said(self) -> str:
        return self.log.read_text(errors="replace")

    def wait(self, until: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(urllib.error.URLError):
                if until():
                    return
            time.sleep(0.05)
        raise OSError(f"the server did not start: {self.said()[-800:]}")

    def ready(self, seconds: float) -> None:
        self.wait(lambda: urllib.request.urlopen(f"{self.url}/health", timeout=seconds).read(), seconds)

    def stop_within(self, seconds: float) -> None:
        watchdog = threading.Timer(seconds, self.process.kill)
        watchdog.daemon = True
        watchdog.start()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Trial:
    """One server, and what is timed on it."""

    engine: str
    flags: list[object]
    cells: Callable[[Client], Cells]
    # What takes its place if it fails.
    instead: "Trial | None" = None


class Contest:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.started = args, folder, time.monotonic()
        self.peaks = Peaks() if Path("/dev/nvidiactl").exists() else None
        # For each engine and cell, the best speed and that server's peak memory.
        self.best: dict[tuple[str, str], tuple[float, int]] = {}

        contexts = [SPARE_CONTEXT, args.depth + SPARE_CONTEXT]
        settings = [[*sized(contexts[0], WRITING_BATCH), "-cmoe"], sized(contexts[1], WRITING_BATCH)]
        settings += [[*sized(contexts[1], batch), "-cmoe"] for batch in BATCHES]
        with ThreadPoolExecutor(len(settings)) as threads:
            shallow, whole, *deep = threads.map(self.estimate, settings)
        self.shape, experts = shallow, whole["mib"] - deep[-1]["mib"]
        self.budget = deep[-1]["mib"] + experts * args.resident // 100 if args.vram_mib is None else args.vram_mib
        self.say(f"{self.budget} MiB; the experts take {experts}, and llama.cpp needs {deep[-1]['mib']} beside them")

        prompts = Client("", "", args.seed, shallow["n_vocab"] - 8000)
        self.short, self.long = prompts.text(min(4096, args.depth // 2)), prompts.text(args.depth)
        readers: list[Trial] = []
        for batch, needs in zip(BATCHES[::-1], deep[::-1], strict=True):
            # Nor does it count the rounded copy of each token that each of its experts gets.
            mib = needs["mib"] + (batch * shallow["n_expert_used"] * shallow["n_embd"] * 9 // 8 >> 20)
            if mib <= self.budget * LENIENCE or not readers:
                resident = max(0, self.budget - mib) * shallow["n_layer"] // max(experts, 1)
                flags = [*sized(contexts[1], batch), "-ncmoe", max(0, shallow["n_layer"] - resident)]
                readers.append(Trial("llama.cpp", flags, self.read_and_save, readers[-2] if readers[1:] else None))
        self.trials = readers[-1:]
        for share in args.cpu_shares:
            writers = zip(contexts, [shallow, deep[-1]], [self.write, self.restore_and_write], strict=True)
            for context, needs, cells in writers:
                cache = ["--moe-cache-mib", max(0, self.budget - needs["mib"]), "--moe-cache-cpu-share", share]
                self.trials.append(Trial("llama.cpp", [*sized(context, WRITING_BATCH), "-cmoe", *cache], cells))

    def say(self, text: str) -> None:
        print(f"[{self.args.model.stem} {time.monotonic() - self.started:3.0f} s] {text}", flush=True)

    def peer(self, flags: Sequence[object]) -> Server:
        # Checkpoints would cut each prompt's last batch in three.
        common = [self.args.llama_server, "-m", self.args.model, "-ngl", 99, "-fa", "on", "-bs", "-lm", "none"]
        common += ["-np", 1, "-ctxcp", 0, "--cache-ram", 0, "--slot-save-path", self.folder]
        return Server(lambda port: [*common, *flags, "--port", port], self.folder)

    def hearth(self) -> Server:
        home = self.args.home or self.folder / "home"
        home.mkdir(parents=True, exist_ok=True)
        config = f"draft = false\ncache_disk_mib = 0\nfind_downloads = false\n{self.args.config}"
        (home / "hearth.toml").write_text(config)
        command = [self.args.hearth, "serve", "--config", home / "hearth.toml", "--models-dir", self.args.model.parent]
        command += ["--state-dir", home, "--socket", self.folder / "socket", "--vram-mib", self.budget]
        return Server(lambda port: [*command, "--listen", f"127.0.0.1:{port}"], self.folder)

    def estimate(self, flags: Sequence[object]) -> dict[str, int]:
        """What llama.cpp logs before it loads: the memory that it will need, and the model's sizes."""
        server = self.peer([*flags, "-lv", 4])
        try:
            server.wait(lambda: re.search(r"print_info: n_vocab += \d+\n", server.said()), self.args.patience)
        except OSError as error:
            self.say(f"no estimate for {flags}: {error}")
            return {"mib": sys.maxsize}
        finally:
            server.stop()
        sizes = {key: int(value) for key, value in re.findall(r"print_info: (\w+) += (\d+)\n", server.said())}
        return sizes | {"mib": int(re.findall(r"projected to use (\d+) MiB", server.said())[0]) + DRIVER_MIB}

    def client(self, server: Server) -> Client:
        return Client(server.url, self.args.model.stem, self.args.seed + 1, self.shape["n_vocab"] - 8000)

    def read(self, client: Client) -> Cells:
        client.ask(client.text(len(self.short)), 8)
        for prompt in self.short, self.long:
            yield f"read_{len(prompt)}", len(prompt) / client.ask(prompt, 8)[0]

    def write(self, client: Client, past: Sequence[int] = ()) -> Cells:
        """Some turns of a chat, the first of which only warms the expert cache."""
        source = Client("", "", self.args.seed + 2 + len(past), client.highest)
        prompt, rates = answered(past, 8) if past else [], []
        for _ in range(1 + self.args.runs):
            prompt += source.text(64)
            rates.append(client.ask(prompt, self.args.tokens)[1])
            prompt = answered(prompt, self.args.tokens)
        yield f"write_{len(past)}", statistics.median(rates[1:])

    def read_and_save(self, client: Client) -> Cells:
        yield from self.read(client)
        with suppress(OSError):
            move_slot(client, "save")

    def restore_and_write(self, client: Client) -> Cells:
        """With its small batch, this server would take long to read the prompt itself."""
        with suppress(OSError):
            move_slot(client, "restore")
        yield from self.write(client, self.long)

    def all_cells(self, client: Client) -> Cells:
        client.ask(client.text(64), 8)
        # It answers before its experts are pinned.
        time.sleep(2)
        yield from self.read(client)
        yield from self.write(client, self.long)
        yield from self.write(client)

    def time(self, trial: Trial, server: Server) -> bool:
        """Times and stops a server. Its memory is what the card had in use beyond what is left afterwards."""
        cells, failure = {}, ""
        server.stop_within(self.args.patience)
        self.take_peak(after=0.3)
        try:
            server.ready(self.args.patience)
            for name, speed in trial.cells(self.client(server)):
                cells[name] = speed
        except (Exception, SystemExit) as error:
            failure = f" FAILED: {error!r}\n{server.said()[-800:]}"
        peak = self.take_peak()
        server.stop()
        self.take_peak(after=0.3)
        peak -= self.take_peak(after=0.4)
        for name, speed in cells.items():
            self.best[trial.engine, name] = max(self.best.get((trial.engine, name), (0, 0)), (speed, peak))
        speeds = ", ".join(f"{name} {speed:.1f}" for name, speed in cells.items())
        self.say(f"{' '.join(map(str, [trial.engine, *trial.flags]))}: {speeds}, peak {peak} MiB{failure}")
        return not failure

    def take_peak(self, after: float = 0) -> int:
        if not self.peaks:
            return 0
        time.sleep(after)
        peak, self.peaks.gpu_mib = self.peaks.gpu_mib, 0
        return peak

    def compile(self) -> None:
        """Has Hearth compile its kernels, which it does once for a model."""
        server = self.hearth()
        server.stop_within(self.args.patience)
        with suppress(Exception, SystemExit):
            server.ready(self.args.patience)
            (client := self.client(server)).ask(client.text(64), 8)
        server.stop()

    def run(self) -> None:
        available = int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
        # Each server holds a copy of the file, and the page cache one more.
        together, waiting = max(1, available // self.args.model.stat().st_size - 1), list(self.trials)
        compiler = threading.Thread(target=self.compile)
        with ExitStack() as cleanup:
            if self.peaks:
                self.peaks.start()
                cleanup.callback(self.peaks.process.kill)
            compiler.start()
            while waiting:
                trials, waiting = waiting[:together], waiting[together:]
                servers = [self.peer([*trial.flags, "-fit", "off"]) for trial in trials]
                for server in servers:
                    cleanup.callback(server.stop)
                for server in servers:
                    with suppress(OSError):
                        server.ready(2 * self.args.patience)
                compiler.join()
                self.say(f"{len(servers)} servers are loaded")
                for trial, server in zip(trials, servers, strict=True):
                    if not self.time(trial, server) and trial.instead:
                        waiting.append(trial.instead)
            server = self.hearth()
            cleanup.callback(server.stop)
            self.time(Trial("hearth", [], self.all_cells), server)

    def table(self) -> str:
        lines = [f"| {self.args.model.stem}, {self.budget} MiB | Hearth | llama.cpp | Ratio | Peaks, MiB |"]
        for name in sorted({name for _, name in self.best}, key=lambda name: (name[0] != "w", len(name))):
            own, peer = (self.best.get((engine, name), (float("nan"), 0)) for engine in ["hearth", "llama.cpp"])
            lines.append(f"| {name} | {own[0]:.1f} | {peer[0]:.1f} | {own[0] / peer[0]:.2f} | {own[1]}, {peer[1]} |")
        return "\n".join(lines)


def sized(context: int, batch: int) -> list[object]:
    return ["-c", context, "-b", batch, "-ub", batch]


def answered(prompt: Sequence[int], tokens: int) -> list[int]:
    return [*prompt, *range(prompt[-1] + 1, prompt[-1] + 1 + tokens)]


def move_slot(client: Client, action: str) -> None:
    post(f"{client.url}/slots/0?action={action}", {"filename": "slot"}).close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="from synth.py or synth_family.py")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--hearth", default=HERE.parent.parent / "target/release/hearth")
    parser.add_argument("--home", type=Path, help="Hearth's state folder; reuse it to keep compiled kernels")
    parser.add_argument("--config", default="", help="more lines for its hearth.toml")
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--vram-mib", type=int)
    budget.add_argument("--resident", type=int, help="the budget in which llama.cpp keeps this percentage of experts")
    parser.add_argument(
        "--cpu-shares", type=float, nargs="+", default=[0.0], help="llama.cpp writes with each of these"
    )
    parser.add_argument("--depth", type=int, default=32768)
    parser.add_argument("--tokens", type=int, default=128, help="tokens written per answer")
    parser.add_argument("--runs", type=int, default=3, help="writing is the median of this many")
    parser.add_argument("--patience", type=float, default=300, help="seconds after which a server is given up")
    parser.add_argument("--seed", type=int, default=os.getpid())
    with tempfile.TemporaryDirectory() as folder:
        contest = Contest(parser.parse_args(), Path(folder))
        contest.run()
        print(contest.table(), flush=True)


if __name__ == "__main__":
    main()
