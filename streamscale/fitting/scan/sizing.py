"""Sizing decides how a pass is cut into tasks, and estimates the memory that they take.

The memory factors are measured, and rounded up. They decide how many tasks run at once, and what to
tell a user whose statistics do not fit. They change no result.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import polars as pl

from streamscale.base.columns import element_type, frame_of
from streamscale.base.shapes import Tile, shape_of
from streamscale.errors import counted, listing
from streamscale.graph import Column, Fold, Graph
from streamscale.io.source import Piece, Source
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

_FEWEST_ROWS = 256
_POOLED = 8  # Pooling this many batches saves 43% of a robust fit by 1,000 groups.
_MOST_PARTS = 16  # About so many reads of a piece, since each parses its files' footers.
_FOLDING_BYTES = 40  # A row's hash so far, and the arrays that go into it.
_SLOTTED = 4  # A batch of arrays is divided by this if each value has a slot or a weight.
_SLOTTED_BYTES = 80
_ARRAY_COPIES = 3  # As stored, as decoded, and as a batch.
_VALUE_BYTES: dict[pl.DataType, int]
_VALUE_BYTES = {pl.Int8(): 1, pl.UInt8(): 1, pl.Int16(): 2, pl.UInt16(): 2, pl.Float32(): 4}
_FEW_POSITIONS = 250  # With more, each digest has fewer centroids, and all of them are large.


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


@dataclass(frozen=True)
class ColumnGroup:
    """A column group holds the statistics, by number, whose columns are read together.

    Narrow groups bound the memory for wide tables. `pooled` batches go into a t-digest as one.
    `text_cells` is the size of a row's long texts, in cells of 8 bytes.

    `tile_values` is the size of a batch of tiles, or 0 if the statistics need whole cells.
    With `is_slotted`, each value of an array has a group or a weight.

    With `parts`, a task first finds the folds of its piece, reading `hashed_together` columns at a
    time. The parts then take turns at the piece, and are given those folds.
    """

    statistics: tuple[int, ...]
    columns: tuple[str, ...]
    piece_rows: int
    batch_rows: int
    pooled: int = 1
    text_cells: int = 0
    tile_values: int = 0
    is_slotted: bool = False
    has_tokens: bool = False
    parts: tuple["ColumnGroup", ...] = ()
    hashed_together: int = 0

    def rows_of(self, tile: Tile | None) -> int:
        """Return the length of a batch of this tile."""
        return self.batch_rows if tile is None else max(self.tile_values // prod(tile.shape), 1)

    def pieces(self, source: Source) -> Iterator[tuple[Piece, Tile | None]]:
        if self.tile_values:
            return source.tiles(self.columns, self.piece_rows)
        return ((piece, None) for piece in source.pieces(self.columns, self.piece_rows))


def group_columns(
    statistics: Sequence[Statistic],
    probe: Graph,
    source: Source,
    filtered_by: Sequence[str],
    steady_rows: int | None = None,
    weight: str | None = None,
) -> list[ColumnGroup]:
    """Divide the statistics into column groups, and size the pieces and batches of each.

    A cache gives `steady_rows`, the length of the longest piece that it stores. A statistic's
    batches are then the same, whichever others share its group.
    """
    # A tile of the weights is read with each tile, but a filter is given whole cells.
    may_tile = source.has_tiles and not _cell_sizes(source, set(filtered_by) - {weight})

    def grids(statistic: Statistic) -> tuple[frozenset[object], bool]:
        """Return the dimensions of the arrays that it reads, and whether it can take tiles."""
        arrays = _cell_sizes(source, columns_for([statistic], probe, ()))
        found = frozenset(_grid(source, name) for name in arrays)
        shapes = {shape_of(statistic.columns[0].dtype), *(shape for shape, _ in found)}
        is_split = statistic.splits_cells and len(found) == len(shapes) == 1
        return found, is_split and not probe.upstream(statistic.reads).needs_whole_cells

    def sized(numbers: list[int]) -> ColumnGroup:
        own = [statistics[n] for n in numbers]
        columns = columns_for(own, probe, filtered_by) or tuple(source.schema)[:1]
        if steady_rows and together and own:
            sets = _inseparable(own, probe, source)
            width = max(source.row_cells(names) for names, _ in sets)
        else:
            made = {column for s in own for column in s.reads if not column.is_raw}
            width = max(source.row_cells(columns), len(made))
        text_cells = source.long_text_cells(columns)
        if cells := _cell_sizes(source, columns) if _are_shaped(own, source, columns) else {}:
            is_slotted = weight is not None or any(s.by for s in own)
            is_bytes = all(_value_bytes(source, name) == 1 for name in cells)
            values = TUNING.piece_cells // (_SLOTTED if is_slotted else 1 if is_bytes else 2)
            rows = max(min(values // max(sum(cells.values()), width), TUNING.piece_rows), 1)
            is_tiled = may_tile and len(kinds := set(map(grids, own))) == 1 and kinds.pop()[1]
            tile_values = values // len(cells) if is_tiled else 0
            sizes = rows, rows, 1, text_cells, tile_values
            return ColumnGroup(tuple(numbers), columns, *sizes, is_slotted)
        piece_rows = _piece_rows(own, width, text_cells, is_steady=bool(steady_rows))
        if probe.growth and probe.upstream(x for s in own for x in s.reads).growth:
            rows = min(piece_rows, TUNING.batch_rows)  # Each row is much work.
            cuts = rows, min(rows, TUNING.dealt_rows), 1, text_cells
            return ColumnGroup(tuple(numbers), columns, *cuts, has_tokens=True)
        if together is None or not any(map(_is_digest_by_group, own)):
            return ColumnGroup(tuple(numbers), columns, piece_rows, piece_rows, 1, text_cells)
        # Group keys are freed after each batch, so a task can hold twice the rows.
        batch_rows = -(-2 * piece_rows // _POOLED)
        return ColumnGroup(tuple(numbers), columns, 2 * piece_rows, batch_rows, _POOLED, text_cells)

    together = source.rows_read_together(TUNING.piece_rows)
    if statistics and source.has_tiles and not (source.one_shot or source.is_sequential):
        # Each array is a variable of its own, so it is read apart. All the vectors go together.
        apart: dict[object, list[int]] = {}
        for number, statistic in enumerate(statistics):
            arrays = tuple(_cell_sizes(source, columns_for([statistic], probe, ())))
            apart.setdefault(arrays, []).append(number)
        if any(apart):
            return list(map(sized, apart.values()))
    if together is None or not statistics:
        return [sized(list(range(len(statistics))))]
    together = max(together, min(steady_rows or 0, TUNING.piece_rows))
    groups: list[list[int]] = []
    # Every column group reads the keys too. Without room for them, files would be cut in two.
    keys = probe.roots(key for statistic in statistics for key in statistic.by)
    room, spare = 0, TUNING.piece_cells - source.row_cells(keys) * together
    for columns, numbers in _inseparable(statistics, probe, source):
        # Categorical columns go through another decoder.
        is_coded = any(source.schema[name] == pl.Categorical for name in columns)
        is_large = is_coded or any(_has_large_result(statistics[number]) for number in numbers)
        is_alone = is_large and together >= TUNING.small_file_rows
        size = TUNING.piece_cells if is_alone else source.row_cells(columns) * together
        if size > room:
            groups.append([])
            room = spare
        groups[-1] += numbers
        room -= size
    if steady_rows or together < TUNING.small_file_rows:
        return list(map(sized, groups))
    return [_in_parts(sized(group), statistics, probe, source, filtered_by) for group in groups]


def without_folds(probe: Graph) -> Graph:
    return Graph(tuple(node for node in probe.nodes if not isinstance(node.operation, Fold)))


def _in_parts(
    group: ColumnGroup,
    statistics: Sequence[Statistic],
    probe: Graph,
    source: Source,
    filtered_by: Sequence[str],
) -> ColumnGroup:
    """Divide a wide group that has folds by its keys, if that makes its batches much longer.

    A short batch has nearly as many cells as rows, and each goes through many merges. On a click
    log, long batches of a few keys save over half of the pass's time.
    """
    own = {number: statistics[number] for number in group.statistics}
    has_folds = fold_columns(probe.upstream(x for s in own.values() for x in s.reads))
    # How an extension type is converted depends on which statistics read it together.
    is_marked = any(isinstance(source.schema[name], pl.BaseExtension) for name in group.columns)
    is_plain = group.pooled == 1 and not (group.has_tokens or group.text_cells or is_marked)
    if not (has_folds and is_plain) or _cell_sizes(source, group.columns):
        return group
    widest = max(source.row_cells([name]) for name in group.columns)
    rows = min(TUNING.piece_rows, TUNING.piece_cells // widest, _MOST_PARTS * group.piece_rows)
    is_longer = min(rows, source.rows or 0) >= 2 * group.piece_rows
    if not is_longer or (source.rows_read_together(1) or 0) > rows:
        return group
    by_key: dict[tuple[Column, ...], list[int]] = {}
    for number, statistic in own.items():
        by_key.setdefault(statistic.by[:1], []).append(number)
    at_once, keys, rest = TUNING.piece_cells // widest // rows, list(by_key), without_folds(probe)
    parts = []
    for start in range(0, len(keys), at_once):
        numbers = tuple(n for key in keys[start : start + at_once] for n in by_key[key])
        some = [own[number] for number in numbers]
        columns = columns_for(some, rest, filtered_by)
        batch_rows = min(_piece_rows(some, source.row_cells(columns), 0, is_steady=False), rows)
        parts.append(ColumnGroup(numbers, columns, rows, batch_rows))
    return replace(group, piece_rows=rows, parts=tuple(parts), hashed_together=at_once)


def columns_for(
    statistics: Sequence[Statistic], probe: Graph, filtered_by: Sequence[str]
) -> tuple[str, ...]:
    """Return the source's columns that these statistics and the filter read."""
    read = dict.fromkeys(column for statistic in statistics for column in statistic.reads)
    raw, made = [x.name for x in read if x.is_raw], [x for x in read if not x.is_raw]
    names = [*raw, *probe.upstream(made).inputs, *filtered_by]
    return tuple(dict.fromkeys(names))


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


