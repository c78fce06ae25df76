"""Draws the charts of docs/performance.md from its tables. Needs the `plot` extra."""

import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
CHART = re.compile(r"^!\[.*\]\((\S+)\)$", re.MULTILINE)
ROW = re.compile(r"^\| (\S+) \| `(\w+)` \|.* ([\d.]+)× \|$", re.MULTILINE)


def draw(file: str, text: str) -> None:
    speedups = defaultdict(dict)
    for model, workload, speedup in ROW.findall(text):
        speedups[model][workload] = float(speedup)
    size = 10, 1 + max(map(len, speedups.values())) / 4
    most = max(max(rows.values()) for rows in speedups.values())
    figure, panels = plt.subplots(
        1, len(speedups), figsize=size, sharex=True, sharey=True, layout="constrained"
    )
    for panel, (model, rows) in zip(panels, speedups.items(), strict=True):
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
