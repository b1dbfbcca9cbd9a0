"""Sets up the comparison of each column that the fit has summaries of."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streamscale.base.arrays import Array
from streamscale.fitting.fitted import Fit
from streamscale.io.lake import hive
from streamscale.io.reading import Reading
from streamscale.io.source import Source
from streamscale.reports.drift import columns
from streamscale.reports.drift.normal import Nature, is_fixed_by_period, is_rising
from streamscale.reports.drift.periods import Timeline, timed_for
from streamscale.reports.profiles import Profile
from streamscale.stats.partitions import Partitions, part_named
from streamscale.stats.summaries import (
    HIGH,
    LOW,
    PRESENT,
    YEAR,
    Summaries,
    SummariesOf,
    hashed,
)

_MOST_KNOWN = 200_000  # More categories are compared only over all the new data.
_YEARS_BACK, _YEARS_AHEAD = 10, 50


@dataclass(eq=False)
class Watch:
    """The fit's summaries of the columns that the new data has."""

    fit: Fit
    reading: Reading
    profiles: dict[str, Profile]
    encoded: Collection[str]
    calendar: set[str]

    @cached_property
    def asked(self) -> dict[SummariesOf, SummariesOf]:
        """The statistic to gather for each fitted one."""
        source, time = self.reading.source, self.fit.clock.name if self.fit.clock else None
        return {
            s: replace(timed_for(s, old, source, time), known=self._known(s, old))
            for s, old in _fitted(self.fit)
            if all(name in source.schema for name in self.fit.probe.roots(s.columns))
        }

    def timelines(self, answers: dict[Any, Any]) -> dict[str, Timeline]:
        found = {
            s.columns[0].name: Timeline(s, old, answers[self.asked[s]])
            for s, old in _fitted(self.fit)
            if s in self.asked
        }
        # A target that is null throughout is not known yet.
        return {
            name: timeline
            for name, timeline in found.items()
            if name not in self.fit.targets or timeline.new.table[PRESENT].any()
        }

    def nature(self, timeline: Timeline, *, is_calendar: bool) -> Nature:
        name = timeline.statistic.columns[0].name
        is_late = bool(self.fit.clock and self.fit.clock.label_delay)
        nature = Nature(is_calendar, may_lack=is_late and name in self.fit.targets)
        asked = self.asked[timeline.statistic]
        if asked.kind != "category" or asked.known is None:
            return nature
        profile = self.profiles[name]
        is_closed = columns.is_closed(profile, is_encoded=name in self.encoded)
        return replace(nature, unseen=columns.expected_unseen(profile), is_closed=is_closed)

    @cached_property
    def keeps_periods_whole(self) -> bool:
        """Whether the rows of a period can be counted, as they cannot under another filter."""
        where, clock = self.reading.where, self.fit.clock
        if where is None or (self.fit.ledger.filtered and self.fit.ledger.may_have_used(where)):
            return True
        keys = {key for s, _ in _fitted(self.fit) if s.partitions for key in s.partitions.keys}
        keys.update([clock.name] if clock else [])
        return all(
            name in keys or (clock and part_named(name) not in (None, "hour"))
            for name in where.columns(self.reading.source.schema)
        )

    def _known(self, statistic: SummariesOf, old: Summaries) -> Array | None:
        profile = self.profiles.get(statistic.columns[0].name)
        if statistic.kind == "category":
            found: Any = profile and profile.vocabulary
            is_known = found and not found.error and len(found.counts) <= _MOST_KNOWN
            return np.sort(hashed(found.counts["value"])) if is_known else None
        low, high = old.table[LOW].min(), old.table[HIGH].max()
        if low > high or (statistic.columns[0] == statistic.ticks and not statistic.per_second):
            return None
        if statistic.kind == "date":
            span = high - low
            return np.array([low - span - _YEARS_BACK * YEAR, high + span + _YEARS_AHEAD * YEAR])
        if profile and profile.extrema:
            low, high = profile.extrema.min, profile.extrema.max
        return np.array([low, np.inf if len(old.starts) > 1 and is_rising(old) else high])


def calendar_columns(fit: Fit, source: Source) -> set[str]:
    """Return the columns that tell the time, in which a later value is no drift."""
    paths = fit.ledger.files["path"]
    keys: dict[str, object] = {key: x for path in paths[:1] for key, x in hive.parse(path).items()}
    keys |= {key: x for file in source.files[:1] for key, x in file.keys.items()}
    found = {key for key, x in keys.items() if str(x).isdecimal() or Partitions.of({key: x})}
    found.update([fit.clock.name] if fit.clock else [])
    for s, old in _fitted(fit):
        name, has_periods = s.columns[0].name, s.ticks or s.partitions
        found.update(s.partitions.keys if s.partitions else ())
        part = part_named(name)
        is_finer = part in ("week", "day") and s.partitions and part not in s.partitions.parts
        if has_periods and part and (is_finer or is_fixed_by_period(old)):
            found.add(name)
    return found


def _fitted(fit: Fit) -> Iterator[tuple[SummariesOf, Summaries]]:
    for statistic, found in fit.gathered.items():
        if isinstance(statistic, SummariesOf) and isinstance(found, Summaries):
            yield statistic, found
