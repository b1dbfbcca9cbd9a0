"""Shards of a LazyFrame hold each row once, although Polars leaves some orders open."""

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.feed.shards import in_fixed_order
from tests.support import PASS_THROUGH, put

ROWS = pl.DataFrame({"id": np.arange(60_000)}).with_columns(k=pl.col("id") % 7)
NAMES = pl.LazyFrame({"k": [1, 2, 3, 3, 4], "name": list("abcde")})

SETTLED = {
    "filter": lambda x: x.filter(pl.col("k") > 2),
    "function": lambda x: x.map_batches(lambda frame: frame, streamable=True),
    "sort with ties": lambda x: x.sort("k", descending=True),
    "stable sort": lambda x: x.sort("k", maintain_order=True).select("id").head(9000),
    "group_by": lambda x: x.group_by(pl.col("id") // 3).agg("k", mean=pl.col("k").mean()),
    "unique": lambda x: x.unique().filter(pl.col("k") > 2),
    "sorted join": lambda x: x.join(NAMES, on="k").sort("k").with_columns(z=None),
    "ordered join": lambda x: x.join(NAMES, on="k", maintain_order="left_right"),
    "semi join": lambda x: x.join(NAMES.unique(), on="k", how="semi", maintain_order="left"),
    "asof join": lambda x: x.join_asof(NAMES, left_on="id", right_on="k"),
}
REFUSED = {
    "join": lambda x: x.join(NAMES, on="k"),
    "join of groups": lambda x: x.unique().join(NAMES, on="k", maintain_order="left_right"),
    "union": lambda x: pl.union([x, x]),
    "head of groups": lambda x: x.group_by("id").len().head(100),
    "head of unique": lambda x: x.unique().head(100),
    "top_k": lambda x: x.top_k(100, by="k"),
    "list": lambda x: [x, x.join(NAMES, on="k").drop("name")],
    "generator": lambda x: (x.join(NAMES, on="k") for _ in range(2)),
}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    for number, rows in enumerate(ROWS.iter_slices(10_000)):
        put(folder / f"{number}.parquet", rows, row_group_size=1000)
    return pl.scan_parquet(folder)


def shards(source, **options):
    each = (PASS_THROUGH.batches(source, 4096, shard=(n, 3), seed=0, **options) for n in range(3))
    return pl.concat(batch for shard in each for batch in shard)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("query", SETTLED)
def test_shards_hold_each_row_once(query, shuffle, scan):
    frame = SETTLED[query](scan)
    assert shards(frame, shuffle=shuffle).sort(pl.all()).equals(frame.collect().sort(pl.all()))


@pytest.mark.parametrize("query", REFUSED)
def test_an_order_that_cannot_be_settled_is_refused(query, scan):
    with pytest.raises(ss.UsageError, match="maintain_order"):
        shards(REFUSED[query](scan), shuffle=True)
    assert len(next(PASS_THROUGH.batches(REFUSED[query](scan), 10, shard=(0, 1)))) == 10


def test_a_sort_keeps_its_order_and_a_fixed_order_is_left_alone(scan):
    ordered = in_fixed_order(scan.sort("k", descending=True), is_shuffled=False)
    assert ordered.collect().equals(ROWS.sort("k", "id", descending=[True, False]))
    plain = scan.filter(pl.col("k") > 2)
    assert in_fixed_order(plain, is_shuffled=False) is plain


def test_ties_in_a_column_that_is_gone_need_a_shuffle_or_a_stable_sort(scan):
    frame = scan.sort("k").select("id")
    assert shards(frame, shuffle=True).sort("id").equals(ROWS.select("id"))
    with pytest.raises(ss.UsageError, match="maintain_order"):
        shards(frame)
