"""The rows at a table's edges that are not data: units below its header, and notes and totals.

Such a row is known by how it differs from the rows beside it. It is left out only if it holds no
value of its own. If it might, the file is refused, and the message names the option that decides.
"""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from math import isclose
from typing import Any, NamedTuple

import polars as pl

from streamscale.errors import SourceError
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import CsvFile, Dialect, utf8
from streamscale.io.csv.cells import MARKERS

_MOST_UNITS = 3  # Data loggers write the unit, the method and a rule.
_MOST_COLUMNS = 40  # The first ones are enough to judge a row by.
_TAIL_LINES = 200
_LONG = 50  # If so many rows are alike, one that differs does not do so by chance.
_MISSING = {"", "missing", "unknown", *MARKERS}

_FIGURE = re.compile(r"(?i)[\W_]*\d[\d\W]*([etz][\d\W]*)*|[+-]?inf(inity)?|true|false")
_QUANTITY = re.compile(r"(?![(\[]|1/|10\^|1,?000\W|\d+[snd]$)\W*\d.*")  # Such as 12kg, but not 1/s.
_RULE = re.compile(r"[-=_+: ]+")
_UNIT = re.compile(
    r"[(\[].*[)\]]|\S*[/°%µμ²³$€£]\S*|\d+[snd]"
    r"|(?i:deg\w*|[kcmnu]?[gms]|[hkm]?pa|[km]?wh?|[km]?hz|pp[mb]|m[lv23]|usd|eur|gbp|years|percent)"
    r"|(?i:celsius|kelvin|fahrenheit|knots|mph|met(re|er)s|seconds|minutes|hours|days|tonnes)"
)
# A cell that begins, ends or goes on as a remark does.
_SIGNS = [
    re.compile(pattern)
    for pattern in (r"^[^\w\s]", r"[^\W\d]:(\s|$)", r"\w\s.*\.$", r"(?i)^(end|eof|trailer)\b")
]
_REMARK = re.compile(
    r"(?i)page \d+( of |/)\d|(data )?(sources?|notes?) ?:|end of |(row|record) count|copyright |©"
    r"|confidential|(report )?(generated|printed|exported|created|downloaded) (on|at|by|\d)"
)
_TOTALS = r"(grand |sub-?)?totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*|итого|合[計计]"
_TOTAL = re.compile(rf"(?i)\W*({_TOTALS}|average|mean)\W*")
_SUMMARY = re.compile(rf"(?i).*\b({_TOTALS})\b.*|\W*(average|avg|mean|median|min|max|count|std)\W*")


class Row(NamedTuple):
    """A row's trimmed cells, and the lines that it takes."""

    cells: list[str]
    starts_after: int
    ends_on: int

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def label(self) -> str:
        return self.filled[0]

    @property
    def is_rule(self) -> bool:
        return all(map(_RULE.fullmatch, self.filled)) and max(map(len, self.filled)) > 2


def rows_in(lines: Sequence[str], dialect: Dialect) -> list[Row]:
    """Return the rows that are not blank."""
    reader = csv.reader(
        dialect.tabbed(pl.Series(lines, dtype=pl.String)) if dialect.spaces else lines,
        delimiter=dialect.separator,
        skipinitialspace=dialect.separator != " ",
        quoting=csv.QUOTE_NONE if dialect.quoted is False else csv.QUOTE_MINIMAL,
    )
    rows, before = [], 0
    with suppress(csv.Error):  # A quote never closes under this separator.
        for given in reader:
            cells = list(map(str.strip, given))
            if dialect.quoted is False:
                cells = [re.sub(r'^"([^"]*)"$', r"\1", cell) for cell in cells]
            rows.append(Row(cells, before, reader.line_num))
            before = reader.line_num
    return [row for row in rows if any(row.cells)]


