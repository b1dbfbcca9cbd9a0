"""`update` and `merge`."""

import shutil

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.io.lake.lake import Lake
from tests.support import fit, param, put, quietly, rank_errors, sample

STEPS = [
    ss.Impute("x"),
    ss.Standard("x"),
    ss.Log("heavy"),
    ss.Robust("heavy", by="city"),
    ss.MinMax("n"),
    ss.OneHot("city"),
]


def assert_same_fit(one, other):
    assert one.rows == other.rows
    assert_frame_equal(one.params, other.params, rel_tol=1e-12)


def words(text):
    return pl.DataFrame(
        {"w": [None if letter == "_" else letter for letter in text]}, {"w": pl.String}
    )


def test_an_update_reads_only_new_files_wherever_the_lake_is(lake, tmp_path, monkeypatch):
    ss.fit(lake, STEPS).save(tmp_path / "saved")
    moved = lake.rename(tmp_path / "moved")
    put(
        moved / "day=07/part.parquet",
        sample(900, seed=1).with_columns(pl.when(pl.col("n") > 1).then("x")),
    )
    expected = ss.fit(moved, STEPS)
    put(moved / "day=08/part.parquet", big := sample(5000, seed=2))
    scaler = ss.load(tmp_path / "saved").update(moved)
    monkeypatch.setattr(Lake, "pieces", lambda *_: pytest.fail("Known files were read."))
    assert_same_fit(scaler.update(moved), expected.update(big))


def test_a_file_is_known_by_any_route(lake):
    scaler = ss.fit(lake / "day=01", STEPS).update(lake / "day=02/part.parquet").update(lake)
    assert_same_fit(scaler, ss.fit(lake, STEPS))
    (lake / "day=00/part.parquet").rename(lake / "day=00/renamed.parquet")
    assert scaler.update(lake).rows == scaler.update(f"{lake}/*/*.parquet").rows == 2000
    shutil.copytree(lake / "day=01", lake / "day=09")
    assert scaler.update(lake).rows == 2500


def test_a_changed_file_and_a_rewritten_one_are_refused(lake):
    scaler = ss.fit(lake, STEPS)
    put(lake / "day=01/part.parquet", sample(500, seed=3))
    with pytest.raises(ss.DataError, match=r"day=01/part\.parquet has changed"):
        scaler.update(lake)
    (lake / "day=01/part.parquet").rename(lake / "day=01/compacted.parquet")
    with pytest.raises(ss.DataError, match="count twice"):
        scaler.update(lake)


def test_a_delta_table_grows_but_may_not_be_rewritten(tmp_path):
    from deltalake import DeltaTable

    sample(50).write_delta(tmp_path)
    scaler = ss.fit(tmp_path, ss.Standard("x"))
    sample(20, seed=1).write_delta(tmp_path, mode="append")
    assert scaler.update(tmp_path).rows == 70
    DeltaTable(tmp_path).optimize.compact()
    with pytest.raises(ss.DataError, match="rewritten those rows"):
        scaler.update(tmp_path)


def test_filters_and_updates(lake):
    scaler = ss.fit(lake, STEPS, where="id < 1000")
    with pytest.raises(ss.UsageError, match="fitted with a filter"):
        scaler.update(lake)
    assert_same_fit(scaler.update(lake, where="day < 3"), ss.fit(lake, STEPS, where="id < 1500"))

    def some(last):
        return pl.col("n").is_in([*range(100, 200), 1, last, *range(200, 300)])

    partial = ss.fit(lake, STEPS, where=some(2))
    put(lake / "day=07/part.parquet", sample(seed=1))
    assert_same_fit(partial.update(lake, where=some(2)), ss.fit(lake, STEPS, where=some(2)))
    with pytest.raises(ss.DataError, match="another filter"):
        partial.update(lake, where=some(3))


def test_merge_agrees_with_one_fit_and_refuses_overlap(lake):
    early, late = (ss.fit(lake, STEPS, where=where) for where in ("day < 2", "day >= 2"))
    assert_same_fit(early.merge(late), ss.fit(lake, STEPS))
    assert early.merge(late).update(lake, where="true").rows == 2000
    with pytest.raises(ss.DataError, match=r"Both scalers took rows from 'day=01/part\.parquet'"):
        early.merge(ss.fit(lake / "day=01", STEPS))


def test_sites_may_name_their_files_alike(tmp_path):
    one, other = (
        ss.fit(put(tmp_path / f"{site}/part.parquet", sample(seed=site)), STEPS) for site in (0, 1)
    )
    assert one.merge(other).rows == 4000


