"""`transform` and `write` give back arrays, with the numbers that NumPy and xarray give."""

import os
import tracemalloc

import dask
import dask.array as da
import h5py
import numpy as np
import polars as pl
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import streamscale as ss
from streamscale.io.arrays import stores, variables
from tests.support import contents, set_tuning

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

IMAGES = np.random.default_rng(0).integers(0, 255, (12, 3, 5, 7), "u1")
POOLED = "time", "lat", "lon"


def standard(values, *kept):
    over = tuple(axis for axis in range(values.ndim) if axis not in kept)
    values = values.astype("f8")
    mean, std = (f(values, over, keepdims=True) for f in (np.nanmean, np.nanstd))
    return (values - mean) / std


def close(found, expected):
    assert found.shape == expected.shape
    assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def never(*_, **__):
    raise AssertionError("Something was computed.")


def cut_small(monkeypatch):
    set_tuning(monkeypatch, box_values=80, batch_cells=200)
    monkeypatch.setattr(variables, "_RUN", 8)


@pytest.fixture(params=["usual", "tiny"])
def boxes(request, monkeypatch):
    """The shipped sizes, and then boxes that are smaller than one row."""
    if request.param == "tiny":
        cut_small(monkeypatch)


@pytest.fixture
def weather():
    rng, dims = np.random.default_rng(1), ("time", "level", "lat", "lon")
    u, z = rng.normal(np.array([5, 50, 200])[:, None, None], 9, (2, 6, 3, 4, 5))
    u[1, 2, 3] = np.nan
    attrs = {"units": "m/s", "valid_range": [-300, 300], "long_name": "wind"}
    held = {
        "u": (dims, u, attrs),
        "z": (dims, z.astype("f4"), {"units": "m"}),
        "land": (dims[2:], rng.random((4, 5)) < 0.5),
        "source": ("time", list("aabbab")),
        "crs": ((), 4326),
    }
    times = np.arange("2020-01", "2020-07", dtype="M8[M]").astype("M8[ns]")
    coords = {"time": times, "level": [850, 500, 200], "lat": [0.1, 0.2, 0.3, 0.4]}
    coords["area"] = (dims[2:], rng.random((4, 5)))
    return xr.Dataset(held, coords, {"title": "weather"})


def by_level(array):
    return (array - array.mean(POOLED)) / array.std(POOLED)


def stored(dataset, path):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 90.0, "_FillValue": -32768}
    encoding = {"u": packing, "z": packing}
    dataset = dataset.assign(source=dataset.source.astype(object))
    if path.suffix == ".nc":
        dataset.to_netcdf(path, engine="h5netcdf", encoding=encoding)
        return xr.load_dataset(path, engine="h5netcdf")
    dataset.to_zarr(path, encoding={k: packing | {"chunks": (2, 2, 4, 5)} for k in encoding})
    return xr.open_zarr(path).load()


# Transforming.


@pytest.mark.parametrize("axis", [(), (1,), (3,), (1, 3), (1, 2, 3)])
def test_numpy_gives_numpy_and_comes_back(boxes, axis):
    scaler = ss.fit(IMAGES, ss.Standard(axis=axis or None))
    scaled = scaler.transform(IMAGES)
    assert type(scaled) is np.ndarray
    close(scaled, standard(IMAGES, *axis))
    assert_allclose(scaler.inverse_transform(scaled), IMAGES, atol=1e-3)
    assert_array_equal(scaler.transform(IMAGES[3]), scaled[3])
    assert_array_equal(scaler.transform(np.asfortranarray(IMAGES)), scaled)
    assert_array_equal(scaler.transform(pl.DataFrame({"x": IMAGES}))["x"].to_numpy(), scaled)
    assert scaler.transform(IMAGES[:0]).shape == (0, 3, 5, 7)


@pytest.mark.parametrize("given", ["u1", ">i2", "f2", "f4", "i4", "f8"])
def test_short_types_come_out_as_float32(given, tmp_path):
    data, expected = IMAGES.astype(given), "f8" if given in ("i4", "f8") else "f4"
    scaler = ss.fit(data, ss.Standard(axis=1))
    scaler.write(data, tmp_path / "x.npy")
    lazy = scaler.transform(da.from_array(data))
    for scaled in scaler.transform(data), lazy, lazy.compute(), np.load(tmp_path / "x.npy"):
        assert scaled.dtype == expected
        close(scaled, standard(IMAGES, 1))


