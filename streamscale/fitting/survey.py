"""What the first pass gathers beyond the steps' needs: drift and the report want each column as
it came, but for its stand-ins.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from streamscale import stats
from streamscale.core.columns import element_type, is_plain
from streamscale.fitting.cleaning import cleaned_columns
from streamscale.fitting.outline import Use
from streamscale.operations import Column
from streamscale.stats.base import Statistic, largest
from streamscale.stats.kinds import TallyOf, VocabularyOf
from streamscale.steps import Clip, Hash, Impute
from streamscale.steps.scaling import Scaling

_PROFILED_VALUES = 20_000


def with_survey(
    asked: Sequence[Statistic], uses: Sequence[Use], *, profile: bool, digest_limit: int
) -> list[Statistic]:
    wanted = {statistic: statistic for statistic in largest(asked)}
    encoded = {s.columns[0].name for s in wanted if isinstance(s, VocabularyOf)}
    hashed = {use.inputs[0].name for use in uses if isinstance(use.step, Hash)}
    # A column that `Auto` leaves at a glance is not read at all.
    touched = {x.name for use in uses for x in use.inputs if not use.step.chooses}

    def survey(x: Column) -> Iterator[Statistic]:
        is_numeric, tally = element_type(x.dtype).is_numeric(), wanted.get(TallyOf((x,)))
        if tally is None and x.name not in touched:
            return
        as_numbers = is_numeric and (profile or not (x.name in encoded or x.name in hashed))
        yield TallyOf((x,), numbers=as_numbers)
        if as_numbers or (tally and tally.size):
            yield stats.extrema(x)
            if profile or stats.digest(x) not in wanted:  # A digest's mean is near enough.
                yield stats.moments(x)
        if profile and is_numeric:
            yield replace(stats.digest(x), limit=digest_limit)
        elif profile and is_plain(x.dtype) and x.name not in encoded:
            yield VocabularyOf((x,), capacity=_PROFILED_VALUES, glance=True)

    raw = dict.fromkeys(x for use in uses for x in use.inputs if x.is_raw)
    cleaned = cleaned_columns(uses)
    given = {x.name: cleaned.get(x.name, x) for x in raw}
    surveyed = (statistic for x in given.values() for statistic in survey(x))
    return largest([*surveyed, *wanted.values(), *_of_groups(uses, wanted, given, profile=profile)])


def _of_groups(
    uses: Sequence[Use], wanted: Collection[Statistic], given: dict[str, Column], *, profile: bool
) -> Iterator[Statistic]:
    """Drift needs each group's range. A step that waits for a later pass leaves it nothing."""
    asked = {(s.columns[0].name, s.by): s.columns[0] for s in wanted}
    for use in uses:
        if not isinstance(use.step, Scaling | Clip | Impute) or not use.step.by:
            continue
        name, by = use.inputs[0].name, tuple(map(use.key_named, use.step.by))
        if (x := asked.get((name, by))) is not None:
            ends, moments = stats.extrema(x, by=by), stats.moments(x, by=by)
            if moments in wanted or (profile and ends in wanted):
                yield from (ends, moments)
        elif not use.made_keys and (x := given.get(name)) and element_type(x.dtype).is_numeric():
            yield from (ask(x, by=by) for ask in (stats.counts, stats.extrema, stats.moments))
