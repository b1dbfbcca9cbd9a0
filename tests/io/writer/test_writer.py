import os
import shutil
import signal
import subprocess
import sys
import time

import dask.dataframe as dd
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.support import contents, files_in, fit, put, read, sample, set_tuning

STEPS = [ss.Standard("x"), ss.OneHot("city")]
SCALER = ss.fit(sample(), STEPS)
PARTS = [f"day=0{day}/part.parquet" for day in range(4)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_complete(out, lake, scaler=SCALER):
    assert (out / "_SUCCESS").read_bytes() == b""
    assert pl.read_parquet(out).equals(scaler.transform(lake).collect())
    assert not list(out.parent.rglob("*.streamscale-tmp"))


def test_folders_order_and_other_columns_are_kept(lake, out):
    written = SCALER.write(lake, out)
    assert (written.files, written.skipped, written.rows) == (4, 0, 2000)
    assert files_in(out) == ["_SUCCESS", *PARTS]
    assert pl.read_parquet(out).equals(SCALER.transform(pl.read_parquet(lake)))


@pytest.mark.parametrize(
    "extra", [None, "day=7/hour=1/deep.parquet", "loose.parquet", "holds its key.parquet"]
)
def test_a_ragged_lake_comes_out_with_one_schema_that_every_reader_opens(tmp_path, out, extra):
    root = tmp_path / "lake"
    put(
        root / "day=1/a.parquet",
        {"id": pa.array([1], pa.int8()), "x": [1], "city": pa.nulls(1), "day": [1]},
    )
    put(
        root / "day=2/a.parquet",
        {"city": pa.array(["Oslo"]).dictionary_encode(), "x": [2.5], "id": [2], "new": ["n"]},
    )
    put(root / "day=3/empty.parquet", sample(0).select("id", "x", "city").cast({"city": pl.String}))
    if extra:
        put(
            root / extra,
            {"id": [3], "x": [3.0], "city": ["Lima"]} | ({"day": [9]} if "key" in extra else {}),
        )
    fit(root, STEPS).write(root, out)
    assert len({pq.read_schema(path).remove_metadata() for path in out.rglob("*.parquet")}) == 1
    days = read(root).sort("id")["day"].to_list()
    readings = [
        pl.read_parquet(out),
        pl.DataFrame(pq.read_table(out)),
        duckdb.sql(f"FROM '{out}/**/*.parquet'").pl(),
    ]
    for frame in readings:
        assert frame.sort("id")["day"].cast(pl.Int64).to_list() == days
    assert sorted(dd.read_parquet(out, columns=["id"]).compute(scheduler="sync")["id"]) == list(
        range(1, len(days) + 1)
    )


@pytest.mark.parametrize("group", [100, 5000])
def test_a_large_file_becomes_several_in_order(tmp_path, out, monkeypatch, group):
    set_tuning(monkeypatch, file_cells=4000, held_cells=1500)
    path = put(tmp_path / "big.parquet", sample(), row_group_size=group)
    assert SCALER.write(path, out).files > 3
    assert_complete(out, path)
    (out / "big.00002.parquet").unlink()
    assert SCALER.write(path, out, mode="resume").files == 1
    assert_complete(out, path)


def test_added_numbers_count_towards_the_size_of_a_batch(out, tmp_path, monkeypatch):
    set_tuning(monkeypatch, batch_cells=10_000)
    path = put(tmp_path / "a.parquet", pl.DataFrame({"x": np.arange(2000.0)}))
    ss.fit(path, ss.Piecewise("x", n_knots=21)).write(path, out)
    group = pq.read_metadata(out / "a.parquet").row_group(0)
    assert group.num_columns == 20
    assert group.num_rows * group.num_columns <= 10_000


def test_text_that_passes_through_as_codes_is_still_text(tmp_path, out):
    root, frame = (
        tmp_path / "lake",
        sample(60_000).with_columns(pl.col("city").replace("Pune", None)),
    )
    put(root / "a.parquet", frame, row_group_size=25_000)
    put(root / "b.parquet", frame[:9], use_dictionary=False)
    put(root / "c.parquet", frame[:9].drop("city"))
    frame[:9].write_ipc(root / "d.arrow")
    counted = ss.fit(root, ss.Ordinal(), where="x > -999")
    assert counted.params.equals(ss.fit(read(root), ss.Ordinal()).params)
    scaler = ss.fit(root, ss.Standard("x"))
    scaler.write(root, out)
    assert {pq.read_schema(path).field("city").type for path in out.glob("*.parquet")} == {
        pa.large_string()
    }
    assert_complete(out, root, scaler)


def test_encodings_suit_the_values_and_every_reader_agrees(tmp_path, out):
    random, rows = np.random.default_rng(0), 70_000
    few, noise = random.integers(0, 3, rows), random.normal(size=rows)
    wild = random.integers(-(2**63), 2**63, rows)
    columns = {
        "id": (np.arange(rows), "DELTA_BINARY_PACKED"),
        "wild": (np.where(np.arange(rows) < 3000, np.arange(rows), wild), "DELTA_BINARY_PACKED"),
        "time": (pa.array(few.cumsum(), pa.timestamp("us")), "DELTA_BINARY_PACKED"),
        "x": (noise, "PLAIN"),
        "sparse": (noise * (few == 0), "PLAIN"),
        "note": (pa.array(noise.astype(str), pa.string_view()), "PLAIN"),
        "few": (few, "RLE_DICTIONARY"),
        "kind": (pa.array(few.astype(str), pa.string_view()), "RLE_DICTIONARY"),
        "ramp": (np.clip(noise, 0.1, 0.2), "PLAIN"),
        "means": (few / 3, "RLE_DICTIONARY"),
        "rare": (pa.array((noise > 2).astype("u1"), mask=noise < -2), "PLAIN"),
        "levels": (few.astype("u1"), "RLE_DICTIONARY"),
    }
    table = pa.table({name: values for name, (values, _) in columns.items()})
    path = put(tmp_path / "a.parquet", table, row_group_size=40_000)
    fit(pl.DataFrame({"x": [1.0]}), ss.MaxAbs()).write(path, out)
    group = pq.read_metadata(out / "a.parquet").row_group(0)
    for number, (_, encoding) in enumerate(columns.values()):
        assert set(group.column(number).encodings) - {"RLE"} in ({encoding}, {encoding, "PLAIN"})
    assert group.column(7).total_uncompressed_size < rows / 3  # Two bits a code, throughout.
    assert pq.read_table(out).equals(table)
    assert pl.read_parquet(out).equals(pl.DataFrame(table))
    assert duckdb.sql(f"FROM '{out}/a.parquet'").pl().equals(pl.DataFrame(table))


@pytest.mark.parametrize("compression", ["zstd", "snappy", "none"])
@pytest.mark.parametrize("rows", [2_000, 50_000])
def test_indicators_take_few_bits_with_any_codec(out, compression, rows):
    data = pl.DataFrame({"kind": np.random.default_rng(0).integers(0, 40, rows).astype(str)})
    scaler = fit(data, ss.OneHot())
    scaler.write(data, out, compression=compression)
    [path] = out.glob("*.parquet")
    group = pq.read_metadata(path).row_group(0)
    assert sum(group.column(n).total_compressed_size for n in range(40)) < 40 * rows / 5
    assert pl.read_parquet(path).equals(scaler.transform(data))


def test_only_noise_is_compressed_lightly(tmp_path):
    random, rows = np.random.default_rng(0), 20_000
    noise = pa.array(random.normal(size=rows), mask=random.random(rows) < 0.5)
    empty = pa.nulls(rows, pa.float64())
    table = pa.table({"x.y": noise, "short": random.integers(0, 2**24, rows), "empty": empty})
    scaler, sizes = fit(pl.DataFrame({"x.y": [1.0]}), ss.MaxAbs()), {}
    for compression in ("zstd", "zstd:2"):
        scaler.write(table[3:], out := tmp_path / compression[-1], compression=compression)
        assert pq.read_table(out).equals(table[3:])
        group = pq.read_metadata(next(out.glob("*.parquet"))).row_group(0)
        assert group.column(0).compression == "ZSTD"
        sizes[compression] = np.array([group.column(n).total_compressed_size for n in (0, 1)])
    of_noise, of_short = sizes["zstd"] / sizes["zstd:2"]
    assert 1.02 < of_noise < 8 / 7
    assert of_short < 1.1


def test_a_batch_with_fewer_rows_than_its_dictionary_has_words(out):
    words = pa.array([f"word {number}" for number in range(50)])
    coded = pa.DictionaryArray.from_arrays(pa.array([49, None, 0, 7, None], pa.int8()), words)
    scaler = fit(pl.DataFrame({"w": words}), ss.Hash("w", n_buckets=1000))
    plain = pl.DataFrame({"w": ["word 49", None, "word 0", "word 7", None]})
    scaler.write(pa.table({"w": coded}), out)
    assert pl.read_parquet(out).equals(scaler.transform(plain))


def test_where_columns_inverse_and_compression(lake, out, tmp_path):
    SCALER.write(lake, out, where="day > 1 AND n = 2", columns=["city", "id"], compression="gzip:3")
    expected = (
        SCALER.transform(lake)
        .filter(pl.col("day") > 1, n=2)
        .select("id", "^city.*$", "day")
        .collect()
    )
    assert pl.read_parquet(out).equals(expected)
    assert pq.read_metadata(out / PARTS[2]).row_group(0).column(0).compression == "GZIP"
    SCALER.write(out, tmp_path / "back", inverse=True, columns=["id", "city"])
    assert (
        pl.read_parquet(tmp_path / "back")
        .drop("day")
        .equals(sample().select("id", "city")[expected["id"]])
    )


@pytest.mark.parametrize("source", ["lake", "frame"])
def test_no_rows_still_makes_a_lake_with_a_schema(lake, out, source):
    SCALER.write(
        lake if source == "lake" else sample().clear(),
        out,
        where="day > 99" if source == "lake" else None,
    )
    assert (
        pl.read_parquet(out).drop("day", strict=False).schema == SCALER.transform(sample()).schema
    )


def test_partition_keys_can_be_groups_or_one_hot_but_not_hidden(lake, out):
    scaler = ss.fit(lake, [ss.Standard("x", by="day"), ss.OneHot("day")])
    scaler.write(lake, out)
    assert pl.read_parquet(out).drop("day").equals(scaler.transform(lake).collect())
    with pytest.raises(ss.DataError, match="hidden by the partition folders"):
        ss.fit(lake, ss.Standard("day")).write(lake, out, mode="overwrite")


def test_unknown_categories_warn_when_notable(out):
    frame = sample().with_columns(
        pl.when(pl.col("id") < 100).then(pl.lit("oslo")).otherwise("city").alias("city")
    )
    with pytest.warns(ss.StreamscaleWarning, match=r"5\.0% of the values in 'city'"):
        SCALER.write(frame, out)
    SCALER.write(frame[99:], out, mode="overwrite")


def test_refusals_change_nothing(lake, out, tmp_path):
    SCALER.write(lake, out)
    (tmp_path / "link").symlink_to(lake)
    put(tmp_path / "theirs/a.parquet", {"x": [1]})
    before = contents(tmp_path)
    cases = [
        (lake, out, {}, "already exists"),
        (lake, lake / PARTS[0], {"mode": "overwrite"}, "inside the source"),
        (lake, lake, {"mode": "overwrite"}, "is, holds or lies inside"),
        (lake, tmp_path, {"mode": "overwrite"}, "is, holds or lies inside"),
        (lake, tmp_path / "link/sub", {}, "is, holds or lies inside"),
        (f"{lake}/**/*.parquet", lake / "sub", {}, "inside the source"),
        (f"{tmp_path}/o*/*/*.parquet", out, {"mode": "overwrite", "inverse": True}, "source"),
        (lake, tmp_path / "theirs", {"mode": "overwrite"}, "did not write"),
        (lake, tmp_path / "theirs", {"mode": "resume"}, "did not write"),
        (lake, tmp_path / "theirs/a.parquet", {"mode": "overwrite"}, "is a file"),
        (lake, out, {"mode": "resume", "where": "n > 1"}, "other options"),
        (lake, out, {"mode": "resume", "compression": "snappy"}, "other options"),
        (lake / "day=01", out, {"mode": "resume"}, "not in this source"),
        (lake, tmp_path / "new", {"mode": "append"}, "not known"),
        (lake, tmp_path / "new", {"compression": "zsdt"}, "Did you mean 'zstd'"),
        (lake, tmp_path / "new", {"columns": ["idd"]}, "Did you mean 'id'"),
        (sample().drop("x"), tmp_path / "new", {}, "no column 'x'"),
    ]
    for source, dest, options, message in cases:
        with pytest.raises(ss.StreamscaleError, match=message):
            SCALER.write(source, dest, **options)
    with pytest.raises(ss.WriteError, match="another scaler"):
        ss.fit(sample(seed=1), STEPS).write(lake, out, mode="resume")
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_resume_follows_the_source(lake, out, tmp_path):
    SCALER.write(lake, out)
    SCALER.save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    assert scaler.write(lake, out, mode="resume").files == 0
    put(lake / PARTS[1], sample(30, seed=1))
    put(lake / "day=09/part.parquet", sample(20, seed=2))
    shutil.rmtree(lake / "day=00")
    written = scaler.write(lake, out, mode="resume")
    assert (written.files, written.skipped, written.rows) == (2, 2, 50)
    assert_complete(out, lake)
    put(lake / "day=10/part.parquet", sample(5).with_columns(added=1))
    assert scaler.write(lake, out, mode="resume").files == 5
    assert_complete(out, lake)


def test_a_stream_can_only_start_an_unfinished_write_again(out):
    SCALER.write(sample(), out)
    with pytest.raises(ss.WriteError, match="not in this source"):
        SCALER.write(sample(9), out, mode="resume")
    (out / "_SUCCESS").unlink()
    assert SCALER.write(sample(), out, mode="resume").rows == len(pl.read_parquet(out)) == 2000


def test_overwrite_keeps_the_old_until_the_new_is_whole(lake, out):
    SCALER.write(lake, out)
    before = contents(out)
    strict = ss.fit(sample(), ss.OneHot("city", unknown="error"))
    put(lake / "day=08/part.parquet", sample(5).with_columns(city=pl.lit("Rome")))
    with pytest.raises(ss.DataError, match="Rome"):
        strict.write(lake, out, mode="overwrite")
    assert contents(out) == before and sorted(os.listdir(out.parent)) == ["lake", "out"]
    strict.write(lake, out, mode="overwrite", where="day = 2")
    assert sorted(os.listdir(out)) == ["_SUCCESS", "day=02"]


# Writes with one thread, and stalls halfway through the third file, for the test to end it there.
STALLING = """
import signal, sys, time, pathlib, pyarrow.parquet as pq
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
from streamscale.cli import main
write, calls = pq.ParquetWriter.write_table, []
inputs = len(list(pathlib.Path().rglob("*.parquet")))
def stall(*arguments):
    write(*arguments)
    calls.append(1)
    if len(calls) == 3:
        while len(list(pathlib.Path().rglob("*.parquet"))) < inputs + 2:  # They are being synced.
            time.sleep(0.01)
        pathlib.Path("stalled").touch()
        time.sleep(2)
pq.ParquetWriter.write_table = stall
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_real_kill_loses_and_doubles_nothing(lake, out, tmp_path, ending, flags):
    SCALER.save(tmp_path / "saved")
    if flags:
        SCALER.write(sample(7), out)
    before = contents(out)
    command = [
        sys.executable,
        "-c",
        STALLING,
        "transform",
        "saved",
        "lake",
        "-o",
        "out",
        "--threads",
        "1",
        *flags,
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "stalled").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(ending)
        errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors) == (
        130 if ending == signal.SIGINT else -9,
        False,
    )

    if flags:
        assert contents(out) == before
        SCALER.write(lake, out, mode="overwrite")
    else:
        visible = [name for name in files_in(out) if not name.rpartition("/")[2].startswith(".")]
        assert visible in (PARTS[:2], PARTS[:3])
        assert all(pq.read_metadata(out / name).num_rows == 500 for name in visible)
        assert SCALER.write(lake, out, mode="resume").skipped == len(visible)
    assert_complete(out, lake)


def test_a_full_disk_leaves_only_whole_files(lake, out, tmp_path):
    """A limit on the size of files makes `write` fail in the kernel, as a full disk does."""
    SCALER.save(tmp_path / "saved")
    put(lake / PARTS[3], sample(20_000))
    limited = (
        "import resource, sys; from streamscale.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (99_000, 99_000)); sys.exit(main())"
    )
    result = subprocess.run(
        [sys.executable, "-c", limited, "transform", "saved", "lake", "-o", "out"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "day=03/part.parquet" in result.stderr and "--resume" in result.stderr
    assert files_in(out) == PARTS[:3]
    SCALER.write(lake, out, mode="resume")
    assert_complete(out, lake)
