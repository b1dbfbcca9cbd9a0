"""A user's step gives the right numbers, outlives its class, and is told of its mistakes."""

import math
import pickle

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.extend import Affine, EachColumn, Formula, Node, SignedLog, stats
from streamscale.graph import Stretch
from streamscale.steps.protocol import BUILT_IN
from tests.extend.steps import EveryOperator, GroupMedian, MeanOf, Pareto, Ratio, Share
from tests.saved.every_record import rewrite
from tests.saved.release import FIXTURES
from tests.support import put, run_python, sample

FRAME, MORE = sample(300), sample(200, seed=1)
X = FRAME["x"].to_numpy()


@pytest.mark.parametrize(
    ("step", "name", "expected"),
    [
        (Pareto("x"), "x", pl.lit((X - X.mean()) / X.std() ** 0.5)),
        (Share(), "city", pl.len().over("city") / 300),
        (Ratio("heavy", "x"), "ratio", pl.col("heavy") / pl.col("x")),
        (GroupMedian("x", by="city"), "x", pl.col("x") - pl.col("x").median().over("city")),
        (MeanOf("city", other="x"), "city", pl.col("x").mean().over("city")),
    ],
)
def test_the_numbers_are_right(step, name, expected):
    scaler = ss.fit(FRAME, step)
    result = scaler.transform(FRAME[scaler.input_columns])
    np.testing.assert_allclose(result[name], FRAME.select(expected).to_series(), 1e-12, 1e-12)


