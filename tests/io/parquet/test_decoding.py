"""Whichever decoder reads a Parquet file, the rows are those that PyArrow gives."""

from datetime import datetime
from decimal import Decimal
from itertools import pairwise

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.base.arrow import to_polars
from streamscale.io.parquet import decode
from tests.support import PASS_THROUGH, ROOT, fit, param, public_data, put, read, sample, set_tuning


def leave_to_polars(monkeypatch, *columns):
    """Treat these columns as ones that PyArrow refuses, although it could decode them."""
    monkeypatch.setattr(decode, "refused_by_pyarrow", lambda *_: list(columns))


def test_only_the_needed_columns_are_decoded(tmp_path):
    path = put(tmp_path / "a.parquet", sample(), compression="zstd")
    chunk = pq.read_metadata(path).row_group(0).column(2)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(bytes(chunk.total_compressed_size))
    assert ss.fit(path, [ss.Standard("x"), ss.OneHot("city")]).rows == 2000


def test_a_very_wide_file_goes_by_way_of_disk(tmp_path, monkeypatch):
    set_tuning(monkeypatch, whole_group_cells=0)
    frame = pl.DataFrame(np.random.default_rng(0).random((300, 230))).with_columns(
        c=pl.int_range(300).cast(pl.String).cast(pl.Categorical)
    )
    PASS_THROUGH.write(put(tmp_path / "a.parquet", frame, row_group_size=70), tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").rows() == frame.rows()


@pytest.mark.parametrize("polars_fails", [False, True])
def test_two_decoders_keep_rows_together(tmp_path, monkeypatch, polars_fails):
    set_tuning(monkeypatch, batch_rows=170, file_cells=12_000)
    if polars_fails:
        monkeypatch.setattr(decode, "_scan", lambda *_: None)
    leave_to_polars(monkeypatch, "id", "odd", "x")
    table = sample().with_columns(v=pl.concat_list("x", "n"), odd=pl.col("id") % 2 == 1).to_arrow()
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for start, stop in pairwise([0, 1, 1, 700, 1033, 2000]):
            writer.write_table(table[start:stop])
    assert PASS_THROUGH.write(tmp_path / "a.parquet", tmp_path / "out").files > 1
    assert pq.read_table(tmp_path / "out").equals(pq.read_table(tmp_path / "a.parquet"))


def test_columns_keep_their_values_if_polars_fails_on_one_group(tmp_path, monkeypatch):
    def all_but_second(paths, columns, start, rows):
        return None if start == 70_000 else scan(paths, columns, start, rows)

    scan, random = decode._scan, np.random.default_rng(0)
    ids, words = random.integers(1 << 40, size=210_000), random.integers(20_000, size=210_000)
    frame = pl.DataFrame(
        {"at": ids.astype("M8[us]"), "id": ids + 1, "b": ids + 2, "word": words.astype(str)}
    )
    scaler = ss.fit(frame, ss.Ordinal("word"))
    set_tuning(monkeypatch, batch_rows=70_000)
    leave_to_polars(monkeypatch, "b", "id")
    monkeypatch.setattr(decode, "_scan", all_but_second)
    scaler.write(put(tmp_path / "a.parquet", frame, row_group_size=70_000), tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").equals(scaler.transform(frame))


def test_differences_of_33_bits_as_duckdb_writes_them(tmp_path):
    unsigned = np.random.default_rng(0).integers(1 << 32, size=9000, dtype=np.uint32)
    frame = pl.DataFrame({"unsigned": unsigned, "signed": unsigned.view(np.int32), "word": "a"})
    duckdb.sql(f"COPY frame TO '{tmp_path}/a.parquet' (PARQUET_VERSION V2)")
    PASS_THROUGH.write(tmp_path / "a.parquet", tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").equals(frame)


def test_views_of_text_in_a_struct_pass_through(tmp_path):
    frame = sample(10_000).select("x", place=pl.struct("city", cities=pl.concat_list("city")))
    frame.write_ipc(tmp_path / "a.arrow")
    PASS_THROUGH.write(tmp_path / "a.arrow", tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").equals(frame)


def test_a_file_replaced_during_a_write_is_not_mixed_with_its_successor(tmp_path, monkeypatch):
    path, read_plain = put(tmp_path / "a.parquet", {"x": [1], "s": ["1"]}), decode._scan

    def replace_then_read(*arguments):
        put(tmp_path / "b.parquet", {"x": [2], "s": ["2"]}).replace(path)
        return read_plain(*arguments)

    leave_to_polars(monkeypatch, "x")
    monkeypatch.setattr(decode, "_scan", replace_then_read)
    with pytest.raises(ss.SourceError, match="changed while"):
        PASS_THROUGH.write(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_columns_that_polars_cannot_hold_pass_through(tmp_path):
    table = pa.table(
        {
            "x": [2],
            "t": pa.array([5], pa.timestamp("ms", "+05:30")),
            "d": pa.array([Decimal(10**45 + 1)], pa.decimal256(50, 0)),
            "u": pa.array([b"0123456789abcdef"], pa.uuid()),
            "a.b": [1],
            "a": [{"b": 2}],
        }
    )
    scaler = ss.fit(put(tmp_path / "a.parquet", table), ss.MaxAbs("x", "a.b"))
    scaler.write(tmp_path / "a.parquet", tmp_path / "out")
    kept = ["t", "d", "u", "a"]
    assert pq.read_table(tmp_path / "out").select(kept).equals(table.select(kept))
    assert scaler.transform(tmp_path / "a.parquet").collect()["d"].item() == str(10**45 + 1)


REFERENCE_FILES = sorted(
    path.name for path in (ROOT.parent / "shared/data/parquet-testing").glob("*.parquet")
)


@pytest.mark.parametrize("name", REFERENCE_FILES or ["*.parquet"])
def test_reference_files_read_and_pass_through_as_pyarrow_reads_them(name, tmp_path):
    path = public_data(f"parquet-testing/{name}")
    expected = pq.read_table(path, coerce_int96_timestamp_unit="us")
    assert read(path).equals(to_polars(expected))
    PASS_THROUGH.write(path, tmp_path / "out")
    written = pq.read_table(tmp_path / "out")
    leaves = pq.read_metadata(path).schema
    for name in (leaf.name for leaf in leaves if leaf.physical_type == "INT96"):
        instants = expected[name].cast(pa.timestamp("us", "UTC"))
        expected = expected.set_column(expected.column_names.index(name), name, instants)
    assert written.schema.types == expected.schema.types
    assert to_polars(written).equals(to_polars(expected))
    for column in to_polars(expected).select(pl.selectors.numeric()) if len(expected) else []:
        values = column.cast(pl.Float64).drop_nulls().to_numpy()
        assert param(fit(path, ss.MaxAbs(column.name)), "scale") == (
            abs(values[np.isfinite(values)]).max(initial=0) or 1
        )


def test_spark_dates_far_from_today_survive():
    dates = read(public_data("parquet-testing/int96_from_spark.parquet")).to_series()
    assert datetime(9999, 12, 31, 3) in dates.head(3).to_list()


@pytest.mark.parametrize("as_integer", [False, True])
@pytest.mark.parametrize(("digits", "scale"), [(4, 4), (9, 0), (15, 2), (18, 5), (38, 10)])
def test_polars_decodes_decimals_as_pyarrow_does(tmp_path, monkeypatch, as_integer, digits, scale):
    units = [10**digits - 1, 1 - 10**digits, 0, -1, 128, -129, 255]
    values = [None, *(Decimal(f"{x}e-{scale}") for x in units)] * 3
    table = pa.table({"x": pa.array(values, pa.decimal128(digits, scale))})
    pq.write_table(table, tmp_path / "a.parquet", store_decimal_as_integer=as_integer)
    with monkeypatch.context() as patch:
        patch.delattr(decode, "_streamed")
        scaler = fit(tmp_path / "a.parquet", [ss.Ordinal("x")])
        center = param(fit(tmp_path / "a.parquet", ss.Robust("x")), "center")
    assert list(scaler.categories("x")) == sorted(set(values) - {None})
    assert center == 0
