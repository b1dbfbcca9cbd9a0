import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.fitting.plan import exact, planner
from tests.support import fit, lake_of, param

ROWS = 60_000
DISTRIBUTIONS = {
    "smooth": lambda r: r.lognormal(0, 2, ROWS),
    "offset": lambda r: 1e9 + r.normal(0, 1, ROWS),
    "cents": lambda r: r.gamma(2, 300, ROWS).round(2),
    "gap at the median": lambda r: r.permutation(
        np.concatenate([r.random(ROWS // 2), 1e6 + r.random(ROWS // 2)])
    ),
    "sorted": lambda r: np.sort(r.normal(size=ROWS)),
    "a spike in some files only": lambda r: np.concatenate(
        [r.random(ROWS // 2), r.normal(0.5, 1e-12, ROWS // 2)]
    ),
    "a tie in some files only": lambda r: np.concatenate(
        [r.random(ROWS // 2), np.full(ROWS // 20, 0.5), [0.5], r.random(ROWS // 2)]
    ),
    "sparse": lambda r: r.standard_t(2, ROWS) * (r.random(ROWS) < 0.6),
    "float32": lambda r: r.normal(size=ROWS).astype(np.float32),
}


@pytest.fixture(params=["roomy", "cramped", "guessing", "missing"])
def room(request, monkeypatch):
    """Small digests and little room force what a vast lake would: guesses, and further passes."""
    if request.param != "roomy":
        monkeypatch.setattr(planner, "DEFAULT_LIMIT", 200)
    if request.param == "cramped":
        monkeypatch.setattr(planner, "_EXACT_VALUES", 1)
    if kept := {"guessing": 400, "missing": 8}.get(request.param):
        monkeypatch.setattr(exact, "_KEPT_AROUND_A_GUESS", kept)
    return request.param


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_exact_equals_numpy(name, room, tmp_path):
    values = DISTRIBUTIONS[name](np.random.default_rng(0))
    lake = lake_of(tmp_path, pl.DataFrame(dict.fromkeys("abcd", values)), 2)
    steps = [
        ss.Robust("a", quantile_range=(10, 75)),
        ss.Scale("b", center="median", scale="l1"),
        ss.Scale("c", scale="nonzero_median"),
        ss.Quantile("d", n_quantiles=21),
    ]
    scaler, values = fit(lake, steps, exact=True), values.astype(float)
    low, median, high = np.quantile(values, [0.1, 0.5, 0.75])
    assert (param(scaler, "center", "a"), param(scaler, "scale", "a")) == (median, high - low)
    assert param(scaler, "scale", "b") == pytest.approx(abs(values - median).mean(), rel=1e-12)
    assert param(scaler, "scale", "c") == np.quantile(abs(values[values != 0]), 0.5)
    knots = scaler.select("d").inverse_transform(np.linspace(0, 1, 21))
    np.testing.assert_array_equal(
        knots, np.percentile(values, np.linspace(0, 1, 21) * 100).astype(knots.dtype)
    )
    assert set(scaler.params["rank_error"]) == {0}
    if name == "smooth" or room == "roomy":
        assert (scaler.passes == 2) == (room in ("roomy", "guessing"))
    assert room == "cramped" or scaler.passes <= 3


def test_exact_costs_no_pass_when_the_digest_is_exact():
    assert ss.fit(pl.DataFrame({"x": range(1000)}), ss.Robust(), exact=True).passes == 1


def test_exact_after_impute_and_log(room):
    values = np.random.default_rng(0).lognormal(size=ROWS)
    values[::7] = np.nan
    scaler = fit(pl.DataFrame({"x": values}), [ss.Impute(), ss.Log(), ss.Robust()], exact=True)
    logs = (
        pl.Series(np.where(np.isnan(values), np.nanquantile(values, 0.5), values))
        .log1p()
        .to_numpy()
    )
    assert scaler.params.select("center", "scale").row(-1) == (
        np.quantile(logs, 0.5),
        np.ptp(np.quantile(logs, [0.25, 0.75])),
    )


def test_exact_for_groups_and_elements(room):
    random = np.random.default_rng(0)
    values, groups = (
        random.lognormal(size=(ROWS, 2)),
        random.choice(["a", "b", "c"], ROWS, p=[0.6, 0.399, 0.001]),
    )
    frame = pl.DataFrame({"g": groups, "x": values[:, 0], "v": values}).vstack(
        pl.DataFrame({"g": ["void"], "x": [None], "v": [None]}).cast(
            {"x": pl.Float64, "v": pl.Array(pl.Float64, 2)}
        )
    )
    params = fit(
        frame,
        [ss.Scale("x", center="median", scale="l1", by="g"), ss.Robust("v", per_element=True)],
        exact=True,
    ).params
    for group in "abc":
        own = values[groups == group, 0]
        center, scale = params.filter(g=group).select("center", "scale").row(0)
        assert (center, scale) == (
            np.quantile(own, 0.5),
            pytest.approx(abs(own - np.median(own)).mean(), rel=1e-12),
        )
    np.testing.assert_array_equal(
        params.filter(column="v")["center"], np.quantile(values, 0.5, axis=0)
    )


def test_data_that_changes_between_passes_is_an_error():
    random = np.random.default_rng(0)
    restless = pl.LazyFrame({"x": np.zeros(ROWS)}).select(
        pl.col("x").map_batches(
            lambda s: pl.Series(random.random(len(s))), pl.Float64, is_elementwise=True
        )
    )
    with pytest.raises(ss.SourceError, match="changed between two passes"):
        ss.fit(restless, ss.Robust(), exact=True)


def test_fewer_rows_than_quantiles_keep_every_value_as_a_knot():
    frame = pl.DataFrame({"x": np.random.default_rng(0).lognormal(size=20_000)})
    scaler = fit(frame, ss.Quantile(n_quantiles=30_000), exact=True)
    ranks = frame["x"].to_numpy().argsort().argsort()
    np.testing.assert_allclose(scaler.transform(frame)["x"], ranks / 19_999, atol=1e-9)
