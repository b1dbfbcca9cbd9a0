"""What a sink may rely on, and which tokens the Parquet folder resumes from."""

import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale import sinks
from streamscale.core.storage import Location
from streamscale.reading import Access
from streamscale.sinks.base import Part
from streamscale.sinks.destination import ParquetFolder
from tests.support import contents, put, sample

SCALER = ss.fit(sample(), [ss.Standard("x"), ss.OneHot("city", unknown="error")])


class InMemory:
    options = ()
    committed = error = None

    def begin(self, schema, parts, token, older_tokens):
        return self, {parts[0].name}

    def write(self, part, tables):
        return pa.concat_tables(tables)

    def commit(self, records):
        self.committed = pl.DataFrame(pa.concat_tables(records))

    def abort(self, error):
        self.error = error


def write_to(sink, lake):
    with Access().open(lake, {}) as reading:
        return sinks.write_to(sink, SCALER._plan, reading, columns=None, inverse=False)


def test_a_sink_commits_the_records_of_its_unfinished_parts_in_order(lake):
    assert write_to(sink := InMemory(), lake) == sinks.Written(files=3, skipped=1, rows=1500)
    assert sink.committed.equals(SCALER.transform(sample()[500:])) and sink.error is None


def test_a_failure_aborts_and_commits_nothing(lake):
    put(lake / "day=08/part.parquet", sample(5).with_columns(city=pl.lit("Rome")))
    with pytest.raises(ss.DataError, match="Rome") as caught:
        write_to(sink := InMemory(), lake)
    assert sink.error is caught.value and sink.committed is None


def test_older_tokens_are_accepted_and_asked_for_only_if_needed(lake, tmp_path):
    out, table = tmp_path / "out", pa.table({"x": [1]})
    parts = [Part(f"{name}.parquet", name, "1") for name in "ab"]

    def write(part, token, older_tokens, mode="resume"):
        with Access().open(lake, {}) as reading:
            sink = ParquetFolder(Location.of(out, None), mode, "zstd", reading)
            writer, done = sink.begin(table.schema, parts, token, older_tokens)
            sink.commit([writer.write(part, [table])])
        return done

    def not_needed():
        pytest.fail("The older tokens were asked for.")

    assert write(parts[0], "old", not_needed) == set()
    assert write(parts[0], "old", not_needed) == {"a.parquet"}
    before = contents(out)
    with pytest.raises(ss.WriteError, match="another scaler"):
        write(parts[1], "new", lambda: ["other"])
    assert contents(out) == before
    assert write(parts[1], "new", lambda: ["other", "old"]) == {"a.parquet"}
    assert write(parts[1], "new", lambda: iter(["old"])) == {"a.parquet", "b.parquet"}
    assert write(parts[0], "newer", not_needed, mode="overwrite") == set()
