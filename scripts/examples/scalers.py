"""One column with a long tail, after each of five ways to scale it.

Give a file name to also draw the plot: python scripts/examples/scalers.py plot.png
"""

import sys

import numpy as np
import polars as pl

import streamscale as ss

prices = pl.DataFrame({"price": np.random.default_rng(0).lognormal(3, 0.8, 5000)})
choices = {
    "Standard": [ss.Standard()],
    "Robust": [ss.Robust()],
    "MinMax": [ss.MinMax()],
    "Log, then Standard": [ss.Log(), ss.Standard()],
    "Quantile": [ss.Quantile()],
}
columns = {"As it is": prices["price"]}
columns |= {
    name: ss.fit(prices, steps).transform(prices)["price"] for name, steps in choices.items()
}
skew = {name: column.skew() for name, column in columns.items()}
for name, value in skew.items():
    print(f"{name:>18}: skew {value:.2f}")
np.testing.assert_allclose([skew["Standard"], skew["Robust"], skew["MinMax"]], skew["As it is"])
np.testing.assert_allclose([skew["Log, then Standard"], skew["Quantile"]], 0, atol=0.3)

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    for axes, (name, column) in zip(figure.subplots(2, 3).flat, columns.items(), strict=True):
        axes.hist(column, bins=40, color="#8b95a5" if name == "As it is" else "#2f7de1")
        axes.set_title(name, fontsize=10)
        axes.set_yticks([])
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(sys.argv[1], dpi=110)
