"""`Auto` with a model makes features of text, picks crosses, and tells ids from measures."""

import uuid
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from sklearn.linear_model import Ridge

import streamscale as ss
from streamscale.steps.categories import is_named_like_id
from tests.backends.cases import run_onnx

WORDS = np.array([a + b + "ing" for a in "bcdfghklmn" for b in ("ar", "el", "ol", "un", "ip")])


def reviews(rows, seed):
    random = np.random.default_rng(seed)
    drawn = random.integers(0, len(WORDS), (rows, 6))
    y = (drawn < 10).sum(axis=1) + random.normal(0, 0.2, rows)
    return pl.DataFrame({"text": [None, "", *map(" ".join, WORDS[drawn[2:]])], "y": y})


def titles(rows=3000):
    random = np.random.default_rng(0)
    drawn = reviews(400, 0)[random.integers(0, 400, rows)]
    return drawn.with_columns(pl.col("y") + random.normal(0, 0.5, rows))


def rides(rows, seed, joint=3):
    random = np.random.default_rng(seed)
    hours, is_working = random.integers(0, 24 * 300, rows), random.random(rows) < 0.6
    heat, kind = random.normal(size=rows), random.choice(["a", "b", "c"], rows)
    together = (hours % 24 == 8) * 2 * is_working + (heat > 0) * (kind == "a")
    y = joint * together + heat + is_working + random.normal(0, 0.3, rows)
    table = pl.DataFrame({"at": hours, "working": is_working, "heat": heat, "kind": kind, "y": y})
    return table.with_columns(at=datetime(2024, 1, 1) + pl.duration(hours="at"))


def score(scaler, train, test):
    fitted = Ridge().fit(scaler.transform(train)[scaler.output_columns], train["y"])
    return fitted.score(scaler.transform(test)[scaler.output_columns], test["y"])


def assert_served_alike(scaler, rows, path):
    scaler.save(path)
    for data in rows, rows.drop("y"):
        made = scaler.transform(data)
        assert_frame_equal(ss.load(path).transform(data), made, check_exact=True)
        assert_allclose([list(scaler.transform_row(x).values()) for x in data.to_dicts()], made)


@pytest.mark.parametrize("model", ["linear", "tree", "embedding"])
@pytest.mark.parametrize("target", ["y", None])
def test_free_text_gives_features(model, target, tmp_path):
    train, test = reviews(1000, 0), reviews(300, 1)
    scaler = ss.fit(train, ss.Auto("text", model=model, target=target))
    assert score(scaler, train, test) > 0.7 and scaler.passes <= 3
    assert_served_alike(scaler, test.head(5), tmp_path / "s")


