#!/usr/bin/env python3
"""Start Hearth on a model from synth.py, and print its figures and its peak memory as one JSON object.

Arguments after `--` go to measure.py. Standard library only.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
import urllib.error
from pathlib import Path

from measure import Client

HERE = Path(__file__).resolve().parent


class Peaks(threading.Thread):
    """Watches the card's used memory, which is all the daemon's where nothing else runs on it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=250"]
        self.process = subprocess.Popen(query, stdout=subprocess.PIPE, text=True)
        self.gpu_mib = 0

    def run(self) -> None:
        for line in self.process.stdout or []:
            self.gpu_mib = max(self.gpu_mib, int(line))


def first_token(client: Client, daemon: subprocess.Popen[bytes]) -> None:
    while daemon.poll() is None:
        try:
            client.ask(client.text(64), 2)
            return
        except urllib.error.HTTPError:
            raise
        except urllib.error.URLError:
            time.sleep(0.01)
    raise SystemExit("the daemon ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--hearth", default=HERE.parent.parent / "target/release/hearth")
    parser.add_argument("--home", type=Path, required=True, help="the daemon's home; reuse it to keep compiled kernels")
    parser.add_argument("--config", default="", help="the text of its hearth.toml")
    parser.add_argument("--cores", type=int, help="hold the daemon and the client to this many")
    parser.add_argument("--agree", type=Path, help="also run agree.py with this reference")
    parser.add_argument("--port", type=int, default=8437)
    parser.add_argument("measure", nargs="*")
    args = parser.parse_intermixed_args()

    if args.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    args.home.mkdir(parents=True, exist_ok=True)
    (args.home / "hearth.toml").write_text(args.config)
    url, name = f"http://127.0.0.1:{args.port}", args.model.stem
    flags = ["--config", args.home / "hearth.toml", "--models-dir", args.model.parent, "--listen", url[7:]]
    env = {key: value for key, value in os.environ.items() if not key.startswith("XDG_")} | {"HOME": str(args.home)}
    peaks = Peaks() if Path("/dev/nvidiactl").exists() else None

    def script(name: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, HERE / name, url, *arguments, "--model", args.model.stem]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True)

    if peaks:
        peaks.start()
    started = time.perf_counter()
    daemon = subprocess.Popen([args.hearth, "serve", *flags], env=env)
    try:
        first_token(Client(url, name, time.time_ns(), highest=100_000), daemon)
        figures: dict[str, object] = {"start_s": round(time.perf_counter() - started, 2)}
        measured = script("measure.py", *args.measure)
        measured.check_returncode()
        figures |= json.loads(measured.stdout)
        if args.agree:
            agreed = script("agree.py", args.agree)
            figures |= {"agree": agreed.stdout.strip(), "agrees": agreed.returncode == 0}
        status = dict(line.split(":") for line in Path(f"/proc/{daemon.pid}/status").read_text().splitlines())
        figures["private_ram_mib"] = int(status["RssAnon"].split()[0]) // 1024
        figures["peak_gpu_mib"] = peaks.gpu_mib if peaks else None
        print(json.dumps(figures))
    finally:
        daemon.terminate()
        daemon.wait()
        if peaks:
            peaks.process.kill()


if __name__ == "__main__":
    main()
