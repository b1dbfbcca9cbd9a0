"""Batches are sized by what values take in memory, however small their file."""

import subprocess
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.base.storage import Location
from streamscale.io.parquet import chunks
from streamscale.io.parquet.chunks import LONG_BYTES, Repeats
from streamscale.io.source import recut
from tests.support import PASS_THROUGH, put, set_tuning

ROWS = 4000
SHAPES = {
    "text": lambda words: words,
    "late": lambda words: pl.concat([words.clear(ROWS // 2), words.head(ROWS // 2)]),
    "category": lambda words: words.cast(pl.Categorical),
    "bytes": lambda words: words.cast(pl.Binary),
    "struct": lambda words: words.to_frame().to_struct("word"),
    "list": lambda words: words.reshape((-1, 1)).arr.to_list(),
}


def repeated(length):
    words = pl.Series("word", [f"{number:02d}".ljust(length, "x") for number in range(20)])
    return words[np.random.default_rng(0).integers(20, size=ROWS)]


def longest_group(path):
    metadata = pq.read_metadata(path)
    return max(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))


@pytest.fixture(autouse=True)
def batches_of_a_megabyte(monkeypatch):
    set_tuning(monkeypatch, batch_cells=125_000)


@pytest.mark.parametrize("writer", ["pyarrow", "polars"])
@pytest.mark.parametrize("shape", SHAPES)
def test_long_repeated_values_come_in_short_batches(tmp_path, shape, writer):
    frame, path = SHAPES[shape](repeated(5000)).to_frame(), tmp_path / "a.parquet"
    if writer == "polars":
        frame.write_parquet(path)
    else:
        put(path, frame)
    PASS_THROUGH.write(path, tmp_path / "out")
    assert longest_group(tmp_path / "out/a.parquet") * 5000 <= 2_000_000
    assert pl.read_parquet(tmp_path / "out").rows() == frame.rows()


def test_so_do_those_that_are_encoded(tmp_path):
    path = put(tmp_path / "a.parquet", (words := repeated(5000)).to_frame())
    ss.fit(path, ss.Ordinal("word")).write(path, tmp_path / "out")
    assert longest_group(tmp_path / "out/a.parquet") <= 200
    assert pl.read_parquet(tmp_path / "out")["word"].equals(words.str.head(2).cast(pl.Int32))


def test_long_text_in_a_later_row_group_alone(tmp_path):
    words = pl.concat([repeated(2), pl.Series([f"{number:05000}" for number in range(ROWS)])])
    path = put(tmp_path / "a.parquet", words.to_frame(), row_group_size=ROWS, compression="none")
    PASS_THROUGH.write(path, tmp_path / "out")
    assert longest_group(tmp_path / "out/a.parquet") <= 200
    assert pl.read_parquet(tmp_path / "out")["word"].equals(words)


def test_distinct_long_values_are_not_read_through_to_measure_them(tmp_path, monkeypatch):
    path = put(tmp_path / "a.parquet", {"word": [f"{number:05000}" for number in range(ROWS)]})
    sizes, lengths = [], chunks._lengths
    monkeypatch.setattr(
        chunks, "_lengths", lambda words: sizes.append(len(words)) or lengths(words)
    )
    PASS_THROUGH.write(path, tmp_path / "out")
    assert 0 < max(sizes) < ROWS / 2


@pytest.mark.parametrize("outlier", ["", "z" * 5000])
def test_ordinary_text_is_cut_as_ever(tmp_path, outlier):
    words = pa.array([outlier, *repeated(100)])
    PASS_THROUGH.write(put(tmp_path / "a.parquet", {"word": words}), tmp_path / "out")
    assert longest_group(tmp_path / "out/a.parquet") == ROWS + 1


def between_short_ones(rows=ROWS):
    return pl.Series("word", ["a", "z", *["m" * 5000] * (rows - 2)]).to_frame()


def in_a_later_group(path):
    """The first row group has the larger dictionary."""
    short = pl.DataFrame({"word": [f"{number:08}" for number in range(ROWS)]})
    put(path / "a.parquet", pl.concat([short, between_short_ones()]), row_group_size=ROWS)


def in_small_files(path):
    for number in range(200):
        put(path / f"{number:03}.parquet", between_short_ones(20))


def as_prefixes(path):
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    put(path / "a.parquet", between_short_ones(), **options)


LAYOUTS = {
    "pyarrow": lambda path: put(path / "a.parquet", between_short_ones()),
    "uncompressed": lambda path: put(path / "a.parquet", between_short_ones(), compression="none"),
    "polars": lambda path: between_short_ones().write_parquet(path / "a.parquet", mkdir=True),
    "Delta": lambda path: between_short_ones().write_delta(path),
    "later group": in_a_later_group,
    "small files": in_small_files,
    "prefixes": as_prefixes,
}


@pytest.mark.parametrize("job", ["fit", "write", "batches"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_long_value_between_short_ones_comes_in_short_batches(layout, job, tmp_path, monkeypatch):
    set_tuning(monkeypatch, piece_cells=62_500, dealt_cells=125_000, held_cells=125_000)
    LAYOUTS[layout](lake := tmp_path / "lake")
    lengths = []

    def watched(tables, rows):
        for chunk in recut(tables, rows):
            lengths.append(len(chunk))
            yield chunk

    monkeypatch.setattr("streamscale.io.lake.lake.recut", watched)
    if job == "fit":
        ss.fit(lake, ss.Ordinal("word"))
    elif job == "write":
        PASS_THROUGH.write(lake, tmp_path / "out")
    else:
        list(PASS_THROUGH.batches(lake, 10, shuffle=True))
    assert sum(lengths) >= ROWS
    assert max(lengths) * 5000 <= 2_000_000


def test_text_that_no_job_reads_is_not_measured(tmp_path, monkeypatch):
    path = put(tmp_path / "a.parquet", between_short_ones().with_columns(x=np.arange(ROWS)))
    monkeypatch.setattr(chunks, "_measure", None)
    scaler = ss.fit(path, ss.Standard("x"))
    assert sum(map(len, scaler.batches(path, 100, shuffle=True, format="numpy"))) == ROWS


SHUFFLING = """
import sys, streamscale as ss

scaler = ss.fit(sys.argv[1], ss.Standard("x"))
rows = sum(map(len, scaler.batches(sys.argv[1], 1024, shuffle=True, memory="500MB")))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(rows, peak.split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_shuffled_batches_of_such_a_value_keep_to_the_budget(tmp_path):
    codes = np.r_[0, 2, np.ones(199_998)].astype("i4")
    words = pa.DictionaryArray.from_arrays(codes, ["a", "m" * 3000, "z"])
    table = pa.table({"word": words, "x": np.arange(len(codes)) % 7})
    pq.write_table(table, path := tmp_path / "a.parquet", store_schema=False)
    rows, kilobytes = map(
        int, subprocess.check_output([sys.executable, "-c", SHUFFLING, path]).split()
    )
    assert rows == len(codes)
    assert kilobytes * 1024 < 500e6


def test_each_of_many_such_columns_is_measured(tmp_path):
    frame = pl.DataFrame({f"c{n}": ["a", "z", *["m" * 1000 * n] * 998] for n in range(1, 13)})
    path = put(tmp_path / "a.parquet", frame)
    found = chunks.Repeats.of(Location(str(path)), pq.ParquetFile(path), is_tiny=False)
    assert [found.bytes_a_row(name) for name in frame.columns] == [998 * n for n in range(1, 13)]


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4"])
@pytest.mark.parametrize("length", [20, 256, 5000])
def test_a_long_word_is_found_among_many_short_ones(compression, length, tmp_path):
    words = [f"w{n}" for n in range(3000)]
    texts = pl.Series([*words[:1500], "m" * length, *words[1500:]]).gather(
        np.concatenate([np.arange(3001), np.full(200_000, 1500)])
    )
    path = put(tmp_path / "a.parquet", pl.DataFrame({"t": texts}), compression=compression)
    repeats = Repeats.of(Location.of(path), pq.ParquetFile(path), is_tiny=False)
    assert repeats.bytes_a_row("t") == (length if length >= LONG_BYTES else 0)
