"""The operations that take text apart, and that sum up a list of numbers."""

from dataclasses import dataclass
from typing import Literal

from streamscale.graph.rules import check

LONGEST_NGRAM = 16


@dataclass(frozen=True)
class Tokenize:
    """A text's n-grams of words or of characters, as `base.words` makes them."""

    by_word: bool
    shortest: int
    longest: int
    lowercase: bool

    def __post_init__(self) -> None:
        check(1 <= self.shortest <= self.longest <= LONGEST_NGRAM, "sizes of n-grams in order")

    @property
    def arguments(self) -> tuple[bool, range, bool]:
        return self.by_word, range(self.shortest, self.longest + 1), self.lowercase

    @property
    def growth(self) -> int:
        """About how many tokens it makes of 8 bytes."""
        return (self.longest - self.shortest + 1) * (2 if self.by_word else 8)


@dataclass(frozen=True)
class MeasureText:
    """A text's `base.words.MEASURES`. Null counts as an empty text."""


@dataclass(frozen=True)
class Summarize:
    """Three numbers for a list: its `total`, its least element and its greatest, or else zeros.

    The elements are added from first to last. A "mean" is then divided by their number, and a "sum"
    by the square root of that, which leaves the noise of short and long lists alike.
    """

    total: Literal["sum", "mean"]

    def __post_init__(self) -> None:
        check(self.total in ("sum", "mean"), "a sum or a mean")

    def names(self, stem: str) -> list[str]:
        return [f"{stem}_{part}" for part in (self.total, "min", "max")]
