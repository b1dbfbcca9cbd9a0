"""The statistic from which the format of dates is learnt."""

from dataclasses import dataclass

from streamscale.accumulators.date_formats import DateFormats
from streamscale.accumulators.weights import Recount
from streamscale.stats.base import Statistic
from streamscale.stats.feed import Feed


@dataclass(frozen=True)
class DateFormatsOf(Statistic):
    accumulator = DateFormats
    can_be_filled = False

    def of(self, feed: Feed) -> DateFormats:
        return DateFormats.of(feed.values)

    def recounted(self, value: DateFormats, recount: Recount) -> DateFormats:
        return value
