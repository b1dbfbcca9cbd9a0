"""Which columns are read together, and in pieces and batches of what length."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from streamscale.graph import Graph
from streamscale.io.footprint import long_text_cells
from streamscale.io.source import Source
from streamscale.runtime.tuning import TUNING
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
            width = max(sum(map(source.cells, names)) for names, _ in sets)
        else:
            made = {column for s in own for column in s.reads if not column.is_raw}
            width = max(sum(map(source.cells, columns)), len(made))
        text_cells = long_text_cells(source, columns)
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
    room, spare = 0, TUNING.piece_cells - sum(map(source.cells, keys)) * together
    for columns, numbers in _inseparable(statistics, probe, source):
        is_coded = any(
            source.schema[name] == pl.Categorical for name in columns
        )  # Another decoder.
        is_large = is_coded or any(_is_bulky(statistics[number]) for number in numbers)
        is_alone = is_large and together >= TUNING.small_file_rows
        size = TUNING.piece_cells if is_alone else sum(map(source.cells, columns)) * together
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
