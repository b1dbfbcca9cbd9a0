"""Batches are sized by what values take in memory, however small their file."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.sources import repeats
from tests.support import PASS_THROUGH, put, set_budget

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
    set_budget(monkeypatch, batch_cells=125_000)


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
    sizes, lengths = [], repeats._lengths
    monkeypatch.setattr(
        repeats, "_lengths", lambda words: sizes.append(len(words)) or lengths(words)
    )
    PASS_THROUGH.write(path, tmp_path / "out")
    assert 0 < max(sizes) < ROWS / 2


@pytest.mark.parametrize("outlier", ["", "z" * 5000])
def test_ordinary_text_is_cut_as_ever(tmp_path, outlier):
    words = pa.array([outlier, *repeated(100)])
    PASS_THROUGH.write(put(tmp_path / "a.parquet", {"word": words}), tmp_path / "out")
    assert longest_group(tmp_path / "out/a.parquet") == ROWS + 1
