"""Each kind of array source gives the values that NumPy or xarray would."""

import os
import subprocess
import sys
from collections import Counter

import dask.array as da
import h5py
import numcodecs
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
import zarr

import streamscale as ss
from streamscale.base.shapes import to_numpy
from streamscale.cli import main
from streamscale.io.arrays import dataset_of
from streamscale.io.reading import Access

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
outliers = pytest.mark.filterwarnings("ignore:.*has scaled values as large as")

CUBE = np.random.default_rng(0).normal(5, 2, (30, 3, 4, 5)).astype("f4")
GRID = ("time", "level", "lat", "lon")


def weather(start="2020-01-01", shift=0.0):
    u = CUBE + np.float32(shift)
    u[2, 1] = np.nan
    return xr.Dataset(
        {
            "u": (GRID, u),
            "rain": (("time", "lat", "lon"), CUBE[:, 0] ** 2),
            "station": ("time", np.arange(30) % 3),
            "area": ("lat", [1.0, 2, 3, 4]),
        },
        {"time": pd.date_range(start, periods=30), "level": [500, 850, 1000]},
    )


def values(source, column="x", **options):
    return to_numpy(ss.scan(source, **options).select(column).collect()[column])


def mean(source, column="x", **options):
    return ss.fit(source, ss.Standard(column), **options).params["center"].item()


def saved(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)
    return path


def in_zarr(path, array, **options):
    zarr.create_array(path, data=array, **options)
    return path


def in_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name.replace("__", "/")] = array
    return path


BARE = {
    "numpy": lambda p, a: a,
    "npy": lambda p, a: saved(p / "a.npy", a),
    "fortran": lambda p, a: saved(p / "a.npy", np.asfortranarray(a)),
    "big-endian": lambda p, a: saved(p / "a.npy", a.astype(a.dtype.newbyteorder(">"))),
    "big-endian in memory": lambda p, a: a.astype(a.dtype.newbyteorder(">")),
    "folder": lambda p, a: [saved(p / "0.npy", a[:7]), saved(p / "1.npy", a[7:]), p][-1],
    "map": lambda p, a: np.load(saved(p / "a.npy", a), mmap_mode="r"),
    "view of a map": lambda p, a: np.load(saved(p / "a.npy", a.repeat(2, 0)), "r")[1::2],
    "zarr 2": lambda p, a: in_zarr(p / "a.zarr", a, zarr_format=2, chunks=(2,) * a.ndim),
    "zarr 3": lambda p, a: in_zarr(p / "store", a, chunks=(7, *a.shape[1:])),
    "open zarr": lambda p, a: zarr.open(in_zarr(p / "a.zarr", a)),
    "h5py": lambda p, a: h5py.File(in_hdf5(p / "a.h5", a=a))["a"],
    "dask": lambda p, a: da.from_array(a, ((3, 20, 7), *a.shape[1:])),
}


@pytest.mark.parametrize("kind", BARE)
@pytest.mark.parametrize(
    "array", [CUBE[:, :2, 0, :2], CUBE[:, 0, 0], CUBE[:, 0, 0, 0]], ids=np.ndim
)
def test_a_bare_array_is_one_column_and_a_matrix_keeps_its_own(tmp_path, kind, array):
    frame = ss.scan(BARE[kind](tmp_path, array)).collect()
    if array.ndim > 2:
        np.testing.assert_array_equal(to_numpy(frame["x"]), array, strict=True)
    else:
        assert frame.equals(pl.DataFrame(array.reshape(30, -1)).rename(lambda x: f"x{x[7:]}"))


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f8"])
def test_types(tmp_path, dtype):
    array = (CUBE - 5).clip(0).astype(dtype)
    for source in (array, saved(tmp_path / "a.npy", array), in_zarr(tmp_path / "z", array)):
        np.testing.assert_array_equal(values(source), array)


