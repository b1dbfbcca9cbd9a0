"""The steps that go before the user's, to read the text that those need as numbers or as a target.

Which steps they are depends on the cells. A fit goes by the first rows, checks that against all
rows in its first pass, and starts again if the first rows misled it.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from copy import copy

import polars as pl

from streamscale.base.amounts import is_money
from streamscale.base.columns import is_text
from streamscale.base.dates import format_named
from streamscale.base.written_dates import DURATION
from streamscale.errors import DataError
from streamscale.graph import Column
from streamscale.stats.amounts import FEW_TEXTS, NumberForms, NumberFormsOf
from streamscale.steps.dates import Dates
from streamscale.steps.impute import Missing
from streamscale.steps.number import Number, has_comma, holds_amounts, mark_doubt
from streamscale.steps.protocol import Chooser, Cleaner, Step, TextFacts, takes_all

_YES_OR_NO = re.compile(r"(?i)y(es)?|no?|t(rue)?|f(alse)?|[01]")


class Readers:
    """The readers for some steps. `questions` has the statistic of each column that may get one."""

    def __init__(self, steps: Sequence[Step], facts: TextFacts) -> None:
        self._steps, self._facts = steps, facts
        texts = [name for name, dtype in facts.schema.items() if is_text(dtype)]
        self._first: dict[str, Step] = {}  # The first step that names each, other than Missing.
        for step in steps:
            if isinstance(step, Number) or not isinstance(step, Cleaner):
                self._first = dict.fromkeys(_names(step), step) | self._first
        self._targets = {step.predicted: step for step in steps if step.predicted in texts}
        keys = {key for step in steps for key in step.keys}
        self._free = [x for x in texts if x not in {*self._first, *keys, *facts.spared}]
        asked = [name for name in texts if self._is_open(name)]
        self.questions = {
            x: NumberFormsOf((Column(x, pl.String()),), missing=self._missing(x)) for x in asked
        }

    def steps(self, found: Mapping[str, NumberForms]) -> list[Step]:
        """Return all the steps to fit, given the forms of those columns that are known."""
        forms = {name: found.get(name, NumberForms()) for name in self.questions}
        steps = [self._reader(name, own) for name, own in forms.items()]
        for step in self._steps:
            steps += self._settled(step, forms) if isinstance(step, Number) else [step]
        return [step for step in steps if step is not None]

    def check(self, found: Mapping[str, NumberForms]) -> None:
        """Refuse, with one error, all the columns that cannot be read as the steps need."""
        faults = []
        for name, forms in found.items():
            reader, doubt = self._reader(name, forms), self._facts.doubts.get(name)
            if isinstance(reader, Number) and (fault := reader.fault(name, forms)):
                faults += [doubt, fault]  # A CSV reader's doubt says where the cell is.
        if any(faults):
            raise DataError("\n".join(filter(None, faults)))

    def _is_open(self, name: str) -> bool:
        if name in self._facts.unmarked and not isinstance(self._first.get(name), Number):
            if name in self._targets:
                raise DataError(self._facts.doubts[name])
            return False
        if first := self._first.get(name):
            return isinstance(first, Number) or not first.accepts(pl.String())
        if name in self._targets:
            return not self._is_parsed(name)
        takers = [step for step in self._steps if takes_all(step)]
        if name in self._free and any(isinstance(step, Number) for step in takers):
            return True
        # A step that takes all numbers would refuse a doubtful CSV column, so it is read first.
        is_doubtful = name in self._free and name in self._facts.doubts
        return is_doubtful and any(map(_wants_numbers, takers)) and not self._is_parsed(name)

    def _cleaners(self, name: str) -> list[Missing]:
        found = (step for step in self._steps if isinstance(step, Missing))
        return [step for step in found if takes_all(step) or name in _names(step)]

    def _is_parsed(self, name: str) -> bool:
        return any(step.parse for step in self._cleaners(name))

    def _missing(self, name: str) -> tuple[str, ...]:
        first = self._first.get(name)
        return first.missing if isinstance(first, Number) else self._facts.stand_ins.get(name, ())

    def _reader(self, name: str, forms: NumberForms) -> Step | None:
        """Return the step that must come first on a column, if the user has given none."""
        first = self._first.get(name)
        if isinstance(first, Number) or self._is_parsed(name):
            return None
        number = self._with_mark(Number(name, missing=self._missing(name)), name, forms)
        if first:  # If it holds no number at all, the step itself says what it needs.
            return number if forms.count("number") or not forms.strays else None
        if name not in self._targets:
            is_taken = any(isinstance(step, Number) and takes_all(step) for step in self._steps)
            return None if is_taken else number
        kind = getattr(self._targets[name], "target_type", "auto")
        if kind == "continuous":
            return number if forms.count("number") or not forms.strays else None
        if kind == "auto" and name not in self._facts.declared and _is_quantity(forms):
            number.invalid = "warn"
            return number
        gaps = _gaps_among_classes(forms)
        return Missing(name, values=gaps) if gaps else None

    def _settled(self, step: Number, forms: Mapping[str, NumberForms]) -> list[Step]:
        """Return the user's step, with its columns apart if they need other options."""
        if takes_all(step):
            columns = [
                name for name in self._free if name not in forms or _holds_numbers(forms[name])
            ]
        else:
            columns = list(step.columns)  # type: ignore[arg-type]
        settled: list[Step] = []
        for column in columns:
            own = copy(step)
            own.columns = (column,)
            if isinstance(column, str) and column in forms:
                own = self._with_mark(own, column, forms[column])
            settled.append(own)
        return settled or [step]

    def _with_mark(self, step: Number, name: str, forms: NumberForms) -> Number:
        """Set the decimal mark, if it is a comma or if only the source's other columns tell it."""
        if step.decimal_comma is None:
            known = None if forms.count("point", "comma") else self._facts.decimal_comma
            if known or (known is False and mark_doubt(name, forms)):
                step.decimal_comma = known
            elif known is None and has_comma(forms) and not mark_doubt(name, forms):
                step.decimal_comma = True
        return step


