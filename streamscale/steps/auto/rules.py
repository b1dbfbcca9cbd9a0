"""The rules by which `Auto` makes a column ready for a kind of model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base.columns import is_sequence, is_text
from streamscale.base.dates import LAST_YEAR, format_named
from streamscale.base.shapes import shape_of
from streamscale.base.words import MEASURES
from streamscale.base.written_dates import DURATION, last_year_of, reader_of
from streamscale.errors import listing
from streamscale.graph import (
    Column,
)
from streamscale.graph.rules import Invalid
from streamscale.stats.amounts import NumberForms
from streamscale.steps import number
from streamscale.steps.auto import text
from streamscale.steps.auto.facts import MOST_TRACKED, Facts, gives_away, jumps, questions, stand_in
from streamscale.steps.auto.variants import (
    Amounts,
    Drop,
    ElementScores,
    FixedSize,
    FlatEnd,
    LocalDates,
    Popularity,
    Slope,
    Squash,
    TargetBeside,
)
from streamscale.steps.auto.written import (
    WrittenDates,
    holds_epochs,
    holds_repeated_digits,
    units_in,
)
from streamscale.steps.categories import Frequency, Hash, is_named_like_id
from streamscale.steps.dates import Dates, century_warning
from streamscale.steps.encode import OneHot, Ordinal
from streamscale.steps.impute import Impute, Missing
from streamscale.steps.protocol import (
    Block,
    Choice,
    Chooser,
    Found,
    Outputs,
    Step,
)
from streamscale.steps.reshape import Clip, Piecewise
from streamscale.steps.scale import MinMax, Scale
from streamscale.steps.target import Target, TargetType

Model: TypeAlias = Literal["linear", "tree", "embedding"]

_SHORT = 40  # A list of up to this many categories is encoded whole.
_COMMONEST, _COMMON = 100, 10  # How many of a long list get a column, and from how many rows.
_EMBEDDED = 5  # The rows that earn a category a code of its own.
_FEW_LEVELS, _ROWS_A_LEVEL = 12, 10  # Between these, whole numbers may be codes.
# Where a tree can part the values in few splits, the target's mean only adds its folds' noise.
_TREE_BINS, _TREE_CATEGORIES = 255, 4
_MOST_KNOTS = 16
_YEAR = 365 * 86_400
_FLAT_SHARE = 0.1
_FOLDS, _MOST_CELLS = 5, 4_000_000  # Of a target's means, for each value, fold and class.
_MOST_ELEMENTS = 4_096
CYCLES = ("month", "weekday", "hour")


@dataclass(frozen=True)
class Rules:
    """The rules choose steps from a column's facts. Those steps take the column `name`."""

    model: Model
    name: str
    facts: Facts
    target: str | None = None
    target_type: TargetType = "auto"
    fold_by: Sequence[str] | None = None
    # Whether the column is a key or the time, and the target's past is a feature.
    has_history: bool = False
    is_key: bool = False
    # It adds the features of the past to the choice for a number that is read from the column.
    with_past: Callable[[Column, Facts, Choice], Choice] | None = None
    span: float | None = None  # If the column is the fit's time, the seconds that it covers.
    is_declared: bool = False  # Whether the user has said that the column is text.
    decimal_comma: bool | None = None  # The decimal mark of the source's other numbers.
    was_text: bool = False

    def choice(self, x: Column) -> Choice:
        """Return the steps for the column, with warnings of leaks and stand-ins."""
        choice, facts = self._choice(x), self.facts
        if choice.drops:
            return choice
        if isinstance(choice.steps[-1], OneHot) and is_text(x.dtype) and facts.spells_null:
            # The gaps and the text "null" would both be named `<column>_null`.
            steps = [Missing(self.name, values="null"), *choice.steps]
            choice = replace(choice, steps=steps, reason=f"{choice.reason}; 'null' is a gap")
        warnings = list(choice.warnings)
        if self.target and facts.sample and gives_away(facts.sample.rows):
            warnings.append(
                f"Column {x.name!r} all but gives the target {self.target!r} away. If it is not "
                "known at the time of a prediction, exclude it."
            )
        if facts.digest and not facts.vocabulary and (found := stand_in(facts.digest)):
            value, reader = f"{found[0]:.15g}", f"Number({x.name!r}) and " * self.was_text
            warnings.append(_stand_in_warning(x.name, value, found[1], value, reader))
        return replace(choice, warnings=warnings)

    def _choice(self, x: Column) -> Choice:
        facts = self.facts
        if facts.tally is None:
            return self.lost("neither numbers, categories nor dates")
        if not facts.tally.count:
            return self.dropped("no values")
        if is_sequence(x.dtype) and facts.extrema is not None:
            return self._vectors(x)
        if isinstance(x.dtype, pl.List):
            tags = OneHot(self.name, max_categories=_SHORT)
            return Choice([tags], "lists of text: a column for each common one")
        if x.dtype.is_temporal():
            return self._dates(x.dtype)
        if is_text(x.dtype) and (written := self._written(x)):
            return written
        if facts.digest and holds_epochs(x.name, facts.extrema.min, facts.extrema.max):
            return self._dates(x.dtype, ("%s",))
        if x.codes and self.model == "linear" and facts.levels <= _SHORT < x.codes:
            seen = OneHot(self.name, max_categories=_SHORT + 1)  # This skips unseen buckets.
            return Choice([seen], "buckets, of which few are in use")
        if facts.levels == 1:
            is_constant = not facts.tally.missing
            return self.dropped("constant") if is_constant else self.short("one value, or a gap")
        if facts.digest is not None and facts.counts_rows(x.name):
            return self.dropped("whole numbers that count the rows")
        if is_text(x.dtype) and (written := self._text()):
            return written
        if facts.digest is None:
            return self._categories("categories")
        if self.span is not None:
            return self.trend(self.span)
        if facts.vocabulary is not None and facts.is_whole:
            return self._categories("whole numbers named like an id")
        if self.is_key and self.model != "embedding" and facts.levels > _SHORT:
            return self.dropped("a key with many values, for which their past stands")
        return self.numbers()

    def dropped(self, reason: str) -> Choice:
        return Choice([Drop(self.name)], reason, drops=True)

    def lost(self, reason: str) -> Choice:
        """Return the choice to drop a column that a model might have had a use for."""
        return replace(self.dropped(reason), is_loss=True)

    def _text(self) -> Choice | None:
        """Return the steps for free text, or for many categories that share words."""
        facts, name, means = self.facts, self.name, self._by_target(Target)
        if facts.levels <= _SHORT or not (facts.is_mostly_distinct or means):
            return None
        if not text.is_wordy(facts.sample.rows["value"]):
            return None
        steps = (
            [*text.by_target(name, facts, means[0].options)] if means else text.common_words(name)
        )
        if not facts.is_mostly_distinct:
            whole = self._categories("categories")
            return Choice([*steps, *whole.steps], f"{whole.reason}, and their words")
        scaled = [] if self.model == "tree" else [Squash(*(f"{name}_{x}" for x in MEASURES))]
        return Choice([*steps, text.TextMeasures(name), *scaled, Drop(name)], "free text")

    def numbers(self, most_knots: int = _MOST_KNOTS) -> Choice:
        facts, name = self.facts, self.name
        by_target = self._by_target(TargetBeside) if self._may_be_codes() else []
        also = "; they repeat as codes do, so also by the target" if by_target else ""
        if self.model == "tree":
            return Choice([*by_target, *self._as_they_are()], f"numbers, as they are{also}")
        filled = [*by_target, Impute(name, indicator=bool(facts.tally.missing))]
        if facts.levels <= 2:
            return Choice([*filled, MinMax(name, clip=True)], "a flag: two values, as 0 and 1")
        if self.model == "embedding":
            return Choice([*filled, Squash(name)], "numbers: centred, with their tails shortened")
        knots = int(np.clip(round(np.cbrt(facts.information) / 2), 2, most_knots))
        curve = [Slope(name), Piecewise(name, n_knots=knots)]
        return Choice([*filled, *curve], f"numbers: a slope, and ramps to bend it{also}")

    def trend(self, seconds: float) -> Choice:
        """Return the steps for a time that covers so many seconds.

        Later dates get the level at which the data ends, which must not be that of a passing peak.
        So each ramp spans a year, and a tree cannot part the last weeks by the trend.
        """
        choice = self.numbers(int(np.clip(seconds / _YEAR + 1, 2, _MOST_KNOTS)))
        if self.model != "tree" or not 0 < seconds < np.inf:
            return choice
        flat = FlatEnd(self.name, share=min(_FLAT_SHARE, _YEAR / 4 / seconds))
        return replace(choice, steps=[*choice.steps[:-1], flat], reason="a trend")

    def _may_be_codes(self) -> bool:
        facts = self.facts
        most = min(facts.tally.count / _ROWS_A_LEVEL, MOST_TRACKED)
        if not (self.target and facts.is_whole and _FEW_LEVELS < facts.levels < most):
            return False
        return self.model != "tree" or facts.levels > _TREE_BINS or jumps(facts.sample.rows)

    def _as_they_are(self) -> list[Step]:
        ends = Clip(self.name, lower=self.facts.extrema.min, upper=self.facts.extrema.max)
        return [*([ends] if self.facts.tally.infinite else []), Scale(self.name)]

    def _vectors(self, x: Column) -> Choice:
        lengths = self.facts.lengths
        if lengths and lengths.min != lengths.max:
            return self.lost("lists of numbers that differ in length")
        shape = shape_of(x.dtype) or (int(lengths.max),)
        if prod(shape) > _MOST_ELEMENTS:
            return self.lost(f"arrays of over {_MOST_ELEMENTS:,} numbers; name them in a step")
        fixed = [FixedSize(self.name, shape=shape)] if lengths else []
        if self.model == "tree":
            return Choice([*fixed, *self._as_they_are()], "vectors, as they are")
        return Choice([*fixed, ElementScores(self.name)], "vectors: a score for each element")

    def _categories(self, kind: str) -> Choice:
        facts, name = self.facts, self.name
        if facts.is_mostly_distinct:
            return self.dropped("ids: most values are distinct")
        if facts.levels <= _SHORT:
            return self.short(f"{kind} with few values")
        reason = f"{kind} with many values"
        if self.model == "embedding" and facts.is_flat:
            return Choice([Hash(name, n_buckets=MOST_TRACKED), self._codes()], f"{reason}, hashed")
        if self.model == "embedding":
            codes = self._codes(min_frequency=_EMBEDDED, max_categories=MOST_TRACKED)
            return Choice([codes], reason)
        if self.has_history:
            return self.dropped(f"{reason}, for which their past stands")
        if facts.is_flat:  # Pooling the rare values would pool nearly all.
            cells = min(facts.tally.total, _FOLDS * facts.distinct.estimate * facts.classes)
            buckets = 2**31 - 1 if cells <= _MOST_CELLS else _MOST_CELLS // _FOLDS // facts.classes
            last = self._by_target(Target) or [Drop(name)]
            steps = [Hash(name, n_buckets=buckets), Popularity(name), *last]
            return Choice(steps, f"{reason}, hashed")
        if facts.vocabulary.error:  # A table of them all would not fit in memory.
            pooled = Ordinal(name, max_categories=MOST_TRACKED, unknown="infrequent")
            last = self._by_target(Target) or [Frequency(name)]
            return Choice([Popularity(name), pooled, *last], f"{reason}, of which the rare are one")
        if self.model == "tree":
            by_target = self._by_target(Target)
            return Choice(
                [Popularity(name), *by_target] if by_target else [Frequency(name)], reason
            )
        # An unseen value is like the rare ones, since training has no row that is neither.
        common = OneHot(
            name, min_frequency=_COMMON, max_categories=_COMMONEST + 1, unknown="infrequent"
        )
        last = [common if facts.frequent(_COMMON) else Drop(name)]
        return Choice([Popularity(name), *self._by_target(TargetBeside), *last], reason)

    def short(self, reason: str) -> Choice:
        """Return the steps for categories with few values."""
        if self.model == "linear":
            return Choice([OneHot(self.name, drop="if_binary")], reason)
        if self.model == "embedding":
            return Choice([self._codes()], reason)
        # In the order of their targets, one split parts categories that are far apart as codes.
        by_target = self._by_target(TargetBeside) if self.facts.levels > _TREE_CATEGORIES else []
        return Choice([*by_target, Ordinal(self.name)], reason)

    def _codes(self, **limits: Any) -> Step:
        return Ordinal(self.name, start=2, unknown_value=0, missing_value=1, **limits)

    def _by_target(self, step: type[Target]) -> list[Step]:
        """Return the target encoder in a list, or nothing if the model has no use for it."""
        if self.target is None or self.model == "embedding" or self.has_history:
            return []
        if self.fold_by == (self.name,):  # Each value lies in one fold.
            return []
        options: dict[str, Any] = {"target": self.target, "target_type": self.target_type}
        return [
            step(self.name, standardize=self.model == "linear", fold_by=self.fold_by, **options)
        ]

    def _written(self, x: Column) -> Choice | None:
        """Return the steps for text that holds dates or amounts, or None if it holds neither."""
        cells = self.facts.cells
        forms, dates = NumberForms.of_counts(cells), WrittenDates.find(x.name, cells)
        is_id = is_named_like_id(x.name) and not forms.count("point", "point?", "comma", "comma?")
        # Other models also get the target's mean for whole numbers that repeat, so lose nothing.
        are_codes = self.model == "embedding" and holds_repeated_digits(cells)
        units = [] if self.is_declared or is_id or are_codes else units_in(forms)
        # "45 min" and "5m" are numbers in a unit, unless other cells have hours or seconds.
        if dates and dates.formats == (DURATION,) and units:
            others = [*forms.strays, *(x for unit, x in forms.examples.items() if unit != units[0])]
            dates = dates if any(map(reader_of(dates.formats).read_one, others)) else None
        if dates:
            return self._written_dates(x, dates)
        return self._amounts(x, forms, units) if units else None

    def _amounts(self, x: Column, forms: NumberForms, units: list[str]) -> Choice:
        has_comma, doubt = number.has_comma(forms), number.mark_doubt(x.name, forms)
        if self.decimal_comma is not None and not forms.count("point", "comma"):
            has_comma, doubt = self.decimal_comma, None
        warnings = [doubt] if doubt else []
        others = [cell for unit, cell in forms.examples.items() if unit and unit not in units]
        if strays := [*forms.strays[:2], *others]:
            warnings.append(number.stray_warning(x.name, strays, number.numbers_in(units[0])))
        if len(units) > 1:
            warnings.append(
                f"Column {x.name!r} mixes units or currencies, as in "
                f"{listing(map(forms.examples.get, units))}, so each has columns of its own. If "
                "you can, convert them to one."
            )
        invalid: Invalid = "null" if strays else "warn"
        reader = Amounts(self.name, units=units, decimal_comma=has_comma, invalid=invalid)
        made = (Amount(name, rules=self) for name in reader.names(self.name))
        return Choice([reader, *made], "numbers that are held as text", warnings)

    def _written_dates(self, x: Column, dates: WrittenDates) -> Choice:
        if dates.rival:
            warning = (
                f"Column {x.name!r} holds dates whose day and month cannot be told apart, so they "
                f"are taken as text. Put Dates({x.name!r}, format={dates.formats[0]!r}) first, or "
                f"the like with format={dates.rival!r}."
            )
            return replace(self._categories("text"), warnings=[warning])
        last_year, is_guess = last_year_of(x.name, dates.years) if dates.years else (None, False)
        warnings = [century_warning(x.name, last_year or LAST_YEAR)] * is_guess
        if dates.strays:
            warnings.append(number.stray_warning(x.name, dates.strays, "dates or times"))
        step = LocalDates if dates.has_offsets else Dates
        options = {"last_year": last_year, "invalid": "null" if dates.strays else "warn"}
        return replace(
            self._dates(x.dtype, dates.formats, step, dates.ends, **options), warnings=warnings
        )

    def _dates(
        self,
        dtype: pl.DataType,
        formats: tuple[str, ...] | None = None,
        step: type[Dates] = Dates,
        spellings: Mapping[float, str] | None = None,
        **options: Any,
    ) -> Choice:
        is_length = dtype == pl.Duration or formats == (DURATION,)
        parts = ["epoch", *CYCLES]
        if is_length:
            parts = ["epoch"]
        elif dtype == pl.Time or (formats and not format_named(formats[0]).has_date):
            parts = ["hour", "minute"]
        elif self.model == "tree":
            parts += ["day", "dayofyear"]
        if self.has_history:  # The target's past has the trend, and these would only name dates.
            yearly = ("month", "dayofyear") if self.span and self.span < _YEAR else ()
            parts = [part for part in parts if part not in ("epoch", "day", *yearly)]
        kinds = {part: "length" if is_length else part for part in parts}
        made = (
            DatePart(f"{self.name}_{n}", model=self.model, part=kinds[n], spellings=spellings)
            for n in parts
        )
        return Choice(
            [step(self.name, parts=parts, format=formats, **options), *made], "dates or times"
        )