def test_axes_that_are_pooled_may_have_another_length():
    scaler = ss.fit(IMAGES, ss.Standard(axis=1))
    close(scaler.transform(IMAGES[..., :2, :3]), standard(IMAGES, 1)[..., :2, :3])


def test_masked_values_stay_masked():
    data = np.ma.masked_less(IMAGES, 30)
    scaled = ss.fit(data, ss.Standard(axis=1)).transform(data)
    assert_array_equal(scaled.mask, data.mask)
    close(scaled.filled(np.nan), standard(np.where(data.mask, np.nan, IMAGES), 1))


def test_dask_stays_lazy_and_keeps_its_chunks(boxes):
    scaler = ss.fit(IMAGES, ss.Standard(axis=(1, 3)))
    data = da.from_array(IMAGES, (5, 2, 5, 4))
    with dask.config.set(scheduler=never):
        scaled = scaler.transform(data)
        back = scaler.inverse_transform(scaled)
    assert scaled.chunks == data.chunks
    assert_array_equal(scaled.compute(), scaler.transform(IMAGES))
    assert_allclose(back.compute(), IMAGES, atol=1e-3)


def test_a_step_that_mixes_a_cell_gets_it_whole(boxes):
    scaler = ss.fit(IMAGES, [ss.Standard(axis=1), ss.Normalize("x")])
    expected = standard(IMAGES, 1)
    expected /= np.sqrt((expected**2).sum((1, 2, 3), keepdims=True))
    close(scaler.transform(IMAGES), expected)
    close(scaler.transform(da.from_array(IMAGES, 2)).compute(), expected)


def test_a_matrix_serves_a_scaler_of_one_array_column():
    vectors = IMAGES.reshape(60, 21).astype("f4")
    frame = pl.DataFrame({"embedding": vectors})
    close(ss.fit(frame, ss.Standard(axis=1)).transform(vectors), standard(vectors, 1))
    scaler = ss.fit(frame, ss.PCA("embedding", n_components=2))
    assert_array_equal(scaler.transform(vectors), scaler.to_matrix(frame))
    assert scaler.inverse_transform(scaler.transform(vectors)).shape == vectors.shape


def test_matrices_of_every_kind_keep_their_columns(boxes, tmp_path):
    matrix = IMAGES.reshape(60, 21).astype("f8")
    np.save(tmp_path / "x.npy", matrix)
    scaler, expected = ss.fit(matrix, ss.Standard()), standard(matrix, 1)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for data in mapped, matrix.astype(">f8"), da.from_array(matrix, 8), zarr.array(matrix):
        close(np.asarray(scaler.transform(data)), expected)
    for data in matrix.T, da.from_array(matrix.T, 8):
        close(np.asarray(scaler.transform(ss.arrays(data, rows=1))), expected.T)
    scaler.write(tmp_path / "x.npy", tmp_path / "y.npy")
    close(np.load(tmp_path / "y.npy"), expected)


def test_the_rows_stay_on_their_own_axis(boxes, tmp_path):
    source = ss.arrays(IMAGES, rows=2)
    scaler = ss.fit(source, ss.Standard(axis=1))
    close(scaler.transform(source), standard(IMAGES, 0))
    assert scaler.write(source, tmp_path / "x.npy").rows == 5
    close(np.load(tmp_path / "x.npy"), standard(IMAGES, 0))


@pytest.mark.parametrize("chunks", [None, {"time": 4, "level": 2}])
def test_a_dataset_keeps_its_coordinates_and_other_variables(boxes, weather, chunks):
    scaler = ss.fit(weather, ss.Standard("u", axis="level"))
    with dask.config.set(scheduler=never):
        scaled = scaler.transform(weather.chunk(chunks) if chunks else weather)
    assert scaled.u.chunks
    xr.testing.assert_allclose(scaled.u, by_level(weather.u))
    xr.testing.assert_identical(scaled.drop_vars("u"), weather.drop_vars("u"))
    assert list(scaled) == list(weather)
    assert scaled.u.attrs == {"long_name": "wind"}
    assert "units" in weather.u.attrs
    xr.testing.assert_allclose(scaler.inverse_transform(scaled), weather)


