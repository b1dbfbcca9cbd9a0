"""With the shipped settings, a shuffle of sorted rows is as good as NumPy's full shuffle."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import SGDClassifier

import streamscale as ss
from streamscale.feed import count_of_windows
from streamscale.feed.shards import Shard, share_of_pieces
from streamscale.feed.shuffle import RandomStream
from tests.support import PASS_THROUGH, put

ROWS, GROUP, BATCH, CLASSES = 4_000_000, 100_000, 1024, 40
NUMBERS = pl.DataFrame({"id": np.arange(ROWS)})
FULL = np.random.default_rng(0).permutation(ROWS)


def order(source, **options):
    batches = PASS_THROUGH.batches(source, 1 << 16, shuffle=True, seed=0, **options)
    return pl.concat(batches)["id"].to_numpy()


def in_batches(rows):
    return rows[: len(rows) // BATCH * BATCH].reshape(-1, BATCH)


def classes_in_each_batch(rows, classes):
    labels = np.sort(in_batches(rows) * classes // ROWS)
    return 1 + np.count_nonzero(np.diff(labels), axis=1)


def check_mixed(rows):
    """`rows` are all the row numbers, or a shard of them, and labels are sorted by them."""
    full = FULL[: len(rows)]
    assert classes_in_each_batch(rows, CLASSES).min() == CLASSES
    many = classes_in_each_batch(full, 1000).mean()
    assert classes_in_each_batch(rows, 1000).mean() == pytest.approx(many, rel=0.01)
    positives = (in_batches(rows) >= 0.98 * ROWS).sum(axis=1)
    assert positives.min() > 0
    assert positives.var() == pytest.approx(BATCH * 0.02 * 0.98, rel=0.2)
    has_rare = (in_batches(rows) < ROWS // 1000).any(axis=1)
    assert has_rare.mean() == pytest.approx(1 - 0.999**BATCH, abs=0.06)
    for distance in (1, 2, 50, GROUP):
        pairs = [(np.diff(np.sort(in_batches(x))) == 1).sum() for x in (_by(rows, distance), full)]
        assert abs(pairs[0] - pairs[1]) < 6 * np.sqrt(pairs[1])


def _by(rows, distance):
    """Numbers the rows anew, so that those at this distance become neighbours."""
    return rows % distance * (ROWS // distance) + rows // distance


def files(path):
    for number, part in enumerate(NUMBERS.iter_slices(10 * GROUP)):
        put(path / f"{number}.parquet", part, row_group_size=GROUP)
    return path


def csv(path):
    NUMBERS.write_csv(path / "a.csv")
    return path


SOURCES = {
    "row groups": files,
    "one row group": lambda path: put(path / "a.parquet", NUMBERS, row_group_size=ROWS),
    "CSV": csv,
    "frame": lambda _: NUMBERS,
    "lazy": lambda _: NUMBERS.lazy(),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_sorted_rows_are_fully_mixed_with_and_without_shards(kind, tmp_path):
    source = SOURCES[kind](tmp_path)
    shards = [order(source, shard=(index, 4)) for index in range(4)]
    for parts in ([order(source)], shards):
        assert (np.bincount(np.concatenate(parts), minlength=ROWS) == 1).all()
        for rows in parts:
            check_mixed(rows)


def test_a_source_far_larger_than_the_buffer_has_the_same_order(tmp_path):
    source = files(tmp_path)
    np.testing.assert_array_equal(order(source, buffer_rows=10_000), order(source))


def test_forty_sorted_classes_train_as_after_a_full_shuffle(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(ROWS) // GROUP
    points = random.standard_normal((ROWS, 10), "f4") + random.normal(size=(CLASSES, 10))[labels]
    frame = pl.DataFrame(points.astype("f4")).with_columns(y=labels)
    path = put(tmp_path / "a.parquet", frame, row_group_size=GROUP, use_dictionary=False)
    scaler = ss.fit(frame, ss.Standard(*frame.columns[:-1]))
    held_out = FULL[-20_000:]

    def score(batches):
        """Only the first few are used, since fitting 40 models to each takes long."""
        model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.01, random_state=0)
        for features, targets in batches[:30]:
            model.partial_fit(features, targets, classes=range(CLASSES))
        return model.score(scaler.to_matrix(frame[held_out]), labels[held_out])

    ours = list(scaler.batches(path, BATCH, shuffle=True, seed=0, format="numpy", label="y"))
    assert {len(np.unique(targets)) for _, targets in ours[:-1]} == {CLASSES}
    full = [(scaler.to_matrix(frame[rows]), labels[rows]) for rows in in_batches(FULL)[:30]]
    assert score(ours) > score(full) - 0.02 > 0.4


@pytest.mark.parametrize(
    ("sizes", "windows"),
    [
        ([GROUP] * 600, 1),  # 7.7 GB.
        ([GROUP] * 10_000, 15),  # 128 GB, of which each window has 8.6 at most.
        ([10 * GROUP] * 1000, 3),  # The same, but fewer pieces would not mix well.
        ([10**9, *[GROUP] * 10_000], 1),
    ],
)
def test_only_a_vast_source_of_many_pieces_is_mixed_in_windows(sizes, windows):
    assert count_of_windows(sizes, cells=16) == windows


@pytest.mark.parametrize(
    "counts", [[GROUP] * 40, [GROUP] * 700, [GROUP] * 5000, [10**9, *[GROUP] * 2000]], ids=len
)
def test_a_shard_has_a_fair_part_of_each_class_and_reads_few_pieces(counts):
    ends, taken = np.cumsum(counts), np.zeros(len(counts), int)
    for index in range(8):
        share = share_of_pieces(range(len(counts)), counts, Shard(index, 8, False), RandomStream(0))
        places, rows = np.array([(own.piece, own.rows) for own in share]).T
        taken[places] += rows
        classes = (ends[places] - 1) * CLASSES // ends[-1]
        whole = np.bincount((ends - 1) * CLASSES // ends[-1], counts)
        np.testing.assert_allclose(np.bincount(classes, rows, CLASSES), whole / 8, rtol=0.3)
        assert len(share) <= max(len(counts) / 8 + 10, 512)
    assert taken.tolist() == counts
