"""Fits of arrays that are read a tile at a time, against NumPy and xarray."""

import numpy as np
import polars as pl
import pytest
import xarray as xr
from distributed import Client

import streamscale as ss
from streamscale.fitting.scan import ColumnGroupReader
from streamscale.stats.moments import MomentsOf
from tests.support import set_tuning

CELLS = 600
DIMS = ("time", "level", "lat", "lon")


def weather(times=2, seed=0):
    random = np.random.default_rng(seed)
    u = random.normal(size=(times, 3, 20, 30)) + np.arange(30) + [[[0]], [[50]], [[900]]]
    u[random.random(u.shape) < 0.05] = np.nan
    u[:, :, :5, :10] = np.nan  # A whole chunk is missing.
    lat = np.linspace(-80, 80, 20)
    return xr.Dataset(
        {
            "u": (DIMS, u),
            "t": (("time", "lat", "lon"), random.gamma(2, size=(times, 20, 30))),
            "season": ("time", np.arange(times) % 2),
            "band": ("lat", np.cos(np.radians(lat))),
            "area": (("lon", "lat"), random.integers(0, 4, (30, 20)) * (np.arange(20) >= 10)),
        },
        {"level": [850, 500, 250], "lat": lat},
    )


def stored(data, path):
    chunked = data.chunk(time=2, level=2, lat=5, lon=10)
    chunked.to_zarr(path, consolidated=False)
    return path


@pytest.fixture(autouse=True)
def largest(monkeypatch):
    """Make a batch a third of a row, and note the most values that a column of one holds."""
    set_tuning(monkeypatch, piece_cells=CELLS)
    sizes, measure = [], ColumnGroupReader.__call__

    def noting(self, frame, *rest):
        sizes.extend(len(x) * np.prod(getattr(x.dtype, "shape", 1)) for x in frame)
        return measure(self, frame, *rest)

    monkeypatch.setattr(ColumnGroupReader, "__call__", noting)
    return lambda: max(sizes, default=0)


@pytest.fixture(params=["zarr", "dask", "cache"])
def fit(request, tmp_path):
    def run(data, steps, **options):
        if request.param == "dask":
            return ss.fit(data.chunk(time=1, lat=7, lon=12), steps, **options)
        if not (path := tmp_path / "x.zarr").exists():
            stored(data, path)
        if request.param == "cache":
            options["cache"] = tmp_path / "cache"
            first = ss.fit(path, steps, **options)
            assert ss.fit(path, steps, **options).params.equals(first.params)
            return first
        return ss.fit(path, steps, **options)

    return run


def check(scaler, center, scale):
    for name, expected in (("center", center), ("scale", scale)):
        np.testing.assert_allclose(scaler.params[name], np.ravel(expected), 1e-10, 1e-12)


def others(*kept):
    return [dim for dim in DIMS if dim not in kept]


def robust(array, over):
    low, median, high = array.quantile([0.25, 0.5, 0.75], over)
    return median, high - low


@pytest.mark.parametrize(("times", "kept"), [(1, ()), (2, ("level",)), (3, ("level", "lon"))])
def test_rows_larger_than_a_batch(fit, largest, times, kept):
    data, over, axis = weather(times), others(*kept), kept or None
    scaler = fit(data, ss.Standard("u", axis=axis))
    check(scaler, data.u.mean(over), data.u.std(over))
    assert scaler.rows == times
    assert scaler.params["count"].sum() == data.u.count()
    check(fit(data, ss.Robust("u", axis=axis), exact=True), *robust(data.u, over))
    assert largest() <= CELLS


def test_exact_quantiles_of_more_values_than_a_digest_holds(tmp_path, monkeypatch, largest):
    set_tuning(monkeypatch, piece_cells=20_000)
    array = np.random.default_rng(1).lognormal(size=(1, 2, 300, 400))
    np.save(tmp_path / "x.npy", array)
    scaler = ss.fit(tmp_path / "x.npy", ss.Robust(axis=1), exact=True)
    check(scaler, *robust(xr.DataArray(array, dims=DIMS), others("level")))
    assert largest() <= 20_000


def test_groups_and_filters(fit, largest):
    data, over = weather(6), others("level")
    scaler = fit(data, ss.Standard("u", axis="level", by="season"), where="season >= 0")
    by_season = data.u.groupby(data.season)
    check(scaler, by_season.mean(over), by_season.std(over))
    scaler = fit(data, ss.Robust("u", axis="level"), where=pl.col("season") == 1, exact=True)
    check(scaler, *robust(data.u[1::2], over))
    assert scaler.rows == 3
    assert largest() <= CELLS


