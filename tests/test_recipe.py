import polars as pl
import pytest
from sklearn.base import clone

import streamscale as ss
from streamscale.sklearn import Transformer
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


WHOLE = """
[fit]
exclude = ["lea*"]
where = "day < 3"
weight = "w"
time = "day"
exact = true
threads = 1
cache = "cache"

[[step]]
kind = "standard"
"""
LOG = pl.DataFrame({"day": [1, 2, 3], "w": [1, 3, 1], "x": [0.0, 4, 100], "leak": [1.0, 2, 3]})


@pytest.fixture
def whole(tmp_path):
    LOG.write_parquet(tmp_path / "log.parquet")
    (tmp_path / "job").mkdir()
    (tmp_path / "job/r.toml").write_text(WHOLE)
    return tmp_path / "job/r.toml"


def centers(scaler):
    return dict(scaler.params.select("column", "center").rows())


def test_a_recipe_holds_the_whole_fit(whole, cli, tmp_path):
    recipe, log = ss.read_recipe(whole), tmp_path / "log.parquet"
    assert "Read 1 file" in cli("fit", "log.parquet", "-o", "s", "--recipe", "job/r.toml")[1]
    assert centers(ss.load(tmp_path / "s")) == centers(scaler := ss.fit(log, recipe))
    assert (centers(scaler)["x"], scaler.files_reused) == (3, 1)
    assert "leak" not in ss.fit(log, [*recipe, ss.MinMax()]).output_columns
    assert (tmp_path / "job/cache").is_dir()


def test_arguments_and_flags_override_a_recipe(whole, cli, tmp_path):
    given = {"where": "day > 1", "exclude": "x", "exact": False}
    scaler = ss.fit(tmp_path / "log.parquet", ss.read_recipe(whole), **given)
    assert centers(scaler)["leak"] == 2.25 and "x" not in centers(scaler)
    flags = "--where", "day > 1", "--exclude", "x", "--no-exact", "--threads", "2"
    assert cli("fit", "log.parquet", "-o", "s", "--recipe", "job/r.toml", *flags)[0] == 0
    assert centers(loaded := ss.load(tmp_path / "s")) == centers(scaler)
    assert not loaded._fit.settings.exact and not scaler._fit.settings.exact


def test_options_alone_leave_the_steps_to_auto(whole, cli, tmp_path):
    whole.write_text("[fit]\nexclude = 'leak'")
    assert ss.fit(LOG, ss.read_recipe(whole)).params.equals(ss.fit(LOG, exclude="leak").params)
    assert cli("fit", "log.parquet", "-o", "s", "--recipe", "job/r.toml", "--for", "tree")[0] == 0
    assert "leak" not in ss.load(tmp_path / "s").output_columns


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("exclude", "exlude", "Did you mean 'exclude'"),
        ("true", '"false"', "true or false"),
        ("[fit]", "[[fit]]", "only one"),
        ('["lea*"]', "3", "exclude must list"),
        ('"standard"', '"standard"\nexclude = "x"', r"Put it under \[fit\]"),
    ],
)
def test_mistakes_in_the_options_are_named(whole, old, new, message):
    whole.write_text(WHOLE.replace(old, new))
    with pytest.raises(ss.UsageError, match=message):
        ss.read_recipe(whole)


def test_options_are_never_silently_dropped(whole):
    recipe = ss.read_recipe(whole)
    with pytest.raises(ss.UsageError, match=r"not its \[fit\]"):
        clone(Transformer(recipe)).fit(LOG)
    whole.write_text("[fit]\nexclude = 'x'")
    with pytest.raises(ss.UsageError, match="Two recipes give exclude"):
        ss.fit(LOG, recipe + ss.read_recipe(whole))
