"""Which columns are read together, and in pieces and batches of what length.

The factors are measured, and rounded up. They decide how many tasks run at once, and no result.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from streamscale.base.columns import frame_of
from streamscale.errors import counted, listing
from streamscale.graph import Column, Fold, Graph
from streamscale.io.source import Source
from streamscale.runtime.admission import MemoryEstimate, MemoryLimit, ResultSize
from streamscale.runtime.memory import allowed, bytes_in, spelled
from streamscale.runtime.tuning import TUNING
from streamscale.stats.batch import BatchValues
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.quantiles import BracketCountsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.vocabulary import VocabularyOf

_FEWEST_ROWS = 256
_POOLED = 8


@dataclass(frozen=True)
class ColumnGroup:
    """Statistics, by number, whose columns are read together.

    Narrow strips keep wide tables in memory bounds. `pooled` batches are digested as one.
    `text_cells` are those that long texts take in a row.
    """

    statistics: tuple[int, ...]
    columns: tuple[str, ...]
    piece_rows: int
    batch_rows: int
    pooled: int = 1
    text_cells: int = 0


def column_groups(
    statistics: Sequence[Statistic],
    probe: Graph,
    source: Source,
    filtered_by: Sequence[str],
    steady_rows: int | None = None,
) -> list[ColumnGroup]:
    """`steady_rows` is for a cache, and gives the length of the longest of its portions.

    A statistic's batches should then be the same, whichever others share its strip.
    """

    def strip(numbers: list[int]) -> ColumnGroup:
        own = [statistics[n] for n in numbers]
        columns = columns_for(own, probe, filtered_by) or tuple(source.schema)[:1]
        if steady_rows and together and own:
            sets = _inseparable(own, probe, source)
            width = max(source.row_cells(names) for names, _ in sets)
        else:
            made = {column for s in own for column in s.reads if not column.is_raw}
            width = max(source.row_cells(columns), len(made))
        text_cells = source.long_text_cells(columns)
        piece_rows = _piece_rows(own, width, text_cells, is_steady=bool(steady_rows))
        if together is None or not any(map(_is_digest_by_group, own)):
            return ColumnGroup(tuple(numbers), columns, piece_rows, piece_rows, 1, text_cells)
        # Its keys are let go batch by batch, which leaves room for a piece twice as long.
        batch_rows = -(-2 * piece_rows // _POOLED)
        return ColumnGroup(tuple(numbers), columns, 2 * piece_rows, batch_rows, _POOLED, text_cells)

    together = source.rows_read_together(TUNING.piece_rows)
    if together is None or not statistics:
        return [strip(list(range(len(statistics))))]
    together = max(together, min(steady_rows or 0, TUNING.piece_rows))
    groups: list[list[int]] = []
    # Keys are read with every strip. Without room for them, files would be cut in two.
    keys = probe.roots(key for statistic in statistics for key in statistic.by)
    room, spare = 0, TUNING.piece_cells - source.row_cells(keys) * together
    for columns, numbers in _inseparable(statistics, probe, source):
        is_coded = any(
            source.schema[name] == pl.Categorical for name in columns
        )  # Another decoder.
        is_large = is_coded or any(_is_bulky(statistics[number]) for number in numbers)
        is_alone = is_large and together >= TUNING.small_file_rows
        size = TUNING.piece_cells if is_alone else source.row_cells(columns) * together
        if size > room:
            groups.append([])
            room = spare
        groups[-1] += numbers
        room -= size
    return list(map(strip, groups))


def _inseparable(
    statistics: Sequence[Statistic], probe: Graph, source: Source
) -> list[tuple[set[str], list[int]]]:
    """Sets of the source's columns, in its order, each with all the statistics of their values."""
    roots = {xs: probe.roots(xs) for xs in dict.fromkeys(s.columns for s in statistics)}
    sets: dict[str, set[str]] = {}
    for names in roots.values():
        joined = set(names).union(*(sets.get(name, ()) for name in names))
        sets |= dict.fromkeys(joined, joined)
    found: dict[int, tuple[set[str], list[int]]]
    found = {id(sets[name]): (sets[name], []) for name in source.schema if name in sets}
    for number, statistic in enumerate(statistics):
        found[id(sets[roots[statistic.columns][0]])][1].append(number)
    return list(found.values())


def _is_bulky(statistic: Statistic) -> bool:
    """Whether its answer for a batch is nearly as large as the batch, unless that is long."""
    if isinstance(statistic, VocabularyOf):
        return statistic.capacity >= TUNING.bulk_rows
    return _is_digest_by_group(statistic)


def _is_digest_by_group(statistic: Statistic) -> bool:
    return isinstance(statistic, DigestOf) and bool(statistic.by)