def test_a_step_after_another(fit, largest):
    data, over = weather(), others("level")
    steps = [ss.MinMax("u", axis="lon"), ss.Standard("u", axis="level")]
    low, high = data.u.min(others("lon")), data.u.max(others("lon"))
    stretched = (data.u - low) / (high - low)
    found = fit(data, steps).params.tail(3)
    np.testing.assert_allclose(found["center"], stretched.mean(over))
    np.testing.assert_allclose(found["scale"], stretched.std(over))
    assert largest() <= CELLS


@pytest.mark.parametrize("weight", ["band", "area", "season"])
def test_weights_broadcast_to_each_variable(fit, largest, weight):
    data = weather(4)
    scaler = fit(data, [ss.Standard("u", axis="level"), ss.Standard("t")], weight=weight)
    u, t, over = data.u.weighted(data[weight]), data.t.weighted(data[weight]), others("level")
    check(scaler, [*u.mean(over), t.mean()], [*u.std(over), t.std()])
    assert scaler.rows == (2 if weight == "season" else 4)
    assert largest() <= CELLS


def test_whole_weights_repeat_values(fit):
    data = weather()
    values, weights = (x.values.ravel() for x in xr.broadcast(data.u, data.area))
    scaler = fit(data, ss.Robust("u"), weight="area", exact=True)
    check(scaler, *robust(xr.DataArray(values.repeat(weights)), None))


def test_updates_and_merges_with_weights(tmp_path):
    data, step = weather(4), ss.Standard("u", axis="level")
    early, late = stored(data.isel(time=[0]), tmp_path / "a.zarr"), data.isel(time=[1, 2, 3])
    first, u = ss.fit(early, step, weight="band"), data.u.weighted(data.band)
    for scaler in (first.merge(ss.fit(late, step, weight="band")), first.update(late)):
        check(scaler, u.mean(others("level")), u.std(others("level")))


def test_weights_that_cannot_apply():
    data = weather().assign(thickness=("level", [1, 2, 3]))
    with pytest.raises(ss.DataError, match="'thickness' vary along 'level', which 't' does not"):
        ss.fit(data, ss.Standard("t"), weight="thickness")
    with pytest.raises(ss.DataError, match="'band' are arrays, but column 'season' holds"):
        ss.fit(data, ss.Standard("season"), weight="band")
    with pytest.raises(ss.DataError, match="negative weight"):
        ss.fit(data.assign(band=-data.band), ss.Standard("t"), weight="band")
    with pytest.raises(ss.DataError, match=r"no rows|zero"):
        ss.fit(data.assign(band=0 * data.band), ss.Standard("t"), weight="band")


def test_a_cached_fit_reads_only_the_new_file(tmp_path):
    parts, step = [weather(seed=seed) for seed in range(2)], ss.Standard("u", axis="level")
    for number, part in enumerate(parts):
        stored(part, tmp_path / "lake" / f"{number}.zarr")
        scaler = ss.fit(tmp_path / "lake", step, cache=tmp_path / "cache")
    u = xr.concat([part.u for part in parts], "time")
    check(scaler, u.mean(others("level")), u.std(others("level")))
    assert (scaler.files_reused, scaler.rows) == (1, 4)


def test_a_cluster_gives_the_same_bits(tmp_path):
    data, steps = weather(), [ss.Standard("t"), ss.Robust("u", axis="level")]
    options = {"processes": False, "protocol": "tcp", "n_workers": 1, "dashboard_address": None}
    with Client(host="127.0.0.1", set_as_default=False, **options) as client:
        for source in (stored(data, tmp_path / "x.zarr"), data.chunk(lat=10)):
            alone = ss.fit(source, steps, weight="band")
            assert ss.fit(source, steps, weight="band", scheduler=client).params.equals(
                alone.params
            )


@pytest.mark.parametrize("cells", [3_000, 50_000])
@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_quantiles_of_bytes_are_exact_in_one_pass(monkeypatch, dtype, cells):
    set_tuning(monkeypatch, piece_cells=cells)
    array = np.random.default_rng(2).normal(60, 14, (40, 32, 32, 3)).clip(0, 127).astype(dtype)
    scaler = ss.fit(iter(np.split(array, 4)), ss.Robust(axis=-1, quantile_range=(0.01, 99.9)))
    low, median, high = np.percentile(array, [0.01, 50, 99.9], axis=(0, 1, 2))
    check(scaler, median, high - low)


def test_pooled_and_positioned_steps_share_a_histogram(monkeypatch):
    set_tuning(monkeypatch, piece_cells=20_000)
    x = np.random.default_rng(3).integers(-128, [[[0]], [[127]]], (30, 2, 32, 32)).astype("i1")
    scaler = ss.fit(x, ss.Standard(axis=1), profile=True)
    check(scaler, x.mean((0, 2, 3)), x.std((0, 2, 3)))
    [pooled] = (v for s, v in scaler._fit.gathered.items() if type(s) is MomentsOf and not s.axis)
    np.testing.assert_allclose([pooled.count, pooled.mean], [x.size, x.mean()])
