"""`axis=`, against NumPy."""

import pickle

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.backends.plan import Plan
from streamscale.base.shapes import Tile, to_numpy
from tests.backends.cases import run_onnx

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
    part = Plan(graph.cropped(tile.slices)).frame(frame(IMAGES[:, *tile.slices]))
    whole = to_numpy(scaler.transform(frame(IMAGES))["x"])
    np.testing.assert_array_equal(to_numpy(part["x"]), whole[:, *tile.slices])
    normalizing = ss.fit(frame(IMAGES), ss.Normalize("x"))._fit.graph
    assert normalizing.needs_whole_cells
    assert not graph.needs_whole_cells
    with pytest.raises(ss.UsageError, match="normalize step on 'x' needs whole cells"):
        normalizing.cropped(tile.slices)


def grid(values=IMAGES, levels=(850, 500, 250)):
    dims = ("time", "level", "lat", "lon")
    return xr.Dataset({"u": (dims, values)}, {"level": list(levels)})


def test_params_name_each_coordinate_and_agree_with_xarray(tmp_path):
    ss.fit(grid(GAPPY), ss.Standard(axis=("lon", "level"))).save(tmp_path / "grid.scaler")
    params, u = ss.load(tmp_path / "grid.scaler").params, grid(GAPPY)["u"]
    assert params["level"].to_list() == [850] * 5 + [500] * 5 + [250] * 5
    assert params["lon"].to_list() == [0, 1, 2, 3, 4] * 3
    np.testing.assert_allclose(params["center"], u.mean(["time", "lat"]).values.ravel())
    np.testing.assert_allclose(params["scale"], u.std(["time", "lat"]).values.ravel())


@pytest.mark.parametrize("call", ["update", "drift", "merge"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.sortby("level"), "position 0 is 250, but was 850"),
        (lambda data: data.rename(level="depth"), "is 'depth', but was 'level'"),
        (lambda data: data.isel(level=[0, 1]), r"shape \(2, 4, 5\)"),
    ],
)
def test_other_coordinates_are_refused(call, change, message):
    scaler, other = ss.fit(grid(), ss.Standard(axis=1)), change(grid(IMAGES + 1))
    with pytest.raises(ss.DataError, match=message):
        getattr(scaler, call)(ss.fit(other, ss.Standard(axis=1)) if call == "merge" else other)


@pytest.mark.parametrize(
    ("axis", "message"),
    [(4, "out of range"), (-4, "is the rows"), ("time", "is the rows"), ("z", "no axis 'z'")],
)
def test_an_axis_that_cannot_be_kept_is_refused(axis, message):
    with pytest.raises(ss.DataError, match=message):
        ss.fit(grid(), ss.Standard(axis=axis))


@pytest.mark.parametrize("by", [None, "k"])
def test_update_and_merge_equal_one_fit_and_the_inverse_gives_the_data(by):
    data, step = frame(IMAGES, k=KEYS), ss.Standard("x", axis=(1, 3), by=by)
    whole, first = ss.fit(data, step), ss.fit(data[:12], step)
    for scaler in first.update(data[12:]), first.merge(ss.fit(data[12:], step)):
        assert_frame_equal(scaler.params, whole.params, rel_tol=1e-12)
    for result in whole.transform(data), whole.transform(data.lazy()):
        undone = whole.inverse_transform(result).lazy().collect()
        np.testing.assert_allclose(to_numpy(undone["x"]), IMAGES, atol=1e-12)


@pytest.mark.parametrize(
    ("given", "made"), [("u1", "f4"), ("i2", "f4"), ("f4", "f4"), ("i4", "f8")]
)
def test_short_numbers_come_out_as_float32(given, made):
    values = abs(IMAGES).astype(given)
    tensors = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    exact = values.astype("f8")
    for data in frame(values), tensors:
        found = to_numpy(ss.fit(data, ss.MaxAbs(axis=1)).transform(data)["x"])
        assert found.dtype == made
        np.testing.assert_array_equal(
            found, (exact / exact.max((0, 2, 3), keepdims=True)).astype(made)
        )


