"""This module decides which steps apply to which columns. It reads no rows."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import polars as pl

from streamscale.base.arrow import as_read
from streamscale.base.columns import (
    element_type,
    is_pandas_index,
    is_plain,
    is_sequence,
    is_text,
    require,
)
from streamscale.base.options import Pattern, Selection, expand, is_name
from streamscale.base.shapes import shape_of
from streamscale.errors import DataError, StreamscaleError, UsageError, listing
from streamscale.fitting.plan.outline import Outline, Use, declared_outputs
from streamscale.graph import Column
from streamscale.io.source import Hints, Source
from streamscale.steps.protocol import (
    AllColumns,
    Block,
    Chooser,
    Cleaner,
    Step,
    TextFacts,
    takes_all,
    takes_remainder,
)


def type_hints(steps: Sequence[Step]) -> Hints:
    """Return the columns that must be numbers, for sources that could read them as text."""
    first: dict[str, Step] = {}
    for step in steps:
        for item in step.columns:
            if isinstance(item, str) and not isinstance(step, Cleaner):
                first.setdefault(str(item), step)
    return {name: pl.Float64() for name, step in first.items() if not step.accepts(pl.String())}


def excluded_columns(
    steps: Sequence[Step], source: Source, exclude: Sequence[Selection]
) -> set[str]:
    schema = as_read(source.schema, type_hints(steps)) if exclude else source.schema
    return {name for item in exclude for name in expand(item, schema)}


def uses_of(
    steps: Sequence[Step], source: Source, exclude: Sequence[Selection], weight: str | None = None
) -> list[Use]:
    """Return the uses, in the order of the steps and, within one, of the source's columns."""
    schema = as_read(source.schema, type_hints(steps))
    excluded = excluded_columns(steps, source, exclude)
    if weight is not None:
        _refuse_as_feature(weight, steps)
        excluded.add(weight)
    selector = _Selector(source, schema, steps, excluded, weight)

    # A step that chooses takes what all the others leave, even those that come after it.
    taken = [selector.take(position, step) for position, step in enumerate(steps)]
    for position, step in enumerate(steps):
        if isinstance(step, Chooser) and not takes_remainder(step):
            taken[position] = selector.offer(position, step)

    outline, uses = Outline(schema), []
    rank = {name: number for number, name in enumerate(schema)}
    for position, step in enumerate(steps):
        names = (
            selector.remainder(position, step, outline)
            if takes_remainder(step)
            else taken[position]
        )
        bound = selector.bound(step, outline)
        if isinstance(bound, Chooser):
            _check_readers(position, steps, taken, names)
            bound.in_use = frozenset(outline.names)
            if only_read := [name for name in bound.also_reads if name not in names]:
                bound.only_read, names = frozenset(only_read), names + only_read
        if not isinstance(step, AllColumns):
            names.sort(key=lambda name: rank.get(name, len(rank)))
        columns = [_find(outline, step, name) for name in names]
        uses += outline.add(position, bound, columns)
        if isinstance(bound, Chooser) and (joint := bound.jointly(columns)):
            uses.append(Use(position, joint[0], f"step {position + 1}", joint[1], None))
    if not uses:
        types = listing(f"{name}: {dtype}" for name, dtype in schema.items())
        problem = f"No column suits {', '.join(map(repr, steps))}. The data has {types}."
        raise DataError(f"{problem} {steps[0].selection_hint}".rstrip())
    levels = source.declared_order
    uses = [replace(u, step=_on_axes(u.step, u.inputs[0], source)) for u in uses]
    return [replace(u, step=u.step.informed(u.inputs, source.schema, levels)) for u in uses]


def _on_axes(step: Step, x: Column, source: Source) -> Step:
    if not (step.keeps_axes or shape_of(x.dtype)):
        return step
    found = source.dimensions(x.name) if x.name in source.schema else None
    return step.on_axes(x, found.names if found else ())


