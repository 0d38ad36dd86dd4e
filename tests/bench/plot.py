#!/usr/bin/env python3
"""Draw docs/performance.svg from the first table of docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[2] / "docs"
LINES = [("Hearth, 8 GiB", "#c2410c", "-"), ("llama.cpp, 8 GiB", "#64748b", "-")]
LINES += [("Hearth, whole card", "#c2410c", ":"), ("llama.cpp, whole card", "#64748b", ":")]


def main() -> None:
    table = (DOCS / "performance.md").read_text().split("\n\n|")[1].split("\n\n")[0]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "hearth"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for panel, kind in zip(panels, ["Writing", "Reading"], strict=True):
        rows = re.findall(rf"^\| {kind} (?:at|a prompt of) (\w+) \|(.*)\|$", table, re.MULTILINE)
        cells = [[float(cell.replace(",", "").strip(" *")) for cell in row.split("|")] for _, row in rows]
        for column, (label, colour, style) in enumerate(LINES):
            depths, speeds = [depth for depth, _ in rows], [row[column] for row in cells]
            panel.plot(depths, speeds, style, color=colour, marker="o", label=label)
        panel.set(title=kind, xlabel="tokens of context", ylabel="tokens a second", ylim=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
