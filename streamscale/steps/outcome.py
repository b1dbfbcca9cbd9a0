"""What passes between a step and the fit: what it will make, what was found, what it built."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import polars as pl

from streamscale.accumulators.slots import PerSlot
from streamscale.operations import Column, Node, Operation
from streamscale.operations.nodes import Role
from streamscale.steps.cells import FoldScores


@dataclass(frozen=True)
class Block:
    """Outputs whose number and names depend on the data. Each name starts with `prefix`."""

    prefix: str
    dtype: pl.DataType = field(default_factory=pl.Float64)
    role: Role = "value"


Outputs: TypeAlias = Sequence[Column | Block | str]


@dataclass(frozen=True, eq=False)
class Found:
    """The answers to a step's statistics, in order.

    In an update, `previous` is what the step built before. Unless `may_grow`, it should then make
    the same columns and codes. `reserve` refuses a number of bytes for which there is no room, with
    a message that says what needs them. `hidden_zone` gives that of a column: see `core.zones`.
    """

    answers: Sequence[Any] = ()
    previous: tuple[Operation, ...] = ()
    may_grow: bool = True
    reserve: Callable[[int, str], None] = lambda size, blame: None
    hidden_zone: Callable[[str], str | None] = lambda column: None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.answers)

    def __getitem__(self, place: int) -> Any:
        return self.answers[place]


@dataclass(frozen=True, eq=False)
class Outcome:
    """Operations, with what `params` and the report should say of them.

    `details` replaces the step's rows in `params`. It has a `column`, and any others. `outputs`
    settles those that the step could not declare beforehand. In training, `held_out` stands in for
    the first operations, and also reads the step's fold. `fold_scores` say how good the folds are.
    """

    operations: Sequence[Operation | Node]
    rank_error: PerSlot = None
    note: str | None = None
    warnings: Sequence[str] = ()
    details: pl.DataFrame | None = None
    outputs: Outputs | None = None
    held_out: Sequence[Operation] = ()
    fold_scores: FoldScores | None = None

    @classmethod
    def on_no_values(cls, operation: Operation, column: str, consequence: str) -> Self:
        return cls((operation,), warnings=(no_values(column, consequence),))


@dataclass(frozen=True, eq=False)
class Choice:
    """The steps to fit in place of one that chooses. By default they take its columns.

    If it `drops` the column, the steps make no feature of it.
    """

    steps: Sequence[Any]
    reason: str
    warnings: Sequence[str] = ()
    drops: bool = False


Built: TypeAlias = Outcome | Sequence[Operation | Node]


def no_values(column: str, consequence: str) -> str:
    return f"Column {column!r} has no values, so {consequence}. Exclude it if that is expected."
