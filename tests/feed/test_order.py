"""Shuffles and shards: every row comes once, well mixed, in an order that can be repeated."""

from collections import Counter
from itertools import islice

import dask.dataframe as dd
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import SGDClassifier

import streamscale as ss
from streamscale.feed.shuffle import RandomStream
from streamscale.io.parquet.read import Parquet
from streamscale.io.projection import Projection
from tests.fitted import EXPECTED, FRAME, SCALER, SOURCES
from tests.iceberg_tables import sqlite_catalog, table_of
from tests.support import PASS_THROUGH, lake_of, put, sample, set_tuning


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    """So that a few thousand rows make several windows, spill, and are dealt twice."""
    set_tuning(monkeypatch, dealt_cells=1800, piles=4, csv_block_bytes=1 << 13)
    set_tuning(monkeypatch, window_cells=10_000, mixed_pieces=8, shared_rows=100)


def ids(source, size=50, **options):
    batches = PASS_THROUGH.batches(source, size, **options)
    return [number for batch in batches for number in batch["id"]]


def delta(path):
    FRAME.write_delta(path, delta_write_options={"partition_by": ["city"]})
    return path


def iceberg(path):
    with sqlite_catalog(path) as catalog:
        return table_of(catalog, *FRAME.iter_slices(700))


