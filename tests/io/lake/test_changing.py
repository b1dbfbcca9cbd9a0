"""Lakes that change during a job or between two, and files that differ from one another."""

import os
import shutil
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

import streamscale as ss
from streamscale.io.lake.lake import Lake
from tests.support import PASS_THROUGH, fit, param, put, read, sample, set_tuning

WRITERS = {"parquet": "write_parquet", "arrow": "write_ipc", "csv": "write_csv"}
SUCCESSORS = {
    "longer": sample(60),
    "narrower": sample(50).drop("x"),
    "reordered": sample(50).reverse(),
}


def after_opening(monkeypatch, change):
    real = Lake.open

    def open_then_change(*arguments, **options):
        lake = real(*arguments, **options)
        change()
        return lake

    monkeypatch.setattr(Lake, "open", open_then_change)


@pytest.mark.parametrize("job", ["fit", "write", "batches", "transform"])
@pytest.mark.parametrize("successor", SUCCESSORS)
@pytest.mark.parametrize("ending", WRITERS)
def test_a_file_replaced_during_a_job(tmp_path, monkeypatch, ending, successor, job):
    lake = tmp_path / "lake"
    lake.mkdir()
    for name in "abc":
        getattr(sample(50), WRITERS[ending])(lake / f"{name}.{ending}")
    os.utime(lake / f"b.{ending}", (0, 0))
    scaler = ss.fit(sample(), ss.Standard("x"))
    replace = getattr(SUCCESSORS[successor], WRITERS[ending])
    after_opening(monkeypatch, lambda: replace(lake / f"b.{ending}"))
    jobs = {
        "fit": lambda: ss.fit(lake, ss.Standard("x")),
        "write": lambda: scaler.write(lake, tmp_path / "out"),
        "batches": lambda: list(scaler.batches(lake, 10)),
        "transform": lambda: scaler.transform(lake).collect(),
    }
    with pytest.raises(ss.SourceError, match=rf"b\.{ending} changed while"):
        jobs[job]()


def test_a_file_replaced_on_s3(bucket, s3_options, monkeypatch):
    url, fs = bucket
    fs.pipe(f"{url}/lake/a.csv", b"x\n1\n2\n")
    after_opening(monkeypatch, lambda: fs.pipe(f"{url}/lake/a.csv", b"x\n3\n4\n"))
    with pytest.raises(ss.SourceError, match=r"a\.csv changed while"):
        ss.fit(f"{url}/lake", ss.Standard("x"), storage_options=s3_options)


def test_a_file_replaced_in_a_delta_table(tmp_path, monkeypatch):
    sample(50).write_delta(tmp_path)
    [path] = tmp_path.rglob("*.parquet")
    after_opening(monkeypatch, lambda: put(path, sample(60)))
    with pytest.raises(ss.SourceError, match=f"{path.name} changed while"):
        ss.fit(tmp_path, ss.Standard("x"))