def columns_for(
    statistics: Sequence[Statistic], probe: Graph, filtered_by: Sequence[str]
) -> tuple[str, ...]:
    read = dict.fromkeys(column for statistic in statistics for column in statistic.reads)
    raw, made = [x.name for x in read if x.is_raw], [x for x in read if not x.is_raw]
    names = [*raw, *probe.upstream(made).inputs, *filtered_by]
    return tuple(dict.fromkeys(names))


def _piece_rows(
    statistics: Sequence[Statistic], width: int, text_cells: int, *, is_steady: bool
) -> int:
    is_bulky = any(map(_is_bulky, statistics))
    rows = TUNING.bulk_rows if is_bulky else TUNING.piece_rows
    rows = max(min(rows, TUNING.piece_cells * (1 + is_bulky) // width), _FEWEST_ROWS)
    if text_cells:  # Text is copied several times as it is decoded and counted.
        rows = max(min(rows, TUNING.piece_cells // 2 // text_cells), 1)
    # A measured width moves a little with every file that comes or goes.
    return 1 << (rows.bit_length() - 1) if is_steady else rows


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
    statistics: Sequence[Statistic], strips: Sequence[ColumnGroup], probe: Graph, source: Source
) -> MemoryEstimate:
    matrices = {s: 8 * len(s.columns) ** 2 for s in statistics if isinstance(s, ComomentsOf)}

    def task() -> int:
        reading = max(_task_bytes(strip, statistics, source) for strip in strips)
        return reading + 4 * sum(matrices.values())

    weigh = partial(_weigh, statistics, fold_columns(probe))
    foreseen = _state(list(matrices.items()))
    return MemoryEstimate.of(task)._replace(weigh=weigh, foreseen=foreseen)


def fold_columns(probe: Graph) -> set[Column]:
    """Return the columns that hold a row's fold. Statistics by fold have a remedy of their own."""
    return {x for node in probe.nodes if isinstance(node.operation, Fold) for x in node.outputs}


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
    decoded = source.reading_bytes(strip.columns, rows, strip.piece_rows)
    pooled = min(strip.pooled * rows, source.rows or rows) * (strip.pooled > 1)
    waiting = sum(_values_a_row(s, source) for s in own if isinstance(s, DigestOf) and s.by)
    a_row += 16 * len(made) + _TEXT_COPIES * 8 * strip.text_cells
    return decoded + rows * a_row + 12 * pooled * waiting


def bulk_of(
    statistics: Iterable[Statistic], feed: BatchValues, folds: Collection[Column]
) -> ResultSize:
    """What the categories or groups of one batch will take, going by how many are distinct."""
    for statistic in statistics:
        if isinstance(statistic, VocabularyOf) and not statistic.glance:
            return _state([(statistic, _distinct_bytes([feed.values]))])
        if statistic.by and statistic.keeps_groups:
            return _state(
                [(statistic, _distinct_bytes([feed.batch[x] for x in statistic.by]))], folds
            )
    return ResultSize()


def _distinct_bytes(columns: Sequence[pl.Series]) -> int:
    keys = frame_of(map(str, range(len(columns))), columns)
    hashes = (pl.struct(pl.all()) if len(columns) > 1 else pl.first()).hash()
    distinct = int(keys.select(hashes.approx_n_unique()).item())
    return distinct * (_A_COUNT + bytes_in(keys, set()) // max(len(keys), 1))


def _values_a_row(statistic: Statistic, source: Source) -> int:
    name = statistic.columns[0].name
    return source.row_cells([name]) if statistic.per_element and name in source.schema else 1


def _cost_model(statistic: Statistic, folds: Collection[Column] = ()) -> _CostModel:
    match statistic:
        case VocabularyOf():
            return _CATEGORIES if statistic.refusal else _FREQUENT
        case BracketCountsOf():
            return _EXACT
        case ComomentsOf():
            return _COVARIANCES
        case DigestOf():
            return _GROUP_DIGESTS if statistic.by else _DIGESTS
    if any(key in folds for key in statistic.by):
        return _FOLDS
    return _GROUPS if statistic.by else _OTHER


def _weigh(
    statistics: Sequence[Statistic], folds: Collection[Column], partials: Sequence[Any]
) -> ResultSize:
    sizes, seen = Counter[int](), set[int]()
    for found in partials:
        for number, answer in found.answers.items():
            sizes[number] += bytes_in(answer, seen)
    return _state([(statistics[number], size) for number, size in sizes.items()], folds)


def _state(sizes: Sequence[tuple[Statistic, int]], folds: Collection[Column] = ()) -> ResultSize:
    """Statistics are merged and finished one by one, and each leaves a result behind."""
    total = sum(size for _, size in sizes)
    to_merge = max((_cost_model(s, folds).to_merge * size for s, size in sizes), default=0)
    to_finish = max((_cost_model(s, folds).to_finish * size for s, size in sizes), default=0)
    return ResultSize(
        total, total + int(to_merge), total + int(to_finish), partial(_blame, sizes, folds)
    )


def _blame(sizes: Sequence[tuple[Statistic, int]], folds: Collection[Column]) -> str:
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
