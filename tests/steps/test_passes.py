"""How many passes a list of steps takes."""

import pytest

import streamscale as ss
from tests.support import sample


@pytest.mark.parametrize(
    ("steps", "passes"),
    [
        ([ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")], 1),
        (
            [
                ss.Impute("x"),
                ss.Log("x"),
                ss.Clip("x", lower=0),
                ss.Robust("x"),
                ss.Clip("x", upper=3),
            ],
            1,
        ),
        ([ss.Clip("x"), ss.Impute("x"), ss.Standard("x")], 2),
        ([ss.Clip("x"), ss.Standard("x"), ss.Bins("x"), ss.OneHot("x")], 4),
    ],
)
def test_passes_are_counted_and_a_stream_is_refused_unread(steps, passes):
    frame = sample(300)
    assert ss.fit(frame, steps).passes == passes
    reader = frame.to_arrow().to_reader()
    if passes == 1:
        assert ss.fit(reader, steps).rows == 300
    else:
        with pytest.raises(ss.UsageError, match="only once"):
            ss.fit(reader, steps)
        assert len(reader.read_all()) == 300
