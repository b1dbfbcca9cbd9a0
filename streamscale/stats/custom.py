"""Statistics that users write.

A user subclasses this module's `Statistic`, which is published as `extend.Statistic`. The engine
sees only its adapter, `CustomOf`. That is a record like our own statistics, and its accumulator is
plain data, so a saved file or a cache can hold both without the user's class.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import reduce
from inspect import signature
from typing import Any, ClassVar, Self, get_args

import numpy as np
import polars as pl

from streamscale.base.columns import is_plain
from streamscale.base.hashing import code_hash
from streamscale.base.keys import PerSlot
from streamscale.errors import UsageError, shown
from streamscale.graph.graph import Column, columns_of
from streamscale.stats import statistic
from streamscale.stats.batch import BatchValues
from streamscale.stats.statistic import Answer, Question, Unions
from streamscale.stats.weights import Recount

_SCALARS = (type(None), int, float, str, bytes, date, time, timedelta, Decimal)


class Statistic(Question[Answer], ABC):
    """The base of a statistic of your own. Define `of` and `merge`.

    `Statistic[Answer]` names the type of the accumulator. That is plain data (numbers, texts,
    tuples, lists, dictionaries, NumPy arrays and Polars frames), or a `NamedTuple` or a dataclass
    of plain data. Keep any options as attributes.

    Args:
        *columns: The columns to read, or their names in the data.

    >>> class Total(Statistic[float]):
    ...     def of(self, values):
    ...         return values.sum()
    ...     def merge(self, one, other):
    ...         return one + other
    >>> total = Total("x")  # A step lists this in `statistics`, and reads `found[total]`.
    >>> total.merge(total.of(pl.Series([1, 2])), total.of(pl.Series([4])))
    7
    """

    # An update refuses accumulators of another version. By default, it is a hash of the code.
    version: ClassVar[int | str | None] = None
    # If `of` skips missing values, those that `Impute` fills can be added without another pass.
    skips_missing: ClassVar[bool] = False

    def __init__(self, *columns: Column | str) -> None:
        self.columns = columns_of(columns)

    @abstractmethod
    def of(self, *values: Any, **weights: Any) -> Answer:
        """Return the accumulator of one batch, given a Polars series for each column.

        If the method has an argument named `weights`, it gets an array with a weight for each row.
        If it has none, a weighted fit is refused.
        """

    @abstractmethod
    def merge(self, one: Answer, other: Answer, /) -> Answer:
        """Return the accumulator of the rows of both."""

    def recounted(self, accumulator: Answer, divisor: float, /) -> Answer:
        """Return the accumulator as if every weight had been divided by `divisor`.

        Without this method, sums of weights stay as they are in the data.
        """
        return accumulator

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash(type(self))


@dataclass(frozen=True, eq=False)
class CustomAccumulator:
    """A user's accumulator as plain data. If it `is_record`, the data is a tuple of its fields."""

    data: object
    is_record: bool = False


