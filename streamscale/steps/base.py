"""The contract between a step and the engine that fits it."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from inspect import signature
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import polars as pl

from streamscale.core.columns import element_type, holds_numbers, is_plain, is_text, with_elements
from streamscale.core.errors import UsageError
from streamscale.operations import Column, Node
from streamscale.stats import Question
from streamscale.steps import registry
from streamscale.steps.outcome import Built, Choice, Found, Outputs
from streamscale.steps.selection import Columns, Pattern, flatten

Levels: TypeAlias = Callable[[Sequence[str]], pl.Series]


class Step:
    """A request to transform some columns. It holds options and never data.

    Its options are its keyword-only arguments, each kept in the attribute of the same name.
    """

    name: ClassVar[str]
    wants: ClassVar[str] = "numbers"  # For the message when `accepts` says no.
    fills: ClassVar[bool] = False  # It builds one `Fill`, so later steps need not wait for it.
    prepares: ClassVar[bool] = False  # Its outputs are still to be scaled, so `Auto` may follow.
    chooses: ClassVar[bool] = False  # It stands for another step, which `pick` gives.
    completes = False  # It takes all that other steps leave unfinished, and reads the data again.
    adds: ClassVar[bool] = False  # It leaves its inputs as they are, so later steps need not wait.
    cleans: ClassVar[bool] = False  # It only empties cells, so later steps treat a column as new.
    regroups: ClassVar[bool] = False  # Later steps group by its output, or take it as a target.
    is_internal: ClassVar[bool] = False  # Only `Auto` chooses it.
    must_stay: tuple[str, ...] = ()  # The source's partition keys, which name its folders.
    must_go: frozenset[str] = frozenset()  # The columns that share a source with its target.
    context: tuple[Column, ...] = ()  # What `consults` gave.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        registry.enrol(cls)

    def __init__(self, *columns: Columns) -> None:
        self.columns = tuple(flatten(columns))

    def accepts(self, dtype: pl.DataType) -> bool:
        """Whether a column of this type may be named."""
        return holds_numbers(dtype)

    def matches(self, dtype: pl.DataType) -> bool:
        """Whether a column of this type is taken when its name fits a pattern."""
        return self.accepts(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        """Whether a column of this type is taken when none is named."""
        return dtype.is_numeric()

    def consults(self, data: pl.Schema) -> tuple[Column, ...]:
        """Columns of the data that it learns from, but does not transform."""
        return ()

    @property
    def predicted(self) -> str | None:
        """The column that a model will predict, if the step knows. It is never a feature."""
        return None

    @property
    def fold(self) -> Node | None:
        """What makes each row's fold, if the step holds some rows out in training."""
        return None

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        """The columns of each use of the step."""
        return [(column,) for column in columns]

    def informed(self, columns: Sequence[Column], data: pl.Schema, levels: Levels) -> Self:
        """The step for one use. `levels` gives the order that the data declares for columns."""
        return self

    def argument(self, columns: tuple[Column, ...]) -> Any:
        """One use's columns, as the methods below take them."""
        return columns[0]

    def outputs(self, x: Any, /) -> Outputs:
        """What stands in place of the inputs afterwards. An input that is listed may be kept."""
        return [Column(x.name, with_elements(x.dtype, pl.Float64()))]

    def statistics(self, x: Any, /) -> Sequence[Question]:
        """What the step must learn from the data."""
        return []

    def build(self, x: Any, found: Found, /) -> Built:
        """Operations, in order. A bare one works on the step's own columns."""
        raise UsageError(f"{type(self).__name__} needs a method build(self, x, found).")

    def sources(self, output: str, inputs: Sequence[str]) -> Sequence[str]:
        """Those of one use's `inputs` that this output is made from."""
        return inputs

    def note_on(self, column: str) -> str | None:
        """What it does with one of its inputs, if its outcome has no note for them all."""
        return None

    def pick(self, x: Any, found: Found, /) -> tuple["Step", str | None] | Choice:
        """If the step `chooses`: the step to fit in its place, and why."""
        return self, None

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns that it learns by. Only `Missing` takes them without being told."""
        return self.by_names

    @property
    def by_names(self) -> tuple[str, ...]:
        """The columns that it groups by."""
        by = getattr(self, "by", None) or ()
        return (by,) if isinstance(by, str) else tuple(by)

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Any]:
        parameters = signature(cls).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    @property
    def options(self) -> dict[str, Any]:
        if lacking := [option for option in self.defaults() if not hasattr(self, option)]:
            raise UsageError(
                f"{type(self).__name__} must keep its option {lacking[0]!r} as self.{lacking[0]}."
            )
        return {option: getattr(self, option) for option in self.defaults()}

    def bare(self, context: tuple[Column, ...] = ()) -> Self:
        """The same options, for no column in particular."""
        twin = copy(self)
        twin.columns = ()
        if context:
            twin.context = context
        return twin

    def fit(self, *_: object, **__: object) -> NoReturn:
        """Only to answer the habit of scikit-learn's users."""
        raise UsageError(
            f"A step is not fitted in place. Call streamscale.fit(data, {self!r}), which returns "
            "a Scaler. In a scikit-learn pipeline, use streamscale.sklearn."
        )

    transform = fit_transform = fit

    def __getstate__(self) -> dict[str, Any]:
        columns = [[str(item)] if isinstance(item, Pattern) else item for item in self.columns]
        return vars(self) | {"columns": columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Options that are newer than the pickle take their defaults."""
        columns = (Pattern(*item) if isinstance(item, list) else item for item in state["columns"])
        newer = self.defaults() if registry.is_built_in(type(self)) else {}
        vars(self).update(newer | state | {"columns": tuple(columns)})

    def __repr__(self) -> str:
        defaults = self.defaults()
        changed = [
            f"{name}={value!r}"
            for name, value in self.options.items()
            if (value == defaults.get(name, ...)) is not True
        ]
        columns = [repr(str(item)) if isinstance(item, str) else str(item) for item in self.columns]
        return f"{type(self).__name__}({', '.join(columns + changed)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))


class EachColumn(Step):
    """A step that is fitted to each of its columns apart. Its methods take one `Column`."""


class AllColumns(Step):
    """A step that is fitted to its columns together. Its methods take a tuple of them."""

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        return [tuple(columns)] if columns else []

    def argument(self, columns: tuple[Column, ...]) -> Any:
        return columns

    def outputs(self, xs: tuple[Column, ...], /) -> Outputs:
        return [Column(x.name, with_elements(x.dtype, pl.Float64())) for x in xs]


class OnCategories(Step):
    """A step that takes any plain column that is named, and otherwise those of text."""

    wants = "values of a plain type"

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return is_text(dtype)


def holds_numeric_elements(dtype: pl.DataType) -> bool:
    return holds_numbers(element_type(dtype))
