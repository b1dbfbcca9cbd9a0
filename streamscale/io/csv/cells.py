"""The cells of CSV files: counting their kinds in a column, and parsing them once it has a type."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import ceil, isnan
from typing import NamedTuple

import polars as pl

from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import CsvFile

# These mean missing only among numbers or flags. In text, NA is Namibia and None may be an answer.
MARKERS = [
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "\\n"),
    *("-", "--", "\u2013", "\u2014", "?", "."),
]
_GAP = "[ \u00a0\u202f'\u2019]"
_EXPONENT = r"([eE][+-]?[0-9]+)?"
_COMMA_GROUPS = rf"[1-9][0-9]{{0,2}}((,|{_GAP})[0-9]{{3}})+"
_POINT_GROUPS = rf"[1-9][0-9]{{0,2}}((\.|{_GAP})[0-9]{{3}})+"
_AMOUNT = "[+-]?[0-9][0-9.,]*"

# The first pattern that matches gives a cell its kind.
_KINDS = {
    "id": r"^([0-9]+[eE][0-9]{4,}|0[0-9]+[eE][0-9]+|[+-]?[0-9]{19,})$",  # If it is over 64 bits.
    "padded": r"^(0[0-9]+|\+[0-9]{10,15})$",  # The latter is a telephone number.
    "whole": rf"^[+-]?([0-9]+|[1-9][0-9]{{0,2}}({_GAP}[0-9]{{3}})+)$",
    "either_point": r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$",
    "either_comma": r"^[+-]?[1-9][0-9]{0,2},[0-9]{3}$",
    "code": r"^([0-9]{2,}[eE][0-9]+|[0-9][eE][3-9][0-9]{2})$",  # No program prints 770 as 77E1.
    "power": r"^[0-9][eE][0-9]+$",
    "neutral": r"^[+-]?([0-9]+[eE][+-]?[0-9]+|(?i:inf|infinity))$",
    "point": rf"^[+-]?(([0-9]+\.[0-9]*|\.[0-9]+){_EXPONENT}|{_COMMA_GROUPS}(\.[0-9]*)?)$",
    "comma": rf"^[+-]?([0-9]*,[0-9]+{_EXPONENT}|{_POINT_GROUPS}(,[0-9]*)?)$",
    "flag": r"^(?i:true|false)$",
    "adorned": rf"^([+-]?[$€£¥]\s?{_AMOUNT}|{_AMOUNT}\s?[%$€£]|\([$€£]?{_AMOUNT}\))$",
}
_NUMERIC = tuple(kind for kind in _KINDS if kind not in ("id", "flag", "adorned"))

# Once a column has shown a kind, cells of this form can change nothing about its type.
_WHOLE = r"(-?(0|[1-9][0-9]{0,17}|[1-8][0-9]{18})|\+(0|[1-9][0-9]{0,8}))"
_FORMS = {
    "id": "[0-9]{19,}",
    "padded": r"\+?[0-9]{1,18}",
    "whole": _WHOLE,
    "point": r"[+-]?([0-9]+\.[0-9]+([eE][+-]?[0-9]+)?|[0-9]{1,9}([eE][+-][0-9]+)?)",
    "flag": "(?i:true|false)",
    "marker": f"(?i:{'|'.join(map(pl.escape_regex, MARKERS))})",
}


class Example(NamedTuple):
    """A cell and where it was found, for a message."""

    cell: str
    row: int
    file: str

    def __str__(self) -> str:
        return f"{self.cell!r} in row {self.row:,} of {self.file}"


@dataclass
class CellCounts:
    """The number of a column's cells of each kind, with an example of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Example] = field(default_factory=dict)

    def below(self, rows: int) -> "CellCounts":
        """Return the same counts for cells that lie so many rows further down."""
        moved = {kind: seen._replace(row=seen.row + rows) for kind, seen in self.examples.items()}
        return CellCounts(self.counts, moved)

    def times(self, factor: float) -> "CellCounts":
        counts = {kind: ceil(count * factor) for kind, count in self.counts.items()}
        return CellCounts(Counter(counts), self.examples)

    def forms(self, character: str, escape: str) -> list[str]:
        """Return patterns for more cells like these, spelt with `character` and `escape`."""
        comma, rest = f"[,&&{character}]", f"({character}{escape})*"
        edge = rf"([\S&&{character}]{escape})"  # A cell that matches needs no trimming.
        wordy = rf"([[^0-9eE.,+\-\s'\u2019\u2212]&&{character}]|[0-9]-)"
        text = f"([eE]|({edge}{rest})?{wordy})({rest}{edge})?"
        forms = _FORMS | {
            "either_point": _KINDS["either_point"][1:-1],
            "comma": f"[+-]?([0-9]+{comma}[0-9]+|[0-9]{{1,9}})",
            "text": text,
            "adorned": text,
        }
        familiar = self.familiar
        return [form for kind, form in forms.items() if kind in familiar]

    @property
    def familiar(self) -> set[str]:
        """The kinds of which more cells need not be counted."""
        # Where numbers meet text, their shares decide, so the lesser part is always counted.
        is_mixed = self.numbers and self.counts["text"]
        lesser = () if not is_mixed else ("text",) if self.is_nearly_numeric() else _NUMERIC
        return set(+self.counts).difference(lesser)

    def __add__(self, other: "CellCounts") -> "CellCounts":
        return CellCounts(self.counts + other.counts, other.examples | self.examples)

    @property
    def numbers(self) -> int:
        return sum(self.counts[kind] for kind in _NUMERIC)

    @property
    def values(self) -> int:
        return self.counts.total() - self.counts["marker"]

    def decimal_mark(self) -> str | None:
        """Return "point" or "comma", if this is a column of numbers that shows just one."""
        marks = [mark for mark in ("point", "comma") if self.counts[mark]]
        return marks[0] if len(marks) == 1 and self.numbers == self.values else None

    def obstacle(self, comma: bool | None) -> str | None:
        """Describe a cell that is no number under this decimal mark, and the remedy."""
        say = "Set decimal_comma (--decimal-comma or --no-decimal-comma)"
        for kind in ("text", "flag", "adorned", "id"):
            if self.counts[kind]:
                remedy = "Correct the cell, or list it in null_values (--null-values)"
                return f"it holds {self.examples[kind]}. {remedy}"
        if comma is None and self.counts["point"] and self.counts["comma"]:
            both = f"{self.examples['point']} and {self.examples['comma']}"
            return f"it holds {both}. Use one decimal mark"
        doubtful = {
            None: ["either_comma", "either_point", "comma", "point"],
            True: ["point"],
            False: ["comma"],
        }
        for kind in doubtful[comma]:
            if self.counts[kind]:
                return f"it holds {self.examples[kind]}, whose decimal mark is in doubt. {say}"
        return None

    def is_nearly_numeric(self) -> bool:
        nearly = self.numbers + self.counts["adorned"]
        has_few_others = self.values - nearly <= max(1, self.values // 5)
        return nearly > 1 and has_few_others and not self.counts["id"]

    def fractions(self, comma: bool | None) -> int:
        """Return how many cells can only be floats."""
        kinds = ("point", "comma", "neutral", "either_comma" if comma else "either_point")
        exponents = 0 if self.counts["code"] else self.counts["power"]
        return sum(self.counts[kind] for kind in kinds) + exponents


def count_kinds(cells: pl.DataFrame, file: CsvFile, options: CsvOptions) -> dict[str, CellCounts]:
    """Count the cells of all columns at once. Each pattern sees only those that are left."""
    columns: dict[str, CellCounts] = defaultdict(CellCounts)
    given, cell = pl.col("value"), pl.col("plain")
    left = cells.with_row_index("row", 1).unpivot(index="row").cast({"value": pl.String})
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for place in cells.columns:
        alike[options.nulls_in(file.names[int(place)])].append(place)
    for nulls, places in alike.items():
        is_null = given.is_null() | given.is_in(["", *nulls])
        left = left.filter(~(is_null & (len(alike) == 1 or pl.col("variable").is_in(places))))
    left = left.with_columns(plain=given.str.replace("\u2212", "-", literal=True))
    tests = {kind: cell.str.contains(pattern) for kind, pattern in _KINDS.items()}
    tests["id"] &= cell.cast(pl.Int64, strict=False).is_null()
    tests |= {"marker": cell.str.to_lowercase().is_in(MARKERS), "text": cell.is_not_null()}
    for kind, test in tests.items():
        if len(left) and (matching := left.select(test).to_series()).any():
            found = left.filter(matching).group_by("variable")
            for place, count, first, row in found.agg(pl.len(), pl.first("value", "row")).rows():
                column = columns[file.names[int(place)]]
                column.counts[kind] = count
                column.examples[kind] = Example(first[:60], row, str(file.entry.location))
            left = left.filter(~matching)
    return columns


def parse(
    cells: pl.Series, dtype: pl.DataType, comma: bool | None, nulls: tuple[str, ...]
) -> pl.Series:
    """Convert a column to its type. `cells` are trimmed text, or numbers that are parsed."""
    if dtype == pl.Null:
        return pl.Series(dtype=pl.Null).extend_constant(None, len(cells))
    if cells.dtype == pl.String:
        cells = _without(cells, pl.Series(["", *nulls]))
        cells = cells if dtype == pl.String else _from_text(cells, dtype, comma)
    if dtype.is_numeric() and nulls:  # -200 stands for -200.0 too.
        spelled = pl.Series(nulls).str.replace(",", "." if comma else ",", literal=True)
        numbers = spelled.str.replace(r"\.0*$", "").cast(dtype, strict=False)
        if dtype.is_integer():  # And -2e2 stands for -200.
            floats = spelled.cast(pl.Float64, strict=False)
            wholes = floats.set(floats % 1 != 0, None).cast(dtype, strict=False)
            numbers = numbers.fill_null(wholes)
        cells = _without(cells, numbers.drop_nulls())
    return cells.fill_nan(None) if dtype.is_float() and isnan(cells.sum()) else cells


def _without(cells: pl.Series, missing: pl.Series) -> pl.Series:
    is_missing = cells == missing if len(missing) == 1 else cells.is_in(missing.implode())
    return cells.set(is_missing, None) if is_missing.any() else cells


def _from_text(cells: pl.Series, dtype: pl.DataType, comma: bool | None) -> pl.Series:
    if dtype.is_numeric() and not comma:
        plain = cells.cast(dtype, strict=False)
        failed = cells.filter(plain.is_null()).drop_nulls()
        if failed.str.to_lowercase().is_in(MARKERS).all():
            return plain
    present = pl.select(pl.when(~cells.str.to_lowercase().is_in(MARKERS)).then(cells)).to_series()
    if dtype == pl.Boolean:
        return present.str.to_lowercase().replace_strict(
            {"true": True, "false": False, "1": True, "0": False}, return_dtype=dtype
        )
    if dtype.is_numeric():
        digits = present.str.replace_all(_GAP + (r"|\." if comma else "|,"), "")
        return digits.str.replace_many([",", "\u2212"], [".", "-"]).cast(dtype)
    return present.str.strptime(dtype) if dtype.is_temporal() else cells.cast(dtype)  # type: ignore[arg-type]
