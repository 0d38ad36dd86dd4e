"""The models and the settings that are tested, and what a daemon holds of the machine."""

import json
import os
import shlex
import shutil
import subprocess
import time
import tomllib
from pathlib import Path
from typing import Any

from fixtures import MODELS
from harness import Daemon, Serve

CHOSEN = [Path(path) for path in shlex.split(os.environ.get("HEARTH_TEST_MODELS", ""))]
# By default one whose state cannot be rewound, and one whose state is all in pages.
PAIR = {path.stem: path for path in CHOSEN or [MODELS["qwen35"], MODELS["llama"]]}
assert len(PAIR) == 2, "$HEARTH_TEST_MODELS must name two files"
# Anything larger than a fixture is from tests/bench, and counts.
COUNTING = all(path.stat().st_size > 100 << 20 for path in PAIR.values())
SETTINGS = {"threads": 1} | tomllib.loads(os.environ.get("HEARTH_TEST_CONFIG", ""))
BUDGET = SETTINGS.get("vram_mib", 0)
# Prompts are this many times longer where reading is fast enough.
SCALE = 8 if COUNTING and BUDGET else 1
NO_CACHE = {"cache_gpu_mib": 0, "cache_ram_mib": 0, "cache_disk_mib": 0}
STARTED = time.monotonic()


def say(line: str) -> None:
    print(f"== {time.monotonic() - STARTED:4.0f} s  {line}", flush=True)


def toml(table: dict[str, Any], prefix: str = "") -> str:
    return "".join(
        toml(value, f"{prefix}{key}.") if isinstance(value, dict) else f"{prefix}{key} = {json.dumps(value)}\n"
        for key, value in table.items()
        if value is not None
    )


def launch(serve: Serve, models: dict[str, Path] = PAIR, **settings: Any) -> Daemon:
    daemon = serve(models=models, config=toml(SETTINGS | settings), start=False)
    if kernels := os.environ.get("HEARTH_TEST_KERNELS"):
        Path(kernels).mkdir(parents=True, exist_ok=True)
        daemon.state_dir.mkdir(0o700, parents=True)
        (daemon.state_dir / "kernels").symlink_to(Path(kernels).resolve())
    return daemon.start()


def save(daemon: Daemon, **settings: Any) -> None:
    """Replaces its configuration, as an editor does."""
    daemon.config.with_suffix(".new").write_text(toml(SETTINGS | settings))
    daemon.config.with_suffix(".new").replace(daemon.config)


def card(daemon: Daemon, model: str) -> dict[str, Any]:
    """What a model has on the GPU; nothing unless it is loaded there."""
    loaded = daemon.unix.call("/status")["models"]
    return next((each["placement"]["card"] or {} for each in loaded if each["name"] == model), {})


def gpu_mib(daemon: Daemon) -> int:
    """The process's GPU memory as NVIDIA's driver reports it, or 0."""
    assert daemon.process
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines())
    return sum(int(row[1]) for row in rows if row[0] == str(daemon.process.pid) and row[1].isdigit())


def footprint(daemon: Daemon) -> dict[str, int]:
    assert daemon.process
    folder = Path(f"/proc/{daemon.process.pid}")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return {
        "private MiB": int(status.get("RssAnon", status["VmRSS"]).split()[0]) // 1024,
        "GPU MiB": gpu_mib(daemon),
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir(folder / "fd")),
    }


def complaints(daemon: Daemon) -> list[str]:
    """What its log must never say."""
    signs = ("ERROR", "panicked", "dropping entry", "cannot save", "the GPU is not used")
    return [line for line in daemon.log.splitlines() if any(sign in line for sign in signs)]
