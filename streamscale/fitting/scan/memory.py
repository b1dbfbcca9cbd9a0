"""Estimates of the memory that a pass's tasks and results take.

The factors are measured, and rounded up. They decide how many tasks run at once, and what to tell a
user whose statistics do not fit. They change no result.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import polars as pl

from streamscale.base.columns import frame_of
from streamscale.errors import counted, listing
from streamscale.fitting.scan.sizing import (
    ColumnGroup,
    are_shaped,
    cell_sizes,
    fold_columns,
    value_bytes,
)
from streamscale.graph import Column, Graph
from streamscale.io.source import Source
from streamscale.runtime.admission import MemoryEstimate, MemoryLimit, ResultSize
from streamscale.runtime.memory import allowed, bytes_in, spelled
from streamscale.runtime.tuning import TUNING
from streamscale.stats.batch import BatchValues
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.elements import ElementSumsOf
from streamscale.stats.quantiles import BracketCountsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.vocabulary import VocabularyOf

_FOLDING_BYTES = 40  # A row's hash so far, and the arrays that go into it.
_SLOTTED_BYTES = 80
_ARRAY_COPIES = 3  # As stored, as decoded, and as a batch.


class _CostModel(NamedTuple):
    """The memory that one kind of statistic takes, and the words for an error about it.

    `row_bytes` is working space for each row. `to_merge` and `to_finish` are multiples of the
    result's size.
    """

    subject: str
    remedy: str
    row_bytes: int
    to_merge: float
    to_finish: float


_TEXT_COPIES = 3
_COUNT_BYTES = 16
_TOKEN_BYTES = 100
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
_ELEMENTS = _CostModel(
    "the target's sums for each element of {columns}", "Put Hash first", 48, 3, 4
)
_POSITIONS = _CostModel("the statistics of {columns} at each position", "Keep fewer axes", 16, 4, 3)
_POSITION_DIGESTS = _CostModel(
    "the quantiles of {columns} at each position",
    "Keep fewer axes, or use Standard, which keeps no quantiles",
    24,
    2,
    1.5,
)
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
    statistics: Sequence[Statistic],
    column_groups: Sequence[ColumnGroup],
    probe: Graph,
    source: Source,
) -> MemoryEstimate:
    """Return the memory of a task, and a way to weigh the results as they grow."""
    matrices = {s: 8 * len(s.columns) ** 2 for s in statistics if isinstance(s, ComomentsOf)}

    def task() -> int:
        reading = max(_task_bytes(group, statistics, source) for group in column_groups)
        return reading + 4 * sum(matrices.values())

    weigh = partial(_weigh, statistics, fold_columns(probe))
    foreseen = _result_size(list(matrices.items()))
    return MemoryEstimate.of(task)._replace(weigh=weigh, foreseen=foreseen)


def reserve(memory: int | None, size: int, blame: str) -> None:
    """Refuse to build a step's tables of `size` bytes if this process has no room for them."""
    MemoryLimit.of(memory, allowed).check(
        MemoryEstimate(foreseen=ResultSize(size, blame=lambda: blame))
    )


def batch_result_size(
    statistics: Iterable[Statistic], values: BatchValues, folds: Collection[Column]
) -> ResultSize:
    """Estimate the size of one batch's categories or groups, by how many are distinct."""
    for statistic in statistics:
        if isinstance(statistic, VocabularyOf) and not statistic.glance:
            return _result_size([(statistic, _distinct_bytes([values.values]))])
        if statistic.by and statistic.keeps_groups:
            keys = [values.batch[x] for x in statistic.by]
            return _result_size([(statistic, _distinct_bytes(keys))], folds)
    return ResultSize()


def _task_bytes(group: ColumnGroup, statistics: Sequence[Statistic], source: Source) -> int:
    if group.parts:
        folding = _FOLDING_BYTES * min(group.piece_rows, source.rows or group.piece_rows)
        return folding + max(_task_bytes(part, statistics, source) for part in group.parts)
    own = [statistics[number] for number in group.statistics]
    rows = min(group.batch_rows, source.rows or group.batch_rows)
    if own and cell_sizes(source, group.columns) and are_shaped(own, source, group.columns):
        return _array_task_bytes(group, own, source)
    made = {column for statistic in own for column in statistic.reads if not column.is_raw}
    # Statistics are computed one at a time, so only the one that needs most counts.
    row_bytes = max((_cost_model(s).row_bytes * _values_per_row(s, source) for s in own), default=0)
    decoded = source.reading_bytes(group.columns, rows, group.piece_rows)
    pooled = min(group.pooled * rows, source.rows or rows) if group.pooled > 1 else 0
    waiting = sum(_values_per_row(s, source) for s in own if isinstance(s, DigestOf) and s.by)
    row_bytes += 16 * len(made) + _TEXT_COPIES * 8 * group.text_cells
    decoded += _TOKEN_BYTES * TUNING.batch_tokens * group.has_tokens
    return decoded + rows * row_bytes + 12 * pooled * waiting