def test_fields_and_some_columns_of_a_matrix(tmp_path):
    records = np.zeros(30, [("é€", ">i4"), ("name", "U3"), ("day", "M8[D]"), ("pose", "f4", (5,))])
    records["é€"], records["name"], records["pose"] = np.arange(30), "ab", CUBE[:, 0, 0]
    with pytest.warns(UserWarning, match="format 3.0"):
        frame = ss.scan(saved(tmp_path / "a.npy", records)).collect()
    assert frame.row(4)[:3] == (4, "ab", pd.Timestamp(0))
    np.testing.assert_array_equal(to_numpy(frame["pose"]), records["pose"])
    matrix = saved(tmp_path / "m.npy", CUBE[:, 0, 0])
    np.testing.assert_array_equal(
        ss.scan(matrix).select("x3", "x1").collect(), CUBE[:, 0, 0, [3, 1]]
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [0, 1, -1])
def test_any_axis_of_a_large_file_can_be_the_rows(tmp_path, order, rows):
    array = np.arange(40 * 50 * 600.0).reshape(40, 50, 600).copy(order)
    path = saved(tmp_path / "a.npy", array)
    for source in (path, np.load(path, "r"), [array]):
        with Access().open(ss.arrays(source, rows=rows), {}) as reading:
            frames = [x for p in reading.source.pieces(["x"], 7) for x in p.frames(["x"], 7)]
        np.testing.assert_array_equal(to_numpy(pl.concat(frames)["x"]), np.moveaxis(array, rows, 0))


PACKED = {"u": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -999}}
NAMED = {
    "zarr 2": lambda d, p: d.to_zarr(p, zarr_format=2, encoding=PACKED),
    "zarr 3": lambda d, p: d.to_zarr(p, encoding=PACKED),
    "zarr 3, floats": lambda d, p: d.to_zarr(p, encoding={"u": {"_FillValue": -9999.0}}),
    "netcdf 3": lambda d, p: d.to_netcdf(p, engine="scipy", encoding=PACKED, unlimited_dims="time"),
    "netcdf 4": lambda d, p: d.to_netcdf(p, engine="h5netcdf", encoding=PACKED),
}


@pytest.mark.parametrize("kind", NAMED)
def test_variables_are_decoded_as_xarray_does(tmp_path, kind):
    NAMED[kind](weather(), path := tmp_path / "weather.nc")
    engine = {"netcdf 3": "scipy", "netcdf 4": "h5netcdf"}.get(kind, "zarr")
    with (
        xr.open_dataset(path, engine=engine) as expected,
        xr.open_dataset(path, engine=engine, decode_cf=False) as raw,
    ):
        for source in (path, expected, raw, expected.chunk(time=7)):
            frame = ss.scan(source).collect()
            assert set(frame.columns) == {"u", "rain", "station", "time"}
            for name in frame.columns:
                np.testing.assert_array_equal(to_numpy(frame[name]), expected[name])
        xr.testing.assert_equal(dataset_of(path), expected)
        late = expected.u.sel(time=slice("2020-01-11", None))
        assert mean(path, "u", where="time >= '2020-01-11'") == pytest.approx(late.mean().item())
        by = ss.fit(path, ss.Standard("u", by="station")).params.sort("station")["center"]
        assert list(by) == pytest.approx(expected.u.groupby(expected.station).mean(...).values)
    with Access().open(path, {}) as reading:
        found = reading.source.dimensions("u")
    assert found.names == GRID and found.coordinates[1].to_list() == [500, 850, 1000]


def test_zero_is_data_and_masks_and_fill_values_are_missing(tmp_path):
    counts = (CUBE > 5).astype("i2")
    named = {"zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": list(GRID)}}
    assert mean(in_zarr(tmp_path / "a", counts, **named)) == pytest.approx(counts.mean())
    assert mean(in_zarr(tmp_path / "b", counts, fill_value=1, **named)) == 0
    masked = np.ma.masked_greater((CUBE * 10).astype("i2"), 60)
    for source in (masked, da.from_array(masked, 7, asarray=False), [masked[:9], masked[9:]]):
        assert mean(source) == pytest.approx(masked.mean())


def test_a_numeric_coordinate_is_no_feature_and_other_calendars_are_text(tmp_path):
    data = xr.Dataset({"v": ("n", [1.0, 3, 8])}, {"n": [1, 2, 3]})
    assert ss.fit(data, ss.Standard()).params["column"].to_list() == ["v"]
    data["n"].attrs = {"units": "days since 2001-02-28", "calendar": "360_day"}
    data["v"].attrs = {"units": "days since the last rain"}
    data.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    assert mean(tmp_path / "a.nc", "v", where="n <= '2001-02-30 12'") == 2


