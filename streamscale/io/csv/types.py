"""Giving each column one type, and each number one decimal mark, across a source's CSV files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import polars as pl

from streamscale.base.columns import is_text, require
from streamscale.errors import DataError
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import CsvFile
from streamscale.io.csv.cells import CellCounts
from streamscale.io.csv.inference import Extent, Findings, Survey
from streamscale.io.lake.files import Footer
from streamscale.io.source import CleanedHints, CsvFacts, Hints, UnusedText, Workers
from streamscale.runtime.tuning import TUNING

_EARLY_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class Details:
    file: CsvFile
    nameless: frozenset[str]
    blocks: Sequence[Extent] = ()
    commas: dict[str, bool | None] = field(default_factory=dict)
    types: dict[str, pl.DataType] = field(default_factory=dict)
    options: CsvOptions = field(default_factory=CsvOptions)


def settle_types(
    footers: list[Footer], hints: Hints, options: CsvOptions, workers: Workers
) -> tuple[list[Footer], CsvFacts]:
    """The footers, with rows and schemas filled in for those of CSV files."""
    details = [footer.details for footer in footers if isinstance(footer.details, Details)]
    if not details:
        return footers, CsvFacts()
    files = [own.file for own in details]
    if isinstance(hints, CleanedHints):
        names = dict.fromkeys(name for file in files for name in file.names)
        options = replace(options, stand_ins=hints.stand_ins(list(names)))
    findings, marks = _surveyed(files, options, workers)
    decimal_comma = options.decimal_comma
    if decimal_comma is None and len(marks) == 1:
        decimal_comma = "comma" in marks
    elif decimal_comma is None and not marks and isinstance(hints, CleanedHints):
        marks = _remembered(hints.decimal_comma, files, findings)
    # A spreadsheet's blank columns have neither a name nor a value.
    tables = [
        {n: c for n in own.file.names if (c := found.censuses[n]).counts or n not in own.nameless}
        for own, found in zip(details, findings, strict=True)
    ]
    commas = [_commas(t, f.separator, marks, options) for t, f in zip(tables, files, strict=True)]
    wholes = _summed(tables)
    require(options.schema, wholes, str(files[0].entry.location))
    starts = accumulate((found.rows for found in findings), initial=0)
    rows_above = dict(zip((str(file.entry.location) for file in files), starts, strict=False))

    types: dict[str, pl.DataType] = {}
    doubts, examples, texts = {}, {}, []
    for name, whole in wholes.items():
        columns = [(t[name], c[name]) for t, c in zip(tables, commas, strict=True) if name in t]
        obstacle = next(filter(None, (census.obstacle(comma) for census, comma in columns)), None)
        hint = hints.get(name, pl.Null())
        if name in options.schema or is_text(hint):
            types[name] = options.schema.get(name, pl.String())
            if types[name].is_numeric() and obstacle and not whole.counts["id"]:
                raise DataError(f"Column {name!r} is not all numbers: {obstacle}.")
            if types[name] == pl.String:
                texts.append(name)
            continue
        types[name] = pl.String() if isinstance(hint, UnusedText) else _inferred(columns, hint)
        if types[name] != pl.String:
            continue
        early = {
            k: e for k, e in whole.examples.items() if rows_above[e.file] + e.row <= _EARLY_ROWS
        }
        if (
            _inferred([(CellCounts(Counter(early.keys()), early), columns[0][1])], hint)
            == pl.String
        ):
            texts.append(name)
        lacks_only_a_mark = hint.is_numeric() and whole.numbers == whole.values
        if obstacle and (whole.is_nearly_numeric() or lacks_only_a_mark):
            doubts[name] = (
                f"Column {name!r} looks numeric, but {obstacle}. If it is text, say so with "
                f"schema={{{name!r}: pl.String}} (--text)."
            )
        elif obstacle:
            examples[name] = obstacle.partition(". Correct")[0]
    settled = zip(findings, commas, strict=True)
    return [
        _typed(footer, *next(settled), types, options)
        if isinstance(footer.details, Details)
        else footer
        for footer in footers
    ], CsvFacts(doubts, examples, tuple(texts), decimal_comma)


def _surveyed(
    files: list[CsvFile], options: CsvOptions, workers: Workers
) -> tuple[list[Findings], set[str]]:
    """What each file holds, and the decimal marks that the source's numbers show."""
    surveys = [Survey(options)]
    if sum(file.entry.size for file in files) > TUNING.csv_sample_bytes:
        surveys.insert(0, surveys[0].after_sampling(files[0]))
    for survey in surveys:
        findings = list(survey(files, workers))
        wholes = _summed(found.censuses for found in findings).values()
        numeric = [census for census in wholes if census.numbers == census.values]
        marks = {mark for mark in ("point", "comma") for census in numeric if census.counts[mark]}
        if len(marks) < 2 or len(files) == 1:  # Else no file may borrow the sample's mark.
            break
    return findings, marks


