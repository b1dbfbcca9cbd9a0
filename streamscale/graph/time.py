"""The operations that know of time. All but `Ticks` read other rows, so no backend runs them.

Time is counted in whole *ticks*. A row's past is the rows of its key with fewer ticks than its own,
less a delay. A row with no time has no past, and is in no other row's.
"""

from dataclasses import dataclass
from typing import TypeAlias

from streamscale.errors import DataError
from streamscale.graph.dates import DateParts
from streamscale.graph.rules import check

ROLLING_STATS = ("count", "sum", "mean", "std", "min", "max")
LONGEST = 2**61  # No duration has this many ticks.


@dataclass(frozen=True)
class Ticks:
    """A time as an Int64, which is null for a missing one.

    With `dates`, which says how to read the column, `scale` is the ticks in a second since 1970.
    Without it the column holds numbers, and `scale` is the ticks in their unit. A row's target
    becomes known `label_delay` ticks after the row.
    """

    scale: int
    dates: DateParts | None = None
    label_delay: int = 0

    def __post_init__(self) -> None:
        check(self.scale in ((10**6, 10**9) if self.dates else (1, 10**3, 10**6)), "a known tick")
        check(0 <= self.label_delay < LONGEST, "a delay that is not negative")

    @property
    def is_whole(self) -> bool:
        """Whether the times are whole numbers, so that a fraction would be lost."""
        return self.scale == 1

    def unsuited(self, column: str, found: object) -> DataError:
        kind = "dates" if self.dates else "whole numbers" if self.is_whole else "finite numbers"
        return DataError(
            f"Column {column!r} held {kind} in the fit, and cannot take {found} for a row's time."
        )


@dataclass(frozen=True)
class Rolling:
    """An output for each of `stats`, of the key's rows in `[t - delay - over, t - delay)`.

    If `over` is None, the window has no start. Missing and infinite values are skipped. An empty
    window has a count and a sum of 0, and no other value. The deviation is the population's.
    """

    over: int | None
    delay: int
    stats: tuple[str, ...]

    def __post_init__(self) -> None:
        check(self.over is None or 0 < self.over < LONGEST, "a window of some length")
        check(0 <= self.delay < LONGEST, "a delay that is not negative")
        check(self.stats and set(self.stats) <= set(ROLLING_STATS), "known statistics")


@dataclass(frozen=True)
class Previous:
    """The value in the key's `n`th latest row before `t - delay`.

    Among rows of equal time, the last in the source is the latest. With `per_second`, the result is
    instead the ticks since that row, divided by that number.
    """

    n: int
    delay: int
    per_second: int | None = None

    def __post_init__(self) -> None:
        check(self.n > 0 and 0 <= self.delay < LONGEST, "a row in the past")
        check(self.per_second is None or self.per_second > 0, "some ticks in a second")


OfPast: TypeAlias = Rolling | Previous
