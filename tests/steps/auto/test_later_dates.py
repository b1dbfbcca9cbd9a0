"""`Auto` on dates later than those of the fit."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import streamscale as ss


@pytest.mark.parametrize(
    ("kind", "learner"), [("linear", Ridge), ("tree", HistGradientBoostingRegressor)]
)
@pytest.mark.parametrize("is_number", [False, True])
def test_later_dates_do_not_inherit_the_peak_at_which_training_ended(kind, learner, is_number):
    days = pl.date_range(date(2022, 3, 1), date(2024, 4, 1), eager=True)
    random = np.random.default_rng(0)
    data = pl.DataFrame({"day": days}).join(pl.DataFrame({"n": range(8)}), how="cross")
    peak = pl.col("day").is_between(date(2023, 12, 1), date(2023, 12, 24)) * 40
    data = data.select("day", y=100 + peak + random.normal(0, 5, len(data)))
    train, later = data.filter(pl.col("day") < date(2023, 12, 25)), data.tail(600)
    if is_number:
        train, later = (x.with_columns(pl.col("day").dt.epoch("s")) for x in (train, later))
    scaler = ss.fit(train, ss.Auto(model=kind, target="y"), time="day" if is_number else None)
    model = learner().fit(scaler.transform(train).drop("y").to_numpy(), train["y"])
    predicted = model.predict(scaler.transform(later.drop("y")).to_numpy())
    # A number has no month to explain the peak of 140, which is then spread over 66 days.
    assert predicted.mean() == pytest.approx(100, abs=16 if is_number else 5)  # The peak is 140.


def test_trees_get_the_targets_mean_for_codes_but_not_for_quantities():
    random = np.random.default_rng(0)
    store, age = random.integers(1, 46, (2, 3_000))
    y = random.normal(0, 10, 46)[store] + age / 2 + random.normal(0, 1, 3_000)
    data = pl.DataFrame({"store": store, "age": age, "y": y})
    names = ss.fit(data, ss.Auto(model="tree", target="y")).output_columns
    assert sorted(names) == ["age", "store", "store_target"]


def test_an_update_moves_the_end_of_a_trees_trend():
    days = pl.date_range(date(2024, 1, 1), date(2024, 12, 1), eager=True)
    data = pl.DataFrame({"day": days})
    updated = ss.fit(data[:200], ss.Auto(model="tree")).update(data[200:])
    trend = updated.transform(data)["day_epoch"]
    assert trend[:300].to_list() == days[:300].dt.epoch("s").to_list()
    assert trend[305:].n_unique() == 1
