"""Which values are categories, and the codes that they get."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest

import streamscale as ss
from streamscale.steps import encode
from tests.support import param

NAN = float("nan")


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (pl.Series([True, False]), ["True", "False"]),
        (pl.Series([0.25, 0.1], dtype=pl.Float32), ["0.25", "0.1"]),
        (pl.Series([2**63 + 1, 2**63], dtype=pl.UInt64), [2**63 + 1, 2**63]),
        (pl.Series([Decimal("2.50"), Decimal("1.00")]), ["2.5", "1"]),
        (pl.Series([date(2024, 2, 1), date(2024, 1, 1)]), ["2024-02-01", "2024-01-01"]),
        (
            pl.Series([datetime(2025, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, tzinfo=UTC)]),
            ["2025-01-01 00:00:00+00:00", "2024-01-01 00:00:00+00:00"],
        ),
        (pl.Series([time(2), time(1)]), ["02:00:00", "01:00:00"]),
        (pl.Series([timedelta(0, 2), timedelta(0, 1)]), ["0:00:02", "0:00:01"]),
        (pl.Series([b"b", b"a"]), ["b", "a"]),
        (pl.Series(["b", "a"], dtype=pl.Categorical), ["b", "a"]),
        (pl.Series(["b", "a"], dtype=pl.Enum(["b", "a", "unused"])), ["b", "a"]),
    ],
    ids=lambda case: str(getattr(case, "dtype", "")),
)
def test_any_plain_type_is_encoded_in_sorted_order(values, labels, tmp_path):
    frame = values.extend_constant(None, 1).to_frame("x")
    ss.fit(frame, ss.OneHot("x")).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    result = scaler.transform(frame)
    assert result.columns == [f"x_{labels[1]}", f"x_{labels[0]}", "x_null"]
    assert result.rows() == [(0, 1, 0), (1, 0, 0), (0, 0, 1)]
    assert [scaler.transform_row(row) for row in frame.to_dicts()] == result.to_dicts()
    assert scaler.inverse_transform(result)["x"].to_list() == frame["x"].to_list()


@pytest.mark.parametrize("keys", [[1, 2, 3], [1, 2, 2**62]])
def test_a_fraction_is_not_taken_for_a_whole_category(keys):
    scaler = ss.fit(pl.DataFrame({"x": keys}), ss.Ordinal("x"))
    assert scaler.transform(pl.DataFrame({"x": [2.0, 1.5, NAN, 1e30, -1.0]}))["x"].to_list() == [
        1,
        -1,
        None,
        -1,
        -1,
    ]


def test_ordinal_codes_for_an_embedding_table():
    scaler = ss.fit(
        pl.DataFrame({"x": ["b", "a", None]}), ss.Ordinal(start=2, unknown_value=0, missing_value=1)
    )
    assert scaler.transform(pl.DataFrame({"x": ["a", "b", "c", None]}))["x"].to_list() == [
        2,
        3,
        0,
        1,
    ]
    with pytest.raises(ss.UsageError, match="unknown_value=0 is also the code"):
        ss.fit(pl.DataFrame({"x": ["a"]}), ss.Ordinal(unknown_value=0))


@pytest.mark.parametrize("step", [ss.OneHot(unknown="error"), ss.Ordinal(unknown="error")])
def test_unknown_categories_can_be_errors(step):
    scaler = ss.fit(pl.DataFrame({"x": ["a"]}), step)
    with pytest.raises(ss.DataError, match="'x' holds 'b'"):
        scaler.transform(pl.DataFrame({"x": ["a", "b"]}))
    with pytest.raises(ss.DataError, match="'x' holds 'b'"):
        scaler.transform_row({"x": "b"})


def test_one_hot_refuses_a_thousand_and_one_columns_unless_allowed():
    frame = pl.DataFrame({"x": range(1001)})
    assert len(ss.fit(frame[:1000], ss.OneHot("x")).output_columns) == 1000
    assert len(ss.fit(frame, ss.OneHot("x", max_categories=2000)).output_columns) == 1001
    with pytest.raises(ss.DataError, match=r"more than 1,000 columns.*max_categories"):
        ss.fit(frame, ss.OneHot("x"))


def test_huge_vocabularies_are_refused_or_summarised(monkeypatch):
    monkeypatch.setattr(encode, "MOST_CATEGORIES", 500)
    monkeypatch.setattr(encode, "MOST_TRACKED", 100)
    frame = pl.DataFrame({"x": ["a"] * 900 + ["b"] * 700 + [f"once{n}" for n in range(2000)]})
    with pytest.raises(ss.DataError, match=r"more than 500 distinct.*max_categories"):
        ss.fit(frame, ss.Ordinal())
    scaler = ss.fit(frame, ss.Ordinal(max_categories=3))
    assert "approximate, low by at most 1" in param(scaler, "note")
    assert scaler.transform(pl.DataFrame({"x": ["a", "b", "once7"]}))["x"].to_list() == [0, 1, 2]


def test_imputed_text_and_long_ids_are_encoded_whole():
    frame = pl.DataFrame({"s": ["b", None, "b", "a"], "k": [2**60, 2**60 + 1, None, 2**60 + 1]})
    result = ss.fit(
        frame,
        [
            ss.Impute("s", strategy="constant", indicator=True),
            ss.Impute("k", strategy="most_frequent"),
            ss.Ordinal("s", "k"),
        ],
    ).transform(frame)
    assert result.to_dict(as_series=False) == {
        "s": [1, 2, 1, 0],
        "s_missing": [0, 1, 0, 0],
        "k": [0, 1, 1, 1],
    }