def _is_quantity(forms: NumberForms) -> bool:
    """Return whether a target holds numbers, and not classes that are named by numbers."""
    is_few = len(forms.texts) <= FEW_TEXTS
    are_whole = forms.count("none") == forms.count("number")
    is_label = are_whole and not any(map(is_money, forms.units))
    return holds_amounts(forms) and not (is_few and (is_label or len(forms.texts) <= 2))


def _holds_numbers(forms: NumberForms) -> bool:
    is_whole = forms.count("number") and not forms.count("stray", "code") and len(forms.units) < 2
    return bool(is_whole) or holds_amounts(forms)


def _gaps_among_classes(forms: NumberForms) -> list[str]:
    """Return the spellings of a gap in a target, unless they may be classes like the others."""
    if len(classes := forms.texts) < 2:
        return []
    meant: Collection[str] = ()
    if not all(map(_YES_OR_NO.fullmatch, classes)):
        are_codes = all(re.fullmatch("[A-Z]{2}", name) for name in classes)
        meant = ("none", "nil", "unknown", "missing", "nat", *["na"] * are_codes)
    return [
        text
        for text in forms.gaps
        if (word := text.strip().lower()) not in meant
        if re.search("[a-z]", word) or re.fullmatch(r"[?.]*|-+", word)
    ]


def _names(step: Step) -> list[str]:
    return [str(x) for x in step.columns if isinstance(x, str)]


def _wants_numbers(step: Step) -> bool:
    if isinstance(step, Chooser):
        return not step.takes_remainder
    return step.suits(pl.Float64()) and not step.accepts(pl.String())


def declared_format(steps: Sequence[Step], column: str) -> tuple[str | None, int | None]:
    """Return the one format of dates and the last year that a `Dates` step gives for a column."""
    for step in steps:
        if isinstance(step, Dates) and column in _names(step):
            layout = step.format if isinstance(step.format, str) else None
            has_date = layout and layout != DURATION and format_named(layout).has_date
            return layout if has_date else None, step.last_year
    return None, None
