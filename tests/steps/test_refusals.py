"""Bad options, bad requests and data of the wrong kind."""

import polars as pl
import polars.selectors as cs
import pytest

import streamscale as ss
from tests.support import sample

INF = float("inf")


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (ss.Standard("haevy"), {}, "no column 'haevy'.*Did you mean 'heavy'"),
        (ss.Standard(cs.by_name("haevy")), {}, "Did you mean 'heavy'"),
        (ss.Standard(), {"exclude": "ID"}, "Did you mean 'id'"),
        (ss.Standard("city"), {}, "needs numbers, but column 'city' holds String"),
        (ss.Standard(cs.starts_with("z")), {}, "matches no column"),
        (ss.Standard("x"), {"exclude": "x"}, "'x' is excluded"),
        (ss.Standard("x", by="town"), {}, "no column 'town'"),
        ([ss.OneHot("city"), ss.Standard("city")], {}, "the one_hot step has replaced"),
        (ss.Standard, {}, "steps takes a step"),
        (ss.Standard(), {"dtype": "float16"}, "dtype='float16' is not known"),
        (ss.Standard(), {"threads": 0}, "at least 1"),
        (ss.Standard(), {"where": "x < -1000"}, "no rows that pass the filter"),
    ],
)
def test_bad_requests_get_a_clear_error(steps, options, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(sample(50), steps, **options)


@pytest.mark.parametrize(
    "data",
    [
        {"x": ["1"], "city": ["Oslo"]},
        {"x": [1], "city": [1]},
        {"x": [[1]], "city": ["Oslo"]},
        {"X": [1], "city": ["Oslo"]},
    ],
)
def test_data_of_another_kind_is_refused(data):
    scaler = ss.fit(sample(50), [ss.Standard("x"), ss.OneHot("city")])
    with pytest.raises(ss.DataError, match=r"'x'|'city'"):
        scaler.transform(pl.LazyFrame(data))
    with pytest.raises(ss.DataError, match=r"'x'|'city'"):
        scaler.transform_row({name: values[0] for name, values in data.items()})


@pytest.mark.parametrize(
    "make",
    [
        lambda: ss.Scale(center="medain"),
        lambda: ss.Robust(quantile_range=(75, 25)),
        lambda: ss.Robust(quantile_range=(0, 100), unit_variance=True),
        lambda: ss.MinMax(feature_range=(0, INF)),
        lambda: ss.Standard(center="no"),
        lambda: ss.Standard(by="a", per_element=True),
        lambda: ss.Standard(pl.col("a") + 1),
        lambda: ss.OneHot(min_frequency=1.5),
        lambda: ss.Impute(value=3),
        lambda: ss.Clip(lower=2, upper=1),
        lambda: ss.Bins(n_bins=1),
    ],
)
def test_bad_options_are_refused_at_once(make):
    with pytest.raises(ss.UsageError):
        make()