@pytest.mark.parametrize("time", [None, "day"])
def test_a_new_category_is_known_by_its_words(time, tmp_path):
    train = titles().with_columns(day=pl.int_range(3000) // 100)
    test = reviews(300, 1).with_columns(day=pl.lit(40, pl.Int64))
    scaler = ss.fit(train, ss.Auto("text", model="linear", target="y"), time=time)
    made = scaler.transform(test)
    assert np.corrcoef(made["text_words_sum"], test["y"])[0, 1] > 0.7
    assert_served_alike(scaler, test.head(5), tmp_path / "s")


def test_a_categorys_words_never_carry_its_own_targets():
    rows = titles()
    is_own = pl.col("text") == rows["text"][0]
    changed = rows.with_columns(y=pl.when(is_own).then(pl.col("y") + 5).otherwise("y"))
    steps = ss.Auto(model="tree", target="y")
    made = [
        ss.fit(x.with_columns(z=np.sin(np.arange(3000))), steps).transform(
            rows.drop("y").filter(is_own).with_columns(z=0.0)
        )
        for x in (rows, changed)
    ]
    assert_allclose(made[0]["text_words_sum"], made[1]["text_words_sum"])
    assert (made[0]["text"] < made[1]["text"]).all()


@pytest.mark.parametrize(
    "spell",
    [lambda n: str(uuid.UUID(int=n**7 % 2**128)), "ORD-{}".format, "https://shop.test/a/{}".format],
)
def test_ids_are_dropped_in_silence(spell):
    rows = reviews(500, 0).with_columns(
        text=pl.Series(map(spell, range(10**6, 10**6 + 500))), x="y"
    )
    assert ss.fit(rows, ss.Auto(model="tree")).output_columns == ["y", "x"]


def test_one_warning_names_all_the_columns_that_are_lost():
    ragged = [[1.0] * (n % 3 + 1) for n in range(30)]
    rows = pl.DataFrame({"x": np.sin(range(30)), "a": ragged, "b": ragged, "same": 1})
    with pytest.warns(ss.StreamscaleWarning) as caught:
        ss.fit(rows, ss.Auto(model="tree"))
    [message] = [str(warning.message) for warning in caught]
    assert "'a'" in message and "'b'" in message and "same" not in message


@pytest.mark.parametrize("layout", [None, "%Y-%m-%d %H:%M"])
def test_a_linear_model_gets_the_crosses_that_matter(layout, tmp_path):
    at = pl.col("at").dt.strftime(layout) if layout else "at"
    train, test = rides(4000, 0).with_columns(at), rides(1000, 1).with_columns(at)
    scaler = ss.fit(train, ss.Auto(model="linear", target="y"))
    crosses = {name.rpartition("_")[0] for name in scaler.output_columns if "_x_" in name}
    assert crosses == {"at_hour_x_working", "heat_x_kind"}
    assert score(scaler, train, test) > 0.93 and scaler.passes <= 3
    gaps = test.head(2).with_columns(pl.exclude("y").shift())
    assert_served_alike(scaler, pl.concat([gaps, test.head(5)]), tmp_path / "s")


def test_crosses_are_exported():
    rows = rides(2000, 0).drop("at")
    scaler = ss.fit(rows, ss.Auto(model="linear", target="y"))
    assert any("_x_" in name for name in scaler.output_columns)
    served = scaler.to_matrix(rows, training=False)
    assert_allclose(run_onnx(scaler, rows, matrix=True)[0], served, atol=1e-9)


def test_effects_that_only_add_up_get_no_cross():
    scaler = ss.fit(rides(4000, 0, joint=0), ss.Auto(model="linear", target="y"))
    assert not [name for name in scaler.output_columns if "_x_" in name]


@pytest.mark.parametrize("y", [1.0, "yes"])
def test_a_constant_target_gets_no_cross(y):
    rows = rides(1000, 0).with_columns(y=pl.lit(y))
    scaler = ss.fit(rows, ss.Auto(model="linear", target="y"))
    assert not [name for name in scaler.output_columns if "_x_" in name]


def test_measures_that_rise_by_one_are_no_row_numbers():
    steps = np.arange(60)
    rows = pl.DataFrame({"Year": steps + 1961, "anno": steps + 1961, "age": steps, "row": steps})
    rows = rows.with_columns(lines_of_code=steps**2 + 7)
    kept = ss.fit(rows, ss.Auto(model="tree")).output_columns
    assert kept == ["Year", "anno", "age", "lines_of_code"]


def test_names_of_counts_are_no_names_of_ids():
    ids = ["user_id", "zip_code", "id_number", "code_of_country", "size_code", "customerKey"]
    counts = ["lines_of_code", "num_ids", "key_count", "code_length", "key_presses", "bugs_per_key"]
    assert list(filter(is_named_like_id, ids + counts)) == ids


def test_more_users_than_can_be_counted_are_still_a_feature():
    random, users = np.random.default_rng(0), 120_000
    user = random.permutation(np.arange(users).repeat(3)) * 7
    rows = pl.DataFrame({"user_id": user, "x": random.random(len(user)), "y": np.sin(user)})
    rows = rows.with_columns(
        pl.col("y") + random.normal(size=len(user)), order_id=pl.int_range(pl.len()) * 5
    )
    made = ss.fit(rows, ss.Auto(model="tree", target="y")).transform(rows)
    assert made.columns == ["user_id", "user_id_frequency", "x", "y"]
    assert np.corrcoef(made["user_id"], made["y"])[0, 1] > 0.2
