"""The first pass's ungrouped statistics, collected by column."""

from dataclasses import dataclass, field
from typing import Any

from streamscale.fitting.plan import Answers
from streamscale.stats.moments import ExtremaOf, MomentsOf, TallyOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.vocabulary import VocabularyOf


@dataclass
class Profile:
    """The statistics of one column, both as it came and as steps left it."""

    name: str
    answers: dict[Statistic, Any] = field(default_factory=dict)

    tally = property(lambda self: self.raw(TallyOf))
    moments = property(lambda self: self.raw(MomentsOf))
    extrema = property(lambda self: self.raw(ExtremaOf))
    digest = property(lambda self: self.raw(DigestOf))
    vocabulary = property(lambda self: self.answers.get(self.first(VocabularyOf)))

    def raw(self, kind: type[Statistic]) -> Any:
        """Return an accumulator of the column as it came, but without any stand-ins."""
        tally = self.first(TallyOf)
        return tally and self.answers.get(kind(tally.columns))

    def first(self, kind: type[Statistic]) -> Any:
        """Return the earliest statistic of this kind, or None."""
        found = (statistic for statistic in self.answers if isinstance(statistic, kind))
        return min(found, key=lambda statistic: not statistic.columns[0].is_raw, default=None)


def profiles(answers: Answers) -> dict[str, Profile]:
    found: dict[str, Profile] = {}
    for statistic, answer in answers.items():
        if len(statistic.columns) == 1 and not statistic.is_keyed:
            name = statistic.columns[0].name
            found.setdefault(name, Profile(name)).answers[statistic] = answer
    return found
