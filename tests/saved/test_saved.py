import json
import os
import zipfile

import numpy as np
import pytest

import streamscale as ss
from streamscale import saved
from tests.saved.every_record import FIXTURES, data, fitted, rewrite
from tests.support import quietly, sample


@pytest.mark.parametrize("version", range(1, saved.FORMAT_VERSION + 1))
def test_every_format_version_opens_whole(version, tmp_path):
    scaler = ss.load(FIXTURES / f"version-{version}.scaler")
    answers = json.loads((FIXTURES / f"version-{version}.json").read_text())
    assert (
        scaler.params.select(answers["params"].keys()).to_dict(as_series=False) == answers["params"]
    )
    result = scaler.transform(data(85, 12, version), training=False).to_dict(as_series=False)
    for name in {"a", "d", "k"} & {
        *result
    }:  # These take a logarithm, whose last bit is the platform's.
        ours, theirs = (np.array(rows.pop(name), float) for rows in (result, answers["rows"]))
        np.testing.assert_allclose(ours, theirs, rtol=1e-14)
    assert result == answers["rows"]

    # Its summaries and its list of files are whole too.
    grown, expected = (
        quietly(s.update, data(200), where="true") for s in (scaler, fitted(tmp_path, version))
    )
    np.testing.assert_allclose(grown.params["scale"], expected.params["scale"])
    assert scaler._fit.ledger.files["path"].to_list() == [
        "day=00/part.parquet",
        "day=01/part.parquet",
    ]


def test_saving_is_repeatable_and_readable(tmp_path):
    scaler = fitted(tmp_path / "lake")
    scaler.save(tmp_path / "one")
    ss.load(tmp_path / "one").save(tmp_path / "new folder/two")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "new folder/two").read_bytes()
    with zipfile.ZipFile(tmp_path / "one") as archive:
        manifest = archive.read("manifest.json").decode()
        assert all(name.endswith(".parquet") for name in archive.namelist()[1:])
    assert json.loads(manifest)["version"] == saved.FORMAT_VERSION
    assert str(tmp_path) not in manifest


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "saved"
    ss.fit(sample(10), ss.Standard("x")).save(path)

    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ss.WriteError, match="No space left"):
        ss.fit(sample(20), ss.Standard("x")).save(path)
    assert (ss.load(path).rows, os.listdir(tmp_path)) == (10, ["saved"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "format version 99.*Upgrade"),
        ('"format": "streamscale"', '"format": "other"', "not a saved scaler"),
        ('"type": "Affine"', '"type": "os.system"', "damaged"),
        ('"width": 2.0', '"width": 0.0', "damaged"),
        ('"rows": 80', '"rows": "80"', "damaged"),
        ('"tables/', '"../tables/', "damaged"),
    ],
)
def test_a_changed_manifest_is_refused(tmp_path, old, new, message):
    with pytest.raises(ss.SavedFileError, match=message):
        ss.load(
            rewrite(
                FIXTURES / "version-1.scaler", tmp_path / "bad", lambda text: text.replace(old, new)
            )
        )


def test_a_zip_bomb_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(saved.files, "LARGEST_MANIFEST", 1000)
    with pytest.raises(ss.SavedFileError, match="too large"):
        ss.load(FIXTURES / "version-1.scaler")
