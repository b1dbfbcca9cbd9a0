"""What a column's name and type mean, and how a list column is taken apart."""

import re
from collections.abc import Collection, Iterable
from copy import copy
from math import prod
from typing import TypeVar

import numpy as np
import polars as pl
import polars.selectors as cs
import pyarrow as pa

from streamscale.base.arrays import Array, offsets_of, ranges
from streamscale.base.shapes import flattened, nested, shape_of
from streamscale.errors import DataError, suggest

Values = TypeVar("Values", pl.Series, pl.Expr)


def col(name: str) -> pl.Expr:
    """Return the column of exactly this name. `pl.col` would read `*` and `^a$` as patterns."""
    is_pattern = name == "*" or name.startswith("^")
    return cs.by_name(name).as_expr() if is_pattern else pl.col(name)


def unnamed(values: Values) -> Values:
    """Give values a harmless name, since Polars runs most methods of a series through `pl.col`."""
    return values.alias("value")


def frame_of(names: Iterable[str], columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Return a frame of these columns. Given a list, Polars would replace an empty name."""
    return pl.DataFrame(dict(zip(names, columns, strict=True)))


def require(names: Iterable[str], available: Collection[str], where: str = "the data") -> None:
    """Refuse a name that is absent, offering the near matches."""
    for name in names:
        if name not in available:
            raise DataError(f"There is no column {name!r} in {where}. {suggest(name, available)}")


def alike_but_for_case(names: Iterable[str]) -> list[list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(name.lower(), []).append(name)
    return [alike for alike in spellings.values() if len(alike) > 1]


def words_in_name(name: str) -> list[str]:
    """Return the words of a column's name, in lower case.

    >>> words_in_name("lastHTTPRequest_at")
    ['last', 'http', 'request', 'at']
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_pandas_index(name: str) -> bool:
    """Return whether this is the name under which pandas saves an unnamed index."""
    return name.startswith("__index_level_")


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def is_plain(dtype: pl.DataType) -> bool:
    """Return whether values of this type can be categories or group keys."""
    return not (dtype.is_nested() or isinstance(dtype, pl.Object | pl.Unknown | pl.BaseExtension))


def is_categorical(dtype: pl.DataType) -> bool:
    """Return whether values of this type are categories, or lists of them."""
    return is_plain(element_type(dtype) if isinstance(dtype, pl.List) else dtype)


def is_sequence(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.List | pl.Array)


def element_type(dtype: pl.DataType) -> pl.DataType:
    """Return the type of a list's or array's elements. Any other type is its own element."""
    if isinstance(dtype, pl.List):
        return dtype.inner  # type: ignore[return-value]
    while isinstance(dtype, pl.Array):
        dtype = dtype.inner  # type: ignore[assignment]
    return dtype


def with_elements(container: pl.DataType, element: pl.DataType) -> pl.DataType:
    """Return the same kind of list or array, if any, with elements of another type."""
    if isinstance(container, pl.Array):
        return pl.Array(element, container.shape)
    return pl.List(element) if isinstance(container, pl.List) else element


def is_blank(values: pl.Series) -> bool:
    """Return whether all are missing. The type then says nothing: pandas picks float or text."""
    gaps = values.null_count() + (unnamed(values).is_nan().sum() if values.dtype.is_float() else 0)
    return gaps == len(values) > 0


def holds_numbers(dtype: pl.DataType) -> bool:
    """Return whether arithmetic applies, as it does to a column that is null throughout."""
    return dtype.is_numeric() or dtype == pl.Null


def is_short(dtype: pl.DataType) -> bool:
    """Return whether its elements are integers that float32 holds exactly."""
    return element_type(dtype) in (pl.Int8, pl.UInt8, pl.Int16, pl.UInt16)


def float_type(dtype: pl.DataType, *, narrows: bool = False) -> pl.DataType:
    """Return the type in which scaled values of this type come out. See `Graph` for `narrows`."""
    is_narrow = narrows or element_type(dtype) in (pl.Float32, pl.Float16)
    return pl.Float32() if is_narrow else pl.Float64()


def key_type(dtype: pl.DataType) -> pl.DataType:
    """Return the type in which keys are compared, whatever their width or dictionary."""
    if is_text(dtype):
        return pl.String()
    if dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128):
        return pl.Int64()
    return pl.Float32() if dtype == pl.Float16 else dtype


