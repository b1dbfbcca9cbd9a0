"""Each operator of a formula gives NumPy's result, in every backend."""

import itertools
import math
import pickle

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale import graph as op
from streamscale.backends.onnx import to_onnx
from streamscale.backends.row import RowTransform
from streamscale.backends.sql import to_sql
from streamscale.extend import EachColumn, Formula, check_step
from streamscale.graph.rules import BrokenRuleError
from tests.backends.cases import FORMULAS, Formulas, assert_close, bits, run_onnx

VALUES = [-2.5, -1.0, -0.0, 0.0, 0.3, 1.0, 2.0, 7.75, math.inf, -math.inf, math.nan, None]
PAIRS = pl.DataFrame(list(itertools.product(VALUES, VALUES)), ["a", "b"], orient="row")


class Sine(EachColumn):
    def __init__(self, *columns, period=24.0):
        super().__init__(*columns)
        self.period = period

    def build(self, x, found):
        return [Formula.of(lambda value: (value * (2 * math.pi / self.period)).sin())]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    data, path = PAIRS.with_row_index("row"), tmp_path_factory.mktemp("formulas") / "saved"
    ss.fit(pl.DataFrame({"row": [0], "a": [1.0], "b": [2.0]}), Formulas("a", "b")).save(path)
    return ss.load(path), data


@np.errstate(all="ignore")
def test_each_operator_gives_numpys_result_and_keeps_missing_values(fitted):
    scaler, data = fitted
    found, a, b = scaler.transform(data), data["a"].to_numpy(), data["b"].to_numpy()
    for name, (_, theirs) in FORMULAS.items():
        expected = np.where(np.isnan(a) | np.isnan(b), np.nan, theirs(a, b))
        np.testing.assert_allclose(found[name].to_numpy(), expected, 1e-14, err_msg=name)
        assert found[name].is_null().equals(data["a"].is_null() | data["b"].is_null())


def test_a_record_gets_the_bits_of_a_frame(fitted):
    scaler, data = fitted
    a, b = np.random.default_rng(0).standard_t(2, (2, 2_000)) * 3
    data = pl.concat([data, pl.DataFrame({"a": a, "b": b}).with_row_index("row")])
    rows = [bits(scaler.transform_row(row)) for row in data.to_dicts()]
    assert rows == list(map(bits, scaler.transform(data).to_dicts()))


def test_sql_agrees(fitted, database):
    (scaler, data), (dialect, run) = fitted, database
    found = zip(*run(scaler, data)[1], strict=True)
    assert_close(found, scaler.transform(data), nan_is_null=dialect == "sqlite")


def test_a_lazy_query_can_be_pickled(fitted):
    scaler, data = fitted
    query = pickle.loads(pickle.dumps(scaler.transform(data.lazy())))
    assert query.collect().equals(scaler.transform(data))


def test_onnx_agrees(fitted):
    scaler, data = fitted
    expected = scaler.transform(data)[scaler.output_columns]
    assert_close(run_onnx(scaler, data), expected, nan_is_null=True)


def test_a_sine_step_passes_every_check():
    results = check_step(Sine("a"))
    assert [results[name] for name in ("rows", "saved", "sql", "onnx")] == ["passed"] * 4


def test_formulas_with_one_tree_are_one_key():
    formulas = [Formula.of(lambda x, n=n: x.log() + n, 1) for n in (1, 1.0, 2)]
    assert len(set(formulas)) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: max(x, 0), "Use where, minimum"),
        (lambda x: x + math.inf, "finite"),
        (lambda x: sum([x] * 5_000), "nested at most"),
        (lambda x: op.Term("choose", (x, x, x)), "known operators"),
    ],
)
def test_a_formula_that_cannot_be_stored_is_refused(function, message):
    with pytest.raises(BrokenRuleError, match=message):
        Formula.of(function)


@pytest.mark.parametrize(
    "run", [RowTransform, lambda g: to_sql(g, ["x"], "t", "duckdb"), lambda g: to_onnx(g, ["x"])]
)
def test_a_backend_without_a_rule_names_the_step(run):
    made = op.Column("x", made_by="whole")
    graph = op.Graph((op.Node(op.Nearest(), "x", made, step="whole"),), {"x": (made,)})
    with pytest.raises(ss.UsageError, match=r"whole step on 'x' cannot .* no rule .* Nearest"):
        run(graph)
