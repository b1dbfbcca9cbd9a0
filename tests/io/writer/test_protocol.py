"""What a sink may rely on."""

import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.io import writer
from streamscale.io.reading import Access
from tests.support import put, sample

SCALER = ss.fit(sample(), [ss.Standard("x"), ss.OneHot("city", unknown="error")])


class InMemory:
    options = ()
    committed = error = None

    def begin(self, schema, parts, tokens):
        return self, {parts[0].name}

    def write(self, part, tables, defer):
        return pa.concat_tables(tables)

    def commit(self, records):
        self.committed = pl.DataFrame(pa.concat_tables(records))

    def abort(self, error):
        self.error = error


def write_to(sink, lake):
    with Access().open(lake, {}) as reading:
        return writer.write_to(sink, SCALER._plan, reading, columns=None, inverse=False)


def test_a_sink_commits_the_records_of_its_unfinished_parts_in_order(lake):
    assert write_to(sink := InMemory(), lake) == writer.Written(files=3, skipped=1, rows=1500)
    assert sink.committed.equals(SCALER.transform(sample()[500:])) and sink.error is None


def test_a_failure_aborts_and_commits_nothing(lake):
    put(lake / "day=08/part.parquet", sample(5).with_columns(city=pl.lit("Rome")))
    with pytest.raises(ss.DataError, match="Rome") as caught:
        write_to(sink := InMemory(), lake)
    assert sink.error is caught.value and sink.committed is None
