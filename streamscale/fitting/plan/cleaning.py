"""Columns whose first step is `Missing`. Their stand-ins count for nothing, even in their type."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from streamscale.base.columns import is_text
from streamscale.base.options import Selection, expand
from streamscale.errors import StreamscaleError, warn
from streamscale.fitting.plan import Answers
from streamscale.fitting.plan.outline import Use
from streamscale.graph import Column
from streamscale.io.source import Source
from streamscale.stats.vocabulary import Vocabulary
from streamscale.steps import Missing, Step
from streamscale.steps.impute import meaning_of

_FEW_CODES = 12  # So few numbers do no harm as categories.


@dataclass(frozen=True)
class Cleaning:
    """What can be told from the steps alone, before any column's type is known."""

    steps: Sequence[Step]
    exclude: Sequence[Selection] = ()

    def __call__(self, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """For each column, the stand-ins that would make text of its numbers."""
        words = ((name, _words(values)) for name, values in self._values(names).items())
        return {name: texts for name, texts in words if texts}

    def _values(self, names: Sequence[str]) -> dict[str, list[object]]:
        if not any(isinstance(step, Missing) for step in self.steps):
            return {}
        schemas = [pl.Schema(dict.fromkeys(names, dtype)) for dtype in (pl.String, pl.Float64)]
        untouched = set(names)
        untouched.difference_update(*(_matches(self.exclude, schema) for schema in schemas))
        found: dict[str, list[object]] = {}
        for step in self.steps:
            matches = [_matches(step.columns or [pl.all()], schema) for schema in schemas]
            if isinstance(step, Missing):
                for name in untouched.intersection(*matches):
                    found.setdefault(name, []).extend(step.values)
            else:
                untouched.difference_update(step.keys, *matches)
        return found

    def parsing(self, numbers: Collection[str], source: Source) -> list[Step]:
        """The steps, after any that must turn text with stand-ins into these `numbers`.

        A CSV reader has done what can be done, and knows what stood in its way.
        """
        words, given_up = self(source.schema.names()), {*source.csv.doubts, *source.csv.examples}
        texts = [n for n in numbers if n in words.keys() - given_up and is_text(source.schema[n])]
        return [*(Missing(name, values=words[name], parse=True) for name in texts), *self.steps]


def _matches(items: Iterable[Selection], schema: pl.Schema) -> set[str]:
    found: set[str] = set()
    for item in items:
        with suppress(StreamscaleError):  # A column that a step makes, or a slip to be told later.
            found.update(expand(item, schema))
    return found


def _words(values: Iterable[object]) -> tuple[str, ...]:
    texts = (value.strip() for value in values if isinstance(value, str))
    return tuple(text for text in texts if not isinstance(meaning_of(text), int | float))


def fitted_cleaning(uses: Sequence[Use]) -> Cleaning:
    """A key or a target that was taken with its stand-ins is read with them again."""
    taken: dict[Missing, list[str]] = {}
    for name, step, _ in _leading(uses):
        taken.setdefault(step, []).append(name)
    made = {x.name for use in uses for x in (*use.made_keys, *use.step.context) if not x.is_raw}
    keys = {key for use in uses for key in use.step.keys} - made
    return Cleaning([Missing(names, values=s.values) for s, names in taken.items()], list(keys))


def cleaned_columns(uses: Sequence[Use]) -> dict[str, Column]:
    """Each as its leading `Missing` steps leave it."""
    return {name: made for name, _, made in _leading(uses)}


def _leading(uses: Sequence[Use]) -> Iterator[tuple[str, Missing, Column]]:
    made: dict[Column, Column] = {}
    taken: set[str] = set()  # A step that only adds a column has seen the stand-ins, too.
    for use in uses:
        step, x = use.step, use.inputs[0]
        if not isinstance(step, Missing):
            taken.update(column.name for column in use.inputs)
        elif x.name not in taken and (x.is_raw or x in made):
            output = replace(step.cleaned(made.get(x, x)), made_by=use.key)
            made[output] = output
            yield x.name, step, output


def warn_of_numbers_as_text(uses: Sequence[Use], answers: Answers) -> None:
    """One "?" makes pandas read a whole column as text, which `Auto` would take for categories."""
    offered = {use.inputs[0] for use in uses if use.step.chooses}
    cleaners = {x: step for _, step, x in _leading(uses) if x in offered and is_text(x.dtype)}
    for statistic, found in answers.items():
        if not (isinstance(found, Vocabulary) and (x := statistic.columns[0]) in cleaners):
            continue
        numbers = found.counts["value"].cast(pl.String).str.strip_chars().cast(float, strict=False)
        if found.missing and len(numbers) > _FEW_CODES and not numbers.has_nulls():
            parsing = Missing(x.name, values=cleaners.pop(x).values, parse=True)
            warn(
                f"Column {x.name!r} is text, but holds only numbers and gaps. To read it as "
                f"numbers, put {parsing!r} first. If they are codes, name it in an encoder."
            )
