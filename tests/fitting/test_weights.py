"""Weights, against repeated rows and against NumPy's and scikit-learn's weighted results."""

import pickle
import warnings

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.preprocessing import StandardScaler

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.extend.steps import Share

ROWS = 600
STEPS = {
    "standard": [ss.Standard("x", "gappy", "far", ddof=1)],
    "extremes": [ss.MinMax("x"), ss.MaxAbs("gappy")],
    "robust": [ss.Robust("x", "gappy", "tied")],
    "l1": [ss.Scale("x", center="median", scale="l1"), ss.Scale("tied", scale="nonzero_median")],
    "groups": [ss.Standard("x", by="many", ddof=1, min_group_size=4), ss.Robust("gappy", by="few")],
    "lists": [ss.Standard("ragged"), ss.Robust("pair", per_element=True)],
    "shapes": [ss.Quantile("x", n_quantiles=5000), ss.Bins("gappy"), ss.Clip("far")],
    "rare": [ss.Ordinal("many", min_frequency=6), ss.OneHot("few", min_frequency=0.2)],
    "commonest": [ss.OneHot("many", max_categories=9), ss.Ordinal("tied")],
    "filled": [ss.Impute("gappy", strategy="constant", value=3), ss.Robust("gappy")],
    "imputed": [ss.Impute("gappy", strategy="mean"), ss.Standard("gappy", ddof=1)],
    "tags": [
        ss.OneHot("tags", min_frequency=0.3),
        ss.Ordinal("few", "many", shared=True, order="frequency"),
    ],
    "mode": [ss.Impute("many", strategy="most_frequent"), ss.Ordinal("many", max_categories=5)],
    "frequency": [ss.Frequency("many")],
    "pca": [ss.PCA("x", "tied", whiten=True)],
    "ramps": [ss.Piecewise("x", "gappy")],
    "power": [ss.Power("x", "far"), ss.Power("gappy", method="box-cox", standardize=False)],
    "target": [ss.Target("many", "few", target="x", fold_by="far")],
    "classes": [ss.Target("many", target="few", smooth=3, fold_by="far")],
    "group fills": [
        ss.Impute("gappy", by="many", min_group_size=4),
        ss.Impute("many", by="few", strategy="most_frequent"),
    ],
    "group means": [ss.Impute("gappy", by="few", strategy="mean"), ss.Standard("gappy", by="few")],
    "group bounds": [ss.Clip("x", "ragged", by="many", quantile_range=(10, 90), min_group_size=4)],
    "tag codes": [ss.Ordinal("tags", order="frequency", max_categories=3)],
    "derived": [ss.Derive(product="x * tied"), ss.Robust("product")],
    "linear": [ss.Auto("gappy", "far", "tied", "few", "many", model="linear", target="x")],
    "tree": [ss.Auto("gappy", "far", "tied", "few", "many", model="tree", target="x")],
    "embedding": [ss.Auto("x", "gappy", "far", "tied", "few", "many", model="embedding")],
    "own": [Share("many")],
    "auto": [ss.Auto()],
}
# `update` and `merge` keep earlier codes and choices, so they need not equal one fit.
SETTLED = {"rare", "tags", "tag codes", "commonest", "mode", "auto", "linear", "tree", "embedding"}
every_step = pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    is_gap = rng.random(ROWS) < 0.1
    return pl.DataFrame(
        {
            "x": rng.normal(size=ROWS),
            "gappy": np.where(is_gap, np.nan, rng.exponential(size=ROWS)),
            "far": 1e6 + rng.normal(size=ROWS),
            "tied": rng.integers(-2, 5, ROWS),
            "few": rng.choice(["a", "b", "c"], ROWS, p=[0.6, 0.3, 0.1]),
            "many": pl.Series(rng.integers(0, 150, ROWS)).cast(str).set(pl.Series(is_gap), None),
            "ragged": [rng.normal(size=size).tolist() for size in rng.integers(1, 4, ROWS)],
            "pair": rng.normal(size=(ROWS, 2)),
            "w": rng.integers(0, 4, ROWS),
            "tags": [rng.choice([*"aaabbcd"], size).tolist() for size in rng.integers(1, 4, ROWS)],
        }
    )


def repeated(data):
    return data[np.repeat(np.arange(len(data)), data["w"].cast(int))].drop("w")


def assert_alike(one, other, data, tolerance=1e-8):
    outputs = [scaler.transform(data.drop("w")) for scaler in (one, other)]
    assert_frame_equal(*outputs, rel_tol=tolerance, abs_tol=tolerance)


@every_step
def test_a_whole_weight_repeats_its_row(data, steps, tmp_path):
    weighted, plain = ss.fit(data, steps, weight="w"), ss.fit(repeated(data), steps)
    weighted.save(tmp_path / "scaler")
    assert_alike(ss.load(tmp_path / "scaler"), plain, data)
    assert_frame_equal(weighted.params, plain.params, check_exact=False)
    assert weighted.rows == (data["w"] > 0).sum()