@pytest.mark.parametrize(
    ("stored", "attrs", "expected"),
    [
        (np.float32([1, 3, 1e20]), {"missing_value": 1e20}, 2),
        (np.int16([1, 3, -9]), {"missing_value": "-9", "scale_factor": "0.5"}, 1),
        (np.int16([1, 3, 8]), {"_FillValue": np.nan, "add_offset": 1.0}, 5),
        (np.int8([2, -2, -1]), {"_FillValue": np.int8(-1), "_Unsigned": "true"}, 128),
    ],
)
def test_packing_that_is_given_in_another_type(tmp_path, stored, attrs, expected):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=stored.reshape(3, 1, 1)).attrs.update(attrs)
    assert mean(path) == dataset_of(path).x.mean() == expected


def test_floats_that_netcdf_never_wrote_are_missing(tmp_path):
    default = np.float32(9.96921e36)
    with h5py.File(tmp_path / "4.nc", "w") as file:
        file.create_dataset("x", (3, 2), "f4", fillvalue=default)[0] = [1, 3]
    data = xr.Dataset({"x": ("n", np.float32([1, 3, default]))})
    data.to_netcdf(tmp_path / "3.nc", engine="scipy", encoding={"x": {"_FillValue": None}})
    assert mean(tmp_path / "4.nc") == mean(tmp_path / "3.nc") == 2


def test_stacked_dimensions_have_text_for_labels():
    data = weather().u.stack(place=("level", "lat", "lon"))
    params = ss.fit(data, ss.Standard(axis="place")).params
    np.testing.assert_allclose(params["center"], data.mean("time"), rtol=1e-6)


def test_each_file_has_its_own_packing_and_units_of_time(tmp_path):
    parts = [weather("2020"), weather("2021", 2)]
    for n, part in enumerate(parts):
        part["time_bnds"] = ("time", "bnds"), np.c_[part.time, part.time + pd.Timedelta("1D")]
        part.time.attrs["bounds"] = "time_bnds"
        part.time.encoding["units"] = f"days since 199{n}-01-01"
        packing = {"u": PACKED["u"] | {"scale_factor": 0.001 * (n + 1), "_FillValue": -32000 - n}}
        part.to_netcdf(tmp_path / f"{n}.nc", engine="h5netcdf", encoding=packing)
    whole = xr.concat(parts, "time", "minimal")
    np.testing.assert_allclose(values(tmp_path, "u"), whole.u, atol=0.0011)
    np.testing.assert_array_equal(values(tmp_path, "time_bnds"), whole.time_bnds)
    for source in (tmp_path, whole):
        assert "time_bnds" not in ss.fit(source).params["column"]


def test_links_to_other_hdf5_files_are_followed(tmp_path):
    with h5py.File(path := tmp_path / "links.h5", "w") as file:
        file["x"], file["all"] = (h5py.ExternalLink("real.h5", key) for key in ("x", "/"))
    with pytest.raises(ss.DataError, match=r"link into real\.h5"):
        mean(path)
    for array in (CUBE, CUBE + 1):
        in_hdf5(tmp_path / "real.h5", x=array)
        for name in ("x", "all/x"):
            assert mean(path, name, cache=tmp_path / "c") == pytest.approx(array.mean())


def test_a_variable_that_lacks_the_rows_is_refused_with_its_remedy(tmp_path):
    weather().to_zarr(path := tmp_path / "a.zarr")
    for source in (path, weather()):
        with pytest.raises(ss.DataError, match=r"'area' .* not a column.*rows='lat'"):
            mean(source, "area")
        assert mean(ss.arrays(source, rows="lat"), "area") == 2.5
    with pytest.warns(ss.StreamscaleWarning, match="'station' in the data has other rows"):
        ss.scan(weather()[["station"]].assign(height=(GRID[2:], CUBE[0, 0])))


