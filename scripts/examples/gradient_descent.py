"""Gradient descent on house prices, with area in square feet beside the number of bedrooms.

Give a file name to also draw the plot: python scripts/examples/gradient_descent.py plot.png
"""

import sys

import numpy as np
import polars as pl

import streamscale as ss

MOST_STEPS = 20_000

random = np.random.default_rng(0)
area = random.normal(1800, 500, 1000)
bedrooms = np.clip(np.round(area / 600 + random.normal(0, 0.8, 1000)), 1, 6)
price = 50_000 + 120 * area + 15_000 * bedrooms + random.normal(0, 20_000, 1000)
houses = pl.DataFrame({"area": area, "bedrooms": bedrooms})


def descend(features):
    """The condition number, the steps to come within a millionth of the best loss, and the path."""
    design = np.column_stack([np.ones(len(features)), features])
    hessian = design.T @ design / len(design)
    curvatures, directions = np.linalg.eigh(hessian)
    best = np.linalg.lstsq(design, price)[0]
    # With the best fixed step, each direction's error shrinks by its own factor at every step.
    shrinking = 1 - 2 * curvatures / (curvatures[0] + curvatures[-1])
    shares = curvatures * (directions.T @ best) ** 2

    def excess(steps):
        return (shares * shrinking ** (2 * np.asarray(steps)[..., None])).sum(
            axis=-1
        ) / shares.sum()

    candidates = np.unique(np.geomspace(1, 1e10, 4000).astype(int))
    needed = candidates[np.argmax(excess(candidates) < 1e-6)]

    weights, path = np.zeros(3), []
    for _ in range(min(needed, MOST_STEPS) + 1):
        path.append((weights - best) @ hessian @ (weights - best) / (best @ hessian @ best))
        gradient = design.T @ (design @ weights - price) / len(design)
        weights -= 2 / (curvatures[0] + curvatures[-1]) * gradient
    np.testing.assert_allclose(path, excess(np.arange(len(path))), rtol=1e-4)  # The formula holds.
    return curvatures[-1] / curvatures[0], needed, excess


runs = {"raw": descend(houses), "scaled": descend(ss.fit(houses, ss.Standard()).transform(houses))}
for name, (condition, needed, _) in runs.items():
    print(f"{name:>6}: condition number {condition:,.0f}, {needed:,} steps")
assert runs["raw"][0] > 1e7 and runs["scaled"][0] < 10
assert runs["raw"][1] > 1e7 and runs["scaled"][1] < 50

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, (_, needed, excess)), colour in zip(
        runs.items(), ["#8b95a5", "#2f7de1"], strict=True
    ):
        steps = np.unique(np.geomspace(1, needed, 300).astype(int))
        axes.loglog(steps, excess(steps), color=colour, label=f"{name}: {needed:,} steps")
    axes.set(xlabel="Steps of gradient descent", ylabel="Loss above the best (relative)")
    axes.legend(frameon=False, loc="lower center")
    figure.savefig(sys.argv[1], dpi=110)
