"""The memory that a pass takes, and what to tell a user whose statistics do not fit.

The factors are measured, and rounded up. They decide how many tasks run at once, and no result.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from streamscale.base.columns import frame_of
from streamscale.errors import counted, listing
from streamscale.fitting.scan.strips import ColumnGroup
from streamscale.io.footprint import reading_bytes
from streamscale.io.source import Source
from streamscale.runtime.admission import MemoryEstimate, MemoryLimit, ResultSize
from streamscale.runtime.memory import allowed, bytes_in, spelled
from streamscale.stats.batch import BatchValues
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.quantiles import BracketCountsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.vocabulary import VocabularyOf


class _CostModel(NamedTuple):
    """`a_row` is bytes of working space. The other two are multiples of an answer's size."""

    subject: str
    remedy: str
    a_row: int
    to_merge: float
    to_finish: float


_TEXT_COPIES = 3
_A_COUNT = 16
_COARSER = "Group by something coarser"
_CATEGORIES = _CostModel(
    "the categories of {columns}", "Give the step max_categories, or use Hash", 48, 2, 3
)
_FREQUENT = _CostModel(
    "the counts of the commonest values of {columns}", "Lower max_categories, or use Hash", 48, 2, 3
)
_GROUP_DIGESTS = _CostModel(
    "the quantiles of {columns} in each group of {keys}",
    f"{_COARSER}, or use Standard, which keeps no quantiles",
    64,
    2,
    1.5,
)
_GROUPS = _CostModel("the statistics of {columns} in each group of {keys}", _COARSER, 48, 4, 3)
_FOLDS = _GROUPS._replace(remedy="Give Target fewer folds, or put Hash first")
_EXACT = _CostModel(
    "the values kept for exact quantiles of {columns}", "Leave out exact=True", 48, 3, 3
)
_COVARIANCES = _CostModel("the covariances of {columns}", "Give PCA fewer columns", 0, 1, 5)
_DIGESTS = _CostModel(
    "the quantiles of {columns}",
    "Fit fewer columns at a time, and leave out profile=True",
    24,
    1,
    1,
)
_OTHER = _CostModel("the statistics of {columns}", "Fit fewer columns at a time", 16, 1, 1)


def estimate_memory(
    statistics: Sequence[Statistic], strips: Sequence[ColumnGroup], source: Source
) -> MemoryEstimate:
    matrices = {s: 8 * len(s.columns) ** 2 for s in statistics if isinstance(s, ComomentsOf)}

    def task() -> int:
        reading = max(_task_bytes(strip, statistics, source) for strip in strips)
        return reading + 4 * sum(matrices.values())

    weigh, foreseen = partial(_weigh, statistics), _state(list(matrices.items()))
    return MemoryEstimate.of(task)._replace(weigh=weigh, foreseen=foreseen)


def reserve(memory: int | None, size: int, blame: str) -> None:
    """Refuse to build a step's tables of `size` bytes if this process has no room for them."""
    MemoryLimit.of(memory, allowed).check(
        MemoryEstimate(foreseen=ResultSize(size, blame=lambda: blame))
    )


def _task_bytes(strip: ColumnGroup, statistics: Sequence[Statistic], source: Source) -> int:
    own = [statistics[number] for number in strip.statistics]
    rows = min(strip.batch_rows, source.rows or strip.batch_rows)
    made = {column for statistic in own for column in statistic.reads if not column.is_raw}
    # Statistics take turns, so only the hungriest counts.
    a_row = max((_cost_model(s).a_row * _values_a_row(s, source) for s in own), default=0)
    decoded = reading_bytes(source, strip.columns, rows, strip.piece_rows)
    pooled = min(strip.pooled * rows, source.rows or rows) * (strip.pooled > 1)
    waiting = sum(_values_a_row(s, source) for s in own if isinstance(s, DigestOf) and s.by)
    a_row += 16 * len(made) + _TEXT_COPIES * 8 * strip.text_cells
    return decoded + rows * a_row + 12 * pooled * waiting


def bulk_of(statistics: Iterable[Statistic], feed: BatchValues) -> ResultSize:
    """What the categories or groups of one batch will take, going by how many are distinct."""
    for statistic in statistics:
        if isinstance(statistic, VocabularyOf) and not statistic.glance:
            return _state([(statistic, _distinct_bytes([feed.values]))])
        if statistic.by and statistic.keeps_groups:
            return _state([(statistic, _distinct_bytes([feed.batch[x] for x in statistic.by]))])
    return ResultSize()


def _distinct_bytes(columns: Sequence[pl.Series]) -> int:
    keys = frame_of(map(str, range(len(columns))), columns)
    hashes = (pl.struct(pl.all()) if len(columns) > 1 else pl.first()).hash()
    distinct = int(keys.select(hashes.approx_n_unique()).item())
    return distinct * (_A_COUNT + bytes_in(keys, set()) // max(len(keys), 1))


def _values_a_row(statistic: Statistic, source: Source) -> int:
    name = statistic.columns[0].name
    return source.cells(name) if statistic.per_element and name in source.schema else 1


def _cost_model(statistic: Statistic) -> _CostModel:
    match statistic:
        case VocabularyOf():
            return _CATEGORIES if statistic.refusal else _FREQUENT
        case BracketCountsOf():
            return _EXACT
        case ComomentsOf():
            return _COVARIANCES
        case DigestOf():
            return _GROUP_DIGESTS if statistic.by else _DIGESTS
    if any(key.made_by.startswith("folds ") for key in statistic.by):
        return _FOLDS
    return _GROUPS if statistic.by else _OTHER


def _weigh(statistics: Sequence[Statistic], partials: Sequence[Any]) -> ResultSize:
    sizes, seen = Counter[int](), set[int]()
    for found in partials:
        for number, answer in found.answers.items():
            sizes[number] += bytes_in(answer, seen)
    return _state([(statistics[number], size) for number, size in sizes.items()])


def _state(sizes: Sequence[tuple[Statistic, int]]) -> ResultSize:
    """Statistics are merged and finished one by one, and each leaves a result behind."""
    total = sum(size for _, size in sizes)
    to_merge = max((_cost_model(s).to_merge * size for s, size in sizes), default=0)
    to_finish = max((_cost_model(s).to_finish * size for s, size in sizes), default=0)
    return ResultSize(total, total + int(to_merge), total + int(to_finish), partial(_blame, sizes))


def _blame(sizes: Sequence[tuple[Statistic, int]]) -> str:
    totals = Counter[_CostModel]()
    for statistic, size in sizes:
        totals[_cost_model(statistic)] += size
    [(kind, total)] = totals.most_common(1)
    large = [s for s, _ in sorted(sizes, key=lambda pair: -pair[1]) if _cost_model(s) == kind]
    columns = _names(x for statistic in large for x in statistic.columns)
    subject = kind.subject.format(
        columns=listing(columns, most=3) if len(columns) < 50 else counted(len(columns), "column"),
        keys=listing(_names(large[0].by)),
    )
    return f"The largest part is {subject}, at {spelled(total)} so far. {kind.remedy}."


def _names(columns: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(column.name for column in columns))
