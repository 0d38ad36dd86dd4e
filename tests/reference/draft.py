"""Write NAME.draft.json: what llama.cpp computes with a fixture's draft block. See README.md."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

TOP, GUESSES = 8, 4
# Gaps both short and long, and guesses that cross the end of a block of tokens, of a ring and of a page.
STARTS = [1, 2, 5, 12, 40, 41, 44, 51, 120, 126, 200, 203, 250, 254, 255, 256, 260]
# In nats: the least lead of the best token, and the most that a little noise may change a guess.
LEAD, JUMP = 0.02, 0.06
TRIALS, NOISE = 8, 0.004


def save_guesses(fixture: Path, chains: list[Tensor]) -> None:
    """For each of STARTS, a chain's logits as [trial, guess, token]. Trials after the first had noise in their input.
    A chain ends where that mattered much, as by flipping a router's choice, since rounding could do the same."""
    cases, total = [], 0
    for start, logits in zip(STARTS, chains, strict=True):
        values, indices = logits[0].log_softmax(-1).topk(TOP)
        jumps = (logits.log_softmax(-1).gather(2, indices.expand(len(logits), -1, -1)) - values).abs().amax((0, 2))
        count = int(((jumps < JUMP) & (values[:, 0] - values[:, 1] > LEAD)).cumprod(0).sum())
        total += count
        rounded = values[:count].double().round(decimals=5)
        cases.append(dict(start=start, top_ids=indices[:count].tolist(), top_logprobs=rounded.tolist()))
    fixture.with_suffix(".draft.json").write_text(json.dumps(cases) + "\n")
    print(f"{fixture.stem}: {total} guesses")


def write(path: Path, oracle: Path, quantize: Path) -> None:
    prompt = json.loads(path.with_suffix(".json").read_text())["prompt"]
    draft = path.parent / f"drafts/mtp-{path.name}"
    with tempfile.TemporaryDirectory() as folder:
        # With F16 weights, llama.cpp would round the input of every product.
        files = [Path(folder, name) for name in ("model.gguf", "draft.gguf")]
        for source, target in zip((path, draft if draft.exists() else path), files, strict=True):
            subprocess.run([quantize, source, target, "F32", "1"], check=True, capture_output=True)
        numbers = " ".join(map(str, [TRIALS, NOISE, GUESSES, len(prompt), *prompt, *STARTS]))
        output = subprocess.run([oracle, *files], input=numbers, text=True, check=True, stdout=subprocess.PIPE).stdout
    logits = torch.tensor([list(map(float, line.split())) for line in output.splitlines()])
    save_guesses(path, list(logits.unflatten(0, (len(STARTS), TRIALS, GUESSES))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR", help="llama.cpp source tree")
    parser.add_argument("--bin", type=Path, required=True, metavar="DIR", help="its libraries and llama-quantize")
    parser.add_argument("fixtures", type=Path, nargs="+", help="NAME.gguf, beside its .json")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        oracle, source = Path(folder, "oracle"), Path(__file__).with_suffix(".cpp")
        headers = [f"-I{args.llama_cpp / part}" for part in ("include", "ggml/include")]
        libraries = [f"-L{args.bin}", f"-Wl,-rpath,{args.bin.resolve()}", "-lllama"]
        subprocess.run(["c++", "-std=c++17", source, "-o", oracle, *headers, *libraries], check=True)
        for fixture in args.fixtures:
            write(fixture, oracle, args.bin / "llama-quantize")


if __name__ == "__main__":
    main()
