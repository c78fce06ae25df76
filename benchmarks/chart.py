"""Draws docs/race.svg from the table in docs/performance.md. Needs the `plot` extra."""

import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (\S+) \| `(\w+)` \|.* ([\d.]+)× \|$", re.MULTILINE)

speedups = defaultdict(dict)
for model, workload, speedup in ROW.findall((DOCS / "performance.md").read_text("utf-8")):
    speedups[model][workload] = float(speedup)

# Text stays text and ids are fixed, so that the file is small and changes only with the table.
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race", "font.size": 9})
figure, panels = plt.subplots(
    1, len(speedups), figsize=(10, 3), sharex=True, sharey=True, layout="constrained"
)
for panel, (model, rows) in zip(panels, speedups.items(), strict=True):
    ratios = list(rows.values())
    colours = ["#2a78b5" if ratio >= 1 else "#c8442f" for ratio in ratios]
    bars = panel.barh(list(rows), [ratio - 1 for ratio in ratios], left=1, color=colours)
    panel.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set(title=model, xscale="log", xlim=(0.85, 14))
    panel.set_xticks([1, 2, 4, 8], ["1×", "2×", "4×", "8×"])
    panel.minorticks_off()
    panel.spines[["top", "right"]].set_visible(False)
panels[0].invert_yaxis()
figure.supxlabel("tokenjet's speed-up over vLLM on one H100, with random weights", fontsize=9)
figure.savefig(DOCS / "race.svg", metadata={"Date": None, "Creator": None})
