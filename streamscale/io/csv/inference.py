"""The first read of a source, which finds its blocks and the kinds of cell in each column.

A block is tidy if one pattern, made from the source's first rows, matches all of it. It then holds
no kind of cell that those lack, and need not be split.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from streamscale.errors import SourceError
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import CsvFile, matches, utf8
from streamscale.io.csv.cells import CellCounts, take_census
from streamscale.io.source import Workers
from streamscale.runtime.tuning import TUNING

_TOTAL = r"(?i)((grand )?totals?|sum|summe|gesamt):?"
_SAMPLED_ROWS = 1_000
_WIDEST_PATTERN = 150  # With more columns, the automaton's states outgrow its cache.

Stretch: TypeAlias = tuple[CsvFile, int, int | None]


class Extent(NamedTuple):
    """Where a block lies in its file."""

    start: int
    size: int
    rows: int
    is_regular: bool  # Polars can read it unaided: there is nothing to trim, drop or mend.


@dataclass
class Findings:
    """Of consecutive blocks. `familiar` counts the rows in which a column was like the sample."""

    start: int
    end: int
    blocks: list[Extent] = field(default_factory=list)
    censuses: dict[str, CellCounts] = field(default_factory=lambda: defaultdict(CellCounts))
    familiar: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    last_row: tuple[str, ...] = ()

    def count(self, censuses: dict[str, CellCounts]) -> None:
        """Of the rows that come next."""
        for name, census in censuses.items():
            self.censuses[name] += census.below(self.rows)

    def add_block(self, size: int, rows: int, last: tuple[str, ...], *, is_regular: bool) -> None:
        self.blocks.append(Extent(self.end, size, rows, is_regular))
        self.end, self.rows, self.last_row = self.end + size, self.rows + rows, last

    def add(self, later: "Findings") -> None:
        self.count(later.censuses)
        self.blocks += later.blocks
        self.familiar += later.familiar
        self.end, self.rows = later.end, self.rows + later.rows
        self.last_row = later.last_row if later.rows else self.last_row


@dataclass(frozen=True)
class Survey:
    options: CsvOptions
    sample: dict[str, CellCounts] = field(default_factory=dict)
    sampled: int = 0

    def after_sampling(self, file: CsvFile) -> "Survey":
        with file.open(file.start) as stream:
            text = _lines(file, stream, TUNING.csv_sample_bytes)
            cells = file.cells(utf8(_to_row_end(file, stream, text)))
        cells = cells.head(_SAMPLED_ROWS)
        return Survey(self.options, take_census(cells, file, self.options), len(cells))

    def __call__(self, files: list[CsvFile], workers: Workers) -> Iterator[Findings]:
        """Each stretch is read as if a row began at its first line, and again if none did."""
        stretches = [(file, *ends) for file in files for ends in _stretches(file)]
        guesses = iter(workers.map(self._attempt, stretches))
        for file in files:
            whole = Findings(file.start, file.start)
            for _, stop in _stretches(file):
                found = next(guesses)
                if found is None or found.start != whole.end:
                    [found] = workers.map(self._reread, [(file, whole.end, stop)])
                whole.add(found)
            for name, rows in whole.familiar.items():
                like = self.sample.get(name, CellCounts()).times(rows / self.sampled)
                whole.censuses[name] = like + whole.censuses[name]
            self._refuse_totals(file, whole)
            yield whole

    def _attempt(self, stretches: list[Stretch]) -> list[Findings | None]:
        found: list[Findings | None] = []
        for file, start, stop in stretches:
            try:
                line = b""
                if start > file.start:
                    with file.open(start) as stream:
                        line = stream.readline(TUNING.longest_csv_line)
                found.append(self._stretch(file, start + len(line), stop))
            except SourceError:  # The second reading reports it, unless the start was to blame.
                found.append(None)
        return found

    def _reread(self, stretches: list[Stretch]) -> list[Findings]:
        return [self._stretch(*stretch) for stretch in stretches]

    def _stretch(self, file: CsvFile, start: int, stop: int | None) -> Findings:
        found, row = Findings(start, start), self._row_pattern(file)
        with file.open(start) as stream:
            while (left := TUNING.csv_block_bytes if stop is None else stop - found.end) > 0:
                if not (text := _lines(file, stream, min(left, TUNING.csv_block_bytes))):
                    break
                if rows := _tidy_rows(utf8(text), row):
                    found.familiar.update(dict.fromkeys(file.names, rows))
                    found.add_block(len(text), rows, (), is_regular=True)
                else:
                    self._classify(file, _to_row_end(file, stream, text), found)
                del text
        return found

    def _classify(self, file: CsvFile, text: str | bytes, found: Findings) -> None:
        cells, is_regular = file.split(utf8(text))
        if len(cells):
            alike: dict[str, list[str]] = defaultdict(list)
            for place, name in enumerate(file.names if self.sampled else ()):
                alike[self._cell_pattern(name, r"[\s\S]")].append(str(place))
            tests = [pl.col(at).str.contains(f"^({form})?$").all() for form, at in alike.items()]
            known = [column.name for column in cells.select(tests) if column.item()]
            found.familiar.update({file.names[int(place)]: len(cells) for place in known})
            found.count(take_census(cells.drop(known), file, self.options))
        last_row = cells.row(-1) if len(cells) else found.last_row
        found.add_block(len(text), len(cells), last_row, is_regular=is_regular)

    def _cell_pattern(self, name: str, character: str, escape: str = "") -> str:
        forms = self.sample.get(name, CellCounts()).forms(character, escape)
        nulls = [null for null in self.options.nulls_in(name) if re.fullmatch(r"[\w./+-]+", null)]
        return "|".join([*forms, *map(pl.escape_regex, nulls)]) or r"[^\s\S]"

    def _row_pattern(self, file: CsvFile) -> str:
        # One column must have a value, since a blank row is not counted.
        full = [
            n for n in file.names if self.sample.get(n, CellCounts()).values >= self.sampled > 0
        ]
        if not full or file.separator not in ",;\t|" or len(file.names) > _WIDEST_PATTERN:
            return ""
        separator, cells = f"[{file.separator}]", []
        for name in file.names:
            bare = self._cell_pattern(name, rf'[^"{file.separator}\r\n]')
            quoted = self._cell_pattern(name, r'[^"\r\n]', escape='|""')
            cells.append(f'({bare}|"({quoted})"' + (")" if name == full[0] else '|"")?'))
        return rf"({separator.join(cells)}(\r?\n|$))+"

    def _refuse_totals(self, file: CsvFile, found: Findings) -> None:
        """A spreadsheet's row of totals would pass for data, and ruin every statistic."""
        filled = [(n, cell) for n, cell in enumerate(found.last_row) if cell]
        if len(filled) < 2 or not re.fullmatch(_TOTAL, filled[0][1]):
            return
        (place, label), totals = filled[0], 0
        with file.open(file.start) as stream:
            for block in found.blocks:
                labels = file.cells(utf8(stream.read(block.size))).to_series(place)
                totals += int(labels.str.contains(f"^({_TOTAL})$").sum())
        if totals == 1 and (name := file.names[place]) not in self.options.schema:
            raise SourceError(
                f"The last row of {file.entry.location} is labelled {label!r}, so it looks like a "
                f"sum of the others. Delete it or, if it is data, give "
                f"schema={{{name!r}: pl.String}} (--text)."
            )


