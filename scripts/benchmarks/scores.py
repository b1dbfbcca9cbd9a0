"""Held-out scores on real tables: one model behind `Auto`, and behind skrub's `tabular_pipeline`.

The score is AUC if the target is a class, and R² if it is a number.
"""

import argparse
import hashlib
import inspect
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import train_test_split
from skrub import tabular_pipeline

import streamscale as ss
from scripts.benchmarks.data import DATA, FOLDER, public, written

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


def baseline(model: str, rows: pl.DataFrame, kept: Path) -> float:
    """skrub's score, which is computed again only if the rows, the code or a library changed."""
    code = map(inspect.getsource, (estimator, _score, skrub, held_out))
    causes = [model, SPLITS, *code, *map(version, ("skrub", "scikit-learn")), rows.write_csv()]
    key = hashlib.sha256(json.dumps(causes).encode()).hexdigest()
    scores = dict(map(json.loads, kept.read_text().splitlines())) if kept.exists() else {}
    if key not in scores:
        scores[key] = held_out(skrub, model, rows)
        kept.parent.mkdir(parents=True, exist_ok=True)
        with kept.open("a") as file:
            file.write(json.dumps([key, scores[key]]) + "\n")
    return float(scores[key])


def tables(only: str, folder: Path) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """The name, credit and rows of each table whose name has one of `only`'s parts."""
    for name, table in (public.TABLES | written.PACKAGED | written.SAVED).items():
        if not any(part in name for part in only.split(",")):
            continue
        if name not in written.SAVED:
            root = DATA["public" if name in public.TABLES else "written"].root
            yield name, table.credit, pl.read_parquet(root / f"{name}.parquet")
        elif (path := folder / f"{name}.csv.gz").exists():
            yield name, table.credit, table.rows(pd.read_csv(path, low_memory=False))
        else:
            print(f"Skipped {name}: there is no {path}", file=sys.stderr)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(only: str, models: Sequence[str], folder: Path, kept: Path) -> None:
    if not (chosen := sorted(tables(only, folder), key=lambda table: Path(table[0]).parent.name)):
        return
    sides = [heading for model in models for heading in (f"`{model}`", "skrub", "Lead")]
    print_row("Table", "Gathered by", "Rows", "Score", *sides)
    print("|---|---|--:|---|" + "--:|" * len(sides))
    # Tables that were tuned on are summed up apart from those that were held out.
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, credit, rows in chosen:
        cells = [name, credit, f"{len(rows):,}", "AUC" if has_classes(rows) else "R²"]
        for model in models:
            mine, theirs = held_out(ours, model, rows), baseline(model, rows, kept)
            groups[Path(name).parent.name][model].append(mine - theirs)
            cells += [f"{mine:.3f}", f"{theirs:.3f}", f"{mine - theirs:+.3f}"]
        print_row(*cells)
    for group, leads in groups.items():
        for label, summary in [("Median", np.median), ("Worst", min)]:
            cells = [cell for model in models for cell in ("", "", f"{summary(leads[model]):+.3f}")]
            print_row(f"{label} of {group}" if group else label, "", "", "", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="parts of names, parted by commas")
    parser.add_argument("--model", choices=MODELS, help="only this one")
    parser.add_argument(
        "--tables",
        type=Path,
        default="../shared/data/tables",
        help="the folder of those tables that no package holds",
    )
    parser.add_argument(
        "--baselines",
        type=Path,
        default=FOLDER / "skrub.jsonl",
        help="where skrub's scores are kept between runs",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    models = [options.model] if options.model else MODELS
    main(options.only, models, options.tables, options.baselines)
