"""Sizing decides how a pass is cut into tasks, and each task into batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import polars as pl

from streamscale.base.columns import element_type
from streamscale.base.shapes import Tile, shape_of
from streamscale.graph import Column, Fold, Graph
from streamscale.io.source import Piece, Source
from streamscale.runtime.tuning import TUNING
from streamscale.stats.comoments import ComomentsOf
from streamscale.stats.elements import ElementSumsOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import DigestOf
from streamscale.stats.vocabulary import VocabularyOf

_FEWEST_ROWS = 256
_POOLED = 8  # Pooling this many batches saves 43% of a robust fit by 1,000 groups.
_MOST_PARTS = 16  # About so many reads of a piece, since each parses its files' footers.
_SLOTTED = 4  # A batch of arrays is divided by this if each value has a slot or a weight.
_VALUE_BYTES: dict[pl.DataType, int]
_VALUE_BYTES = {pl.Int8(): 1, pl.UInt8(): 1, pl.Int16(): 2, pl.UInt16(): 2, pl.Float32(): 4}
_FEW_POSITIONS = 250  # With more, each digest has fewer centroids, and all of them are large.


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
    may_tile = source.has_tiles and not cell_sizes(source, set(filtered_by) - {weight})

    def grids(statistic: Statistic) -> tuple[frozenset[object], bool]:
        """Return the dimensions of the arrays that it reads, and whether it can take tiles."""
        arrays = cell_sizes(source, columns_for([statistic], probe, ()))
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
        if cells := cell_sizes(source, columns) if are_shaped(own, source, columns) else {}:
            is_slotted = weight is not None or any(s.by for s in own)
            is_bytes = all(value_bytes(source, name) == 1 for name in cells)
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
            arrays = tuple(cell_sizes(source, columns_for([statistic], probe, ())))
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
    if not (has_folds and is_plain) or cell_sizes(source, group.columns):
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


def fold_columns(probe: Graph) -> set[Column]:
    """Return the columns that hold a row's fold. Statistics by fold have a remedy of their own."""
    return {x for node in probe.nodes if isinstance(node.operation, Fold) for x in node.outputs}


def has_large_partials(statistic: Statistic) -> bool:
    """Return whether the result of a batch may be so large that few should wait for a merge."""
    is_wide = statistic.positions > _FEW_POSITIONS
    return is_wide or bool(statistic.by) or isinstance(statistic, ComomentsOf | ElementSumsOf)


def cell_sizes(source: Source, columns: Iterable[str]) -> dict[str, int]:
    """Return the number of values in a cell of each of these that is a fixed-size array."""
    shapes = {name: shape_of(source.schema[name]) for name in columns}
    return {name: max(prod(shape), 1) for name, shape in shapes.items() if shape}


def value_bytes(source: Source, name: str) -> int:
    return _VALUE_BYTES.get(element_type(source.schema[name]), 8)


def _grid(source: Source, name: str) -> tuple[tuple[int, ...], object]:
    dimensions = source.dimensions(name)
    return shape_of(source.schema[name]), dimensions and dimensions.names


def are_shaped(statistics: Sequence[Statistic], source: Source, columns: Sequence[str]) -> bool:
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
