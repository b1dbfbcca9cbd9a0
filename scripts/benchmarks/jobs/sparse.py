"""From a column of users to a linear model, by way of 100,000 indicators. The fit is timed too."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import FIGURES, Work, job

WIDTH, BATCH, LABEL = 100_000, 10_000, "bought"


def _training(batches: Callable[[], Iterable[tuple[Any, Any]]]) -> Work:
    from sklearn.linear_model import SGDClassifier

    def work() -> list[int]:
        model, rows, stored = SGDClassifier("log_loss", alpha=1e-6, random_state=0), 0, 0
        for features, labels in batches():
            if rows:  # Each batch is scored before the model learns from it.
                scores.append(np.mean(model.predict(features) == labels))
            model.partial_fit(features, labels, classes=[False, True])
            rows, stored = rows + len(labels), stored + features.nnz
        FIGURES.update(columns=model.n_features_in_, accuracy=float(np.mean(scores[-10:])))
        return [rows, round(stored, -1)]  # A value at the mean is stored or not by its last bit.

    scores: list[float] = []
    return work


def _ours(data: Data, *encoding: ss.Step) -> Work:
    def batches() -> Iterable[tuple[Any, Any]]:
        scaler = ss.fit(data.root, [ss.Standard(data.columns), *encoding])
        return scaler.batches(data.root, BATCH, format="sparse", label=LABEL)

    return _training(batches)


@job
def sparse(data: Data) -> Work:
    return _ours(data, ss.OneHot("user", max_categories=WIDTH))


@job
def sparse_hashed(data: Data) -> Work:
    return _ours(data, ss.Hash("user", n_buckets=WIDTH), ss.OneHot("user"))


@job
def sparse_sklearn(data: Data) -> Work:
    """It holds all the rows."""
    from sklearn.compose import make_column_transformer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def batches() -> Iterable[tuple[Any, Any]]:
        rows = pl.read_parquet(data.root)
        features = make_column_transformer(
            (StandardScaler(), data.columns), (OneHotEncoder(max_categories=WIDTH), ["user"])
        ).fit_transform(rows)
        labels = rows[LABEL].to_numpy()
        for start in range(0, len(rows), BATCH):
            yield features[start : start + BATCH], labels[start : start + BATCH]

    return _training(batches)