def _remembered(comma: bool | None, files: list[CsvFile], findings: list[Findings]) -> set[str]:
    """The mark of an earlier source. But 1,234 between semicolons casts doubt on a point."""
    if comma:
        return {"comma"}
    is_in_doubt = comma is None or any(
        file.separator == ";" and census.counts["either_comma"]
        for file, found in zip(files, findings, strict=True)
        for census in found.censuses.values()
    )
    return set() if is_in_doubt else {"point"}


def _summed(tables: Iterable[dict[str, CellCounts]]) -> dict[str, CellCounts]:
    wholes: dict[str, CellCounts] = {}
    for name, census in (pair for table in tables for pair in table.items()):
        wholes[name] = wholes.get(name, CellCounts()) + census
    return wholes


def _commas(
    table: dict[str, CellCounts], separator: str, marks: set[str], options: CsvOptions
) -> dict[str, bool | None]:
    """For each column of a file, whether its decimal mark is a comma; None if nothing tells."""
    if options.decimal_comma is not None:
        return dict.fromkeys(table, options.decimal_comma)
    own = {mark for census in table.values() if (mark := census.decimal_mark())}
    if len(settled := marks if len(marks) == 1 else own) == 1:
        return dict.fromkeys(table, settled == {"comma"})
    commas: dict[str, bool | None] = {}
    for name, census in table.items():
        has_commas = census.counts["comma"] or census.counts["either_comma"]
        # Files with semicolons come from places where 1.234 may well be a thousand.
        may_group = (separator == ";" or (marks and not own)) and not census.counts["point"]
        commas[name] = None if has_commas or may_group else False
    return commas


def _typed(
    footer: Footer,
    found: Findings,
    commas: dict[str, bool | None],
    types: dict[str, pl.DataType],
    options: CsvOptions,
) -> Footer:
    own = {name: types[name] for name in commas}
    schema = pl.DataFrame(schema=own).to_arrow(compat_level=pl.CompatLevel.oldest()).schema
    details = replace(
        footer.details, blocks=found.blocks, commas=commas, types=own, options=options
    )
    groups = () if details.file.encoding else tuple(block.rows for block in found.blocks)
    reading = details.file.separator, details.file.start, commas, own, options
    groups = groups or (found.rows,)
    row_bytes = max((block.size // block.rows for block in found.blocks if block.rows), default=0)
    return replace(
        footer, schema=schema, groups=groups, details=details, reading=reading, row_bytes=row_bytes
    )


def _inferred(columns: list[tuple[CellCounts, bool | None]], hint: pl.DataType) -> pl.DataType:
    """From a column's census and decimal mark in each file."""
    whole = sum((census for census, _ in columns), CellCounts())
    if not whole.values:
        return pl.Null()
    if whole.counts["flag"] == whole.values:
        return pl.Boolean()
    if any(census.obstacle(comma) for census, comma in columns):
        return pl.String()
    # Leading zeros or a bare E mark a code, such as a postcode, unless numbers were asked for.
    fractions = sum(census.fractions(comma) for census, comma in columns)
    if not fractions and (whole.counts["padded"] or whole.counts["code"]) and not hint.is_numeric():
        return pl.String()
    return pl.Float64() if fractions or whole.counts["code"] else pl.Int64()
