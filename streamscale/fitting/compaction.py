"""Tells a compaction from retention, when some files of a folder have gone and others have come.

A folder keeps no log, and the rows of the old files can no longer be read. New files are therefore
taken to hold the old rows, unless their names or ages show otherwise and their lengths agree.
"""

import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from streamscale.accumulators import Moments, TDigest
from streamscale.fitting.file_records import Record
from streamscale.fitting.passes import Answers
from streamscale.sources.identity import modified

# A random id has at least eight hex digits, with a letter among them.
_FIELD = re.compile(
    r"(?i)([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{8,}|\d+)"
)
_MUCH_LONGER = 1.5
_FEWEST_VALUES = 30  # Fewer round numbers may have the same mean and deviation by chance.


def is_retention(gone: Sequence[Record], new: Sequence[Record], stayed: Sequence[Record]) -> bool:
    """Whether the files that are `gone` simply expired, so that the `new` ones hold other rows."""
    if is_joined(gone, new, stayed):
        return False
    if all(record.named for record in new) or _continues_series(gone, new, stayed):
        return True
    return _were_oldest(gone, stayed) and _rows(gone) != _rows(new)


def is_repacked(old: Sequence[Record], new: Sequence[Record], rows: int | None = None) -> bool:
    """Whether fewer files hold exactly as many rows. Pass `rows` if the old records lack them."""
    return 0 < len(new) < len(old) and _rows(new) == (_rows(old) or rows)


def are_same_rows(one: Answers, other: Answers) -> bool:
    """Whether all the columns' summaries agree, and some are of floats too varied for chance."""
    is_telling = False
    for statistic in one.keys() & other.keys():
        if statistic.by or statistic.per_element:
            continue
        ours, theirs = _summary(one[statistic]), _summary(other[statistic])
        if ours is None or theirs is None:
            continue
        count, _, spread = ours
        if not np.allclose(ours, theirs, rtol=1e-12, atol=1e-12 * spread):
            return False
        is_varied = count >= _FEWEST_VALUES and spread > 0
        is_telling |= is_varied and statistic.columns[0].dtype.is_float()
    return is_telling


def _summary(answer: object) -> tuple[float, float, float] | None:
    """The count, the mean and a spread, none of which depends on the order of the rows."""
    if isinstance(answer, Moments):
        return float(answer.count), float(answer.origin + answer.offset), float(answer.deviation)
    if isinstance(answer, TDigest) and (count := float(answer.centroids.weights.sum())):
        centroids = answer.centroids
        mean = (centroids.means * (centroids.weights / count)).sum()
        return count, float(mean), float(centroids.highs.max()) - float(centroids.lows.min())
    return None


def _rows(records: Sequence[Record]) -> int | None:
    counts = [record.rows for record in records if record.rows is not None]
    return sum(counts) if len(counts) == len(records) else None


def is_joined(gone: Sequence[Record], new: Sequence[Record], stayed: Sequence[Record]) -> bool:
    """Whether a new file is as long as several old ones together."""
    if len(gone) < 2:
        return False
    if (total := _rows(gone)) is None:
        return max(x.size for x in new) > _MUCH_LONGER * max(x.size for x in (*gone, *stayed))
    ends = {end: place for place, end in enumerate(accumulate([0, *(x.rows or 0 for x in gone)]))}
    lengths = {record.rows or 0 for record in new}
    if any(ends.get(end + n, 0) >= place + 2 for n in lengths for end, place in ends.items()):
        return True
    usual = max(record.rows or 0 for record in (*gone, *stayed))
    is_outsize = max(lengths) > _MUCH_LONGER * usual and (_rows(new) or 0) >= total
    return is_outsize or is_repacked(gone, new)


def _continues_series(
    gone: Sequence[Record], new: Sequence[Record], stayed: Sequence[Record]
) -> bool:
    """Whether the new names are the old ones with a later date or a higher number."""
    last: dict[object, list[int]] = {}
    for pattern, numbers in map(_parsed, (*gone, *stayed)):
        last[pattern] = max(numbers, last.get(pattern, []))
    return all(numbers > last.get(pattern, numbers) for pattern, numbers in map(_parsed, new))


def _parsed(record: Record) -> tuple[object, list[int]]:
    """The fixed parts of a path, and the numbers in it that are not random ids."""
    parts = _FIELD.split(record.path)
    return tuple(parts[::2]), [int(field) for field in parts[1::2] if field.isdecimal()]


def _were_oldest(gone: Sequence[Record], stayed: Sequence[Record]) -> bool:
    try:
        old, young = ([float(modified(x.revision) or "") for x in side] for side in (gone, stayed))
    except ValueError:  # An ETag tells no age.
        return False
    return bool(young) and max(old) <= min(young)
