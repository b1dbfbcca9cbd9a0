"""The contract between a step and the engine that fits it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from inspect import signature
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import polars as pl

from streamscale.accumulators import Extrema, Moments, TDigest, Vocabulary
from streamscale.accumulators.order_statistics import Estimate
from streamscale.accumulators.slots import PerSlot
from streamscale.accumulators.summary import Summary
from streamscale.accumulators.tally import Tally
from streamscale.core.columns import element_type, holds_numbers
from streamscale.core.errors import UsageError
from streamscale.operations import Operation
from streamscale.steps.selection import Columns, flatten

NOT_NEEDED = Estimate(np.empty(0), np.empty(0))


@dataclass(frozen=True)
class Counting:
    """How to count categories. Past `capacity` values, give the `refusal`, or else approximate."""

    capacity: int
    refusal: str | None = None
    glance: bool = False


@dataclass(frozen=True)
class Needs:
    """The statistics that a step reads. Numbers always get counts and extrema."""

    quantiles: tuple[float, ...] = ()
    magnitudes: tuple[float, ...] = ()  # Quantiles of the sizes of the non-zero values.
    moments: bool = False
    distance: bool = False  # Also the mean distance from the one quantile.
    counting: Counting | None = None
    by: tuple[str, ...] = ()
    per_element: bool = False

    @property
    def reads_digest(self) -> bool:
        return bool(self.quantiles or self.magnitudes)


@dataclass(frozen=True, eq=False)
class Statistics:
    """The answers to a step's needs: plain numbers, or arrays with one for each key."""

    summary: Summary
    quantiles: Estimate = NOT_NEEDED
    magnitudes: Estimate = NOT_NEEDED
    distance: PerSlot = None

    @property
    def count(self) -> PerSlot:
        return self.summary.tally.count

    @property
    def moments(self) -> Moments:
        assert self.summary.moments is not None
        return self.summary.moments

    @property
    def extrema(self) -> Extrema:
        assert self.summary.extrema is not None
        return self.summary.extrema

    @property
    def digest(self) -> TDigest:
        assert self.summary.digest is not None
        return self.summary.digest

    @property
    def vocabulary(self) -> Vocabulary:
        assert self.summary.vocabulary is not None
        return self.summary.vocabulary

    @property
    def rank_error(self) -> PerSlot:
        """The worst of the quantiles' bounds, or None if no quantile was needed."""
        needed = [e.rank_errors for e in (self.quantiles, self.magnitudes) if e is not NOT_NEEDED]
        return np.concatenate(needed, axis=-1).max(axis=-1) if needed else None


UNREAD = Statistics(Summary(Tally(np.int64(0), np.int64(0), np.int64(0))))


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a step is fitted on. `previous` is its own earlier result, if this is an update."""

    column: str
    dtype: pl.DataType
    overall: Statistics
    keyed: Statistics | None = None
    previous: tuple[Operation, ...] = ()
    may_grow: bool = True


@dataclass(frozen=True, eq=False)
class Outcome:
    operations: tuple[Operation, ...]
    rank_error: PerSlot = None
    note: str | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def on_no_values(cls, operation: Operation, column: str, consequence: str) -> Self:
        return cls((operation,), warnings=(no_values(column, consequence),))


class Step(ABC):
    """A request to transform some columns. It holds options and never data."""

    name: ClassVar[str]
    wants: ClassVar[str] = "numbers"
    encodes: ClassVar[bool] = False  # Its outputs are codes, which later steps take only by name.
    splits: ClassVar[bool] = False  # It replaces the column by several, which no later step takes.
    fills: ClassVar[bool] = False  # It changes missing values only.
    prepares: ClassVar[bool] = False  # Its outputs are still to be scaled.
    chooses: ClassVar[bool] = False  # It stands for another step, to be picked from the data.

    def __init__(self, columns: tuple[Columns, ...]) -> None:
        self.columns = tuple(flatten(columns))

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        parameters = signature(cls).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    @property
    def options(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in self.defaults()}

    def bare(self) -> Self:
        """The same options, for no column in particular."""
        return type(self)(**self.options)

    def accepts(self, dtype: pl.DataType) -> bool:
        """Whether a column of this type may be named."""
        return holds_numbers(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        """Whether a column of this type is taken when none is named."""
        return dtype.is_numeric()

    def result_type(self, dtype: pl.DataType) -> pl.DataType:
        """The type of each output value or element, before any rounding."""
        return pl.Int32() if self.encodes else pl.Float64()

    @abstractmethod
    def needs(self, column: str, dtype: pl.DataType) -> Needs | None:
        """None if there is nothing to learn; `freeze` must then not look at the statistics."""

    @abstractmethod
    def freeze(self, evidence: Evidence) -> Outcome: ...

    def fit(self, *_: object, **__: object) -> NoReturn:
        """Only to answer the habit of scikit-learn's users."""
        raise UsageError(
            f"A step is not fitted in place. Call streamscale.fit(data, {self!r}), which returns "
            "a Scaler. In a scikit-learn pipeline, use streamscale.sklearn."
        )

    transform = fit_transform = fit

    def choose(self, evidence: Evidence) -> tuple["Step", str | None]:
        """The step to fit in this one's place, and why."""
        return self, None

    def __repr__(self) -> str:
        defaults = self.defaults()
        changed = [
            f"{name}={value!r}" for name, value in self.options.items() if value != defaults[name]
        ]
        columns = [repr(str(item)) if isinstance(item, str) else str(item) for item in self.columns]
        return f"{type(self).__name__}({', '.join(columns + changed)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))


def holds_numeric_elements(dtype: pl.DataType) -> bool:
    return holds_numbers(element_type(dtype))


def no_values(column: str, consequence: str) -> str:
    return f"Column {column!r} has no values, so {consequence}. Exclude it if that is expected."
