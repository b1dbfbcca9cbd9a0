"""A footer that is known by its likeness to another says just what PyArrow would have said."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.base.storage import Location
from streamscale.io.lake.files import Entry
from streamscale.io.parquet import read

WRITERS = {
    "pyarrow": pq.write_table,
    "polars": lambda table, path: pl.DataFrame(table).write_parquet(path),
    "duckdb": lambda table, path: duckdb.connect().from_arrow(table).write_parquet(str(path)),
}


def inspected(path):
    entry = Entry(Location.of(path), path.name, path.stat().st_size, "parquet")
    return vars(read.Parquet().inspect(entry))


def parsed(path):
    read._LATEST.template = None
    return inspected(path)


def table_of(rows, name="x", dtype="f8"):
    return pa.table({name: np.arange(rows).astype(dtype), "s": pa.repeat("a", rows)})


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_like_files_are_parsed_once(write, tmp_path, monkeypatch):
    paths = [tmp_path / f"{rows}.parquet" for rows in (100, 1, 63, 64, 127, 128, 1000)]
    for path in paths:
        write(table_of(int(path.stem)), path)
    expected = list(map(parsed, paths))
    monkeypatch.setattr(pq, "ParquetFile", None)
    assert list(map(inspected, paths)) == expected


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (table_of(100, dtype="f4"), {}),
        (table_of(100, dtype="f4"), {"store_schema": False}),
        (table_of(100, name="y"), {}),
        (table_of(100), {"row_group_size": 50}),
        (table_of(0), {}),
        (table_of(100).replace_schema_metadata({"streamscale": '{"int32_keys": ["k"]}'}), {}),
        (table_of(5000).set_column(1, "s", pa.repeat("long" * 2500, 5000)), {}),
        (table_of(200_000), {}),
    ],
)
def test_a_file_that_differs_is_not_taken_for_its_neighbour(table, options, tmp_path):
    first, second = tmp_path / "a.parquet", tmp_path / "b.parquet"
    pq.write_table(table_of(100), first, store_schema=options.get("store_schema", True))
    pq.write_table(table, second, **options)
    expected = parsed(second)
    assert parsed(first) and read._LATEST.template
    assert inspected(second) == expected


def test_damage_between_like_ends_is_found_when_the_file_is_read(tmp_path):
    for name in "ab":
        pq.write_table(table_of(100), tmp_path / f"{name}.parquet")
    parsed(path := tmp_path / "b.parquet")
    content = bytearray(path.read_bytes())
    start = content.index(before := read._LATEST.template.before) + len(before) + 8
    content[start : start + 40] = b"\xff" * 40
    path.write_bytes(content)
    with pytest.raises(ss.SourceError, match=r"Cannot read .*b\.parquet"):
        ss.fit(tmp_path, ss.Standard("x"), threads=1)
