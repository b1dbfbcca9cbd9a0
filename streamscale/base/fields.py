"""The fields of structs as columns, in which `device.ram` names the field `ram` of `device`.

A struct with a field in use is unnested where the data comes in: all its fields take its place.
Steps, graphs and backends therefore see only plain columns.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import from_pandas, polars_schema
from streamscale.base.columns import col
from streamscale.base.options import Selection, expand
from streamscale.errors import DataError, StreamscaleError

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)

# Spark stores a vector and a variant as structs, whose fields mean nothing apart.
_ENCODINGS = {"type", "size", "indices", "values"}, {"value", "metadata"}


class Leaf(NamedTuple):
    """Where a column's values lie: a column of the data, and the fields that lead down from it."""

    path: tuple[str, ...]
    dtype: pl.DataType


@dataclass(frozen=True, eq=False)
class Fields:
    """What decides which structs are unnested.

    Attributes:
        named: The names that are in use. A struct is unnested if one of them lies within it.
        expected: The fields that count as null if a null struct or a record lacks them.
        offered: The structs whose every field is in use, at any depth, unless it is `excluded`.
        takes_all: Whether that holds for all structs, except those that are named.
    """

    named: Collection[str] = ()
    expected: Sequence[str] = ()
    offered: Sequence[str] = ()
    takes_all: bool = False
    excluded: Sequence[Selection] = ()

    @cached_property
    def _within(self) -> dict[str, list[str]]:
        """The names in use that lie within each name that may be a struct's."""
        found: dict[str, list[str]] = {}
        for name in self.named:
            for struct in accumulate(name.split(".")[:-1], "{}.{}".format):
                found.setdefault(struct, []).append(name)
        return found

    @cached_property
    def _expected(self) -> dict[str, list[str]]:
        return Fields(self.expected)._within

    def _structs_among(self, names: Collection[str]) -> list[str]:
        """Return the names that must be structs, since a name within them is not a column."""
        within = self._within
        return [x for x in within if x in names and not all(n in names for n in within[x])]

    def leaves(
        self, schema: Mapping[str, pl.DataType], *, are_loose: bool = False
    ) -> dict[str, Leaf] | None:
        """Return the columns after unnesting, or None if nothing changes.

        Structs `are_loose` if their types come from a few records, which may each lack a field.
        """
        if not (self.takes_all or self.offered or self._structs_among(schema)):
            return None
        found: dict[str, Leaf] = {}
        for name, leaf in self._leaves((), schema, are_loose):
            if found.setdefault(name, leaf) is not leaf:
                raise DataError(f"{name!r} names both a column and a field. Rename one of them.")
        return None if list(found) == list(schema) else found

    def _leaves(
        self, above: tuple[str, ...], types: Mapping[str, Any], are_loose: bool
    ) -> Iterator[tuple[str, Leaf]]:
        schema = {".".join((*above, name)): dtype for name, dtype in types.items()}
        structs = {*self._structs_among(schema), *self._taken(schema)}
        for (name, dtype), own in zip(schema.items(), types, strict=True):
            is_struct, path = isinstance(dtype, pl.Struct), (*above, own)
            if name not in structs or not (is_struct or (dtype == pl.Null and self.expected)):
                yield name, Leaf(path, dtype)
                continue
            inner = list(self._leaves(path, dtype.to_schema(), are_loose)) if is_struct else []
            yield from inner
            if are_loose or not is_struct:
                known = {*dict(inner), *schema}
                absent = (x for x in self._expected.get(name, ()) if x not in known)
                yield from ((x, Leaf((*path, x), pl.Null())) for x in absent)

    def _taken(self, schema: Mapping[str, pl.DataType]) -> set[str]:
        """Return the structs that are unnested although no name lies within them."""
        offered = tuple(f"{name}." for name in self.offered)
        taken = {
            name
            for name, dtype in schema.items()
            if isinstance(dtype, pl.Struct)
            if (self.takes_all and name not in self.named) or f"{name}.".startswith(offered)
            if dtype.to_schema().keys() - {"typed_value"} not in _ENCODINGS
        }
        for item in self.excluded if taken else ():
            with suppress(StreamscaleError):  # It may name a column on another level.
                taken.difference_update(expand(item, pl.Schema(schema)))
        return taken

    def unnested(self, data: Any) -> Any:
        """Unnest a Polars, Arrow or pandas frame. Anything else is returned as it is."""
        if not self._within:
            return data
        if isinstance(data, pl.DataFrame | pl.LazyFrame):
            leaves = self.leaves(data.collect_schema())
            return data if leaves is None else of_frame(data, leaves)  # type: ignore[type-var]
        if isinstance(data, pa.Table | pa.RecordBatch):
            if not self._structs_among(set(data.schema.names)):
                return data
            leaves = self.leaves(polars_schema(data.schema))
            return data if leaves is None else of_table(data, leaves)
        is_pandas = type(data).__module__.startswith("pandas") and data.ndim == 2
        return self._of_pandas(data) if is_pandas else data

    def _of_pandas(self, frame: Any) -> Any:
        import pandas as pd

        names = list(map(str, frame.columns))
        for name in self._structs_among(set(names)):
            at, table = list(map(str, frame.columns)).index(name), from_pandas(frame, [name])
            if leaves := self.leaves(polars_schema(table.schema), are_loose=True):
                # Arrow's types keep an integer exact beside a gap.
                own = {x: leaf for x, leaf in leaves.items() if x not in names}
                fields = of_table(table, own).to_pandas(types_mapper=pd.ArrowDtype)
                parts = frame.iloc[:, :at], fields.set_axis(frame.index), frame.iloc[:, at + 1 :]
                frame = pd.concat(parts, axis=1)
        return frame

    def of_record(self, record: Any) -> Any:
        """Unnest a record, in which a struct is a mapping or None, and may lack some fields."""
        if not (
            self._within and hasattr(record, "keys") and (names := self._structs_among(record))
        ):
            return record
        flat: dict[str, Any] = {}
        for name, value in record.items():
            if name in names and (value is None or value != value or isinstance(value, Mapping)):
                given = value.items() if isinstance(value, Mapping) else ()
                flat |= {x: record.get(x) for x in self._expected.get(name, ())}
                flat |= self.of_record({f"{name}.{key}": inner for key, inner in given})
            else:
                flat[name] = value
        return flat


