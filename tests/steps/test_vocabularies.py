"""Categories that the user lists, codes by frequency, and codes that columns share."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

import streamscale as ss

SIZES = ["S", "M", "L", "XL"]
DAYS = [date(2024, 3, 1), date(2023, 1, 1)]
MIDNIGHTS = [datetime(2024, 3, 1, tzinfo=UTC), datetime(2023, 1, 1, tzinfo=UTC)]


def frame(values, dtype=None):
    return pl.DataFrame({"x": pl.Series(values, dtype=dtype)})


def codes(scaler, values, dtype=None):
    return scaler.transform(frame(values, dtype))["x"].to_list()


@pytest.mark.parametrize(
    "limits", [{}, {"min_frequency": 3}, {"min_frequency": 0.3}, {"max_categories": 3}]
)
def test_listed_categories_equal_scikit_learns(limits):
    seen, asked = frame(["L"] * 5 + ["S"] * 4 + ["M"] * 2 + ["?"]), frame([*SIZES, "?", "new"])
    pairs = [
        (ss.OneHot, OneHotEncoder(sparse_output=False, handle_unknown="ignore")),
        (ss.Ordinal, OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)),
    ]
    for step, oracle in pairs:
        expected = oracle.set_params(categories=[SIZES], **limits).fit(seen).transform(asked)
        scaler = ss.fit(seen, step(categories=SIZES, **limits))
        np.testing.assert_array_equal(scaler.transform(asked).to_numpy(), expected)


@pytest.mark.parametrize(
    ("values", "categories"),
    [
        (pl.Series([3, 1]), [3.0, 1.0]),
        (pl.Series([3, 1], dtype=pl.UInt8), [3, 1, 0.5, -300]),
        (pl.Series([3.0, -0.0]), np.array([3, 0])),
        (pl.Series([0.3, 0.1], dtype=pl.Float32), [0.3, 0.1]),
        (pl.Series([2**60 + 1, 2**60]), [2**60 + 1, 2**60]),
        (pl.Series([Decimal("2.50"), Decimal("0.10")]), [2.5, 0.1]),
        (pl.Series([2.5, 0.1]), [Decimal("2.5"), Decimal("0.1")]),
        (pl.Series([True, False]), (True, False)),
        (pl.Series([b"z", b"a"]), [b"z", b"a"]),
        (pl.Series(["z", "a"], dtype=pl.Categorical), pd.Index(["z", "a"])),
        (pl.Series(["z", "a"]), {"z": 1, "a": 2}.keys()),
        (pl.Series(["z", "a"]), Enum("Letter", {"Z": "z", "A": "a"}, type=str)),
        (pl.Series(DAYS), DAYS),
        (pl.Series(DAYS), list(map(str, DAYS))),
        (pl.Series(DAYS).cast(pl.String), DAYS),
        (pl.Series(DAYS).cast(pl.Datetime("ns")), DAYS),
        (pl.Series(DAYS).cast(pl.Datetime("ns")), pd.to_datetime(DAYS)),
        (pl.Series(MIDNIGHTS).dt.convert_time_zone("Asia/Tokyo"), MIDNIGHTS),
        (pl.Series([timedelta(2), timedelta(1)]), [timedelta(2), timedelta(1)]),
    ],
)
def test_a_list_in_any_type_is_kept_by_saving_update_and_merge(values, categories, tmp_path):
    data, step = frame(values), ss.Ordinal("x", categories=categories)
    ss.fit(data[1:], step).save(tmp_path / "scaler")
    loaded = ss.load(tmp_path / "scaler")
    for scaler in (loaded, loaded.update(data), loaded.merge(ss.fit(data[:1], step))):
        assert codes(scaler, values) == [0, 1]
        assert [scaler.transform_row(row)["x"] for row in data.to_dicts()] == [0, 1]


def test_values_outside_the_list_never_gain_a_code():
    scaler = ss.fit(frame(["M", "?"]), ss.Ordinal(categories=SIZES)).update(frame(["A", "S"]))
    assert scaler.categories("x") == SIZES
    assert codes(scaler, ["XL", "A", None]) == [3, -1, None]
    assert "2 unlisted, such as '?'" in scaler.params["note"][0]
    with pytest.raises(ss.DataError, match=r"holds '\?', not among"):
        ss.fit(frame(["M", "?"]), ss.Ordinal(categories=SIZES, unknown="error"))
    with pytest.warns(ss.StreamscaleWarning, match="holds 's', not among"):
        ss.fit(frame(["s"]), ss.Ordinal(categories=SIZES))


def test_a_list_fixes_the_columns_whatever_the_data_holds():
    step = ss.OneHot(categories=["7", None, "3"], unknown="infrequent")
    scaler = ss.fit(frame(list(map(str, range(2000)))), step)
    assert scaler.output_columns == ["x_7", "x_null", "x_3", "x_infrequent"]
    assert scaler.transform(frame(["7", None, "3", "5"])).rows() == list(map(tuple, np.eye(4)))


def test_a_recipe_lists_categories(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[[step]]\nkind="one_hot"\ncolumns="x"\ncategories=[2024-03-01, 2023-01-01]')
    assert ss.fit(frame(DAYS), ss.read_recipe(recipe)).output_columns == [
        "x_2024-03-01",
        "x_2023-01-01",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": "SML"}, "a list of values"),
        ({"categories": {"S", "M"}}, "in order"),
        ({"categories": []}, "has none"),
        ({"categories": [SIZES]}, "one flat list"),
        ({"categories": [1, "1"]}, "one type"),
        ({"categories": [2, True]}, "one type"),
        ({"categories": [1, 2, 1.0]}, "1 more than once"),
        ({"categories": [1, np.nan]}, "missing_value"),
        ({"categories": pd.array(["a", None])}, "missing_value"),
        ({"categories": [1], "order": "frequency"}, "only one"),
        ({"order": "frequent"}, "Did you mean 'frequency'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ss.UsageError, match=message):
        ss.Ordinal(**options)


@pytest.mark.parametrize(
    ("data", "categories", "message"),
    [
        (frame(["1"]), [1], "holds String"),
        (frame(DAYS), ["March"], "holds Date"),
        (frame([0.1], pl.Float32), [0.1, 0.1 + 1e-12], "twice"),
    ],
)
def test_a_list_that_does_not_fit_the_column_is_refused(data, categories, message):
    with pytest.raises(ss.DataError, match=message):
        ss.fit(data, ss.Ordinal("x", categories=categories))


def test_the_commonest_comes_first_and_an_update_keeps_codes():
    scaler = ss.fit(frame(list("zzzbbaacq")), ss.Ordinal(order="frequency"))
    assert scaler.categories("x") == list("zabcq")
    assert scaler.update(frame(list("qqqqdyy"))).categories("x") == list("zabcqyd")
    few = ss.fit(frame(list("zzzbbaacq")), ss.Ordinal(order="frequency", min_frequency=2))
    assert codes(few, list("zabcq")) == [0, 1, 2, 3, 3]


def test_shared_columns_are_coded_as_if_stacked():
    random = np.random.default_rng(0)
    data = pl.DataFrame({"a": random.poisson(3, 300), "b": random.poisson(6, 300) * 1.0})
    scaler = ss.fit(data, ss.Ordinal("a", "b", shared=True, min_frequency=0.02))
    expected = OrdinalEncoder(min_frequency=0.02).fit_transform(data.to_numpy().reshape(-1, 1))
    np.testing.assert_array_equal(scaler.transform(data).to_numpy(), expected.reshape(-1, 2))
    assert scaler.categories("a") == scaler.categories("b")


def test_a_float32_column_does_not_round_those_that_it_shares_with():
    data = pl.DataFrame({"a": np.float32([1, 2]), "b": [2**24 + 1, 2**24]})
    scaler = ss.fit(data, ss.Ordinal("a", "b", shared=True))
    assert scaler.transform(data).rows() == [(0, 3), (1, 2)]


@pytest.mark.parametrize(
    "step",
    [
        ss.Frequency("a"),
        ss.OneHot("a", categories=["z", "y", "x"], min_frequency=0.3),
        ss.OneHot("tags", max_categories=2),
        ss.Ordinal("a", "tags", shared=True, order="frequency"),
    ],
)
def test_a_weight_equals_repeating_the_row(step):
    data = pl.DataFrame({"a": ["x", "y", "z"], "tags": [["y", "z"], [], ["x"]], "w": [1, 2, 5]})
    weighted, repeated = ss.fit(data, step, weight="w"), ss.fit(data[[0, 1, 1, *[2] * 5]], step)
    assert weighted.transform(data).equals(repeated.transform(data))


def test_shared_codes_grow_together_and_serve_apart():
    scaler = ss.fit(pl.DataFrame({"a": ["m"], "b": ["k"]}), ss.Ordinal(shared=True))
    scaler = scaler.update(pl.DataFrame({"a": ["z"], "b": ["c"]}))
    assert scaler.categories("a") == scaler.categories("b") == list("kmcz")
    assert scaler.transform_row({"a": "c", "b": "z"}) == {"a": 2, "b": 3}
    with pytest.raises(ss.DataError, match="'a', 'b' cannot share"):
        ss.fit(pl.DataFrame({"a": ["1"], "b": [1]}), ss.Ordinal("a", "b", shared=True))
