import json

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.support import fit, lake_of, sample


@pytest.fixture
def diff(cli):
    """Gives the changes by column and kind, the whole document, and the text."""

    def run(old, new):
        old.save("old")
        new.save("new")
        document, (status, text, _) = (
            json.loads(cli("diff", "old", "new", "--json")[1]),
            cli("diff", "old", "new"),
        )
        assert status == 0
        return {(c["column"], c["what"]): c for c in document["changes"]}, document, text

    return run


def test_the_same_rows_in_other_files_change_nothing(diff, tmp_path):
    steps = [ss.Impute("x"), ss.Standard("x", by="city"), ss.Bins("heavy"), ss.OneHot("city")]
    lakes = [lake_of(tmp_path / str(files), sample(), files) for files in (1, 5)]
    _, document, text = diff(*(fit(lake, steps) for lake in lakes))
    assert (document["changed"], document["changes"]) == (False, [])
    assert text.endswith("The two transform alike.\n")


def test_centres_scales_codes_and_outputs(diff):
    old = pl.DataFrame({"x": [0.0, 4.0, 0.0, 4.0], "c": list("bcdd"), "q": [1, 2, 3, 4]})
    new = pl.DataFrame(
        {"x": [0.0, 8.0, 0.0, 8.0], "c": ["a\x1b", "a", "b", "d"], "q": [1, 2, 3, 9]}
    )
    steps = [ss.Standard("x"), ss.Quantile("q"), ss.OneHot("c")]
    found, document, text = diff(fit(old, steps), fit(new, steps, where="q > 0"))
    assert [(found["x", what]["old"], found["x", what]["new"]) for what in ("center", "scale")] == [
        (2, 4)
    ] * 2
    assert found["c", "categories_added"]["examples"] == ["a", "a\x1b"]
    assert found["c", "categories_removed"]["examples"] == ["c"]
    assert found["c", "categories_recoded"]["examples"] == ["b (code 0 -> 2)", "d (code 2 -> 3)"]
    assert ("q", "parameters") in found
    outputs = document["output_columns"]
    assert (outputs["removed"], outputs["moved"]) == (["c_c"], ["c_b", "c_d", "q"])
    assert "2 -> 4, by +1 of the old scale" in text
    assert "New: 4 rows, by the filter q > 0." in text
    assert "\x1b" not in text


def test_groups_come_worst_first(diff):
    old = pl.DataFrame({"g": np.repeat(np.arange(500), 2), "x": [0.0, 2.0] * 500})
    shift = pl.col("g").replace_strict({7: 1, 300: 50}, default=0)
    new = old.with_columns(pl.col("x") + shift, pl.col("g").replace(0, None))
    found, _, _ = diff(*(fit(data, ss.Standard("x", by="g")) for data in (old, new)))
    assert found["x", "groups_changed"]["examples"] == [
        "g=300 (center 1 -> 51, scale 1 -> 1)",
        "g=7 (center 1 -> 2, scale 1 -> 1)",
    ]
    assert [found["x", f"groups_{how}"]["examples"] for how in ("added", "removed")] == [
        ["g=null"],
        ["g=0"],
    ]


def test_a_long_vocabulary_is_summarised(diff):
    old, new = (pl.select(c=pl.int_range(start, 50_000).cast(pl.String)) for start in (25_000, 0))
    found, _, text = diff(fit(old, ss.Ordinal("c")), fit(new, ss.Ordinal("c")))
    assert (found["c", "categories_added"]["count"], len(text) < 1000) == (25_000, True)


def test_other_steps_types_and_fills(diff):
    old = pl.DataFrame({"x": [1.0, 3.0], "c": [1, 2], "t": ["a", None], "b": [b"a", b"b"], "g": 1})
    new = old.with_columns(pl.col("c").cast(pl.String), t=pl.lit("z"), b=pl.lit(b"b"))
    shared = [
        ss.Impute("t", strategy="most_frequent", by="g", min_group_size=1),
        ss.Ordinal("c"),
        ss.Frequency("b"),
    ]
    found, document, _ = diff(
        fit(old, [*shared, ss.Standard("x")]), fit(new, [*shared, ss.MinMax("x")], dtype="float32")
    )
    assert found["x", "steps"]["new"].startswith("MinMax")
    assert found["x", "center"]["new"] == 1
    assert found["c", "categories_removed"]["count"] == 2
    assert found["t", "groups_changed"]["examples"] == ["g=1 (fill 'a' -> 'z')"]
    assert found["b", "categories_changed"]["count"] == 1
    assert "x" in document["output_columns"]["retyped"]