def fold_columns(probe: Graph) -> set[Column]:
    """Return the columns that hold a row's fold. Statistics by fold have a remedy of their own."""
    return {x for node in probe.nodes if isinstance(node.operation, Fold) for x in node.outputs}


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


def has_large_partials(statistic: Statistic) -> bool:
    """Return whether the result of a batch may be so large that few should wait for a merge."""
    is_wide = statistic.positions > _FEW_POSITIONS
    return is_wide or bool(statistic.by) or isinstance(statistic, ComomentsOf | ElementSumsOf)


def _cell_sizes(source: Source, columns: Iterable[str]) -> dict[str, int]:
    """Return the number of values in a cell of each of these that is a fixed-size array."""
    shapes = {name: shape_of(source.schema[name]) for name in columns}
    return {name: max(prod(shape), 1) for name, shape in shapes.items() if shape}


def _value_bytes(source: Source, name: str) -> int:
    return _VALUE_BYTES.get(element_type(source.schema[name]), 8)


def _grid(source: Source, name: str) -> tuple[tuple[int, ...], object]:
    dimensions = source.dimensions(name)
    return shape_of(source.schema[name]), dimensions and dimensions.names


def _are_shaped(statistics: Sequence[Statistic], source: Source, columns: Sequence[str]) -> bool:
    """Return whether batches are sized by the values in arrays. A table's vectors are not."""
    is_nested = any(len(shape_of(source.schema[name])) > 1 for name in columns)
    return is_nested or source.has_tiles or any(s.axis for s in statistics)


