"""`Number` reads the number in text, and the rules that judge a whole column of such text."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from streamscale.base import options
from streamscale.base.amounts import is_money, unit_named
from streamscale.base.columns import holds_numbers, is_text
from streamscale.base.gaps import BLANKS
from streamscale.base.options import Columns
from streamscale.errors import DataError, UsageError, counted, listing, shown
from streamscale.graph import Column, Operation, ReadNumber
from streamscale.graph.rules import INVALID, Invalid
from streamscale.stats import Question
from streamscale.stats.amounts import FEW_TEXTS, NumberForms, NumberFormsOf
from streamscale.steps.protocol import Cleaner, Found, Outcome

MOSTLY = 0.8  # A column is read as numbers or dates if this share of its cells can be.
_FEW_WORDS = 3
_TELLING = 10  # So many cells with three digits after the mark are no accident.


class Number(Cleaner):
    """Read the number in text such as `$1,200.50`, `12.5%`, `(566.50)`, `74 bhp` or `19M`.

    A step that needs numbers, or a target, reads the text that it names in the same way.

    Args:
        columns: Names or selectors. The default is every column of text that holds numbers.
        unit: The currency or unit to read. By default it is the column's, which may have only one.
        decimal_comma: Whether `1,234` is a fraction and `1.234` is not. By default the column's
            other cells tell.
        missing: Texts that mean missing, besides the likes of `NA` and `..`.
        invalid: "error", "warn" or "null", for text that is no number in the unit. The last two
            give null.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"price": ["$1,200.50", "n/a", "($3)"]})
    >>> ss.fit(data, ss.Number("price")).transform(data)["price"].to_list()
    [1200.5, None, -3.0]
    """

    name = "number"
    wants = "text or numbers"
    selection_hint = "Name the columns to read as numbers."

    def __init__(
        self,
        *columns: Columns,
        unit: str | None = None,
        decimal_comma: bool | None = None,
        missing: str | Sequence[str] = (),
        invalid: Invalid = "error",
    ) -> None:
        super().__init__(*columns)
        if not isinstance(unit, str | None):
            raise UsageError(f"unit takes text, such as '$' or 'kg', not {shown(unit)}.")
        texts = [missing] if isinstance(missing, str) else missing
        if not (isinstance(texts, list | tuple) and all(isinstance(x, str) for x in texts)):
            raise UsageError(f"missing takes a text or a list of them, not {shown(missing)}.")
        self.unit, self.missing = unit, tuple(text.strip(BLANKS) for text in texts)
        is_open = decimal_comma is None
        self.decimal_comma = None if is_open else options.flag("decimal_comma", decimal_comma)
        self.invalid = options.one_of("invalid", invalid, *INVALID)

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_text(dtype) or holds_numbers(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        """Take no column by default, since `Readers` names those that hold numbers."""
        return False

    def cleaned(self, x: Column) -> Column:
        return Column(x.name)

    @property
    def texts(self) -> tuple[str, ...]:
        return self.missing

    def statistics(self, x: Column) -> Sequence[Question]:
        return [NumberFormsOf((x,), missing=self.missing)]

    def draft(self, x: Column) -> Sequence[Operation]:
        unit = None if self.unit is None else unit_named(self.unit)
        return [ReadNumber(unit, bool(self.decimal_comma), self.missing, "null")]

    def build(self, x: Column, found: Found) -> Outcome:
        forms: NumberForms = found[0]
        if fault := self.fault(x.name, forms):
            raise DataError(fault)
        unit = unit_of(forms) if self.unit is None else unit_named(self.unit)
        reading = ReadNumber(unit, bool(self.decimal_comma), self.missing, self.invalid)
        if forms.count("plain") == forms.count("number", "stray") and not self.decimal_comma:
            gaps = {"", *self.missing, *(text.strip(BLANKS) for text in forms.gaps)}
            reading = replace(reading, plain_gaps=tuple(sorted(gaps)))
        doubts = [mark_doubt(x.name, forms)] if self.decimal_comma is None else []
        if self.invalid == "warn" and forms.strays:
            doubts.append(stray_warning(x.name, forms.strays, "numbers"))
        if self.unit is None and len(forms.units) > 1:
            doubts.append(
                f"Column {x.name!r} has {counted(forms.units[''], 'number')} with no unit, such as "
                f"{forms.examples['']!r}, and takes them to be in {unit!r}. If they are, say so "
                f"with Number({x.name!r}, unit={unit!r})."
            )
        note = f"read as {numbers_in(unit)}{', with a decimal comma' * reading.decimal_comma}"
        return Outcome([reading], note=note, warnings=[*filter(None, doubts)])

    def fault(self, column: str, forms: NumberForms) -> str | None:
        """Return why the step cannot read a column of these forms, if it cannot."""
        if forms.strays and self.invalid == "error":
            return (
                f"Column {column!r} is read as numbers, but holds {listing(forms.strays, most=3)}. "
                f"Correct that, or put Number({column!r}, invalid='null') first to make it a gap."
            )
        if self.unit is None:
            is_mixed = has_several_units(forms)
        else:
            is_mixed = self.invalid == "error" and bool(
                {*forms.units} - {"", unit_named(self.unit)}
            )
        if is_mixed:
            return (
                f"Column {column!r} mixes units or currencies, as in "
                f"{listing(forms.examples.values(), most=4)}. Convert them to one or, to make the "
                f"others gaps, put Number({column!r}, unit={unit_of(forms)!r}, invalid='null') "
                "first."
            )
        if self.decimal_comma is None and has_comma(forms) and forms.count("point?", "comma?"):
            return (
                f"Column {column!r} seems to have decimal commas, so that 1.234 is over a "
                f"thousand. Fit with Number({column!r}, decimal_comma=True) first, or with False."
            )
        return None


def holds_amounts(forms: NumberForms) -> bool:
    """Return whether text is better taken for numbers than for categories or ids."""
    numbers, strays = forms.count("number"), forms.count("stray")
    if not numbers or forms.count("code") > numbers / 100:
        return False
    if len(forms.texts) <= FEW_TEXTS:
        # A few whole numbers are as likely codes, and lose little as categories.
        are_whole = forms.count("none") == numbers and {*forms.units} <= {""}
        is_clean = not strays or (strays == 1 and numbers > 2)
        return is_clean and not has_several_units(forms) and (bool(forms.gaps) or not are_whole)
    return len(forms.strays) <= _FEW_WORDS or numbers >= MOSTLY * (numbers + strays)


def unit_of(forms: NumberForms) -> str:
    """Return the commonest unit. Bare numbers beside one currency are in that currency."""
    named = [unit for unit in forms.units if unit]
    return named[0] if len(named) == 1 and is_money(named[0]) else next(iter(forms.units), "")


def has_several_units(forms: NumberForms) -> bool:
    return bool({*forms.units} - {"", unit_of(forms)})


def has_comma(forms: NumberForms) -> bool:
    """Return whether the decimal mark is a comma, as far as the cells tell."""
    if forms.count("point", "comma"):
        return forms.count("comma") > forms.count("point")
    # No program writes 950 km beside 1.200 km and 12.500 km, and means fractions.
    has_whole = forms.count("none") and unit_of(forms) and not forms.count("comma?")
    return bool(has_whole and forms.count("point?") >= _TELLING)


def mark_doubt(column: str, forms: NumberForms) -> str | None:
    """Return a warning if some cells depend on a decimal mark that the others do not settle."""
    if bool(forms.count("point")) != bool(forms.count("comma")):
        return None
    unit, has_whole = unit_of(forms), forms.count("none")
    if forms.count("comma?"):
        is_sure = unit or (has_whole and forms.count("comma?") >= _TELLING)
        if is_sure and not forms.count("comma", "point?"):
            return None
    elif not (
        forms.count("point?") and (forms.count("comma") or is_money(unit) or (unit and has_whole))
    ):
        return None
    thousand, fraction = ("1.234", "1,234") if has_comma(forms) else ("1,234", "1.234")
    return (
        f"Column {column!r} does not settle its decimal mark, so {thousand} is read as over a "
        f"thousand and {fraction} as under two. If that is wrong, put "
        f"Number({column!r}, decimal_comma={not has_comma(forms)}) first."
    )


def stray_warning(column: str, strays: Sequence[str], kind: str) -> str:
    return (
        f"Column {column!r} is read as {kind}, so other text is a gap, such as "
        f"{listing(strays[:3])}. To keep it, name the column in an encoder."
    )


def numbers_in(unit: str) -> str:
    return f"numbers in {unit}" if unit else "numbers"
