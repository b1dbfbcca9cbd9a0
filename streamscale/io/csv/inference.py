"""Type inference: the first read of CSV files, which finds their blocks and their columns' types.

It counts the kinds of cell in every row, and gives each column one type and each number one decimal
mark across all files. A block is tidy if one pattern, made from a sample of the first rows, matches
all of it. It then holds no kind of cell that the sample lacks, and need not be split into cells.
That saves 62% of the processor time of a fit. Matching the columns of untidy blocks against the
sample in the same way saves 60% there.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from typing import NamedTuple, TypeAlias

import polars as pl

from streamscale.base.columns import is_text, require
from streamscale.errors import DataError, SourceError
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import CsvFile, StrayQuotesError, utf8
from streamscale.io.csv.cells import CellCounts, count_kinds
from streamscale.io.csv.cutting import Tidy, blocks_of
from streamscale.io.csv.plain import CELL_KINDS
from streamscale.io.lake.files import Footer
from streamscale.io.source import CleanedHints, CsvFacts, Hints, UnusedText, Workers
from streamscale.runtime.tuning import TUNING

_EARLY_ROWS = 10_000
_SAMPLED_ROWS = 1_000
_WIDEST_PATTERN = 150  # With more columns, the automaton's states outgrow its cache.
_ByteRange: TypeAlias = tuple[CsvFile, int, int | None]


class Block(NamedTuple):
    """A CSV block: whole rows of text that are parsed at once, and where they lie in their file."""

    start: int
    size: int
    rows: int
    is_regular: bool  # Whether Polars can read it with nothing to trim, drop or mend.


@dataclass(frozen=True, eq=False)
class CsvDetails:
    """What the reader needs in `Footer.details`. `infer_types` fills in all after `nameless`."""

    file: CsvFile
    nameless: frozenset[str]
    blocks: Sequence[Block] = ()
    commas: dict[str, bool | None] = field(default_factory=dict)
    types: dict[str, pl.DataType] = field(default_factory=dict)
    options: CsvOptions = field(default_factory=CsvOptions)


def infer_types(
    footers: list[Footer], hints: Hints, options: CsvOptions, workers: Workers
) -> tuple[list[Footer], CsvFacts]:
    """Return the footers, with the rows and schemas of CSV files filled in, and what was found."""
    details = [footer.details for footer in footers if isinstance(footer.details, CsvDetails)]
    files = [own.file for own in details]
    if isinstance(hints, CleanedHints):
        names = dict.fromkeys(name for file in files for name in file.names)
        options = replace(options, stand_ins=hints.stand_ins(list(names)))
    findings, marks = _count_cells(files, options, workers)
    decimal_comma = options.decimal_comma
    if decimal_comma is None and len(marks) == 1:
        decimal_comma = "comma" in marks
    elif decimal_comma is None and not marks and isinstance(hints, CleanedHints):
        marks = _remembered(hints.decimal_comma, files, findings)
    # A spreadsheet's blank columns have neither a name nor a value.
    tables = [
        {n: c for n in own.file.names if (c := found.columns[n]).counts or n not in own.nameless}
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
        obstacle = next(filter(None, (column.obstacle(comma) for column, comma in columns)), None)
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
        if _inferred([(_early(whole, rows_above), columns[0][1])], hint) == pl.String:
            texts.append(name)
        lacks_only_a_mark = hint.is_numeric() and whole.numbers == whole.values
        if obstacle and (whole.is_nearly_numeric() or lacks_only_a_mark):
            doubts[name] = (
                f"Column {name!r} looks numeric, but {obstacle}. If it holds amounts, name it in "
                "Number or in a step that scales. If it is text, say so with "
                f"schema={{{name!r}: pl.String}} (--text)."
            )
        elif obstacle:
            examples[name] = obstacle.partition(". Correct")[0]
    unmarked = tuple(name for name in doubts if wholes[name].numbers == wholes[name].values)
    settled = zip(findings, commas, strict=True)
    return [
        _typed(footer, *next(settled), types, options)
        if isinstance(footer.details, CsvDetails)
        else footer
        for footer in footers
    ], CsvFacts(doubts, examples, tuple(texts), decimal_comma, tuple(options.schema), unmarked)


@dataclass
class _Findings:
    """What consecutive blocks hold. `familiar` counts a column's rows that matched the sample."""

    file: CsvFile
    start: int
    end: int
    blocks: list[Block] = field(default_factory=list)
    columns: dict[str, CellCounts] = field(default_factory=lambda: defaultdict(CellCounts))
    familiar: Counter[str] = field(default_factory=Counter)
    rows: int = 0

    def count(self, columns: dict[str, CellCounts]) -> None:
        """Add the cell counts of the rows that come next."""
        for name, column in columns.items():
            self.columns[name] += column.below(self.rows)

    def add_block(self, size: int, rows: int, *, is_regular: bool) -> None:
        self.blocks.append(Block(self.end, size, rows, is_regular))
        self.end, self.rows = self.end + size, self.rows + rows

    def add(self, later: "_Findings") -> None:
        self.count(later.columns)
        self.blocks += later.blocks
        self.familiar += later.familiar
        self.end, self.rows = later.end, self.rows + later.rows