@pytest.mark.parametrize(
    "part",
    [
        lambda x: x.transpose("lon", "level", "time", "lat"),
        lambda x: x.sel(level=[200, 850]),
        lambda x: x.sel(level=500),
        lambda x: x.isel(time=0),
        lambda x: x.isel(time=0, level=1, lat=0, lon=0),
        lambda x: x.assign_coords(level=x.level.astype("f4")).sortby("level"),
    ],
)
def test_dimensions_are_matched_by_name_and_coordinate(weather, part):
    scaler = ss.fit(weather, ss.Standard("u", "z", axis="level"))
    scaled = scaler.transform(part(weather.u))
    assert scaled.name == "u"
    xr.testing.assert_allclose(scaled, part(by_level(weather.u)))
    xr.testing.assert_allclose(scaler.inverse_transform(scaled), part(weather.u))
    xr.testing.assert_identical(scaler.transform(part(weather)).u, scaled)


def test_files_with_other_coordinates_are_not_scanned_by_position(weather, tmp_path):
    scaler = ss.fit(weather, ss.Standard("u", axis="level"))
    weather[["u"]].sortby("level").to_zarr(source := tmp_path / "in.zarr")
    with pytest.raises(ss.DataError, match="coordinates of 'level'"):
        scaler.transform(source)
    scaler.write(source, tmp_path / "u.npy")
    close(np.load(tmp_path / "u.npy"), by_level(weather.u).sortby("level").values)


def test_components_are_stacked_and_come_back(weather):
    data = weather.z.isel(level=0, lon=0, drop=True).drop_vars("area")
    scaler = ss.fit(data, ss.PCA("z"))
    scaled = scaler.transform(data)
    assert scaled.feature.values.tolist() == scaler.output_columns
    close(scaler.inverse_transform(scaled).values, data.values)


def test_groups_fills_and_codes_apply_to_a_dataset(boxes, weather):
    steps = [ss.Impute("u", axis="level"), ss.Standard("z", axis="level", by="source")]
    scaled = ss.fit(weather, [*steps, ss.Ordinal("source")]).transform(weather.chunk(time=4))
    close(scaled.u.values, weather.u.fillna(weather.u.median(POOLED)).values)
    close(scaled.z.values, weather.z.groupby(weather.source).map(by_level).values)
    assert scaled.source.values.tolist() == [0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize("options", [{}, {"mask_and_scale": False}])
@pytest.mark.filterwarnings("ignore:variable None has data")  # Old xarray says so of any text.
def test_old_packing_does_not_spoil_what_xarray_saves(weather, tmp_path, options):
    decoded = stored(weather, tmp_path / "in.zarr")
    scaler = ss.fit(tmp_path / "in.zarr", ss.Standard("u", axis="level"))
    scaler.transform(xr.open_zarr(tmp_path / "in.zarr", **options)).to_zarr(tmp_path / "out.zarr")
    close(xr.open_zarr(tmp_path / "out.zarr").u.values, by_level(decoded.u).values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign_coords(level=[850, 500, 100]), "coordinate 100 of 'level' in 'u'"),
        (lambda x: x.rename(level="height"), "fitted along 'level'"),
        (lambda x: x.drop_vars("u"), "'u'"),
        (lambda x: x.z, "takes 'u', not the array 'z'"),
        (lambda x: x.u.values.swapaxes(1, 3), "3 positions along axis 1, not 5"),
        (lambda x: x.u.values[0, 0], r"shape \(4, 5\).*rows of the shape \(3, 4, 5\)"),
        (lambda x: x.u.values.astype(object), "Python objects"),
    ],
)
def test_arrays_that_do_not_match_the_fit_are_refused(weather, change, message):
    with pytest.raises(ss.DataError, match=message):
        ss.fit(weather, ss.Standard("u", axis="level")).transform(change(weather))


# Writing.


def loaded(path):
    return np.load(path) if path.suffix == ".npy" else zarr.open(path, mode="r")[...]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    np.save(folder / "in.npy", np.asfortranarray(IMAGES))
    zarr.create_array(folder / "in.zarr", data=IMAGES, chunks=(5, 2, 3, 7))
    (folder / "parts").mkdir()
    for number, part in enumerate(np.split(IMAGES, [1, 8])):
        np.save(folder / "parts" / f"{number}.npy", part)
    return folder


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
@pytest.mark.parametrize("kind", ["numpy", "npy", "folder", "zarr", "dask", "iterator", "frame"])
def test_any_array_is_written(monkeypatch, files, tmp_path, kind, name):
    cut_small(monkeypatch)
    source = {
        "numpy": IMAGES,
        "npy": files / "in.npy",
        "folder": files / "parts",
        "zarr": files / "in.zarr",
        "dask": da.from_array(IMAGES, ((1, 8, 3), 2, 5, 7)),
        "iterator": iter(np.split(IMAGES, [1, 8])),
        "frame": pl.DataFrame({"x": IMAGES}),
    }[kind]
    scaler = ss.fit(IMAGES, ss.Standard(axis=(1, 3)))
    assert scaler.write(source, tmp_path / name).rows == 12
    assert_array_equal(loaded(tmp_path / name), scaler.transform(IMAGES))
    assert os.listdir(tmp_path) == [name]
    scaler.write(tmp_path / name, tmp_path / "back.npy", inverse=True)
    assert_allclose(np.load(tmp_path / "back.npy"), IMAGES, atol=1e-3)


