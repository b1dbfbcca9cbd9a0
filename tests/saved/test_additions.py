import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.saved.additions import CASES, FOLDER, answer, rows
from tests.support import quietly


@pytest.mark.parametrize("case", CASES)
def test_a_later_record_opens_whole(case):
    scaler = ss.load(FOLDER / f"{case}.scaler")
    pinned = pl.read_parquet(FOLDER / f"{case}.parquet")
    assert_frame_equal(answer(scaler), pinned, rel_tol=1e-13)
    assert scaler.metadata == {"case": case}
    assert len(quietly(scaler.drift, rows(90, 30)))
    if scaler.passes == 1:
        assert quietly(scaler.update, rows(90, 30)).rows == 120
