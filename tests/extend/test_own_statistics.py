"""A user's statistic gives the right numbers, is never served stale, and is typed."""

import pickle
import sys
from types import ModuleType

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import streamscale as ss
from streamscale.extend import Affine, EachColumn, Keyed, Statistic, stats
from tests.extend.steps import Geometric, LogSums, OverWidestGap, WidestGap
from tests.support import fit, lake_of, put, run_python

RANDOM = np.random.default_rng(0)
FRAME = pl.DataFrame(
    {
        "x": RANDOM.lognormal(1, 1, 300),
        "y": RANDOM.normal(0, 5, 300),
        "w": RANDOM.integers(0, 4, 300),
        "g": RANDOM.integers(0, 3, 300),
    }
)
GAPPY = FRAME.with_columns(pl.when(pl.int_range(300) % 7 > 0).then("x"))
X, W = FRAME["x"].to_numpy(), FRAME["w"].to_numpy()


def divisor(scaler):
    return scaler.params["scale"][-1]


def asking(make, read=lambda answer: answer):
    """Return a step that divides by the result of the statistic `make(x)`."""

    class Asking(EachColumn):
        def statistics(self, x):
            return [make(x)]

        def build(self, x, found):
            return [Affine(0, read(found[make(x)]))]

    return Asking("x")


@pytest.mark.parametrize("weights", [None, W, W / 1000])
def test_the_geometric_mean_by_every_route(weights, tmp_path):
    data, weight = FRAME.with_columns(w=weights), None if weights is None else "w"
    fit(data[:100], Geometric("x"), weight=weight).save(tmp_path / "first")
    first, rest = ss.load(tmp_path / "first"), fit(data[100:], Geometric("x"), weight=weight)
    scalers = [
        fit(lake_of(tmp_path / "lake", data, 3), Geometric("x"), weight=weight),
        first.update(data[100:]),
        first.merge(rest),
        pickle.loads(pickle.dumps(rest)).update(data[:100]),
    ]
    expected = np.exp(np.average(np.log(X), weights=weights))
    assert_allclose(list(map(divisor, scalers)), expected, 1e-12)


def test_a_statistic_without_weights_refuses_them():
    with pytest.raises(ss.UsageError, match="WidestGap takes no weights"):
        fit(FRAME, OverWidestGap("x", "y"), weight="w")


def test_a_record_is_restored_and_no_merge_changes_the_old_scaler(tmp_path):
    step = asking(lambda x: WidestGap(x, "y"), lambda gap: gap.rows[0])
    (first := fit(FRAME[:100], step)).save(tmp_path / "first")
    for scaler in (first, first, ss.load(tmp_path / "first")):
        assert divisor(scaler.update(FRAME[100:])) == 300


class Total(Statistic[float]):
    skips_missing = True

    def of(self, values, weights):
        return np.nansum(values.to_numpy() * weights)

    def merge(self, one, other):
        return one + other

    def recounted(self, accumulator, divisor):
        return accumulator / divisor


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("weight", [None, "w"])
def test_after_impute_it_takes_another_pass_unless_it_skips_missing_values(by, weight):
    data, impute = GAPPY.with_columns(w=(W + 1) / 1000), ss.Impute("x", by=by)
    filled = fit(data, impute, weight=weight).transform(data)["x"].to_numpy()
    weights = np.ones(300) if weight is None else (W + 1) / (W + 1).mean()
    slow = fit(data, [impute, Geometric("x")], weight=weight)
    quick = fit(data, [impute, asking(Total)], weight=weight)
    assert (slow.passes, quick.passes) == (2, 1)
    assert_allclose(divisor(slow), np.exp(np.average(np.log(filled), weights=weights)), 1e-12)
    assert_allclose(divisor(quick), (filled * weights).sum(), 1e-9)


def test_the_file_serves_a_process_without_the_class(tmp_path):
    (scaler := fit(FRAME, Geometric("x"))).save(tmp_path / "saved")
    code = """
import pickle, sys, streamscale as ss
scaler = pickle.loads(pickle.dumps(ss.load(sys.argv[1])))
print(scaler.transform_row({"x": 2}), len(scaler.drift(sys.argv[2])), "tests" in sys.modules)
scaler.save(sys.argv[1])
try:
    scaler.update(sys.argv[2])
except ss.UsageError as error:
    print(error)
"""
    lines = run_python(code, tmp_path / "saved", put(tmp_path / "more", FRAME[:50])).splitlines()
    assert lines[0] == f"{scaler.transform_row({'x': 2})} 1 False"
    assert "'geometric' is not defined here" in lines[1]
    assert ss.load(tmp_path / "saved").update(FRAME[:50]).rows == 350


