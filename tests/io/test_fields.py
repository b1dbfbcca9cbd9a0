"""The fields of structs. The oracle is the same data, flattened by Polars."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

import streamscale as ss
from streamscale.sklearn import Transformer

RANDOM = np.random.default_rng(0)
RECORDS = [
    {
        "day": n,
        "device": None
        if n % 11 == 3
        else {
            "ram": float(RANDOM.integers(1, 65)),
            "os": "abc"[n % 3],
            "screen": None if n % 7 == 2 else {"width": float(RANDOM.normal(900, 99))},
        },
        "y": float(RANDOM.normal()),
    }
    for n in range(200)
]
NESTED = pl.DataFrame(RECORDS)
FLAT = NESTED.unnest("device", separator=".").unnest("device.screen", separator=".")
WIDTH = "device.screen.width"
CASES = {
    "named": ([ss.Standard(WIDTH), ss.OneHot("device.os")], {}),
    "by": (ss.Standard(WIDTH, by="device.os"), {}),
    "derived": (ss.Derive(share='device.screen.width / "device.ram"'), {}),
    "auto": (ss.Auto(), {}),
    "selected": (ss.Standard(pl.col(WIDTH)), {}),
    "model": (ss.Auto(model="linear", target="y"), {}),
    "target": (ss.Target("device.os", target=WIDTH), {}),
    "excluded": (ss.Auto(), {"exclude": "device.ram"}),
    "filtered": (ss.Standard(WIDTH), {"where": '"device.ram" > 9'}),
    "past": (ss.Lag(WIDTH, by="device.os"), {"time": "day"}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_field_is_a_column_everywhere(name, tmp_path):
    steps, options = CASES[name]
    oracle = ss.fit(FLAT, steps, **options)
    expected = oracle.transform(FLAT)
    NESTED.write_parquet(path := tmp_path / "a.parquet")
    ss.fit(path, steps, **options).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    scaler.write(path, tmp_path / "out")
    for made in (
        scaler.transform(NESTED),
        ss.fit(NESTED, steps, **options).transform(NESTED.lazy()).collect(),
        scaler.transform(path).collect(),
        scaler.transform(FLAT),
        pl.DataFrame(scaler.transform(NESTED.to_arrow())),
        pl.DataFrame(scaler.transform(NESTED.to_arrow().to_reader()).read_all()),
        pl.from_pandas(scaler.transform(pd.DataFrame(RECORDS))),
        pl.read_parquet(tmp_path / "out"),
    ):
        assert_frame_equal(made, expected, check_dtypes=False)
    batch = pl.concat(scaler.batches(path, 64))
    assert_frame_equal(batch, pl.concat(oracle.batches(FLAT, 64)))
    np.testing.assert_allclose(scaler.to_matrix(NESTED), oracle.to_matrix(FLAT))
    if name == "past":
        history = scaler.history(NESTED[:100])
        history.observe(RECORDS[100:150])
        assert scaler.transform_row(RECORDS[150], history=history) == expected.row(150, named=True)
        return
    # A record that lacks the target is served, where a frame's row with a gap is held out.
    rows = FLAT[WIDTH].is_not_null().arg_true() if name == "target" else range(len(FLAT))
    records = [RECORDS[row] for row in rows]
    made = pl.DataFrame(map(scaler.transform_row, records))
    assert_frame_equal(
        made, expected[rows], check_dtypes=False, check_column_order=name != "target"
    )
    np.testing.assert_allclose(scaler.to_matrix(records), oracle.to_matrix(FLAT)[list(rows)])


def test_updates_merges_weights_and_drift(tmp_path):
    data = NESTED.filter(FLAT["device.ram"].is_not_null())
    flat, step = FLAT.drop_nulls("device.ram"), ss.Standard(WIDTH)
    expected = np.average(
        *flat.drop_nulls(WIDTH).select(WIDTH), weights=flat.drop_nulls(WIDTH)["device.ram"]
    )
    data[:90].write_parquet(tmp_path / "1.parquet")
    first = ss.fit(tmp_path, step, weight="device.ram")
    data[90:].write_parquet(tmp_path / "2.parquet")
    second = ss.fit(data[90:], step, weight="device.ram")
    for scaler in (first.update(tmp_path), first.merge(second)):
        assert scaler.params["center"].item() == pytest.approx(expected)
        assert scaler.drift(tmp_path)["column"].to_list() == [WIDTH]


@pytest.mark.parametrize("column", ["y", "device.ram"])
@pytest.mark.parametrize(
    "where",
    [
        "device.screen.width > 900",
        f'"{WIDTH}" > 900',
        pl.col(WIDTH) > 900,
        pl.col("device").struct["screen"].struct["width"] > 900,
    ],
)
def test_a_filter_names_a_field_in_any_way(column, where):
    center = ss.fit(NESTED, ss.Standard(column), where=where).params["center"].item()
    assert center == pytest.approx(FLAT.filter(pl.col(WIDTH) > 900)[column].mean())


def test_a_struct_with_no_field_in_use_stays_whole():
    for scaler in (
        ss.fit(NESTED, ss.Standard()),
        ss.fit(NESTED, exclude="device"),
        ss.fit(NESTED, exclude=pl.selectors.struct()),
    ):
        assert scaler.transform(NESTED)["device"].equals(NESTED["device"])
    made = ss.fit(NESTED, ss.Standard("device.ram")).transform(NESTED)
    assert made.columns == ["day", "device.ram", "device.os", "device.screen", "y"]


def test_auto_takes_the_fields_of_a_struct_that_it_names():
    assert ss.fit(NESTED, ss.Auto("device")).input_columns == ["device.ram", "device.os", WIDTH]


def test_the_transformer_names_the_fields():
    transformer = Transformer(ss.Standard(WIDTH)).set_output(transform="polars")
    assert transformer.fit_transform(NESTED).columns == FLAT.columns
    assert list(transformer.get_feature_names_out()) == FLAT.columns


def test_a_dask_frame_with_arrow_types():
    frame = dd.from_pandas(NESTED.to_arrow().to_pandas(types_mapper=pd.ArrowDtype), npartitions=2)
    made = ss.fit(frame, ss.MaxAbs(WIDTH)).transform(frame).compute()
    assert_series_equal(pl.from_pandas(made)[WIDTH], FLAT[WIDTH] / FLAT[WIDTH].max())


def test_a_field_is_missing_in_a_record_that_lacks_it_and_unknown_in_a_typed_frame():
    scaler = ss.fit(NESTED, ss.Standard("device.ram"))
    for device in (None, {}, {"os": "a"}):
        assert scaler.transform_row({"device": device})["device.ram"] is None
        assert scaler.transform(pd.DataFrame({"device": [device]}))["device.ram"].isna().all()
    assert scaler.transform(pl.DataFrame({"device": [None]}))["device.ram"].to_list() == [None]
    with pytest.raises(ss.DataError, match=r"no column 'device\.ram'"):
        scaler.transform(pl.DataFrame({"device": [{"memory": 4}]}))
    with pytest.raises(ss.DataError, match=r"no column 'device\.rma'.*device\.ram"):
        ss.fit(NESTED, ss.Standard("device.rma"))


def test_a_column_with_a_dot_comes_before_a_field():
    data = pl.DataFrame({"a": [{"b": 1.0}, {"b": 3.0}], "a.b": [10.0, 30.0]})
    assert ss.fit(data, ss.MaxAbs("a.b")).transform(data).row(1) == ({"b": 3.0}, 1.0)
    with pytest.raises(ss.DataError, match="both a column and a field"):
        ss.fit(data)
