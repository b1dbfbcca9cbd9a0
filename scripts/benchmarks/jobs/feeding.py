"""An epoch of shuffled NumPy batches, as a training loop takes them."""

import time
from collections.abc import Callable, Iterable, Iterator
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import CLEAN_UP, FIGURES, Work, frozen, job, parameters, scan

BATCH = 1024


def _epoch(batches: Callable[[], Iterable[Any]]) -> Work:
    """Its answer does not depend on the order, but does on each row coming once."""

    def work() -> list[float]:
        started, rows, squares = time.perf_counter(), 0, 0.0
        for batch in batches():
            FIGURES.setdefault("seconds to the first batch", time.perf_counter() - started)
            rows, squares = rows + len(batch), squares + batch[:, 0] @ batch[:, 0]
        FIGURES["million rows a second"] = rows / 1e6 / (time.perf_counter() - started)
        return [rows, squares]

    return work


def _ours(data: Data, **options: Any) -> Work:
    scaler = ss.load(data.scaler)
    return _epoch(lambda: scaler.batches(data.root, BATCH, format="numpy", **options))


@job
def shuffled(data: Data) -> Work:
    return _ours(data, shuffle=True, seed=0)


@job
def unshuffled(data: Data) -> Work:
    return _ours(data)


@job
def shuffled_polars(data: Data) -> Work:
    """A file of a million rows at a time, so a batch never has rows from two."""
    scaled = [(pl.col(name) - center) / scale for name, center, scale in frozen(data)]

    def batches() -> Iterator[Any]:
        random = np.random.default_rng(0)
        for file in random.permutation(data.files):
            matrix = scan(data, str(file)).select(scaled).collect().to_numpy(order="c")
            matrix = matrix.take(random.permutation(len(matrix)), axis=0)
            for start in range(0, len(matrix), BATCH):
                yield matrix[start : start + BATCH]

    return _epoch(batches)


@job
def shuffled_datasets(data: Data) -> Work:
    """Hugging Face's streaming, with its shuffle buffer. Batches stay in Arrow, its fastest way."""
    import datasets

    datasets.config.HF_HUB_OFFLINE = True
    center, scale = np.array(parameters(ss.load(data.scaler)))
    cache = CLEAN_UP.enter_context(TemporaryDirectory())

    def batches() -> Iterator[Any]:
        stream = datasets.IterableDataset.from_parquet(
            data.files, columns=data.columns, cache_dir=cache
        )
        for table in stream.shuffle(seed=0, buffer_size=100_000).with_format("arrow").iter(BATCH):
            yield (
                np.column_stack([column.to_numpy() for column in table.columns]) - center
            ) / scale

    return _epoch(batches)
