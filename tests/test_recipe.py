import pytest

import streamscale as ss
from tests.support import sample

RECIPE = """
[[step]]
kind = "robust"
columns = ["hea*", "x"]
quantile_range = [5, 95]

[[step]]
kind = "one-hot"
"""


@pytest.mark.parametrize(
    "text", [RECIPE, "\ufeff" + RECIPE.replace("\n", "\r\n"), RECIPE.replace("one-hot", "OneHot")]
)
def test_a_recipe_gives_its_steps(tmp_path, text):
    (tmp_path / "r.toml").write_bytes(text.encode())
    expected = [ss.Robust("heavy", "x", quantile_range=(5, 95)), ss.OneHot()]
    assert ss.fit(sample(), ss.read_recipe(tmp_path / "r.toml")).params.equals(
        ss.fit(sample(), expected).params
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"robust"', '"robsut"', "Step 1.*Did you mean 'robust'"),
        ("quantile_range", "quantile_rnage", "Did you mean 'quantile_range'"),
        ("columns", "column", "Did you mean 'columns'"),
        ("[5, 95]", '"5, 95"', "pair of numbers"),
        ('["hea*", "x"]', "[]", "Leave it out"),
        ('kind = "one-hot"', "", "Step 2.*no kind"),
        ("[[step]]", "[[steps]]", r"only \[\[step\]\]"),
        ('"robust"', "robust", "line 3"),
        (RECIPE, "", "no steps"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    (tmp_path / "r.toml").write_text(RECIPE.replace(old, new))
    with pytest.raises(ss.UsageError, match=message):
        ss.read_recipe(tmp_path / "r.toml")
