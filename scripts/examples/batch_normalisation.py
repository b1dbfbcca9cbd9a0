"""Each mini-batch by its own statistics, as batch normalisation trains; frozen, as it infers."""

import numpy as np
import polars as pl

import streamscale as ss

data = pl.DataFrame({"x": np.random.default_rng(0).normal(5, 2, 6400)})
batches = list(data.iter_slices(32))
probe = pl.DataFrame({"x": [7.0]})  # One deviation above the mean.


def by_own_statistics(batch):
    return ss.fit(batch, ss.Standard()).transform(batch)


running = ss.fit(batches[0], ss.Standard())
for batch in batches[1:]:
    running = running.update(batch)

training = np.array([by_own_statistics(probe.vstack(batch))["x"][0] for batch in batches])
inference = {running.transform(probe.vstack(batch))["x"][0] for batch in batches}
print(f"by each batch's statistics, 7.0 becomes {training.min():.2f} to {training.max():.2f}")
print(f"by the running statistics, it is always {min(inference):.2f}")

assert training.std() > 0.1  # A row's value depends on its neighbours.
assert len(inference) == 1 and abs(min(inference) - 1) < 0.05
np.testing.assert_allclose(running.params["scale"], data["x"].std(ddof=0))
