"""Our steps and users' pass one suite. A new step is a line in `STEPS`."""

import pickle

import numpy as np
import polars as pl
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.base.hashing import content_hash
from streamscale.extend import Affine, EachColumn, Formula, check_step, stats
from streamscale.extend.checks import _sample
from streamscale.steps import KINDS
from tests.backends.cases import run_onnx
from tests.extend.steps import (
    EveryOperator,
    Geometric,
    GroupMedian,
    LogSums,
    MeanOf,
    OverWidestGap,
    Pareto,
    Ramps,
    Ratio,
    Share,
    Sine,
)
from tests.support import fit, lake_of

NO_INVERSE, NO_UPDATE, NO_EXPORT = {"inverse"}, {"update and merge"}, {"sql", "onnx"}
FUSSY = {"odd data"}  # It refuses some of that, such as a single row or an empty target.
STEPS = [
    ([ss.Auto()], set()),
    ([ss.Bins()], NO_INVERSE),
    ([ss.Dates("day", parts=["year", "weekday"], cyclic=True)], NO_INVERSE),
    ([ss.Dates("written")], NO_INVERSE | NO_EXPORT),
    ([ss.Derive(ratio="a / b", twin="c"), ss.Standard("ratio"), ss.Bins("twin")], NO_INVERSE),
    ([ss.Derive(big="a > 1 AND word LIKE 'e%'", initial="upper(left(word, 1))")], NO_EXPORT),
    ([ss.Derive(best="if(word = 'elm', greatest(a, b), coalesce(c, 0))")], {"onnx"}),
    ([ss.Number("price")], NO_EXPORT),
    ([ss.Number("price"), ss.Impute("price"), ss.Standard("price")], NO_INVERSE | NO_EXPORT),
    ([ss.Clip()], NO_INVERSE),
    ([ss.Frequency()], NO_INVERSE),
    ([ss.Missing(values=[0, "elm"]), ss.Standard(), ss.OneHot()], set()),
    ([ss.Hash("word", "a", n_buckets=5), ss.OneHot("word")], NO_INVERSE | NO_EXPORT),
    ([ss.Tokens("word", analyzer="char", ngram_range=(1, 2))], NO_INVERSE | NO_EXPORT),
    ([ss.Tokens("word"), ss.Hash("word", n_buckets=5), ss.OneHot("word")], NO_INVERSE | NO_EXPORT),
    ([ss.Frequency("words")], NO_INVERSE | NO_EXPORT),
    ([ss.Target("words", target="a", standardize=True)], NO_INVERSE | NO_EXPORT | FUSSY),
    (
        [
            ss.Derive(big="a > 1"),
            ss.Tokens("word", analyzer="char"),
            ss.Target("word", target="big"),
        ],
        NO_INVERSE | NO_EXPORT | FUSSY,
    ),
    ([ss.Cross("word", "c"), ss.Ordinal("word_x_c")], {"onnx"}),
    ([ss.OneHot("word", categories=["elm", None, "fig"], unknown="infrequent")], set()),
    ([ss.OneHot("words")], NO_EXPORT),
    ([ss.Ordinal("words", "word", shared=True)], NO_EXPORT),
    ([ss.Impute(indicator=True), ss.Log(), ss.Standard()], set()),
    ([ss.MaxAbs(), ss.OneHot()], set()),
    ([ss.MinMax(feature_range=(-1, 1)), ss.Ordinal()], set()),
    ([ss.Quantile(output="normal", n_quantiles=50)], set()),
    ([ss.Robust(by="word")], set()),
    ([ss.Scale("pair", center="median", scale="l1", per_element=True)], NO_EXPORT),
    ([ss.Impute(), ss.Piecewise(n_knots=4)], NO_INVERSE),
    ([ss.Piecewise()], NO_INVERSE),
    ([ss.Power()], set()),
    ([ss.Clip(lower=1), ss.Power(method="box-cox", standardize=False)], NO_INVERSE),
    ([ss.Impute(by="word", indicator=True), ss.Log(), ss.Robust(by="word")], set()),
    ([ss.Impute(strategy="most_frequent", by="word"), ss.Standard()], NO_INVERSE),
    ([ss.Clip(by="word")], NO_INVERSE),
    ([ss.Clip("pair", by="word")], NO_INVERSE | NO_EXPORT),
    ([ss.PCA()], FUSSY),
    ([ss.PCA("c", "a", n_components=1, whiten=True)], FUSSY),
    ([ss.Standard(), ss.PCA(), ss.MinMax("pc0")], NO_UPDATE | FUSSY),
    ([ss.OneHot("word"), ss.Standard("word_elm")], NO_UPDATE | FUSSY),
    ([ss.OneHot("word"), ss.PCA("word_ash", "a", "word_elm")], NO_UPDATE | FUSSY),
    ([ss.Normalize()], NO_INVERSE),
    ([ss.Normalize("pair", "a", "c", norm="l1"), ss.Standard("a")], NO_INVERSE | NO_EXPORT),
    ([ss.Target(target="a")], NO_INVERSE | FUSSY),
    (
        [ss.Target("c", target="word", fold_by="b"), ss.Standard("c_elm")],
        NO_INVERSE | NO_UPDATE | FUSSY,
    ),
    ([ss.Auto(model="linear", target="a")], NO_INVERSE | NO_UPDATE | NO_EXPORT),  # For its list.
    ([ss.Auto("b", "c", "word", model="linear", target="a")], NO_INVERSE | NO_UPDATE),
    ([ss.Auto(model="tree", target="a")], NO_UPDATE | NO_EXPORT),  # A pass finds its vector.
    ([ss.Auto("b", "c", "word", "words", model="tree", target="a")], NO_EXPORT),
    ([ss.Derive(k="floor(b)"), ss.Standard("a", by="k")], {"onnx"}),
    ([ss.Bins("b", n_bins=3), ss.Robust("a", by="b")], NO_INVERSE | NO_UPDATE),
    ([ss.Missing(values="elm"), ss.Impute("a", by="word"), ss.Standard("a")], NO_INVERSE),
    ([ss.Derive(t="a * 2"), ss.Target("word", target="t")], NO_INVERSE | FUSSY),
    ([ss.Derive(t="a * 2"), ss.Auto("b", "word", model="tree", target="t")], set()),
    ([Pareto(power=0.25)], FUSSY),
    ([ss.Impute(), Pareto()], NO_INVERSE | FUSSY),
    ([Sine(period=24)], NO_INVERSE),
    ([Geometric()], set()),
    ([ss.Impute(), Geometric()], NO_INVERSE | NO_UPDATE),
    ([OverWidestGap("a", "b")], {"weights"}),
    ([Share()], NO_INVERSE),
    ([EveryOperator("a")], NO_INVERSE),
    ([Ratio("a", "b"), ss.Standard("ratio", "a")], set()),
    ([Ramps("b", "c")], NO_INVERSE | FUSSY),
    ([GroupMedian("a", by="word"), ss.Ordinal("word")], FUSSY),
    ([MeanOf("word", other="b")], NO_INVERSE | FUSSY),
]
PAST = NO_EXPORT | {"weights"}  # SQLite has no timestamps.
TIMED_STEPS = [
    ([ss.Window("a", "c", by="word", over=["5d", "all"], stats=["count", "std", "zscore"])], PAST),
    ([ss.Window(stats=["sum", "min", "max"], delay="36h"), ss.OneHot("word")], PAST),
    ([ss.Lag("a", "word", "when", by="c", n=[1, 3])], PAST),
    ([ss.Log("a"), ss.Lag("a"), ss.Window("a", by="word")], PAST),
]
DATA = _sample().with_columns(pair=pl.concat_list("a", "b"), words=pl.concat_list("word"))
DAY = (pl.col("a") * 100).cast(pl.Int32).cast(pl.Date)
PRICE = pl.format("${}", pl.col("a").fill_nan(None).clip(-9, 9).round(2))
DATED = DATA.with_columns(day=DAY, written=DAY.dt.strftime("%d/%m/%Y"))


