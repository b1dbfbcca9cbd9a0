"""Finding the separator and the header in the first lines of a file."""

import re
from calendar import month_abbr, month_name
from collections import Counter
from dataclasses import dataclass
from itertools import dropwhile, pairwise, takewhile, zip_longest

from streamscale.errors import SourceError
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import Dialect
from streamscale.io.csv.cells import MARKERS
from streamscale.io.csv.margins import Row, count_units, rows_in

_SEPARATORS = "\t;|,"  # On a tie the rarer wins, since a comma also turns up inside values.
_MOST_TITLES = 20
_PERIOD = re.compile(r"(19|20)\d\d(\d\d){0,2}")
_JOINERS = {"of", "in", "per", "the", "and", "or"}
_MONTHS = {name.lower() for name in (*month_abbr, *month_name)}
_DIGIT = re.compile(r"\d")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class CsvLayout:
    """A file's dialect, the number of lines before its data, and its names ("" for none)."""

    dialect: Dialect
    skipped: int
    names: tuple[str, ...]


class _Row(Row):
    @property
    def numbers(self) -> list[str]:
        return [cell for cell in self.cells if _NUMBER.fullmatch(cell)]


def find_layout(lines: list[str], options: CsvOptions, file: object) -> CsvLayout:
    """Work out a file's layout from its first lines, after any that `skip_rows` covers."""
    skipped, separator = options.skip_rows or 0, options.separator
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel reads this hint.
        lines, skipped, separator = lines[1:], skipped + 1, separator or declared[1]
    if lines and re.fullmatch(r'"[^"]*"( "[^"]*")+\s*', lines[0]):  # R writes this by default.
        separator = separator or " "
    lines = _with_bare_header(lines) if options.has_header else lines
    dialect = _dialect(lines, separator, options.quoted)
    if not (rows := _split(lines, dialect)):
        raise SourceError(f"{file} is empty.")

    separator = dialect.separator
    width = _usual_width(rows)
    first = 0 if options.skip_rows is not None else _count_titles(rows, width)
    header = rows[first]
    if not options.has_header:
        names = tuple(f"column_{number}" for number in range(1, width + 1))
        return CsvLayout(dialect, skipped + header.starts_after, names)
    for place in range(max(first - 1, 0), first + 1):
        if _heads_row_labels(rows[place], rows[place + 1 :], lines, separator):
            return CsvLayout(dialect, skipped + rows[place].ends_on, ("", *rows[place].cells))
    above = rows[first - 1] if first else None
    if options.skip_rows is None and (
        _looks_like_data(header, above, width)
        or _is_like_the_rest(header, rows[first + 1 :])
        or _is_text_like_the_rest(header, rows[first + 1 :])
    ):
        if above and (separator, width) == (",", 2) and options.decimal_comma:  # It has one column.
            return CsvLayout(Dialect(";"), skipped + above.ends_on, (above.cells[0],))
        raise SourceError(
            f"Line {skipped + header.starts_after + 1} of {file} should be the header but "
            f"looks like data: {separator.join(header.cells)[:80]!r}. Say which with "
            "skip_rows (--skip-rows), has_header=False (--no-header), separator "
            "(--separator) or decimal_comma (--decimal-comma)."
        )
    units = (
        count_units(rows[first + 1 :]) if options.header_rows is None else options.header_rows - 1
    )
    last = rows[min(first + units, len(rows) - 1)]
    return CsvLayout(dialect, skipped + last.ends_on, tuple(header.cells))


def _with_bare_header(lines: list[str]) -> list[str]:
    """Remove the `# ` that NumPy puts before the names of columns that spaces part."""
    comments = list(takewhile(lambda line: line.startswith("#"), lines))
    if not 0 < (count := len(comments)) < len(lines):
        return lines
    names, cells = comments[-1][1:].split(), lines[count].split()
    if len(names) == len(cells) > 1 and all(map(_NUMBER.fullmatch, cells)):
        return ["\n"] * (count - 1) + [comments[-1][1:].lstrip(), *lines[count:]]
    return lines


