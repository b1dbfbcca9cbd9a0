"""SciPy's sparse matrices as the rows of a source."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from streamscale.base.columns import frame_of
from streamscale.errors import DataError, UsageError
from streamscale.runtime.tuning import TUNING, streamed_rows

MOST_DENSE_COLUMNS = 5_000


def is_sparse(data: object) -> bool:
    """Return whether the data is a SciPy matrix, without importing SciPy, which is optional."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def canonical(matrix: Any, layout: str = "csr") -> Any:
    """Return a sparse array of floats with sorted, distinct indices. It may share the input's."""
    from scipy import sparse

    if not (sparse.issparse(matrix) or isinstance(matrix, np.ndarray)):
        raise UsageError(f"A sparse source's batches are matrices, not {type(matrix).__name__}.")
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise DataError(
            f"A sparse matrix must have two dimensions and real numbers, not the shape "
            f"{matrix.shape} and {matrix.dtype}."
        )
    result = (sparse.csr_array if layout == "csr" else sparse.csc_array)(matrix)
    if not result.has_canonical_format:
        result = result.copy()
        result.sum_duplicates()
    result.data = result.data.astype("f4" if result.dtype == np.float32 else "f8", copy=False)
    return result


def check_width(width: int, fitted: Sequence[int]) -> None:
    if width not in fitted:
        raise DataError(f"The matrix has {width:,} columns, but the scaler takes {fitted[0]:,}.")


def check_dense_width(columns: int) -> None:
    if columns > MOST_DENSE_COLUMNS:
        raise UsageError(
            f"This would make {columns:,} columns of a sparse matrix dense, and the limit is "
            f"{MOST_DENSE_COLUMNS:,}. A wider one stays sparse in transform, update, and a fit of "
            "scalings, Normalize or Log on all its rows and columns."
        )


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Matrices of one `width` and `dtype`, one below another.

    `weights` is a further column, with a weight for each row.
    """

    matrices: Iterable[Any]
    width: int
    dtype: pl.DataType
    weights: pl.Series | None = None

    @classmethod
    def of(
        cls, first: Any, matrices: Iterable[Any], weights: pl.Series | None = None
    ) -> "SparseRows":
        if first.ndim != 2 or not first.shape[1]:
            raise DataError(f"A sparse matrix must have rows and columns, not shape {first.shape}.")
        dtype = pl.Float32() if first.dtype == np.float32 else pl.Float64()
        return cls(matrices, first.shape[1], dtype, weights)

    @property
    def beside(self) -> dict[str, pl.DataType]:
        """The name and type of the column of weights, if there is one."""
        return {} if self.weights is None else {self.weights.name: self.weights.dtype}

    def batches(self) -> Iterator[tuple[Any, pl.Series | None]]:
        """Yield CSR arrays, each with its weights."""
        start = 0
        for batch in self._recut(max(TUNING.piece_rows, self.width)):
            rows = batch.shape[0]
            yield batch, None if self.weights is None else self.weights.slice(start, rows)
            start += rows

    def dense(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield some of the columns `x0`, `x1`, ... with their zeros, a few rows at a time."""
        check_dense_width(len(columns))
        own = [name for name in columns if name not in self.beside]
        rows = streamed_rows(len(own) + 1)
        for batch, weights in self.batches():
            narrow = batch[:, [int(name[1:]) for name in own]]
            for start in range(0, batch.shape[0], rows):
                frame = frame_of(own, narrow[start : start + rows].toarray(order="F").T)
                more = [] if weights is None else [weights.slice(start, rows)]
                yield frame.hstack(more)[list(columns)]

    def _recut(self, size: int) -> Iterator[Any]:
        """Yield about `size` values and rows at a time, since each batch costs for every column."""
        from scipy import sparse

        held: list[Any] = []
        filled = 0
        for number, given in enumerate(self.matrices, 1):
            matrix = canonical(given)
            if matrix.shape[1] != self.width:
                raise DataError(
                    f"Batch {number} has {matrix.shape[1]:,} columns, but the first has "
                    f"{self.width:,}. Give every batch the same columns."
                )
            before = matrix.indptr + np.arange(len(matrix.indptr))
            cuts = before.searchsorted(np.arange(0, before[-1], size))
            for start, stop in pairwise(np.union1d(cuts, [matrix.shape[0]])):
                held.append(_rows_of(matrix, start, stop))
                if 2 * (filled := filled + before[stop] - before[start]) >= size:
                    yield sparse.vstack(held, "csr") if len(held) > 1 else held[0]
                    held, filled = [], 0
        if held:
            yield sparse.vstack(held, "csr")


def _rows_of(matrix: Any, start: int, stop: int) -> Any:
    """Return rows of a CSR array. SciPy's own slice would test each value's column."""
    offsets = matrix.indptr[start : stop + 1]
    own = slice(offsets[0], offsets[-1])
    parts = matrix.data[own], matrix.indices[own], offsets - offsets[0]
    return type(matrix)(parts, (stop - start, matrix.shape[1]))
