from collections import Counter
from datetime import date

import numpy as np
import polars as pl
import pytest

import streamscale as ss


@pytest.mark.parametrize(
    "values",
    [
        ["a", "b", "", "null"],
        [1, 2, 3, -4],
        [0.1, 0.0, np.inf, 2.0],
        [date(2024, 1, d) for d in (1, 2, 3, 4)],
    ],
)
def test_each_category_gets_its_share_of_the_rows(values):
    *seen, unseen = values
    rows = [[*seen, None][i] for i in np.random.default_rng(0).integers(0, 4, 200)]
    scaler, counts = ss.fit(pl.DataFrame({"x": rows}), ss.Frequency("x")), Counter(rows)
    asked = [*seen, None, unseen]
    expected = [counts[value] / 200 for value in asked]
    assert scaler.transform(pl.DataFrame({"x": asked}))["x"].to_list() == expected
    assert [scaler.transform_row({"x": value})["x"] for value in asked] == expected


def test_text_is_taken_by_default_and_an_unseen_gap_is_zero():
    scaler = ss.fit(pl.DataFrame({"x": ["a", "a", "a", "b"], "n": [1, 2, 3, 4]}), ss.Frequency())
    assert scaler.transform(pl.DataFrame({"x": ["a", None], "n": [1, 2]})).rows() == [
        (0.75, 1),
        (0, 2),
    ]


def test_later_steps_and_a_fill_before_it_agree():
    data = pl.DataFrame({"x": ["a", None, "b", "a"]})
    steps = [ss.Impute("x", strategy="most_frequent"), ss.Frequency(), ss.MaxAbs("x")]
    assert ss.fit(data, steps).transform(data)["x"].to_list() == [1, 1, 1 / 3, 1]


def test_a_column_without_values_warns_and_may_be_updated():
    with pytest.warns(ss.StreamscaleWarning, match="no values"):
        scaler = ss.fit(pl.DataFrame({"x": [None]}, {"x": pl.String}), ss.Frequency())
    assert scaler.transform(pl.DataFrame({"x": ["a", None]}))["x"].to_list() == [0, 1]
    updated = scaler.update(pl.DataFrame({"x": ["a"] * 3}))
    assert updated.transform(pl.DataFrame({"x": ["a", None]}))["x"].to_list() == [0.75, 0.25]
