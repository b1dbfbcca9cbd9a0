"""The operation that reads the number in text."""

from dataclasses import dataclass

from streamscale.base.amounts import read_one
from streamscale.base.gaps import BLANKS, is_gap
from streamscale.errors import DataError
from streamscale.graph.rules import INVALID, Invalid, check, reject


@dataclass(frozen=True)
class ReadNumber:
    """The number in a text, as a float64. A number passes through.

    Gaps and the texts in `missing` give null. A text is `invalid` if it holds no number, or one in
    another unit than `unit`. A bare number counts as in that unit, unless the unit `is_required`.
    If `unit` is None, any will do. If the fit saw only what SQL can cast, `plain_gaps` lists
    the other texts that it took for null.
    """

    unit: str | None = ""
    decimal_comma: bool = False
    missing: tuple[str, ...] = ()
    invalid: Invalid = "error"
    is_required: bool = False
    plain_gaps: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check(self.invalid in INVALID, "a known rule for invalid text")

    @property
    def units(self) -> list[str | None]:
        """The units that it takes, if it does not take all."""
        return [self.unit] if self.is_required else [self.unit, ""]

    def read_one(self, column: str, text: str) -> float | None:
        text = text.strip(BLANKS)
        if text in self.missing or is_gap(text):
            return None
        amount = read_one(text, decimal_comma=self.decimal_comma)
        if amount and (self.unit is None or amount.unit in self.units):
            return amount.value
        self.reject(column, text)
        return None

    def reject(self, column: str, text: str) -> None:
        kind = f"numbers in {self.unit!r}" if self.unit else "numbers"
        fault = DataError(
            f"Column {column!r} is read as {kind}, but holds {text[:60]!r}. Correct it, add it to "
            "the values of Missing (--missing-values), or fit Number with invalid='null'."
        )
        reject(self.invalid, fault, column, kind)