def data_for(steps):
    if isinstance(steps[0], ss.Dates):
        return DATED
    return DATA.with_columns(price=PRICE) if "price" in steps[0].columns else DATA


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with Client(host="127.0.0.1", **options) as client:
        yield client


def test_every_kind_of_step_is_listed():
    assert {step.name for steps, _ in STEPS + TIMED_STEPS for step in steps} >= set(KINDS)


@pytest.mark.parametrize(("steps", "inapplicable"), STEPS, ids=[repr(s) for s, _ in STEPS])
def test_every_route_gives_one_result(steps, inapplicable, client):
    data = data_for(steps)
    results = check_step(steps, data, scheduler=client)
    assert {name for name, result in results.items() if result != "passed"} == inapplicable


@pytest.mark.parametrize(
    ("steps", "inapplicable"), TIMED_STEPS, ids=[repr(s) for s, _ in TIMED_STEPS]
)
def test_every_route_gives_one_past(steps, inapplicable, client):
    data = DATA.with_columns(when=pl.col("a").cast(pl.Int32).cast(pl.Date))  # Unordered, with ties.
    results = check_step(steps, data, time="when", scheduler=client)
    assert {name for name, result in results.items() if result != "passed"} == inapplicable


@pytest.mark.parametrize("steps", [steps for steps, _ in STEPS], ids=repr)
def test_a_cache_changes_no_bit(steps, client, tmp_path):
    data = DATED.with_columns(price=PRICE) if "price" in steps[0].columns else DATED
    lake = lake_of(tmp_path / "lake", data.rename({"day": "date"}), 3)
    steps = [ss.Dates("date", "written")] if isinstance(steps[0], ss.Dates) else steps
    cold = fit(lake, steps, cache=tmp_path / "cache", scheduler=client)
    warm = fit(lake, steps, cache=tmp_path / "cache")
    assert (cold.files_read, warm.files_read, warm.files_reused) == (3, 0, 3)
    assert content_hash(cold._fit.graph) == content_hash(warm._fit.graph)
    assert_frame_equal(cold.params, warm.params, check_exact=True)
    assert_frame_equal(warm.transform(lake), fit(lake, steps).transform(lake))


