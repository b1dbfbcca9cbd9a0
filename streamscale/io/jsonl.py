"""The JSON Lines format, which has one object on each line.

A first read cuts a file into blocks of whole lines, and PyArrow finds the types of each. Blocks are
then unified as the files of a lake are.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from streamscale.base.arrow import children, map_leaves, with_children
from streamscale.errors import DataError, SourceError, first_line
from streamscale.io.lake.files import Entry, Footer, fingerprint_of_ends
from streamscale.io.schemas import conform, unify
from streamscale.io.text import is_packed, open_text
from streamscale.runtime.tuning import TUNING

_CONFLICT = re.compile(r"Column\(/(.*)\) changed from (\w+) to (\w+) in row (\d+)")
_LONG_INTEGER = re.compile(rb"[:,\[]\s*-?\d{16,}\s*[,\]}]")
_EXACT = pa.decimal128(38)


class _Block(NamedTuple):
    start: int
    size: int
    schema: pa.Schema


class JsonLines:
    """The reader of JSON Lines. Each block of an uncompressed file counts as a row group."""

    def inspect(self, entry: Entry) -> Footer:
        blocks: list[_Block] = []
        groups: list[int] = []
        origins = []
        with open_text(entry) as stream:
            start = 3 if stream.read(3) == codecs.BOM_UTF8 else 0
        with open_text(entry, start) as stream:
            while text := stream.read(TUNING.csv_block_bytes) + stream.readline():
                schema, rows = _typed(text, entry, above := sum(groups))
                if blocks and schema == blocks[-1].schema:
                    schema = blocks[-1].schema
                else:
                    origins.append((f"the rows of {entry.location} from {above + 1:,} on", schema))
                blocks.append(_Block(start, len(text), schema))
                groups.append(rows)
                start += len(text)
        sizes = (block.size // rows for block, rows in zip(blocks, groups, strict=True) if rows)
        schema = pa.schema(filter(None, map(_without_empty_structs, unify(origins))))
        if any(groups) and not schema:
            raise SourceError(f"The objects in {entry.location} are all empty.")
        return Footer(
            schema,
            (sum(groups),) if is_packed(entry) else tuple(groups),
            fingerprint_of_ends(entry),
            row_bytes=max(sizes, default=0),
            details=blocks,
        )

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        blocks = footer.details if is_packed(entry) else footer.details[groups.start : groups.stop]
        own = pa.schema(map(footer.schema.field, wanted.names))
        with open_text(entry, blocks[0].start) as stream:
            for block in blocks:
                if (text := stream.read(block.size)).isspace():
                    continue
                schema = pa.schema(x for x in block.schema if x.name in own.names)
                yield conform(_parsed(text, schema), own, entry.location)


def _parsed(text: bytes, schema: pa.Schema | None = None) -> pa.Table:
    """Parse the columns of `schema`, or else all of them."""
    from pyarrow import json

    others = "infer" if schema is None else "ignore"
    return json.read_json(
        pa.BufferReader(text),
        json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )


def _typed(text: bytes, entry: Entry, above: int) -> tuple[pa.Schema, int]:
    """Return the schema and the rows of a block, which has so many rows `above` it."""
    if text.isspace():
        return pa.schema([]), 0
    try:
        (table := _parsed(text)).validate(full=True)
    except pa.ArrowInvalid as error:
        raise _explained(first_line(error), entry, above) from error
    schema = pa.schema(map_leaves(x, _as_written) for x in table.schema)
    exact = pa.schema(map(_unrounded, schema, table.columns))
    if exact == schema or not _LONG_INTEGER.search(text):
        return schema, len(table)
    for place, field in enumerate(exact):
        try:
            _parsed(text, pa.schema([field]))
        except pa.ArrowInvalid:  # It has fractions or exponents too, so it holds no ids.
            continue
        schema = schema.set(place, field)
    return schema, len(table)


def _as_written(leaf: pa.Field) -> pa.Field:
    """Leave dates as text, as in CSV. PyArrow parses some, and drops their time zones."""
    return leaf.with_type(pa.string()) if pa.types.is_timestamp(leaf.type) else leaf


def _unrounded(field: pa.Field, column: Any) -> pa.Field:
    """Put decimals in place of huge floats, as PyArrow rounds integers that pass 64 bits."""
    import pyarrow.compute as pc

    if pa.types.is_floating(field.type):
        is_huge = (pc.max(pc.abs(column)).as_py() or 0) >= 2**63
        return field.with_type(_EXACT) if is_huge else field
    if not (inner := children(field.type)):
        return field
    parts = column.flatten() if pa.types.is_struct(field.type) else [pc.list_flatten(column)]
    return field.with_type(with_children(field.type, list(map(_unrounded, inner, parts))))


def _without_empty_structs(field: pa.Field) -> pa.Field | None:
    """Leave out the objects that never have a key, which Parquet cannot store."""
    if not pa.types.is_struct(field.type):
        return field
    inner = list(filter(None, map(_without_empty_structs, field.type)))
    return field.with_type(pa.struct(inner)) if inner else None


def _explained(cause: str, entry: Entry, above: int) -> Exception:
    if found := _CONFLICT.search(cause):
        name, row = found[1].replace("/[]", "").replace("/", "."), above + int(found[4]) + 1
        return DataError(
            f"Column {name!r} holds a JSON {found[3]} in row {row:,} of {entry.location}, but a "
            f"JSON {found[2]} before that. Give it one type."
        )
    cause = re.sub(r"\.? in row (\d+)", lambda x: f" in row {above + int(x[1]) + 1:,}", cause)
    return SourceError(
        f"Cannot read {entry.location} as JSON Lines, which is UTF-8 with one whole object on each "
        f"line ({cause.removeprefix('JSON parse error: ')}). Correct or convert the file."
    )
