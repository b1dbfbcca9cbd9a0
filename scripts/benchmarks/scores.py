"""Held-out scores on real tables: one model behind `Auto`, and behind skrub's `tabular_pipeline`.

The score is AUC if the target is a class, and R² if it is a number.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import train_test_split
from skrub import tabular_pipeline

import streamscale as ss
from scripts.benchmarks.data import DATA, public

MODELS = ("linear", "tree")
SPLITS = 3

Contender = Callable[[str, pl.DataFrame, pl.DataFrame], float]


def has_classes(rows: pl.DataFrame) -> bool:
    return not rows["target"].dtype.is_numeric()


def estimator(model: str, rows: pl.DataFrame) -> Any:
    if model == "linear":
        return LogisticRegression(max_iter=1000) if has_classes(rows) else Ridge()
    boosting = (
        HistGradientBoostingClassifier if has_classes(rows) else HistGradientBoostingRegressor
    )
    return boosting(random_state=0)


def _score(fitted: Any, features: Any, rows: pl.DataFrame) -> float:
    scorer = get_scorer("roc_auc_ovr" if has_classes(rows) else "r2")
    return scorer(fitted, features, rows["target"].to_numpy())


def ours(model: str, train: pl.DataFrame, test: pl.DataFrame) -> float:
    scaler = ss.fit(train, ss.Auto(model=model, target="target"))
    features = scaler.transform(train, training=True).select(scaler.output_columns)
    fitted = estimator(model, train).fit(features.to_numpy(), train["target"].to_numpy())
    return _score(fitted, scaler.transform(test.drop("target")).to_numpy(), test)


def skrub(model: str, train: pl.DataFrame, test: pl.DataFrame) -> float:
    pipeline = tabular_pipeline(estimator(model, train))
    pipeline.set_params(tablevectorizer__high_cardinality__random_state=0)
    pipeline.fit(train.drop("target").to_pandas(), train["target"].to_numpy())
    return _score(pipeline, test.drop("target").to_pandas(), test)


def held_out(contender: Contender, model: str, rows: pl.DataFrame) -> float:
    """The mean over the splits, each of which holds out a random quarter."""
    classes = rows["target"] if has_classes(rows) else None
    splits = (train_test_split(rows, random_state=n, stratify=classes) for n in range(SPLITS))
    return float(np.mean([contender(model, train, test) for train, test in splits]))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(only: str) -> None:
    if not (tables := {name: table for name, table in public.TABLES.items() if only in name}):
        return
    sides = [heading for model in MODELS for heading in (f"`{model}`", "skrub", "Lead")]
    print_row("Table", "Gathered by", "Rows", "Score", *sides)
    print("|---|---|--:|---|" + "--:|" * len(sides))
    leads: dict[str, list[float]] = {model: [] for model in MODELS}
    for name, table in tables.items():
        rows = pl.read_parquet(DATA["public"].root / f"{name}.parquet")
        cells = [name, table.credit, f"{len(rows):,}", "AUC" if has_classes(rows) else "R²"]
        for model in MODELS:
            mine, theirs = held_out(ours, model, rows), held_out(skrub, model, rows)
            leads[model].append(mine - theirs)
            cells += [f"{mine:.3f}", f"{theirs:.3f}", f"{mine - theirs:+.3f}"]
        print_row(*cells)
    for label, summary in [("Mean", np.mean), ("Worst", min)]:
        cells = [cell for model in MODELS for cell in ("", "", f"{summary(leads[model]):+.3f}")]
        print_row(label, "", "", "", *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
