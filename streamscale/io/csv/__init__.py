"""CSV and TSV files, as people save them. This module has the options that a user can give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from streamscale.base.options import flag
from streamscale.base.storage import PathLike
from streamscale.errors import UsageError, first_line


@dataclass(frozen=True)
class CsvOptions:
    """The options of `csv`. One that is None is worked out from the file."""

    separator: str | None = None
    decimal_comma: bool | None = None
    skip_rows: int | None = None
    has_header: bool = True
    null_values: tuple[str, ...] = ()
    schema: Mapping[str, pl.DataType] = field(default_factory=dict)
    encoding: str = "utf-8-sig"
    stand_ins: Mapping[str, tuple[str, ...]] | None = None  # It adds null values by column.
    header_rows: int | None = field(default=None, repr=False)
    skip_footer: int | None = field(default=None, repr=False)
    quoted: bool | None = field(default=None, repr=False)

    def nulls_in(self, column: str) -> tuple[str, ...]:
        return self.null_values + (self.stand_ins or {}).get(column, ())


@dataclass(frozen=True)
class CsvSource:
    """The result of `csv`: some paths, and how to read them."""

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
    header_rows: int | None = None,
    skip_footer: int | None = None,
    quoted: bool | None = None,
) -> CsvSource:
    """Describe CSV files whose options cannot be guessed. A plain path needs no such call.

    The result is a source for `fit`, `write` and the others. Nothing is read until it is used.

    Args:
        path: A file, a folder, a glob or a list of them.
        separator: The character between cells. By default it is found from the first lines.
        decimal_comma: Whether `1,5` is one and a half. By default the numbers decide.
        skip_rows: The number of lines above the header. By default titles are found and skipped.
        has_header: Whether a line names the columns. If not, they are `column_1`, `column_2`, ...
        null_values: Texts that mean missing in every column.
        schema: The Polars types of some or all columns. The others are inferred from all rows.
        encoding: The text encoding, such as `"cp1252"`. The default is UTF-8.
        header_rows: The rows that the header takes, of which the first names the columns. By
            default rows of units are found and skipped.
        skip_footer: The number of rows below the data, not counting blank ones. By default notes
            and totals are found.
        quoted: Whether a quote can hold separators and line ends in a cell. If not, it is text.

    >>> import pathlib, tempfile, streamscale as ss
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "prices.csv")
    ...     _ = path.write_text("item;price\\ntea;1,250\\njam;-200\\n")
    ...     ss.scan(ss.csv(path, decimal_comma=True, null_values="-200")).collect().rows()
    [('tea', 1.25), ('jam', None)]
    """
    if separator is not None and (
        len(separator) != 1 or not separator.isascii() or separator in '"\r\n'
    ):
        raise UsageError(f"separator must be one ASCII character, not {separator!r}.")
    counts = [("skip_rows", skip_rows, 0), ("skip_footer", skip_footer, 0)]
    for name, count, least in [*counts, ("header_rows", header_rows, 1)]:
        if count is not None and not (isinstance(count, int) and count >= least):
            raise UsageError(f"{name} must be a number of lines from {least} up, not {count!r}.")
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
    usual = separator, decimal_comma, skip_rows, has_header, nulls, types, encoding or "utf-8-sig"
    quoted = None if quoted is None else flag("quoted", quoted)
    return CsvSource(path, CsvOptions(*usual, None, header_rows, skip_footer, quoted))
