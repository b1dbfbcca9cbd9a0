"""Which earlier rows a window and a lag read, with and without a delay.

Give a file name to also draw the plot: python scripts/examples/windows.py plot.png
"""

import sys
from datetime import datetime, timedelta

import numpy as np
import polars as pl

import streamscale as ss

days = np.array([-11.2, -9.4, -8.1, -7.5, -5.6, -4.2, -2.4, -1.7, -0.8, 0])
times = [datetime(2024, 4, 1) + timedelta(days=day) for day in days]
# Each row has a bit of its own, so a sum shows which rows went into it.
bits = 2 ** np.arange(len(days))
log = pl.DataFrame({"ts": times, "x": bits})
steps = {
    "Lag": ss.Lag("x"),
    'Window, over="3d"': ss.Window("x", over="3d", stats=["sum"]),
    'The same, delay="7d"': ss.Window("x", over="3d", stats=["sum"], delay="7d"),
}
read = {}
for name, step in steps.items():
    scaler = ss.fit(log, step, time="ts")
    total = scaler.transform(log).drop(log.columns).item(-1, 0)
    read[name] = days[bits & int(total) > 0].tolist()
    print(f"{name}: the last row reads those of days {read[name]}")
assert list(read.values()) == [[-0.8], [-2.4, -1.7, -0.8], [-9.4, -8.1, -7.5]]

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 2.2), layout="constrained")
    axes = figure.subplots()
    axes.barh([1, 2], 3, left=[-3, -10], height=0.6, color="#dbe9fb")
    for line, found in enumerate(read.values()):
        colours = ["#2f7de1" if day in found else "#c3c9d2" for day in days[:-1]]
        axes.scatter(days, [line] * len(days), color=[*colours, "black"], zorder=2)
    axes.set_yticks(range(len(read)), list(read))
    axes.set_xticks([-10, -7, -3, 0], ["10 days before", "7 days", "3 days", "This row"])
    axes.set(ylim=(2.6, -0.6), xlim=(-12, 1))
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(sys.argv[1], dpi=110)
