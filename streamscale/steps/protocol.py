"""The contract between a step and the engine that fits it.

The engine knows only the classes of this module, and never tests for a particular step.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from typing import Any, ClassVar, NoReturn, Self, TypeAlias, overload

import polars as pl

from streamscale.base.columns import (
    element_type,
    holds_numbers,
    is_categorical,
    is_plain,
    is_text,
    with_elements,
)
from streamscale.base.keys import PerSlot
from streamscale.base.options import Columns, Pattern, flatten
from streamscale.errors import UsageError, suggest
from streamscale.graph import Column, Node, Operation
from streamscale.graph.clock import Clock
from streamscale.graph.graph import Role
from streamscale.stats.statistic import Answer, ByKey, Question, bare
from streamscale.stats.vocabulary import Vocabulary
from streamscale.steps.blocks import EventTime
from streamscale.steps.cells import FoldScores

# Steps' classes, by name. Users' are kept apart, so that none can take the place of one of ours,
# now or when we add a step of the same name.
BUILT_IN: dict[str, Any] = {}
CUSTOM: dict[str, Any] = {}
Levels: TypeAlias = Callable[[Sequence[str]], pl.Series]


def is_built_in(cls: type) -> bool:
    """Return whether the class is one of streamscale's own."""
    return cls.__module__.partition(".")[0] == "streamscale"


def kind_of(cls: Any) -> str:
    """Return the name under which a user's class is saved. It differs from its parent's."""
    return str(cls.name if "name" in vars(cls) else f"{cls.name}:{cls.__name__}")


def _register(cls: Any) -> None:
    """Register a step's class. The latest of a name wins, as when a notebook's cell runs again."""
    if is_built_in(cls):
        if "name" in vars(cls):
            BUILT_IN[cls.name] = cls
        return
    if not hasattr(cls, "name"):
        cls.name = cls.__name__.lower()
    CUSTOM[kind_of(cls)] = cls


@dataclass(frozen=True)
class Block:
    """A block stands for outputs whose number and names depend on the data.

    Args:
        prefix: The start of each output's name.
        dtype: The type of each output.
        role: "value", "code" or "indicator". Later steps take only values by default.

    >>> Block("city_").prefix
    'city_'
    """

    prefix: str
    dtype: pl.DataType = field(default_factory=pl.Float64)
    role: Role = "value"


Outputs: TypeAlias = Sequence[Column | Block | str]


