"""What a written table holds: its rows, partition keys, types and statistics."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from urllib.parse import quote

import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import streamscale as ss
from tests.io.tables.support import (
    MOMENT,
    SCALER,
    Delta,
    Iceberg,
    assert_holds,
    rows,
)
from tests.support import files_in, put, set_tuning


def test_a_lake_becomes_a_table_with_the_same_keys(table, days):
    lake, held = days
    written = SCALER.write(lake, table.handle)
    assert (written.files, written.rows, table.keys()) == (3, 9, ["day"])
    assert_holds(table, held)
    with pytest.raises(ss.WriteError, match="already exists"):
        SCALER.write(lake, table.handle)


@pytest.mark.parametrize("count", [0, 5000])
def test_a_frame_becomes_a_table(table, count):
    SCALER.write(rows(0, count), table.handle)
    assert_holds(table, rows(0, count))


def test_a_large_file_becomes_several_that_resume_together(table, tmp_path, monkeypatch):
    set_tuning(monkeypatch, file_cells=2000)
    put(tmp_path / "big.parquet", rows(0, 3000), row_group_size=500)
    assert SCALER.write(tmp_path / "big.parquet", table.handle).files > 2
    assert SCALER.write(tmp_path / "big.parquet", table.handle, mode="resume").files == 0
    assert_holds(table, rows(0, 3000))


KEYS = {
    "text": ["a/b c", "50% #1?", "é=ü+:*~", "x%2Fy", "..", "long " * 30, None],
    "date": [date(1969, 12, 31), date(2024, 2, 29), None],
    "time": [datetime(2024, 1, 1, 12, 30, 0, 250), datetime(1960, 1, 1), None],
    "flag": [True, False, None],
    "real": [0.1, -2.5, None],
    "whole": [-1, 2**40, None],
}


@pytest.mark.parametrize("kind", KEYS)
def test_keys_keep_their_values_through_a_write_and_a_removal(table, tmp_path, kind):
    lake, held = tmp_path / "lake", []
    for number, value in enumerate(KEYS[kind]):
        text = "__HIVE_DEFAULT_PARTITION__" if value is None else quote(str(value), safe=" ")
        put(lake / f"the key={text}" / "a.parquet", rows(10 * number))
        held.append(rows(10 * number).with_columns(pl.lit(value).alias("the key")))
    held = pl.concat(held, how="vertical_relaxed")
    held = held.with_columns(pl.col(pl.Int32).cast(pl.Int64))
    SCALER.write(lake, table.handle)
    assert table.keys() == ["the key"]
    assert_holds(table, held)

    for folder in lake.iterdir():
        put(folder / "b.parquet", rows(0, 0))
    SCALER.write(lake, table.handle, mode="resume")
    for file in lake.glob("*/b.parquet"):
        file.unlink()
    assert SCALER.write(lake, table.handle, mode="resume").files == 0
    assert len(table.files()) == len(KEYS[kind])
    assert_holds(table, held)


def test_the_keys_of_a_delta_table_are_kept(table, tmp_path):
    held = rows(0).with_columns(
        city=pl.Series(["São Paulo", None, "a/b"]),
        at=pl.Series(
            [datetime(2024, 1, 1, 1, 2, 3, 4, UTC), None, datetime(2020, 1, 1, tzinfo=UTC)]
        ),
        price=pl.Series([Decimal("1.50"), Decimal("20.00"), None], dtype=pl.Decimal(5, 2)),
        small=pl.Series([1, 2, None], dtype=pl.Int32),
    )
    write_deltalake(tmp_path / "source", held.to_arrow(), partition_by=held.columns[2:])
    SCALER.write(tmp_path / "source", table.handle)
    assert table.keys() == held.columns[2:]
    assert_holds(table, held)


def test_an_iceberg_source_gives_its_keys_and_its_changes(table, tmp_path):
    held = rows(0).with_columns(
        city=pl.Series(["São Paulo", None, "a/b"]),
        on=pl.Series([date(2024, 1, 1), date(1950, 1, 1), None]),
    )
    source = Iceberg(tmp_path / "source")
    with source.catalog:
        source.append(held.clear())
        with source.load().update_spec() as spec:
            spec.add_identity("city").add_identity("on").add_field("id", "bucket[2]")
        source.append(held)
        SCALER.write(source.handle, table.handle)
        assert table.keys() == ["city", "on"]
        assert_holds(table, held)
        source.load().delete("id = 0")
        source.append(later := held.tail(1).with_columns(id=pl.lit(9, pl.Int64)))
        assert SCALER.write(source.handle, table.handle, mode="resume").skipped == 2
    assert_holds(table, pl.concat([held.tail(2), later]))


def test_empty_text_is_no_key_of_a_delta_table(iceberg, tmp_path):
    held, delta = rows(0).with_columns(city=pl.Series(["", None, "a"])), Delta(tmp_path / "delta")
    iceberg.append(held.clear())
    with iceberg.load().update_spec() as spec:
        spec.add_identity("city")
    iceberg.append(held)
    SCALER.write(iceberg.handle, delta.handle)
    assert delta.keys() == []
    assert_holds(delta, held)


def test_a_key_that_some_files_hold_as_a_column_stays_a_column(table, days):
    lake, held = days
    mixed = rows(50).with_columns(day=pl.Series([7, 8, None]))
    put(lake / "mixed.parquet", mixed)
    SCALER.write(lake, table.handle)
    assert table.keys() == []
    assert_holds(table, pl.concat([held, mixed]))


@pytest.mark.parametrize("step", [ss.Standard("day"), ss.OneHot("day")])
def test_a_key_that_a_step_changes_is_written_as_changed(table, days, step):
    lake, held = days
    scaler = ss.fit(lake, step)
    scaler.write(lake, table.handle)
    assert table.keys() == []
    assert table.arrow().sort_by("id").to_pylist() == scaler.transform(held).to_dicts()


def test_chosen_columns_come_with_the_keys(table, days):
    SCALER.write(days[0], table.handle, columns=["x"])
    assert (table.arrow().column_names, table.keys()) == (["x", "day"], ["day"])


WIDENED = {
    **{f"u{bits}": pa.array([0, 2**bits - 1, None], f"uint{bits}") for bits in (8, 16, 32, 64)},
    "i8": pa.array([-128, 127, None], pa.int8()),
    "half": pa.array([0.5, 65504.0, None], pa.float16()),
    "coded": pa.array(["b", "a", None]).dictionary_encode(),
    "coded numbers": pa.array([200, 3, None], pa.uint8()).dictionary_encode(),
    "enum": pl.Series(["z", None, "y"], dtype=pl.Enum(["z", "y", "x"])).to_arrow(),
    "view": pa.array(["", "é", None], pa.string_view()),
    "bytes": pa.array([b"\xff\x00", b"ab", None], pa.binary(2)),
    "fixed": pa.array([[1, 255], [3, None], None], pa.list_(pa.uint8(), 2)),
    "nanos": pa.array([MOMENT, datetime(1900, 1, 1), None], pa.timestamp("ns")),
    "zoned": pa.array([0, 10**9, None], pa.timestamp("ms", "Asia/Tokyo")),
    "day": pa.array([date(1, 1, 1), date(9999, 12, 31), None], pa.date64()),
    "money": pa.array([Decimal("-1.25"), Decimal("9.99"), None], pa.decimal128(3, 2)),
    "nothing": pa.nulls(3),
    "a.b, (c)": pa.array([True, False, None]),
    "nested": pa.array(
        [{"n": [2**64 - 1], "t": MOMENT, "v": None}, {"n": None, "t": None, "v": None}, None],
        pa.struct({"n": pa.list_(pa.uint64()), "t": pa.timestamp("ns"), "v": pa.null()}),
    ),
    "words": pl.Series([["a", "b"], [], None], dtype=pl.List(pl.Categorical)).to_arrow(),
    "pairs": pa.array([[("k", 200)], [], None], pa.map_(pa.string(), pa.uint8())),
    "last": pa.array([7, 9, 8]),
}


def test_types_that_the_format_lacks_are_widened(table):
    source = pa.table({"x": [1.0, 2.0, None], **WIDENED})
    SCALER.write(source, table.handle)
    assert table.arrow().to_pydict() == SCALER.transform(source).to_pydict()
    assert (len(table.files("last > 8")), len(table.files("last > 9"))) == (1, 0)


@pytest.mark.parametrize(
    "odd",
    [
        pa.array([timedelta(1)]),
        pa.array([[timedelta(1)]]),
        pa.array([1_000_000_001], pa.timestamp("ns")),
        pa.array([{"at": 1}], pa.struct({"at": pa.timestamp("ns")})),
        pa.array([2**62], pa.timestamp("s")),
        pa.array([Decimal(1)], pa.decimal256(50, 0)),
        pl.Series([2**100], dtype=pl.Int128),
    ],
    ids=range(7),
)
def test_values_that_would_change_are_refused_by_name(table, odd):
    make = pl.DataFrame if isinstance(odd, pl.Series) else pa.table
    with pytest.raises(ss.DataError, match="'odd'"):
        SCALER.write(make({"x": [1.0], "odd": odd}), table.handle)
    assert not files_in(table.folder)


def test_only_iceberg_has_times_of_day_and_names_that_differ_in_case(iceberg, tmp_path):
    for extra, name in [({"t": [time(1, 2, 3, 4)]}, "'t'"), ({"X": [2]}, "'X'")]:
        source = pl.DataFrame({"id": [0], "x": [1.0], **extra})
        SCALER.write(source, iceberg.handle, mode="overwrite")
        assert_holds(iceberg, source)
        with pytest.raises(ss.DataError, match=name):
            SCALER.write(source, ss.delta(tmp_path / "delta"))


@pytest.mark.parametrize(
    ("where", "ids", "most_files"),
    [
        ("id >= 3", [3], 1),
        ("word = 'b'", [1], 1),
        (f"word = '{'z' * 50}'", [3], 1),
        ("word IS NULL", [2], 1),
        ("born < '2000-01-01'", [0], 1),
        ("seen > '2024-05-06T07:08:09.123400'", [0, 1], 1),
        ("seen < '2024-05-06T07:08:09.123000'", [2, 3], 1),
        ("y < 0", [2], 2),
        ("y < 5", [0, 2], 2),
    ],
)
def test_readers_skip_files_and_lose_no_rows(table, tmp_path, where, ids, most_files):
    held = rows(0, 4).with_columns(
        word=pl.Series(["a", "b", None, "z" * 50]),
        born=pl.Series([date(1950, 1, 1), *[date(2020, 1, 1)] * 3]),
        seen=pl.Series([MOMENT, MOMENT, datetime(1969, 1, 1), datetime(2001, 1, 1)]),
        y=pl.Series([1.0, float("nan"), float("-inf"), 7.0]),
    )
    for number, half in enumerate(held.iter_slices(2)):
        put(tmp_path / "lake" / f"{number}.parquet", half)
    SCALER.write(tmp_path / "lake", table.handle)
    assert sorted(table.arrow(where=where)["id"].to_pylist()) == ids
    assert len(table.files(where)) <= most_files


def test_a_nan_is_not_hidden_by_the_bounds_of_its_file(delta):
    SCALER.write(rows(0, 2).with_columns(y=pl.Series([1.0, float("nan")])), delta.handle)
    assert len(delta.files("y > 5")) == 1  # In SQL, a NaN is the greatest.
