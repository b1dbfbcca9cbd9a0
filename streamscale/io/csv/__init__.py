"""CSV and TSV files, as people save them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from streamscale.base.storage import PathLike
from streamscale.errors import UsageError, first_line


@dataclass(frozen=True)
class CsvOptions:
    """None means: work it out from the file."""

    separator: str | None = None
    decimal_comma: bool | None = None
    skip_rows: int | None = None
    has_header: bool = True
    null_values: tuple[str, ...] = ()
    schema: Mapping[str, pl.DataType] = field(default_factory=dict)
    encoding: str = "utf-8-sig"
    stand_ins: Mapping[str, tuple[str, ...]] | None = None  # More null values, by column.

    def nulls_in(self, column: str) -> tuple[str, ...]:
        return self.null_values + (self.stand_ins or {}).get(column, ())


@dataclass(frozen=True)
class CsvSource:
    path: PathLike | Sequence[PathLike]
    options: CsvOptions


def csv(
    path: PathLike | Sequence[PathLike],
    *,
    separator: str | None = None,
    decimal_comma: bool | None = None,
    skip_rows: int | None = None,
    has_header: bool = True,
    null_values: str | Sequence[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    encoding: str | None = None,
) -> CsvSource:
    """A CSV source with its options spelled out.

    `skip_rows` counts the lines above the header. `null_values` are missing in every column.
    `schema` gives the Polars types of some or all columns. `encoding` defaults to UTF-8.
    """
    if separator is not None and (
        len(separator) != 1 or not separator.isascii() or separator in '"\r\n'
    ):
        raise UsageError(f"separator must be one ASCII character, not {separator!r}.")
    if skip_rows is not None and not (isinstance(skip_rows, int) and skip_rows >= 0):
        raise UsageError(f"skip_rows must be a number of lines, not {skip_rows!r}.")
    try:
        "".encode(encoding or "utf-8")
        types = {
            name: dtype() if isinstance(dtype, pl.datatypes.DataTypeClass) else dtype
            for name, dtype in (schema or {}).items()
        }
        types = dict(pl.Schema(types))
    except (LookupError, TypeError) as error:
        raise UsageError(f"The CSV options cannot be used: {first_line(error)}.") from error
    nulls = (null_values,) if isinstance(null_values, str) else tuple(map(str, null_values or ()))
    return CsvSource(
        path,
        CsvOptions(
            separator, decimal_comma, skip_rows, has_header, nulls, types, encoding or "utf-8-sig"
        ),
    )
