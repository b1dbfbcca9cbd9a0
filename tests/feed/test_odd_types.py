"""Columns whose type is not quite that of the fit, or not what it seems."""

import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.backends.cases import run_onnx
from tests.support import fit, put, run_python

FRACTIONS = pl.DataFrame({"c": [0.1, 0.2, 0.7, 1 / 3] * 2, "x": [1.0, 2, 3, 4, 3, 6, 9, 12]})
NARROW = FRACTIONS.cast({"c": pl.Float32})


@pytest.mark.parametrize("step", [ss.Ordinal("c"), ss.OneHot("c"), ss.Standard("x", by="c")])
def test_float32_finds_the_keys_that_it_was_rounded_from(step):
    scaler = ss.fit(FRACTIONS, step)
    names, data = scaler.output_columns, NARROW
    expected = scaler.transform(FRACTIONS)[names].rows()
    assert scaler.transform(data)[names].rows() == expected
    assert scaler.transform(data.lazy()).collect()[names].rows() == expected
    assert pl.DataFrame(map(scaler.transform_row, data.to_dicts()))[names].rows() == expected
    assert duckdb.sql(scaler.to_sql("data")).pl()[names].rows() == expected
    assert list(zip(*run_onnx(scaler, data), strict=True)) == expected
    for grown in (scaler.update(data), scaler.merge(ss.fit(data, step))):
        assert grown.output_columns == names and len(grown.params) == len(scaler.params)
        assert grown.transform(data)[names].rows() == expected


def test_a_lake_of_both_widths_has_each_category_once(tmp_path):
    put(tmp_path / "a.parquet", FRACTIONS)
    put(tmp_path / "b.parquet", NARROW)
    assert ss.fit(tmp_path, ss.Ordinal("c")).categories("c") == [0.1, 0.2, 1 / 3, 0.7]


def test_an_id_is_never_taken_for_its_rounding():
    scaler = ss.fit(pl.DataFrame({"id": [2.0**24 + 1]}), ss.Ordinal("id"))
    assert scaler.transform_row({"id": 2.0**24}) == {"id": -1}


@pytest.mark.parametrize("dtype", [pl.Int32, pl.UInt8, pl.Float64, pl.Float32, pl.Decimal(5, 2)])
@pytest.mark.parametrize(
    "step",
    [ss.OneHot("c"), ss.Impute("c", strategy="most_frequent"), ss.MaxAbs("x", by="c")],
)
def test_a_merge_of_unlike_numbers_loads(step, dtype, tmp_path):
    data = pl.DataFrame({"c": [1, 2, 2], "x": [1.0, 2, 4]})
    one, other = ss.fit(data, step), ss.fit(data.cast({"c": dtype}), step)
    for merged in (one.merge(other), other.merge(one)):
        merged.save(tmp_path / "saved")
        assert ss.load(tmp_path / "saved").transform(data).rows() == (
            ss.fit(pl.concat([data, data]), step).transform(data).rows()
        )


@pytest.mark.parametrize("make", [pl.DataFrame, pd.DataFrame])
def test_a_frozen_transformer_orders_its_matrix_as_it_names_it(make):
    scaler = ss.fit(pl.DataFrame({"a": [0, 2], "b": [0, 10]}), ss.MaxAbs())
    transformer = Transformer.from_scaler(scaler)
    assert transformer.get_feature_names_out().tolist() == ["a", "b"]
    assert transformer.transform(make({"b": [1], "a": [1]})).tolist() == [[0.5, 0.1]]


@pytest.fixture
def periods():
    months = pd.PeriodIndex(["2024-01", "2024-03", None, "2024-01"], freq="M")
    return pd.DataFrame({"month": months, "x": [1.0, 2, 3, 4]})


@pytest.mark.parametrize("step", [ss.Standard(), ss.Auto(), ss.Standard(pl.selectors.numeric())])
def test_a_period_is_no_number(periods, step, tmp_path):
    periods.to_parquet(tmp_path / "data.parquet")
    for source in (periods, tmp_path / "data.parquet", pl.read_parquet(tmp_path / "data.parquet")):
        scaler = ss.fit(source, step)
        assert scaler.output_columns == ["x"]
        scaler.write(source, tmp_path / "out", mode="overwrite")
        for result in (scaler.transform(periods), pd.read_parquet(tmp_path / "out")):
            pd.testing.assert_series_equal(result["month"], periods["month"])


def test_a_period_is_no_number_without_pandas(periods, tmp_path):
    periods.to_parquet(tmp_path / "data.parquet")
    code = """
import sys, streamscale as ss
scaler = ss.fit(sys.argv[1], ss.Standard())
scaler.write(sys.argv[1], sys.argv[2])
print(scaler.output_columns, ss.fit(sys.argv[1], ss.Ordinal()).categories("month"))
"""
    printed = run_python(code, tmp_path / "data.parquet", tmp_path / "out")
    assert printed == "['x'] ['2024-01', '2024-03']\n"
    pd.testing.assert_series_equal(pd.read_parquet(tmp_path / "out")["month"], periods["month"])