def _array_task_bytes(group: ColumnGroup, statistics: Sequence[Statistic], source: Source) -> int:
    """Return the memory of a task that reads arrays, going by the first piece if that is cheap."""
    cells, tile, held = cell_sizes(source, group.columns), None, group.piece_rows
    if group.tile_values and not (source.one_shot or source.is_sequential):
        for piece, tile in islice(group.pieces(source), 1):
            held = piece.rows or held
            cells = dict.fromkeys(cells, prod(tile.shape)) if tile else cells
    held = min(held, source.rows or held)
    sizes = {name: value_bytes(source, name) for name in cells}
    decoded = _ARRAY_COPIES * held * sum(cells[name] * sizes[name] for name in cells)
    if not source.has_tiles:
        decoded = max(decoded, source.reading_bytes(group.columns, group.batch_rows, held))
    made = {column for s in statistics for column in s.reads if not column.is_raw}
    each = max(_cost_model(s).row_bytes for s in statistics) * max(4, *sizes.values()) // 8
    each = _SLOTTED_BYTES if group.is_slotted else each
    return decoded + min(held, group.rows_of(tile)) * max(cells.values()) * (each + 16 * len(made))


def _distinct_bytes(columns: Sequence[pl.Series]) -> int:
    keys = frame_of(map(str, range(len(columns))), columns)
    hashes = (pl.struct(pl.all()) if len(columns) > 1 else pl.first()).hash()
    distinct = int(keys.select(hashes.approx_n_unique()).item())
    return distinct * (_COUNT_BYTES + bytes_in(keys, set()) // max(len(keys), 1))


def _values_per_row(statistic: Statistic, source: Source) -> int:
    name = statistic.columns[0].name
    return source.row_cells([name]) if statistic.per_element and name in source.schema else 1


def _cost_model(statistic: Statistic, folds: Collection[Column] = ()) -> _CostModel:
    match statistic:
        case VocabularyOf():
            return _CATEGORIES if statistic.refusal else _FREQUENT
        case ElementSumsOf():
            return _ELEMENTS
        case BracketCountsOf():
            return _EXACT
        case ComomentsOf():
            return _COVARIANCES
        case DigestOf() if statistic.axis and not statistic.by:
            return _POSITION_DIGESTS
        case DigestOf():
            return _GROUP_DIGESTS if statistic.by else _DIGESTS
    if any(key in folds for key in statistic.by):
        return _FOLDS
    return _GROUPS if statistic.by else _POSITIONS if statistic.axis else _OTHER


def _weigh(
    statistics: Sequence[Statistic], folds: Collection[Column], partials: Sequence[Any]
) -> ResultSize:
    sizes, seen = Counter[int](), set[int]()
    for found in partials:
        for number, answer in found.answers.items():
            sizes[number] += bytes_in(answer, seen)
    return _result_size([(statistics[number], size) for number, size in sizes.items()], folds)


def _result_size(
    sizes: Sequence[tuple[Statistic, int]], folds: Collection[Column] = ()
) -> ResultSize:
    """Return the memory of these results, which are merged and finished one at a time."""
    total = sum(size for _, size in sizes)
    to_merge = max((_cost_model(s, folds).to_merge * size for s, size in sizes), default=0)
    to_finish = max((_cost_model(s, folds).to_finish * size for s, size in sizes), default=0)
    return ResultSize(
        total, total + int(to_merge), total + int(to_finish), partial(_blame, sizes, folds)
    )


def _blame(sizes: Sequence[tuple[Statistic, int]], folds: Collection[Column]) -> str:
    """Return the sentences that name the largest kind of result, and the remedy."""
    totals = Counter[_CostModel]()
    for statistic, size in sizes:
        totals[_cost_model(statistic, folds)] += size
    [(kind, total)] = totals.most_common(1)
    large = [
        s for s, _ in sorted(sizes, key=lambda pair: -pair[1]) if _cost_model(s, folds) == kind
    ]
    columns = _names(x for statistic in large for x in statistic.columns)
    subject = kind.subject.format(
        columns=listing(columns, most=3) if len(columns) < 50 else counted(len(columns), "column"),
        keys=listing(_names(large[0].by)),
    )
    return f"The largest part is {subject}, at {spelled(total)} so far. {kind.remedy}."


def _names(columns: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(column.name for column in columns))
