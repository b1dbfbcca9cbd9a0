"""A cache that an earlier release made is still used.

To keep a fixture of a new format: python -m tests.saved.cache.test_format
"""

import shutil
from unittest.mock import patch

import polars as pl
import pytest

import streamscale as ss
from streamscale.base.storage import Location
from streamscale.fitting.scan import Gathering
from streamscale.io.lake.files import Identity
from streamscale.stats.summaries import SummariesOf
from tests.support import ROOT, lake_of, param, sample

FIXTURE = ROOT / "tests/fixtures/cache-1"
STEPS = [ss.Standard("x"), ss.Robust("n", by="city"), ss.OneHot("city")]


def name_if_file(place):
    return place.name if place.name.endswith(".parquet") else place.path


def fit_as_if_unmoved(cache):
    """A checkout gives the lake another path and other times, and both are in the keys."""
    with (
        patch.object(Location, "url", property(name_if_file)),
        patch.object(Identity, "of", lambda _: Identity(1, "1")),
    ):
        return ss.fit(FIXTURE / "lake", STEPS, cache=cache)


def test_a_released_cache_is_used_whole(tmp_path):
    """It has no summaries of periods, so the files are read once more, for those alone."""
    cache = shutil.copytree(FIXTURE / "cache", tmp_path / "cache")
    with patch.object(Gathering, "narrowed", autospec=True, side_effect=Gathering.narrowed) as spy:
        fit_as_if_unmoved(cache)
    lacking = {
        type(job.statistics[n]) for (job, _, numbers), _ in spy.call_args_list for n in numbers
    }
    assert lacking == {SummariesOf}
    scaler = fit_as_if_unmoved(cache)
    assert (scaler.files_read, scaler.files_reused) == (0, 2)
    mean = pl.read_parquet(FIXTURE / "lake")["x"].mean()
    assert param(scaler, "center", "x") == pytest.approx(mean)


if __name__ == "__main__":
    lake_of(FIXTURE / "lake", sample(60), 2)
    fit_as_if_unmoved(FIXTURE / "cache")
