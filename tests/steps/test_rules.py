"""Missing values, types, names, options and inverses."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.steps import encode
from tests.support import fit, param, sample

NAN, INF = float("nan"), float("inf")


def test_missing_and_infinite_values_are_skipped_and_pass_through():
    frame = pl.DataFrame(
        {"x": [1.0, None, NAN, INF, -INF, 3.0], "y": [INF, 1, 2, 3, 4, 5]}, strict=False
    )
    with pytest.warns(ss.StreamscaleWarning, match="3 infinite values in 'x', 'y'") as caught:
        scaler = ss.fit(frame, ss.Standard())
    assert len(caught) == 1 and caught[0].filename == __file__
    assert scaler.params.select("count", "missing", "infinite").row(0) == (2, 2, 2)
    assert scaler.transform(frame)["x"].equals(pl.Series([-1.0, None, NAN, INF, -INF, 1.0]))


def test_clip_bounds_infinities_before_the_next_step_sees_them():
    scaler = fit(pl.DataFrame({"x": [0.0, INF]}), [ss.Clip(upper=10), ss.MaxAbs()])
    assert (scaler.passes, scaler.transform_row({"x": INF})) == (1, {"x": 1})


@pytest.mark.parametrize(
    ("values", "step", "message"),
    [
        ([0, 1, 2, 3, 1e6], ss.Robust(), "as large as"),
        ([2**60, 2**60 + 1], ss.Standard(), r"beyond 2\*\*53"),
    ],
)
def test_doubtful_results_warn(values, step, message):
    with pytest.warns(ss.StreamscaleWarning, match=message):
        ss.fit(pl.DataFrame({"x": values}, strict=False), step)


def test_a_parameter_that_is_not_finite_is_an_error():
    with pytest.raises(ss.DataError, match="no finite parameters"):
        ss.fit(pl.DataFrame({"x": [-1.7e308, 1.7e308]}), ss.MinMax())


@pytest.mark.parametrize(
    "dtype", [pl.Float16, pl.Float32, pl.Float64, pl.Int8, pl.UInt64, pl.Int128, pl.Decimal(9, 2)]
)
@pytest.mark.parametrize("asked", [None, "float32", "float64"])
def test_arithmetic_is_float64_rounded_once(dtype, asked):
    values = np.array([1, 2, 4, 11])
    frame = pl.DataFrame({"x": values}).cast(dtype)
    result = ss.fit(frame, [ss.MaxAbs(), ss.MinMax()], dtype=asked).transform(frame)["x"].to_numpy()
    kind = asked or ("float32" if dtype in (pl.Float16, pl.Float32) else "float64")
    np.testing.assert_array_equal(
        result, ((values / 11 - 1 / 11) / (1 - 1 / 11)).astype(kind), strict=True
    )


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


def test_names_are_literal():
    frame = pl.DataFrame({"*": [0, 2], "^a$": [0, 4], "a": [7, 9], "": [0, 8], "^.*$": ["p", "q"]})
    result = ss.fit(frame, [ss.MaxAbs("*", "^a$", ""), ss.OneHot("^.*$")]).transform(frame)
    assert result.to_dict(as_series=False) == {
        "*": [0, 1],
        "^a$": [0, 1],
        "a": [7, 9],
        "": [0, 1],
        "^.*$_p": [1, 0],
        "^.*$_q": [0, 1],
    }


@pytest.mark.parametrize(
    ("steps", "options", "taken"),
    [
        (ss.Standard(), {}, ["id", "x", "heavy", "n"]),
        (ss.Standard(), {"exclude": ["id", cs.starts_with("h")]}, ["x", "n"]),
        (ss.Standard(cs.numeric() - cs.float(), "x"), {}, ["id", "x", "n"]),
        (ss.Standard(["x", "day"]), {}, ["x", "day"]),
        (
            [ss.Ordinal(), ss.OneHot("n"), ss.Standard()],
            {"exclude": "id"},
            ["city", "n", "x", "heavy"],
        ),
        ([ss.Ordinal("city"), ss.Standard("city")], {}, ["city", "city"]),
        (ss.Standard(by="n"), {"exclude": ["id", "heavy"]}, None),
    ],
)
def test_which_columns_a_step_takes(lake, steps, options, taken):
    columns = fit(lake, steps, **options).params["column"]
    assert columns.to_list() == taken if taken else set(columns) == {"x"}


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
        ([ss.OneHot("city"), ss.Standard("city_Oslo")], {}, "one-hot columns are final"),
        (ss.Standard, {}, "steps takes a step"),
        (ss.Standard(), {"dtype": "float16"}, "dtype='float16' is not known"),
        (ss.Standard(), {"threads": 0}, "at least 1"),
        (ss.Standard(), {"where": "x < -1000"}, "no rows that pass the filter"),
    ],
)
def test_bad_requests_get_a_clear_error(steps, options, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(sample(50), steps, **options)


def test_an_output_name_that_collides_is_an_error():
    with pytest.raises(ss.DataError, match="'a_b'"):
        ss.fit(pl.DataFrame({"a": ["b"], "a_b": [1]}), ss.OneHot("a"))
    with pytest.raises(ss.DataError, match="'a_missing'"):
        ss.fit(pl.DataFrame({"a": [1], "a_missing": [1]}), ss.Impute("a", indicator=True))
    scaler = ss.fit(pl.DataFrame({"a": ["b"]}), ss.OneHot("a"))
    with pytest.raises(ss.DataError, match="already has the output column 'a_b'"):
        scaler.transform(pl.DataFrame({"a": ["b"], "a_b": [1]}))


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


@pytest.mark.parametrize(
    ("steps", "passes"),
    [
        ([ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")], 1),
        (
            [
                ss.Impute("x"),
                ss.Log("x"),
                ss.Clip("x", lower=0),
                ss.Robust("x"),
                ss.Clip("x", upper=3),
            ],
            1,
        ),
        ([ss.Clip("x"), ss.Impute("x"), ss.Standard("x")], 2),
        ([ss.Clip("x"), ss.Standard("x"), ss.Bins("x"), ss.OneHot("x")], 4),
    ],
)
def test_passes_are_counted_and_a_stream_is_refused_unread(steps, passes):
    frame = sample(300)
    assert ss.fit(frame, steps).passes == passes
    reader = frame.to_arrow().to_reader()
    if passes == 1:
        assert ss.fit(reader, steps).rows == 300
    else:
        with pytest.raises(ss.UsageError, match="only once"):
            ss.fit(reader, steps)
        assert len(reader.read_all()) == 300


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


@pytest.mark.parametrize(
    "steps",
    [
        [ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")],
        [
            ss.MinMax("x", feature_range=(-2, 5), clip=True),
            ss.MaxAbs("heavy"),
            ss.OneHot("city", drop="first"),
        ],
        [ss.Quantile("x"), ss.Quantile("heavy", output="normal"), ss.Ordinal("city", start=5)],
        [
            ss.Impute("x", "heavy", indicator=True),
            ss.Log("heavy"),
            ss.Standard("heavy", by="city"),
            ss.OneHot("city"),
        ],
        [ss.Ordinal("city"), ss.Standard("city")],
    ],
    ids=repr,
)
def test_inverse_gives_the_data_back(steps):
    frame = sample(500).with_columns(
        pl.when(pl.col("id") % 7 > 0).then(pl.col("x", "heavy", "city"))
    )
    scaler = ss.fit(frame, steps)
    assert_frame_equal(scaler.inverse_transform(scaler.transform(frame)), frame, rel_tol=1e-9)


@pytest.mark.parametrize(
    "steps",
    [
        ss.Clip("x"),
        ss.Bins("x"),
        ss.Impute("x"),
        [ss.Standard("n"), ss.Standard("x", by="n")],
        ss.OneHot("n", max_categories=1, drop="first"),
    ],
    ids=repr,
)
def test_what_has_no_inverse_says_so(steps):
    scaler = fit(sample(100), steps)
    with pytest.raises(ss.UsageError, match=r"step on '(x|n)'.*no inverse"):
        scaler.inverse_transform(scaler.transform(sample(5)))
