"""Statistics by position, against NumPy, through each kind of sample."""

import warnings
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from streamscale import stats
from streamscale.backends.eager import Kernels
from streamscale.base.shapes import from_numpy
from streamscale.errors import DataError, UsageError
from streamscale.fitting.scan import ColumnGroupReader
from streamscale.graph import Column, Graph
from streamscale.stats.statistic import bare

LEVELS = [0, 0.01, 0.25, 0.5, 0.9, 1]
AXES = [(), (1,), (2,), (3,), (1, 3), (2, 3), (1, 2, 3)]


def measured(frame, **keys):
    x = Column("x", frame.schema["x"])
    asked = [ask(x, **keys) for ask in (stats.counts, stats.extrema, stats.moments)]
    asked.append(replace(stats.digest(x, **keys), limit=8000))
    found = ColumnGroupReader(dict(enumerate(asked)), Graph(), Kernels())(frame)
    return [found[number] for number in range(4)]


def frame_of(array, **others):
    return pl.DataFrame({"x": pl.Series(from_numpy(array)), **others})


def check(found, array, axis, slots=slice(None)):
    tally, extrema, moments, digest = map(bare, found)
    over = tuple(a for a in range(array.ndim) if a not in axis)
    finite = np.where(np.isfinite(array), array.astype(np.float64), np.nan)
    with warnings.catch_warnings(action="ignore"):
        pairs = [
            (tally.count, np.isfinite(array).sum(over)),
            (tally.missing, np.isnan(array).sum(over)),
            (tally.infinite, np.isinf(array).sum(over)),
            (extrema.min, np.nanmin(finite, over, initial=np.inf)),
            (extrema.max, np.nanmax(finite, over, initial=-np.inf)),
            (moments.mean, np.nanmean(finite, over)),
            (moments.std(), np.nanstd(finite, over)),
            *((digest.quantile(q), np.nanquantile(finite, q, over)) for q in LEVELS),
        ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(np.ravel(ours)[slots], np.ravel(theirs), 1e-11, 1e-12)
    assert tally.count.dtype == digest.centroids.weights.dtype == np.int64


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("rows", [1, 1100])
def test_each_position_has_numpys_numbers(axis, dtype, rows):
    array = np.random.default_rng(0).integers(-128, 128, (rows, 2, 3, 5)).astype(dtype)
    array[:, 1, 1] = 7
    check(found := measured(frame_of(array), axis=axis), array, axis)
    if axis:
        assert found[0].keys["element"].to_list() == list(range(len(found[0].keys)))


@pytest.mark.parametrize("dtype", ["i2", "u2"])
@pytest.mark.parametrize("shape", [(300, 2, 1000), (300, 1000, 2)])
def test_histograms_of_two_bytes(dtype, shape):
    array = np.random.default_rng(0).integers(-3000, 3000, shape).astype(dtype)
    axis = (shape.index(2),)
    check(measured(frame_of(array), axis=axis), array, axis)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_gaps_are_skipped_and_counted(axis, dtype):
    random = np.random.default_rng(1)
    array = random.normal(1000, 1, (40, 2, 3, 5)).astype(dtype)
    array.flat[random.integers(0, array.size, 300)] = [np.nan, np.inf, -np.inf]
    array[0], array[:, 1, :, 2] = np.nan, np.nan
    check(measured(frame_of(array), axis=axis), array, axis)


@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_extreme_magnitudes(size):
    array = np.random.default_rng(2).normal(size=(50, 3))
    array[3, 1] = np.nan
    moments = measured(frame_of(array * [1, size, size]), axis=(1,))[2].value
    np.testing.assert_allclose(moments.std() / [1, size, size], np.nanstd(array, 0), 1e-12)


def test_groups_and_null_cells():
    array = np.random.default_rng(3).normal(size=(60, 2, 3, 5))
    group, is_held = np.arange(60) % 3, np.arange(60) % 7 > 0
    frame = frame_of(array, g=group).with_columns(pl.when(pl.Series(is_held)).then("x"))
    array = np.where(is_held[:, None, None, None], array, np.nan)
    check(measured(frame, axis=(1, 3)), array, (1, 3))
    found = measured(frame, by="g", axis=(1, 3))
    assert found[0].keys.rows() == [(g, element) for g in range(3) for element in range(10)]
    for g in range(3):
        check(found, array[group == g], (1, 3), slice(10 * g, 10 * g + 10))
    assert measured(frame.head(1), axis=(1,))[0].value.missing.tolist() == [15, 15]


def test_long_runs_are_as_accurate_as_a_column():
    array = np.random.default_rng(4).normal(size=(100, 1000, 2))
    digest = measured(frame_of(array), axis=(2,))[3].value
    for channel in range(2):
        alone = stats.tdigest.TDigest.of(array[..., channel].ravel())
        assert digest.quantile(LEVELS)[channel].tolist() == alone.quantile(LEVELS).tolist()


def test_refusals():
    x = Column("x", pl.Array(pl.Float32, (600, 600)))
    for axis in [(0,), (3,), (2, 1), (1, 1)]:
        with pytest.raises(UsageError, match="cannot keep the axes"):
            stats.moments(x, axis=axis)
    with pytest.raises(UsageError, match="named 'element'"):
        stats.moments(x, axis=(1,), by="element")
    with pytest.raises(DataError, match=r"positions along the axes \(1, 2\)"):
        stats.digest(x, axis=(1, 2))
    reader = ColumnGroupReader({0: stats.moments(x, axis=(1,))}, Graph(), Kernels())
    with pytest.raises(DataError, match="held Array"):
        reader(frame_of(np.zeros((1, 600, 2), "f4")))