@dataclass(frozen=True)
class _CellCounter:
    """Counts the kinds of cell in files. `sample` has the counts of the first `sampled` rows."""

    options: CsvOptions
    sample: dict[str, CellCounts] = field(default_factory=dict)
    sampled: int = 0

    def after_sampling(self, file: CsvFile) -> "_CellCounter":
        try:
            blocks = blocks_of(file, file.start, None, self.options, size=TUNING.csv_sample_bytes)
            text, _ = next(blocks, (b"", 0))
        except StrayQuotesError:
            return self.after_sampling(_unquoted(file))
        cells = file.cells(utf8(text)).head(_SAMPLED_ROWS)
        return _CellCounter(self.options, count_kinds(cells, file, self.options), len(cells))

    def __call__(self, files: list[CsvFile], workers: Workers) -> Iterator[_Findings]:
        """Yield the findings of each file, whose byte ranges are counted in parallel.

        Each range is read as if a row began at its first line, and again if none did.
        """
        ranges = [(file, *ends) for file in files for ends in _byte_ranges(file)]
        guesses = iter(workers.map(self._attempt, ranges))
        for file in files:
            own = list(islice(guesses, len(_byte_ranges(file))))
            try:
                yield self._joined(file, own, workers)
            except StrayQuotesError:
                yield from self([_unquoted(file)], workers)

    def _joined(
        self, file: CsvFile, guesses: list[_Findings | None], workers: Workers
    ) -> _Findings:
        whole = _Findings(file, file.start, file.start)
        for guess, (_, stop) in zip(guesses, _byte_ranges(file), strict=True):
            found = guess
            if found is None or found.start != whole.end:
                [found] = workers.map(self._reread, [(file, whole.end, stop)])
            whole.add(found)
        for name, rows in whole.familiar.items():
            like = self.sample.get(name, CellCounts()).times(rows / self.sampled)
            whole.columns[name] = like + whole.columns[name]
        return whole

    def _attempt(self, ranges: list[_ByteRange]) -> list[_Findings | None]:
        found: list[_Findings | None] = []
        for file, start, stop in ranges:
            try:
                line = b""
                if start > file.start:
                    with file.open(start) as stream:
                        line = stream.readline(TUNING.longest_csv_line)
                found.append(self._count_range(file, start + len(line), stop))
            except SourceError:  # The second reading reports it, unless the start was to blame.
                found.append(None)
        return found

    def _reread(self, ranges: list[_ByteRange]) -> list[_Findings]:
        return [self._count_range(*ends) for ends in ranges]

    def _count_range(self, file: CsvFile, start: int, stop: int | None) -> _Findings:
        found = _Findings(file, start, start)
        for text, rows in blocks_of(file, start, stop, self.options, self._tidy(file)):
            if rows:
                found.familiar.update(dict.fromkeys(file.names, rows))
                found.add_block(len(text), rows, is_regular=True)
            else:
                self._classify(file, text, found)
            del text
        return found

    def _classify(self, file: CsvFile, text: str | bytes, found: _Findings) -> None:
        cells, is_regular = file.split(utf8(text))
        if len(cells):
            alike: dict[str, list[str]] = defaultdict(list)
            for place, name in enumerate(file.names if self.sampled else ()):
                alike[self._cell_pattern(name, r"[\s\S]")].append(str(place))
            tests = [pl.col(at).str.contains(f"^({form})?$").all() for form, at in alike.items()]
            known = [column.name for column in cells.select(tests) if column.item()]
            found.familiar.update({file.names[int(place)]: len(cells) for place in known})
            found.count(count_kinds(cells.drop(known), file, self.options))
        found.add_block(len(text), len(cells), is_regular=is_regular)

    def _cell_pattern(self, name: str, character: str, escape: str = "") -> str:
        forms = self.sample.get(name, CellCounts()).forms(character, escape)
        nulls = [null for null in self.options.nulls_in(name) if re.fullmatch(r"[\w./+-]+", null)]
        return "|".join([*forms, *map(pl.escape_regex, nulls)]) or r"[^\s\S]"

    def _tidy(self, file: CsvFile) -> Tidy | None:
        """Return what a tidy block looks like, if the sample shows that."""
        columns = [self.sample.get(name, CellCounts()) for name in file.names]
        # One column must have a value, since a blank row is not counted.
        full = next((x for x in columns if x.values >= self.sampled > 0), None)
        if full is None or not file.is_standard or file.separator not in ",;\t|":
            return None
        familiar = (x.familiar if x is full else {*x.familiar, "empty"} for x in columns)
        kinds = bytes(sum(CELL_KINDS.get(kind, 0) for kind in own) for own in familiar)
        if len(columns) > _WIDEST_PATTERN:
            return Tidy(kinds, "")
        separator, cells = f"[{file.separator}]", []
        for name, column in zip(file.names, columns, strict=True):
            bare = self._cell_pattern(name, rf'[^"{file.separator}\r\n]')
            quoted = self._cell_pattern(name, r'[^"]', escape='|""')
            cells.append(f'({bare}|"({quoted})"' + (")" if column is full else '|"")?'))
        return Tidy(kinds, rf"({separator.join(cells)}(\r?\n|$))+")


