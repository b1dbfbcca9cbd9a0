"""Which columns a step takes, and what its outputs are called."""

import polars as pl
import polars.selectors as cs
import pytest

import streamscale as ss
from tests.support import fit


def test_names_are_literal():
    frame = pl.DataFrame({"*": [0, 2], "^a$": [0, 4], "a": [7, 9], "": [0, 8], "^.*$": ["p", "q"]})
    result = ss.fit(frame, [ss.MaxAbs("*", "^a$", ""), ss.OneHot("^.*$")]).transform(frame)
    assert result.to_dict(as_series=False) == {
        "*": [0, 1],
        "^a$": [0, 1],
        "a": [7, 9],
        "": [0, 1],
        "^.*$_p": [1, 0],
        "^.*$_q": [0, 1],
    }


@pytest.mark.parametrize(
    ("steps", "options", "taken"),
    [
        (ss.Standard(), {}, ["id", "x", "heavy", "n"]),
        (ss.Standard(), {"exclude": ["id", cs.starts_with("h")]}, ["x", "n"]),
        (ss.Standard(cs.numeric() - cs.float(), "x"), {}, ["id", "x", "n"]),
        (ss.Standard(["x", "day"]), {}, ["x", "day"]),
        (
            [ss.Ordinal(), ss.OneHot("n"), ss.Standard()],
            {"exclude": "id"},
            ["city", "n", "x", "heavy"],
        ),
        ([ss.Ordinal("city"), ss.Standard("city")], {}, ["city", "city"]),
        (ss.Standard(by="n"), {"exclude": ["id", "heavy"]}, None),
    ],
)
def test_which_columns_a_step_takes(lake, steps, options, taken):
    columns = fit(lake, steps, **options).params["column"]
    assert columns.to_list() == taken if taken else set(columns) == {"x"}


def test_an_output_name_that_collides_is_an_error():
    with pytest.raises(ss.DataError, match="'a_b'"):
        ss.fit(pl.DataFrame({"a": ["b"], "a_b": [1]}), ss.OneHot("a"))
    with pytest.raises(ss.DataError, match="'a_missing'"):
        ss.fit(pl.DataFrame({"a": [1], "a_missing": [1]}), ss.Impute("a", indicator=True))
    scaler = ss.fit(pl.DataFrame({"a": ["b"]}), ss.OneHot("a"))
    with pytest.raises(ss.DataError, match="already has the output column 'a_b'"):
        scaler.transform(pl.DataFrame({"a": ["b"], "a_b": [1]}))