def test_weights_broadcast(tmp_path):
    data = weather()
    data.to_zarr(tmp_path / "a.zarr")
    area = np.broadcast_to(data.area.values[:, None], (4, 5))
    plain = in_hdf5(tmp_path / "a.h5", u=data.u, area=area)
    expected = data.u.weighted(data.area).mean().item()
    for source in (data, data.chunk(time=7), tmp_path / "a.zarr", plain):
        assert mean(source, "u", weight="area") == pytest.approx(expected)
    with pytest.raises(ss.DataError, match="vary along 'level'"):
        mean(data.assign(depth=data.level * 1.0), "rain", weight="depth")


def test_hdf5_groups(tmp_path):
    path = in_hdf5(tmp_path / "a.h5", train__x=CUBE, train__y=["a"] * 30, test__x=CUBE[:9])
    with pytest.warns(ss.StreamscaleWarning, match="'test/x' in .* has other rows"):
        assert ss.scan(path).collect().columns == ["train/x", "train/y"]
    np.testing.assert_array_equal(values(ss.arrays(path, group="test")), CUBE[:9])
    with pytest.raises(ss.DataError, match="the group 'valid'"):
        ss.scan(ss.arrays(path, group="valid"))


@pytest.mark.parametrize(
    ("shape", "chunks"), [((2, 3, 1500, 1500), (1, 1, 500, 700)), ((900, 100, 130), (900, 30, 30))]
)
def test_large_cells_are_tiled_and_no_chunk_is_read_twice(tmp_path, monkeypatch, shape, chunks):
    array = np.random.default_rng(1).integers(0, 200, shape, "u1")
    path, reads = in_zarr(tmp_path / "a.zarr", array, chunks=chunks, compressors=None), Counter()
    get = zarr.storage.LocalStore.get

    def counted(store, key, *others, **options):
        reads[key] += key.startswith("c/")
        return get(store, key, *others, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted)
    others = tuple(n for n in range(array.ndim) if n != 1)
    scaler = ss.fit(path, ss.Standard(axis=1))
    assert max(reads.values()) == 1 and scaler.rows == len(array)
    np.testing.assert_allclose(scaler.params["center"], array.mean(others))
    with Access().open(path, {}) as reading:
        assert all(tile for _, tile in reading.source.tiles(["x"], 1))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak of resident memory.")
