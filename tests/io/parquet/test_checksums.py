"""A damaged page is an error if it has a checksum, whichever decoder would read it."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import convert_to_deltalake

import streamscale as ss
from streamscale.io.parquet import decode
from tests.support import PASS_THROUGH, param, put, read


def write(path, rows, **options):
    values = pl.DataFrame({"x": np.random.default_rng(0).random(rows)})
    return put(path, values, compression="none", **{"use_dictionary": False} | options)


def damage(path):
    content, last = path.read_bytes(), pq.read_table(path)["x"].to_numpy()[-1]
    at = content.rindex(last.tobytes(), 0, -pq.read_metadata(path).serialized_size)
    path.write_bytes(content[:at] + np.float64(1e6).tobytes() + content[at + 8 :])


CALLS = {
    "fit": lambda lake: ss.fit(lake, ss.Standard("x")),
    "scan": read,
    "batches": lambda lake: list(PASS_THROUGH.batches(lake, 1000)),
    "write": lambda lake: PASS_THROUGH.write(lake, lake.with_name("out")),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("rows", "options"),
    [(20, {}), (300_000, {}), (20, {"use_dictionary": True}), (20, {"data_page_version": "2.0"})],
)
def test_a_damaged_page_is_refused(tmp_path, call, rows, options):
    lake = tmp_path / "lake"
    for name in "ab":  # Their footers are alike, but they have no checksums.
        write(lake / f"{name}.parquet", rows, **options)
    damage(write(lake / "c.parquet", rows, write_page_checksum=True, **options))
    with pytest.raises(ss.SourceError, match=r"c\.parquet.*checksum"):
        CALLS[call](lake)


def test_a_damaged_page_is_refused_in_a_table_and_in_a_store(tmp_path):
    damage(path := write(tmp_path / "a.parquet", 20, write_page_checksum=True))
    convert_to_deltalake(tmp_path)
    for source in (ss.delta(tmp_path), f"local://{path}"):
        with pytest.raises(ss.SourceError, match="checksum"):
            ss.fit(source, ss.Standard("x"))


def test_only_files_with_checksums_lose_the_faster_decoder(tmp_path, monkeypatch):
    scanned, scan = [], decode._scan
    monkeypatch.setattr(decode, "_scan", lambda *given: scanned.extend(given[0]) or scan(*given))
    paths = [write(tmp_path / f"{x}.parquet", 5000, write_page_checksum=x) for x in (False, True)]
    one, other = (param(ss.fit(path, ss.Standard("x")), "scale") for path in paths)
    assert one == other == pytest.approx(np.random.default_rng(0).random(5000).std())
    assert scanned == [str(paths[0])]