KINDS = SOURCES | {
    "frame": lambda _: FRAME,
    "dask": lambda _: dd.from_pandas(FRAME.to_pandas(), npartitions=7),
    "many files": lambda path: lake_of(path, FRAME, 40),
    "one row group": lambda path: put(path / "a.parquet", FRAME),
    "Delta": delta,
    "Iceberg": iceberg,
}
ONE_SHOT = {"reader", "C stream", "generator of batches"}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_shards_of_every_source_are_equal_and_hold_each_row_once(kind, shuffle, tmp_path):
    source, columns = KINDS[kind](tmp_path), ["id", "x", "city"]
    where = (pl.col("id") > 1500) | (pl.col("id") % 7 == 0)
    options = {"where": where, "columns": columns, "shuffle": shuffle, "seed": 1}

    def batches(**more):
        fresh = KINDS[kind](tmp_path) if kind in ONE_SHOT else source
        return list(SCALER.batches(fresh, 32, buffer_rows=300, **options, **more))

    expected = pl.concat(SCALER.batches(FRAME, len(FRAME), columns=columns)).filter(where)
    assert expected.equals(EXPECTED.filter(where).select(expected.columns))
    shards = [batches(shard=(index, 3)) for index in range(3)]
    for parts in ([batches()], shards):
        assert {len(batch) for part in parts for batch in part[:-1]} == {32}
        whole = pl.concat(batch for part in parts for batch in part)
        assert whole.select(expected.columns).sort("id").equals(expected)
        assert not (shuffle and whole["id"].is_sorted())
    assert np.ptp([sum(map(len, shard)) for shard in shards]) <= 1
    even = [batches(shard=(index, 3), drop_last=True) for index in range(3)]
    assert [list(map(len, shard)) for shard in even] == [[32] * (len(expected) // 96)] * 3
    assert pl.concat(batch for shard in even for batch in shard)["id"].is_unique().all()


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_is_shared_exactly(seed, tmp_path):
    random = np.random.default_rng(seed)
    frame, count, size = sample(int(random.choice([3, 200, 1500]))), *random.integers(1, 9, 2)
    cuts = np.sort(random.integers(0, len(frame), random.integers(0, 30)))
    for day, rows in enumerate(np.split(np.arange(len(frame)), cuts)):
        path = tmp_path / f"day={day:02d}" / "a.parquet"
        put(path, frame[rows], row_group_size=random.integers(20, 500))
    where = [None, "n > 4", "day % 2 = 0", "day = 0 OR n > 4"][seed % 4]
    kept = pl.scan_parquet(tmp_path).filter(pl.sql_expr(where or "true")).collect()["id"].to_list()
    options = {"where": where, "seed": seed, "buffer_rows": random.integers(1, 2000)}

    def shards(**more):
        return [ids(tmp_path, size, shard=(n, count), **options, **more) for n in range(count)]

    assert np.concatenate(shards()).tolist() == kept
    assert sorted(np.concatenate(shards(shuffle=True))) == kept
    lengths = set(map(len, shards(shuffle=True, drop_last=True)))
    assert lengths == {len(kept) // (count * size) * size}


def test_the_order_depends_on_seed_and_epoch_alone(tmp_path):
    lake, options = lake_of(tmp_path, FRAME, 40), {"shuffle": True, "buffer_rows": 300}
    first = ids(lake, seed=5, threads=1, **options)
    assert all(ids(lake, 7 * n, seed=5, threads=n, **options) == first for n in (2, 7))
    pairs = SCALER.batches(lake, 64, seed=5, format="numpy", label="id", **options)
    assert np.concatenate([labels for _, labels in pairs]).tolist() == first
    others = [{"seed": 5, "epoch": 1}, {"seed": 6}, {}, {}]
    orders = np.array([first, *(ids(lake, **other, **options) for other in others)])
    assert all((orders[n] == orders[:n]).mean() < 0.02 for n in range(1, 5))


def test_the_order_is_the_same_on_every_machine():
    rows = pl.DataFrame({"id": range(1000)})
    order = ids(rows, shuffle=True, seed=0, shard=(1, 2), buffer_rows=200)
    assert order[:6] == [915, 960, 143, 805, 916, 339]
    assert RandomStream(0).permutation(100_000)[:3].tolist() == [2115, 32594, 70352]


def test_a_shard_has_other_rows_each_epoch_from_all_over_the_lake(tmp_path):
    lake = lake_of(tmp_path, FRAME, 40)
    shares = [set(ids(lake, shuffle=True, seed=0, epoch=n, shard=(0, 4))) for n in range(2)]
    assert len(shares[0] & shares[1]) < 0.7 * len(shares[0])
    assert all(len({number * 4 // len(FRAME) for number in share}) == 4 for share in shares)


def test_within_a_window_any_row_is_as_likely_in_any_place():
    rows = pl.DataFrame({"id": range(1200)})
    orders = np.array([ids(rows, 1200, shuffle=True, seed=seed) for seed in range(30)])
    places = np.broadcast_to(np.arange(1200), orders.shape)
    counts = np.histogram2d(orders.ravel(), places.ravel(), 10)[0]
    assert ((counts - 360) ** 2 / 360).sum() < 140  # Chi-squared, with 81 degrees of freedom.
    assert (np.abs(np.diff(orders)) == 1).mean() < 0.004


@pytest.mark.parametrize("layout", ["files", "one row group", "lazy"])
def test_data_sorted_by_label_trains_as_after_a_full_shuffle(layout, tmp_path, monkeypatch):
    set_tuning(monkeypatch, dealt_cells=8000, piles=64)
    random = np.random.default_rng(0)
    labels = np.sort(random.integers(0, 4, 40_000))
    points = random.normal(size=(len(labels), 4)) + 1.5 * np.eye(4)[labels]
    frame = pl.DataFrame(points, list("abcd")).with_columns(y=labels, id=np.arange(len(labels)))
    source = {
        "files": lambda: lake_of(tmp_path, frame, 40),
        "one row group": lambda: put(tmp_path / "a.parquet", frame),
        "lazy": frame.lazy,
    }[layout]()
    scaler, options = ss.fit(frame, ss.Standard(*"abcd")), {"seed": 0, "buffer_rows": 4000}
    matrix = scaler.transform(frame)[list("abcd")].to_numpy()

    def score(batches):
        model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.01, random_state=0)
        for features, targets in batches:
            model.partial_fit(features, targets, classes=range(4))
        return model.score(matrix, labels)

    def fed(shuffle):
        return scaler.batches(source, 500, shuffle=shuffle, format="numpy", label="y", **options)

    parts = np.split(random.permutation(len(labels)), 80)
    in_memory = score((matrix[part], labels[part]) for part in parts)
    assert score(fed(shuffle=True)) > in_memory - 0.01
    assert score(fed(shuffle=False)) < in_memory - 0.1
    files = np.reshape(ids(source, shuffle=True, **options), (-1, 250)) // 1000
    assert min(len(set(batch)) for batch in files) >= 8


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("where", [None, "day >= 4", "n > 1"])
def test_a_shard_reads_about_its_share(where, shuffle, tmp_path, monkeypatch):
    lake, read, reads = lake_of(tmp_path, sample(8000), 40), Parquet.read, Counter()

    def watched(self, entry, footer, groups, wanted, rows):
        reads.update(wanted.names)
        return read(self, entry, footer, groups, wanted, rows)

    monkeypatch.setattr(Parquet, "read", watched)
    set_tuning(monkeypatch, dealt_cells=10**6, whole_span_cells=0)  # Polars reads unwatched.
    set_tuning(monkeypatch, dealt_rows=200, mixed_pieces=4)
    ids(lake, where=where, shuffle=shuffle, seed=0, shard=(2, 7), threads=1)
    assert 5 <= reads["x"] == reads["id"] <= 8
    assert reads["n"] == reads["x"] + 40 * (where == "n > 1")


def test_columns_of_every_kind_come_back_from_the_disk(monkeypatch):
    set_tuning(monkeypatch, dealt_cells=100_000)
    numbers = np.arange(3000)
    text = pa.array([None if n % 9 == 0 else f"a rather long word, {n % 1500}" for n in numbers])
    columns = {
        "view": text.cast(pa.string_view()),
        "codes": text.dictionary_encode(),
        "enum": pl.Series(text).cast(pl.Enum(text.drop_null().unique().to_pylist())).to_arrow(),
        "nested": pa.StructArray.from_arrays([text.dictionary_encode()], ["word"]),
        "list": pa.ListArray.from_arrays(np.arange(3001), text),
        "flag": pa.array(numbers % 3 == 0),
        "nothing": pa.nulls(3000),
    }
    for name, column in columns.items():
        table = pa.table({"id": numbers, name: column})
        for form, join in ("arrow", pa.concat_tables), ("polars", pl.concat):
            plain = join(PASS_THROUGH.batches(table, 500, format=form))
            mixed = join(
                PASS_THROUGH.batches(table, 500, format=form, shuffle=True, seed=0, buffer_rows=1)
            )
            assert mixed.schema == plain.schema
            rows = sorted(pa.table(mixed).to_pylist(), key=lambda row: row["id"])
            assert rows == table.to_pylist()


def test_a_stream_with_no_end_is_mixed_a_buffer_at_a_time():
    endless = (pl.DataFrame({"id": range(n, n + 100)}) for n in range(0, 10**12, 100))
    batches = PASS_THROUGH.batches(endless, 640, shuffle=True, buffer_rows=640)
    for number, batch in enumerate(islice(batches, 3)):
        assert not batch["id"].is_sorted()
        assert sorted(batch["id"]) == list(range(640 * number, 640 * (number + 1)))


def test_a_small_buffer_does_not_cut_a_stream_into_crumbs(monkeypatch):
    lengths, transformed = [], Projection.transformed
    monkeypatch.setattr(
        Projection, "transformed", lambda self, x: lengths.append(len(x)) or transformed(self, x)
    )
    stream = pl.DataFrame({"id": range(3000)}).iter_slices(70)
    assert sorted(ids(stream, shuffle=True, buffer_rows=1000)) == list(range(3000))
    assert list(filter(None, lengths)) == [1000] * 3


def test_training_rows_keep_their_own_encodings(lake):
    scaler = ss.fit(lake, ss.Target("city", target="x"))
    options = {"columns": ["id", "city"], "training": True, "shuffle": True, "seed": 0}
    shards = [pl.concat(scaler.batches(lake, 64, shard=(n, 2), **options)) for n in range(2)]
    expected = scaler.transform(lake, training=True).collect().select(shards[0].columns)
    assert pl.concat(shards).sort("id").equals(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True, "shard": (0, 2)}, "needs a seed"),
        ({"shard": (2, 2)}, "index must be a whole number from 0 to 1"),
        ({"shard": (0, 0)}, "count of shards"),
        ({"shard": 3}, r"takes \(index, count\)"),
        ({"shuffle": "yes"}, "shuffle must be true or false"),
        ({"seed": -1}, "seed must"),
        ({"epoch": 0.5}, "epoch must"),
        ({"buffer_rows": 0}, "buffer_rows must"),
        ({"threads": 0}, "threads must"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, message):
    with pytest.raises(ss.UsageError, match=message):
        SCALER.batches(FRAME, 10, **options)
