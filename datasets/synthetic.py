"""Build the benchmark's data. It is seeded, so every build gives the same values.

python datasets/synthetic.py DIR [FILES [ROWS_PER_FILE]]
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

FEATURES = [
    "normal",
    "heavy",
    "offset",
    "trend",
    "sparse",
    "price",
    "gaps",
    "f32",
    "clicks",
    "bytes",
]
COUNTS = [f"count{number:02d}" for number in range(13)]
TOKENS = [f"token{number:02d}" for number in range(26)]
MILLION = 1_000_000


def features(index: int, rows: int) -> pa.Table:
    """An id, ten numeric columns that are each hard in their own way, and two categories."""
    random = np.random.default_rng([7, index])

    def categories(names: str) -> pa.Array:
        return pa.array(names.split()).take(random.integers(0, len(names.split()), rows))

    columns = {"id": index * rows + np.arange(rows)}
    columns["normal"] = random.normal(50, 10, rows)
    columns["heavy"] = random.lognormal(0, 2, rows)
    columns["offset"] = random.normal(0, 1, rows) + 1e9  # Defeats a sum of squares.
    columns["trend"] = np.sort(random.random(rows)) + index  # No file is a fair sample.
    is_zero = random.random(rows) < 0.8
    columns["sparse"] = np.where(is_zero, 0, random.lognormal(0, 1, rows))
    columns["price"] = random.gamma(2, 12, rows).round(2)  # Thousands of short runs of ties.
    columns["gaps"] = pa.array(random.normal(0, 3, rows), mask=random.random(rows) < 0.1)
    columns["f32"] = random.standard_t(3, rows).astype(np.float32)
    columns["clicks"] = random.poisson(2, rows).astype(np.int32)
    columns["bytes"] = random.integers(0, 2**40, rows)
    columns["country"] = categories("US DE FR BR IN JP GB MX")
    columns["device"] = categories("phone desktop tablet")
    return pa.table(columns)


def _write(table: pa.Table, path: Path, row_group_size: int = 250_000) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=row_group_size)


def lake(root: Path, files: int = 20, rows: int = MILLION, files_a_day: int = 2) -> None:
    for index in range(files):
        folder = root / f"day={index // files_a_day:03d}"
        _write(features(index, rows), folder / f"part-{index}.parquet")


def csv_files(root: Path, files: int, millions: int = 3) -> None:
    """The first rows of the lake, as tidy text."""
    frame = pl.DataFrame(pa.concat_tables(features(index, MILLION) for index in range(millions)))
    root.mkdir(parents=True)
    for index, part in enumerate(frame.iter_slices(len(frame) // files)):
        part.write_csv(root / f"part-{index:03d}.csv")


def packed_csv(root: Path) -> None:
    """The first rows of the lake as gzip, with a quoted line break in each."""
    frame = pl.DataFrame(features(0, MILLION))
    frame = frame.with_columns(note=pl.format("Sent from a {},\nin {}", "device", "country"))
    root.mkdir(parents=True)
    (root / "part-000.csv.gz").write_bytes(gzip.compress(frame.write_csv().encode(), 6))


def one_row_group(root: Path, millions: int = 20) -> None:
    table = pa.concat_tables(features(index, MILLION) for index in range(millions))
    _write(table, root / "part-0.parquet", row_group_size=len(table))


def wide(root: Path, columns: int = 2_000, rows: int = 100_000) -> None:
    random = np.random.default_rng(11)
    table = pa.table({f"c{number}": random.normal(number, 1, rows) for number in range(columns)})
    _write(table, root / "part-0.parquet")


def factors(root: Path, columns: int = 20, files: int = 10, rows: int = 200_000) -> None:
    """Columns that mix independent factors, each weaker than the last."""
    axes, _ = np.linalg.qr(np.random.default_rng(17).normal(size=(columns, columns)))
    mixing = axes / np.arange(1, columns + 1)
    for index in range(files):
        values = mixing @ np.random.default_rng([17, index]).normal(size=(columns, rows)) + 100
        table = pa.table({f"c{number}": column for number, column in enumerate(values)})
        _write(table, root / f"part-{index}.parquet")


def survey(root: Path, columns: int = 5_000, rows: int = 1_000) -> None:
    """Few rows, so that a fit is quick, of the lake's twelve kinds of column over and over."""
    tables = (features(index, rows).drop_columns("id") for index in range(columns // 12 + 1))
    arrays = [column for table in tables for column in table.columns][:columns]
    _write(pa.table(arrays, [f"c{number}" for number in range(columns)]), root / "part-0.parquet")


def texts(root: Path, files: int = 4, rows: int = 250_000) -> None:
    """Write titles of about ten words, from a Zipf law over 100,000, and a price that they tell."""
    random, words = np.random.default_rng(0), 100_000
    letters = random.integers(ord("a"), ord("z") + 1, (words, 9), np.uint8).view("S9").ravel()
    spelt = pl.Series(letters).cast(pl.String).str.head(pl.Series(random.integers(2, 10, words)))
    effects = random.normal(size=words)
    for file in range(files):
        row = np.repeat(np.arange(rows), random.integers(4, 17, rows))
        drawn = (words ** random.random(len(row))).astype(int) - 1
        parts = pl.DataFrame({"row": row, "title": spelt.gather(drawn), "price": effects[drawn]})
        joined = pl.col("title").str.join(" "), pl.col("price").sum()
        table = parts.group_by("row", maintain_order=True).agg(joined).drop("row")
        table = table.with_columns(pl.col("price") + random.normal(size=rows))
        table.write_parquet(root / f"part-{file:02}.parquet", mkdir=True)


def crumbs(root: Path, files: int) -> None:
    """Files of two rows."""
    for index in range(files):
        _write(pa.table({"x": [1.0, 2.0]}), root / f"day={index // 100}" / f"{index}.parquet")


def keyed(root: Path, files: int = 20, rows: int = MILLION) -> None:
    """The ten features beside 10,000 stores, 100,000 sensors and 5 million users."""
    users = files * rows // 4
    for index in range(files):
        random = np.random.default_rng([13, index])
        table = features(index, rows).select(FEATURES)
        table = table.append_column("store", [random.integers(0, 10_000, rows)])
        table = table.append_column("sensor", [random.integers(0, 100_000, rows)])
        # Every user occurs, and the order is scrambled.
        numbers = (index * rows + np.arange(rows)) * 2_654_435_761 % users
        names = np.char.add("user-", np.char.zfill(numbers.astype(str), 9))
        _write(table.append_column("user", [names]), root / f"part-{index:02d}.parquet")


def stores(root: Path, files: int = 8, rows: int = MILLION) -> None:
    """Three features beside 10,000 stores."""
    for index in range(files):
        store = np.random.default_rng([13, index]).integers(0, 10_000, rows)
        table = features(index, rows).select(FEATURES[:3]).append_column("store", [store])
        _write(table, root / f"part-{index}.parquet")


def clicks(root: Path, files: int = 4, rows: int = MILLION) -> None:
    """A label, counts with gaps, and tokens of ten to a million values that follow Zipf's law."""
    for index in range(files):
        random = np.random.default_rng([17, index])
        columns = {"clicked": (random.random(rows) < 0.25).astype(np.int8)}
        for number, name in enumerate(COUNTS):
            counts = random.lognormal(number / 3, 1.5, rows).astype(np.int64)
            columns[name] = pa.array(counts, mask=random.random(rows) < (number + 1) / 30)
        for name, values in zip(TOKENS, np.geomspace(10, MILLION, len(TOKENS)), strict=True):
            shares = 1 / np.arange(1, round(values) + 1)
            ranks = random.choice(len(shares), rows, p=shares / shares.sum())
            scrambled = (ranks + len(shares)) * 2_654_435_761 % 2**32
            digits = scrambled.astype(">u4").tobytes().hex().encode()
            columns[name] = pa.array(np.frombuffer(digits, "S8")).cast(pa.string())
        _write(pa.table(columns), root / f"part-{index}.parquet")


def payments(root: Path, files: int = 20, hot_share: float = 0, *, is_ordered: bool = True) -> None:
    """Payments by 200,000 customers, 8 million in 360 days. One customer makes `hot_share` of them.

    No two have the same time. If the log is not ordered, each file has rows from all of its days.
    """
    rows, start = 400_000, np.datetime64("2024-01-01", "us")
    gap = 18 * 86_400 * MILLION // rows
    turns = np.arange(files * rows)
    if not is_ordered:
        np.random.default_rng(29).shuffle(turns)
    for index, own in enumerate(turns.reshape(files, rows)):
        random = np.random.default_rng([29, index])
        columns = {
            "time": start + (own * gap + random.integers(0, gap, rows)),
            "customer": random.integers(0, 200_000, rows) * (random.random(rows) >= hot_share),
            "amount": random.lognormal(3, 1, rows).round(2),
        }
        _write(pa.table(columns), root / f"part-{index:03d}.parquet")


def visits(root: Path, files: int = 4, rows: int = MILLION // 4) -> None:
    """Three features, one of 400,000 users, and a label that depends on the user."""
    for index in range(files):
        random = np.random.default_rng([19, index])
        users = (400_000 * random.random(rows) ** 4).astype(np.int64)
        table = features(index, rows).select(FEATURES[:3])
        table = table.append_column("user", [np.char.add("user-", users.astype(str))])
        bought = random.random(rows) < np.where(users % 2, 0.9, 0.1)
        _write(table.append_column("bought", [bought]), root / f"part-{index}.parquet")


if __name__ == "__main__":
    lake(Path(sys.argv[1]), *map(int, sys.argv[2:]))
