"""Buckets, against scikit-learn's `FeatureHasher`."""

import pickle
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from sklearn.feature_extraction import FeatureHasher
from sklearn.utils import murmurhash3_32

import streamscale as ss
from streamscale.base.category_text import spell, spelled

LEAST = "akqlrggi"
NOON = datetime(2024, 1, 2, 12)


def buckets(texts, count):
    hasher = FeatureHasher(count, input_type="string", alternate_sign=False)
    return hasher.transform([[text] for text in texts]).indices.tolist()


@pytest.mark.parametrize("count", [1, 1000, 2**31 - 1])
@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (pl.Series(["", "é数", "a" * 300, "1.0"]), None),
        (pl.Series(["b", "a"], dtype=pl.Categorical), None),
        (pl.Series([1, -7, 2**62 + 1]), None),
        (pl.Series([2**64 - 1], dtype=pl.UInt64), None),
        (pl.Series([0.1, -2.5e-7, np.inf, 1e300, 1 / 3]), None),
        (pl.Series([1.0, -0.0, 1e18]), ["1", "0", str(10**18)]),
        (pl.Series([0.1, 3, 1e-5], dtype=pl.Float32), ["0.1", "3", "1e-05"]),
        (pl.Series([Decimal("10.00"), Decimal("0.10"), Decimal("0.00")]), ["10", "0.1", "0"]),
        (pl.Series([True, False]), None),
        (pl.Series([date(2024, 1, 2), date(1, 1, 1)]), None),
        (pl.Series([NOON, NOON.replace(microsecond=500)]).dt.cast_time_unit("ns"), None),
        (
            pl.Series([NOON.replace(tzinfo=UTC)]).dt.convert_time_zone("Asia/Tokyo"),
            ["2024-01-02 12:00:00+00:00"],
        ),
        (pl.Series([time(1, 2), time(1, 2, 3, 4)]), None),
        (pl.Series([timedelta(seconds=-1)]), ["-1000000"]),
        (pl.Series([b"ab"]), ["ab"]),
    ],
)
def test_a_bucket_is_that_of_the_text(values, texts, count):
    data = values.extend_constant(None, 1).to_frame("x")
    expected = [*buckets(texts or map(str, values), count), None]
    scaler = ss.fit(data, ss.Hash("x", n_buckets=count))
    for result in (scaler.transform(data), scaler.transform(data.lazy()).collect()):
        assert (result["x"].dtype, result["x"].to_list()) == (pl.Int32, expected)
    assert [scaler.transform_row(row)["x"] for row in data.to_dicts()] == expected


@pytest.mark.parametrize("count", [7, 1000, 2**31 - 1])
def test_the_most_negative_hash(count):
    assert murmurhash3_32(LEAST) == -(2**31)
    data = pl.DataFrame({"x": [LEAST]})
    scaler = ss.fit(data, ss.Hash(n_buckets=count))
    found = [scaler.transform(data).item(), scaler.transform_row({"x": LEAST})["x"]]
    assert found == buckets([LEAST] * 2, count)


def test_whole_numbers_share_a_bucket_with_their_floats_and_nan_is_missing():
    scaler = ss.fit(pl.DataFrame({"x": [1, 2**60]}), ss.Hash("x", n_buckets=1000))
    expected = [*buckets(["1"], 1000), None]
    assert scaler.transform(pl.DataFrame({"x": [1.0, np.nan]}))["x"].to_list() == expected
    assert [scaler.transform_row({"x": x})["x"] for x in (1.0, np.nan)] == expected


def test_floats_are_spelled_alike_in_a_frame_and_alone():
    random = np.random.default_rng(0)
    numbers = random.normal(size=4000) * 10.0 ** random.integers(-9, 20, 4000)
    ties = random.integers(0, 2**24, 4000) / 2.0 ** random.integers(0, 12, 4000)
    values = pl.Series(np.concatenate([numbers, numbers.astype("f4"), ties, [1e-4, 2.0**127]]))
    assert spelled(values).to_list() == list(map(spell, values))


def test_exports_refuse_it():
    scaler = ss.fit(pl.DataFrame({"x": ["a"]}), ss.Hash(n_buckets=2))
    for export in (scaler.to_onnx, lambda: scaler.to_sql("t")):
        with pytest.raises(ss.UsageError, match="hash step on 'x'"):
            export()


def test_one_hot_gives_every_bucket_a_column():
    first, later = pl.DataFrame({"c": ["a", "b"]}), pl.DataFrame({"c": ["new", "a", "other"]})
    scaler = ss.fit(first, [ss.Hash("c", n_buckets=1500), ss.OneHot("c")])
    hasher = FeatureHasher(1500, input_type="string", alternate_sign=False)
    for fitted in (scaler, pickle.loads(pickle.dumps(scaler)).update(later)):
        assert fitted.output_columns == [f"c_{bucket}" for bucket in range(1500)]
        assert (
            fitted.transform(later).to_numpy() == hasher.transform(later.rows()).toarray()
        ).all()


@pytest.mark.parametrize("model", ["linear", "tree", "embedding"])
@pytest.mark.parametrize(("values", "count"), [(200, 8), (200, 64), (5, 2**30)])
def test_auto_takes_buckets_for_categories(model, values, count):
    random = np.random.default_rng(0)
    texts = [f"v{n}" for n in random.integers(0, values, 2000)]
    data = pl.DataFrame({"c": [*texts, None], "y": random.normal(size=2001)})
    data = data.with_columns(x=random.normal(size=2001))
    named = data.with_columns(c=pl.Series([*(f"{b:010}" for b in buckets(texts, count)), None]))
    auto = ss.Auto(model=model, target="y")
    result = ss.fit(data, [ss.Hash("c", n_buckets=count), auto]).to_matrix(data.drop("y"))
    np.testing.assert_allclose(result, ss.fit(named, auto).to_matrix(named.drop("y")))
    kept = ss.fit(data, [auto, ss.Hash("c", n_buckets=count)]).transform(data)
    assert kept["c"].to_list() == [*buckets(texts, count), None]
