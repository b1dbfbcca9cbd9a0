"""Which steps apply to which columns. Reads no data."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import polars as pl

from streamscale.core.columns import is_plain, is_text, require, with_elements
from streamscale.core.errors import DataError, UsageError, listing
from streamscale.sources import Hints, Source
from streamscale.steps import Step
from streamscale.steps.selection import Pattern, Selection, expand, is_name


@dataclass(frozen=True)
class Link:
    """A step in a column's chain. `position` is its place among all the steps."""

    position: int
    step: Step
    reason: str | None = None


@dataclass(frozen=True)
class Chain:
    column: str
    dtype: pl.DataType
    links: tuple[Link, ...]


def type_hints(steps: Sequence[Step]) -> Hints:
    """The columns that must be numbers, for sources that could also read them as text."""
    first: dict[str, Step] = {}
    for step in steps:
        for item in step.columns:
            if isinstance(item, str):
                first.setdefault(str(item), step)
    return {name: pl.Float64() for name, step in first.items() if not step.accepts(pl.String())}


def result_type(step: Step, dtype: pl.DataType) -> pl.DataType:
    return with_elements(dtype, step.result_type(dtype))


def chains_for(steps: Sequence[Step], source: Source, exclude: Sequence[Selection]) -> list[Chain]:
    """A chain for each column that some step takes, in the source's order."""
    schema = source.schema
    excluded = {name for item in exclude for name in expand(item, schema)}
    group_keys = [key for step in steps for key in getattr(step, "by", None) or ()]
    require(group_keys, schema)
    for key in group_keys:
        if not is_plain(schema[key]):
            raise DataError(f"Column {key!r} holds {schema[key]}, which cannot be a group key.")
    selector = _Selector(source, steps, excluded, {*group_keys, *source.partition_keys})

    links: dict[str, list[Link]] = {name: [] for name in schema}
    for position, step in enumerate(steps):
        if not step.chooses:
            for name in selector.take(step):
                links[name].append(Link(position, step.bare()))
    for position, step in enumerate(steps):
        if step.chooses:
            for name in selector.offer(step):
                if _leaves_room_for_choice(links[name], position, schema[name]):
                    insort(links[name], Link(position, step.bare()), key=attrgetter("position"))

    chains = [
        Chain(name, pl.String() if is_text(schema[name]) else schema[name], tuple(found))
        for name, found in links.items()
        if found
    ]
    if not chains:
        raise DataError(
            f"No column suits {', '.join(map(repr, steps))}. The data has "
            f"{listing(f'{name}: {dtype}' for name, dtype in schema.items())}."
        )
    return chains


def _leaves_room_for_choice(links: list[Link], position: int, dtype: pl.DataType) -> bool:
    """`[Impute(), Auto()]` fills and then scales, but `[Standard(), Auto()]` scales once."""
    return all(
        link.step.prepares and (link.position < position or dtype.is_numeric()) for link in links
    )


class _Selector:
    """Resolves each step's columns in turn, keeping track of what earlier steps made of them."""

    def __init__(
        self, source: Source, steps: Sequence[Step], excluded: set[str], keys: set[str]
    ) -> None:
        self.source, self.excluded = source, excluded
        self.schema = source.schema
        self.types = dict(source.schema)
        self.keys = keys | {name for name in self.schema if name.startswith("__index_level_")}
        self.encoded: dict[str, Step] = {}
        self.named: set[str] = set()
        self.spelled = {
            str(item) for step in steps for item in step.columns if isinstance(item, str)
        }

    def take(self, step: Step) -> list[str]:
        names = self._resolve(step)
        for name in names:
            if not step.accepts(self.types[name]):
                example = f" ({self.source.examples[name]})" if name in self.source.examples else ""
                raise DataError(
                    self.source.doubts.get(name)
                    or f"The {step.name} step needs {step.wants}, but column {name!r} holds "
                    f"{self.types[name]}{example}. Cast it, choose another step, or exclude it."
                )
            self.types[name] = result_type(step, self.types[name])
            if step.encodes:
                self.encoded[name] = step
        if not _takes_all(step):
            self.named.update(names)
        return names

    def offer(self, step: Step) -> list[str]:
        return [name for name in self._resolve(step) if name not in self.named]

    def _resolve(self, step: Step) -> list[str]:
        if _takes_all(step):
            free = self._free(self.schema.names(), self.keys)
            self._check_doubts(free)
            return [name for name in free if step.suits(self.types[name])]
        names: list[str] = []
        for item in step.columns:
            if is_name(item, self.schema):
                names.append(self._named(step, str(item)))
            else:
                names += self._matched(step, item)
        return list(dict.fromkeys(names))

    def _named(self, step: Step, name: str) -> str:
        split = {column for column, encoder in self.encoded.items() if encoder.splits}
        is_made = name not in self.schema and name.startswith(tuple(f"{c}_" for c in split))
        if not step.chooses and (name in split or is_made):
            raise UsageError(
                f"{step!r} cannot take {name!r}: one-hot columns are final. To change them, fit a "
                "second scaler on the first one's output."
            )
        require([name], self.schema)
        if name in self.excluded:
            raise UsageError(
                f"Column {name!r} is excluded, but {step!r} names it. Drop one of the two."
            )
        return name

    def _matched(self, step: Step, item: Selection) -> list[str]:
        is_pattern = isinstance(item, Pattern)
        matched = expand(item, self.schema)
        if self.source.doubts:
            as_numbers = {**self.schema, **dict.fromkeys(self.source.doubts, pl.Float64())}
            self._check_doubts(self._free(matched + expand(item, pl.Schema(as_numbers)), set()))
        if is_pattern:
            matched = [name for name in matched if step.accepts(self.types[name])]
        if not matched:
            raise DataError(
                f"{step!r} matches no column that it can take, among "
                f"{listing(self.schema, most=12)}."
            )
        return self._free(matched, self.keys)

    def _free(self, names: list[str], keys: set[str]) -> list[str]:
        return [
            name
            for name in names
            if not (name in self.excluded or name in self.encoded or name in keys)
        ]

    def _check_doubts(self, names: list[str]) -> None:
        """Whether a column is text or numbers decides if, and how, a step would take it."""
        self.source.check_beyond_doubt(name for name in names if name not in self.spelled)


def _takes_all(step: Step) -> bool:
    return all(isinstance(item, Pattern) and item == "*" for item in step.columns)