@pytest.mark.parametrize(
    "steps",
    [ss.Robust("x"), ss.Standard("x", ddof=1), ss.Standard("x", "n"), ss.Auto("x")],
    ids=repr,
)
def test_merge_refuses_other_steps(steps):
    with pytest.raises(ss.UsageError, match="steps differ"):
        ss.fit(sample(), ss.Standard("x")).merge(ss.fit(sample(), steps))


@pytest.mark.parametrize(
    ("steps", "exact"), [([ss.Clip("x"), ss.Standard("x")], False), (ss.Robust("x"), True)]
)
def test_a_fit_of_several_passes_cannot_grow(steps, exact):
    scaler = ss.fit(sample(), steps, exact=exact)
    for grow in (lambda: scaler.update(sample()), lambda: scaler.merge(scaler)):
        with pytest.raises(ss.UsageError, match="cannot be updated or merged"):
            grow()


@pytest.mark.parametrize("how", ["update", "merge"])
@pytest.mark.parametrize(
    ("step", "old", "new", "expected"),
    [
        (ss.OneHot(), "mz_", "ab", "m z null a b"),
        (ss.OneHot(), "mz", "_a", "m z a null"),
        (ss.OneHot(drop="first"), "mz", "a", "z a"),
        (ss.OneHot(drop="if_binary"), "m", "a", "m a"),
        (ss.OneHot(min_frequency=2), "mmz", "zab", "m infrequent z"),
        (ss.OneHot(max_categories=4), "mz", "abbbcc", "m z b infrequent"),
        (ss.OneHot(max_categories=2), "mmz", "aaaaa", "m infrequent"),
    ],
)
def test_no_column_moves(how, step, old, new, expected):
    before = ss.fit(words(old), step)
    after = before.update(words(new)) if how == "update" else before.merge(ss.fit(words(new), step))
    assert after.output_columns == [f"w_{name}" for name in expected.split()]
    assert after.output_columns[: len(before.output_columns)] == before.output_columns
    assert (
        before.update(words(new), new_categories="ignore").output_columns == before.output_columns
    )


def test_no_code_moves():
    scaler = (
        ss.fit(words("mz"), ss.Ordinal(start=1))
        .update(words("ab"), new_categories="ignore")
        .update(words("c"))
    )
    assert scaler.categories("w") == list("mzabc")
    assert scaler.transform(words("mzabc"))["w"].to_list() == [1, 2, 3, 4, 5]
    widened = ss.fit(pl.DataFrame({"w": [5]}), ss.OneHot("w")).update(
        pl.DataFrame({"w": [5.0, 0.5]})
    )
    assert widened.output_columns == ["w_5", "w_0.5"]


@pytest.mark.parametrize("profiles", [(True, False), (False, True), (True, True)])
def test_a_profiled_fit_merges_with_a_plain_one(profiles, tmp_path):
    steps = [ss.MinMax("x"), ss.Robust("heavy"), ss.Ordinal("n", "city")]
    left, right = (ss.fit(sample(seed=n), steps, profile=p) for n, p in enumerate(profiles))
    left.merge(right).save(tmp_path / "saved")
    merged = ss.load(tmp_path / "saved").update(sample(seed=2))
    assert merged.rows == 6000 and not merged.drift(sample(seed=3))["drifted"].any()


def test_autos_choices_stay():
    wild = sample(seed=1).with_columns(pl.col("x").exp())
    first = fit(sample())
    assert param(fit(wild), "step", "x") != "standard"
    for grown in (quietly(first.update, wild), quietly(first.merge, fit(wild))):
        assert grown.params["step"].equals(first.params["step"])
        assert param(grown, "center", "x") == pytest.approx(pl.concat([sample(), wild])["x"].mean())


def test_a_thousand_updates_stay_accurate():
    random = np.random.default_rng(0)
    nights = random.normal(np.linspace(0, 1, 1001)[:, None], 1, (1001, 200))
    scaler = ss.fit(
        pl.DataFrame({"a": nights[0], "b": nights[0]}), [ss.Robust("a"), ss.Standard("b")]
    )
    for night in nights[1:]:
        scaler = scaler.update(pl.DataFrame({"a": night, "b": night}))
    error = rank_errors(nights.ravel(), param(scaler, "center", "a"), 0.5)
    assert error <= min(1e-3, param(scaler, "rank_error", "a"))
    assert param(scaler, "scale", "a") == pytest.approx(
        np.ptp(np.quantile(nights, [0.25, 0.75])), rel=2e-3
    )
    assert param(scaler, "scale", "b") == pytest.approx(nights.std(), rel=1e-12)