@pytest.mark.parametrize("name", ["in.zarr", "in.nc"])
def test_other_variables_pass_through_a_write(boxes, weather, tmp_path, name):
    decoded = stored(weather, source := tmp_path / name)
    scaler = ss.fit(source, ss.Standard("u", axis="level"))
    assert scaler.write(source, tmp_path / "out.zarr").rows == 6
    written = xr.open_zarr(tmp_path / "out.zarr").load()
    xr.testing.assert_allclose(written.u, by_level(decoded.u), atol=1e-5)
    xr.testing.assert_identical(written.drop_vars("u"), decoded.drop_vars("u"))
    assert written.u.attrs == {"long_name": "wind"}
    assert (written.u.encoding["dtype"].kind, written.z.encoding["dtype"]) == ("f", "i2")
    scaler.write(tmp_path / "out.zarr", tmp_path / "back.zarr", inverse=True)
    close(xr.open_zarr(tmp_path / "back.zarr").u.values, decoded.u.values)


def test_a_write_takes_some_rows_and_variables(weather, tmp_path):
    scaler = ss.fit(weather, ss.Standard("u", "z", axis="level"))
    expected = by_level(weather.u)[[2, 3, 5]]
    for name in "u.zarr", "u.npy":
        written = scaler.write(weather, tmp_path / name, where="source = 'b'", columns=["u"])
        assert written.rows == 3
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "u.zarr"), expected.to_dataset())
    close(np.load(tmp_path / "u.npy"), expected.values)


def test_the_groups_of_an_hdf5_file_are_kept(tmp_path):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["obs/images"], file["label"], file["obs/id"] = IMAGES, np.arange(12), np.arange(12)
    ss.fit(source, ss.Standard("obs/images", axis=1)).write(source, tmp_path / "out.zarr")
    written = zarr.open_group(tmp_path / "out.zarr", mode="r")
    close(written["obs/images"][...], standard(IMAGES, 1))
    assert written["label"][...].tolist() == written["obs/id"][...].tolist() == list(range(12))


def test_long_ids_are_never_changed(tmp_path):
    ids = np.r_[-1, 2**60 + np.arange(11)]
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["x"], file["id"], file["n"] = IMAGES, ids, np.r_[-1, np.arange(11)]
        file["id"].attrs["_FillValue"] = file["n"].attrs["_FillValue"] = -1
    ss.fit(source, ss.MinMax("x", "n")).write(source, tmp_path / "out.zarr")
    written = xr.open_zarr(tmp_path / "out.zarr", mask_and_scale=False)
    assert (written.id.values.tolist(), written.id.attrs["_FillValue"]) == (ids.tolist(), -1)
    close(written.n.values, np.r_[np.nan, np.arange(11) / 10])
    frame = pl.DataFrame({"a": np.arange(12.0), "id": ids})
    with pytest.raises(ss.DataError, match="'id' has integers"):
        ss.fit(frame, ss.MinMax("a")).write(frame, tmp_path / "x.npy")


def test_files_that_are_packed_differently_are_joined(tmp_path):
    values = np.arange(24.0).reshape(4, 2, 3) * np.c_[[1, 1, 5000, 5000]][..., None]
    dataset = xr.Dataset(dict.fromkeys("uz", (("time", "lat", "lon"), values)))
    for start, step in (0, 1.0), (2, 5000.0):
        packing = {name: {"dtype": "i2", "scale_factor": step, "_FillValue": -1} for name in "uz"}
        path = tmp_path / f"{start}.nc"
        dataset.isel(time=[start, start + 1]).to_netcdf(path, engine="h5netcdf", encoding=packing)
    held = xr.concat([xr.load_dataset(tmp_path / f"{n}.nc") for n in (0, 2)], "time")
    for source in tmp_path / "*.nc", held:
        ss.fit(source, ss.Standard("u")).write(source, tmp_path / "out.zarr", mode="overwrite")
        written = xr.open_zarr(tmp_path / "out.zarr")
        close(written.u.values, standard(values))
        assert_array_equal(written.z.values, values)
    assert held.z.encoding["scale_factor"] == 1