def _stand_in_warning(column: str, shown: str, share: float, value: str, reader: str = "") -> str:
    return (
        f"Column {column!r} holds {shown} in {share:.1%} of its rows, far from its other values. "
        f"If that stands for missing, put {reader}Missing({column!r}, values=[{value}]) first "
        "(--missing-values)."
    )


class Amount(Chooser):
    """A number that was read from text chooses its steps as any other does, a pass later."""

    def __init__(self, *columns: str, rules: Rules) -> None:
        super().__init__(*columns)
        self.rules, self.fold_by = rules, rules.fold_by

    @property
    def predicted(self) -> str | None:
        return self.rules.target

    @property
    def keys(self) -> tuple[str, ...]:
        return () if self.predicted is None else (self.predicted,)

    def outputs(self, x: Column) -> Outputs:
        return [Column(x.name, role="code"), Block(f"{x.name}_")]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return list(questions(x, self.context[:1]).values())

    def pick(self, x: Column, found: Found) -> Choice:
        facts = Facts(**dict(zip(questions(x, self.context[:1]), found, strict=True)))
        own = replace(self.rules, name=x.name, facts=facts, was_text=True).choice(x)
        return own if self.rules.with_past is None else self.rules.with_past(x, facts, own)


class DatePart(Chooser):
    """A date part chooses its own steps, once a pass has shown whether it varies."""

    def __init__(
        self, *columns: str, model: Model, part: str, spellings: Mapping[float, str] | None = None
    ) -> None:
        super().__init__(*columns)
        self.model, self.part, self.spellings = model, part, spellings

    def outputs(self, x: Column) -> Outputs:
        return []

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return list(questions(x, ()).values())

    def pick(self, x: Column, found: Found) -> Choice:
        facts = Facts(**dict(zip(questions(x, ()), found, strict=True)))
        rules = Rules(self.model, x.name, facts)
        if not facts.tally.count or facts.levels == 1:
            return rules.dropped("constant")
        if self.part == "epoch":
            choice = rules.trend(facts.extrema.max - facts.extrema.min)
            return replace(choice, warnings=self._stand_ins(x.name.removesuffix("_epoch"), facts))
        is_category = self.part in CYCLES and self.model != "tree"
        return rules.short("a part that comes round") if is_category else rules.numbers()

    def _stand_ins(self, column: str, facts: Facts) -> list[str]:
        """Warn of one date that recurs far from the others, such as 9999-12-31."""
        if not (found := stand_in(facts.digest, of_dates=True)):
            return []
        moment = np.datetime64(int(found[0]), "s")
        shown = str(moment).replace("T", " ").removesuffix(" 00:00:00")
        value = f"datetime.fromisoformat({shown!r})"
        if self.spellings is not None:
            value = repr(self.spellings.get(found[0], shown))
        return [_stand_in_warning(column, shown, found[1], value)]
