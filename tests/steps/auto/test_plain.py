from datetime import date

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.support import FLIGHTS, fit, param, sample

ROWS = 3000
RANDOM = np.random.default_rng(0)
COLUMNS = {
    "height": (RANDOM.normal(170, 9, ROWS), "standard", "no strong outliers"),
    "income": (RANDOM.lognormal(10, 1.5, ROWS), "robust", "outliers"),
    "clicks": (RANDOM.poisson(0.5, ROWS), "max_abs", "zeros"),
    "refund": (
        RANDOM.lognormal(0, 2, ROWS) * (RANDOM.random(ROWS) < 0.1),
        "scale",
        "zeros, with outliers",
    ),
    "stars": (RANDOM.integers(1, 6, ROWS), "standard", "use OneHot if they are codes"),
    "paid": (RANDOM.integers(0, 500, ROWS), "standard", "no strong"),
    "colour": (RANDOM.choice(["red", "green"], ROWS), "one_hot", "2 categories"),
    "row": (RANDOM.permutation(ROWS) + 1, "leave", "count the rows"),
    "userID": (RANDOM.integers(0, 50, ROWS), "leave", "named like an id"),
    "l_orderkey": (RANDOM.integers(0, 50, ROWS), "leave", "named like an id"),
    "zip_code": (RANDOM.integers(10_000, 10_050, ROWS) * 1.0, "leave", "named like an id"),
    "is_new": (RANDOM.integers(0, 2, ROWS) * 1.0, "leave", "flag"),
    "opted": (RANDOM.random(ROWS) < 0.5, "leave", "flag"),
    "born": ([date(2000, 1, 1)] * ROWS, "leave", "dates"),
    "seen": (RANDOM.choice(["2024-01-31", "1/2/2024", "3 Mar 2024"], ROWS), "leave", "dates"),
    "comment": ([f"note {n}" for n in range(ROWS)], "leave", "free text"),
    "plane": ([f"N{n % 900}" for n in range(ROWS)], "leave", "try Ordinal"),
    "vector": ([[1.0]] * ROWS, "leave", "lists"),
    "blob": ([b"a"] * ROWS, "leave", "neither"),
    "empty": (pl.Series([None] * ROWS, dtype=pl.Float64), "leave", "no values"),
}
FRAME = pl.DataFrame({name: values for name, (values, _, _) in COLUMNS.items()})


@pytest.fixture(scope="module")
def scaler(tmp_path_factory):
    path = tmp_path_factory.mktemp("auto") / "saved"
    fit(FRAME.to_arrow().to_reader()).save(path)
    return ss.load(path)


@pytest.mark.parametrize("column", COLUMNS)
def test_each_choice_is_a_row_with_its_reason(scaler, column):
    _, step, reason = COLUMNS[column]
    assert param(scaler, "step", column) == step
    assert reason in param(scaler, "note", column)
    assert (column in scaler.input_columns) == (step != "leave")


def test_a_choice_gives_the_numbers_of_the_step_itself(scaler):
    steps = [
        ss.Standard("height", "stars", "paid"),
        ss.Robust("income"),
        ss.MaxAbs("clicks"),
        ss.Scale("refund", scale="nonzero_median"),
        ss.OneHot("colour"),
    ]
    assert scaler.passes == 1
    assert scaler.transform(FRAME).equals(fit(FRAME, steps).transform(FRAME))


@pytest.mark.parametrize("unit", [1e-20, 2.54, 1e12])
def test_no_choice_depends_on_the_unit(scaler, unit):
    names = ["height", "income", "clicks", "refund"]
    assert fit(FRAME.select(pl.col(names) * unit)).params["step"].to_list() == [
        param(scaler, "step", name) for name in names
    ]


def test_auto_takes_only_what_is_left():
    def steps_of(steps, **options):
        return fit(sample(), steps, **options).params.select("column", "step").rows()

    assert steps_of([ss.Auto(), ss.MinMax("x")], exclude=["id", "heavy", "n"]) == [
        ("city", "one_hot"),
        ("x", "min_max"),
    ]
    assert steps_of([ss.MinMax(), ss.Auto()], exclude=["id", "heavy", "n"]) == [
        ("x", "min_max"),
        ("city", "one_hot"),
    ]
    assert steps_of([ss.Impute(), ss.Auto()], exclude=["id", "heavy", "n", "city"]) == [
        ("x", "impute"),
        ("x", "standard"),
    ]


def test_ids_are_not_counted_and_not_kept(tmp_path):
    frame = pl.select(
        token=pl.int_range(100_000).hash().cast(pl.String), x=pl.int_range(100_000) % 3
    )
    ss.fit(frame).save(tmp_path / "saved")
    assert param(ss.load(tmp_path / "saved"), "step", "token") == "leave"
    assert (tmp_path / "saved").stat().st_size < 5000


def test_choices_for_the_flights():
    chosen = dict(
        ss.fit(FLIGHTS["read"](), exclude="arr_delay").params.select("column", "step").rows()
    )
    expected = {
        "dep_delay": "robust",
        "distance": "standard",
        "carrier": "one_hot",
        "dest": "one_hot",
        "tailnum": "leave",
        "time_hour": "leave",
    }
    assert {name: chosen[name] for name in expected} == expected
    assert "arr_delay" not in chosen