class _Body:
    """Some ordinary rows, which show what the table's columns look like."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows

    def column(self, place: int) -> list[str]:
        return [row.cells[place] if place < len(row.cells) else "" for row in self.rows]

    def has_figures(self, place: int) -> bool:
        """Return whether a column holds only numbers, dates or times."""
        cells = filter(_is_value, self.column(place))
        return bool(_FIGURE.fullmatch(next(cells, ""))) and all(map(_FIGURE.fullmatch, cells))

    def odd_cells(self, row: Row) -> list[str]:
        """Return the row's words that stand where figures belong."""
        cells = enumerate(row.cells[:_MOST_COLUMNS])
        return [
            x for n, x in cells if _is_value(x) and not _FIGURE.fullmatch(x) and self.has_figures(n)
        ]

    def signs(self, row: Row) -> int:
        """Count the ways in which a row's first cell looks like a remark, as none above it does."""
        cell, above = row.label, self.column(row.cells.index(row.label))
        is_wordy = len(cell.split()) > 1 + max(len(x.split()) for x in above)
        marks = [sign for sign in _SIGNS if sign.search(cell)]
        is_remark = _REMARK.match(cell) and not any(map(_REMARK.match, above))
        return (
            2 * bool(is_remark) + is_wordy + sum(not any(map(sign.search, above)) for sign in marks)
        )


