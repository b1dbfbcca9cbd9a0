"""Text that a write looks up by way of its file's dictionaries, against plain Python."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.support import quietly, set_tuning

ROWS = 150_000  # So that the file is large enough to have its text measured.


def visits(seed, words):
    random = np.random.default_rng(seed)
    numbers = random.integers(0, words, ROWS).tolist()
    page = [None if n == 0 else f"/a/long/path/é{n}" if n % 2 else str(n) for n in numbers]
    return pl.DataFrame({"page": page, "noise": random.random(ROWS)})


def put(frame, path):
    """A batch then spans row groups, each with a dictionary of its own."""
    pq.write_table(frame.to_arrow(), path, row_group_size=40_000)
    return path


def codes(fitted, pages):
    known = {page: code for code, page in enumerate(sorted(set(fitted) - {None}))}
    return [None if page is None else known.get(page, -1) for page in pages]


@pytest.mark.parametrize("words", [200, 3000, 60_000])
def test_a_write_gives_each_word_its_code(tmp_path, words):
    old, new = visits(0, words - 1), visits(1, words)
    old = pl.concat([old, new.filter(pl.col("page") != f"/a/long/path/é{words - 1}")])
    ss.fit(old, ss.Ordinal("page")).write(put(new, tmp_path / "a.parquet"), tmp_path / "out")
    expected = codes(old["page"], new["page"])
    assert {-1, None} < set(expected)
    assert pl.read_parquet(tmp_path / "out")["page"].to_list() == expected
    assert pq.read_table(tmp_path / "out")["page"].to_pylist() == expected


@pytest.mark.parametrize("whole_rows", [0, ROWS])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_large_dictionary_that_grows_from_batch_to_batch(
    tmp_path, monkeypatch, whole_rows, is_alone
):
    set_tuning(monkeypatch, batch_rows=7_000, whole_code_rows=whole_rows)
    random = np.random.default_rng(2)
    letters = [None, *map(chr, range(0x100, 0x700))]
    places = (random.random(ROWS) * np.linspace(1, len(letters), ROWS)).astype(int)
    frame = visits(0, 9).with_columns(page=pl.Series(letters)[places])
    options = {"row_group_size": 70_000, "dictionary_pagesize_limit": 3000}
    pq.write_table(frame.to_arrow(), file := tmp_path / "a.parquet", **options)
    scaler = ss.fit(old := frame.head(ROWS - 5000), ss.Ordinal("page"))
    quietly(scaler.write, file, tmp_path / "out", columns=["page"] if is_alone else None)
    written = pl.read_parquet(tmp_path / "out")
    assert written["page"].to_list() == codes(old["page"], frame["page"])
    assert is_alone or written["noise"].equals(frame["noise"])


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
@pytest.mark.parametrize("step", [ss.Ordinal("page"), ss.Standard("noise")], ids=repr)
def test_text_that_is_stored_as_differences(tmp_path, encoding, step):
    frame = visits(0, 9).with_columns(pl.col("page").str.tail(1))
    options = {"use_dictionary": False, "column_encoding": {"page": encoding}}
    pq.write_table(frame.to_arrow(), file := tmp_path / "a.parquet", **options)
    ss.fit(file, step).write(file, tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").equals(ss.fit(frame, step).transform(frame))


def test_other_steps_still_see_the_text(tmp_path):
    frame = visits(0, 50)
    steps = [
        ss.Derive(copy="page", size="length(page)"),
        ss.OneHot("page"),
        ss.Hash("copy", n_buckets=9),
    ]
    scaler = ss.fit(frame, steps)
    scaler.write(put(frame, tmp_path / "a.parquet"), tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").equals(scaler.transform(frame))


@pytest.mark.filterwarnings("ignore::streamscale.StreamscaleWarning")
def test_files_that_lack_the_column_or_store_it_otherwise(tmp_path):
    frame = visits(0, 50)
    (lake := tmp_path / "lake").mkdir()
    put(frame, lake / "a.parquet")
    put(frame.drop("page"), lake / "b.parquet")
    put(frame.with_columns(page=pl.lit(None, pl.String)), lake / "c.parquet")
    pq.write_table(frame.head(9).to_arrow(), lake / "d.parquet", use_dictionary=False)
    ss.fit(frame, ss.Ordinal("page")).write(lake, tmp_path / "out")
    pages = [*frame["page"], *[None] * (2 * ROWS), *frame["page"][:9]]
    assert pl.read_parquet(tmp_path / "out")["page"].to_list() == codes(frame["page"], pages)


@pytest.mark.parametrize("kind", ["int8", "uint8", "uint64"])
def test_codes_of_any_integer_type(tmp_path, kind):
    chunks = [pa.DictionaryArray.from_arrays(pa.array([1, None, 0], kind), ["b", w]) for w in "ac"]
    table = pa.table({"page": pa.chunked_array(chunks)})
    ss.fit(table, ss.Ordinal()).write(table, tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out")["page"].to_list() == [0, None, 1, 2, None, 1]


def test_only_a_word_that_a_row_holds_is_refused(tmp_path):
    scaler = ss.fit(pl.DataFrame({"page": ["a", "b"]}), ss.Ordinal(unknown="error"))
    levels = ["new", "b", "a"]
    scaler.write(pd.DataFrame({"page": pd.Categorical(["a", "b"] * 9, levels)}), tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out")["page"].to_list() == [0, 1] * 9
    with pytest.raises(ss.DataError, match="holds 'new'"):
        scaler.write(pd.DataFrame({"page": pd.Categorical(levels[::-1] * 9)}), tmp_path / "more")


@pytest.mark.parametrize("kind", ["enum", "categorical"])
def test_a_categorical_frame_gives_the_same_codes(kind):
    old, new = visits(0, 256), visits(1, 257)
    levels = new["page"].drop_nulls().unique(maintain_order=True)
    dtype = pl.Enum(levels) if kind == "enum" else pl.Categorical(pl.Categories.random())
    found = ss.fit(old, ss.Ordinal("page")).transform(new.cast({"page": dtype}))
    assert found["page"].to_list() == codes(old["page"], new["page"])


def test_the_logarithms_of_counts_have_the_bits_of_the_c_library(tmp_path):
    odd = [0.5, -2.5, 2**15 - 0.5, 1e300, math.inf, -0.0, math.nan]
    values = [*map(float, range(2**15 + 2000)), *map(float, range(-900, 0)), *odd]
    ss.fit(pl.DataFrame({"x": [1.0]}), ss.Log()).write(pl.DataFrame({"x": values}), tmp_path / "o")
    expected = [math.copysign(math.log1p(abs(x)), x) for x in values]
    assert list(map(repr, pl.read_parquet(tmp_path / "o")["x"])) == list(map(repr, expected))
