"""A Delta and an Iceberg destination, each read back by its own library."""

from datetime import datetime

import polars as pl
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake
from polars.testing import assert_frame_equal
from pyiceberg.catalog.sql import SqlCatalog

import streamscale as ss
from streamscale.io.tables.handles import deltalake_options
from tests.support import files_in, put

MOMENT = datetime(2024, 5, 6, 7, 8, 9, 123456)
SCALER, OTHER = (ss.fit(pl.DataFrame({"x": [1.0, top]}), ss.Standard("x")) for top in (5, 9))


class Delta:
    def __init__(self, folder, options=None):
        self.folder, self.handle, self.options = folder, ss.delta(folder), options

    def load(self, version=None):
        options = deltalake_options(self.handle.location(self.options), self.options)
        return DeltaTable(self.folder, version, options)

    def arrow(self, version=None, where=None):
        return pa.table(self.load(version).scan(predicate=where))

    def version(self):
        return self.load().version()

    def keys(self):
        return self.load().metadata().partition_columns

    def files(self, where=None):
        return set(self.load().file_uris(file_pruning_predicate=where))

    def append(self, rows):
        options = deltalake_options(self.handle.location(self.options), self.options)
        write_deltalake(self.folder, rows.to_arrow(), mode="append", storage_options=options)


class Iceberg:
    def __init__(self, folder, **settings):
        folder.mkdir()
        self.settings = {
            "uri": f"sqlite:///{folder}.db",
            "warehouse": f"file://{folder}",
        } | settings
        self.folder, self.catalog = folder, SqlCatalog("test", **self.settings)
        self.handle = ss.iceberg("features.rows", self.catalog)

    def load(self):
        return self.catalog.load_table("features.rows")

    def arrow(self, version=None, where=None):
        return self.load().scan(where or "true", snapshot_id=version).to_arrow()

    def version(self):
        return self.load().current_snapshot().snapshot_id

    def keys(self):
        return [field.name for field in self.load().spec().fields]

    def files(self, where=None):
        return {task.file.file_path for task in self.load().scan(where or "true").plan_files()}

    def append(self, rows):
        self.catalog.create_namespace_if_not_exists("features")
        rows = rows.to_arrow()
        self.catalog.create_table_if_not_exists("features.rows", rows.schema).append(rows)


def rows(start, count=3):
    return pl.select(id=pl.int_range(start, start + count)).with_columns(x=pl.col("id") / 2)


def add_day(lake, day, start=None):
    """Gives the rows as a reader of the lake sees them."""
    held = rows(10 * day if start is None else start)
    put(lake / f"day={day}" / "a.parquet", held)
    return held.with_columns(day=pl.lit(day, pl.Int64))


def assert_holds(table, source, version=None):
    assert_frame_equal(
        pl.DataFrame(table.arrow(version)).sort("id"),
        SCALER.transform(source).sort("id"),
        check_exact=True,
    )


def data_files(table):
    return [name for name in files_in(table.folder) if name.endswith(".parquet")]
