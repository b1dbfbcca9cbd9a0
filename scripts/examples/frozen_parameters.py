"""Refitting on test data gives wrong answers. Frozen parameters give right ones, even for a row."""

import numpy as np
import polars as pl

import streamscale as ss

train = pl.DataFrame({"area": [1000.0, 2000.0, 3000.0]})
test = pl.DataFrame({"area": [500.0, 600.0, 700.0]})
scaler = ss.fit(train, ss.Standard())
model = np.polynomial.Polynomial.fit(scaler.transform(train)["area"], 150 * train["area"], deg=1)

frozen = model(scaler.transform(test)["area"].to_numpy())
refitted = model(ss.fit(test, ss.Standard()).transform(test)["area"].to_numpy())
print(
    f"true prices {150 * test['area'].to_numpy()}, frozen {frozen.round()}, refitted "
    f"{refitted.round()}"
)
np.testing.assert_allclose(frozen, 150 * test["area"])
np.testing.assert_allclose(refitted, 150 * train["area"])  # Small flats priced as large houses.

# Fitted on itself, any single row becomes 0: the average house.
assert ss.fit(test[:1], ss.Standard()).transform(test[:1]).item() == 0
np.testing.assert_allclose(model(scaler.transform_row({"area": 500})["area"]), 75_000)
