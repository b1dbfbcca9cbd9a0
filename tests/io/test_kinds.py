"""What may be a source, and that neither its kind nor its cuts change the result."""

import polars as pl
import pytest

import streamscale as ss
from tests.fitted import EXPECTED, FRAME, SCALER, SOURCES, STEPS
from tests.support import fit, lake_of, sample, set_tuning


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_bits_and_the_same_lake(kind, tmp_path):
    (folder := tmp_path / "in").mkdir()
    assert ss.fit(SOURCES[kind](folder), STEPS).params.equals(SCALER.params)
    assert SCALER.write(SOURCES[kind](folder), tmp_path / "out").rows == len(FRAME)
    assert pl.read_parquet(tmp_path / "out").drop("day", strict=False).equals(EXPECTED)


def test_bits_depend_on_neither_threads_nor_chunks(tmp_path, monkeypatch):
    set_tuning(monkeypatch, piece_rows=300)
    frame = sample(40_000)
    lake, steps = lake_of(tmp_path, frame, 9, row_group_size=700), [*STEPS, ss.Robust("id", by="n")]
    first = fit(lake, steps, threads=1).params
    assert all(fit(lake, steps, threads=threads).params.equals(first) for threads in (2, 7))
    first = fit(frame, steps).params
    assert all(
        fit(frame.to_arrow().to_reader(size), steps, threads=3).params.equals(first)
        for size in (333, 9999)
    )


def test_batches_may_widen_but_not_conflict():
    batches = [{"x": [None], "c": [1]}, {"x": [1], "c": [1]}, {"x": [2.5], "c": [1.0]}]
    scaler = ss.fit(map(pl.DataFrame, batches), [ss.MaxAbs("x"), ss.OneHot("c")])
    assert scaler.transform_row({"x": 5, "c": 1}) == {"x": 2, "c_1": 1}
    with pytest.raises(ss.DataError, match=r"'x'.*batch 2"):
        ss.fit(map(pl.DataFrame, [{"x": [1]}, {"x": ["a"]}]), ss.MaxAbs("x"))


@pytest.mark.parametrize(
    "source", [FRAME.clear(), [], iter([FRAME.clear()]), FRAME.to_pandas()[:0]]
)
def test_no_rows_is_an_error(source):
    with pytest.raises(ss.DataError, match="no rows"):
        ss.fit(source, STEPS)


@pytest.mark.parametrize("source", [42, {"x": [1]}, [1, 2], ""])
def test_what_is_not_a_source_is_refused(source):
    with pytest.raises(ss.UsageError):
        ss.fit(source)
