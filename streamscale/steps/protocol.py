"""The contract between a step and the engine that fits it.

Users' classes are kept apart, so that none can take the place of one of ours, now or when we add
a step of the same name.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from typing import Any, ClassVar, NoReturn, Self, TypeAlias, overload

import polars as pl

from streamscale.base.columns import element_type, holds_numbers, is_plain, is_text, with_elements
from streamscale.base.keys import PerSlot
from streamscale.base.options import Columns, Pattern, flatten
from streamscale.errors import UsageError
from streamscale.graph import Column, Node, Operation
from streamscale.graph.graph import Role
from streamscale.stats.statistic import Answer, ByKey, Question, bare
from streamscale.stats.vocabulary import Vocabulary
from streamscale.steps.cells import FoldScores

BUILT_IN: dict[str, Any] = {}
CUSTOM: dict[str, Any] = {}


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "streamscale"


def kind_of(cls: Any) -> str:
    """A class that only inherits its name must not be mistaken for its parent."""
    return str(cls.name if "name" in vars(cls) else f"{cls.name}:{cls.__name__}")


def enrol(cls: Any) -> None:
    """The latest class of a name wins, as when a notebook's cell is run again."""
    if is_built_in(cls):
        if "name" in vars(cls):
            BUILT_IN[cls.name] = cls
        return
    if not hasattr(cls, "name"):
        cls.name = cls.__name__.lower()
    CUSTOM[kind_of(cls)] = cls


@dataclass(frozen=True)
class Block:
    """Outputs whose number and names depend on the data. Each name starts with `prefix`."""

    prefix: str
    dtype: pl.DataType = field(default_factory=pl.Float64)
    role: Role = "value"


Outputs: TypeAlias = Sequence[Column | Block | str]


@dataclass(frozen=True, eq=False)
class Found:
    """The results of a step's statistics.

    `found[statistic]` is the accumulator of a statistic that the step listed, and is typed. If that
    is grouped, `found.groups(statistic)` gives its keys. Iterating gives all results in order, and
    a grouped one as a pair of its keys and its accumulator.

    In an update, `previous` is what the step built before. Unless `may_grow`, it should then make
    the same columns and codes. `reserve` refuses a number of bytes for which there is no room, with
    a message that says what needs them. `hidden_zone` gives that of a column: see `core.zones`.
    """

    answers: Sequence[Any] = ()
    previous: tuple[Operation, ...] = ()
    may_grow: bool = True
    reserve: Callable[[int, str], None] = lambda size, blame: None
    hidden_zone: Callable[[str], str | None] = lambda column: None
    questions: Sequence[Question] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.answers)

    @overload
    def __getitem__(self, key: Question[Answer]) -> Answer: ...
    @overload
    def __getitem__(self, key: int | slice) -> Any: ...
    def __getitem__(self, key: Question | int | slice) -> Any:
        return bare(self._answer_to(key)) if isinstance(key, Question) else self.answers[key]

    def groups(self, statistic: Question) -> pl.DataFrame:
        """Return the keys of a grouped statistic, with a row for each entry of its accumulator."""
        if not isinstance(answer := self._answer_to(statistic), ByKey):
            raise UsageError("found.groups needs a statistic with by= or per_element=True.")
        return answer.keys

    def _answer_to(self, statistic: Question) -> Any:
        if statistic not in self.questions:
            raise UsageError(
                f"The step reads a {type(statistic).__name__} that its method statistics did not "
                "list. Give it the same columns and options in both places."
            )
        return self.answers[self.questions.index(statistic)]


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


Levels: TypeAlias = Callable[[Sequence[str]], pl.Series]


