"""Overlapping jobs, workers that outlive theirs, and what reaches the disk in what order."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import fsspec
import polars as pl
import pyarrow as pa
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import LocalFileSystem

import streamscale as ss
from streamscale.base import storage
from streamscale.base.storage import Location
from streamscale.io import claims
from streamscale.io.reading import Access
from streamscale.io.writer.folder import ParquetFolder
from streamscale.io.writer.sink import Part, Tokens
from tests.support import contents, put, read, sample

ROWS = sample(40)
OURS, THEIRS = (ss.fit(ROWS, step("x")) for step in (ss.Standard, ss.MinMax))
PART, TABLE = Part("part-000000.parquet"), pa.table({"x": [1.0]})


class LikeHdfs(ArrowFSWrapper):
    protocol = "likehdfs"

    def __init__(self):
        super().__init__(LocalFileSystem())


fsspec.register_implementation("likehdfs", LikeHdfs, clobber=True)


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.1)


@pytest.fixture(params=["local", "s3", "arrow"])
def store(request, tmp_path):
    """The URL of an output, and the options that reach it."""
    if request.param == "s3":
        return f"{request.getfixturevalue('bucket')[0]}/out", request.getfixturevalue("s3_options")
    return f"{'likehdfs://' * (request.param == 'arrow')}{tmp_path}/out", None


def begin(url, options, mode):
    with Access().open(ROWS, {}) as reading:
        sink = ParquetFolder(Location.of(url, options), mode, "zstd", reading)
        return sink, sink.begin(TABLE.schema, [], Tokens("job", "job"))[0]


def fall_silent(sink, monkeypatch):
    """As when the process is killed, or frozen for longer than a lease."""
    if sink.place.remote is None:
        sink.claim.lock.release()
    else:
        sink.claim.ended.set()
        sink.claim.keeper.join()
        monkeypatch.setattr(claims, "LEASE_SECONDS", 0.1)


def assert_holds_only(scaler, url, options):
    assert read(url, storage_options=options).equals(scaler.transform(ROWS))
    top = Location.of(url, options).parent
    names = [path.removeprefix(top.path) for path in top.fs.find(top.path)]
    assert names == ["/out/_SUCCESS", "/out/part-000000.parquet"]
    assert len(top.fs.ls(top.path)) == 1


@pytest.mark.parametrize("mode", ["error", "overwrite", "resume"])
def test_a_live_job_keeps_others_out(store, mode):
    url, options = store
    sink, writer = begin(url, options, "error")
    with pytest.raises(ss.WriteError, match=r"Another job is writing .*out"):
        THEIRS.write(ROWS, url, mode=mode, storage_options=options)
    sink.commit([writer.write(PART, [TABLE])])
    assert read(url, storage_options=options).equals(pl.DataFrame(TABLE))
    THEIRS.write(ROWS, url, mode="overwrite", storage_options=options)
    assert_holds_only(THEIRS, url, options)


def test_every_spelling_meets_the_same_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_DYING_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    out = tmp_path / "deep" / ("o" * 250)
    sink, _ = begin(out, None, "error")
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "above").symlink_to(out.parent)
    for spelling in ("link", f"above/{out.name}/", f"deep/../deep/./{out.name}", f"file://{out}"):
        with pytest.raises(ss.WriteError, match="Another job is writing"):
            THEIRS.write(ROWS, spelling)
    sink.abort(KeyboardInterrupt())
    assert not os.listdir(out.parent)


@contextmanager
def halfway_through_a_file(writer):
    started, may_end = Event(), Event()

    def tables():
        yield TABLE
        started.set()
        may_end.wait()

    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(writer.write, PART, tables())
            assert started.wait(30)
            yield future
        finally:
            may_end.set()


@pytest.mark.parametrize("mode", ["error", "overwrite"])
def test_a_silent_job_is_replaced_and_can_then_change_nothing(store, mode, monkeypatch):
    url, options = store
    if mode == "overwrite":
        OURS.write(ROWS, url, storage_options=options)
    sink, writer = begin(url, options, mode)
    with halfway_through_a_file(writer) as late:
        fall_silent(sink, monkeypatch)
        THEIRS.write(ROWS, url, mode=mode, storage_options=options)
    for act in (late.result, lambda: writer.write(PART, [TABLE]), lambda: sink.commit([])):
        with pytest.raises(ss.WriteError, match="Another job has taken over"):
            act()
    assert_holds_only(THEIRS, url, options)


def test_a_job_that_lost_its_lease_leaves_its_successor_alone(bucket, s3_options, monkeypatch):
    url = f"{bucket[0]}/out"
    first, writer = begin(url, s3_options, "error")
    record = writer.write(PART, [TABLE])
    fall_silent(first, monkeypatch)
    second, writer = begin(url, s3_options, "overwrite")
    with pytest.raises(ss.WriteError, match="taken over"):
        first.commit([record])
    assert not bucket[1].exists(f"{url}/_SUCCESS")
    second.commit([writer.write(PART, [TABLE])])


def test_a_lease_is_put_only_over_the_version_that_was_read(bucket, s3_options):
    with claims.claiming(Location.of(f"{bucket[0]}/out", s3_options)) as lease, lease.renewing:
        _, tag = lease._read()
        assert [lease._put(None), lease._put(tag), lease._put(tag)] == [False, True, False]


def test_rights_that_end_at_the_output_are_enough(bucket, s3_options, monkeypatch):
    from s3fs import S3FileSystem

    call = S3FileSystem._call_s3

    async def restricted(self, method, *arguments, **options):
        if options.get("Key", options.get("Prefix", "")).startswith("."):
            raise PermissionError("Access Denied")
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", restricted)
    OURS.write(ROWS, f"{bucket[0]}/out", storage_options=s3_options)
    assert_holds_only(OURS, f"{bucket[0]}/out", s3_options)


@pytest.mark.parametrize("meddle", [os.remove, lambda path: put(path.parent / "b.parquet", TABLE)])
def test_a_lake_that_something_else_changed_is_not_marked_complete(tmp_path, meddle):
    sink, writer = begin(tmp_path / "out", None, "error")
    record = writer.write(PART, [TABLE])
    meddle(tmp_path / "out" / PART.name)
    with pytest.raises(ss.WriteError, match="added or removed"):
        sink.commit([record])
    assert not (tmp_path / "out/_SUCCESS").exists()


def test_no_rows_do_not_replace_a_lake(store):
    url, options = store
    overwrite = {"mode": "overwrite", "storage_options": options}
    for source in (ROWS.clear(), ROWS.clear(), ROWS):  # An empty lake has nothing to lose.
        OURS.write(source, url, **overwrite)
    for source, where in ((ROWS, "x > 999"), (ROWS.clear(), None)):
        with pytest.raises(ss.WriteError, match=r"no rows to write.*left as it is"):
            THEIRS.write(source, url, where=where, **overwrite)
    assert_holds_only(OURS, url, options)


@pytest.mark.parametrize("way", ["exchange", "two renames", "file by file"])
def test_an_overwrite_swaps_as_well_as_the_system_can(lake, tmp_path, monkeypatch, way):
    out = tmp_path / "top/out"
    OURS.write(lake, out)
    if way == "exchange":
        monkeypatch.setattr(os, "rename", lambda *_: pytest.fail("There was no lake for a moment."))
    elif way == "two renames":
        monkeypatch.setattr(storage, "exchange", lambda *_: False)
    else:
        monkeypatch.setattr(os.path, "ismount", lambda _: True)
    THEIRS.write(ROWS, out, mode="overwrite")
    assert_holds_only(THEIRS, out, None)
    assert sorted(os.listdir(out)) == ["_SUCCESS", PART.name]


@pytest.mark.parametrize("mode", ["error", "overwrite"])
def test_data_is_synced_before_it_is_declared_whole(lake, tmp_path, monkeypatch, mode):
    out, saved = tmp_path / "new/out", tmp_path / "a.scaler"
    if mode == "overwrite":
        THEIRS.write(lake, out)
    synced, synced_before, replace = [], {}, os.replace

    def publish(hidden, final):
        synced_before[os.path.basename(final)] = set(synced)
        assert os.stat(hidden).st_ino in synced
        replace(hidden, final)

    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    monkeypatch.setattr(os, "replace", publish)
    OURS.write(lake, out, mode=mode)
    assert {path.stat().st_ino for path in (out, *out.rglob("*"))} <= synced_before["_SUCCESS"]
    assert out.parent.stat().st_ino in synced
    OURS.save(saved)
    assert synced[-2:] == [saved.stat().st_ino, tmp_path.stat().st_ino]


def test_a_filesystem_with_no_transactions(lake, tmp_path):
    top = tmp_path / "top"
    url = f"likehdfs://{top}"
    for scaler, mode in ((THEIRS, "error"), (OURS, "overwrite"), (OURS, "resume")):
        scaler.save(f"{url}/a.scaler")
        scaler.report(f"{url}/a.html")
        written = ss.load(f"{url}/a.scaler").write(lake, f"{url}/out", mode=mode)
    assert written.skipped == 4
    assert pl.read_parquet(top / "out").equals(OURS.transform(lake).collect())
    assert sorted(os.listdir(top)) == ["a.html", "a.scaler", "out"]

    before = contents(top)
    with pytest.raises(TypeError), Location.of(f"{url}/a.scaler").create() as file:
        file.writelines([b"half", None])
    assert contents(top) == before
