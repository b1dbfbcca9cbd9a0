"""An outline tracks the columns from step to step, going by the outputs that each declares."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from streamscale.base.columns import element_type, is_text, with_elements
from streamscale.graph import Column
from streamscale.steps.protocol import Block, Choice, Cleaner, Outputs, Step


@dataclass(frozen=True, eq=False)
class Use:
    """A use is one step on the columns that it takes together.

    Attributes:
        position: The step's place among all the steps.
        key: The `made_by` of the columns that it makes. It depends only on earlier uses of the same
            column, so fits of the same steps agree on it.
        reason: Why a chooser picked the step. It is None for a step that the user gave.
        made_keys: Those of its group keys that earlier steps made or changed.
    """

    position: int
    step: Step
    key: str
    inputs: tuple[Column, ...]
    reason: str | None
    made_keys: tuple[Column, ...] = field(default=(), kw_only=True)

    def key_named(self, name: str) -> Column:
        """Return the column that a group key's name stands for."""
        return next((key for key in self.made_keys if key.name == name), Column(name))

    @property
    def subject(self) -> str:
        """The words by which a message names it."""
        return f"The {self.step.public_name} step on {self.inputs[0].name!r}"

    @property
    def is_skipped(self) -> bool:
        """Whether it is a choice to make nothing of its column, and to leave or drop that.

        Such a step lists no output but, at most, the very column that it was given.
        """
        if self.reason is None:
            return False
        return all(output is self.inputs[0] for output in declared_outputs(self.step, self.inputs))


class Outline:
    """The columns as they stand after the steps that have been added so far.

    `added` has the types of the features of the past, which count as columns of the data. `open`
    names the data's columns that have been neither encoded nor replaced.
    """

    def __init__(self, schema: pl.Schema, prefix: str = "") -> None:
        self._prefix = prefix
        self._data = {name: Column(name, _decoded(dtype)) for name, dtype in schema.items()}
        self._made: dict[str, Column] = {}
        self._blocks: list[tuple[Block, str]] = []
        self._counts: Counter[str] = Counter()
        self._keys = dict(self._data)
        self._sources: dict[str, frozenset[str]] = {}
        self.added: dict[str, pl.DataType] = {}
        self.open = set(schema)
        self.replaced: dict[str, Step] = {}
        self.unfinished = dict.fromkeys(schema)  # The columns still to be scaled or encoded.

    @classmethod
    def within(cls, use: Use) -> Self:
        """Return an outline of one use's columns, for the steps that are chosen for it."""
        outline = cls(pl.Schema(), f"{use.key}/")
        outline._made = {column.name: column for column in use.inputs}
        return outline

    @property
    def names(self) -> list[str]:
        return [*self._data, *self._made]

    def find(self, name: str) -> Column | None:
        """Return the column of this name, if there is or may be one.

        A name that a block may turn out to hold is found too, and is checked after the fit.
        """
        if found := self._data.get(name) or self._made.get(name):
            return found
        fitting = [pair for pair in self._blocks if name.startswith(pair[0].prefix)]
        if not fitting or name in self.replaced:
            return None
        block, key = max(reversed(fitting), key=lambda pair: len(pair[0].prefix))
        return Column(name, block.dtype, block.role, key)

    def key(self, name: str) -> Column | None:
        """Return the column that a group key or a target of this name stands for.

        Scaling or encoding a column changes no group, so only steps with `merges_values` count.
        """
        return self._keys.get(name) or self.find(name)

    def sources(self, name: str) -> frozenset[str]:
        """Return the columns of the data that a column is made from."""
        return self._sources.get(name, frozenset([name]))

    def expect(self, block: Block, key: str = "?") -> None:
        if block.prefix:
            self._blocks.append((block, key))

    def add(self, position: int, step: Step, columns: Sequence[Column]) -> list[Use]:
        """Apply a step to the outline, and return its uses."""
        keys = tuple(key for key in map(self.key, step.by_names) if key and not key.is_raw)
        uses = [self._add(position, step, inputs) for inputs in step.select(columns)]
        return [replace(use, made_keys=keys) for use in uses] if keys else uses

    def _add(self, position: int, step: Step, inputs: tuple[Column, ...]) -> Use:
        key = self._prefix + use_key(inputs[0].name, self._counts[inputs[0].name])
        self._counts[inputs[0].name] += 1
        outputs = declared_outputs(step, inputs)
        named = {x.name: replace(x, made_by=key) for x in outputs if isinstance(x, Column)}
        read = [column.name for column in inputs]
        self._keys |= {n: x for n, x in named.items() if step.merges_values or n not in self._keys}
        self._sources |= {
            name: frozenset().union(*map(self.sources, step.sources(name, read)))
            for name in named.keys() - read
        }
        for name in read:
            held = self._data if name in self._data else self._made
            if name in named:
                held[name] = named.pop(name)
            else:
                held.pop(name, None)
                self.replaced[name] = step
            if name not in held or held[name].role != "value":
                self.open.discard(name)
            is_prepared = step.leaves_unscaled and name in held and held[name].role == "value"
            is_hashed = name in held and held[name].codes  # A bucket is still a category.
            if not (step.keeps_inputs or is_prepared or is_hashed):
                self.unfinished.pop(name, None)
        self._made |= named
        if step.reads_past:
            self.added |= {name: x.dtype for name, x in named.items()}
            self.open.update(name for name, x in named.items() if x.role == "value")
        if step.leaves_unscaled:
            self.unfinished |= {name: None for name, x in named.items() if x.role == "value"}
        for output in outputs:
            if isinstance(output, Block):
                self.expect(output, key)
        return Use(position, step, key, inputs, None)


