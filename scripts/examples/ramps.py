"""A linear model fits a curve, because `Auto(model="linear")` gives it ramps.

Give a file name to also draw the plot: python scripts/examples/ramps.py plot.png
"""

import sys

import numpy as np
import polars as pl
from sklearn.linear_model import Ridge

import streamscale as ss

random = np.random.default_rng(0)
heat = np.sort(random.uniform(-5, 35, 1000))
rentals = 300 * np.exp(-(((heat - 20) / 9) ** 2)) + random.normal(0, 20, 1000)
days = pl.DataFrame({"temperature": heat})
steps = {"Standard": ss.Standard(), "Auto": ss.Auto(model="linear")}
features = {name: ss.fit(days, step).to_matrix(days) for name, step in steps.items()}
curves, scores = {}, {}
for name, matrix in features.items():
    curves[name] = Ridge().fit(matrix, rentals).predict(matrix)
    scores[name] = 1 - np.var(rentals - curves[name]) / np.var(rentals)
    print(f"{name:>8}: {matrix.shape[1]} columns explain {scores[name]:.0%} of the variance")
assert scores["Standard"] < 0.5 and scores["Auto"] > 0.9

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 2.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(heat, features["Auto"], linewidth=1)
    right.scatter(heat, rentals, s=2, color="#dde1e7")
    for (name, curve), colour in zip(curves.items(), ["#8b95a5", "#2f7de1"], strict=True):
        right.plot(heat, curve, color=colour, label=name)
    right.legend(frameon=False, loc="upper left")
    left.set(title="The features of one column", xlabel="Temperature")
    right.set(title="What a linear model fits", xlabel="Temperature", ylabel="Bicycles rented")
    figure.savefig(sys.argv[1], dpi=110)
