"""Arrays that the caller holds: those of NumPy, dask, Zarr, h5py and xarray."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.base.arrow import polars_schema, to_polars
from streamscale.base.shapes import Dimensions, Tile
from streamscale.errors import DataError, UsageError
from streamscale.io.arrays.formats import of_hdf5, of_hdf5_group, of_zarr, of_zarr_group
from streamscale.io.arrays.layout import BARE, Choice, Layout, Window
from streamscale.io.arrays.variables import Variable, is_dask, runs, without_resident_pages
from streamscale.io.source import Piece, Source, from_torch, is_instance, recut
from streamscale.runtime.tuning import even_size


class HeldArrays(Source):
    """Arrays as a source. Each piece is what is read at once."""

    holds_arrays = has_tiles = True

    def __init__(self, data: Any, choice: Choice) -> None:
        self.layout = layout = Layout(variables_of(data), choice, "the data")
        self.schema, self.rows = polars_schema(layout.schema), layout.rows
        self.coordinates = layout.coordinates
        layout.warn_of_left_out("the data")
        self.is_graph = any(is_dask(x.values) for x in layout.variables.values())

    @property
    def arrow_schema(self) -> pa.Schema:
        return self.layout.schema

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        return (piece for piece, _ in self._cut(columns, rows, tiled=False))

    def tiles(self, columns: Sequence[str], rows: int) -> Iterator[tuple[Piece, Tile | None]]:
        return self._cut(columns, rows, tiled=True)

    def dimensions(self, column: str) -> Dimensions | None:
        return self.layout.dimensions(column)

    def reading_bytes(self, columns: Sequence[str], rows: int, piece_rows: int = 0) -> int:
        usual = super().reading_bytes(columns, rows, piece_rows)
        return max(usual, self.layout.block_bytes(columns))

    def _cut(
        self, columns: Sequence[str], rows: int, *, tiled: bool
    ) -> Iterator[tuple[Piece, Tile | None]]:
        layout, variables = self.layout, self.layout.variables
        hollow = copy(layout)  # A task must not carry whole arrays, nor their graphs.
        hollow.variables = {
            key: replace(x, values=SimpleNamespace(shape=x.shape)) for key, x in variables.items()
        }
        for window in layout.windows(columns, rows, tiled=tiled):
            for block in [window] if window.tile else layout.blocks(window, columns, rows):
                if not self.is_graph:
                    yield _HeldWindow(layout, block), block.tile
                    continue
                boxes = layout.boxes(block, columns)
                given = {key: variables[key].values[box] for key, box in boxes.items()}
                yield _HeldWindow(hollow, block, given), block.tile


@dataclass(frozen=True, eq=False)
class _HeldWindow:
    """`given` has dask arrays, unless a cluster has put their values in their place."""

    layout: Layout
    window: Window
    given: dict[str, Any] | None = None
    spans = ()

    @property
    def rows(self) -> int:
        return self.window.stop - self.window.start

    def frames(self, columns: Sequence[str], rows: int) -> Iterator[pl.DataFrame]:
        return map(to_polars, self.tables(columns, rows))

    def tables(self, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        table = self.layout.read(self.window, columns, self.given)
        return recut([table], even_size(self.rows, rows))


def variables_of(data: Any) -> dict[str, Variable]:
    """Return the arrays in an object, by name."""
    if is_instance(data, "xarray", "DataArray"):
        data = data.to_dataset(name="x" if data.name in (None, *data.coords) else data.name)
    if is_instance(data, "xarray", "Dataset"):
        return {str(k): _of_xarray(x, k in data.coords) for k, x in data.variables.items()}
    if is_instance(data, "zarr", "Array"):
        return {BARE: of_zarr(data)}
    if is_instance(data, "zarr", "Group"):
        return of_zarr_group(data)
    if is_instance(data, "h5py", "Dataset"):
        return {BARE: of_hdf5(data)}
    if is_instance(data, "h5py", "Group"):
        return of_hdf5_group(data)
    if isinstance(data, dict):
        if len({len(array) for array in data.values()}) > 1:
            lengths = ", ".join(f"{name!r} has {len(array):,}" for name, array in data.items())
            raise DataError(f"The arrays must have as many rows, but {lengths}.")
        return {str(name): variables_of(array)[BARE] for name, array in data.items()}
    if is_instance(data, "torch", "Tensor"):
        data = from_torch(data)
    if is_dask(data):
        if np.isnan(data.shape).any():
            raise UsageError("The dask array's shape is unknown. Call compute_chunk_sizes() first.")
        return {BARE: Variable(data, (None,) * data.ndim, data.chunks)}
    if not isinstance(data, np.ndarray):
        raise UsageError(f"ss.arrays takes arrays or their paths, not {type(data).__name__}.")
    values = without_resident_pages(np.asarray(data) if isinstance(data, np.matrix) else data)
    chunks = runs(data.shape, is_fortran=data.flags.fnc)
    return {BARE: Variable(values, (None,) * data.ndim, chunks)}


def _of_xarray(variable: Any, is_coordinate: bool) -> Variable:
    """Its attributes still hold the packing if, and only if, xarray has not decoded it."""
    dims, stored = tuple(map(str, variable.dims)), variable.encoding.get("preferred_chunks", {})
    usual = zip(variable.dims, runs(variable.shape), strict=True)
    chunks = variable.chunks or tuple(stored.get(dim, length) for dim, length in usual)
    values = variable.data if variable.chunks else variable
    return Variable(values, dims, chunks, variable.attrs, is_coordinate)