def count_units(rows: Sequence[Row]) -> int:
    """Count the rows, of those below a header, that give units or rule it off."""
    for count in range(min(_MOST_UNITS, len(rows) - 1), 0, -1):
        if not any(map(_FIGURE.fullmatch, rows[count - 1].cells)):
            # The last rows may be a footer.
            body = _Body(rows[count : count + max((len(rows) - count) // 2, 2)][:_LONG])
            if all(_is_heading(row, body) for row in rows[:count]):
                return count
    return 0


def _is_heading(row: Row, body: _Body) -> bool:
    if row.is_rule:
        return True
    if any(_FIGURE.fullmatch(x) or _QUANTITY.fullmatch(x) for x in row.cells):
        return False
    odd = body.odd_cells(row)
    has_only_these = len(odd) == sum(map(_is_value, row.cells))
    lacks_label = not row.cells[0] and all(body.column(0))
    return any(map(_UNIT.fullmatch, odd)) or (has_only_these and len(odd) + lacks_label > 1)


def footer_size(
    file: CsvFile, text: Any, options: CsvOptions, above: Callable[[int], Iterable[pl.DataFrame]]
) -> int:
    """Return the length of the notes and totals that end `text`, which ends the file.

    `above` yields the cells of the whole file, without an end of a given length.
    """
    lines = _last_lines(file, text, _TAIL_LINES + (options.skip_footer or 0))
    decoded = [utf8(line).decode() for line in lines]
    found = rows_in(decoded, file.dialect)
    rows = [row for row in found if options.skip_footer is not None or not row.is_rule]

    def size(kept: int) -> int:
        if rows[kept - 1 : kept] == found[-1:]:
            return 0
        return sum(map(len, lines[rows[kept - 1].ends_on if kept else 0 :]))

    if options.skip_footer is not None:
        return size(max(len(rows) - options.skip_footer, 0))
    if not rows:
        return 0
    tail = _Tail(file, decoded, rows)
    if (kept := tail.without_notes()) == len(rows):
        tail.check_whole()
    kept = tail.without_totals(kept, options, lambda kept: above(size(kept)))
    # A quote that never closes makes one cell of many rows, which must not pass for a note.
    return 0 if kept < len(rows) and file.ends_in_quotes(utf8(text)) else size(kept)


def _last_lines(file: CsvFile, text: Any, count: int) -> list[Any]:
    """Return about so many lines, from the start of a row."""
    reach = 1 << 14
    while len(lines := utf8(text[-reach:]).splitlines(True)) <= count and reach < len(text):
        reach *= 4
    lines = lines[-count:] if reach < len(text) or len(lines) > count else lines
    is_open = False
    if any(b'"' in line for line in lines):
        is_open = file.ends_in_quotes(utf8(text)[: -sum(map(len, lines))])
    while is_open and lines:
        is_open = file.ends_in_quotes(b'"' + lines.pop(0))
    return [line.decode() for line in lines] if isinstance(text, str) else lines


class _Tail:
    """The last rows of a file."""

    def __init__(self, file: CsvFile, lines: Sequence[str], rows: Sequence[Row]) -> None:
        self.file, self.lines, self.rows = file, lines, rows
        self.width = len(file.names)

    def without_notes(self) -> int:
        """Return how many rows come before the notes, which fill one cell each."""
        rows = self.rows
        first = len(rows) - len(list(takewhile(self._is_unlike_data, reversed(rows))))
        if not 0 < first < len(rows):
            return len(rows)
        body = _Body(rows[:first])
        are_full = all(len(row.cells) >= self.width for row in body.rows)
        # Where other rows have one cell too, such a row needs more to set it apart.
        has_lone = self.width == 1 or any(len(row.filled) == 1 for row in body.rows)
        has_gaps = any(self._is_set_off(place) for place in range(1, first))
        for place, row in enumerate(rows[first:], first):
            is_lone = self._is_lone(row)
            signs = [
                body.signs(row),
                self._is_set_off(place) and not has_gaps,
                row.label in body.odd_cells(row) and not _is_cut(row.label, body),
                are_full and not has_lone and len(row.cells) != self.width,
                is_lone and any(_TOTAL.fullmatch(x.label) for x in rows[place - 1 : place + 1]),
            ]
            if sum(signs) < 2 or _FIGURE.fullmatch(" ".join(row.filled) if is_lone else row.label):
                continue
            if not all(map(self._is_lone, rows[place:])):
                raise self._refusal(place, "looks like a footer, not like the rows above it")
            return place
        return len(rows)

    def check_whole(self) -> None:
        """Refuse a last row that seems cut short, as by a download or a copy that was stopped."""
        if len(self.rows) < 2 or self.width == 1:
            return
        last, body = self.rows[-1], _Body(self.rows[:-1])
        is_open, is_long = self.lines[-1][-1] not in "\r\n", len(body.rows) >= _LONG
        if len(last.cells) < self.width:
            is_cut = (is_open or is_long) and all(len(x.cells) >= self.width for x in body.rows)
        elif is_cut := is_open and is_long and last.ends_on == len(self.lines):
            above, cell = body.column(len(last.cells) - 1), last.cells[-1]
            if all("." in x for x in above) and cell:  # Then the decimals may have one length.
                above, cell = [x[x.index(".") :] for x in above], "." + cell.partition(".")[2]
            lengths = set(map(len, above))
            is_cut = len(cell) < min(lengths) and (not cell or len(lengths) == 1)
            is_cut &= last.cells[-1].lower() not in MARKERS and all(map(_FIGURE.fullmatch, above))
        if is_cut:
            raise self._refusal(len(body.rows), "is incomplete, so the file may be cut short")

    def without_totals(
        self, kept: int, options: CsvOptions, above: Callable[[int], Iterable[pl.DataFrame]]
    ) -> int:
        """Return how many of the `kept` rows come before totals that are labelled and add up."""
        rows = self.rows[:kept]
        labelled = list(takewhile(lambda x: _SUMMARY.fullmatch(x.label), reversed(rows[1:])))
        while labelled and not re.search(f"(?i){_TOTALS}|average|mean", labelled[-1].label):
            labelled.pop()  # Max may be a name.
        first = kept - max(len(labelled), 1)
        if first < 1 or len(rows[first].filled) < 2 - (not rows[first].cells[0]):
            return kept
        row, body = rows[first], _Body(rows[:first])
        at = row.cells.index(row.label)
        amounts = {n: x for n, x in enumerate(row.cells[: self.width]) if _amounts(x)}
        is_odd = bool(body.odd_cells(row)) or (at > 0 and all(body.column(0)))
        is_declared = at < self.width and self.file.names[at] in options.schema
        if is_declared or at >= self.width or not (labelled or is_odd or _towers(amounts, body)):
            return kept
        sums, addends, repeats = _sums(above(first), amounts, at, row.label)
        matches = sum(
            addends[n] > 2 and any(map(_adds_up, _amounts(x), sums[n])) for n, x in amounts.items()
        )
        if labelled and repeats:
            return kept
        if labelled and matches:
            return first
        if labelled and _TOTAL.fullmatch(row.label):
            remedy = f" or schema={{{self.file.names[at]!r}: pl.String}} (--text)"
            problem = f"is labelled {row.label!r}, so it looks like a summary of the others"
            raise self._refusal(first, problem, remedy)
        is_telling = is_odd or matches > 1 or max(addends.values(), default=0) > 4
        if matches and is_telling and 2 * matches >= len(amounts):
            raise self._refusal(first, "is the sum of the rows above it")
        return kept

    def _is_unlike_data(self, row: Row) -> bool:
        if self.width == 1:
            return not _FIGURE.fullmatch(row.label) and " " in row.label
        is_remark = _REMARK.match(row.label) and _FIGURE.fullmatch(self.rows[0].label)
        return len(row.cells) < self.width or self._is_lone(row) or bool(is_remark)

    def _is_lone(self, row: Row) -> bool:
        """Return whether a row is one cell, or a sentence that its commas or spaces have split."""
        if len(row.filled) == 1:
            return bool(row.cells[0])
        if self.file.dialect.spaces or self.file.separator == " ":
            return len(row.cells) != self.width or _SIGNS[0].search(row.cells[0]) is not None
        return self._is_prose(row) and not self._is_prose(self.rows[0])

    def _is_prose(self, row: Row) -> bool:
        line, mark = self.lines[row.starts_after].rstrip(), self.file.separator
        return line.rstrip(mark).count(mark) == line.count(f"{mark} ")

    def _is_set_off(self, place: int) -> bool:
        return self.rows[place].starts_after > self.rows[place - 1].ends_on

    def _refusal(self, place: int, problem: str, remedy: str = "") -> SourceError:
        shown = self.lines[self.rows[place].starts_after].strip()[:80]
        return SourceError(
            f"The row {shown!r} at the end of {self.file.entry.location} {problem}. Leave it out "
            f"with skip_footer={len(self.rows) - place} (--skip-footer) or, if it is data, give "
            f"skip_footer=0{remedy}."
        )


def _is_value(cell: str) -> bool:
    return cell.lower() not in _MISSING


def _is_cut(cell: str, body: _Body) -> bool:
    return any(above.startswith(cell) for above in body.column(0))


def _amounts(cell: str) -> list[float]:
    """Return a cell's number under each decimal mark, or nothing if it is no amount."""
    digits = re.sub(r"[\s'$€£%]", "", cell)
    with suppress(ValueError):
        return [float(digits.replace(",", "")), float(digits.replace(".", "").replace(",", "."))]
    return []


def _towers(amounts: dict[int, str], body: _Body) -> bool:
    """Return whether most of a row's amounts could be totals, going by the last rows alone."""

    def could_be_total(place: int, mark: int, amount: float) -> bool:
        above = filter(None, map(_amounts, body.column(place)[-_LONG:]))
        total = 0.0
        for total in accumulate(abs(x[mark]) for x in above):
            if 0.99 * total > abs(amount):  # In an ordinary row this comes at once.
                return False
        return 0 < 0.99 * total <= abs(amount)

    count = sum(
        any(could_be_total(place, *reading) for reading in enumerate(_amounts(cell)))
        for place, cell in list(amounts.items())[:_MOST_COLUMNS]
    )
    return 2 * count >= min(len(amounts), _MOST_COLUMNS) > 0


def _adds_up(total: float, summed: float) -> bool:
    return total != 0 and isclose(total, summed, rel_tol=1e-4)


def _sums(
    blocks: Iterable[pl.DataFrame], places: Iterable[int], at: int, label: str
) -> tuple[dict[int, list[float]], dict[int, int], int]:
    """Return some columns' sums as `_amounts` reads them, their addends, and a label's repeats."""
    sums, addends, repeats = {n: [0.0, 0.0] for n in places}, dict.fromkeys(places, 0), 0
    for cells in blocks:
        repeats += int((cells.to_series(at).str.to_lowercase() == label.lower()).sum())
        for place, found in sums.items():
            digits = cells.to_series(place).str.replace_all(r"[\s'$€£%]", "")
            for mark, changes in enumerate([{",": ""}, {".": "", ",": "."}]):
                numbers = digits.str.replace_many(changes).cast(pl.Float64, strict=False)
                found[mark] += float(numbers.fill_nan(None).sum())
            addends[place] += int((numbers != 0).sum())
    return sums, addends, repeats
