"""Filters that are not a fixed function of the row: the clock, chance and Python."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.io import filter as clock
from streamscale.io.filter import Where
from tests.support import PASS_THROUGH, param, put, quietly

START = datetime(2024, 1, 1)
ROWS = pl.DataFrame({"t": [START + timedelta(days=n) for n in range(10)], "x": np.arange(10.0)})
LIMIT = [0]


def is_early(x):
    return x < LIMIT[0]


@pytest.fixture
def set_day(monkeypatch):
    """Polars reads the system's clock, so a literal stands in for what it would read."""

    def sql_expr(text):
        if text not in ("now()", "current_date"):
            return real(text)
        now = START + timedelta(days=LIMIT[0])
        return pl.lit(now if text == "now()" else now.date())

    real = pl.sql_expr
    monkeypatch.setattr(pl, "sql_expr", sql_expr)
    return lambda day: LIMIT.__setitem__(0, day)


PYTHON = pl.col("x").map_batches(is_early, pl.Boolean, is_elementwise=True)
FILTERS = pytest.mark.parametrize("where", ["t < now()", "t::date < CURRENT_DATE", PYTHON], ids=str)


@pytest.mark.parametrize(
    "reading",
    ["now()", "NOW ( )", "current_timestamp", "localtimestamp()", "current_time", "current_date"],
)
def test_a_job_reads_the_clock_once(reading):
    where = Where(f"t < {reading}")
    assert where.reads_clock and where.expression().meta.eq(where.expression())
    types = (pl.select(pl.sql_expr(text)).dtypes for text in (reading, clock.pinned(reading)))
    assert next(types) == next(types)


def test_the_real_clock_is_read():
    times = [datetime.now() + timedelta(days=days) for days in (-9, -3, 3)]
    where = Where("t < now() AND t > current_date - INTERVAL '6 days'")
    assert where.mask(pl.DataFrame({"t": times})).to_list() == [False, True, False]


def test_text_and_names_are_not_the_clock():
    assert Where(
        """a = 'it''s now()' AND "current_date" > now AND my_localtime -- now()"""
    ).is_steady


@FILTERS
def test_resume_and_the_cache_follow_the_filter(tmp_path, set_day, where):
    path = put(tmp_path / "a.parquet", ROWS)
    for day in (3, 7, 5):
        set_day(day)
        PASS_THROUGH.write(path, tmp_path / "out", where=where, mode="resume")
        assert pl.read_parquet(tmp_path / "out").equals(ROWS[:day])
        scaler = quietly(ss.fit, path, ss.Standard("x"), where=where, cache=tmp_path / "cache")
        assert param(scaler, "center") == (day - 1) / 2


def test_resume_skips_the_partitions_whose_keys_settle_the_filter(tmp_path, set_day):
    for day in range(1, 6):
        put(tmp_path / f"lake/day={date(2024, 1, day)}/a.parquet", {"x": [day]})
    options = {"where": "day < current_date", "mode": "resume"}
    for day, counts in ((2, (2, 0)), (3, (1, 2))):
        set_day(day)
        written = PASS_THROUGH.write(tmp_path / "lake", tmp_path / "out", **options)
        assert (written.files, written.skipped) == counts


@FILTERS
def test_update_checks_the_files_that_it_took_in_part(tmp_path, set_day, where):
    set_day(3)
    scaler = ss.fit(put(tmp_path / "a.parquet", ROWS), ss.Standard("x"), where=where)
    put(tmp_path / "b.parquet", ROWS[:1])
    assert param(scaler.update(tmp_path, where=where), "center") == 3 / 4
    set_day(7)
    with pytest.raises(ss.DataError, match="may keep other rows now"):
        scaler.update(tmp_path, where=where)


def half_at_random():
    random = np.random.default_rng(0)

    def half(x):
        return pl.Series(random.permutation(len(x)) < len(x) // 2)

    return pl.col("x").map_batches(half, pl.Boolean, is_elementwise=True)


def test_a_random_filter_serves_one_pass_but_not_two(tmp_path):
    path = put(tmp_path / "a.parquet", {"x": np.arange(100.0)})
    assert ss.fit(path, ss.Standard("x"), where=half_at_random()).rows == 50
    with pytest.raises(ss.SourceError, match="same rows each time"):
        ss.fit(path, [ss.Clip("x"), ss.Standard("x")], where=half_at_random())
    with pytest.raises(ss.UsageError, match="is random"):
        ss.fit(path, ss.Standard("x"), where="random() < 0.5")


def test_shards_refuse_a_filter_on_which_they_would_disagree():
    with pytest.raises(ss.UsageError, match="reads the clock"):
        PASS_THROUGH.batches(ROWS, 2, where="t < now()", shard=(0, 2))
    with pytest.raises(ss.SourceError, match="same rows each time"):
        list(PASS_THROUGH.batches(ROWS, 2, where=half_at_random(), shard=(0, 2)))
    assert sum(map(len, PASS_THROUGH.batches(ROWS, 2, where="t < now()", shard=(0, 1)))) == 10


def test_draws_within_a_list_are_not_steady():
    values = pl.col("v").list
    drawn = values.sample(1), values.eval(pl.element().shuffle())
    assert not any(Where(lists.list.first() > 0).is_steady for lists in drawn)
    assert Where((values.first() > 0) & (pl.col("Sample") == "Random")).is_steady