@every_step
def test_weights_are_checked_and_are_no_input(data, steps):
    scaler = ss.fit(data, steps, weight="w")
    assert "w" not in {*scaler.input_columns, *scaler.output_columns}
    assert scaler.transform(data)["w"].equals(data["w"])
    for bad, kind in (-1, "negative"), (None, "missing"):
        with pytest.raises(ss.DataError, match=f"'w' holds a {kind}"):
            ss.fit(data.with_columns(data["w"].clone().scatter(7, bad)), steps, weight="w")


@pytest.mark.parametrize("name", ["robust", "shapes", "ramps", "group fills", "group bounds"])
def test_exact_quantiles_repeat_rows_too(data, name):
    rng = np.random.default_rng(2)
    data = pl.concat([data] * 8)  # More distinct values than a digest keeps.
    data = data.with_columns(pl.col("x", "gappy", "far") + rng.random(len(data)))
    weighted = ss.fit(data, STEPS[name], weight="w", exact=True)
    assert_alike(weighted, ss.fit(repeated(data), STEPS[name], exact=True), data)


@pytest.mark.parametrize("dtype", [pl.Boolean, pl.Int8, pl.String])
def test_weights_that_balance_classes_reach_auto(data, dtype):
    is_rare = pl.col("far") > 1e6 + 1.5
    data = data.select("x", "gappy", y=is_rare.cast(dtype), w=1 + 12 * is_rare)
    step = ss.Auto(model="linear", target="y")
    assert_alike(ss.fit(data, step, weight="w"), ss.fit(repeated(data), step), data)


@every_step
@pytest.mark.parametrize("weight", [1 / ROWS, 0.1, 1e-300])
def test_equal_small_weights_change_nothing(data, steps, weight):
    weighted = ss.fit(data.with_columns(w=weight), steps, weight="w")
    assert_alike(weighted, ss.fit(data.drop("w"), steps), data)


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"shapes"}))  # A bin's edge is a jump.
def test_fractions_are_continuous_with_whole_weights(data, name):
    near = ss.fit(data.with_columns(pl.col("w") * (1 + 1e-9)), STEPS[name], weight="w")
    assert_alike(near, ss.fit(data, STEPS[name], weight="w"), data, 1e-5)


@pytest.mark.parametrize("name", sorted(STEPS.keys() - SETTLED))
@pytest.mark.parametrize("factors", [(1, 1), (0.01, 1), (1, 0.37), (1e-9, 1e-8)], ids=str)
def test_update_and_merge_equal_one_fit(data, name, factors):
    steps, halves = STEPS[name], (data[:250], data[250:])
    first, second = (
        half.with_columns(pl.col("w") * float(factor))
        for half, factor in zip(halves, factors, strict=True)
    )
    with warnings.catch_warnings(action="ignore"):
        whole = ss.fit(pl.concat([first, second]), steps, weight="w")
        start = pickle.loads(pickle.dumps(ss.fit(first, steps, weight="w")))
        for grown in start.update(second), start.merge(ss.fit(second, steps, weight="w")):
            assert_alike(pickle.loads(pickle.dumps(grown)), whole, data, 1e-6)


@every_step
@pytest.mark.filterwarnings("ignore:.*lies in one fold")  # As it would if the rows were repeated.
@pytest.mark.parametrize("factor", [0.3, 1e290])
def test_fractions_reach_the_report_and_drift(data, steps, factor, tmp_path):
    data = data.with_columns(pl.col("w") * factor)
    scaler = ss.fit(data, steps, weight="w", profile=True)
    scaler.report(tmp_path / "page.html")
    assert "weighted by w" in (tmp_path / "page.html").read_text()
    assert scaler.params["count"].dtype == pl.Float64
    assert not scaler.drift(data)["drifted"].any()


def test_drift_uses_weights_only_where_there_are_some(data):
    skewed = data.with_columns(w=(pl.col("x") > 0) * 5)
    scaler = ss.fit(skewed, ss.Standard("x"), weight="w")
    assert not scaler.drift(skewed)["drifted"].item()
    assert scaler.drift(skewed.drop("w"))["drifted"].item()


@pytest.fixture(scope="module")
def long():
    rng, rows = np.random.default_rng(1), 60_000
    x = rng.normal(size=rows)
    return pl.DataFrame({"x": x, "g": rng.integers(0, 2, rows), "w": rng.random(rows) * np.exp(x)})


def sliding_mean(frame, level):
    """The documented quantile, by integrating the sorted values over their weights."""
    x, w = frame.sort("x").select("x", "w").to_numpy().T
    length, ends = min(w.min(), 1), np.cumsum(w)
    start = level * (ends[-1] - length)
    covered = np.minimum(ends, start + length) - np.maximum(ends - w, start)
    return np.average(x, weights=covered.clip(0))


