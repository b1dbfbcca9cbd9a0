"""A fitted scaler as an object: its members, its parts and its manners."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.fitted import EXPECTED, FRAME, SCALER, STEPS
from tests.support import run_python


def test_select_unscales_a_target_and_drop_serves_rows_without_it():
    target = SCALER.select("x")
    for predictions in (
        EXPECTED["x"].to_numpy(),
        EXPECTED["x"].alias("guess"),
        EXPECTED["x"].to_pandas(),
        EXPECTED.select("x"),
    ):
        result = target.inverse_transform(predictions)
        assert type(result) is type(predictions)
        np.testing.assert_allclose(np.asarray(result).ravel(), FRAME["x"])
    assert SCALER.drop("x").transform(FRAME.drop("x")).equals(EXPECTED.drop("x"))
    with pytest.raises(ss.DataError, match="Did you mean 'city'"):
        SCALER.select("cty")


def test_members():
    assert (SCALER.rows, SCALER.passes, SCALER.categories("city")) == (
        2000,
        1,
        ["Lima", "Oslo", "Pune"],
    )
    assert SCALER.input_columns == ["x", "heavy", "city"]
    assert SCALER.output_columns == ["x", "heavy", "city_Lima", "city_Oslo", "city_Pune"]
    assert SCALER.params.select("step", "column", "count", "missing", "rank_error").rows() == [
        ("standard", "x", 2000, 0, None),
        ("robust", "heavy", 2000, 0, 0),
        ("one_hot", "city", 2000, 0, None),
    ]


def test_a_scaler_is_immutable_picklable_and_thread_safe():
    with pytest.raises(AttributeError, match="immutable"):
        SCALER.rows = 1
    copy = pickle.loads(pickle.dumps(SCALER))
    with ThreadPoolExecutor(8) as pool:
        assert pl.concat(pool.map(copy.transform, FRAME.iter_slices(50))).equals(EXPECTED)


def test_serving_imports_nothing_heavy(tmp_path):
    SCALER.save(tmp_path / "saved")
    code = """
import sys, streamscale
streamscale.load(sys.argv[1]).transform_row({"x": 1, "heavy": 2, "city": "Oslo"})
print(sorted({"dask", "distributed", "fsspec", "pandas", "rich", "jinja2"} & set(sys.modules)))
"""
    assert run_python(code, tmp_path / "saved").strip() == "[]"


def test_progress_shows_rows_rate_and_time(lake, capsys):
    ss.fit(lake, STEPS)
    assert capsys.readouterr() == ("", "")
    ss.fit(lake, STEPS, progress=True)
    out, err = capsys.readouterr()
    assert not out and "2,000 of 2,000 rows" in err and "rows/s" in err and "0:00" in err
