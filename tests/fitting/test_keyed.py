"""Parameters for each group, and for lists and arrays."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.base import arrays
from streamscale.fitting.scan import ColumnGroupReader
from streamscale.stats import tdigest
from tests.support import fit, lake_of, rank_errors, set_tuning

X = pl.col("x")
ORACLES = {
    ss.Standard: (X - X.mean()) / X.std(ddof=0),
    ss.Robust: (X - X.median()) / (X.quantile(0.75, "linear") - X.quantile(0.25, "linear")),
    ss.MaxAbs: X / X.abs().max(),
    ss.MinMax: (X - X.min()) / (X.max() - X.min()),
}


def stores(rows=6000):
    random = np.random.default_rng(0)
    store = np.sort(random.integers(0, 40, rows))
    frame = pl.DataFrame(
        {
            "store": store,
            "far": store * 10**15,
            "zone": random.choice(["n", "s"], rows),
            "x": random.normal(store, 1 + store),
        }
    )
    return frame.with_columns(
        pl.col("store").replace(7, None),
        pl.col("zone").replace("s", None),
        pl.when(pl.int_range(rows) % 11 > 0).then("x").alias("x"),
    )


@pytest.mark.parametrize("step", ORACLES)
@pytest.mark.parametrize("by", ["store", "far", "zone", ["zone", "store"]], ids=str)
def test_groups_agree_with_polars_in_memory(step, by, tmp_path, monkeypatch):
    set_tuning(monkeypatch, piece_rows=500, bulk_rows=1000)
    frame = stores()
    fit(lake_of(tmp_path / "lake", frame, 7), step("x", by=by)).save(tmp_path / "saved")
    scaler, shuffled = ss.load(tmp_path / "saved"), frame.sample(fraction=1, shuffle=True, seed=0)
    result = scaler.transform(shuffled.lazy()).collect()
    assert_frame_equal(result, shuffled.with_columns(ORACLES[step].over(by)), rel_tol=1e-9)
    assert_frame_equal(scaler.inverse_transform(result), shuffled, rel_tol=1e-9)
    assert scaler.params.select(by).sort(by).equals(frame.select(by).unique().sort(by))
    assert scaler.params["count"].sum() == frame["x"].count()


@pytest.mark.parametrize("limit", [10_000, 200])
def test_pooled_batches_give_the_quantiles_of_one_long_batch(limit, tmp_path, monkeypatch):
    """Groups come and go, have gaps and ties, and are sorted in many blocks."""
    set_tuning(monkeypatch, bulk_rows=20_000)
    monkeypatch.setattr(arrays, "_BLOCK", 2000)
    monkeypatch.setattr(tdigest, "_SHARED_BY_SLOTS", 40 * limit)
    frame = stores(30_000).with_columns(
        x=pl.when(pl.col("store") % 3 == 0).then(X.round()).when(pl.col("store") != 5).then(X)
    )
    step = ss.Robust("x", by="store")
    pooled = fit(lake_of(tmp_path, frame, 3), step).params.drop("^overall_.*$")
    set_tuning(monkeypatch, bulk_rows=1 << 22)
    whole = fit(frame, step).params.drop("^overall_.*$")
    is_own = pl.col("count") > 0
    assert_frame_equal(pooled.filter(is_own), whole.filter(is_own), check_exact=True)
    joined = frame.drop_nulls("x").join(pooled, on="store", nulls_equal=True)
    too_high = (pl.col("center") > X).mean() - 0.5
    too_low = 0.5 - (pl.col("center") >= X).mean()
    excess = pl.max_horizontal(too_high, too_low) - pl.col("rank_error").first() - 1 / pl.len()
    assert joined.group_by("store").agg(excess=excess)["excess"].max() <= 0


def test_unseen_and_small_groups_get_the_overall_parameters():
    frame = pl.DataFrame({"g": ["a", "a", "b", None, None], "x": [1, 2, 10, 4, 5]})
    scaler = ss.fit(frame, ss.MaxAbs("x", by="g"))
    assert scaler.transform(pl.DataFrame({"g": ["a", "b", None, "new"], "x": [2] * 4}))[
        "x"
    ].to_list() == [1, 0.2, 0.4, 0.2]
    assert scaler.params.select("g", "scale", "overall_scale").rows() == [
        (None, 5, 10),
        ("a", 2, 10),
        ("b", 10, 10),
    ]
    assert scaler.select("x").input_columns == ["g", "x"]
    assert (
        ss.fit(frame, ss.MaxAbs("x", by="g", min_group_size=3)).params["scale"].to_list()
        == [10] * 3
    )


def test_impute_before_groups_is_free():
    frame = stores()
    scaler = ss.fit(frame, [ss.Impute("x", strategy="mean"), ss.Robust("x", by="store")])
    assert scaler.passes == 1
    assert_frame_equal(
        scaler.transform(frame),
        frame.with_columns(X.fill_null(X.mean())).with_columns(ORACLES[ss.Robust].over("store")),
        rel_tol=1e-9,
    )


def test_many_groups_use_small_digests_that_keep_their_bound(monkeypatch):
    monkeypatch.setattr(tdigest, "_SHARED_BY_SLOTS", 1)
    random = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"g": np.repeat([0, 1, 2], [200, 3000, 50_000]), "x": random.lognormal(size=53_200)}
    )
    for group, center, bound in (
        fit(frame, ss.Robust("x", by="g")).params.select("g", "center", "rank_error").rows()
    ):
        error = rank_errors(frame.filter(g=group)["x"].to_numpy(), center, 0.5)
        assert error <= min(bound, 5e-3) and (bound == 0) == (group == 0)


def test_too_many_groups_are_refused(monkeypatch):
    monkeypatch.setattr("streamscale.stats.statistic.MOST_GROUPS", 30)
    with pytest.raises(ss.DataError, match="more than 30 groups of 'store'"):
        ss.fit(stores(), ss.Standard("x", by="store"))


@pytest.mark.parametrize(
    "dtype", [pl.List(pl.Int16), pl.List(pl.Float32), pl.Array(pl.Float64, 2)], ids=str
)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0.125, 0.5], None, [None, 1], [0.25, 0]]),
        ({"per_element": True}, [[0.5, 0.5], None, [None, 1], [1, 0]]),
        ({"by": "g"}, [[0.25, 1], None, [None, 1], [0.25, 0]]),
    ],
    ids=str,
)
def test_lists_keep_their_nulls_and_their_container(dtype, options, expected, tmp_path):
    if isinstance(dtype, pl.Array) and pa.__version__.startswith("25."):
        pytest.skip("This PyArrow cannot read a null array from Parquet.")
    rows = [[1, 4], None, [None, 8], [2, 0]] + [[]] * isinstance(dtype, pl.List)
    frame = pl.DataFrame({"v": pl.Series(rows, dtype=dtype), "g": [0, 0, 1, 1, 1][: len(rows)]})
    lake = lake_of(tmp_path / "lake", frame, 2)
    ss.fit(lake, ss.MaxAbs("v", **options)).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    scaler.write(lake, tmp_path / "out")
    for result in (scaler.transform(frame), pl.read_parquet(tmp_path / "out").drop("day")):
        assert result["v"].to_list() == expected + rows[4:]
        assert result["v"].dtype.base_type() == dtype.base_type()
        assert result["v"].dtype.inner == (pl.Float32 if dtype.inner == pl.Float32 else pl.Float64)
        assert scaler.inverse_transform(result)["v"].to_list() == rows
    assert [scaler.transform_row(row)["v"] for row in frame.to_dicts()] == expected + rows[4:]


def test_embeddings_agree_with_numpy():
    matrix = np.random.default_rng(0).normal(np.arange(16), np.arange(1, 17), (500, 16))
    frame = pl.DataFrame({"v": matrix, "label": 1})
    scaler = ss.fit(frame, ss.Standard(per_element=True))
    np.testing.assert_allclose(
        scaler.transform(frame)["v"].to_numpy(),
        (matrix - matrix.mean(0)) / matrix.std(0),
        atol=1e-12,
    )
    assert scaler.params["element"].to_list() == list(range(16))


def test_per_element_needs_one_length(monkeypatch):
    ragged, step = (
        pl.DataFrame({"v": [[1, 2]] * 300 + [[1, 2, 3]] * 300}),
        ss.MaxAbs("v", per_element=True),
    )
    with pytest.raises(ss.DataError, match="lists of 2 and of 3"):
        ss.fit(ragged, step)
    with pytest.raises(ss.DataError, match="lists of 2 and of 3"):
        ss.fit(ragged[:9], step).transform(ragged[300:])
    with pytest.raises(ss.DataError, match="lists of 2 and of 3"):
        ss.fit(ragged[:9], step).update(ragged[300:])


def test_a_strip_leaves_room_for_its_key_so_that_files_are_read_whole(tmp_path, monkeypatch):
    set_tuning(monkeypatch, piece_cells=5300)
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(2000, 10)))
    keyed = frame.with_columns(store=pl.int_range(2000) % 3)
    lengths, summarise = [], ColumnGroupReader.__call__

    def spy(self, batch, *rest):
        lengths.append(len(batch))
        return summarise(self, batch, *rest)

    monkeypatch.setattr(ColumnGroupReader, "__call__", spy)
    fit(lake_of(tmp_path, keyed, 2), ss.Standard(frame.columns, by="store"))
    assert set(lengths) == {1000}


def test_a_write_names_a_file_whose_groups_are_mostly_unseen(lake, tmp_path):
    scaler = ss.fit(lake, ss.Standard("x", "n", by="day"), where="day < 3")
    scaler.write(lake, tmp_path / "known", where="day < 3")
    with pytest.warns(ss.StreamscaleWarning, match="Most rows of day=03/part.parquet.*'day'") as w:
        scaler.write(lake, tmp_path / "lake and more")
    assert len(w) == 1
    with pytest.warns(ss.StreamscaleWarning, match="Most rows of the data.*'day'"):
        scaler.write(pl.read_parquet(lake).filter(day=3), tmp_path / "frame")
