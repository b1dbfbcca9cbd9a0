"""Reading the Parquet files of a table, whose schema is final whatever they hold."""

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.base.arrow import children, is_list, with_children
from streamscale.errors import listing
from streamscale.io.lake.files import Entry, Footer, fingerprint
from streamscale.io.parquet.read import Parquet

# In the metadata of a table's field, at any depth, these say which stored field it is. A field
# with neither goes by its own name, and one with both goes by name in a file that has no ids.
FIELD_ID = b"PARQUET:field_id"
STORED_NAME = b"stored_name"  # It matches in upper or lower case.
MAPPED_NAMES = b"mapped_names"  # A JSON list, of which one must match exactly.


@dataclass(frozen=True)
class Deletes:
    """The deleted rows of a file, as compressed bits, since a whole table's are held at once."""

    packed: bytes

    @classmethod
    def of(cls, is_deleted: NDArray[np.bool_]) -> Self:
        """Pack a mark for each row. The marks may stop after the last deleted row."""
        return cls(zlib.compress(np.packbits(is_deleted).tobytes().rstrip(b"\0"), level=1))

    def marks(self, start: int, rows: int) -> NDArray[np.bool_]:
        """Return whether each of `rows` rows from `start` is deleted."""
        first, skipped = divmod(start, 8)
        bits = np.frombuffer(zlib.decompress(self.packed), np.uint8)[first:]
        if not len(bits):  # NumPy would pad these with whatever lies in memory.
            return np.zeros(rows, np.bool_)
        return np.unpackbits(bits, count=skipped + rows)[skipped:].view(np.bool_)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableEntry(Entry):
    """A data file as a table's log lists it.

    `layout` is that of its reader. `fills` has, by id, the value of a field that the file may lack,
    and `partition` has any partition values that are not among those.
    """

    layout: str
    fills: Mapping[int, object]
    partition: tuple[object, ...] = ()
    deletes: Deletes | None = None

    @property
    def reading(self) -> str:
        """A hash of all that decides its rows, besides its bytes."""
        facts = repr((self.layout, self.fills, self.partition)).encode()
        return fingerprint(facts, self.deletes.packed if self.deletes else b"")


class TableParquet(Parquet):
    """A reader that gives a table's columns, by its names and types, without deleted rows.

    `schema` says where each field is stored, and `shown` is the same as readers see it. The values
    of `keys` are in the table's log, so any that a file holds are ignored.
    """

    def __init__(self, schema: pa.Schema, shown: pa.Schema, keys: Collection[str]) -> None:
        self._fields = {field.name: field for field in schema if field.name not in keys}
        self._shown = shown
        self.layout = fingerprint(schema.serialize().to_pybytes(), repr(list(keys)).encode())
        self._views: dict[object, tuple[pa.Schema, frozenset[str], dict[str, pa.Field]]] = {}

    def inspect(self, entry: Entry) -> Footer:
        assert isinstance(entry, TableEntry)
        stored = super().inspect(entry)
        likeness = stored.schema.serialize().to_pybytes(), stored.plain, tuple(entry.fills)
        if likeness not in self._views:  # Files that share a schema share these objects too.
            self._views[likeness] = self._view(stored, entry.fills)
        schema, plain, origins = self._views[likeness]
        sizes, hidden = (
            {n: known[f.name] for n, f in origins.items() if f.name in known}
            for known in (stored.sizes, stored.hidden)
        )
        groups, mark = stored.groups, stored.fingerprint
        if entry.deletes is not None:
            live = ~entry.deletes.marks(0, sum(groups))
            groups = tuple(int(live[a:b].sum()) for a, b in pairwise(accumulate(groups, initial=0)))
            mark = fingerprint(mark.encode(), np.packbits(live).tobytes())
            plain = frozenset()
        return _TableFooter(
            schema,
            groups,
            mark,
            sizes,
            hidden,
            plain=plain,
            has_checksums=stored.has_checksums,
            reading=entry.reading,
            repeats=stored.repeats and stored.repeats.renamed(origins),
            stored=stored,
            origins=origins,
        )

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        assert isinstance(entry, TableEntry) and isinstance(footer, _TableFooter)
        stored, origins = footer.stored, footer.origins
        fields = [field for field in wanted if field.name in origins]
        columns = [field.with_name(origins[field.name].name) for field in fields]
        first, length = (
            sum(stored.groups[: groups.start]),
            sum(stored.groups[groups.start : groups.stop]),
        )
        live, start = None if entry.deletes is None else ~entry.deletes.marks(first, length), 0
        needed = pa.schema(columns or [stored.schema.field(0)])
        for table in super().read(entry, stored, groups, needed, rows):
            arrays = {
                name: _column(table, origins.get(name), self._fields[name], entry.fills)
                for name in wanted.names
            }
            named = pa.Table.from_arrays(list(arrays.values()), names=list(arrays))
            yield named if live is None else named.filter(live[start : start + len(table)])
            start += len(table)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_views": {}}

    def _view(
        self, stored: Footer, fills: Collection[int]
    ) -> tuple[pa.Schema, frozenset[str], dict[str, pa.Field]]:
        """Return a file's schema, plain columns and stored fields, by the table's names."""
        origins = _origins(list(self._fields.values()), list(stored.schema))
        given = [n for n, field in self._fields.items() if n in origins or _id(field) in fills]
        # A file with none of the table's columns still has rows, so it gives nulls for one.
        schema = pa.schema(map(self._shown.field, given or list(self._fields)[:1]))
        plain = frozenset(
            name
            for name, origin in origins.items()
            if name in stored.plain
            and (name, schema.field(name).type) == (origin.name, origin.type)
        )
        return schema, plain, origins


