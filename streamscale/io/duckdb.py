"""Reading a DuckDB relation, and making one of transformed rows."""

import json
import os
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from tempfile import mkstemp
from typing import Any

import pyarrow as pa

from streamscale.io.source import check_distinct

# Arrow would lose these types' offsets or give their inner bytes, so they are read as text.
_AS_TEXT = {"TIME WITH TIME ZONE", "BIT", "BIGNUM", "UHUGEINT"}
_BATCH_ROWS = 1 << 15  # DuckDB gives a million by default, however long their text.
_ORDERLY = {"PROJECTION", "FILTER"}


class Relation:
    """A relation whose query runs again for each read, on just the wanted columns."""

    def __init__(self, relation: Any) -> None:
        check_distinct(relation.columns, "the relation")
        self._relation = relation
        self._types = dict(zip(relation.columns, map(str, relation.types), strict=True))
        self._places = {name: place for place, name in enumerate(relation.columns, 1)}

    @property
    def schema(self) -> pa.Schema:
        empty = self._selected(list(self._types)).limit(0).to_arrow_table()
        return empty.rename_columns(list(self._types)).schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # The connection runs nothing else until its reader is closed.
        with closing(self._selected(columns).to_arrow_reader(_BATCH_ROWS)) as reader:
            yield from (batch.rename_columns(list(columns)) for batch in reader)

    def replaced(self, rows: pa.RecordBatchReader, made: Collection[str]) -> Any:
        """Return these rows as a relation of the same connection. The others keep their types.

        A connection runs one query at a time, so the rows cannot be made while they are read.
        They wait in a temporary file instead, which lasts as long as the relation.
        """
        streamscale_rows = _Stored(rows)  # DuckDB finds a table by the name of a variable.
        columns = (
            f"CAST(#{place} AS {self._types[name]}) AS {_quoted(name)}"
            if name in self._types and name not in made
            else f"#{place} AS {_quoted(name)}"
            for place, name in enumerate(streamscale_rows.names, 1)
        )
        return self._relation.query("given", f"SELECT {', '.join(columns)} FROM streamscale_rows")

    def _selected(self, columns: Sequence[str]) -> Any:
        casts = ("::VARCHAR" * (self._types[name] in _AS_TEXT) for name in columns)
        items = (f"#{self._places[x]}{cast}" for x, cast in zip(columns, casts, strict=True))
        return self._relation.project(", ".join(items))


def keeps_order(relation: Any) -> bool:
    """Return whether every run gives the rows in one order, as a plain scan does."""
    [node] = json.loads(relation.explain(format="json"))
    while node["children"] and node["name"] in _ORDERLY:
        [node] = node["children"]
    setting = relation.query("given", "SELECT current_setting('preserve_insertion_order')")
    return not node["children"] and bool(setting.fetchall()[0][0])


class _Stored:
    """Rows in a temporary file, which DuckDB can read any number of times."""

    def __init__(self, rows: pa.RecordBatchReader) -> None:
        self.names = rows.schema.names
        handle, self._path = mkstemp(prefix="streamscale-")
        os.close(handle)
        weakref.finalize(self, os.remove, self._path)
        with pa.OSFile(self._path, "wb") as file, pa.ipc.new_stream(file, rows.schema) as writer:
            for batch in rows:
                writer.write_batch(batch)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.ipc.open_stream(pa.OSFile(self._path)).__arrow_c_stream__(requested_schema)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
