"""Which columns are read together, and in pieces and batches of what length."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from streamscale.fitting.request import Request
from streamscale.sources import Source

# Sizes are counted in 8-byte cells and depend only on the data's layout and the requests.
_PIECE_CELLS = 5_300_000
_PIECE_ROWS = 1 << 20
_SORTED_ROWS = 1 << 18  # A column of this length is sorted within the processor's cache.
_SMALL_FILE_ROWS = 1 << 12  # Below this, opening a file again costs more than reading it.
_BULK_ROWS = 1 << 22  # Keyed digests and large vocabularies only shrink once values repeat.


@dataclass(frozen=True)
class Strip:
    """Requests whose columns are read together. Narrow strips keep wide tables in memory bounds."""

    requests: tuple[int, ...]
    columns: tuple[str, ...]
    piece_rows: int
    batch_rows: int


def _is_bulky(request: Request) -> bool:
    """Whether its summary of a batch is nearly as large as the batch, unless that is long."""
    is_vocabulary = request.counting is not None and request.counting.capacity >= _BULK_ROWS
    return is_vocabulary or (bool(request.by) and request.digest_limit is not None)


def strips_for(requests: Sequence[Request], source: Source, filtered_by: list[str]) -> list[Strip]:
    together = source.rows_read_together(_PIECE_ROWS)
    if together is None or not requests:
        return [_strip(dict(enumerate(requests)), source, filtered_by)]
    by_column: dict[str, dict[int, Request]] = {}
    for number, request in enumerate(requests):
        by_column.setdefault(request.column, {})[number] = request
    groups: list[dict[int, Request]] = []
    # Keys are read with every strip. Without room for them, files would be cut in two.
    keys = {name for request in requests for name in request.by}
    room, spare = 0, _PIECE_CELLS - sum(map(source.cells, keys)) * together
    for column, own in by_column.items():
        is_coded = source.schema[column] == pl.Categorical  # It takes the other decoder.
        is_alone = together >= _SMALL_FILE_ROWS and (is_coded or any(map(_is_bulky, own.values())))
        size = _PIECE_CELLS if is_alone else source.cells(column) * together
        if size > room:
            groups.append({})
            room = spare
        groups[-1] |= own
        room -= size
    return [_strip(group, source, filtered_by) for group in groups]


def _strip(requests: dict[int, Request], source: Source, filtered_by: list[str]) -> Strip:
    read = [name for request in requests.values() for name in request.reads]
    columns = tuple(dict.fromkeys([*read, *filtered_by])) or tuple(source.schema)[:1]
    is_bulky = any(map(_is_bulky, requests.values()))
    rows, cells = (_BULK_ROWS, 2 * _PIECE_CELLS) if is_bulky else (_PIECE_ROWS, _PIECE_CELLS)
    rows = max(min(rows, cells // sum(map(source.cells, columns))), 256)
    sorts = any(request.has_digest for request in requests.values())
    is_keyed = any(request.is_keyed for request in requests.values())  # Each slot sorts apart.
    batch_rows = min(rows, _SORTED_ROWS) if sorts and not is_keyed else rows
    return Strip(tuple(requests), columns, rows, batch_rows)
