"""Which bytes of a file are brought into the page cache."""

import os

import pyarrow.parquet as pq
import pytest

from streamscale.io.parquet import decode
from tests.support import put, sample


@pytest.fixture
def fetched(monkeypatch):
    def miss(*_):
        raise BlockingIOError

    ranges = []
    monkeypatch.setattr(os, "preadv", miss)
    monkeypatch.setattr(os, "sendfile", lambda _, __, start, size: ranges.append((start, size)))
    return ranges


def test_the_wanted_columns_are_fetched_and_little_else(tmp_path, fetched):
    frame = sample(30_000)
    whole = (file := put(tmp_path / "a.parquet", frame, row_group_size=10_000)).read_bytes()
    decode.prefetch(str(file), range(1, 3), ["x", "n"])
    footer = pq.read_metadata(file).serialized_size + 8
    kept = bytearray(len(whole) - footer) + whole[-footer:]
    for start, size in fetched:
        kept[start : start + size] = whole[start : start + size]
    file.write_bytes(kept)
    found = pq.ParquetFile(file).read_row_groups([1, 2], ["x", "n"])
    assert found.equals(frame[10_000:].select("x", "n").to_arrow())
    assert sum(size for _, size in fetched) < len(whole) / 3


def test_a_file_in_the_cache_is_left_alone(tmp_path, fetched, monkeypatch):
    monkeypatch.setattr(os, "preadv", lambda *_: 1)
    decode.prefetch(str(put(tmp_path / "a.parquet", sample())), range(1), ["x"])
    assert fetched == []


def test_errors_are_left_to_the_reader(tmp_path, fetched):
    (damaged := tmp_path / "damaged.parquet").write_bytes(b"PAR1" * 9)
    for file in damaged, tmp_path / "gone.parquet", put(tmp_path / "short.parquet", sample()):
        decode.prefetch(str(file), range(5, 6), ["x"])
    assert fetched == []
