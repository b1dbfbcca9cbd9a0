"""Columns with no value in a file. pandas stores them as floats or text, whatever they are."""

from dataclasses import replace

import polars as pl
import pyarrow as pa

from streamscale.core.columns import is_text, unnamed
from streamscale.core.interop import polars_schema, to_polars
from streamscale.core.sizes import streamed_rows
from streamscale.sources.base import Hints
from streamscale.sources.files import File, by_schema

_GUESSES = ("float", "text")


def mark_blanks(files: list[File], hints: Hints) -> list[File]:
    """The files, each told which of its columns have a type that should be ignored.

    Values are read only where types disagree, and only until one is found.
    """
    holders: dict[str, dict[str, list[list[File]]]] = {}
    # The types of CSV files already come from the values of all of them.
    for alike in by_schema(file for file in files if file.entry.format != "csv"):
        for name, dtype in polars_schema(alike[0].footer.schema).items():
            if dtype != pl.Null:
                holders.setdefault(name, {}).setdefault(_kind(dtype), []).append(alike)

    marked = list(files)
    for name, kinds in holders.items():
        expected = {_kind(hints[name])} if name in hints else set()
        if len(kinds.keys() | expected) == 1:
            continue
        for guess in _GUESSES:
            typed = [file for alike in kinds.get(guess, ()) for file in alike]
            if all(_is_blank(file, name) for file in typed):
                for number in (file.number for file in typed):
                    marked[number] = replace(marked[number], blank=marked[number].blank | {name})
    return marked


def _kind(dtype: pl.DataType) -> str:
    return "float" if dtype.is_float() else "text" if is_text(dtype) else "other"


def _is_blank(file: File, name: str) -> bool:
    [span] = file.spans(max(file.rows, 1))
    schema = pa.schema([file.footer.schema.field(name)])
    for table in span.tables(schema, streamed_rows(file.footer.cells(name))):
        values = unnamed(to_polars(table).to_series()).drop_nulls()
        if len(values.drop_nans() if values.dtype.is_float() else values):
            return False
    return True
