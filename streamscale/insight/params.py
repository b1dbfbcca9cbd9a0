"""The fitted parameters as a table."""

from typing import Any

import numpy as np
import polars as pl

from streamscale.fitting.state import FittedColumn, Stage, State
from streamscale.operations import Affine, Keyed

_SCHEMA = pl.Schema(
    {
        "step": pl.String,
        "column": pl.String,
        "center": pl.Float64,
        "scale": pl.Float64,
        "count": pl.Int64,
        "missing": pl.Int64,
        "infinite": pl.Int64,
        "rank_error": pl.Float64,
        "note": pl.String,
    }
)
_ADDED = ("element", "overall_center", "overall_scale")


def stages_in_order(state: State) -> list[tuple[FittedColumn, Stage]]:
    return sorted(
        ((column, stage) for column in state.columns for stage in column.stages),
        key=lambda pair: pair[1].position,
    )


def params(state: State) -> pl.DataFrame:
    tables: list[pl.DataFrame] = []
    rows: list[dict[str, Any]] = []
    for column, stage in stages_in_order(state):
        affine = affine_of(stage)
        if affine is not None and affine.keyed is not None:
            tables += [
                pl.DataFrame(rows, _SCHEMA),
                _keyed_rows(column, stage, affine, affine.keyed),
            ]
            rows = []
        else:
            rows.append(overall_row(column, stage))
    return pl.concat([*tables, pl.DataFrame(rows, _SCHEMA)], how="diagonal_relaxed", rechunk=True)


def affine_of(stage: Stage) -> Affine | None:
    return next(
        (operation for operation in stage.operations if isinstance(operation, Affine)), None
    )


def overall_row(column: FittedColumn, stage: Stage) -> dict[str, Any]:
    """A stage in one row, however many keys it has."""
    affine, tally, note = affine_of(stage), stage.tally, stage.note
    if affine is not None and (keyed := affine.keyed) is not None:
        kind = "elements" if keyed.keys is None else f"groups of {', '.join(keyed.keys.columns)}"
        note = f"{len(keyed.centers):,} {kind}, each with its own parameters"
    counts = {
        name: tally and int(np.sum(getattr(tally, name)))
        for name in ("count", "missing", "infinite")
    }
    return {
        "step": stage.step.name,
        "column": column.name,
        "center": affine and affine.center,
        "scale": affine and affine.scale,
        **counts,
        "rank_error": None if stage.rank_error is None else float(np.max(stage.rank_error)),
        "note": "; ".join(filter(None, [stage.reason, note])) or None,
    }


def _keyed_rows(column: FittedColumn, stage: Stage, affine: Affine, keyed: Keyed) -> pl.DataFrame:
    assert stage.tally is not None
    tally = stage.tally
    numbers = {
        "center": keyed.centers,
        "scale": keyed.scales,
        "count": tally.count,
        "missing": tally.missing,
        "infinite": tally.infinite,
    }
    texts = {"step": stage.step.name, "column": column.name, "note": None}
    table = pl.DataFrame({**numbers, "rank_error": stage.rank_error, **texts})
    table = table.select(_SCHEMA.names()).cast(_SCHEMA)
    if keyed.keys is None:
        return table.with_columns(element=pl.int_range(pl.len()))
    is_small = pl.col("count") < stage.step.options["min_group_size"]
    keys = keyed.keys.rename(
        lambda name: f"by_{name}" if name in _SCHEMA or name in _ADDED else name
    )
    return table.hstack(keys).with_columns(
        note=pl.when(is_small).then(pl.lit("a small group, so it has the overall parameters")),
        overall_center=pl.lit(affine.center, pl.Float64),
        overall_scale=pl.lit(affine.scale, pl.Float64),
    )
