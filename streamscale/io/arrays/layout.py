"""How some arrays make up a table: their rows and columns, and cuts that follow their chunks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import lcm, prod
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrays import Array
from streamscale.base.shapes import Dimensions, Tile, from_numpy
from streamscale.errors import DataError, UsageError, listing, warn
from streamscale.io.arrays.variables import Box, Variable, by_conventions
from streamscale.io.source import check_distinct
from streamscale.runtime.tuning import TUNING

BARE = ""  # The name of an array that has none.
_BLOCK_BYTES = 1 << 26  # Above this, chunks are decoded again so that whole cells can stream.
_KEPT_VALUES = 1 << 21  # A variable up to this size is kept, if each piece would decode it anew.
_GROUP = "To read one group, pass ss.arrays(source, group=...)."


@dataclass(frozen=True)
class Choice:
    """What the caller asks of arrays: the axis of the rows, a group, and variables by name."""

    rows: str | int | None = None
    group: str | None = None
    weight: str | None = None
    columns: frozenset[str] = frozenset()


class Window(NamedTuple):
    """The rows from `start` up to `stop`, and perhaps only a tile of their cells."""

    start: int
    stop: int
    tile: Tile | None = None


class _Column(NamedTuple):
    """A variable as a column, or the part of it that `pick` names: a field or a matrix's column."""

    key: str
    pick: str | int | None
    leaf: pa.DataType
    shape: tuple[int, ...]


