"""The plan, the row and the written file agree, and what cannot be exported is refused."""

from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.backends.cases import bits
from tests.support import fit, lake_of, quietly, run_python


def test_a_row_has_the_same_bits_alone_in_a_batch_in_a_file_and_in_python(case, tmp_path):
    scaler, data, _ = case
    expected = list(map(bits, scaler.transform(data).to_dicts()))
    assert [bits(scaler.transform_row(row)) for row in data.to_dicts()] == expected
    assert [
        bits(scaler.transform(data[n]).row(0, named=True)) for n in range(0, 300, 15)
    ] == expected[::15]
    quietly(scaler.write, lake_of(tmp_path / "lake", data, 3), tmp_path / "out")
    assert list(map(bits, pl.read_parquet(tmp_path / "out").drop("day").to_dicts())) == expected


def test_the_plan_stays_in_the_streaming_engine(case):
    scaler, data, _ = case
    lists = data.with_columns(v=pl.concat_list("row", "row"))
    nested = fit(lists, [ss.Log("v"), ss.Standard("v", per_element=True)])
    invertible = fit(data, [ss.Quantile("row", output="normal"), ss.OneHot(pl.selectors.string())])
    for plan in (
        scaler.transform(data.lazy()),
        nested.transform(lists.lazy()),
        invertible.inverse_transform(invertible.transform(data).lazy()),
    ):
        assert "in-memory-map" not in physical(plan) and "columnar-function" not in physical(plan)
    assert "in-memory-map" in physical(
        data.lazy().select(pl.col("row").rank())
    ) or "columnar-function" in physical(data.lazy().select(pl.col("row").rank()))


def physical(plan):
    return plan.show_graph(engine="streaming", plan_stage="physical", raw_output=True, show=False)


@pytest.mark.parametrize(
    ("values", "step", "reason"),
    [
        ([[1.0], []], ss.MaxAbs("x"), "List"),
        (["a"], ss.OneHot(unknown="error"), "unknown='ignore'"),
        ([b"a"], ss.Ordinal("x"), "Binary"),
    ],
)
def test_what_cannot_be_exported_names_the_step(values, step, reason):
    scaler = ss.fit(pl.DataFrame({"x": values}), step)
    for export in (scaler.to_onnx, lambda: scaler.to_sql("t")):
        with pytest.raises(ss.UsageError, match=f"{step.name} step on 'x'.*{reason}"):
            export()


def test_rows_take_numpy_and_pandas_values():
    import pandas as pd

    scaler = ss.fit(
        pl.DataFrame({"x": [0, 4], "c": ["a", "b"], "k": [1, 2]}),
        [ss.MaxAbs("x"), ss.Ordinal("c", "k")],
    )
    assert scaler.transform_row(
        {"x": np.float32(1), "c": np.str_("b"), "k": np.int8(2), "z": ...}
    ) == {"x": 0.25, "c": 1, "k": 1, "z": ...}
    assert scaler.transform_row(pd.Series({"x": pd.NA, "c": np.nan, "k": 2.0}, dtype=object)) == {
        "x": None,
        "c": None,
        "k": 1,
    }


@pytest.mark.parametrize("kind", [np.float32, Decimal])
@pytest.mark.parametrize(
    ("first", "name"), [(ss.Missing("x", values=-200), "x"), (ss.Derive(y="x"), "y")]
)
def test_a_number_that_was_only_passed_on_is_still_scaled_in_float64(first, name, kind):
    values, later = np.array([0.1, 0.2, 0.4]) + 1e6, 1e6 + 0.25
    scaler = ss.fit(pl.DataFrame({"x": values}), [first, ss.Standard(name)])
    found = scaler.transform_row({"x": kind(later)})[name]
    assert found == pytest.approx((later - values.mean()) / values.std(), abs=1e-8)
    assert found == scaler.transform(pl.DataFrame({"x": [later]}))[name].item()


def test_a_missing_extra_gives_the_install_command(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    code = """
import sys, importlib, polars as pl, streamscale as ss, streamscale.accumulators as accumulators
sys.modules.update(dict.fromkeys(["onnx", "sklearn", "tdigest", "deltalake", "s3fs"]))
scaler = ss.fit(pl.DataFrame({"x": [1]}), ss.Log())
for call in (
    scaler.to_onnx,
    lambda: importlib.import_module("streamscale.sklearn"),
    accumulators.TDigest.of([1]).to_tdigest,
    lambda: ss.fit(sys.argv[1]),
    lambda: ss.fit("s3://bucket"),
):
    try:
        call()
    except ss.StreamscaleError as error:
        print(error)
"""
    for line, extra in zip(
        run_python(code, tmp_path).splitlines(),
        ["onnx", "sklearn", "tdigest", "delta", "s3"],
        strict=True,
    ):
        assert f"pip install 'streamscale[{extra}]'" in line