def _count_cells(
    files: list[CsvFile], options: CsvOptions, workers: Workers
) -> tuple[list[_Findings], set[str]]:
    """Return what each file holds, and the decimal marks that the source's numbers show."""
    counters = [_CellCounter(options)]
    if sum(file.entry.size for file in files) > TUNING.csv_sample_bytes:
        counters.insert(0, counters[0].after_sampling(files[0]))
    for counter in counters:
        findings = list(counter(files, workers))
        wholes = _summed(found.columns for found in findings).values()
        numeric = [column for column in wholes if column.numbers == column.values]
        marks = {mark for mark in ("point", "comma") for column in numeric if column.counts[mark]}
        if len(marks) < 2 or len(files) == 1:  # With both marks, count again with no sample.
            break
    return findings, marks


def _remembered(comma: bool | None, files: list[CsvFile], findings: list[_Findings]) -> set[str]:
    """Return the mark of an earlier source, unless 1,234 between semicolons contradicts it."""
    if comma:
        return {"comma"}
    is_in_doubt = comma is None or any(
        file.separator == ";" and column.counts["either_comma"]
        for file, found in zip(files, findings, strict=True)
        for column in found.columns.values()
    )
    return set() if is_in_doubt else {"point"}


def _early(column: CellCounts, rows_above: dict[str, int]) -> CellCounts:
    """Return one cell of each kind that the column shows in the source's first rows."""
    early = {k: e for k, e in column.examples.items() if rows_above[e.file] + e.row <= _EARLY_ROWS}
    return CellCounts(Counter(early.keys()), early)


