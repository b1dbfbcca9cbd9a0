"""Finding the separator and the header in the first lines of a file."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from streamscale.core.errors import SourceError
from streamscale.sources.csv.options import CsvOptions

_SEPARATORS = "\t;|,"  # On a tie the rarer wins, since a comma also turns up inside values.
_MOST_TITLES = 20
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class CsvLayout:
    """`skipped` counts the lines before the first row of data. A nameless column has ''."""

    separator: str
    skipped: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    starts_after: int
    ends_on: int

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def numbers(self) -> list[str]:
        return [cell for cell in self.cells if _NUMBER.fullmatch(cell)]


def find_layout(lines: list[str], options: CsvOptions, file: object) -> CsvLayout:
    """`lines` start after any that `skip_rows` covers."""
    skipped, separator = options.skip_rows or 0, options.separator
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's own hint.
        lines, skipped, separator = lines[1:], skipped + 1, separator or declared[1]
    candidates = separator or _SEPARATORS
    splits = {candidate: _split(lines, candidate) for candidate in candidates}
    separator = max(candidates, key=lambda candidate: _agreement(splits[candidate]))
    if not splits[separator]:
        raise SourceError(f"{file} is empty.")
    rows = splits[separator]
    if not _agreement(rows) and options.separator is None:  # One column, whatever it holds.
        separator, rows = "\t", splits.get("\t", rows)

    width = _usual_width(rows)
    first = 0 if options.skip_rows is not None else _count_titles(rows, width)
    header = rows[first]
    if not options.has_header:
        names = tuple(f"column_{number}" for number in range(1, width + 1))
        return CsvLayout(separator, skipped + header.starts_after, names)
    above = rows[first - 1] if first else None
    if options.skip_rows is None and _looks_like_data(header, above, width):
        if above and (separator, width) == (",", 2) and options.decimal_comma:  # One column.
            return CsvLayout(";", skipped + above.ends_on, (above.cells[0],))
        raise SourceError(
            f"Line {skipped + header.starts_after + 1} of {file} should be the header but "
            f"looks like data: {separator.join(header.cells)[:80]!r}. Say which with "
            "skip_rows (--skip-rows), has_header=False (--no-header), separator "
            "(--separator) or decimal_comma (--decimal-comma)."
        )
    return CsvLayout(separator, skipped + header.ends_on, tuple(header.cells))


def _looks_like_data(header: _Row, above: _Row | None, width: int) -> bool:
    """Whole numbers make fair names, as years do, unless the row above could be the header."""
    has_fractions = not all(map(str.isdigit, header.numbers))
    if len(header.numbers) == len(header.filled):
        return has_fractions or above is not None
    if above is None or len(above.filled) == 1 or not header.numbers:
        return False
    return has_fractions or len(above.filled) == width - 1


def _split(lines: list[str], separator: str) -> list[_Row]:
    """The rows that are not blank."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows, before = [], 0
    try:
        for cells in reader:
            rows.append(_Row([cell.strip() for cell in cells], before, reader.line_num))
            before = reader.line_num
    except csv.Error:  # A quote that never closes under this separator.
        pass
    return [row for row in rows if row.filled]


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _agreement(rows: list[_Row]) -> int:
    """How many rows this separator splits the same way, if it splits them at all."""
    width = _usual_width(rows) if rows else 1
    return sum(len(row.cells) == width for row in rows) if width > 1 else 0


def _count_titles(rows: list[_Row], width: int) -> int:
    """A title fills few of the columns. Spreadsheets pad it with separators."""
    for place, row in enumerate(rows[:-1]):
        wordy = takewhile(lambda later: not later.numbers, rows[place + 1 : place + _MOST_TITLES])
        is_outdone = any(len(later.filled) > len(row.filled) for later in wordy)
        is_sparse = len(row.cells) < width or len(row.filled) <= width / 2
        is_lone = width > 1 and len(row.filled) == 1 and bool(row.cells[0])
        is_comment = row.cells[0].startswith("#") and len(row.cells) != width
        if not ((is_outdone and is_sparse) or is_lone or is_comment or len(row.cells) < width - 1):
            return place
    return len(rows) - 1
