"""A `Clock` is what a fit knows of time."""

from dataclasses import dataclass
from fractions import Fraction

import polars as pl

from streamscale.base import durations
from streamscale.base.durations import Duration
from streamscale.errors import UsageError
from streamscale.graph.graph import Column, Node
from streamscale.graph.rules import check
from streamscale.graph.time import LONGEST, Ticks


@dataclass(frozen=True)
class Clock:
    """The fit's `time` and `label_delay`.

    Attributes:
        column: The column of the data that holds each row's time.
        operation: What turns it into ticks.
        per_second: The ticks in a second. It is None for numbers in an unknown unit.
        targets: The columns of the data that the steps' targets are made from.
    """

    column: Column
    operation: Ticks
    per_second: int | None
    targets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check(self.column.is_raw, "a time that is a column of the data")
        check(self.per_second is None or self.per_second > 0, "some ticks in a second")

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def label_delay(self) -> int:
        """The ticks from a row's time until its target is known."""
        return self.operation.label_delay

    @property
    def per_unit(self) -> int:
        """The ticks in a second or, for numbers in an unknown unit, in that unit."""
        return self.per_second or self.operation.scale

    @property
    def ticks(self) -> Column:
        return Column(self.name, pl.Int64(), made_by="clock")

    @property
    def node(self) -> Node:
        """The node that makes `ticks`."""
        return Node(self.operation, self.column, self.ticks, step="time")

    def duration(self, value: Duration | None, option: str) -> int:
        """Return the ticks in the value of an option. None is no time."""
        given = durations.checked(option, 0 if value is None else value)
        if not isinstance(given, str):
            if given and self.operation.dates:
                raise UsageError(
                    f"{option}={given!r} has no unit, but {self.name!r} holds dates. Give one, as "
                    f"in '{given}d' or '{given}h'."
                )
            ticks = Fraction(str(given)) * self.operation.scale
        elif self.per_second is None:
            raise UsageError(
                f"{option}={given!r} has a unit, but {self.name!r} holds numbers that are not "
                "plainly a time since 1970. Give a number in their own unit, or cast them to dates."
            )
        else:
            ticks = durations.seconds(option, given) * self.per_second
        if ticks >= LONGEST:
            raise UsageError(f"{option}={given!r} is too long. For all of the past, over is 'all'.")
        if ticks.denominator > 1:
            raise UsageError(f"{option}={given!r} is finer than the times in {self.name!r}.")
        return int(ticks)

    def spelled(self, ticks: int) -> str:
        """Return a number of ticks as a duration that a user could give."""
        if self.per_second is None:
            return f"{ticks / self.operation.scale:.15g}"
        return durations.spelled(Fraction(ticks, self.per_second))

    def __str__(self) -> str:
        delay = f", label_delay={self.spelled(self.label_delay)!r}" if self.label_delay else ""
        return f"time={self.name!r}{delay}"
