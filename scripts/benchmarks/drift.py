"""How often `drift` flags an untouched day, and how often it flags a broken one.

Each table is fitted on its first eight months, and then tried a day at a time.
"""

import sys
import warnings
from collections.abc import Callable
from datetime import date
from typing import NamedTuple

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import DATA
from scripts.benchmarks.scores import print_row


class Table(NamedTuple):
    """The last fitted day, and the columns to break. `amount` is never negative."""

    last: date
    amount: str
    duration: str
    category: str
    target: str | None = None


TABLES = {
    "flights": Table(date(2013, 8, 31), "distance", "dep_delay", "carrier", "arr_delay"),
    "police-stops": Table(date(2017, 8, 31), "lat", "long", "neighborhood"),
    "hotel-bookings": Table(
        date(2017, 2, 28), "historical_adr", "lead_time", "market_segment", "avg_price_per_room"
    ),
}


def breaks(table: Table) -> dict[str, tuple[str, Callable]]:
    """Return each break, with the row of the result that should report it."""
    amount, category = pl.col(table.amount), pl.col(table.category)
    lower = category.str.to_lowercase()
    recased = pl.when(category == lower).then(category.str.to_uppercase()).otherwise(lower)
    draw = pl.int_range(pl.len()).shuffle(seed=0) / pl.len()

    def changed(column: pl.Expr, share: float, to: pl.Expr | None) -> Callable:
        name = column.meta.output_name()
        return lambda day: day.with_columns(
            pl.when(draw < share).then(to).otherwise(column).alias(name)
        )

    return {
        "5% negative": (table.amount, changed(amount, 0.05, -amount)),
        "7% new gaps": (table.amount, changed(amount, 0.07, None)),
        "99% of the rows lost": ("(rows)", lambda day: day.filter(draw < 0.01)),
        "Every row doubled": ("(rows)", lambda day: pl.concat([day, day])),
        "Times 1.609, as kilometres": (table.amount, changed(amount, 1, amount * 1.609)),
        "Times 60, as seconds": (
            table.duration,
            changed(pl.col(table.duration), 1, pl.col(table.duration) * 60),
        ),
        "A tenth in another case": (
            table.category,
            changed(category, 0.1, recased),
        ),
    }


def rates(table: Table, rows: pl.DataFrame) -> dict[str, float]:
    """Return the share of the later days that are flagged, untouched and under each break."""
    fitted, later = (
        rows.filter(pl.col("time") <= table.last),
        rows.filter(pl.col("time") > table.last),
    )
    steps = ss.Auto(model="linear", target=table.target)
    scaler = ss.fit(fitted, steps, time="time")
    days = later.partition_by("time")

    def flagged(scaler: ss.Scaler, day: pl.DataFrame) -> list[str]:
        return scaler.drift(day).filter("drifted")["column"].to_list()

    found = {"Untouched": sum(bool(flagged(scaler, day)) for day in days) / len(days)}
    # A break must be found in its own column, so the others would only take time.
    broken_columns = "time", table.amount, table.duration, table.category
    narrow = ss.fit(fitted.select(broken_columns), ss.Auto(model="linear"), time="time")
    for name, (column, broken) in breaks(table).items():
        found[name] = sum(column in flagged(narrow, broken(day)) for day in days) / len(days)
    return found


def main(only: str) -> None:
    names = [name for name in TABLES if only in name]
    found = [rates(TABLES[x], pl.read_parquet(DATA["daily"].root / f"{x}.parquet")) for x in names]
    print_row("Days flagged", *names)
    print("|---|" + "--:|" * len(names))
    for what in found[0] if found else ():
        print_row(what, *(f"{rates[what]:.1%}" for rates in found))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