@dataclass(frozen=True, eq=False)
class Found:
    """The results of a step's statistics, which the engine passes to `build`.

    `found[statistic]` is the accumulator of a statistic that the step listed, and is typed. If that
    is grouped, `found.groups(statistic)` gives its keys. Iterating gives all results in order, and
    a grouped one as a pair of its keys and its accumulator.

    Args:
        answers: The results, in the order of `questions`.
        previous: In an update, the operations that the step built before.
        may_grow: If false, the step should make the same columns and codes as before.
        reserve: Takes a number of bytes and what needs them, and raises if there is no room.
        hidden_zone: Returns a column's time zone, if its Polars type does not show it.
        questions: The statistics that the step listed.

    >>> from streamscale.accumulators import Moments
    >>> [moments] = Found([Moments.of([1, 3])])
    >>> float(moments.mean)
    2.0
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
    """An outcome holds a step's operations, with what `params` and the report say of them.

    Args:
        operations: Operations or nodes, in order.
        rank_error: A bound on the error in rank of the quantiles that were used.
        note: The text for `params.note`.
        warnings: Messages that the fit gives as warnings.
        details: Rows that replace the step's own in `params`. They need a column named `column`.
        outputs: The outputs, if the step could not declare them beforehand.
        held_out: Operations that replace the first ones in training. They also read the fold.
        fold_scores: How far the step's folds are from a random split.
        in_time: Operations that replace the first ones for data that holds each row's time.
        when: The node that makes the further input of those: the ticks, or a block of time.

    >>> from streamscale.extend import Affine
    >>> Outcome([Affine(10, 2)], note="centred on 10").note
    'centred on 10'
    """

    operations: Sequence[Operation | Node]
    rank_error: PerSlot = None
    note: str | None = None
    warnings: Sequence[str] = ()
    details: pl.DataFrame | None = None
    outputs: Outputs | None = None
    held_out: Sequence[Operation] = ()
    fold_scores: FoldScores | None = None
    in_time: Sequence[Operation] = ()
    when: Node | None = None

    @classmethod
    def on_no_values(cls, operation: Operation, column: str, consequence: str) -> Self:
        """Return one operation, with a warning that the column is empty."""
        return cls((operation,), warnings=(no_values(column, consequence),))


@dataclass(frozen=True, eq=False)
class Choice:
    """A choice lists the steps to fit in place of a `Chooser`. By default they take its column.

    `drops` says that they make no feature of the column. That `is_loss` unless the column is
    constant, empty or an id.
    """

    steps: Sequence[Any]
    reason: str
    warnings: Sequence[str] = ()
    drops: bool = False
    is_loss: bool = False


Built: TypeAlias = Outcome | Sequence[Operation | Node]


class Step:
    """A step is a request to transform some columns. It holds options, and never data.

    Its options are its keyword-only arguments, each kept in the attribute of the same name. To
    write one, subclass `EachColumn` or `AllColumns` of `streamscale.extend`.

    Args:
        columns: Names, Polars selectors or lists of them. The default is all that suit the step.

    Attributes:
        name: The step's name in `params`, recipes and saved files.
        wants: What `accepts` takes, for the error about a column of another type.
        selection_hint: A sentence for the error that no column suits the step.
        keeps_inputs: It only adds columns. So later steps, and `Auto`, still take its inputs, and
            need not wait for it.
        leaves_unscaled: Its outputs still need scaling or encoding, so `Auto` takes them.
        merges_values: It can make different values equal. So a later `by` or `target` means its
            output, and not the column in the data.
        fills_gaps: It builds one `Fill`, so later steps can learn in the same pass.
        reads_past: It adds columns from earlier rows. Later steps take those by default too.

    >>> import streamscale as ss
    >>> step = ss.Standard("age", ddof=1)
    >>> isinstance(step, ss.Step), step.columns, step.options["ddof"]
    (True, ('age',), 1)
    """

    name: ClassVar[str]
    wants: ClassVar[str] = "numbers"
    selection_hint: ClassVar[str] = ""

    keeps_inputs: ClassVar[bool] = False
    leaves_unscaled: ClassVar[bool] = False
    merges_values: ClassVar[bool] = False
    fills_gaps: ClassVar[bool] = False
    reads_past: ClassVar[bool] = False

    context: tuple[Column, ...] = ()  # The columns that `consults` returned.
    clock: Clock | None = None  # The fit's, if it has a time.
    guessed_time: EventTime | None = None  # If it has none, what may serve for a target's folds.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not is_built_in(cls):
            _check_option_names(cls)
        _register(cls)

    def __init__(self, *columns: Columns) -> None:
        self.columns = tuple(flatten(columns))

    def accepts(self, dtype: pl.DataType) -> bool:
        """Return whether a column of this type may be named."""
        return holds_numbers(dtype)

    def matches(self, dtype: pl.DataType) -> bool:
        """Return whether a column of this type is taken when its name fits a pattern."""
        return self.accepts(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        """Return whether a column of this type is taken when none is named."""
        return dtype.is_numeric()

    def consults(self, data: pl.Schema) -> tuple[Column, ...]:
        """Return the columns of the data that the step learns from, but does not transform."""
        return ()

    @property
    def predicted(self) -> str | None:
        """The column that a model will predict, if the step knows. It is never a feature."""
        return None

    @property
    def fold(self) -> Node | None:
        """The node that makes each row's fold, if the step holds rows out in training."""
        return None

    @property
    def leaves_folds_open(self) -> bool:
        """Whether it has a target, and names no columns for its folds."""
        return self.predicted is not None and not getattr(self, "fold_by", None)

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        """Divide the selected columns into those of each use of the step."""
        return [(column,) for column in columns]

    def informed(self, columns: Sequence[Column], data: pl.Schema, levels: Levels) -> Self:
        """Return the step for one use. `levels` gives the order that the data declares."""
        return self

    @property
    def keeps_axes(self) -> bool:
        """Whether it has parameters for each position along some axes of an array."""
        return False

    def on_axes(self, x: Column, names: Sequence[str | None]) -> Self:
        """Return the step for a column whose axes have these names, or refuse an axis it lacks."""
        return self

    def argument(self, columns: tuple[Column, ...]) -> Any:
        """Return one use's columns in the form that the methods below take."""
        return columns[0]

    def outputs(self, x: Any, /) -> Outputs:
        """Return the columns that replace the inputs. An input is kept only if it is listed."""
        return [Column(x.name, with_elements(x.dtype, pl.Float64()))]

    def statistics(self, x: Any, /) -> Sequence[Question]:
        """Return the statistics that the step needs."""
        return []

    def draft(self, x: Any, /) -> Sequence[Operation]:
        """Return operations that give the fitted rows what `build`'s will, if any are known yet.

        Later steps then learn in the same pass as this one.
        """
        return []

    def build(self, x: Any, found: Found, /) -> Built:
        """Return the operations, in order. One without a `Node` works on the step's columns."""
        raise UsageError(f"{type(self).__name__} needs a method build(self, x, found).")

    def sources(self, output: str, inputs: Sequence[str]) -> Sequence[str]:
        """Return those of one use's `inputs` that this output is made from."""
        return inputs

    def note_on(self, column: str) -> str | None:
        """Return the note in `params` for one input, if the outcome has none for them all."""
        return None

    @property
    def public_name(self) -> str:
        """The name that users see in `params` and in messages."""
        return self.name

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns that it learns by or from. Only a `Cleaner` takes those by default."""
        return self.by_names

    @property
    def by_names(self) -> tuple[str, ...]:
        """The columns that it groups by."""
        by = getattr(self, "by", None) or ()
        return (by,) if isinstance(by, str) else tuple(by)

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Any]:
        """Return the default of each option."""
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

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the options, as scikit-learn asks for them."""
        return dict(self.options)

    def set_params(self, **options: Any) -> Self:
        """Change some options in place, as a search in scikit-learn does. They are checked anew."""
        own = self.options
        if (name := min(options.keys() - own.keys(), default=None)) is not None:
            raise UsageError(f"{type(self).__name__} has no option {name!r}. {suggest(name, own)}")
        vars(self).update(vars(self._with_options(own | options)))
        return self

    def _with_options(self, options: Mapping[str, Any]) -> Self:
        return type(self)(*self.columns, **options)

    def __sklearn_clone__(self) -> Self:
        """Return a copy. scikit-learn's own way would lose the columns, which are no option."""
        return deepcopy(self)

    def bare(self, context: tuple[Column, ...] = ()) -> Self:
        """Return a copy with the same options and no columns."""
        copied = copy(self)
        copied.columns = ()
        if context:
            copied.context = context
        return copied

    def timed(self, clock: Clock | None) -> Self:
        """Return the step with the fit's clock, unless that would hide a user's own attribute."""
        if clock is None or not isinstance(self.clock, Clock | None) or "clock" in self.defaults():
            return self
        copied = copy(self)
        copied.clock = clock
        return copied

    def guessing(self, time: EventTime | None) -> Self:
        """Return the step with this guess at the time, if it leaves its folds to the engine."""
        if time == self.guessed_time or not self.leaves_folds_open:
            return self
        copied = copy(self)
        copied.guessed_time = time
        return copied

    def fit(self, *_: object, **__: object) -> NoReturn:
        """Refuse, and explain how to fit. Users of scikit-learn will try this."""
        raise UsageError(
            f"A step is not fitted in place. Call streamscale.fit(data, {self!r}), which returns "
            "a Scaler. In a scikit-learn pipeline, use streamscale.sklearn."
        )

    transform = fit_transform = fit

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        columns = [[str(item)] if isinstance(item, Pattern) else item for item in self.columns]
        return vars(self) | {"columns": columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled step. Options that are newer than it take their defaults."""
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
    taken = {"columns", *vars(Step)} - {"fit", "transform", "fit_transform", "clock"}
    for option, parameter in signature(cls).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and option in taken:
            raise UsageError(
                f"{cls.__name__} cannot have an option named {option!r}, because every step has "
                "an attribute of that name, which the option would hide. Rename the option."
            )


class EachColumn(Step):
    """The base of a step that is fitted to each column apart. Its methods take one `Column`.

    Args:
        columns: Names, Polars selectors or lists of them. The default is all that suit the step.

    >>> import streamscale as ss
    >>> from streamscale.extend import Affine
    >>> class Halve(EachColumn):
    ...     name = "halve"
    ...     def build(self, x, found):
    ...         return [Affine(0, 2)]
    >>> ss.fit(pl.DataFrame({"x": [1]}), Halve("x")).transform_row({"x": 5})
    {'x': 2.5}
    """


class AllColumns(Step):
    """The base of a step that is fitted to its columns together. Its methods take a tuple.

    Args:
        columns: Names, Polars selectors or lists of them. The default is all that suit the step.

    >>> import streamscale as ss
    >>> from streamscale.extend import RowNorm
    >>> class Shares(AllColumns):
    ...     name = "shares"
    ...     def build(self, xs, found):
    ...         return [RowNorm("l1")]
    >>> ss.fit(pl.DataFrame({"a": [1], "b": [1]}), Shares()).transform_row({"a": 1, "b": 3})
    {'a': 0.25, 'b': 0.75}
    """

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        return [tuple(columns)] if columns else []

    def argument(self, columns: tuple[Column, ...]) -> Any:
        return columns

    def outputs(self, xs: tuple[Column, ...], /) -> Outputs:
        return [Column(x.name, with_elements(x.dtype, pl.Float64())) for x in xs]


class Chooser(EachColumn):
    """A step that looks at a column's statistics, and picks other steps to fit in its place.

    Before a fit, the engine sets `must_stay` to the source's partition keys, which name folders.
    It sets `must_go` to the columns that share a source with the step's target, and `main_arrays`
    to the array columns that the data is about, as images are. `in_use` has the names that the data
    and the earlier steps give.
    """

    must_stay: tuple[str, ...] = ()
    must_go: frozenset[str] = frozenset()
    main_arrays: frozenset[str] = frozenset()
    only_read: frozenset[str] = frozenset()
    in_use: frozenset[str] = frozenset()
    text_facts: "TextFacts | None" = None

    @property
    def also_reads(self) -> tuple[str, ...]:
        """Columns that it adds features from. Those that it may not change are `only_read`."""
        return ()

    @property
    def takes_remainder(self) -> bool:
        """Whether it takes every column that other steps leave unscaled, even those that they made.

        Its choices then take further passes. Otherwise it takes only columns of the data.
        """
        return False

    def jointly(self, columns: Sequence[Column]) -> tuple[Step, tuple[Column, ...]] | None:
        """Return a further chooser that only adds to some of its columns, and those columns."""
        return None

    def pick(self, x: Column, found: Found, /) -> tuple[Step, str] | Choice:
        """Return one step and the reason for it, or a `Choice` of several."""
        raise NotImplementedError


class Cleaner(EachColumn):
    """A step that only turns stand-ins into null, or text into the numbers that it spells.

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

    def doubt_as_categories(self, column: str, values: Vocabulary) -> str | None:
        """Return a warning if the cleaned text should not be taken for categories."""
        return None

    def outputs(self, x: Column, /) -> Outputs:
        return [self.cleaned(x)]


@dataclass(frozen=True)
class TextFacts:
    """What a source says of its columns of text, before any row is read.

    Attributes:
        schema: The types of all its columns.
        spared: The columns that a step takes only by name.
        declared: The columns that were declared to be text or categories.
        stand_ins: The texts that cleaners will make null in each column.
        doubts: A CSV reader's message for each column that it could nearly read as numbers.
        unmarked: Those of them that lack only a decimal mark, which is the reader's to ask for.
        decimal_comma: The decimal mark of its other numbers, if that is known.
    """

    schema: pl.Schema
    spared: frozenset[str]
    declared: frozenset[str]
    stand_ins: Mapping[str, tuple[str, ...]]
    doubts: Mapping[str, str]
    unmarked: frozenset[str]
    decimal_comma: bool | None


class OnCategories(Step):
    """A step that takes any plain column that is named, and otherwise those of text."""

    wants = "values of a plain type"

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return is_text(dtype)


class OnElements(OnCategories):
    """A step on categories that also takes lists of them, by name."""

    wants = "values of a plain type, or lists of them"

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_categorical(dtype)

    def matches(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)  # A pattern skips lists, which may be embeddings.


class StoredStep(Step):
    """A user's step as a saved file records it. Loading never calls the user's class.

    `lost` names the options whose values the file could not hold.
    """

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
    """Return a stored step as an instance of its class, which an update needs."""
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


def no_values(column: str, consequence: str) -> str:
    """Return the warning for a column that has no values."""
    return f"Column {column!r} has no values, so {consequence}. Exclude it if that is expected."


def takes_all(step: Step) -> bool:
    """Return whether the step names no column, and so takes all that suit it."""
    return all(isinstance(item, Pattern) and item == "*" for item in step.columns)


def takes_remainder(step: Step) -> bool:
    return isinstance(step, Chooser) and step.takes_remainder


def holds_numeric_elements(dtype: pl.DataType) -> bool:
    return holds_numbers(element_type(dtype))
