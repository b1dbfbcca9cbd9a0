"""Reading a column of weights."""

from typing import Any

import numpy as np
import polars as pl

from streamscale.accumulators.sample import as_numeric
from streamscale.accumulators.weights import Recount
from streamscale.core.columns import holds_numbers, require
from streamscale.core.errors import DataError
from streamscale.core.segments import Array
from streamscale.fitting.passes import Answers
from streamscale.sources import Source
from streamscale.stats.base import ByKey, Statistic, bare


def check_weight_column(source: Source, name: str) -> None:
    require([name], source.schema, "the data, which should hold it as weights")
    if not holds_numbers(dtype := source.schema[name]):
        example = f" ({source.examples[name]})" if name in source.examples else ""
        raise DataError(
            source.doubts.get(name)
            or f"Weights must be numbers, but column {name!r} holds {dtype}{example}."
        )


def weighed(frame: pl.DataFrame, name: str) -> tuple[pl.DataFrame, Array]:
    """The rows that count, and their weights."""
    weights = as_numeric(frame[name]).cast(pl.Float64).to_numpy()  # Null becomes NaN.
    least = weights.min(initial=np.inf)
    if not (least >= 0 and weights.max(initial=0) < np.inf):
        fault = "a missing" if np.isnan(least) else "a negative" if least < 0 else "an infinite"
        raise DataError(
            f"Column {name!r} holds {fault} weight. Each must be a finite number from 0 up: "
            "correct them, or leave those rows out with where= (--where)."
        )
    return (frame, weights) if least else (frame.filter(weights > 0), weights[weights > 0])


def recounted(answers: Answers, recount: Recount) -> dict[Statistic, Any]:
    def one(statistic: Statistic, answer: Any) -> Any:
        value = statistic.recounted(bare(answer), recount)
        return ByKey(answer.keys, value) if isinstance(answer, ByKey) else value

    return {statistic: one(statistic, answer) for statistic, answer in answers.items()}
