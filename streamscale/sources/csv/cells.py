"""Deciding a column's type from every one of its cells, and parsing them."""

from collections import Counter
from dataclasses import dataclass, field

import polars as pl

# Missing only among numbers or flags: in text, NA is Namibia and None may be an answer.
_MARKERS = [
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "\\n"),
    *("-", "--", "\u2013", "\u2014", "?", "."),
]
TOTAL = r"(?i)^((grand )?totals?|sum|summe|gesamt):?$"
_GAP = "[ \u00a0\u202f'\u2019]"
_EXPONENT = r"([eE][+-]?[0-9]+)?"
_COMMA_GROUPS = rf"[1-9][0-9]{{0,2}}((,|{_GAP})[0-9]{{3}})+"
_POINT_GROUPS = rf"[1-9][0-9]{{0,2}}((\.|{_GAP})[0-9]{{3}})+"
_AMOUNT = "[+-]?[0-9][0-9.,]*"

# The first pattern that matches gives a cell its kind.
_KINDS = {
    "id": r"^([0-9]+[eE][0-9]{4,}|0[0-9]+[eE][0-9]+|[+-]?[0-9]{19,})$",  # Unless it fits 64 bits.
    "padded": r"^0[0-9]+$",
    "whole": rf"^[+-]?([0-9]+|[1-9][0-9]{{0,2}}({_GAP}[0-9]{{3}})+)$",
    "either_point": r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$",
    "either_comma": r"^[+-]?[1-9][0-9]{0,2},[0-9]{3}$",
    "neutral": r"^[+-]?([0-9]+[eE][+-]?[0-9]+|(?i:inf|infinity))$",
    "point": rf"^[+-]?(([0-9]+\.[0-9]*|\.[0-9]+){_EXPONENT}|{_COMMA_GROUPS}(\.[0-9]*)?)$",
    "comma": rf"^[+-]?([0-9]*,[0-9]+{_EXPONENT}|{_POINT_GROUPS}(,[0-9]*)?)$",
    "flag": r"^(?i:true|false)$",
    "adorned": rf"^([+-]?[$€£¥]\s?{_AMOUNT}|{_AMOUNT}\s?[%$€£]|\([$€£]?{_AMOUNT}\))$",
}
_NUMERIC = ("padded", "whole", "either_point", "either_comma", "neutral", "point", "comma")


@dataclass
class Census:
    """How many of a column's cells are of each kind, and where one of each was found."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    totals: int = 0  # Cells that read like the label of a row of sums.

    def add(self, cells: pl.Series, file: object, first_row: int) -> None:
        """Each pattern sees only the cells that are left, so a clean column costs little."""
        left = pl.DataFrame({"cell": _plain_minus(cells)}).with_row_index("row").drop_nulls()
        cell = pl.col("cell")
        self.totals += int(cells.str.contains(TOTAL).sum())
        tests = {kind: cell.str.contains(pattern) for kind, pattern in _KINDS.items()}
        tests["id"] &= cell.cast(pl.Int64, strict=False).is_null()
        tests |= {"marker": cell.str.to_lowercase().is_in(_MARKERS), "text": cell.is_not_null()}
        for kind, test in tests.items():
            if left.is_empty():
                return
            matches = left.select(test).to_series()
            if count := int(matches.sum()):
                row = left["row"][int(matches.arg_max() or 0)]
                self.examples.setdefault(
                    kind, f"{cells[row][:60]!r} in row {first_row + row:,} of {file}"
                )
                self.counts[kind] += count
                left = left.filter(~matches)

    def __add__(self, other: "Census") -> "Census":
        return Census(self.counts + other.counts, other.examples | self.examples)

    @property
    def numbers(self) -> int:
        return sum(self.counts[kind] for kind in _NUMERIC)

    @property
    def values(self) -> int:
        return self.counts.total() - self.counts["marker"]

    def decimal_mark(self) -> str | None:
        """The kind `point` or `comma`, if this column of numbers settles it."""
        marks = [mark for mark in ("point", "comma") if self.counts[mark]]
        return marks[0] if len(marks) == 1 and self.numbers == self.values else None

    def obstacle(self, comma: bool | None) -> str | None:
        """A cell that cannot be read as a number, given the decimal mark, and the remedy."""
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

    def is_whole(self, comma: bool | None) -> bool:
        thousands = self.counts["either_point" if comma else "either_comma"]
        return self.counts["whole"] + self.counts["padded"] + thousands == self.values


def parse(cells: pl.Series, dtype: pl.DataType, comma: bool | None) -> pl.Series:
    if dtype == pl.String:
        return cells
    if dtype == pl.Null:
        return pl.Series(dtype=pl.Null).extend_constant(None, len(cells))
    if dtype.is_numeric() and not comma:
        plain = cells.cast(dtype, strict=False)
        if plain.null_count() == cells.null_count():
            return plain.fill_nan(None) if dtype.is_float() else plain
    lower = cells.str.to_lowercase()
    present = pl.select(pl.when(~lower.is_in(_MARKERS)).then(cells)).to_series()
    if dtype == pl.Boolean:
        return present.str.to_lowercase().replace_strict(
            {"true": True, "false": False, "1": True, "0": False}, return_dtype=dtype
        )
    if dtype.is_numeric():
        digits = _plain_minus(present).str.replace_all(_GAP + (r"|\." if comma else "|,"), "")
        return digits.str.replace(",", ".", literal=True).cast(dtype)
    return present.str.strptime(dtype) if dtype.is_temporal() else cells.cast(dtype)  # type: ignore[arg-type]


def _plain_minus(cells: pl.Series) -> pl.Series:
    return cells.str.replace("\u2212", "-", literal=True)
