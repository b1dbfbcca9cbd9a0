"""A request for a summary of one column."""

from dataclasses import dataclass

import polars as pl

from streamscale.accumulators.windows import Brackets
from streamscale.core.errors import SourceError
from streamscale.operations import Operation, Track
from streamscale.steps.base import Counting


@dataclass(frozen=True, eq=False)
class CloseLook:
    """Asks for `Windows` in place of the usual accumulators. `keys` fixes the order of slots."""

    brackets: Brackets
    keys: pl.DataFrame | None
    of_magnitudes: bool
    distances: bool


@dataclass(frozen=True, eq=False)
class Request:
    """Summarise `column`, as `operations` leave it: overall, for each group or for each element."""

    column: str
    dtype: pl.DataType
    operations: tuple[Operation, ...] = ()
    by: tuple[str, ...] = ()
    per_element: bool = False
    numbers: bool = False
    moments: bool = False
    digest_limit: int | None = None
    counting: Counting | None = None
    close_look: CloseLook | None = None

    @property
    def is_keyed(self) -> bool:
        return bool(self.by) or self.per_element

    @property
    def identity(self) -> tuple[int, tuple[str, ...], bool]:
        """Which of its column's streams of values it reads."""
        return len(self.operations), self.by, self.per_element

    @property
    def has_moments(self) -> bool:
        """Drift needs a mean and a deviation too, but those of a digest are near enough."""
        return self.numbers and (self.moments or self.digest_limit is None)

    @property
    def has_digest(self) -> bool:
        return self.digest_limit is not None and self.close_look is None

    @property
    def track(self) -> Track:
        return Track.unnamed(self.column, self.dtype, self.operations)

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys([self.column, *self.by, *self.track.group_keys]))


def changed_between_passes(column: str) -> SourceError:
    return SourceError(
        f"Column {column!r} changed between two passes. Fit on data that holds still."
    )