def without_origins(schema: pa.Schema) -> pa.Schema:
    """Return a table's schema as its readers see it. Any value may be null, as in an old file."""

    def plain(field: pa.Field) -> pa.Field:
        inner = list(map(plain, children(field.type)))
        if pa.types.is_map(field.type):
            inner[0] = inner[0].with_nullable(False)
        return pa.field(field.name, with_children(field.type, inner) if inner else field.type)

    return pa.schema(map(plain, schema))


@dataclass(frozen=True, eq=False, kw_only=True)
class _TableFooter(Footer):
    stored: Footer
    origins: dict[str, pa.Field]  # The stored field, for each column that the file has.


def _id(field: pa.Field) -> int | None:
    return int(field.metadata[FIELD_ID]) if FIELD_ID in (field.metadata or {}) else None


def _origins(fields: list[pa.Field], stored: list[pa.Field]) -> dict[str, pa.Field]:
    """Return the stored field for each of a table's or a struct's fields that has one."""
    by_id = {f.metadata[FIELD_ID]: f for f in stored if FIELD_ID in (f.metadata or {})}
    by_name = {f.name.lower(): f for f in stored} | {f.name: f for f in stored}
    found = {}
    for field in fields:
        notes = field.metadata or {}
        if FIELD_ID in notes and by_id:
            found[field.name] = by_id.get(notes[FIELD_ID])
        elif MAPPED_NAMES in notes:
            names = json.loads(notes[MAPPED_NAMES])
            found[field.name] = next((f for f in stored if f.name in names), None)
        elif FIELD_ID in notes and STORED_NAME not in notes:
            raise ValueError(f"its table finds {listing([field.name])} by an id, and it has none")
        else:
            name = notes.get(STORED_NAME, field.name.encode()).decode()
            found[field.name] = by_name.get(name, by_name.get(name.lower()))
    return {name: origin for name, origin in found.items() if origin is not None}


def _column(
    table: pa.Table, origin: pa.Field | None, field: pa.Field, fills: Mapping[int, object]
) -> pa.ChunkedArray:
    if origin is None:
        return pa.chunked_array([_absent(field, fills, len(table))])
    return pa.chunked_array(
        [_aligned(chunk, field.type, fills) for chunk in table[origin.name].chunks]
    )


def _absent(field: pa.Field, fills: Mapping[int, object], rows: int) -> pa.Array:
    if (id := _id(field)) is None or id not in fills:
        return pa.nulls(rows)
    return pa.repeat(pa.scalar(fills[id], field.type), rows)


def _aligned(array: pa.Array, dtype: pa.DataType, fills: Mapping[int, object]) -> pa.Array:
    """Give an array the nested fields of `dtype`. Widening its values is left to `conform`."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_timestamp(array.type) and pa.types.is_timestamp(dtype):
        return array.cast(dtype, safe=False)  # Digits beyond the table's precision do not count.
    if pa.types.is_struct(array.type) and pa.types.is_struct(dtype):
        origins = _origins(list(dtype), list(array.type))
        arrays = [
            _aligned(array.field(origins[field.name].name), field.type, fills)
            if field.name in origins
            else _absent(field, fills, len(array))
            for field in dtype
        ]
        return pa.StructArray.from_arrays(arrays, dtype.names, mask=array.is_null())
    if array.offset and children(dtype):
        array = pa.concat_arrays([array])  # Arrow builds no list with nulls on sliced offsets.
    if pa.types.is_map(array.type) and pa.types.is_map(dtype):
        keys = _aligned(array.keys, dtype.key_type, fills)
        items = _aligned(array.items, dtype.item_type, fills)
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=array.is_null())
    if isinstance(array, pa.ListArray | pa.LargeListArray) and is_list(dtype):
        values = _aligned(array.values, dtype.value_type, fills)
        return type(array).from_arrays(array.offsets, values, mask=array.is_null())
    return array