def _looks_like_data(header: _Row, above: _Row | None, width: int) -> bool:
    """Return whether the header's numbers make it data.

    Whole numbers make fair names, as years do, unless the row above could be the header.
    """
    has_fractions = not all(map(str.isdigit, header.numbers))
    if len(header.numbers) == len(header.filled):
        return has_fractions or above is not None
    if above is None or len(above.filled) == 1 or not header.numbers:
        return False
    return has_fractions or len(above.filled) == width - 1


def _is_like_the_rest(header: _Row, body: list[_Row]) -> bool:
    """Return whether the header has numbers just where the rows do, and they are no labels."""
    numbers, below = header.numbers, [row.cells for row in body[:_MOST_TITLES]]
    is_bare = numbers == header.filled
    if not (numbers and below) or (is_bare and not header.cells[0]):
        return False
    periods_below = True
    for name, *cells in zip_longest(header.cells, *below, fillvalue=""):
        values = [cell for cell in cells if cell and cell.lower() not in MARKERS]
        is_numeric = 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values)
        if values and name and name.lower() not in MARKERS and is_numeric != (name in numbers):
            return False
        periods_below &= name not in numbers or all(map(_PERIOD.fullmatch, values))
    if all(map(_PERIOD.fullmatch, numbers)):
        return periods_below
    if not all(map(str.isdecimal, numbers)) or header.filled[-len(numbers) :] != numbers:
        return True
    if is_bare and numbers[0] != "0" and all(c.isdecimal() for r in below for c in r if c):
        return True  # Unlike pandas' 0,1,2, the series 1,2,3 may well be a row of whole numbers.
    steps = {int(later) - int(number) for number, later in pairwise(numbers)}
    counts_up = steps == {1} and int(numbers[0]) <= 1
    is_even = len(steps) == 1 and min(steps) > 0 and len(numbers) > 2
    return not (counts_up or is_even or header.cells == ["0"])


def _is_text_like_the_rest(header: _Row, body: list[_Row]) -> bool:
    """Return whether, with no numbers, half the header's cells look like those below."""
    if header.numbers or "" in header.cells or any(row.numbers for row in body):
        return False
    # Files that were joined end to end repeat their header.
    below = [row.cells for row in body if row.cells != header.cells]
    alike = 0
    for name, *cells in zip_longest(header.cells, *below, fillvalue=""):
        shape, digits = _DIGIT.subn("0", name)
        is_code = digits > 2 and {_DIGIT.sub("0", cell) for cell in cells if cell} == {shape}
        is_flag = {name.lower(), *map(str.lower, cells)} == {"true", "false"}
        alike += is_code or is_flag or bool(name and name in cells)
    return 2 * alike >= len(header.cells)


def _heads_row_labels(header: _Row, body: list[_Row], lines: list[str], separator: str) -> bool:
    """Return whether the header lacks a cell for row labels, as R's does.

    A title or an unquoted comma may look the same.
    """
    body = body[:-1] if len(body) > _MOST_TITLES else body  # The last may be cut short.
    if {len(row.cells) for row in body} != {len(header.filled) + 1} or "" in header.cells:
        return False
    if len({row.cells[0] for row in body}) < len(body) or not any(row.cells[-1] for row in body):
        return False
    texts = [lines[row.starts_after] for row in body]
    is_quoted = all(text[0] == '"' for text in [lines[header.starts_after], *texts])
    if header.numbers or not body[0].numbers:  # Then the next row may be the header.
        is_wordy = not any(row.numbers for row in body) and len(header.cells) > 1
        return is_quoted and (is_wordy or bool(body[0].numbers))
    may_be_split = separator == "," and all(re.search(r"\d,\d+\s*(,|$)|, ", t) for t in texts)
    return is_quoted or (len(header.cells) > 1 and not may_be_split)


def _split(lines: list[str], dialect: Dialect) -> list[_Row]:
    return [_Row(*row) for row in rows_in(lines, dialect)]