def test_any_extension_of_a_number_is_left_alone(tmp_path):
    tagged = pa.field("t", pa.int32(), metadata={"ARROW:extension:name": "acme.colour"})
    schema = pa.schema([("flag", pa.bool8()), tagged, ("x", pa.int64())])
    table = pa.table([pa.array([1, 0], pa.int8()).cast(pa.bool8()), [7, 9], [1, 3]], schema=schema)
    scaler = ss.fit(put(tmp_path / "data.parquet", table), ss.Standard())
    scaler.write(tmp_path / "data.parquet", tmp_path / "out")
    written = pq.read_table(tmp_path / "out").select(["flag", "t"])
    assert written.schema.field("t").metadata == tagged.metadata
    assert written.equals(table.select(["flag", "t"]))
    assert ss.fit(table, ss.MaxAbs("t")).transform(table)["t"].to_pylist() == [7 / 9, 1]


def test_periods_and_intervals_are_categories_and_keys(periods, tmp_path):
    data = periods.assign(band=pd.cut(periods["x"], [0, 2, 3]))
    scaler = ss.fit(data, [ss.MaxAbs("x", by="month"), ss.Ordinal("month"), ss.OneHot("band")])
    assert scaler.output_columns == ["month", "x", "band_(0, 2]", "band_(2, 3]", "band_null"]
    expected = [(0, 0.25, 1, 0, 0), (1, 0.5, 1, 0, 0), (None, 0.75, 0, 1, 0), (0, 1, 0, 0, 1)]
    rows = [tuple(scaler.transform_row(row).values()) for row in data.to_dict("records")]
    assert rows == pl.from_pandas(scaler.transform(data)).rows() == expected
    assert pl.DataFrame(scaler.transform(pa.table(data))).rows() == expected
    assert scaler.update(data).categories("month") == ["2024-01", "2024-03"]
    scaler.write(data, tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").rows() == expected
    scaler.drop("band").write(data, tmp_path / "kept")
    assert scaler.drop("x", "month").transform(tmp_path / "kept").collect().height == 4


FULL = pd.DataFrame({"city": ["Oslo", "Lima"], "x": [1.0, 3.0]})
BLANK = pd.DataFrame({"city": [np.nan], "x": pd.Series([None], dtype="str")})
STEPS = [ss.Standard("x", by="city"), ss.Ordinal("city", missing_value=-2)]


@pytest.mark.parametrize("rows", [1, 70_000])
def test_a_batch_with_no_values_has_no_type(rows, tmp_path):
    scaler, blank = fit(FULL, STEPS), BLANK.loc[[0] * rows]
    with pytest.warns(ss.StreamscaleWarning, match="'city' .* the overall parameters"):
        scaler.write(blank, tmp_path / "out")
    for result in (
        pl.from_pandas(scaler.transform(blank)),
        scaler.transform(pl.from_pandas(blank)),
        pl.DataFrame(scaler.transform(pa.table(blank.reset_index(drop=True)))),
        next(scaler.batches(blank, rows)),
        pl.read_parquet(tmp_path / "out"),
    ):
        assert result.unique().rows() == [(-2, None)]
    assert scaler.update(blank).params.filter(column="city")["missing"].item() == rows


@pytest.mark.parametrize("batches", [[FULL, BLANK], [BLANK, FULL], [BLANK, BLANK, FULL, BLANK]])
@pytest.mark.parametrize("kind", [list, iter])
def test_a_fit_takes_such_batches_in_any_order(batches, kind):
    scaler = fit(kind(batches), ss.Auto())
    assert scaler.output_columns == ["city_Lima", "city_Oslo", "city_null", "x"]
    assert scaler.transform_row({"city": "Oslo", "x": 3})["x"] == 1


def test_categories_may_first_come_in_an_update(tmp_path):
    fit(BLANK, [ss.Standard("x"), ss.Ordinal("city")]).update(FULL).save(tmp_path / "saved")
    assert ss.load(tmp_path / "saved").transform(FULL).to_numpy().tolist() == [[1, -1], [0, 1]]


def test_a_value_of_the_wrong_kind_is_still_refused():
    with pytest.raises(ss.DataError, match="'city' holds Float64, but held String"):
        fit(FULL, STEPS).transform(FULL.assign(city=[np.nan, 1.0]))


def test_names_that_differ_by_case_alone():
    with pytest.warns(ss.StreamscaleWarning, match="'c_NY', 'c_ny' differ only by case"):
        encoded = ss.fit(pl.DataFrame({"c": ["NY", "ny"]}), ss.OneHot())
    for scaler in (encoded, ss.fit(pl.DataFrame({"x": [1, 2], "X": [3, 5]}), ss.Standard("X"))):
        assert scaler.to_sql("t", "postgres").startswith(("SELECT", "WITH"))
        with pytest.raises(ss.UsageError, match="duckdb takes them for one"):
            scaler.to_sql("t")


def test_a_category_may_hold_nul(tmp_path):
    data = pl.DataFrame({"c": ["a\0b", "a\0c"]})
    scaler = ss.fit(data, ss.OneHot())
    scaler.write(data, tmp_path / "out")
    for result in (
        pl.from_pandas(scaler.transform(data.to_pandas())),
        next(scaler.batches(data, 2)),
        pl.read_parquet(tmp_path / "out"),
    ):
        assert result.to_dict(as_series=False) == {r"c_a\x00b": [1, 0], r"c_a\x00c": [0, 1]}
    assert scaler.inverse_transform(scaler.transform(data)).equals(data)


def test_json_cannot_steer_a_terminal(cli):
    name = "a\u009b\u202e\x7f"
    ss.fit(pl.DataFrame({name: [1, 2]}), ss.Standard()).save("saved")
    _, printed, _ = cli("show", "saved", "--json")
    assert printed.strip().isprintable() and json.loads(printed)[0]["column"] == name