def stand_in_texts(
    steps: Sequence[Step], exclude: Sequence[Selection], names: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Return, by column, the `texts` of the cleaners that are sure to take it first.

    A reader needs these before it knows any type, so selectors are tried on both text and numbers.
    """
    if not any(isinstance(step, Cleaner) for step in steps):
        return {}
    schemas = [pl.Schema(dict.fromkeys(names, dtype)) for dtype in (pl.String, pl.Float64)]
    untouched = set(names).difference(*(_matches(exclude, schema) for schema in schemas))
    found: dict[str, tuple[str, ...]] = {}
    for step in steps:
        matches = [_matches(step.columns or [pl.all()], schema) for schema in schemas]
        if not isinstance(step, Cleaner):
            untouched.difference_update(step.keys, *matches)
        elif texts := step.texts:
            found |= {n: found.get(n, ()) + texts for n in untouched.intersection(*matches)}
    return found


def text_facts(steps: Sequence[Step], source: Source, exclude: Sequence[Selection]) -> TextFacts:
    schema, csv = source.schema, source.csv
    spared = {*excluded_columns(steps, source, exclude), *source.partition_keys}
    spared.update(filter(is_pandas_index, schema))
    declared = (name for name, dtype in schema.items() if is_text(dtype) and dtype != pl.String)
    return TextFacts(
        schema,
        frozenset(spared),
        frozenset([*declared, *csv.declared]),
        stand_in_texts(steps, exclude, schema.names()),
        csv.doubts,
        frozenset(csv.unmarked),
        csv.decimal_comma,
    )


def _matches(items: Iterable[Selection], schema: pl.Schema) -> set[str]:
    found: set[str] = set()
    for item in items:
        # It may name a column that a step makes. If it is a mistake, `uses_of` will say so.
        with suppress(StreamscaleError):
            found.update(expand(item, schema))
    return found


def _refuse_as_feature(weight: str, steps: Sequence[Step]) -> None:
    for step in steps:
        if weight in (*step.keys, *(item for item in step.columns if isinstance(item, str))):
            raise UsageError(
                f"Column {weight!r} holds the weights, so {step!r} cannot use it. To have it as a "
                "feature too, add a copy of it to the data."
            )


def _check_readers(
    position: int, steps: Sequence[Step], taken: Sequence[list[str]], offered: list[str]
) -> None:
    """Refuse a step that adds columns from what the chooser at `position` replaces.

    Also refuse one that would make a feature of the chooser's target.
    """
    chooser = steps[position]
    for place, (step, names) in enumerate(zip(steps, taken, strict=True)):
        for name in names if step.keeps_inputs else ():
            if place > position and name in offered:
                raise UsageError(
                    f"{step!r} reads {name!r}, which {chooser!r} may have replaced. Put it first."
                )
            if place < position and name in chooser.keys and not step.reads_past:
                raise UsageError(
                    f"{step!r} would make a feature of the target {name!r}, so it would leak."
                )


def _require_in_data(names: Sequence[str], schema: pl.Schema, steps: Sequence[Step]) -> None:
    try:
        require(names, schema)
    except DataError as error:
        if len(steps) == 1:
            raise
        raise DataError(
            f"{error} Neither fold_by nor plain Auto can name a column that a step makes. For "
            "that, fit again on the output of the earlier steps."
        ) from None


def _find(outline: Outline, step: Step, name: str) -> Column:
    if (found := outline.find(name)) is not None:
        return found
    if name in outline.replaced:
        raise UsageError(
            f"{step!r} cannot take {name!r}, which the {outline.replaced[name].public_name} step "
            "has replaced. Name the columns that it made, or change the order of the steps."
        )
    require([name], outline.names)
    raise AssertionError(name)


class _Selector:
    """A selector resolves each step's columns in turn. Only a name finds a made column."""

    def __init__(
        self,
        source: Source,
        schema: pl.Schema,
        steps: Sequence[Step],
        excluded: set[str],
        weight: str | None,
    ) -> None:
        self.data = pl.Schema({n: dtype for n, dtype in source.schema.items() if n != weight})
        self.source, self.steps, self.excluded = source, steps, excluded
        self.schema, self.outline = schema, Outline(schema)
        indexes = filter(is_pandas_index, schema)
        self.fixed = {*source.partition_keys, *source.coordinates, *indexes}
        self.keys = self.fixed.union(*(step.keys for step in steps))
        self.named: set[str] = set()
        self.added_at: dict[str, int] = {}  # The position of the step that added each column.
        self.takers: dict[str, list[tuple[int, Step]]] = {}
        self.literal = {
            str(item) for step in steps for item in step.columns if isinstance(item, str)
        }

    def bound(self, step: Step, outline: Outline) -> Step:
        """Return the step with the columns that it consults, as they stand in `outline`."""
        self._check_keys(step, outline)
        if step.predicted is None:
            bound = step.bare(step.consults(self.data))
        else:
            target = outline.key(step.predicted)
            assert target is not None
            # No fold may depend on what any step's target is made from.
            targets = {other.predicted for other in self.steps if other.predicted is not None}
            sources = frozenset().union(*map(self.outline.sources, targets))
            data = {name: dtype for name, dtype in self.data.items() if name not in sources}
            first, *hashed = step.consults(pl.Schema(data | {target.name: target.dtype}))
            bound = step.bare((first if target.is_raw else target, *hashed))
            if isinstance(bound, Chooser):
                bound.must_go = frozenset(n for n in outline.names if outline.sources(n) & sources)
        if isinstance(bound, Chooser) and bound.takes_remainder:
            bound.must_stay = self.source.partition_keys
            bound.text_facts = text_facts((), self.source, ())
        elif isinstance(bound, Chooser):
            bound.main_arrays = self.arrays
        return bound

    def _check_keys(self, step: Step, outline: Outline) -> None:
        made = {*step.by_names, step.predicted}
        _require_in_data([name for name in step.keys if name not in made], self.schema, self.steps)
        for name in step.keys:
            if (key := outline.key(name)) is None:
                require([name], outline.names)
            elif not is_plain(key.dtype):
                raise DataError(f"Column {name!r} holds {key.dtype}, which cannot be a group key.")

    def take(self, position: int, step: Step) -> list[str]:
        """Return the columns that a step takes. A chooser gets its own later."""
        if isinstance(step, Chooser):
            self._check_keys(step, self.outline)
            self._expect_choices(step)
            return []
        names = self._resolve(step, position)
        columns = [_find(self.outline, step, name) for name in names]
        for name, column in zip(names, columns, strict=True):
            if not step.accepts(column.dtype):
                example = (
                    f" ({self.source.csv.examples[name]})"
                    if name in self.source.csv.examples
                    else ""
                )
                raise DataError(
                    self.source.csv.doubts.get(name)
                    or f"The {step.name} step needs {step.wants}, but column {name!r} holds "
                    f"{column.dtype}{example}. Cast it, choose another step, or exclude it."
                )
        self.outline.add(position, self.bound(step, self.outline), columns)
        self.added_at = dict.fromkeys(self.outline.added, position) | self.added_at
        if step.keeps_inputs:  # It only reads them, so they are still free for `Auto`.
            return names
        for name in names:
            self.takers.setdefault(name, []).append((position, step))
        if not (takes_all(step) or isinstance(step, Cleaner)):
            self.named.update(names)
        return names

    def offer(self, position: int, step: Step) -> list[str]:
        """Return the columns of the data that all the other steps leave to a chooser."""
        names = self._resolve(step, position)
        _require_in_data(names, self._schema_at(position), self.steps)
        names = [name for name in names if self._leaves_room_for_choice(name, position)]
        for name in names:
            self.takers.setdefault(name, []).append((position, step))
        return names

    def remainder(self, position: int, step: Step, outline: Outline) -> list[str]:
        """Return all that earlier steps leave unfinished and no later one changes."""
        later = {n for n, takers in self.takers.items() if any(at > position for at, _ in takers)}
        kept = {*self.excluded, *step.keys, *later}
        names = [n for n in outline.unfinished if not (n in kept or is_pandas_index(n))]
        if not takes_all(step):
            names = [name for name in self._resolve(step, position) if name not in step.keys]
        self._check_doubts([name for name in names if name in self.source.csv.unmarked])
        return names

    def _leaves_room_for_choice(self, name: str, position: int) -> bool:
        """Return whether the column's other steps leave it to be scaled.

        `[Impute(), Auto()]` fills and then scales, but `[Standard(), Auto()]` scales once.
        """
        return name not in self.named and all(
            step.leaves_unscaled
            and (place < position or self._schema_at(position)[name].is_numeric())
            for place, step in self.takers.get(name, ())
        )

    def _expect_choices(self, step: Step) -> None:
        """Let later steps name the columns that a chooser may turn out to make."""
        for name in self.outline.open:
            for output in declared_outputs(step, (_find(self.outline, step, name),)):
                if isinstance(output, Block):
                    self.outline.expect(output)

    def _schema_at(self, position: int) -> pl.Schema:
        """Return the data's columns, and the features of the past that earlier steps have added."""
        added = {n: dtype for n, dtype in self.outline.added.items() if self.added_at[n] < position}
        return pl.Schema({**self.schema, **added}) if added else self.schema

    def _resolve(self, step: Step, position: int) -> list[str]:
        schema = self.schema if step.reads_past else self._schema_at(position)
        if takes_all(step):
            free = self._free(schema.names(), self._kept_from(step))
            self._check_doubts(free)
            return self._suiting(step, free)
        names: list[str] = []
        for item in step.columns:
            if not is_name(item, schema):
                names += self._matched(step, item, schema)
            elif (
                isinstance(step, Chooser) and item not in schema and (own := _fields(item, schema))
            ):
                names += self._free(own, self.keys)
            elif str(item) in self.excluded and not step.keeps_inputs:
                raise UsageError(
                    f"Column {item!r} is excluded, but {step!r} names it. Drop one of the two."
                )
            else:
                names.append(str(item))
        return list(dict.fromkeys(names))

    def _suiting(self, step: Step, free: list[str]) -> list[str]:
        """Return the columns that a step takes when it names none."""
        types = {name: self._type(name) for name in free}
        lists = [name for name, x in types.items() if is_sequence(x) and _suits_elements(step, x)]
        if step.keeps_axes and lists:
            having = [name for name in lists if self._has_axes(step, name)]
            return having or lists[:1]  # Then `on_axes` will say which axis it lacks.
        arrays = self.arrays.intersection(lists) if lists else ()
        return [name for name, dtype in types.items() if name in arrays or step.suits(dtype)]

    def _has_axes(self, step: Step, name: str) -> bool:
        try:
            return bool(_on_axes(step, Column(name, self._type(name)), self.source))
        except DataError:
            return False

    @cached_property
    def arrays(self) -> frozenset[str]:
        """The array columns that are taken by default, since they are what the data is about.

        In a table, an array beside columns that suit the steps is taken only by name.
        """
        free = [name for name in self.schema if name not in self.excluded and name not in self.keys]
        arrays = frozenset(name for name in free if shape_of(self.schema[name]))
        others = (self.schema[name] for name in free if name not in arrays)
        if self.source.holds_arrays or not any(s.suits(x) for x in others for s in self.steps):
            return arrays
        return frozenset()

    def _matched(self, step: Step, item: Selection, schema: pl.Schema) -> list[str]:
        matched = expand(item, schema)
        if self.source.csv.doubts:
            as_numbers = {**schema, **dict.fromkeys(self.source.csv.doubts, pl.Float64())}
            self._check_doubts(self._free(matched + expand(item, pl.Schema(as_numbers)), set()))
        if isinstance(item, Pattern):
            matched = [name for name in matched if step.matches(self._type(name))]
        if not matched:
            hint = " Columns that a step made are taken by name alone."
            raise DataError(
                f"{step!r} matches no column that it can take, among "
                f"{listing(schema, most=12)}.{hint if self.outline.replaced else ''}"
            )
        return self._free(matched, self._kept_from(step))

    def _kept_from(self, step: Step) -> set[str]:
        """Return the columns that the step takes only by name. A cleaner takes keys."""
        if step.reads_past and step.clock:
            return self.keys | {step.clock.name}
        return self.fixed if isinstance(step, Cleaner) else self.keys

    def _type(self, name: str) -> pl.DataType:
        """Return a column's type. A replaced one counts as codes, which no step refuses."""
        return (self.outline.find(name) or Column(name, pl.Int32())).dtype

    def _free(self, names: list[str], keys: set[str]) -> list[str]:
        return [
            name
            for name in names
            if name in self.outline.open and name not in self.excluded and name not in keys
        ]

    def _check_doubts(self, names: list[str]) -> None:
        """Refuse CSV columns that may be text or numbers, as that decides the step."""
        self.source.csv.check_beyond_doubt(name for name in names if name not in self.literal)


def _fields(struct: Selection, schema: pl.Schema) -> list[str]:
    return [name for name in schema if name.startswith(f"{struct}.")]


def _suits_elements(step: Step, dtype: pl.DataType) -> bool:
    element = element_type(dtype)
    return element.is_numeric() and step.accepts(dtype) and step.suits(element)