class Layout:
    """The columns of some variables. One that lacks the rows' dimension can only be the weights."""

    def __init__(self, found: Mapping[str, Variable], choice: Choice, origin: object) -> None:
        prefix = f"{choice.group.strip('/')}/" if choice.group else ""
        found = {key.removeprefix(prefix): x for key, x in found.items() if key.startswith(prefix)}
        found = by_conventions(found)
        main = _main(found, choice, origin)
        self.row_dim, self.variables = _named(found, main, choice, origin)
        self.given_dims = {dim for variable in found.values() for dim in variable.dims}
        self.rows = self._lengths(main)[self.row_dim]
        self.weight, self.columns = choice.weight, dict[str, _Column]()
        self.left_out: list[str] = []  # Variables that have rows of their own.
        names = []
        for key, variable in self.variables.items():
            if self.row_dim in variable.dims or key == choice.weight:
                if self._lengths(key).get(self.row_dim, self.rows) != self.rows:
                    raise DataError(f"{key!r} and {main!r} in {origin} differ in length. {_GROUP}")
                for name, column in self._columns_of(key, origin):
                    names.append(name)
                    self.columns[name] = column
            elif key in choice.columns:
                own = next(filter(None, found[key].dims), None)
                remedy = f"ss.arrays(source, rows={own!r})" if own else "it on its own"
                raise DataError(
                    f"{key!r} in {origin} is not a column, since it does not lie along the "
                    f"{self.rows:,} rows of {main!r}. To read it, pass {remedy}."
                )
            elif variable.shape and _has_other_rows(found[key], found[main]):
                self.left_out += [] if self._is_coordinate(key) else [key]
        check_distinct(names, origin)
        if not names:
            raise DataError(f"There are no columns in {origin}.")
        self.coordinates = frozenset(filter(self._is_coordinate, self.columns))
        self.schema = self.schema_of(names)

    def warn_of_left_out(self, origin: object) -> None:
        if self.left_out:
            warn(
                f"{listing(self.left_out, most=3)} in {origin} has other rows than the largest "
                f"array, and is not read. {_GROUP} To read along "
                "another dimension, pass rows=."
            )

    def schema_of(self, columns: Sequence[str], tile: Tile | None = None) -> pa.Schema:
        """Return the types in which these columns are read together."""
        fields, lead = [], self._lead(columns)
        for name in columns:
            _, _, dtype, shape = self.columns[name]
            if lead is not None and self._is_grid(name):
                shape = self.columns[lead].shape if name == self.weight else shape
                shape = shape if tile is None else tile.shape
            for length in reversed(shape):
                dtype = pa.list_(dtype, length)
            fields.append((name, dtype))
        return pa.schema(fields)

    def cell_dims(self, key: str) -> list[str | None]:
        return [dim for dim in self.variables[key].dims if dim != self.row_dim]

    def cell_shape(self, key: str) -> tuple[int, ...]:
        return tuple(map(self._lengths(key).__getitem__, self.cell_dims(key)))

    def coordinate(self, key: str, dim: str | None) -> Array | None:
        """Return the labels along one dimension of a variable, from the nearest group with any."""
        folders = key.split("/")[:-1]
        for depth in range(len(folders), -1, -1):
            found = self.variables.get("/".join([*folders[:depth], str(dim)]))
            if found and found.dims == (dim,) and found.shape[0] == self._lengths(key)[dim]:
                return _whole(found)
        return None

    def dimensions(self, column: str) -> Dimensions | None:
        if column not in self.columns or not self._is_grid(column):
            return None
        key = self.columns[column].key
        dims = [self.row_dim, *self.cell_dims(key)]
        names = tuple(dim if dim in self.given_dims else None for dim in dims)
        labels = [self.coordinate(key, dim) for dim in dims[1:]]
        series = [
            None if x is None else pl.Series(dim, as_column(x))
            for dim, x in zip(dims[1:], labels, strict=True)
        ]
        return Dimensions(names, (None, *series)) if any(names) else None

    # Cuts.

    def windows(self, columns: Sequence[str], rows: int, *, tiled: bool) -> Iterator[Window]:
        """Divide all the rows between chunks, and also the cells if they may be and are large."""
        tiles: Sequence[Tile | None] = (self._tiles(columns) if tiled else None) or [None]
        if tiles[0] is not None:
            rows = max(TUNING.piece_cells // prod(tiles[0].shape), 1)
        for start, stop, _ in self.cut(Window(0, self.rows), columns, rows):
            yield from (Window(start, stop, tile) for tile in tiles)

    def cut(self, window: Window, columns: Sequence[str], rows: int) -> Iterator[Window]:
        """Divide a window into parts of at most `rows` rows, unless a chunk has more."""
        start, stop, tile = window
        keys = self._widest(columns)
        step = self._chunk(keys, self.row_dim)
        listed = [x for key in keys if isinstance(x := self._chunks(key)[self.row_dim], tuple)]
        ends = np.cumsum(listed[0]) if listed else None
        while start < stop:
            if ends is None:
                end = max((start + rows) // step, start // step + 1) * step
            else:
                following, beyond = np.searchsorted(ends, [start, start + rows], "right")
                end = int(ends[max(following, beyond - 1)])
            end = stop if start + rows >= stop else min(end, stop)
            yield Window(start, end, tile)
            start = end

    def blocks(self, window: Window, columns: Sequence[str], rows: int) -> Iterator[Window]:
        """Divide a window into what is read at once."""
        most = max(self.block_rows(columns, window.tile), rows)
        for start, stop, tile in self.cut(window, columns, rows):
            yield from (Window(n, min(n + most, stop), tile) for n in range(start, stop, most))

    def block_rows(self, columns: Sequence[str], tile: Tile | None = None) -> int:
        """Return the rows that are decoded together, however few are wanted."""
        keys = self._widest(columns)
        rows = self._chunk(keys, self.row_dim)
        if tile is not None or not keys:
            return rows
        largest = max(prod(self._chunk([k], dim) for dim in self.variables[k].dims) for k in keys)
        item = max(self.variables[key].values.dtype.itemsize for key in keys)
        row = sum(prod(self.cell_shape(key)) for key in keys)
        return min(rows, max(max(_BLOCK_BYTES // item, largest * len(keys)) // max(row, 1), 1))

    def block_bytes(self, columns: Sequence[str]) -> int:
        """Estimate the memory of the least that is read at once, as stored and as decoded."""
        keys = self._widest(columns)
        row = sum(self.variables[k].values.dtype.itemsize * prod(self.cell_shape(k)) for k in keys)
        return int(2 * row * self.block_rows(columns))

    def _tiles(self, columns: Sequence[str]) -> list[Tile] | None:
        """Return boxes of whole chunks that cover a cell, or None if whole cells will do."""
        if (lead := self._lead(columns)) is None:
            return None
        arrays = [self.columns[x] for x in columns if self.columns[x].shape and x != self.weight]
        dims, shape = self.cell_dims(self.columns[lead].key), self.columns[lead].shape
        if any((x.pick, self.cell_dims(x.key), x.shape) != (None, dims, shape) for x in arrays):
            return None
        keys = [column.key for column in arrays]
        room = TUNING.piece_cells // self._chunk(keys, self.row_dim)
        box = [self._chunk(keys, dim) for dim in dims]
        for axis in reversed(range(len(box))):
            box[axis] = min(shape[axis], box[axis] * max(room // max(prod(box), 1), 1))
        if tuple(box) == shape or not prod(shape):
            return None
        starts = product(*map(range, [0] * len(box), shape, box))
        return [Tile(x, tuple(np.minimum(box, np.subtract(shape, x)).tolist())) for x in starts]

    def _chunk(self, keys: Sequence[str], dim: str | None) -> int:
        """Return a length along a dimension that holds whole chunks of them all, if one is near."""
        stored = [self._chunks(key)[dim] for key in keys]
        sizes = [max(max(x) if isinstance(x, tuple) else x, 1) for x in stored] or [1]
        size = lcm(*sizes) if lcm(*sizes) <= 4 * max(sizes) else max(sizes)
        return max(min(size, self._lengths(keys[0])[dim]), 1) if keys else 1

    def _widest(self, columns: Sequence[str]) -> list[str]:
        """Return the variables whose chunks decide the cuts. Beside arrays, vectors do not."""
        keys = dict.fromkeys(self.columns[name].key for name in columns)
        having = [key for key in keys if self.row_dim in self.variables[key].dims]
        return [key for key in having if self.cell_dims(key)] or having

    # Reading.

    def boxes(self, window: Window, columns: Sequence[str]) -> dict[str, Box]:
        """Return what must be read of each variable."""
        spans = {self.row_dim: slice(window.start, window.stop)}
        if window.tile is not None and (lead := self._lead(columns)) is not None:
            spans |= zip(self.cell_dims(self.columns[lead].key), window.tile.slices, strict=True)
        if picks := [x for name in columns if isinstance(x := self.columns[name].pick, int)]:
            spans[self.cell_dims(BARE)[0]] = slice(min(picks), max(picks) + 1)
        keys = dict.fromkeys(self.columns[name].key for name in columns)
        return {k: tuple(spans.get(d, slice(None)) for d in self.variables[k].dims) for k in keys}

    def read(
        self, window: Window, columns: Sequence[str], given: Mapping[str, Any] | None = None
    ) -> pa.Table:
        """Read a window at once. `given` has the boxes, if dask has computed them already."""
        blocks, boxes, rows = {}, self.boxes(window, columns), window.stop - window.start
        for key, box in boxes.items():
            variable, chunk = self.variables[key], self._chunks(key).get(self.row_dim)
            is_long = len(box) == 1 and isinstance(chunk, int) and chunk > rows
            if given and key in given:
                block = variable.decoded(given[key])
            elif (chunk is None or is_long) and prod(variable.shape) <= _KEPT_VALUES:
                block = _whole(variable)[box]
            else:
                block = variable.decoded(variable.values[box])
            if chunk is None:
                blocks[key] = np.broadcast_to(block, (rows, *block.shape))
            else:
                blocks[key] = np.moveaxis(block, variable.dims.index(self.row_dim), 0)
        arrays, lead = [], self._lead(columns)
        for name in columns:
            key, pick, _, _ = self.columns[name]
            block = blocks[key]
            if isinstance(pick, int):
                first = boxes[key][1 - self.variables[key].dims.index(self.row_dim)].start
                block = block[:, pick - first]
            elif pick is not None:
                block = self.variables[key].decoded(block[pick])
            elif name == self.weight and lead is not None and self._is_grid(name):
                block = self._spread(block, key, blocks[self.columns[lead].key].shape, lead)
            arrays.append(as_column(block))
        return pa.Table.from_arrays(arrays, list(columns))

    def _spread(self, weights: Array, key: str, shape: tuple[int, ...], lead: str) -> Array:
        own, dims = self.cell_dims(key), self.cell_dims(self.columns[lead].key)
        if extra := [dim for dim in own if dim not in dims]:
            raise DataError(
                f"The weights {key!r} vary along {listing(extra)}, which {lead!r} does not have. "
                "Give weights that broadcast to its shape."
            )
        ordered = weights.transpose(0, *(1 + own.index(dim) for dim in dims if dim in own))
        absent = [axis for axis, dim in enumerate(dims, 1) if dim not in own]
        return np.broadcast_to(np.expand_dims(ordered, absent), shape)

    def _columns_of(self, key: str, origin: object) -> Iterator[tuple[str, _Column]]:
        variable, shape = self.variables[key], self.cell_shape(key)
        stored = np.dtype(variable.values.dtype)
        for pick in stored.names or [None]:
            dtype = stored if pick is None else stored[pick]
            empty = np.empty(0, dtype.base)
            is_masked = np.ma.isMaskedArray(getattr(variable.values, "_meta", variable.values))
            empty = variable.decoded(np.ma.array(empty) if is_masked else empty)
            kind, cell = empty.dtype.kind, shape + dtype.shape
            if kind not in "biufMm" and (kind not in "OSTU" or cell) and key != BARE:
                continue
            if kind not in "biufMmSTU":
                if key == BARE:
                    held = "Python objects, which are never unpickled" if kind == "O" else dtype
                    raise DataError(f"The array in {origin} holds {held}. Convert it to numbers.")
                empty = empty.astype(str)
            if 0 in cell:
                if key == BARE:
                    raise DataError(
                        f"The array in {origin} is empty: its shape is {variable.shape}."
                    )
                continue
            leaf = as_column(empty).type
            if pick is not None:
                yield f"{key}/{pick}" if key else pick, _Column(key, pick, leaf, cell)
            elif key == BARE and len(cell) == 1:
                yield from ((f"x{n}", _Column(key, n, leaf, ())) for n in range(cell[0]))
            else:
                yield key or ("x" if cell else "x0"), _Column(key, None, leaf, cell)

    def _lead(self, columns: Sequence[str]) -> str | None:
        """Return the column to whose cells a tile and the weights refer."""
        grids = [name for name in columns if name != self.weight and self._is_grid(name)]
        return max(grids, key=lambda name: len(self.columns[name].shape), default=None)

    def _is_grid(self, name: str) -> bool:
        return bool(self.columns[name].shape) and self.columns[name].pick is None

    def _is_coordinate(self, key: str) -> bool:
        found = self.variables.get(key)
        return found is not None and _is_coordinate(key, found)

    def _lengths(self, key: str) -> dict[str | None, int]:
        return dict(zip(self.variables[key].dims, self.variables[key].shape, strict=True))

    def _chunks(self, key: str) -> dict[str | None, Any]:
        return dict(zip(self.variables[key].dims, self.variables[key].chunks, strict=True))


def _is_coordinate(key: str, variable: Variable) -> bool:
    return variable.is_coordinate or variable.dims == (key.rpartition("/")[2],)


def _has_other_rows(variable: Variable, main: Variable) -> bool:
    """Return whether it is like the main variable but for its rows, or has nothing of its grid."""
    is_apart = all(variable.dims) and set(variable.dims).isdisjoint(main.dims)
    return is_apart or variable.shape[1:] == main.shape[1:]


def _main(found: Mapping[str, Variable], choice: Choice, origin: object) -> str:
    """Return the variable whose axes decide the rows: the one with the most, or the largest."""
    keys = [key for key, variable in found.items() if variable.shape]
    if not keys:
        group = f"the group {choice.group!r} of " if choice.group else ""
        raise DataError(f"There is no array with any dimension in {group}{origin}.")
    if isinstance(choice.rows, str):
        dims = dict.fromkeys(dim for key in keys for dim in found[key].dims if dim)
        if choice.rows not in dims:
            known = f"Its dimensions are {listing(dims)}" if dims else "Give the axis as a number"
            raise UsageError(f"There is no dimension {choice.rows!r} in {origin}. {known}.")
        keys = [key for key in keys if choice.rows in found[key].dims]

    def rank(key: str) -> tuple[bool, int, int]:
        is_data = key != choice.weight and not _is_coordinate(key, found[key])
        return is_data, len(found[key].shape), prod(found[key].shape)

    return max(keys, key=rank)


def _named(
    found: Mapping[str, Variable], main: str, choice: Choice, origin: object
) -> tuple[str | None, dict[str, Variable]]:
    """Return the rows' dimension, and the variables with a name for each of their axes.

    An axis with no name is matched by its length: with the rows, or as NumPy would broadcast it.
    """
    shape, rows = found[main].shape, choice.rows or 0
    axis = found[main].dims.index(rows) if isinstance(rows, str) else rows
    if not -len(shape) <= axis < len(shape):
        raise UsageError(f"rows={axis} is out of range for the shape {shape} in {origin}.")
    axis %= len(shape)
    dims = [dim or f"dim_{n}" for n, dim in enumerate(found[main].dims)]
    cell = [pair for n, pair in enumerate(zip(dims, shape, strict=True)) if n != axis]
    named = {}
    for key, variable in found.items():
        own, lengths = list(variable.dims), variable.shape
        place = axis if len(own) > axis else 0
        is_area = key == choice.weight and len(own) > 1 and list(lengths) == [n for _, n in cell]
        if own and own[place] is None and lengths[place] == shape[axis] and not is_area:
            own[place] = dims[axis]
        others = [n for n in range(len(own)) if own[n] != dims[axis]]
        for n, (dim, length) in zip(others[::-1], cell[::-1], strict=False):
            own[n] = own[n] or (dim if lengths[n] == length else None)
        twice = Counter(own)
        own = [x if x and twice[x] == 1 else f"{key}_dim_{n}" for n, x in enumerate(own)]
        named[key] = replace(variable, dims=tuple(own))
    return named[main].dims[axis], named


@lru_cache(maxsize=8)
def _whole(variable: Variable) -> Array:
    return variable.decoded(variable.values[(slice(None),) * len(variable.shape)])


def as_column(block: Array) -> pa.Array:
    if block.dtype.kind in "OST" and block.ndim == 1:
        texts = block.astype(object)
        try:
            return pa.array(texts, pa.string(), from_pandas=True)
        except pa.ArrowException:  # Such as the dates of another calendar, or tuples.
            return pa.array(np.frompyfunc(str, 1, 1)(texts), pa.string())
    if block.dtype.kind in "Mm" and np.datetime_data(block.dtype)[0] not in ("ms", "us", "ns"):
        block = block.astype(f"{block.dtype.kind}8[ms]")
    return from_numpy(block)
