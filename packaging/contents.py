"""What goes into the packages: the program and its plugins, the licence notices, and NVRTC."""

import hashlib
import json
import os
import re
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WINDOWS = "x86_64-pc-windows-gnu"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()


def run(*command: str | Path, cwd: Path = ROOT) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def metadata(*options: str) -> Any:
    return json.loads(run("cargo", "metadata", "--locked", "--format-version", "1", *options))


def compile_all(profile: str, target: str | None) -> tuple[Path, list[Path]]:
    """Builds the workspace, and gives the program and the library of each crate under plugins/."""
    options = ["--profile", profile, *(["--target", target] if target else [])]
    messages = run("cargo", "build", "--locked", "--message-format", "json-render-diagnostics", *options)
    built = [message for line in messages.splitlines() if "filenames" in (message := json.loads(line))]
    (program,) = (Path(each["executable"]) for each in built if each["target"]["name"] == "hearth")
    plugins = (each for each in built if Path(each["manifest_path"]).parent.parent == ROOT / "plugins")
    return program, sorted(Path(f) for each in plugins for f in each["filenames"] if f.endswith((".so", ".dll")))


def notices(target: str) -> str:
    """The licences of the crates that are compiled in, with each text once."""
    graph = metadata("--filter-platform", target)
    packages = {package["id"]: package for package in graph["packages"]}
    needs = {node["id"]: node["deps"] for node in graph["resolve"]["nodes"]}
    used = [key for key in graph["workspace_members"] if packages[key]["name"] == "hearth"]
    for key in used:
        linked = (need["pkg"] for need in needs[key] if any(kind["kind"] is None for kind in need["dep_kinds"]))
        used += [other for other in linked if other not in used]

    listing, holders = [], defaultdict(list)
    for package in sorted((packages[key] for key in used if packages[key]["source"]), key=lambda each: each["name"]):
        name = f"{package['name']} {package['version']}"
        listing.append(f"{name}: {package['license']}, {package['repository'] or 'crates.io'}")
        for file in sorted(Path(package["manifest_path"]).parent.iterdir()):
            if file.is_file() and re.match("LICEN[CS]E|COPYING|NOTICE|UNLICENSE", file.name, re.IGNORECASE):
                holders[file.read_text("utf-8").strip()].append(name)
    texts = (f"{'=' * 80}\n{', '.join(names)}\n\n{text}\n" for text, names in holders.items())
    head = "Hearth contains Rust's standard library (MIT OR Apache-2.0) and these crates.\n"
    return "\n".join([head, *listing, "", *texts])


def nvrtc(platform: str) -> dict[str, bytes]:
    """NVIDIA's libraries and licence by file name: the same that the daemon would fetch, from the same wheel."""
    pins = (ROOT / "daemon/models/src/pull/wheel.rs").read_text("utf-8")
    (name,) = re.findall(rf"nvidia_cuda_nvrtc\S+{platform}\.whl", pins)
    project, version, *_, tags = name.removesuffix(".whl").split("-")
    wheel = TARGET / "wheels" / name
    if not wheel.exists():
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform", tags.split(".")[0]]
        run(sys.executable, "-m", "pip", "download", *options, "--dest", wheel.parent, f"{project}=={version}")
    if hashlib.sha256(wheel.read_bytes()).hexdigest() not in pins:
        sys.exit(f"{wheel} has a wrong checksum; delete it")
    with zipfile.ZipFile(wheel) as archive:
        return {Path(member).name: archive.read(member) for member in archive.namelist() if f'"{member}"' in pins}
