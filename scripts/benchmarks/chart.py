"""Draw the README's chart from the last run: python -m scripts.benchmarks.chart FILE."""

import json
import sys

import numpy as np
from matplotlib.figure import Figure

from scripts.benchmarks.run import RESULTS, SUITES

JOBS = ["Standard fit", "Robust fit", "Exact robust fit", "Write"]

results = json.loads(RESULTS.read_text())
pairs = [results[contest.name][:2] for contest in SUITES["lake"][: len(JOBS)]]
figure = Figure(figsize=(8, 2.8), layout="constrained")
panels, places = figure.subplots(1, 2, sharey=True), np.arange(len(JOBS))
for axes, (measure, title, style) in zip(
    panels, [("seconds", "Seconds", "%.1f"), ("megabytes", "Peak MB", "%.0f")], strict=True
):
    for side, name, colour in [(1, "streamscale", "#2f7de1"), (0, "Polars by hand", "#b4bcc8")]:
        bars = axes.barh(
            places + 0.2 - 0.4 * side,
            [pair[side][measure] for pair in pairs],
            0.38,
            color=colour,
            label=name,
        )
        axes.bar_label(bars, fmt=style, padding=3, fontsize=9)
    axes.set(title=title, xticks=[], yticks=places, yticklabels=JOBS)
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
panels[0].invert_yaxis()
panels[1].legend(frameon=False, loc="upper right")
figure.savefig(sys.argv[1], dpi=110)