@dataclass(frozen=True, kw_only=True)
class CustomOf(statistic.Statistic):
    """The adapter through which the engine computes a user's statistic.

    `options` and `code` are hashes. Cache keys take in `code` even where the class states its
    `version`. The user's object, `definition`, is never stored, so it is None after loading.
    """

    name: str
    options: str
    version: str
    code: str = field(compare=False)
    definition: Statistic | None = field(default=None, compare=False, metadata={"stored": False})

    accumulator = CustomAccumulator

    @classmethod
    def adapting(cls, definition: Statistic) -> Self:
        kind = type(definition)
        columns, options = _identity(definition)
        is_recounted = kind.recounted is not Statistic.recounted
        if kind.skips_missing and not (is_recounted and _takes_weights(definition)):
            raise UsageError(
                f"{kind.__name__} sets skips_missing, so it needs weights in its method of, and "
                "the method recounted. The filled values are added as weighted rows."
            )
        code = code_hash(kind, kind.__module__)
        return cls(
            columns,
            name=kind.__name__,
            options=options,
            version=code if kind.version is None else str(kind.version),
            code=code,
            definition=definition,
        )

    def of(self, batch: BatchValues) -> CustomAccumulator:
        return self._computed(list(map(batch.series, self.columns)), batch.row_weights)

    def merge(self, answers: Sequence[Any], unions: Unions) -> CustomAccumulator:
        return self._packed(reduce(self._user.merge, map(self.unpacked, answers)))

    def recounted(self, value: CustomAccumulator, recount: Recount) -> CustomAccumulator:
        return self._packed(self._user.recounted(self.unpacked(value), recount.divisor))

    @property
    def can_be_filled(self) -> bool:
        return self._user.skips_missing and len(self.columns) == 1

    def filled(self, value: CustomAccumulator, fill: pl.Series, gaps: PerSlot) -> CustomAccumulator:
        if not gaps:
            return value
        return self.merge([value, self._computed([fill], np.array([gaps], np.float64))], {})

    @property
    def cache_key(self) -> Self:
        return replace(self, definition=None)

    def unpacked(self, value: CustomAccumulator) -> Any:
        """Return the user's accumulator. It is a copy, so their code may change it in place."""
        data = self._copied(value.data)
        if not value.is_record:
            return data
        record = _answer_type(type(self._user))
        return record(**dict(zip(_field_names(record), data, strict=True)))

    @property
    def _user(self) -> Statistic:
        assert self.definition is not None
        return self.definition

    def _computed(self, values: list[pl.Series], weights: np.ndarray | None) -> CustomAccumulator:
        values = [series.clone() for series in values]  # Other statistics read the same batch.
        if _takes_weights(self._user):
            weights = np.ones(len(values[0])) if weights is None else weights.copy()
            return self._packed(self._user.of(*values, weights=weights))
        if weights is not None:
            raise UsageError(
                f"The statistic {self.name} takes no weights. Give its method of an argument named "
                "weights, or fit without weight=."
            )
        return self._packed(self._user.of(*values))

    def _packed(self, answer: Any) -> CustomAccumulator:
        if type(answer) is _answer_type(type(self._user)) and (names := _field_names(type(answer))):
            data = tuple(getattr(answer, name) for name in names)
            return CustomAccumulator(self._copied(data), is_record=True)
        return CustomAccumulator(self._copied(answer))

    def _copied(self, data: Any) -> Any:
        """Copy plain data into the types that a file gives back, so that saving changes nothing."""
        if isinstance(data, np.generic | np.ndarray) and data.ndim == 0:
            data = data.item()
        if type(data) in (tuple, list):
            return type(data)(map(self._copied, data))
        if type(data) is dict:
            return dict(map(self._copied, data.items()))
        if isinstance(data, np.ndarray) and data.dtype.kind in "iuf" and data.dtype != np.uint64:
            return data.astype(np.float64 if data.dtype.kind == "f" else np.int64)
        if isinstance(data, pl.Series) and is_plain(data.dtype):
            return data.alias("values")
        if isinstance(data, pl.DataFrame) and all(map(is_plain, data.dtypes)):
            return data.clone()
        if isinstance(data, _SCALARS):
            return data
        raise UsageError(
            f"The statistic {self.name} returned {shown(data)}, which cannot be saved. Return "
            "numbers, texts, tuples, lists, dictionaries, arrays of floats or signed integers, or "
            "frames. To return a NamedTuple or a dataclass of them, subclass Statistic[ThatClass]."
        )


def with_definitions(
    stored: Mapping[statistic.Statistic, object], asked: Iterable[statistic.Statistic]
) -> dict[statistic.Statistic, object]:
    """Return stored results, with users' statistics replaced by those that the steps now ask for.

    That is how a loaded scaler finds their classes again: through its steps, with no import.
    """
    custom = [s for s in asked if isinstance(s, CustomOf)]
    same, alike = {s: s for s in custom}, {replace(s, version="") for s in custom}
    found = {}
    for old, answer in stored.items():
        if not isinstance(old, CustomOf):
            found[old] = answer
        elif old in same:
            found[same[old]] = answer
        elif replace(old, version="") in alike:
            raise UsageError(
                f"The statistic {old.name} has changed since this scaler was fitted, or runs in "
                "another version of Python. Fit again or, if its results mean the same as before, "
                f"set version = {old.version!r} in its class."
            )
    return found


def _identity(definition: Any) -> tuple[tuple[Column, ...], str]:
    """Return a user's statistic's columns, and a hash of its options."""
    options = dict(vars(definition))
    if not (columns := options.pop("columns", None)):
        raise UsageError(
            f"The statistic {type(definition).__name__} needs at least one column. If it defines "
            "__init__, that must call super().__init__(*columns)."
        )
    return columns, code_hash(sorted(options.items()), type(definition).__module__)


def _takes_weights(definition: Statistic) -> bool:
    return "weights" in signature(definition.of).parameters


def _answer_type(kind: type) -> Any:
    """Return the `Answer` of a subclass of `Statistic[Answer]`, or None if it names none."""
    bases = (base for parent in kind.__mro__ for base in vars(parent).get("__orig_bases__", ()))
    return next((x for base in bases for x in get_args(base) if isinstance(x, type)), None)


def _field_names(kind: type) -> Sequence[str]:
    return [x.name for x in fields(kind)] if is_dataclass(kind) else getattr(kind, "_fields", ())