def test_the_pages_of_a_map_do_not_pile_up(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f8", (4000, 100, 100)).flush()
    program = """if True:
        import sys, numpy as np, psutil, streamscale as ss
        array = np.load(sys.argv[1], "r")
        ss.fit(array, ss.Standard("x"), threads=1)
        print(sum(x.rss for x in psutil.Process().memory_maps() if x.path.endswith("a.npy")))"""
    resident = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.npy"])
    assert int(resident) < 20e6


def test_plain_files_need_no_extra(tmp_path, monkeypatch):
    store = in_zarr(tmp_path / "a.zarr", CUBE)
    for name in ("zarr", "xarray", "h5py"):
        monkeypatch.setitem(sys.modules, name, None)
    assert mean(saved(tmp_path / "a.npy", CUBE)) == pytest.approx(CUBE.mean())
    with pytest.raises(ImportError, match=r"streamscale\[arrays\]"):
        mean(store)


def test_partition_folders_globs_and_updates(tmp_path):
    for day in (1, 2):
        saved(tmp_path / f"day={day}/a.npy", CUBE * day)
    assert mean(tmp_path, where="day = 2") == pytest.approx(2 * CUBE.mean())
    scaler = ss.fit(tmp_path / "*/*.npy", ss.Standard("x"))
    saved(tmp_path / "day=3/a.npy", CUBE * 3)
    scaler = scaler.update(tmp_path).update(tmp_path)
    assert scaler.rows == 90 and scaler.params["center"].item() == pytest.approx(2 * CUBE.mean())


@outliers
def test_files_that_are_nearly_blank_are_told_apart(tmp_path):
    one, other = np.zeros((2, 100, 50, 50))
    one[41, 7, 7], other[41, 7, 7] = 1, 3
    scaler = ss.fit(saved(tmp_path / "a.npy", one), ss.Standard("x"))
    assert scaler.update(saved(tmp_path / "b.npy", other)).rows == 200


def test_a_store_that_changed_is_never_taken_for_the_old_one(tmp_path):
    lake, cache = tmp_path / "lake", {"cache": tmp_path / "cache"}
    weather().to_zarr(lake / "1.zarr")
    scaler = ss.fit(lake, ss.Standard("u"), **cache)
    weather("2021", 2).to_zarr(lake / "2.zarr")
    assert scaler.update(lake).update(lake).rows == 60
    weather("2020-01-31", 4).to_zarr(lake / "1.zarr", append_dim="time")
    with pytest.raises(ss.DataError, match="has changed since"):
        scaler.update(lake)
    assert mean(lake, "u", **cache) == pytest.approx(weather().u.mean().item() + 2)


@outliers
def test_one_value_corrected_in_place_is_seen(tmp_path):
    array = np.random.default_rng(2).random((100, 50, 50))
    path = in_zarr(tmp_path / "a.zarr", array, chunks=(10, 50, 50), compressors=None)
    scaler = ss.fit(path, ss.Standard("x"), cache=tmp_path / "cache")
    zarr.open(path)[41, 7, 7] = array[41, 7, 7] = 1e6
    assert mean(path, cache=tmp_path / "cache") == pytest.approx(array.mean())
    assert scaler.update(path).params["center"].item() == pytest.approx(array.mean())


def test_an_update_that_forgets_the_rows_is_refused(tmp_path):
    square = xr.Dataset({"u": (("level", "time"), CUBE[:3, :, 0, 0])})
    square.to_zarr(tmp_path / "1.zarr")
    scaler = ss.fit(ss.arrays(tmp_path, rows="time"), ss.Standard(axis="level"))
    (square + 1).to_zarr(tmp_path / "2.zarr")
    with pytest.raises(ss.DataError, match="is 'time', but was 'level' in the fit"):
        scaler.update(tmp_path)


def test_a_virtual_data_set_is_not_cached(tmp_path):
    layout = h5py.VirtualLayout(CUBE.shape, "f4")
    layout[:] = h5py.VirtualSource(in_hdf5(tmp_path / "real.h5", x=CUBE), "x", CUBE.shape)
    with h5py.File(tmp_path / "view.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    for array in (CUBE, CUBE + 1):
        in_hdf5(tmp_path / "real.h5", x=array)
        assert mean(tmp_path / "view.h5", cache=tmp_path / "c") == pytest.approx(array.mean())


def test_arrays_beside_tables_are_not_data(tmp_path):
    pl.DataFrame({"a": [1]}).write_parquet(tmp_path / "a.parquet")
    saved(tmp_path / "b.npy", CUBE)
    in_hdf5(tmp_path / "c.h5", x=CUBE)
    in_zarr(tmp_path / "d.zarr", np.full(4, -1), compressors=None)  # It starts as Arrow does.
    assert ss.scan(tmp_path).collect().rows() == [(1,)]
    with pytest.raises(ss.UsageError, match="all hold tables, or all hold arrays"):
        ss.scan([tmp_path / "a.parquet", tmp_path / "b.npy"])


def test_on_s3(bucket, s3_options, tmp_path):
    url, fs = bucket
    weather().to_zarr(tmp_path / "3.zarr")
    weather().to_zarr(tmp_path / "2.zarr", zarr_format=2)
    weather().to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    saved(tmp_path / "a.npy", weather().u)
    fs.put(str(tmp_path), f"{url}/d", recursive=True)
    remote, expected = {"storage_options": s3_options}, weather().u.mean().item()
    for name, column in [("3.zarr", "u"), ("2.zarr/u", "x"), ("a.nc", "u"), ("*.npy", "x")]:
        assert mean(f"{url}/d/{name}", column, **remote) == pytest.approx(expected)
    for shift in (0, 1):
        weather(shift=shift).to_zarr(tmp_path / "3.zarr", mode="w")
        fs.put(str(tmp_path / "3.zarr/u/c/0/0/0/0"), f"{url}/d/3.zarr/u/c/0/0/0/0")
        found = mean(f"{url}/d/3.zarr", "u", cache=tmp_path / "cache", **remote)
        assert found == pytest.approx(expected + shift)


def test_on_a_cluster(client, tmp_path):
    data, step = weather(), ss.Standard("u", axis="level")
    data.to_zarr(tmp_path / "a.zarr")
    data.to_netcdf(tmp_path / "4.nc", engine="h5netcdf")
    data.to_netcdf(tmp_path / "3.nc", engine="scipy")
    for source in (*tmp_path.iterdir(), data.chunk(time=7)):
        options = {"weight": "area", "where": "station > 0"}
        there = ss.fit(source, step, scheduler=client, **options)
        assert there.params.equals(ss.fit(source, step, **options).params)
    here = os.getpid()
    away = da.zeros((4, 2, 2), chunks=2).map_blocks(lambda x: x + (os.getpid() != here))
    assert mean(away, scheduler=client) == 1


@pytest.mark.parametrize("rows", ["time", "-1"])
def test_the_command_line_takes_the_rows_and_a_group(tmp_path, rows):
    file, data = tmp_path / "scaler.ss", weather()[["u"]].transpose(..., "time")
    source = [str(tmp_path / "lake"), "--rows", rows, "--group", "train"]
    data.to_zarr(tmp_path / "lake/1.zarr", group="train")
    assert main(["fit", *source, "--standard", "u", "--axis", "level", "-o", str(file)]) == 0
    (data + 2).to_zarr(tmp_path / "lake/2.zarr", group="train")
    assert main(["update", str(file), *source]) == 0
    scaler, expected = ss.load(file), data.u.mean(["time", "lat", "lon"]) + 1
    assert scaler.rows == 60
    np.testing.assert_allclose(scaler.params["center"], expected, rtol=1e-6)


def cut_short(path):
    os.truncate(path, path.stat().st_size - 99)
    return path


def two(folder, one, other):
    for name, data in [("1.nc", one), ("2.nc", other)]:
        data.to_netcdf(folder / name, engine="scipy")
    return folder


def pickled(path):
    zarr.create_array(path, shape=(3,), dtype="f8", zarr_format=2, compressors=numcodecs.Pickle())
    return path


OTHER_LEVELS = weather().assign_coords(level=[1, 2, 3])
FAULTS = [
    ("never unpickled", lambda p: saved(p / "a.npy", CUBE.astype(object))),
    ("Python objects", lambda p: CUBE.astype(object)),
    ("pickle codec", lambda p: pickled(p / "a.zarr")),
    (r"empty: its shape is \(30, 0, 4, 5\)", lambda p: CUBE[:, :0]),
    ("complex", lambda p: CUBE.astype(complex)),
    ("truncated", lambda p: cut_short(saved(p / "a.npy", CUBE))),
    ("truncated", lambda p: cut_short(in_hdf5(p / "a.h5", x=CUBE))),
    ("truncated", lambda p: cut_short(two(p, weather(), weather()) / "1.nc")),
    (
        "Cannot read .*a.zarr",
        lambda p: cut_short(in_zarr(p / "a.zarr", CUBE) / "c/0/0/0/0").parents[4],
    ),
    ("zip archive", lambda p: np.savez(p / "a.npz", CUBE) or p / "a.npz"),
    (r"\(5,\) and \(4,\)", lambda p: [saved(p / f"{n}.npy", CUBE[:, 0, 0, :n]) for n in (5, 4)]),
    ("coordinates of 'level'", lambda p: two(p, weather(), OTHER_LEVELS)),
    ("coordinates of 'u' differ", lambda p: iter([weather(), OTHER_LEVELS])),
    (r"\(3, 4, 5\) in batch 1 but \(2, 4, 5\)", lambda p: [CUBE, CUBE[:, :2]]),
    ("no dimension 'day'", lambda p: ss.arrays(weather(), rows="day")),
    ("out of range", lambda p: ss.arrays(CUBE, rows=4)),
    ("compute_chunk_sizes", lambda p: (x := da.from_array(CUBE))[x[:, 0, 0, 0] > 5]),
]


@pytest.mark.parametrize(("cause", "make"), FAULTS)
def test_an_error_names_the_cause(tmp_path, cause, make):
    with pytest.raises(ss.StreamscaleError, match=cause):
        ss.scan(make(tmp_path)).collect()