def of_frame(frame: Frame, leaves: Mapping[str, Leaf]) -> Frame:
    schema = frame.collect_schema()

    def values(leaf: Leaf) -> pl.Expr:
        dtype: Any = schema[leaf.path[0]]
        found = col(leaf.path[0])
        for key in leaf.path[1:]:
            types = dtype.to_schema() if isinstance(dtype, pl.Struct) else {}
            if key not in types:
                return pl.lit(None)
            found, dtype = found.struct[list(types).index(key)], types[key]
        return found

    made = frame.with_columns(values(leaf).alias(name) for name, leaf in leaves.items())
    return made.select(pl.selectors.by_name(leaves))


def of_table(table: Any, leaves: Mapping[str, Leaf]) -> Any:
    """Return these columns of an Arrow table or batch. A field is null wherever its struct is."""
    import pyarrow.compute as pc

    fields, columns = [], []
    for name, leaf in leaves.items():
        field, column = table.field(leaf.path[0]), table[leaf.path[0]]
        for key in leaf.path[1:]:
            place = field.type.get_field_index(key) if pa.types.is_struct(field.type) else -1
            if place < 0:
                field, column = pa.field(key, pa.null()), pa.nulls(len(table))
            else:
                field = field.type.field(place).with_nullable(True)
                column = pc.struct_field(column, [place])
        fields.append(field.with_name(name))
        columns.append(column)
    return type(table).from_arrays(columns, schema=pa.schema(fields))


def nested_again(name: str, columns: Collection[str]) -> pl.Expr:
    """Return a struct from its unnested fields. It is null where they all are."""
    inside = [x for x in columns if x.startswith(f"{name}.")]
    if name in columns or not inside:
        return col(name)
    keys = dict.fromkeys(x[len(name) + 1 :].partition(".")[0] for x in inside)
    struct = pl.struct(nested_again(f"{name}.{key}", inside).alias(key) for key in keys)
    return pl.when(pl.any_horizontal(col(x).is_not_null() for x in inside)).then(struct).alias(name)