@pytest.mark.parametrize("factor", [1, 1e-200, 1e200])
@pytest.mark.skipif(np.__version__.startswith("1."), reason="Its quantiles take no weights.")
def test_quantiles_agree_with_numpy(long, factor):
    x, w = long["x"].to_numpy(), long["w"].to_numpy()
    low, median, high = np.quantile(x, [0.25, 0.5, 0.75], weights=w, method="inverted_cdf")
    data = long.with_columns(pl.col("w") * factor)
    rough = ss.fit(data, ss.Robust("x"), weight="w").params.row(0, named=True)
    assert abs(np.average(x <= rough["center"], weights=w) - 0.5) <= rough["rank_error"] < 2e-3
    exact = ss.fit(data, ss.Robust("x"), weight="w", exact=True).params
    assert exact.select("center", "scale").row(0) == pytest.approx((median, high - low), abs=1e-9)


@pytest.mark.parametrize("weight", [pl.col("w") + 1, pl.col("w").ceil(), pl.lit(1.5)], ids=str)
def test_exact_quantiles_of_groups_follow_the_definition(long, weight):
    data = long.with_columns(w=weight)
    step = ss.Scale("x", center="median", scale="l1", by="g")
    scaler = ss.fit(data, step, weight="w", exact=True)
    assert scaler.passes == 2
    for g, center, scale in scaler.params.select("g", "center", "scale").rows():
        group = data.filter(g=g)
        assert center == pytest.approx(sliding_mean(group, 0.5), abs=1e-9)
        assert scale == pytest.approx(np.average(abs(group["x"] - center), weights=group["w"]))


def test_a_light_group_is_not_lost_beside_a_heavy_one():
    data = pl.DataFrame({"g": [0, 0, 1, 1, 1], "x": [0, 1, 5, 6, 9], "w": [1e30, 1e30, 1, 1, 3.5]})
    scaler = ss.fit(data, ss.Scale("x", center="median", by="g"), weight="w")
    assert scaler.params["center"].to_list() == pytest.approx([0.5, 9], abs=1e-4)


def test_covariances_agree_with_numpy(long):
    data = long.with_columns(y=pl.col("x") + pl.col("g"))
    found = ss.fit(data, ss.PCA("x", "y"), weight="w").params["explained_variance_ratio"]
    variances = np.linalg.eigvalsh(np.cov(data["x"], data["y"], aweights=data["w"]))[::-1]
    np.testing.assert_allclose(found, variances / variances.sum())


@pytest.mark.parametrize(
    "kind", [pl.DataFrame.clone, pl.DataFrame.to_pandas, pl.DataFrame.to_numpy]
)
@pytest.mark.parametrize("weighted", [(True, True), (True, False), (False, True)], ids=str)
def test_sample_weight_agrees_with_scikit_learn(long, kind, weighted):
    rows, ours, theirs = kind(long.drop("w")), Transformer(ss.Standard()), StandardScaler()
    for part, has_weights in zip((slice(100), slice(100, 300)), weighted, strict=True):
        weights = long["w"].to_numpy()[part] if has_weights else None
        ours.partial_fit(rows[part], sample_weight=weights)
        theirs.partial_fit(rows[part], sample_weight=1.0 if weights is None else weights)
    np.testing.assert_allclose(ours.transform(rows), theirs.transform(rows))
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())
    np.testing.assert_allclose(
        ours.fit_transform(rows, sample_weight=long["w"]),
        theirs.fit_transform(rows, sample_weight=long["w"]),
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "'w' holds a negative"),
        ([1, None], "'w' holds a missing"),
        ([1.0, np.nan], "'w' holds a missing"),
        ([1.0, np.inf], "'w' holds an infinite"),
        ([1e308, 1e308], "'w' add up"),
        ([0, 0], "weight in 'w'"),
        (["a", "b"], "'w' holds String"),
    ],
)
@pytest.mark.parametrize("step", [ss.Standard("x"), ss.Log("x")], ids=repr)
def test_bad_weights_are_refused(weights, message, step):
    with pytest.raises(ss.DataError, match=message):
        ss.fit(pl.DataFrame({"x": [1, 2], "w": weights}), step, weight="w")


def test_the_weight_is_no_feature(data):
    data = data.select("x", "w")
    for step in ss.Standard(), ss.Auto(), ss.Standard(pl.selectors.numeric()):
        assert ss.fit(data, step, weight="w").input_columns == ["x"]
    for step in ss.Standard("w"), ss.Standard("x", by="w"):
        with pytest.raises(ss.UsageError, match="'w' holds the weights"):
            ss.fit(data, step, weight="w")


def test_growing_needs_the_same_weights(data):
    weighted = ss.fit(data, ss.Standard("x"), weight="w")
    with pytest.raises(ss.DataError, match="no column 'w'"):
        weighted.update(data.drop("w"))
    with pytest.raises(ss.UsageError, match="weights differ"):
        weighted.merge(ss.fit(data, ss.Standard("x")))


def test_csv_on_a_cluster_from_the_command_line(data, cli, tmp_path):
    data = data.select("x", "few", "w")
    (tmp_path / "in").mkdir()
    for number, part in enumerate(data.iter_slices(200)):
        part.write_csv(tmp_path / "in" / f"{number}.csv")
    cli("fit", tmp_path / "in", "--weight", "w", "--workers", "1", "-o", tmp_path / "scaler")
    assert_alike(ss.load(tmp_path / "scaler"), ss.fit(repeated(data)), data)
