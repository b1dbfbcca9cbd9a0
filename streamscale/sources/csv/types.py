"""Giving each column one type across all the CSV files of a source."""

from dataclasses import dataclass, replace

import polars as pl

from streamscale.core.columns import is_text, require
from streamscale.core.errors import DataError
from streamscale.sources.base import Hints
from streamscale.sources.csv.cells import Census
from streamscale.sources.csv.layout import CsvLayout
from streamscale.sources.csv.options import CsvOptions
from streamscale.sources.footer import Footer
from streamscale.sources.listing import Entry


@dataclass(frozen=True, eq=False)
class Details:
    layout: CsvLayout
    censuses: dict[str, Census]
    commas: dict[str, bool | None]
    types: dict[str, pl.DataType]


def decimal_commas(layout: CsvLayout, censuses: dict[str, Census]) -> dict[str, bool | None]:
    """For each column, whether its decimal mark is a comma; None if the file does not tell."""
    marks = {census.decimal_mark() for census in censuses.values()} - {None}
    if len(marks) == 1:
        return dict.fromkeys(censuses, marks == {"comma"})
    commas: dict[str, bool | None] = {}
    for name, census in censuses.items():
        has_commas = census.counts["comma"] or census.counts["either_comma"]
        # Files with semicolons come from places where 1.234 may well be a thousand.
        may_group = layout.separator == ";" and not census.counts["point"]
        commas[name] = None if has_commas or may_group else False
    return commas


def settle_types(
    entries: list[Entry], footers: list[Footer], hints: Hints, options: CsvOptions
) -> tuple[list[Footer], dict[str, str], dict[str, str]]:
    """The footers with their schemas filled in, and the source's doubts and examples."""
    files = [footer.details for footer in footers if isinstance(footer.details, Details)]
    names = dict.fromkeys(name for file in files for name in file.censuses)
    if files:
        require(options.schema, names, str(entries[0].location))
    types, doubts, examples = {}, {}, {}
    for name in names:
        columns = [(f.censuses[name], f.commas[name]) for f in files if name in f.censuses]
        whole = sum((census for census, _ in columns), Census())
        obstacle = next(filter(None, (census.obstacle(comma) for census, comma in columns)), None)
        hint = hints.get(name, pl.Null())
        if name in options.schema or is_text(hint):
            types[name] = options.schema.get(name, pl.String())
            if types[name].is_numeric() and obstacle and not whole.counts["id"]:
                raise DataError(f"Column {name!r} is not all numbers: {obstacle}.")
            continue
        is_whole = all(census.is_whole(comma) for census, comma in columns)
        types[name] = _inferred(whole, obstacle, is_whole, wants_numbers=hint.is_numeric())
        if types[name] == pl.String and obstacle and whole.is_nearly_numeric():
            doubts[name] = (
                f"Column {name!r} looks numeric, but {obstacle}. If it is text, say so with "
                f"schema={{{name!r}: pl.String}} (--text)."
            )
        elif types[name] == pl.String and obstacle:
            examples[name] = obstacle.partition(". Correct")[0]
    return [_typed(footer, types) for footer in footers], doubts, examples


def _typed(footer: Footer, types: dict[str, pl.DataType]) -> Footer:
    if not isinstance(footer.details, Details):
        return footer
    own = {name: types[name] for name in footer.details.censuses}
    schema = pl.DataFrame(schema=own).to_arrow(compat_level=pl.CompatLevel.oldest()).schema
    return replace(footer, schema=schema, details=replace(footer.details, censuses={}, types=own))


def _inferred(
    census: Census, obstacle: str | None, is_whole: bool, *, wants_numbers: bool
) -> pl.DataType:
    if not census.values:
        return pl.Null()
    if census.counts["flag"] == census.values:
        return pl.Boolean()
    # Leading zeros mark a code, such as a postcode, unless numbers were asked for.
    if obstacle or (is_whole and census.counts["padded"] and not wants_numbers):
        return pl.String()
    return pl.Int64() if is_whole else pl.Float64()
