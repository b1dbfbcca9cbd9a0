"""A source that wraps another keeps its ledger, its cache and its partition folders."""

import polars as pl
import pytest

import streamscale as ss
from streamscale.io import reading
from tests.support import fit, put, sample


class Wrapper:
    """Passes every member on, and is an instance of no class of ours."""

    def __init__(self, source):
        self.source = source

    def __getattr__(self, name):
        return getattr(self.source, name)

    def only(self, files):
        return Wrapper(self.source.only(files))

    def keeping_codes(self, columns, use):
        return Wrapper(self.source.keeping_codes(columns, use))


@pytest.fixture
def days(tmp_path, monkeypatch):
    opened = reading.open_source
    monkeypatch.setattr(reading, "open_source", lambda *a, **k: Wrapper(opened(*a, **k)))
    for day in (1, 2):
        put(tmp_path / f"days/day={day}/a.parquet", sample(100, seed=day).select("x"))
    return tmp_path / "days"


def test_an_update_and_a_cache_read_only_new_files(days, tmp_path):
    first = fit(days, ss.Standard("x"), cache=tmp_path / "cache")
    put(days / "day=3/a.parquet", sample(100, seed=3).select("x"))
    assert first.update(days).rows == 300
    again = fit(days, ss.Standard("x"), cache=tmp_path / "cache")
    assert (again.rows, again.files_read, again.files_reused) == (300, 1, 2)


def test_a_write_keeps_the_folders(days, tmp_path):
    fit(days, ss.Standard("x")).write(days, out := tmp_path / "out")
    assert sorted(out.glob("*/*.parquet")) == [out / f"day={day}/a.parquet" for day in (1, 2)]
    assert pl.read_parquet(out)["day"].to_list() == [1] * 100 + [2] * 100
