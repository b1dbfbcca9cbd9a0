"""Principal components, from files to the variances and axes of the first few."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import CLEAN_UP, Work, job, scan

COMPONENTS = 5
_BATCH_ROWS = 20_000  # A little quicker for IncrementalPCA than 2,000.


def _answer(variances: Any, axes: Any) -> list[float]:
    """An axis has no sign of its own."""
    return [*map(float, variances), *abs(np.asarray(axes)).ravel().tolist()]


@job
def pca(data: Data) -> Work:
    def work() -> Work:
        scaler = ss.fit(data.root, ss.PCA(data.columns, n_components=COMPONENTS))

        def answer() -> list[float]:
            points = np.eye(len(data.columns) + 1, len(data.columns), -1)
            projected = scaler.transform(pl.DataFrame(points, data.columns, orient="row"))
            origin, *ends = projected.to_numpy()
            return _answer(scaler.params["explained_variance"], np.transpose(ends - origin))

        return answer

    return work


@job
def pca_sklearn(data: Data) -> Work:
    """It keeps every component until the end, since it is exact only then."""
    from sklearn.decomposition import IncrementalPCA

    CLEAN_UP.enter_context(threadpool_limits(1))  # Threads slow its narrow decompositions.

    def batches() -> Iterator[Any]:
        for file in data.files:
            rows = scan(data, file).select(data.columns).collect()
            yield from (batch.to_numpy() for batch in rows.iter_slices(_BATCH_ROWS))

    def work() -> Any:
        found = IncrementalPCA()
        for batch in batches():
            found.partial_fit(batch)
        return _answer(found.explained_variance_[:COMPONENTS], found.components_[:COMPONENTS])

    return work


@job
def pca_dask_ml(data: Data) -> Work:
    """On dask's threads, and told the files' lengths, which spares it a pass."""
    import dask.dataframe as dd
    import pyarrow.parquet as pq
    from dask_ml.decomposition import PCA

    CLEAN_UP.enter_context(threadpool_limits(1))  # As dask advises, since its tasks are parallel.

    def work() -> Any:
        lengths = [pq.read_metadata(file).num_rows for file in data.files]
        frame = dd.read_parquet(data.files, columns=data.columns, split_row_groups=False)
        found = PCA(COMPONENTS, svd_solver="tsqr").fit(frame.to_dask_array(lengths))
        return _answer(found.explained_variance_, found.components_)

    return work
