"""Draws the chart of docs/performance.md from its table. Needs the `plot` extra."""

import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
ACROSS = 4
CHART = re.compile(r"^!\[.*\]\((\S+)\)$", re.MULTILINE)
ROW = re.compile(r"^\| (\S+) \| `(\w+)` \|.* ([\d.]+)× \|$", re.MULTILINE)


def draw(file: str, text: str) -> None:
    speedups = defaultdict(dict)
    for model, workload, speedup in ROW.findall(text):
        speedups[model][workload] = float(speedup)
    lines = -(-len(speedups) // ACROSS)
    size = 10, lines * (0.7 + max(map(len, speedups.values())) / 4)
    most = max(max(rows.values()) for rows in speedups.values())
    figure, grid = plt.subplots(lines, ACROSS, figsize=size, sharey=True, layout="constrained")
    panels = grid.flatten()
    for spare in panels[len(speedups) :]:
        spare.set_visible(False)
    for panel, (model, rows) in zip(panels, speedups.items(), strict=False):
        ratios = list(rows.values())
        colours = ["#2a78b5" if ratio >= 1 else "#c8442f" for ratio in ratios]
        bars = panel.barh(list(rows), [ratio - 1 for ratio in ratios], left=1, color=colours)
        panel.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=model, xscale="log")
        panel.set_xticks([1, 2, 4, 8], ["1×", "2×", "4×", "8×"])
        panel.set_xlim(0.85, most**1.35)
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("tokenjet's speed-up over vLLM on one H100, with random weights", fontsize=9)
    figure.savefig(DOCS / file, metadata={"Date": None, "Creator": None})


# Text stays text and ids are fixed, so that a file is small and changes only with its table.
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race", "font.size": 9})
_, *parts = CHART.split((DOCS / "performance.md").read_text("utf-8"))
for file, text in zip(parts[::2], parts[1::2], strict=True):
    draw(file, text)
