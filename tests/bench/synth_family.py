#!/usr/bin/env python3
"""Write a GGUF that counts, as synth.py does, with another family's released shapes, tensor names and quant mix.

Each module in families/ has LAYERS, the released number, its MIXES, and `model(layers, mix)`. Needs numpy and gguf.
"""

import argparse
import importlib
from pathlib import Path

from synth import write

FAMILIES = sorted(path.stem for path in (Path(__file__).parent / "families").glob("[a-z]*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("path")
    parser.add_argument("--mix", help="which of the family's published files to resemble; default: its first")
    parser.add_argument("--layers", type=int, help="default: as released")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    family = importlib.import_module(f"families.{args.family}")
    layers, mix = args.layers or family.LAYERS, args.mix or next(iter(family.MIXES))
    if mix not in family.MIXES or not 2 <= layers <= family.LAYERS:
        parser.error(f"{args.family} has the mixes {', '.join(family.MIXES)} and 2 to {family.LAYERS} layers")
    model = family.model(layers, mix)
    write(args.path, model, args.seed)
    print(f"measure.py needs --highest {model.vocabulary - 8000} or less")


if __name__ == "__main__":
    main()