def test_a_formula_is_ieee_arithmetic():
    v = np.array([-3.5, -1e-300, 0.0, 2.0, -1e4, 1e4, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = 1 / v - 2 * np.log(abs(v)) + np.sqrt(-v) * np.exp(v / 9) + 1
    scaler = ss.fit(FRAME, EveryOperator("x"))
    np.testing.assert_allclose(scaler.transform(v), expected, 1e-14)
    np.testing.assert_allclose([scaler.transform_row({"x": x})["x"] for x in v], expected, 1e-14)


def test_the_file_transforms_in_a_process_without_the_class(tmp_path):
    scaler = ss.fit(FRAME, [Pareto("x", power=0.3), Share()])
    scaler.save(tmp_path / "saved")
    code = """
import sys, streamscale as ss
scaler = ss.load(sys.argv[1])
print(scaler.transform_row({"x": 60, "city": "Oslo"}), scaler.params["step"].to_list())
print(len(scaler.drift(sys.argv[2])), "tests" in sys.modules)
scaler.save(sys.argv[1])
try:
    scaler.update(sys.argv[2])
except ss.UsageError as error:
    print(error)
"""
    lines = run_python(code, tmp_path / "saved", put(tmp_path / "more", MORE)).splitlines()
    assert lines[0] == f"{scaler.transform_row({'x': 60, 'city': 'Oslo'})} ['pareto', 'share']"
    assert lines[1] == "2 False" and "'pareto' is not defined here" in lines[2]
    assert ss.load(tmp_path / "saved").update(MORE).params.equals(scaler.update(MORE).params)


def test_loading_calls_no_class(tmp_path, monkeypatch):
    ss.fit(FRAME, Pareto("x")).save(tmp_path / "saved")
    monkeypatch.setattr(Pareto, "__init__", None)
    assert ss.load(tmp_path / "saved").transform(FRAME).shape == FRAME.shape


def test_a_class_that_has_changed_cannot_update(tmp_path, monkeypatch):
    ss.fit(FRAME, Pareto("x")).save(tmp_path / "saved")
    monkeypatch.setattr(Pareto, "build", lambda _, x, found: [Affine(found[0].mean, 1)])
    with pytest.raises(ss.UsageError, match="other code than today's Pareto"):
        ss.load(tmp_path / "saved").update(MORE)


class WithFunction(EachColumn):
    def __init__(self, *columns, function=math.sqrt):
        super().__init__(*columns)
        self.function = function

    def statistics(self, x):
        return [stats.extrema(x)]

    def build(self, x, found):
        return [Affine(0, self.function(found[0].max))]


def test_an_option_that_no_file_can_hold_only_stops_updates(tmp_path):
    scaler = ss.fit(FRAME, WithFunction("x", function=math.log))
    scaler.save(tmp_path / "saved")
    assert ss.load(tmp_path / "saved").transform(FRAME).equals(scaler.transform(FRAME))
    with pytest.raises(ss.UsageError, match="cannot be saved: function"):
        ss.load(tmp_path / "saved").update(MORE)
    assert pickle.loads(pickle.dumps(scaler)).update(MORE).rows == 500


class Tenfold(ss.Standard):
    afterwards = (Stretch(10, 0),)


class Impostor(Tenfold):
    name = "standard"


@pytest.mark.parametrize("kind", [Tenfold, Impostor])
def test_a_subclass_keeps_its_meaning_when_saved_and_updated(kind, tmp_path):
    ss.fit(FRAME, kind("x")).save(tmp_path / "saved")
    both = pl.concat([FRAME, MORE])["x"].to_numpy()
    grown = ss.load(tmp_path / "saved").update(MORE)
    np.testing.assert_allclose(grown.transform(X), 10 * (X - both.mean()) / both.std(), 1e-9)
    assert BUILT_IN["standard"] is ss.Standard


@pytest.mark.parametrize(
    ("old", "new", "can_update"),
    [
        ('"step": "standard"', '"step": "eval"', False),  # A user's step.
        ('"ddof": 0', '"ddof": 0, "factor": 2', False),  # A subclass with an option of its own.
        ('"width": 2.0', '"width": 3.0', False),  # A subclass with another meaning.
        ('"center": 0.0', '"center": 0', True),
    ],
)
def test_what_version_1_saved_and_could_not_load(old, new, can_update, tmp_path):
    from tests.saved.every_record import data

    edited = rewrite(FIXTURES / "version-1.scaler", tmp_path / "s", lambda t: t.replace(old, new))
    scaler = ss.load(edited)
    assert len(scaler.transform(data())) == 90
    if can_update:
        assert scaler.update(data(200), where="true").rows == 170
    else:
        with pytest.raises(
            ss.UsageError, match=r"not defined here|no longer takes|perhaps a subclass"
        ):
            scaler.update(data(200), where="true")


@pytest.mark.parametrize(
    ("built", "message"),
    [
        (lambda x: Affine(0, 1), "must return a list of operations"),
        (lambda x: [pl.col("x") + 1], "neither an operation nor a Node"),
        (lambda x: [Affine(0, 0)], "step on 'x' cannot be fitted.*finite parameters"),
        (lambda x: [Node(SignedLog(), "heavy")], "reads 'heavy', which it neither takes nor makes"),
        (lambda x: [Node(SignedLog(), x, "y")], "makes 'y', but does not list it in outputs"),
        (lambda x: [Formula.of(lambda a, b: a + b)], "puts Formula on columns of Float64"),
        (lambda x: [Formula.of(lambda a: 1 if a == 0 else a)], "cannot branch"),
    ],
)
def test_a_mistake_is_named(built, message):
    class Mistaken(EachColumn):
        def build(self, x, found):
            return built(x)

    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(FRAME, Mistaken("x"))


def test_a_recipe_may_name_a_step_whose_class_is_defined(tmp_path):
    (tmp_path / "r.toml").write_text('[[step]]\nkind = "pareto"\ncolumns = "x"\npower = 1\n')
    assert ss.read_recipe(tmp_path / "r.toml") == [Pareto("x", power=1)]


def test_dropping_the_column_that_a_step_learnt_from_keeps_it_updatable():
    steps = [MeanOf("city", other="x"), ss.Standard("x")]
    grown = ss.fit(FRAME, steps).drop("x").update(MORE)
    expected = ss.fit(pl.concat([FRAME, MORE]), steps[0]).transform(FRAME)
    np.testing.assert_allclose(grown.transform(FRAME)["city"], expected["city"])
