import polars as pl
import pytest

import streamscale as ss

OLD = pl.DataFrame({"c": ["oak", "elm", "elm", None], "x": [1.0, 2, 3, 5]})
NEW = pl.DataFrame({"c": ["oak", "ash", "ash", "yew"], "x": [1.0, 2, 4, 8]})


@pytest.mark.parametrize(
    "step",
    [
        ss.Ordinal("c", start=2, unknown_value=0, missing_value=1),
        ss.Ordinal("c", order="frequency"),
        ss.OneHot("c"),
        ss.OneHot("c", drop="first"),
        ss.OneHot("c", min_frequency=2),
        ss.Auto("c"),
        ss.Auto("c", model="embedding"),
    ],
    ids=repr,
)
def test_old_codes_stay_and_new_ones_follow(step, tmp_path):
    ss.fit(OLD, step).save(tmp_path / "s")
    old = ss.load(tmp_path / "s")
    new = ss.fit(NEW, [step, ss.Standard("x")], keep_codes=old)
    known, width = old.categories("c"), len(old.output_columns)
    assert new.categories("c")[: len(known) + 1] == [*known, "ash"]
    assert new.output_columns[:width] == old.output_columns
    rows = OLD.filter(pl.col("c").is_in(known))
    assert new.transform(rows)[old.output_columns].equals(old.transform(rows)[old.output_columns])
    assert new.update(OLD).categories("c")[: len(known)] == known


def test_auto_keeps_a_column_that_has_become_constant():
    old = ss.fit(OLD, step := ss.Auto(model="embedding"))
    new = ss.fit(NEW.with_columns(c=pl.lit("oak")), step, keep_codes=old)
    assert new.transform(OLD)["c"].equals(old.transform(OLD)["c"])


def test_listed_and_shared_categories():
    old = ss.fit(OLD, ss.Ordinal("c"))
    listed = ss.Ordinal("c", categories=["yew", "oak", "ash"])
    assert ss.fit(NEW, listed, keep_codes=old).categories("c") == ["elm", "oak", "yew", "ash"]
    shared = ss.fit(NEW.with_columns(d="c"), ss.Ordinal("d", "c", shared=True), keep_codes=old)
    assert shared.categories("d") == shared.categories("c") == ["elm", "oak", "ash", "yew"]


def test_codes_that_cannot_be_kept_are_named():
    old = ss.fit(OLD, ss.Ordinal("c"))
    for step in (ss.Ordinal("c", start=1), ss.OneHot("c")):
        with pytest.raises(ss.UsageError, match="codes of 'c' cannot be kept"):
            ss.fit(NEW, step, keep_codes=old)
    with pytest.warns(ss.StreamscaleWarning, match="codes for 'c', which this fit does not"):
        ss.fit(NEW, ss.Standard("x"), keep_codes=old)
    with pytest.raises(ss.UsageError, match="takes a Scaler"):
        ss.fit(NEW, keep_codes="old.scaler")