def as_keys(values: Values, dtype: pl.DataType) -> Values:
    """Return values as categories or group keys: NaN is missing, and -0.0 is 0.0."""
    values = unnamed(values).cast(key_type(dtype))
    return values.fill_nan(None).replace(0.0, 0.0) if dtype.is_float() else values


def are_comparable(one: pl.DataType, other: pl.DataType) -> bool:
    """Return whether values of the two types can be the same category."""
    if pl.Null in (one, other) or (one.is_numeric() and other.is_numeric()):
        return True
    if isinstance(one, pl.Datetime) and isinstance(other, pl.Datetime):
        return (one.time_zone is None) == (other.time_zone is None)
    return key_type(one).base_type() == key_type(other).base_type()


def common_key_type(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    """Return the type that holds keys of both. A float32 key stays one, to keep its name."""
    if not are_comparable(first, second):
        raise DataError(f"Values of type {first} and of type {second} cannot be combined.")
    if first == second or second == pl.Null or first.is_float():
        return first
    if first == pl.Null or (first.is_integer() and second.is_decimal()):
        return second
    if second.is_float():
        return pl.Float64()
    return pl.Int128() if first.is_integer() else first


def label(value: object, dtype: pl.DataType) -> str:
    """Return a category as it appears in a column name: 1 and 1.0 are both `1`."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, bytes):
        return label(value.decode(errors="backslashreplace"), pl.String())
    if dtype == pl.Float32:
        return str(pl.Series([value], dtype=dtype).cast(pl.String).item())
    if dtype.is_decimal() and "." in (digits := format(value, "f")):
        return digits.rstrip("0").rstrip(".")
    return str(value).replace("\0", r"\x00")  # Arrow's C interface ends a name at NUL.


class Elements:
    """The elements of a column of lists or arrays, end to end. A null row has none.

    Those of arrays are in row-major order, so they reshape to `(-1, *shape)`. A null array within
    a cell has null elements. With `of_null_rows`, so has a null cell.
    """

    def __init__(self, column: pl.Series, *, of_null_rows: bool = False) -> None:
        self.column = column = unnamed(column)
        self.shape = shape_of(column.dtype)
        self.lengths: Array
        if self.shape:
            self.lengths = np.full(len(column), prod(self.shape))
            if column.has_nulls() and not of_null_rows:
                self.lengths[column.is_null().to_numpy()] = 0
                column = column.drop_nulls()
            self._cells = len(column)
            self.values, self._absent = flattened(column)
        else:
            self.lengths = column.list.len().fill_null(0).cast(pl.Int64).to_numpy()
            self.values = column.explode(empty_as_null=False, keep_nulls=False)

    def filled(self) -> "Elements":
        """Return the same elements, to be rebuilt with no null array."""
        filled = copy(self)
        filled._absent = []
        return filled

    def rows(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def positions(self, name: str, width: int | None = None) -> Array:
        """Return each element's place in its row. Rows must be empty or of one `width`."""
        widths = np.unique(np.append(self.lengths, width or 0))
        if np.count_nonzero(widths) > 1:
            raise uneven_lengths(name, *widths[-2:])
        return ranges(np.zeros_like(self.lengths), self.lengths)

    def rebuild(self, values: pl.Series) -> pl.Series:
        """Return the same rows with other values as their elements."""
        if self.shape:
            shape = (self._cells, *self.shape)
            cells = pl.Series(nested(values.rechunk().to_arrow(), shape, self._absent))
            if len(cells) == len(self.column):
                return cells
            is_held = self.column.is_not_null()
            return cells.gather((is_held.cum_sum().cast(pl.Int64) - 1).set(~is_held, None))
        absent = self.column.is_null().rechunk().to_arrow() if self.column.has_nulls() else None
        return lists_of(values, self.lengths, absent)


def lists_of(values: pl.Series, lengths: Array, absent: pa.Array | None = None) -> pl.Series:
    offsets = pl.Series(offsets_of(lengths)).to_arrow()
    return pl.Series(
        pa.LargeListArray.from_arrays(offsets, values.rechunk().to_arrow(), mask=absent)
    )


def uneven_lengths(column: str, one: int, other: int) -> DataError:
    one, other = sorted((one, other))
    return DataError(
        f"axis= or per_element=True needs lists of one length, but {column!r} has lists of {one} "
        f"and of {other} elements. Pad them, or let all elements share one set of parameters."
    )