@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize("axis", [None, (1, 3)])
def test_onnx_takes_the_arrays_and_sql_refuses_them(axis, by):
    along = {"axis": axis, "by": by}
    steps = [ss.Impute("x", indicator=True, **along), ss.Clip("x", **along)]
    scaler = ss.fit(frame(GAPPY, k=KEYS), [*steps, ss.Robust("x", **along), ss.Normalize("x")])
    data = frame(GAPPY[:3], k=["b", "unseen", "a"])
    for found, name in zip(run_onnx(scaler, data), ["x", "x_missing"], strict=True):
        np.testing.assert_allclose(found, to_numpy(scaler.transform(data)[name]), atol=1e-12)
    [matrix] = run_onnx(scaler, data, matrix=True)
    np.testing.assert_allclose(matrix, scaler.to_matrix(data), atol=1e-7)
    with pytest.raises(ss.UsageError, match="impute step on 'x' cannot be exported to SQL"):
        scaler.to_sql("images")


@pytest.mark.parametrize("kind", [ss.Standard, ss.Robust, ss.Clip, ss.MinMax])
def test_drift_names_a_position_that_the_pooled_values_would_hide(kind):
    old, new = (
        np.random.default_rng(2).normal(size=(2, 400, 3, 2, 2)) + np.c_[[0, 9, 90]][..., None]
    )
    scaler = ss.fit(grid(old), kind(axis="level"), profile=kind is ss.MinMax)
    assert not scaler.drift(grid(new))["drifted"].item()
    new[:, 1] += 1
    found = scaler.drift(grid(new)).row(0, named=True)
    assert (found["drifted"], found["worst_groups"]) == (True, "element=1 level=500")


def test_the_commands_take_axes_and_tell_positions_apart(cli, tmp_path):
    moved = IMAGES.copy()
    moved[:, 2] += 5
    np.save(tmp_path / "old.npy", IMAGES)
    np.save(tmp_path / "new.npy", moved)
    (tmp_path / "steps.toml").write_text('[[step]]\nkind = "standard"\naxis = [1]\n')
    assert cli(*["fit", "old.npy", "--axis", "1", "-o", "old.scaler"])[0] == 0
    assert cli(*["fit", "new.npy", "--recipe", "steps.toml", "-o", "new.scaler"])[0] == 0
    assert cli(*["fit", "old.npy", "--max-abs", "x", "--axis", "-1,2", "-o", "last.scaler"])[0] == 0
    np.testing.assert_allclose(ss.load("old.scaler").params["center"], IMAGES.mean((0, 2, 3)))
    np.testing.assert_array_equal(
        ss.load("last.scaler").params["scale"], abs(IMAGES).max((0, 1)).ravel()
    )
    assert "element=2 (center 89.88 -> 94.88" in cli("diff", "old.scaler", "new.scaler")[1]


def test_tensors_have_their_shape_in_tables_frames_and_files(tmp_path):
    stored = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES).storage
    kind = pa.fixed_shape_tensor(pa.float64(), (3, 4, 5), permutation=[1, 2, 0])
    table = pa.table({"x": pa.ExtensionArray.from_storage(kind, stored)})
    pq.write_table(table, tmp_path / "x.parquet")
    values = IMAGES.transpose(0, 2, 3, 1)
    expected = values / abs(values).max((0, 1, 2))
    for data in table, pl.from_arrow(table), tmp_path / "x.parquet":
        scaler = ss.fit(data, ss.MaxAbs(axis=-1))
        found = scaler.transform(data)
        found = found.collect() if isinstance(found, pl.LazyFrame) else found
        np.testing.assert_array_equal(to_numpy(found["x"]), expected)
    scaler.write(data, tmp_path / "out")
    np.testing.assert_array_equal(to_numpy(pq.read_table(tmp_path / "out")["x"]), expected)
    gappy = pa.table({"x": table["x"].take(pa.array([1, None]))})
    assert scaler.transform(gappy)["x"].to_pylist() == [expected[1].tolist(), None]


