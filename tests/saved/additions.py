"""Saved scalers with the records that were added to a format version after its first release.

To pin the cases that have no fixture yet: python -m tests.saved.additions
"""

from datetime import datetime, timedelta

import polars as pl

import streamscale as ss
from tests.saved.release import FIXTURES, data
from tests.support import fit

FOLDER = FIXTURES / "additions"
CASES = {
    "time": (
        [
            ss.Window("a", "label", by="word", over=["2d", "all"], stats=["count", "std"]),
            ss.Lag("b", "ts", by="word"),
            ss.Target("token", target="label"),
            ss.Frequency("count"),
        ],
        {"time": "ts", "label_delay": "1d"},
    ),
    "blocks": ([ss.Target("word", target="label")], {}),
    "text": (
        [
            ss.Tokens("remark", "title"),
            ss.Target("remark", target="label"),
            ss.Hash("title", n_buckets=8),
        ],
        {},
    ),
    "written": ([ss.Standard("price", "device.ram"), ss.Dates("spelt")], {}),
    "arrays": ([ss.Standard("grid", axis=1), ss.Clip("grid", axis=-1)], {}),
}


def rows(start=0, count=90):
    n = pl.col("id")
    times = pl.Series(
        [datetime(2024, 1, 1) + timedelta(hours=7 * (start + x)) for x in range(count)]
    )
    return data(start, count).select(
        *"ab",
        "word",
        "token",
        "count",
        ts=times,
        label=n * n % 3,
        remark=pl.format("w{} and w{}", n % 4, n % 7),
        title=pl.format("The t{}", n % 5),
        price=pl.format("${}.50", n % 17),
        device=pl.struct(ram=n % 6),
        spelt=times.dt.strftime("%d %b %y %H.%M EDT"),
        grid=pl.concat_arr(n % 2, n % 3, n % 5, -n).reshape((-1, 2, 2)),
    )


def answer(scaler):
    """The rows begin among those that were fitted, and end after them."""
    return scaler.transform(rows(70, 30)).select(scaler.output_columns)


if __name__ == "__main__":
    for case, (steps, options) in CASES.items():
        if not (path := FOLDER / f"{case}.scaler").exists():
            fit(rows(), steps, **options).save(path, metadata={"case": case})
            answer(ss.load(path)).write_parquet(path.with_suffix(".parquet"))
