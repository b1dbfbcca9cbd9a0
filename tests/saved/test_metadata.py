import pickle

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import streamscale as ss

ROWS = pl.DataFrame({"a": [1.0, 2], "b": [3.0, 5]})
NOTES = {"commit": "9f2c", "type": "Affine", "scores": [0.5, None], "run": {"column": 2**70}}


@pytest.mark.parametrize("data", [ROWS, sparse.csr_array(ROWS.to_numpy())])
def test_metadata_follows_a_scaler(data, tmp_path):
    fitted = ss.fit(data, ss.MaxAbs())
    fitted.save(tmp_path / "s", metadata=NOTES | {"auc": np.float32(0.5)})
    loaded = ss.load(tmp_path / "s")
    loaded.metadata["scores"].clear()
    first = loaded.input_columns[0]
    made = loaded.update(data), loaded.merge(fitted), loaded.select(first), loaded.drop(first)
    for scaler in (loaded, pickle.loads(pickle.dumps(loaded)), *made):
        scaler.save(tmp_path / "again")
        assert ss.load(tmp_path / "again").metadata == NOTES | {"auc": 0.5}
    loaded.save(tmp_path / "s", metadata={})
    assert ss.load(tmp_path / "s").metadata == fitted.metadata == {}


@pytest.mark.parametrize("metadata", ["abc", {1: 2}, {"a": object()}, {"a": float("nan")}])
def test_other_metadata_is_refused(metadata, tmp_path):
    with pytest.raises(ss.UsageError, match="metadata"):
        ss.fit(ROWS).save(tmp_path / "s", metadata=metadata)
    assert not (tmp_path / "s").exists()


def test_metadata_changes_no_written_file(tmp_path):
    ROWS.write_parquet(source := tmp_path / "rows.parquet")
    (scaler := ss.fit(source)).write(source, tmp_path / "out")
    scaler.save(tmp_path / "s", metadata=NOTES)
    assert ss.load(tmp_path / "s").write(source, tmp_path / "out", mode="resume").skipped == 1


def test_the_command_line_saves_and_shows_metadata(cli, tmp_path):
    for name in "12":
        ROWS.select(pl.all() * int(name)).write_parquet(tmp_path / f"{name}.parquet")
    cli("fit", "1.parquet", "-o", "s", "--metadata", "commit=a=b", "--metadata", "by=<i>\x1b[2J")
    cli("update", "s", "2.parquet", "--metadata", "commit=c,d")
    assert ss.load(tmp_path / "s").metadata == {"commit": "c,d", "by": "<i>\x1b[2J"}
    assert "commit: c,d" in (shown := cli("show", "s")[1]) and "\x1b" not in shown
    cli("show", "s", "--html", "page.html")
    assert "by: &lt;i&gt;" in (tmp_path / "page.html").read_text()
    assert cli("fit", "1.parquet", "-o", "s", "--metadata", "commit")[0] == 2