NOTEBOOK = """
import helpers
from streamscale.extend import Affine, EachColumn, Statistic

POWERS = {"x": 1}

def shifted(values, by=0):
    return values + by

class Sum(Statistic):
    factor = 1
    def __init__(self, x, *, more):
        super().__init__(x)
        self.more = more
    def of(self, values):
        total = helpers.total(shifted(values) ** POWERS["x"]) * self.factor
        return total + self.more * len(values)
    def merge(self, one, other):
        return one + other

class OverSum(EachColumn):
    def statistics(self, x):
        return [Sum(x, more=0)]
    def build(self, x, found):
        return [Affine(0, found[0])]
"""
HELPERS = "def total(values): return values.sum()"


@pytest.fixture
def define(monkeypatch):
    """Run the notebook's cell again after an edit, and return its step."""

    def define(old="\n\n", new="\n\n"):
        assert old in NOTEBOOK + HELPERS
        for name, source in {"helpers": HELPERS, "notebook": NOTEBOOK}.items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(source.replace(old, new), vars(module))
        return module.OverSum("x")

    return define


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("total + self", "2 * total + self"),
        ("one + other", "max(one, other)"),
        ("by=0", "by=1"),
        ('"x": 1', '"x": 2'),
        ("factor = 1", "factor = 3"),
        ("more=0", "more=1"),
        ("values.sum()", "values.max()"),
    ],
)
@pytest.mark.parametrize("version", ["", "    version = 1\n"])
def test_a_cache_notices_an_edit(old, new, version, define, tmp_path, monkeypatch):
    notebook = NOTEBOOK.replace("(Statistic):\n", f"(Statistic):\n{version}")
    monkeypatch.setitem(globals(), "NOTEBOOK", notebook)
    lake, cache = lake_of(tmp_path / "lake", FRAME, 3), tmp_path / "cache"
    before = fit(lake, define(), cache=cache)
    assert fit(lake, define("\n\n", "\n\n# A comment.\n"), cache=cache).files_read == 0
    after = fit(lake, define(old, new), cache=cache)
    assert after.files_read == 3
    assert divisor(after) == divisor(fit(lake, define(old, new), cache=tmp_path / "empty"))
    assert divisor(after) != pytest.approx(divisor(before))


def test_an_update_refuses_an_edited_statistic_until_its_version_is_stated(define, tmp_path):
    fit(FRAME[:100], define()).save(tmp_path / "saved")
    define("return one + other", "return other + one")
    with pytest.raises(ss.UsageError, match=r"Sum has changed.*set version = ") as refusal:
        ss.load(tmp_path / "saved").update(FRAME[100:])
    line = str(refusal.value).partition("set ")[2].removesuffix(" in its class.")
    define("return one + other", f"return other + one\n    {line}")
    assert divisor(ss.load(tmp_path / "saved").update(FRAME[100:])) == pytest.approx(X.sum())


def test_a_cache_serves_another_process(tmp_path):
    code = """
import sys, streamscale as ss
from tests.extend.steps import Geometric, OverWidestGap
print(ss.fit(sys.argv[1], [OverWidestGap("x", "y"), Geometric("x")], cache=sys.argv[2]).files_read)
"""
    lake, cache = lake_of(tmp_path / "lake", FRAME, 3), tmp_path / "cache"
    fit(lake, [OverWidestGap("x", "y"), Geometric("x")], cache=cache)
    assert run_python(code, lake, cache).strip() == "0"


class Unsaveable(LogSums):
    def of(self, values):
        return set(values)


class Forgetful(LogSums):
    def __init__(self, x):
        self.x = x


class Hasty(LogSums):
    skips_missing = True


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Unsaveable, "Unsaveable returned .* cannot be saved"),
        (Forgetful, r"must call super\(\).__init__"),
        (Hasty, "Hasty sets skips_missing, so it needs"),
        (lambda x: WidestGap(x, "y", least=RANDOM.random()), "did not list"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ss.UsageError, match=message):
        fit(FRAME, asking(make))


def test_a_grouped_result_is_found_by_its_statistic_even_on_a_derived_key():
    class Centred(EachColumn):
        def __init__(self, *columns, by):
            super().__init__(*columns)
            self.by = by

        def statistics(self, x):
            return [stats.extrema(x), stats.moments(x, by=self.by)]

        def build(self, x, found):
            keys = found.groups(moments := stats.moments(x, by=self.by))
            return [Affine(0, 1, Keyed(found[moments].mean, [1] * len(keys), keys))]

    result = fit(FRAME, [ss.Derive(k="g + 1"), Centred("x", by="k")]).transform(FRAME)
    assert_allclose(result["x"], FRAME.select(pl.col("x") - pl.col("x").mean().over("g"))["x"])


@pytest.mark.parametrize("option", ["keys", "fold", "select", "columns"])
def test_an_option_may_not_hide_an_attribute_of_every_step(option):
    source = f"class Hiding(EachColumn):\n def __init__(self, *xs, {option}=None): pass"
    with pytest.raises(ss.UsageError, match=f"Hiding cannot have an option named '{option}'"):
        exec(source, {"EachColumn": EachColumn, "__name__": __name__})