def use_key(column: str, earlier_uses: int) -> str:
    return f"{column}/{earlier_uses + 1}"


def declared_outputs(step: Step, inputs: tuple[Column, ...]) -> list[Column | Block]:
    return spelled_out(step.outputs(step.argument(inputs)))


def spelled_out(outputs: Outputs) -> list[Column | Block]:
    """Return the outputs with each bare name as a `Column`."""
    return [Column(output) if isinstance(output, str) else output for output in outputs]


def chosen_uses(chooser: Use, choice: Choice) -> list[Use]:
    """Return the uses of a choice's steps. The first has its reason, and the rest have ""."""
    outline, uses = Outline.within(chooser), []
    for step in choice.steps:
        columns = map(outline.find, step.columns or [column.name for column in chooser.inputs])
        context = step.context or (chooser.step.context if step.keys else ())
        bound = step.bare(context).timed(chooser.step.clock)
        bound = bound.guessing(chooser.step.guessed_time)
        uses += outline.add(chooser.position, bound, [column for column in columns if column])
    return [replace(use, reason="" if n else choice.reason) for n, use in enumerate(uses)]


def leading_cleaners(uses: Sequence[Use]) -> Iterator[tuple[Cleaner, Column]]:
    """Yield each cleaner that comes before any other step on its column, with its output."""
    made: dict[Column, Column] = {}
    taken: set[str] = set()  # Even a step that only adds a column has seen the stand-ins.
    for use in uses:
        step, x = use.step, use.inputs[0]
        if not isinstance(step, Cleaner):
            taken.update(column.name for column in use.inputs)
        elif x.name not in taken and (x.is_raw or x in made):
            output = replace(step.cleaned(made.get(x, x)), made_by=use.key)
            made[output] = output
            yield step, output


def cleaned_columns(uses: Sequence[Use]) -> dict[str, Column]:
    """Return, by name, the columns as their leading cleaners leave them."""
    return {x.name: x for _, x in leading_cleaners(uses)}


def _decoded(dtype: pl.DataType) -> pl.DataType:
    """Return the type with any categorical as plain text, which is how steps see it."""
    return with_elements(dtype, pl.String()) if is_text(element_type(dtype)) else dtype
