"""Statistics of each channel of an array on disk, beside xarray with dask."""

from pathlib import Path
from typing import Any

import numpy as np

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import QUARTILES, Work, job, parameters


def _path(data: Data) -> Path:
    return next(data.root.iterdir())


def _channel(data: Data) -> int:
    return 3 if "last" in data.name else 1


def _fit(data: Data, step: Any) -> Work:
    if _path(data).suffix == ".zarr":
        import zarr  # noqa: F401  Imports are not timed.

    return lambda: parameters(ss.fit(_path(data), step(axis=_channel(data))))


def _reduce(data: Data, answer: Any) -> Work:
    """`answer` is given the lazy array, and the dimensions to reduce."""
    import dask.array as da
    import xarray as xr
    import zarr  # noqa: F401

    def work() -> Any:
        if (path := _path(data)).suffix == ".zarr":
            array = xr.open_zarr(path, consolidated=False)["x"]
        else:  # Without `name`, dask would hash the whole file first.
            array = xr.DataArray(da.from_array(np.load(path, mmap_mode="r"), name=False))
        return answer(array, [dim for n, dim in enumerate(array.dims) if n != _channel(data)])

    return work


@job
def channel_standard(data: Data) -> Work:
    return _fit(data, ss.Standard)


@job
def channel_robust(data: Data) -> Work:
    return _fit(data, ss.Robust)


@job
def channel_standard_xarray(data: Data) -> Work:
    import dask

    def answer(array: Any, others: list[str]) -> Any:
        return [x.values.tolist() for x in dask.compute(array.mean(others), array.std(others))]

    return _reduce(data, answer)


@job
def channel_robust_xarray(data: Data) -> Work:
    """xarray needs each channel whole, in one chunk."""

    def answer(array: Any, others: list[str]) -> Any:
        whole = array.chunk({dim: -1 if dim in others else 1 for dim in array.dims})
        low, median, high = whole.quantile(QUARTILES, others, skipna=False).values
        return [median.tolist(), (high - low).tolist()]

    return _reduce(data, answer)