@pytest.fixture
def locked(lake, monkeypatch):
    """`day=02` cannot be listed. Permissions do not bind root, so the call itself refuses."""
    real = os.scandir

    def scandir(path):
        if str(path).endswith("day=02"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        yield lake


@pytest.mark.parametrize("protocol", ["", "local://"])
@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.parquet", "/**/*.parquet", "/day=0[12]/*"])
def test_a_folder_that_cannot_be_read_is_named(locked, protocol, pattern):
    with pytest.raises(ss.SourceError, match=r"Cannot list \S*day=02: .*Permission denied"):
        ss.fit(f"{protocol}{locked}{pattern}")


def test_an_unreadable_folder_that_a_glob_leaves_out_does_no_harm(locked):
    assert fit(f"{locked}/day=0[01]/*.parquet").rows == 1000


def correct(path):
    """Change one value in the middle of a plain file, and nothing else."""
    content, middle = path.read_bytes(), pl.read_parquet(path)["x"][10_000]
    old = np.float64(middle).tobytes()
    assert content.count(old) == 1
    path.write_bytes(content.replace(old, np.float64(0.5).tobytes()))


@pytest.fixture
def plain_lake(tmp_path):
    for seed in range(3):
        values = {"x": np.random.default_rng(seed).random(20_000)}
        path = tmp_path / f"lake/{seed}.parquet"
        os.utime(put(path, values, compression="none", use_dictionary=False), (1, 1))
    return tmp_path / "lake"


def assert_fits(scaler, rows):
    assert scaler.rows == len(rows)
    assert param(scaler, "center") == pytest.approx(rows["x"].to_numpy().mean(), rel=1e-12)


def test_update_takes_in_corrections_that_keep_the_size(plain_lake, tmp_path):
    ss.fit(plain_lake, ss.Standard("x")).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    assert scaler.update(shutil.copytree(plain_lake, tmp_path / "copy")).rows == 60_000
    correct(plain_lake / "0.parquet")
    correct(plain_lake / "2.parquet")
    put(plain_lake / "3.parquet", {"x": [1.0, 2.0]})
    assert_fits(scaler.update(plain_lake), pl.read_parquet(plain_lake))


def test_update_warns_once_if_it_cannot_read_all_the_fitted_rows_again(plain_lake):
    scaler = ss.fit(plain_lake, ss.Standard("x"))
    (plain_lake / "0.parquet").unlink()
    correct(plain_lake / "2.parquet")
    with pytest.warns(ss.StreamscaleWarning, match=r"'2\.parquet' has") as caught:
        warned = scaler.update(plain_lake)
    assert len(caught) == 1
    assert warned.rows == warned.update(plain_lake).rows == 60_000


def swap(path):
    """Put a corrected file of the same size and modification time in this one's place."""
    correct(other := shutil.copy(path, path.with_name(".new")))
    os.utime(other, (1, 1))
    os.replace(other, path)


def edit(path):
    correct(path)
    os.utime(path, (1, 1))


HARMLESS = {
    "chmod": lambda path: path.chmod(0o600),
    "idle chmod": lambda path: path.chmod(path.stat().st_mode),
    "link": lambda path: os.link(path, path.parent.parent / "link"),
}


@pytest.mark.parametrize("protocol", ["", "local://"])
@pytest.mark.parametrize("change", [swap, edit, *HARMLESS.values()])
def test_a_change_that_keeps_the_size_and_the_time(plain_lake, tmp_path, change, protocol):
    source, out, cache = f"{protocol}{plain_lake}", tmp_path / "out", tmp_path / "cache"
    scaler = ss.fit(source, ss.Standard("x"), cache=cache)
    scaler.write(source, out)
    change(plain_lake / "1.parquet")
    rows = pl.read_parquet(plain_lake)
    assert_fits(ss.fit(source, ss.Standard("x"), cache=cache), rows)
    assert_fits(scaler.update(source), rows)
    assert scaler.write(source, out, mode="resume").files == (change in (swap, edit))
    assert pl.read_parquet(out).equals(scaler.transform(rows))


def test_such_a_change_during_a_job(plain_lake, monkeypatch):
    after_opening(monkeypatch, lambda: swap(plain_lake / "1.parquet"))
    with pytest.raises(ss.SourceError, match=r"1\.parquet changed while"):
        ss.fit(plain_lake, ss.Standard("x"))


def test_other_bytes_in_the_same_inode_during_a_job(plain_lake, monkeypatch):
    after_opening(monkeypatch, lambda: shutil.copy2(*sorted(plain_lake.iterdir())[:2]))
    with pytest.raises(ss.SourceError, match=r"1\.parquet changed while"):
        ss.fit(plain_lake, ss.Standard("x"))


@pytest.mark.parametrize("change", HARMLESS)
def test_a_chmod_or_a_link_does_not_stop_a_job(plain_lake, tmp_path, monkeypatch, change):
    rows = pl.read_parquet(plain_lake)
    scaler = ss.fit(rows, ss.Standard("x"))
    after_opening(monkeypatch, lambda: HARMLESS[change](plain_lake / "1.parquet"))
    scaler.write(plain_lake, tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").equals(scaler.transform(rows))


@pytest.mark.parametrize("parts", [1, 4])
def test_resume_redoes_a_correction_but_not_a_copy(plain_lake, tmp_path, monkeypatch, parts):
    set_tuning(monkeypatch, file_cells=20_000 // parts, held_cells=5000)
    scaler, out = ss.fit(plain_lake, ss.Standard("x")), tmp_path / "out"
    assert scaler.write(plain_lake, out).files == 3 * parts
    copy = shutil.copytree(plain_lake, tmp_path / "copy", copy_function=shutil.copy)
    assert scaler.write(copy, out, mode="resume").files == 0
    correct(copy / "1.parquet")
    assert scaler.write(copy, out, mode="resume").files == parts
    assert pl.read_parquet(out).equals(scaler.transform(pl.read_parquet(copy)))


def test_resume_and_update_go_by_etag_on_s3(plain_lake, bucket, s3_options, tmp_path):
    (url, fs), remote, out = bucket, {"storage_options": s3_options}, tmp_path / "out"
    fs.put(str(plain_lake), f"{url}/lake", recursive=True)
    scaler = ss.fit(f"{url}/lake", ss.Standard("x"), **remote)
    scaler.write(f"{url}/lake", out, **remote)
    correct(plain_lake / "1.parquet")
    fs.put(str(plain_lake), f"{url}/copy", recursive=True)
    assert scaler.write(f"{url}/copy", out, mode="resume", **remote).files == 1
    assert pl.read_parquet(out).equals(scaler.transform(pl.read_parquet(plain_lake)))
    assert_fits(scaler.update(f"{url}/copy", **remote), pl.read_parquet(plain_lake))


@pytest.mark.parametrize("job", ["write", "batches", "transform"])
def test_a_fitted_column_that_some_files_lack(lake, tmp_path, job):
    scaler = ss.fit(lake, ss.Standard("x", by="day"))
    put(lake / "day=02/part.parquet", sample(5).rename({"x": "renamed", "n": "unused"}))
    arguments = {"write": [tmp_path / "out"], "batches": [100], "transform": []}[job]
    with pytest.warns(ss.StreamscaleWarning, match=r"'x' is absent from 1 file.*day=02") as caught:
        getattr(scaler, job)(lake, *arguments)
    assert len(caught) == 1


def test_names_that_differ_in_case_from_file_to_file(tmp_path):
    put(tmp_path / "a.parquet", {"Amount": [1, 2], "v": [1, 2], "V": [1, 2]})
    put(tmp_path / "b.parquet", {"amount": [3, 4], "v": [1, 2]})
    with pytest.warns(ss.StreamscaleWarning, match=r"a\.parq.*'Amount'.*b\.parq.*'amount'") as seen:
        ss.fit(tmp_path, ss.Standard("Amount"))
    assert len(seen) == 1


VALUES = {
    "text": ["a", "b"],
    "float": [1.5, 2.5],
    "id": [2**60 + 1, 3],
    "flag": [True, False],
    "date": [date(2020, 1, 1), date(2020, 1, 2)],
    "list": [[1], [2]],
}
BLANKS = {
    "float": pd.DataFrame({"v": [np.nan] * 2}),
    "nan": pl.DataFrame({"v": [np.nan] * 2}),
    "text": pd.DataFrame({"v": [None] * 2}, dtype="string"),
}


@pytest.mark.parametrize("blank", BLANKS)
@pytest.mark.parametrize("kind", VALUES)
def test_a_file_whose_column_is_all_missing_has_no_say_in_its_type(tmp_path, kind, blank):
    lake, values = tmp_path / "lake", pl.DataFrame({"v": VALUES[kind]})
    put(lake / "a.parquet", BLANKS[blank])
    put(lake / "b.parquet", values)
    PASS_THROUGH.write(lake, tmp_path / "out")
    for found in (read(lake), pl.read_parquet(tmp_path / "out")):
        assert found.schema == values.schema
        assert found.fill_nan(None)["v"].to_list() == [None, None, *VALUES[kind]]


@pytest.mark.parametrize(
    ("kind", "blank", "step"),
    [("text", "float", ss.Ordinal("v")), ("float", "text", ss.MinMax("v"))],
)
def test_such_a_file_on_its_own(tmp_path, kind, blank, step):
    scaler = ss.fit(pl.DataFrame({"v": VALUES[kind]}), step)
    path = put(tmp_path / "a.parquet", BLANKS[blank])
    scaler.write(path, tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out")["v"].to_list() == [None, None]
    assert param(scaler.update(path), "missing") == 2


def test_one_late_value_keeps_the_conflict(tmp_path):
    put(tmp_path / "a.parquet", {"v": [None] * 99 + [1.5]}, row_group_size=10)
    put(tmp_path / "b.parquet", {"v": ["a"]})
    with pytest.raises(ss.DataError, match=r"'v' holds double in \S*a\.parquet"):
        read(tmp_path)
