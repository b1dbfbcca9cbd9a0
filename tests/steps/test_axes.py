"""`axis=`, against NumPy."""

import pickle

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.backends.plan import Plan
from streamscale.base.shapes import Tile, to_numpy

IMAGES = np.random.default_rng(0).normal(size=(30, 3, 4, 5)) * np.arange(1, 6) + [
    [[0]],
    [[9]],
    [[90]],
]
GAPPY = np.where(np.random.default_rng(1).random(IMAGES.shape) < 0.1, np.nan, IMAGES)
KEYS = np.array(["a", "b", "c"] * 10)


def between(x, over, low, high):
    return np.nanpercentile(x, [low, high], axis=over, keepdims=True)


def middle(x, over):
    return np.nanmedian(x, over, keepdims=True)


def mean(x, over):
    return np.nanmean(x, over, keepdims=True)


def stretched(x, low, high):
    return np.clip((x - low) / (high - low) * 2 - 1, -1, 1)


STEPS = {
    "standard": (ss.Standard, {}, lambda x, o: (x - mean(x, o)) / np.nanstd(x, o, keepdims=True)),
    "robust": (ss.Robust, {}, lambda x, o: (x - middle(x, o)) / np.ptp(between(x, o, 25, 75), 0)),
    "max_abs": (ss.MaxAbs, {}, lambda x, o: x / np.nanmax(abs(x), o, keepdims=True)),
    "scale": (ss.Scale, {"center": "median"}, lambda x, o: x - middle(x, o)),
    "min_max": (
        ss.MinMax,
        {"feature_range": (-1, 1), "quantile_range": (5, 90), "clip": True},
        lambda x, o: stretched(x, *between(x, o, 5, 90)),
    ),
    "clip": (ss.Clip, {}, lambda x, o: np.clip(x, *between(x, o, 1, 99))),
    "median": (ss.Impute, {}, lambda x, o: np.where(np.isnan(x), middle(x, o), x)),
    "mean": (ss.Impute, {"strategy": "mean"}, lambda x, o: np.where(np.isnan(x), mean(x, o), x)),
}


def frame(array, **others):
    return pl.DataFrame({"x": array, **others})


def scaled(scaler, data):
    """Return the output, on which every backend must agree to the bit."""
    result = scaler.transform(data)
    assert scaler.transform(data.lazy()).collect().equals(result)
    assert pl.DataFrame(scaler.transform(data.to_arrow())).equals(result)
    assert pickle.loads(pickle.dumps(scaler)).transform(data).equals(result)
    rows = [scaler.transform_row(row) for row in data.iter_rows(named=True)]
    assert repr(rows) == repr(result.to_dicts())
    return result


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize(
    ("axis", "over"), [(1, (0, 2, 3)), ((-1, 1), (0, 2)), (None, (0, 1, 2, 3))]
)
def test_each_position_gets_numpys_parameters(name, by, axis, over):
    kind, options, oracle = STEPS[name]
    data, expected = frame(GAPPY, k=KEYS), oracle(GAPPY, over)
    for key in "abc" if by else ():
        expected[key == KEYS] = oracle(GAPPY[key == KEYS], over)
    scaler = ss.fit(data, kind("x", axis=axis, by=by, **options), exact=True)
    np.testing.assert_allclose(to_numpy(scaled(scaler, data)["x"]), expected, atol=1e-12)
    positions = np.prod([n for a, n in enumerate(IMAGES.shape) if a not in over])
    assert len(scaler.params) == positions * (3 if by else 1)
    assert scaler.params["count"].sum() == np.isfinite(GAPPY).sum()


def test_a_cropped_graph_gives_a_tile_of_the_result():
    scaler = ss.fit(frame(IMAGES), [ss.Clip(axis=3), ss.MinMax(axis=(1, 2), clip=True)])
    tile, graph = Tile((1, 0, 2), (2, 3, 2)), scaler._fit.graph
    part = Plan(graph.cropped(tile)).frame(frame(IMAGES[:, *tile.slices]))
    whole = to_numpy(scaler.transform(frame(IMAGES))["x"])
    np.testing.assert_array_equal(to_numpy(part["x"]), whole[:, *tile.slices])
    normalizing = ss.fit(frame(IMAGES), ss.Normalize("x"))._fit.graph
    assert normalizing.needs_whole_cells
    assert not graph.needs_whole_cells
    with pytest.raises(ss.UsageError, match="normalize step on 'x' needs whole cells"):
        normalizing.cropped(tile)
