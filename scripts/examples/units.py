"""A change of unit or origin leaves z-scores and robust scores as they were."""

import numpy as np
import polars as pl

import streamscale as ss

celsius = np.random.default_rng(0).normal(12, 8, 1000)
weather = pl.DataFrame(
    {"celsius": celsius, "fahrenheit": celsius * 1.8 + 32, "kelvin": celsius + 273.15}
)

for step, is_invariant in ((ss.Standard(), True), (ss.Robust(), True), (ss.MaxAbs(), False)):
    scores = ss.fit(weather, step).transform(weather).to_numpy()
    gap = np.ptp(scores, axis=1).max()
    print(f"{step!r:>10}: the three columns differ by at most {gap:.1e}")
    assert (gap < 1e-12) == is_invariant  # MaxAbs keeps zero in place, so the origin matters.