def _stretches(file: CsvFile) -> list[tuple[int, int | None]]:
    cuts = range(file.start, 0 if file.encoding else file.entry.size, TUNING.csv_stretch_bytes)[1:]
    return list(zip([file.start, *cuts], [*cuts, None], strict=True))


def _tidy_rows(block: bytes, pattern: str) -> int:
    """Zero, unless the pattern matches. A last row that may be a total needs a closer look."""
    last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
    if not pattern or re.search(_TOTAL.encode(), last_line) or not matches(block, pattern):
        return 0
    parts = np.array_split(np.frombuffer(block, np.uint8)[:-1], 32)  # Each fits the cache.
    return 1 + sum(int(np.count_nonzero(part == ord("\n"))) for part in parts)


def _lines(file: CsvFile, stream: IO[Any], size: int) -> Any:
    """About `size` of text, up to the end of a line."""
    text = stream.read(size) + stream.readline(TUNING.longest_csv_line)
    if len(text) >= size + TUNING.longest_csv_line:
        raise _endless(file)
    return text


def _to_row_end(file: CsvFile, stream: IO[Any], text: Any) -> Any:
    """A quoted cell may hold line ends."""
    room, lines = TUNING.longest_csv_line, []
    is_open = file.ends_in_quotes(utf8(text))
    while is_open and (line := stream.readline(room)):
        if (room := room - len(line)) <= 0:
            raise _endless(file)
        lines.append(line)
        if b'"' in utf8(line):
            is_open = file.ends_in_quotes(b'"' + utf8(line))
    return text + text[:0].join(lines)


def _endless(file: CsvFile) -> SourceError:
    return SourceError(
        f"{file.entry.location} has a row of over {TUNING.longest_csv_line:,} characters, or a "
        "quote that never closes. Correct the row."
    )