def test_a_table_of_numbers_becomes_a_matrix(boxes, tmp_path):
    frame = pl.DataFrame({"a": np.arange(100.0), "b": [*range(99), None], "note": ["x"] * 100})
    scaler = ss.fit(frame, ss.MinMax("a"))
    with pytest.raises(ss.DataError, match="'note' is String"):
        scaler.write(frame, tmp_path / "x.npy")
    scaler.write(frame, tmp_path / "x.npy", columns=["a", "b"], where="a >= 10")
    close(np.load(tmp_path / "x.npy"), np.c_[np.arange(100) / 99, [*range(99), np.nan]][10:])


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_a_row_that_is_larger_than_a_batch_is_never_held(tmp_path, monkeypatch, name):
    data = np.random.default_rng(0).random((1, 4, 1000, 1000), "f4")
    np.save(tmp_path / "in.npy", data)
    scaler = ss.fit(data, ss.Standard(axis=1))
    set_tuning(monkeypatch, box_values=100_000, batch_cells=100_000)
    tracemalloc.start()
    scaler.write(tmp_path / "in.npy", tmp_path / name, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 3
    close(loaded(tmp_path / name), standard(data, 1))


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_a_write_is_whole_or_leaves_things_as_they_were(tmp_path, monkeypatch, name):
    cut_small(monkeypatch)
    scaler, dest = ss.fit(IMAGES, ss.Standard(axis=1)), tmp_path / name
    kind = stores.NpyArray if name.endswith("npy") else stores.ZarrArray
    put = kind.put

    def fail(mode):
        def filling(self, box, block):
            if box[0].start > 6:
                raise OSError(28, "No space left on device")
            put(self, box, block)

        with monkeypatch.context() as patch:
            patch.setattr(kind, "put", filling)
            with pytest.raises(ss.WriteError, match="No space"):
                scaler.write(IMAGES, dest, mode=mode)

    fail("error")
    assert not os.listdir(tmp_path)
    scaler.write(IMAGES[::-1], dest)
    before = contents(tmp_path)
    fail("overwrite")
    with pytest.raises(ss.WriteError, match="already exists"):
        scaler.write(IMAGES, dest)
    with pytest.raises(ss.WriteError, match="no rows"):
        scaler.write(IMAGES[:0], dest, mode="overwrite")
    opened = np.load(dest, mmap_mode="r") if kind is stores.NpyArray else zarr.open(dest, mode="r")
    for source in dest, opened:
        with pytest.raises(ss.WriteError, match="source"):
            scaler.write(source, dest, mode="overwrite")
    assert contents(tmp_path) == before
    scaler.write(IMAGES[:2], dest, mode="overwrite")
    close(loaded(dest), standard(IMAGES, 1)[:2])
    assert os.listdir(tmp_path) == [name]


def test_destinations_that_cannot_serve_are_refused(weather, tmp_path):
    scaler = ss.fit(weather, ss.Standard("u"))
    (tmp_path / "notes.zarr").mkdir()
    for file in "notes.zarr/thesis.txt", "notes.npy":
        (tmp_path / file).write_text("Mine.")
    before = contents(tmp_path)
    for name, options, message in [
        ("notes.zarr", {"mode": "overwrite"}, "is not a Zarr store"),
        ("notes.npy", {"mode": "overwrite"}, "is not a .npy file"),
        ("x.npy", {}, "holds one array"),
        ("x.npy", {"compression": "gzip"}, "no compression"),
        ("x.zarr", {"compression": "snappy"}, "not snappy"),
        ("x.zarr", {"mode": "append"}, "not known"),
    ]:
        with pytest.raises((ss.WriteError, ss.UsageError), match=message):
            scaler.write(weather, tmp_path / name, **options)
    assert contents(tmp_path) == before


def test_workers_write_and_transform(client, weather, tmp_path):
    decoded = stored(weather, source := tmp_path / "in.zarr")
    scaler, expected = ss.fit(source, ss.Standard("u", axis="level")), by_level(decoded.u).values
    for number, data in enumerate([source, xr.open_zarr(source)]):
        scaler.write(data, dest := tmp_path / f"{number}.zarr", scheduler=client)
        close(xr.open_zarr(dest).u.values, expected)
    scaler.write(da.from_array(decoded.u.values, 2), tmp_path / "u.npy", scheduler=client)
    close(np.load(tmp_path / "u.npy"), expected)
    close(client.compute(scaler.transform(xr.open_zarr(source)).u.data).result(), expected)


def test_an_object_store_is_written_and_overwritten(weather, bucket, s3_options):
    (root, fs), options = bucket, {"storage_options": s3_options}
    scaler = ss.fit(weather := weather.drop_vars("source"), ss.Standard("u", axis="level"))
    scaler.write(weather, f"{root}/out.zarr", **options)
    with pytest.raises(ss.WriteError, match="already exists"):
        scaler.write(weather, f"{root}/out.zarr", **options)
    scaler.write(weather[["u"]].head(time=2), f"{root}/out.zarr", mode="overwrite", **options)
    written = xr.open_zarr(f"{root}/out.zarr", **options).load()
    xr.testing.assert_allclose(written, by_level(weather.u)[:2].to_dataset())
    scaler.write(f"{root}/out.zarr", f"{root}/back.npy", inverse=True, **options)
    with fs.open(f"{root}/back.npy") as file:
        close(np.load(file), weather.u.values[:2])
    assert not [name for name in fs.find(root) if "/." in name or "/z/" in name]


def test_the_command_line_writes_arrays(cli):
    np.save("in.npy", IMAGES)
    ss.fit(IMAGES, ss.Standard(axis=1)).save("x.scaler")
    status, said, _ = cli("transform", "x.scaler", "in.npy", "-o", "out.zarr")
    assert (status, said[:13]) == (0, "Wrote 12 rows")
    close(zarr.open("out.zarr", mode="r")[...], standard(IMAGES, 1))
    assert "--overwrite" in cli("transform", "x.scaler", "in.npy", "-o", "out.zarr")[2]
    assert cli("transform", "x.scaler", "out.zarr", "-o", "back.npy", "--inverse")[0] == 0
    assert_allclose(np.load("back.npy"), IMAGES, atol=1e-3)


def test_arrays_are_spread_into_a_matrix(weather):
    scaler, expected = ss.fit(IMAGES, ss.Standard(axis=1)), standard(IMAGES, 1).reshape(12, -1)
    close(scaler.to_matrix(IMAGES), expected)
    close(scaler.to_matrix({"x": IMAGES}), expected)
    close(scaler.to_matrix(IMAGES[0]), expected[:1])
    close(scaler.to_matrix({"x": IMAGES[0]}), expected[:1])
    scaler = ss.fit(weather, ss.Standard("u", "z", axis="level"))
    expected = np.hstack([by_level(weather[name]).values.reshape(6, -1) for name in "uz"])
    close(scaler.to_matrix(weather), expected)
    with pytest.raises(ss.DataError, match="coordinates of 'level'"):
        scaler.to_matrix(weather.isel(level=[2, 1, 0]))
    with pytest.raises(ss.DataError, match="another order"):
        scaler.to_matrix(weather.transpose(..., "lon", "lat"))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_tensors_and_dicts_come_back_as_they_went_in(library):
    convert = pytest.importorskip(library).asarray
    images, labels = convert(IMAGES), convert(np.arange(12))
    for source in images, [images[:5], images[5:]], {"x": images, "y": labels}:
        scaler = ss.fit(source, ss.Standard(axis=1))
        batch = scaler.transform({"x": images, "y": labels})
        assert batch["y"] is labels
        for scaled in scaler.transform(images), batch["x"]:
            assert type(scaled) is type(images)
            close(np.asarray(scaled), standard(IMAGES, 1))
    with pytest.raises(ss.DataError, match="'y'"):
        ss.fit({"x": images, "y": labels[1:]}, ss.Standard("x", "y"))
    with pytest.raises(ss.DataError, match="'y'"):
        scaler.transform({"x": images, "y": labels[1:]})


def test_a_folder_of_parquet_is_not_named_like_netcdf(weather, tmp_path):
    with pytest.raises(ss.UsageError, match=r"\.zarr or a \.npy"):
        ss.fit(weather, ss.Standard("u")).write(weather, tmp_path / "out.nc")
    assert not os.listdir(tmp_path)
