"""Whatever a release stored opens whole, and gives the bits that it gave then."""

import json
import pickle
import pickletools
import platform
import shutil

import joblib
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.saved.release import CASES, FIXTURES, MORE, ONE_PASS, UNSEEN, answers, data, read_answers
from tests.support import contents, quietly, run_python

VERSIONS = sorted(path for path in FIXTURES.glob("version-*") if path.is_dir())
# The last bit of a logarithm is the platform's own.
IS_AS_PINNED = (platform.system(), platform.machine()) == ("Linux", "x86_64")

pytestmark = [
    pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name),
    # The pinned pipelines were pickled with one version of scikit-learn, and we support several.
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


def assert_as_pinned(scaler, folder, case):
    pinned, found = read_answers(folder, case), answers(scaler, case in ONE_PASS)
    assert list(found) == list(pinned)
    for name, frame in pinned.items():
        ours = found[name] if name.endswith("rows") else found[name].select(frame.columns)
        theirs = frame
        if name == "drift":  # A column with groups keeps its measures, but is judged by group.
            is_grouped = found[name]["drifted_groups"].is_not_null()
            assert ours["drifted"].filter(frame["drifted"]).all()
            verdicts = pl.when(~is_grouped).then(pl.col("drifted", "reason"))
            ours, theirs = ours.with_columns(verdicts), frame.with_columns(verdicts)
        assert_frame_equal(ours, theirs, check_exact=IS_AS_PINNED)


@pytest.mark.parametrize("case", CASES)
def test_a_saved_scaler_gives_the_same_bits_and_saves_again(folder, case, tmp_path):
    scaler = ss.load(folder / f"{case}.scaler")
    assert_as_pinned(scaler, folder, case)
    scaler.save(tmp_path / "again")
    assert_as_pinned(ss.load(tmp_path / "again"), folder, case)
    assert [scaler.transform_row(row) for row in UNSEEN.to_dicts()] == (
        scaler.transform(UNSEEN.lazy()).collect().to_dicts()
    )
    scaler.report(tmp_path / "page.html")


@pytest.mark.parametrize("case", ONE_PASS)
def test_a_saved_scaler_merges_with_a_fresh_fit(folder, case):
    steps, options = CASES[case]
    old, more = ss.load(folder / f"{case}.scaler"), MORE
    merged = quietly(old.merge, quietly(ss.fit, more, steps, **options))
    pinned = read_answers(folder, case)["updated_rows"]
    assert_frame_equal(merged.transform(UNSEEN), pinned, rel_tol=1e-6)


def test_pickles_open(folder):
    found = pickle.loads((folder / "objects.pickle").read_bytes())
    for case in ("encoded", "auto", "grouped"):
        assert_as_pinned(found[case], folder, case)
    steps = [step for steps, _ in CASES.values() for step in steps]
    assert found["steps"] == steps[: len(found["steps"])]
    assert ss.fit(data(), found["recipe"]).input_columns == ["a", "b"]
    moments, digest, vocabulary = found["accumulators"]
    assert (moments.mean, digest.quantile(0.5), vocabulary.counts.rows()) == (3, 2, [("a", 2)])
    assert isinstance(found["error"], ss.DataError)
    assert found["csv"] == ss.csv("table.csv", separator=";")


@pytest.mark.parametrize("name", ["pipeline.pickle", "pipeline.joblib"])
def test_a_pipeline_opens_and_fits_again(folder, name):
    path, columns = folder / name, ["a", "b", "word"]
    pipeline = joblib.load(path) if name.endswith("joblib") else pickle.loads(path.read_bytes())
    pinned = json.loads((folder / "pipeline.json").read_text())
    np.testing.assert_array_equal(pipeline.transform(UNSEEN[columns]), pinned)
    np.testing.assert_array_equal(pipeline.fit(data()[columns]).transform(UNSEEN[columns]), pinned)


def test_a_half_written_lake_resumes(folder, tmp_path):
    scaler, out = ss.load(folder / "resumed.scaler"), tmp_path / "out"
    before = contents(shutil.copytree(folder / "half_written", out))
    written = quietly(scaler.write, folder / "lake", out, mode="resume")
    assert written.files + written.skipped == 3
    if folder.name == "version-1":  # Its parts do not say which job wrote them.
        assert written.files == 3
    else:
        assert written.skipped == 2 and before.items() < contents(out).items()
    assert scaler.write(folder / "lake", out, mode="resume").skipped == 3
    scaler.write(folder / "lake", tmp_path / "whole")
    assert_frame_equal(pl.read_parquet(out), pl.read_parquet(tmp_path / "whole"), check_exact=True)


def test_pickles_open_in_a_fresh_process(folder):
    code = """
import pickle, sys
found = pickle.load(open(sys.argv[1], "rb"))
import joblib, streamscale.migrate
with streamscale.migrate.old_pickles():
    print(found["auto"].rows, joblib.load(sys.argv[2])[0].scaler_.rows)
"""
    assert run_python(code, folder / "objects.pickle", folder / "pipeline.joblib") == "90 90\n"


def test_pickling_again_names_only_public_modules(folder):
    found = [pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")]
    found = [each | {"csv": None} if isinstance(each, dict) else each for each in found]
    texts = [
        text for _, text, _ in pickletools.genops(pickle.dumps(found)) if isinstance(text, str)
    ]
    assert {text for text in texts if text.startswith("streamscale")} == {
        "streamscale",
        "streamscale.accumulators",
        "streamscale.errors",
        "streamscale.sklearn",
    }


def test_another_scaler_never_mixes_its_parts_with_those_written(folder, tmp_path):
    out = shutil.copytree(folder / "half_written", tmp_path / "out")
    other = ss.fit(data(), ss.MaxAbs("a"))
    if folder.name == "version-1":
        other.write(folder / "lake", out, mode="resume")
        assert_frame_equal(pl.read_parquet(out), other.transform(folder / "lake").collect())
    else:
        with pytest.raises(ss.WriteError, match="another scaler"):
            other.write(folder / "lake", out, mode="resume")