def _dialect(lines: list[str], separator: str | None, quoted: bool | None) -> Dialect:
    """Return the way of splitting under which the most lines have the same number of cells."""
    text = "".join(lines)
    marks = separator or [mark for mark in _SEPARATORS if mark in text] or "\t"
    dialects = [Dialect(mark, 0, quoted) for mark in marks]
    if quoted is None and "\t" in marks and len({x.count("\t") for x in lines if "\t" in x}) == 1:
        is_stray = any(x.count('"') % 2 and "\t" in x for x in lines)
        if is_stray and all(
            "\t" in x for x in dropwhile(lambda x: "\t" not in x, lines) if x.strip()
        ):
            dialects.append(Dialect("\t", 0, False))
    splits = {dialect: _split(lines, dialect) for dialect in dialects}
    best = max(splits, key=lambda dialect: _agreement(splits[dialect]))
    score = _agreement(rows := splits[best])
    if separator == " " or not (separator or (score and _has_header(rows, lines, best))):
        for spaced in (Dialect(" ", 0, quoted), Dialect("\t", 1, quoted), Dialect("\t", 2, quoted)):
            rows = _split(lines, spaced)
            is_padded = not spaced.spaces and rows and not all(rows[0].cells)
            own = 0 if is_padded else _agreement(rows)
            if (own > score or (own and spaced.spaces and _is_padded(splits[best], best))) and (
                separator or _is_table(rows, spaced)
            ):
                best, score, splits[spaced] = spaced, own, rows
    return best if score or separator else Dialect("\t", 0, quoted)  # It has one column.


def _has_header(rows: list[_Row], lines: list[str], dialect: Dialect) -> bool:
    """Return whether a separator splits a header, and not just the numbers below one."""
    width = max(_usual_width(rows) - 1, 2)
    first = next(row for row in rows if len(row.cells) >= width)
    has_fraction = dialect.separator == "," and re.search(r"\d,\d", lines[first.starts_after])
    return first is rows[0] or not (has_fraction or first.numbers)


def _is_padded(rows: list[_Row], dialect: Dialect) -> bool:
    return dialect.separator == " " and not all(rows[0].cells)


def _is_table(rows: list[_Row], dialect: Dialect) -> bool:
    """Return whether spaces part columns, and not the words of one column's names or dates."""
    width = _usual_width(rows)
    header, *body = (row.cells for row in rows if len(row.cells) == width)
    if not body or 2 * len(body) < len(rows) - _MOST_TITLES // 4:
        return False
    if dialect.spaces > 1:
        return True
    columns = [{x.lower() for x in cells} - {*MARKERS} for cells in zip(*body, strict=True)]
    numeric = [bool(cells) and all(map(_NUMBER.fullmatch, cells)) for cells in columns]
    if all(numeric) or not any(numeric):
        return all(numeric) or (width > 2 and len(body) == len(rows) - 1 >= _MOST_TITLES)
    is_phrase = not _JOINERS.isdisjoint(header) or any(x and x <= _MONTHS for x in columns)
    if width == 2:  # Such as 74 bhp, or Room 12.
        return len(columns[numeric[0]]) > (2 if numeric[0] else 1) and not is_phrase
    return not is_phrase


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _agreement(rows: list[_Row]) -> int:
    """Return how many rows this separator splits the same way, if it splits them at all."""
    width = _usual_width(rows) if rows else 1
    return sum(len(row.cells) == width for row in rows) if width > 1 else 0


def _count_titles(rows: list[_Row], width: int) -> int:
    """Count the titles above the header. A title fills few columns, though it may be padded."""
    for place, row in enumerate(rows[:-1]):
        wordy = takewhile(lambda later: not later.numbers, rows[place + 1 : place + _MOST_TITLES])
        is_outdone = any(len(later.filled) > len(row.filled) for later in wordy)
        is_sparse = len(row.cells) < width or len(row.filled) <= width / 2
        is_lone = width > 1 and len(row.filled) == 1 and bool(row.cells[0])
        is_comment = row.cells[0].startswith("#") and len(row.cells) != width
        if not ((is_outdone and is_sparse) or is_lone or is_comment or len(row.cells) < width - 1):
            return place
    return len(rows) - 1