def _summed(tables: Iterable[dict[str, CellCounts]]) -> dict[str, CellCounts]:
    wholes: dict[str, CellCounts] = {}
    for name, column in (pair for table in tables for pair in table.items()):
        wholes[name] = wholes.get(name, CellCounts()) + column
    return wholes


def _commas(
    table: dict[str, CellCounts], separator: str, marks: set[str], options: CsvOptions
) -> dict[str, bool | None]:
    """Return, for each column of a file, whether its decimal mark is a comma. None is unknown."""
    if options.decimal_comma is not None:
        return dict.fromkeys(table, options.decimal_comma)
    own = {mark for column in table.values() if (mark := column.decimal_mark())}
    if len(settled := marks if len(marks) == 1 else own) == 1:
        return dict.fromkeys(table, settled == {"comma"})
    commas: dict[str, bool | None] = {}
    for name, column in table.items():
        has_commas = column.counts["comma"] or column.counts["either_comma"]
        # Files with semicolons come from places where 1.234 may well be a thousand.
        may_group = (separator == ";" or (marks and not own)) and not column.counts["point"]
        commas[name] = None if has_commas or may_group else False
    return commas


def _typed(
    footer: Footer,
    found: _Findings,
    commas: dict[str, bool | None],
    types: dict[str, pl.DataType],
    options: CsvOptions,
) -> Footer:
    own = {name: types[name] for name in commas}
    schema = pl.DataFrame(schema=own).to_arrow(compat_level=pl.CompatLevel.oldest()).schema
    details = replace(
        footer.details,
        file=found.file,
        blocks=found.blocks,
        commas=commas,
        types=own,
        options=options,
    )
    groups = tuple(block.rows for block in found.blocks) if details.file.is_seekable else ()
    reading = details.file.separator, details.file.start, commas, own, options
    file = details.file
    given = options.header_rows, options.skip_footer, options.quoted
    if given != (None, None, None) or not file.is_standard:
        reading += (file.dialect, given)  # type: ignore[assignment]
    groups = groups or (found.rows,)
    row_bytes = max((block.size // block.rows for block in found.blocks if block.rows), default=0)
    return replace(
        footer, schema=schema, groups=groups, details=details, reading=reading, row_bytes=row_bytes
    )


def _inferred(columns: list[tuple[CellCounts, bool | None]], hint: pl.DataType) -> pl.DataType:
    """Return a column's type, from its cell counts and its decimal mark in each file."""
    whole = sum((column for column, _ in columns), CellCounts())
    if not whole.values:
        return pl.Null()
    if whole.counts["flag"] == whole.values:
        return pl.Boolean()
    if any(column.obstacle(comma) for column, comma in columns):
        return pl.String()
    # Leading zeros or a bare E mark a code, such as a postcode, unless numbers were asked for.
    fractions = sum(column.fractions(comma) for column, comma in columns)
    if not fractions and (whole.counts["padded"] or whole.counts["code"]) and not hint.is_numeric():
        return pl.String()
    return pl.Float64() if fractions or whole.counts["code"] else pl.Int64()


def _byte_ranges(file: CsvFile) -> list[tuple[int, int | None]]:
    # The last range must be long enough to hold any footer, and the rows that it differs from.
    end = file.entry.size - TUNING.csv_sample_bytes if file.is_seekable else 0
    cuts = range(file.start, end, TUNING.csv_task_bytes)[1:]
    return list(zip([file.start, *cuts], [*cuts, None], strict=True))


def _unquoted(file: CsvFile) -> CsvFile:
    return replace(file, dialect=file.dialect._replace(quoted=False))
