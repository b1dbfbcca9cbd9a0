"""Scores on the last quarter of tables with time, one step ahead.

The score is average precision if the target is a class, and R² if it is a number. No row is trained
on unless its label was known when the test began.
"""

import sys
import warnings
from typing import Any, NamedTuple

import duckdb
import polars as pl
from sklearn.metrics import average_precision_score, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skrub import tabular_pipeline

import streamscale as ss
from scripts.benchmarks.data import DATA, timed
from scripts.benchmarks.scores import MODELS, estimator, has_classes, print_row


class Split(NamedTuple):
    """A table's rows, and conditions for those to train on and to test on."""

    table: Any
    rows: pl.DataFrame
    train: pl.Expr
    test: pl.Expr

    @classmethod
    def of(cls, table: Any, rows: pl.DataFrame) -> "Split":
        start = rows["time"][len(rows) * 3 // 4]
        return cls(table, rows, _known(table) < start, pl.col("time") >= start)

    def score(self, predicted: Any) -> float:
        metric = average_precision_score if has_classes(self.rows) else r2_score
        return metric(self.rows.filter(self.test)["target"], predicted)

    def scored(self, model: Any, features: pl.DataFrame) -> float:
        """Train the model, and score it. `features` has a row for each of `rows`."""
        is_train, is_test = self.rows.select(a=self.train, b=self.test)
        model.fit(features.filter(is_train).to_pandas(), self.rows["target"].filter(is_train))
        later = features.filter(is_test).to_pandas()
        is_class = has_classes(self.rows)
        return self.score(model.predict_proba(later)[:, 1] if is_class else model.predict(later))


def _known(table: Any) -> pl.Expr:
    """The time at which a row's target is known."""
    return pl.col("time").dt.offset_by(table.label_delay) if table.label_delay else pl.col("time")


def ours(model: str, split: Split, *, with_history: bool = True) -> float:
    keys = split.table.keys if with_history else None
    auto = ss.Auto(model=model, target="target", history_by=keys)
    timing = {"time": "time", "label_delay": split.table.label_delay}
    scaler = ss.fit(split.rows.filter(split.train), auto, **timing)
    features = scaler.transform(split.rows).select(scaler.output_columns)
    return split.scored(estimator(model, split.rows), features)


def skrub(model: str, split: Split) -> float:
    pipeline = tabular_pipeline(estimator(model, split.rows))
    pipeline.set_params(tablevectorizer__high_cardinality__random_state=0)
    return split.scored(pipeline, split.rows.drop("target"))


def last_value(split: Split) -> float:
    """Repeat the key's latest known target or, if there is none, the mean in training."""
    key, value = list(split.table.keys[:1]), pl.col("target").cast(pl.Float64)
    known = split.rows.select(*key, time=_known(split.table), last=value)
    options = {"by": key or None, "allow_exact_matches": False, "check_sortedness": False}
    joined = split.rows.filter(split.test).join_asof(known, on="time", **options)
    return split.score(joined["last"].fill_null(split.rows.filter(split.train)["target"].mean()))


def windows_by_hand(split: Split) -> pl.DataFrame:
    """The usual windows for card fraud: a customer's spending, and a terminal's known frauds."""

    def window(key: str, days: int, delay: int) -> str:
        start, end = f"INTERVAL {days + delay} DAYS", f"INTERVAL '{delay} days 1 ms'"
        frame = f"RANGE BETWEEN {start} PRECEDING AND {end} PRECEDING"
        return f"(PARTITION BY {key} ORDER BY time {frame})"

    columns = ["amount", "(isodow(time) > 5)::INT", "(hour(time) < 7)::INT"]
    for days in (1, 7, 30):
        customer, terminal = window("customer_id", days, 0), window("terminal_id", days, 7)
        columns += [
            f"count(*) OVER {customer}",
            f"coalesce(avg(amount) OVER {customer}, amount)",
            f"count(*) OVER {terminal}",
            f"coalesce(avg(target::INT) OVER {terminal}, 0)",
        ]
    connection = duckdb.connect()
    connection.register("payments", split.rows.with_row_index())
    named = ", ".join(f"{column} AS x{n}" for n, column in enumerate(columns))
    return connection.sql(f"SELECT {named} FROM payments ORDER BY index").pl()


def by_hand(model: str, split: Split) -> float:
    pipeline = make_pipeline(StandardScaler(), estimator(model, split.rows))
    return split.scored(pipeline, windows_by_hand(split))


def by_hand_through_auto(model: str, split: Split) -> float:
    """The same windows beside the keys and the time, for a user who forgets to name `time`."""
    rows = split.rows.drop("amount").hstack(windows_by_hand(split))
    scaler = ss.fit(rows.filter(split.train), ss.Auto(model=model, target="target"))
    # The rows are in order of time, so those to train on come first.
    parts = rows.filter(split.train), rows.filter(~split.train).drop("target")
    features = pl.concat(scaler.transform(part).select(scaler.output_columns) for part in parts)
    return split.scored(estimator(model, split.rows), features)


_FOR_FRAUD = {
    "The same, with windows by hand in DuckDB": by_hand,
    "Those windows through `Auto`, without `time`": by_hand_through_auto,
}


def main(only: str) -> None:
    parts = only.split(",")
    if not (tables := {n: x for n, x in timed.TABLES.items() if any(p in n for p in parts)}):
        return
    sides = [heading for model in MODELS for heading in (f"`{model}`", "No history", "skrub")]
    print()
    print_row("Table", "Gathered by", "Rows", "Last value", *sides)
    print("|---|---|--:|--:|" + "--:|" * len(sides))
    for name, table in tables.items():
        split = Split.of(table, pl.read_parquet(DATA["timed"].root / f"{name}.parquet"))
        scores = [last_value(split)]
        for model in MODELS:
            scores += [ours(model, split), ours(model, split, with_history=False)]
            scores.append(skrub(model, split))
        print_row(name, table.credit, f"{len(split.rows):,}", *(f"{x:.3f}" for x in scores))
        for label, contender in _FOR_FRAUD.items() if name == "card-fraud" else ():
            cells = [x for model in MODELS for x in (f"{contender(model, split):.3f}", "", "")]
            print_row(label, "", "", "", *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