def test_a_scaler_of_flat_tensors_keeps_its_outputs(tmp_path):
    flat = frame(IMAGES.reshape(30, -1))
    scaler = ss.fit(flat, ss.Standard(per_element=True))
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)})
    for data in table, pl.from_arrow(table):
        assert pl.DataFrame(scaler.transform(data)).equals(scaler.transform(flat))
    scaler.write(table, tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out/*.parquet").equals(scaler.transform(flat))
    with pytest.raises(ss.DataError, match=r"shape \(3, 4, 5\)"):
        ss.fit(flat, ss.Standard(axis=1)).transform(table)


def test_a_transform_never_gives_a_level_the_parameters_of_another(tmp_path):
    scaler, u = ss.fit(grid(), ss.Standard(axis="level")), grid()["u"]
    expected = (u - u.mean(["time", "lat", "lon"])) / u.std(["time", "lat", "lon"])
    for change in (
        lambda data: data.sortby("level"),
        lambda data: data.isel(level=[2, 0]),
        lambda data: data.transpose("time", "lon", "lat", "level"),
    ):
        found = scaler.transform(change(grid()))
        xr.testing.assert_allclose(found["u"], change(expected))
        xr.testing.assert_allclose(scaler.inverse_transform(found)["u"], change(u))
    with pytest.raises(ss.DataError, match="700"):
        scaler.transform(grid(levels=(850, 700, 250)))
    grid().sortby("level").to_netcdf(tmp_path / "sorted.nc")
    with pytest.raises(ss.DataError, match="position 0 is 250, but was 850"):
        scaler.transform(tmp_path / "sorted.nc")


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2, 0]])
def test_a_scaler_of_flat_tensors_takes_their_elements_as_stored(tmp_path, order):
    rows = IMAGES.reshape(30, -1)
    scaler = ss.fit(frame(rows), ss.Standard(per_element=True))
    kind = pa.fixed_shape_tensor(pa.float64(), (3, 4, 5), permutation=order)
    stored = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES).storage
    table = pa.table({"x": pa.ExtensionArray.from_storage(kind, stored)})
    pq.write_table(table, path := tmp_path / "x.parquet")
    scaler.write(path, tmp_path / "out")
    results = [scaler.transform(table), scaler.transform(pl.from_arrow(table))]
    results += [scaler.transform(path).collect(), pq.read_table(tmp_path / "out")]
    arrays = [next(scaler.batches(path, 30, format="numpy")), scaler.to_matrix(table)]
    for found in *(to_numpy(result["x"]) for result in results), *arrays:
        np.testing.assert_allclose(found, (rows - rows.mean(0)) / rows.std(0), atol=1e-12)
    np.testing.assert_allclose(scaler.update(path).params["center"], rows.mean(0))


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_a_matrix_of_short_integers_comes_out_as_float32(tmp_path, dtype, axis):
    matrix = np.random.default_rng(0).integers(0, 200, (40, 3)).astype(dtype)
    np.save(tmp_path / "x.npy", matrix)
    for source in matrix, [matrix[:9], matrix[9:]], tmp_path / "x.npy":
        scaler = pickle.loads(pickle.dumps(ss.fit(source, ss.Standard(axis=axis))))
        found = scaler.transform(matrix)
        assert found.dtype == scaler.inverse_transform(found).dtype == np.float32
        np.testing.assert_allclose(found, (matrix - matrix.mean(0)) / matrix.std(0), atol=1e-6)
    assert ss.fit(pl.DataFrame(matrix), ss.Standard()).transform(matrix).dtype == np.float64


def test_arrays_are_scaled_when_no_step_is_given(tmp_path):
    values = np.random.default_rng(0).normal(5, 2, (30, 3, 4))
    dims, expected = ("time", "y", "z"), (values - values.mean()) / values.std()
    grid = xr.Dataset(
        {"u": (dims, values), "land": (dims, values > 5), "t": ("time", values[:, 0, 0])}
    )
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_allclose(ss.fit(tmp_path / "x.npy").transform(values), expected)
    scaler = pickle.loads(pickle.dumps(ss.fit(grid.isel(time=slice(10)))))
    scaled = scaler.update(grid.isel(time=slice(10, None))).transform(grid)
    np.testing.assert_allclose(scaled.u, expected)
    assert scaled.land.equals(grid.land)
    table = frame(values).with_columns(t=values[:, 0, 0])
    assert ss.fit(table).params["step"].to_list() == ["leave", "standard"]