class Step:
    """A request to transform some columns. It holds options and never data.

    Its options are its keyword-only arguments, each kept in the attribute of the same name.
    """

    name: ClassVar[str]
    wants: ClassVar[str] = "numbers"
    selection_hint: ClassVar[str] = ""

    keeps_inputs: ClassVar[bool] = False
    leaves_unscaled: ClassVar[bool] = False
    merges_values: ClassVar[bool] = False
    fills_gaps: ClassVar[bool] = False

    context: tuple[Column, ...] = ()  # The columns that `consults` returned.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not is_built_in(cls):
            _check_option_names(cls)
        enrol(cls)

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

    @property
    def public_name(self) -> str:
        """The name that users see in `params` and in messages."""
        return self.name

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

    @classmethod
    def takes_options(cls, names: Iterable[str]) -> bool:
        """Return whether the class has an option of each of these names."""
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature(cls).parameters.values())
        return takes_any or cls.defaults().keys() >= set(names)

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
        newer = self.defaults() if is_built_in(type(self)) else {}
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


def _check_option_names(cls: type[Step]) -> None:
    """Refuse an option that would hide an attribute that the engine reads from every step."""
    taken = {"columns", *vars(Step)} - {"fit", "transform", "fit_transform"}
    for option, parameter in signature(cls).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and option in taken:
            raise UsageError(
                f"{cls.__name__} cannot have an option named {option!r}, because every step has "
                "an attribute of that name, which the option would hide. Rename the option."
            )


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


class Chooser(EachColumn):
    """A step that looks at a column's statistics, and picks other steps to fit in its place.

    Before a fit, the engine sets `must_stay` to the source's partition keys, which name folders.
    It sets `must_go` to the columns that share a source with the step's target.
    """

    must_stay: tuple[str, ...] = ()
    must_go: frozenset[str] = frozenset()

    @property
    def takes_remainder(self) -> bool:
        """Whether it takes every column that other steps leave unscaled, even those that they made.

        Its choices then take further passes. Otherwise it takes only columns of the data.
        """
        return False

    def pick(self, x: Column, found: Found, /) -> tuple[Step, str] | Choice:
        """Return one step and the reason for it, or a `Choice` of several."""
        raise NotImplementedError


def takes_remainder(step: Step) -> bool:
    return isinstance(step, Chooser) and step.takes_remainder


class Cleaner(EachColumn):
    """A step that only turns stand-ins into null.

    If it is the first on a column, the engine treats its output as the data itself: readers infer
    the column's type without the stand-ins, and profiles and drift describe the cleaned values.
    """

    leaves_unscaled = merges_values = True

    def cleaned(self, x: Column) -> Column:
        """Return the column that the step makes of `x`."""
        raise NotImplementedError

    @property
    def texts(self) -> tuple[str, ...]:
        """The stand-ins, such as "?", that would make a reader take numbers for text."""
        raise NotImplementedError

    def parser(self, column: str, texts: Sequence[str]) -> Step:
        """Return a step that reads a column of text as numbers, and these texts as null."""
        raise NotImplementedError

    def doubt_as_categories(self, column: str, values: Vocabulary) -> str | None:
        """Return a warning if the cleaned text should not be taken for categories."""
        return None

    def outputs(self, x: Column, /) -> Outputs:
        return [self.cleaned(x)]


class OnCategories(Step):
    """A step that takes any plain column that is named, and otherwise those of text."""

    wants = "values of a plain type"

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return is_text(dtype)


def holds_numeric_elements(dtype: pl.DataType) -> bool:
    return holds_numbers(element_type(dtype))


class StoredStep(Step):
    """`lost` names the options whose values a file cannot hold."""

    def __init__(self, kind: str, given: dict[str, Any], lost: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.kind, self.given, self.lost = kind, given, lost
        vars(self)["name"] = kind.partition(":")[0]

    @property
    def options(self) -> dict[str, Any]:
        return self.given

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(f'{k}={v!r}' for k, v in self.given.items())})"


def live(step: Step) -> Step:
    if not isinstance(step, StoredStep):
        return step
    problem = f"This scaler can transform, but not take in more data, as its step {step.kind!r}"
    if step.kind not in CUSTOM:
        raise UsageError(f"{problem} is not defined here. Import or define its class first.")
    if step.lost:
        raise UsageError(
            f"{problem} had an option that cannot be saved: {step.lost[0]}. Fit again."
        )
    try:
        made: Step = CUSTOM[step.kind](**step.given)
    except TypeError as error:
        raise UsageError(f"{problem} no longer takes its saved options: {error}.") from error
    return made
