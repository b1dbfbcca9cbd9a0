"""A wide pass with folds reads a few keys at a time, and finds what one read would."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.fitting.scan import Gathering
from tests.support import fit, put, set_tuning

KEYS = [f"k{number}" for number in range(9)]


@pytest.fixture
def rows():
    random, size = np.random.default_rng(0), 3_000
    keys = {name: random.integers(4 + 9 * n, size=size) for n, name in enumerate(KEYS)}
    others = {"y": random.normal(size=size), "w": random.integers(3, size=size)}
    frame = pl.DataFrame(keys | others).with_columns(pl.col(KEYS).replace(2, None))
    return frame.with_columns(pl.col(KEYS[::2]).cast(pl.String) + "x", kind=pl.col("k0") % 3)


@pytest.fixture
def parted(rows, tmp_path, monkeypatch):
    """The rows in five files, and a list of the pieces that have been read in parts."""
    set_tuning(monkeypatch, piece_cells=5_000, piece_rows=1_200, small_file_rows=100)
    for number, some in enumerate(rows.iter_slices(700)):
        put(tmp_path / "lake" / f"{number}.parquet", some, row_group_size=250)
    pieces, by_parts = [], Gathering._by_parts

    def noted(job, piece, group):
        pieces.append(piece)
        return by_parts(job, piece, group)

    monkeypatch.setattr(Gathering, "_by_parts", noted)
    return tmp_path / "lake", pieces


@pytest.mark.parametrize("options", [{}, {"where": "k1 > 3"}, {"weight": "w"}])
@pytest.mark.parametrize(
    "steps",
    [
        [ss.Target(KEYS, target="y")],
        [ss.Target(KEYS, target="kind", target_type="multiclass")],
        [ss.Hash(KEYS[0], n_buckets=3), ss.Target(KEYS, target="y"), ss.Standard(KEYS)],
        [ss.Target(KEYS[:7], target="y"), ss.Target(KEYS[7:], target="y", fold_by="k5", folds=3)],
    ],
)
def test_parts_give_the_fit_of_the_same_rows_in_memory(rows, parted, steps, options):
    lake, pieces = parted
    expected = fit(rows, steps, **options)
    assert not pieces
    one, three = (fit(lake, steps, threads=threads, **options) for threads in (1, 3))
    assert pieces
    assert one.rows == expected.rows
    for training in (False, True):
        made = one.transform(rows, training=training)
        assert_frame_equal(made, expected.transform(rows, training=training), rel_tol=1e-9)
        assert_frame_equal(made, three.transform(rows, training=training), check_exact=True)
