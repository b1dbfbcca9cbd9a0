"""What a source declares of a column beyond its Polars type: its levels' order, and its zone.

Batches cannot tell: they come without it, so that files whose levels differ can be read as one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import as_text, empty_table, to_polars
from streamscale.base.columns import are_comparable, as_keys, element_type
from streamscale.base.dates import hidden_in_pandas, hidden_in_types
from streamscale.base.keys import KeyIndex
from streamscale.errors import DataError, SourceError, listing
from streamscale.io.frames import DaskFrame, is_instance, pandas_declarations
from streamscale.io.lake.files import REMEDY, File, by_schema
from streamscale.io.lake.lake import Lake
from streamscale.io.source import Source
from streamscale.io.stream import Stream, reading_errors

_REMEDY = "List them in order with categories=[...]."
_UNKNOWN_TO_DASK = "__UNKNOWN_CATEGORIES__"


def declared_levels(source: Source, columns: Sequence[str]) -> pl.Series:
    """The one order of all these columns. Some files or columns may lack some of its levels."""
    found: dict[tuple[Any, ...], tuple[str, pl.Series]] = {}
    for column in columns:
        is_declared = False
        for origin, levels in _declarations(source, column) if column in source.schema else ():
            if len(levels) and (key := tuple(levels)) != (_UNKNOWN_TO_DASK,):
                found.setdefault(key, (f"{column!r} in {origin}", levels))
                is_declared = True
        if not is_declared:
            raise DataError(
                f"Column {column!r} declares no order, as a Polars Enum or an ordered pandas "
                f"Categorical does (in Parquet, only one of text). {_REMEDY}"
            )
    where, fullest = max(found.values(), key=lambda pair: len(pair[1]))
    for elsewhere, levels in found.values():
        if not _runs_through(levels, fullest):
            raise DataError(
                f"The declared orders disagree: {where} has {listing(fullest)}, but {elsewhere} "
                f"has {listing(levels)}. {_REMEDY}"
            )
    return fullest


def _runs_through(some: pl.Series, whole: pl.Series) -> bool:
    if not are_comparable(some.dtype, whole.dtype):
        return False
    places = KeyIndex(whole).find(some)
    return bool(places[0] >= 0 and (places[1:] > places[:-1]).all())


def _declarations(source: Source, column: str) -> Iterator[tuple[object, pl.Series]]:
    match source:
        case Lake():
            for file in source.files:
                with (place := file.entry.location).reporting(SourceError, "read", REMEDY):
                    yield from ((place, levels) for levels in _in_file(file, column))
        case Stream():
            with reading_errors():
                tables = source.declarations(column)
                yield from (("the data", levels) for table in tables for levels in _in_table(table))
        case DaskFrame():
            for table in pandas_declarations(source.frame._meta, column):
                yield from (("the data", levels) for levels in _in_table(table))


def _in_file(file: File, column: str) -> Iterator[pl.Series]:
    """Polars puts the levels in the footer, and pandas in the dictionary of each row group."""
    if column not in file.footer.schema.names:
        return
    wanted = pa.schema([file.footer.schema.field(column)])
    if in_footer := list(_in_table(empty_table(wanted))):
        yield from in_footer
    elif _is_ordered(wanted.field(0).type):
        for group in (group for group, rows in enumerate(file.footer.groups) if rows):
            tables = file.format.read(file.entry, file.footer, range(group, group + 1), wanted, 1)
            # A group that was written without a dictionary makes one up, of the one row read.
            yield from (levels for levels in _dictionaries(next(tables)) if len(levels) > 1)


def _in_table(table: pa.Table) -> Iterator[pl.Series]:
    """Of one column."""
    if not _is_ordered((field := table.field(0)).type):
        return
    if (field.type.value_field if field.type.num_fields else field).metadata:
        restored = element_type(pl.DataFrame(empty_table(table.schema)).dtypes[0])
        if isinstance(restored, pl.Enum):
            yield restored.categories
            return
    yield from _dictionaries(table)


def _dictionaries(table: pa.Table) -> Iterator[pl.Series]:
    for chunk in table.column(0).chunks:
        if len(dictionary := (chunk.values if chunk.type.num_fields else chunk).dictionary):
            levels = to_polars(pa.table({"value": dictionary})).to_series()
            is_extension = isinstance(levels.dtype, pl.BaseExtension)
            yield as_text(levels) if is_extension else as_keys(levels, levels.dtype)


def _is_ordered(dtype: pa.DataType) -> bool:
    element = dtype.field(0).type if dtype.num_fields else dtype
    return bool(pa.types.is_dictionary(element) and element.ordered)


def hidden_zone(source: Source, column: str) -> str | None:
    """See `core.zones`. A table's log gives its types, whatever its files say."""
    if not isinstance(source.schema.get(column), pl.Datetime):
        return None
    if isinstance(source, Stream):
        return source.hidden_zone(column)
    if isinstance(source, Lake) and source.table is None:
        schemas = [first.schema for first, *_ in by_schema(source.files)]
        return hidden_in_types(x.field(column).type for x in schemas if column in x.names)
    return hidden_in_types([source.arrow_schema.field(column).type])


def hidden_zone_in(data: Any, column: str) -> str | None:
    """Of a pandas frame or of Arrow data, which is not read."""
    if is_instance(data, "pandas", "DataFrame"):
        labels = list(map(str, data.columns))
        return hidden_in_pandas(data.iloc[:, labels.index(column)]) if column in labels else None
    schema = None if isinstance(data, pl.LazyFrame) else getattr(data, "schema", None)
    if isinstance(schema, pa.Schema):
        return hidden_in_types(field.type for field in schema if field.name == column)
    return None
