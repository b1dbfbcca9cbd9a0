"""Functions that turn tables into plain frames and back."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from streamscale.base.arrays import Array, are_sorted, offsets_of
from streamscale.errors import DataError
from streamscale.past.kernel import SUMMARY, Times
from streamscale.past.table import Table, keys_of
from streamscale.past.track import Track


def frames_of(
    tables: Sequence[Table], latest: int | None, horizon: int | None
) -> dict[str, pl.DataFrame]:
    times = {"latest": [latest], "horizon": [horizon]}
    frames = {"times": pl.DataFrame(times, dict.fromkeys(times, pl.Int64))}
    for number, table in enumerate(tables):
        seeds = table.seeds.reshape(len(table.keys), table.seeds.shape[1] * SUMMARY)
        frames[f"keys-{number}"] = pl.DataFrame(
            {"rows": np.diff(table.times.offsets)}
            | _named("key", table.keys.get_columns())
            | _named("seed", list(seeds.T))
        )
        frames[f"rows-{number}"] = pl.DataFrame(
            {"ticks": table.times.ticks}
            | _named("number", list(table.numbers.T))
            | _named("value", table.values)
        )
    return frames


def read(
    frames: Mapping[str, pl.DataFrame], tracks: Sequence[Track]
) -> tuple[list[Table], int | None, int | None]:
    """Return the tables, the latest ticks and the horizon."""
    try:
        latest, horizon = frames["times"].select("latest", "horizon").cast(pl.Int64).row(0)
        tables = [_table(x, frames[f"keys-{n}"], frames[f"rows-{n}"]) for n, x in enumerate(tracks)]
    except (LookupError, ValueError, pl.exceptions.PolarsError) as error:
        raise DataError(f"The history is damaged, or was made for other steps: {error}") from error
    return tables, latest, horizon


def _table(track: Track, keys: pl.DataFrame, rows: pl.DataFrame) -> Table:
    """Return a table that has been checked, since the C loops trust its offsets."""
    sizes, ticks = keys["rows"].cast(pl.Int64), rows["ticks"].cast(pl.Int64)
    if sizes.has_nulls() or not sizes.is_between(0, len(rows)).all() or sizes.sum() != len(rows):
        raise ValueError("its keys and its rows disagree.")
    times = Times(np.ascontiguousarray(ticks.to_numpy()), offsets_of(sizes.to_numpy()))
    if ticks.has_nulls() or not are_sorted(*times):
        raise ValueError("its rows are out of order.")
    distinct = keys_of(_columns(keys, "key", len(track.keys)), len(keys))
    if distinct.is_duplicated().any():
        raise ValueError("a key is repeated.")
    seeds = _matrix(keys, "seed", len(track.endless) * SUMMARY)
    return Table(
        distinct,
        times,
        _matrix(rows, "number", len(track.measured)),
        _columns(rows, "value", len(track.lagged)),
        seeds.reshape(len(keys), len(track.endless), SUMMARY),
    )


def _named(kind: str, columns: Sequence[Array | pl.Series]) -> dict[str, Array | pl.Series]:
    return {f"{kind}-{place}": column for place, column in enumerate(columns)}


def _columns(frame: pl.DataFrame, kind: str, count: int) -> list[pl.Series]:
    return [frame[f"{kind}-{place}"] for place in range(count)]


def _matrix(frame: pl.DataFrame, kind: str, count: int) -> Array:
    matrix = np.empty((len(frame), count))
    for place, column in enumerate(_columns(frame, kind, count)):
        matrix[:, place] = column.cast(pl.Float64).to_numpy()
    return matrix