def _inseparable(
    statistics: Sequence[Statistic], probe: Graph, source: Source
) -> list[tuple[set[str], list[int]]]:
    """Return the sets of columns that must be read together, each with its statistics."""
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


def _has_large_result(statistic: Statistic) -> bool:
    """Return whether a batch's result may be nearly as large as a short batch itself."""
    if isinstance(statistic, VocabularyOf):
        x = statistic.columns[0]
        is_pooled = x.role == "code" and not x.codes  # An earlier step has listed its values.
        return statistic.capacity >= TUNING.bulk_rows and not is_pooled
    return _is_digest_by_group(statistic)


def _is_digest_by_group(statistic: Statistic) -> bool:
    return isinstance(statistic, DigestOf) and bool(statistic.by)


def _piece_rows(
    statistics: Sequence[Statistic], width: int, text_cells: int, *, is_steady: bool
) -> int:
    has_large_result = any(map(_has_large_result, statistics))
    rows = TUNING.bulk_rows if has_large_result else TUNING.piece_rows
    cells = 2 * TUNING.piece_cells if has_large_result else TUNING.piece_cells
    rows = max(min(rows, cells // width), _FEWEST_ROWS)
    if text_cells:  # Text is copied several times as it is decoded and counted.
        rows = max(min(rows, TUNING.piece_cells // 2 // text_cells), 1)
    # A power of two is steady, though a measured width moves with every file that comes or goes.
    return 1 << (rows.bit_length() - 1) if is_steady else rows


def _task_bytes(group: ColumnGroup, statistics: Sequence[Statistic], source: Source) -> int:
    if group.parts:
        folding = _FOLDING_BYTES * min(group.piece_rows, source.rows or group.piece_rows)
        return folding + max(_task_bytes(part, statistics, source) for part in group.parts)
    own = [statistics[number] for number in group.statistics]
    rows = min(group.batch_rows, source.rows or group.batch_rows)
    if own and _cell_sizes(source, group.columns) and _are_shaped(own, source, group.columns):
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
    cells, tile, held = _cell_sizes(source, group.columns), None, group.piece_rows
    if group.tile_values and not (source.one_shot or source.is_sequential):
        for piece, tile in islice(group.pieces(source), 1):
            held = piece.rows or held
            cells = dict.fromkeys(cells, prod(tile.shape)) if tile else cells
    held = min(held, source.rows or held)
    sizes = {name: _value_bytes(source, name) for name in cells}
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
