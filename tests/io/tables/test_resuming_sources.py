"""A resume follows one source wherever it lies, and never deletes the rows of another."""

import shutil

import polars as pl
import pytest

import streamscale as ss
from streamscale.io.writer import folder, resume, table
from tests.io.tables.support import SCALER, rows
from tests.support import contents, put, set_tuning


@pytest.fixture(params=["folder", "delta", "iceberg"])
def out(request, tmp_path):
    is_folder = request.param == "folder"
    return tmp_path / "out" if is_folder else request.getfixturevalue(request.param).handle


def ids(out):
    return sorted(ss.scan(out).collect()["id"])


def month(path, start, names):
    for number, name in enumerate(names):
        put(path / f"{name}.parquet", rows(start + 3 * number))
    return path


def as_the_last_release(patch):
    """It did not record where each input lay."""

    def origin_of(part):
        return {key: value for key, value in resume.origin_of(part).items() if key != "place"}

    for module in (folder, table):
        patch.setattr(module, "origin_of", origin_of)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("names", [["part-0"], ["other"], ["part-0", "part-1"]])
def test_another_month_does_not_replace_the_first(out, tmp_path, names, is_old, monkeypatch):
    january = month(tmp_path / "january", 0, ["part-0"])
    with monkeypatch.context() as patch:
        if is_old:
            as_the_last_release(patch)
        SCALER.write(january, out, mode="resume")
    january.rename(tmp_path / "archive")
    for february in (month(tmp_path / "february", 100, names), rows(100), iter([rows(100)])):
        with pytest.raises(ss.WriteError, match="both the old files and the new"):
            SCALER.write(february, out, mode="resume")
    assert ids(out) == [0, 1, 2]


def test_a_link_that_is_pointed_at_another_month(out, tmp_path):
    (link := tmp_path / "latest").symlink_to(month(tmp_path / "january", 0, "a"))
    SCALER.write(link, out, mode="resume")
    link.unlink()
    link.symlink_to(month(tmp_path / "february", 100, "b"))
    with pytest.raises(ss.WriteError, match="delete"):
        SCALER.write(link, out, mode="resume")
    assert ids(out) == [0, 1, 2]


def test_one_shared_file_does_not_make_two_months_one_lake(out, tmp_path):
    january, february = (month(tmp_path / str(start), start, "ab") for start in (0, 100))
    for path in (january, february):
        put(path / "constant.parquet", rows(50, 1))
    SCALER.write(january, out)
    with pytest.raises(ss.WriteError, match="delete"):
        SCALER.write(february, out, mode="resume")


def test_a_lake_that_moved_grew_and_was_corrected(out, tmp_path):
    SCALER.write(month(tmp_path / "lake", 0, "ab"), out)
    moved = shutil.move(tmp_path / "lake", tmp_path / "moved")
    put(moved / "b.parquet", rows(30))
    put(moved / "c.parquet", rows(60).with_columns(added=1))
    SCALER.write(moved, out, mode="resume")
    assert ids(out) == [0, 1, 2, 30, 31, 32, 60, 61, 62]


def test_a_list_of_files_that_grew_and_was_corrected(out, tmp_path):
    SCALER.write([put(tmp_path / "lake/a.parquet", rows(0))], out)
    SCALER.write(sorted(month(tmp_path / "lake", 10, "ab").iterdir()), out, mode="resume")
    assert ids(out) == list(range(10, 16))


@pytest.mark.parametrize("kind", [lambda frame: frame, lambda frame: frame.iter_slices(700)])
def test_an_unfinished_stream_is_completed_only_by_the_same_rows(tmp_path, kind, monkeypatch):
    set_tuning(monkeypatch, held_cells=2000, fewest_rows=1)
    january = rows(0, 3500).with_columns(pl.col("x").replace(1.0, float("nan")))
    out = tmp_path / "out"
    assert SCALER.write(kind(january), out).files > 3
    for name in ("_SUCCESS", "part-000001.parquet", max(p.name for p in out.iterdir())):
        (out / name).unlink()
    before = contents(tmp_path)
    for other in (rows(9000, 3500), january[:1200], january[:2100].vstack(rows(9000, 3000))):
        with pytest.raises(ss.WriteError, match="did not give"):
            SCALER.write(kind(other), out, mode="resume")
        assert contents(tmp_path) == before
    SCALER.write(kind(january), out, mode="resume")
    assert pl.read_parquet(out).equals(SCALER.transform(january))
    assert (out / "_SUCCESS").exists()