@pytest.mark.parametrize("steps", [steps for steps, _ in STEPS], ids=repr)
def test_a_lazy_frame_can_be_sent_to_another_process(steps):
    data = data_for(steps)
    expected = (plan := fit(data, steps).transform(data.lazy())).collect()
    assert_frame_equal(pickle.loads(pickle.dumps(plan)).collect(), expected, check_exact=True)


@pytest.mark.parametrize(("steps", "inapplicable"), STEPS, ids=[repr(s) for s, _ in STEPS])
def test_every_format_holds_what_transform_gives(steps, inapplicable):
    data = data_for(steps)
    scaler = fit(data[:400], steps)
    gaps = pl.when(pl.int_range(pl.len()) % 7 > 0).then(pl.all())
    data = data.with_columns(pl.col("word").replace("fir", "yew")).select(gaps)
    made = scaler.transform(data)[scaler.output_columns]

    def batches(form, **options):
        return list(scaler.batches(data, 250, format=form, **options))

    for training in None, False, True:
        expected = scaler.transform(data, training=training)
        assert_frame_equal(pl.concat(batches("polars", training=training)), expected)
    for name, rows in scaler.cardinalities.items():
        codes = np.hstack([row for batch in batches("dict") for row in batch[name]])
        assert codes.dtype == np.int64 and 0 <= codes.min() <= codes.max() < rows
    if "pair" in made.columns and made["pair"].dtype == pl.List:
        made = made.with_columns(pl.col("pair").list.to_array(2))  # Lists of one length are spread.
    are_plain = (dtype.is_numeric() or dtype in (pl.Boolean, pl.Array) for dtype in made.dtypes)
    if not all(are_plain):
        with pytest.raises(ss.UsageError, match="A matrix"):
            scaler.to_matrix(data)
        return
    matrix = np.column_stack([column.to_numpy() for column in made]).astype(float)
    assert_array_equal(np.vstack(batches("numpy")), matrix)
    assert_array_equal(np.vstack([batch.toarray() for batch in batches("sparse")]), matrix)
    assert_array_equal(scaler.to_matrix(data), matrix)
    assert_array_equal(scaler.to_matrix(data.to_dicts()), matrix)
    if "onnx" not in inapplicable and "words" not in scaler.input_columns:
        served = scaler.to_matrix(data, training=False)
        assert_allclose(run_onnx(scaler, data, matrix=True)[0], served, 1e-9, 1e-9)


class Restless(EachColumn):
    fits = 0

    def build(self, x, found):
        Restless.fits += 1
        return [Affine(Restless.fits, 1)]


class Positional(Pareto):
    def __init__(self, column, power=2):
        super().__init__(column, power=power)


class Doubling(Pareto):
    def __init__(self, *columns, power=0.5):
        super().__init__(*columns, power=2 * power)


class UnweightedLogSums(LogSums):
    def of(self, values, weights):
        return super().of(values, np.ones(len(values)))


class IgnoringWeights(EachColumn):
    def statistics(self, x):
        return [UnweightedLogSums(x)]

    def build(self, x, found):
        [(count, total)] = found
        return [Affine(total / count, 1)]


class DividingByZero(EachColumn):
    def statistics(self, x):
        return [stats.moments(x)]

    def build(self, x, found):
        return [Formula.of(lambda v: v / found[0].std())]


@pytest.mark.parametrize(
    ("step", "check"),
    [
        (Restless(), "threads"),
        (Positional("a"), "options"),
        (Doubling(), "options"),
        (IgnoringWeights("a"), "weights"),
        (DividingByZero("a"), "odd data"),
    ],
)
def test_a_faulty_step_fails(step, check):
    with pytest.raises(AssertionError, match=f"fails the check '{check}'"):
        check_step(step)
