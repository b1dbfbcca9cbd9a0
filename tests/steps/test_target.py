"""Target encoding, beside scikit-learn's."""

import mmh3
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.preprocessing import TargetEncoder

import streamscale as ss
from streamscale.backends.eager.folds import folds_of
from streamscale.base.category_text import murmur3
from tests.support import fit, lake_of


def table(rows=1500, seed=0):
    random = np.random.default_rng(seed)
    city = random.zipf(1.4, rows) % 60
    y = city % 7 + random.normal(size=rows)
    return pl.DataFrame(
        {
            "id": np.arange(rows) + seed * rows,
            "city": [None if n == 3 else f"c{n + 5 * seed}" for n in city],
            "real": y + 1e6,
            "whole": y.round().astype(int),
            "two": np.where(y > 3, 7, -1),
            "flag": y > 3,
            "word": np.where(y > 3, "no", "yes"),
            "three": np.array(["a", "b", "c"])[y.astype(int) % 3],
        }
    )


DATA, NEW = table(), table(200, 1)
TARGETS = [
    ("real", "auto", "continuous"),
    ("whole", "auto", "continuous"),
    ("whole", "multiclass", "multiclass"),
    ("two", "auto", "binary"),
    ("two", "binary", "binary"),
    ("two", "continuous", "continuous"),
    ("flag", "auto", "binary"),
    ("word", "auto", "binary"),
    ("three", "auto", "multiclass"),
]


def encoded(train, rows, target, kind, smooth):
    encoder = TargetEncoder(target_type=kind, smooth=smooth)
    encoder.fit(train[["city"]].to_numpy(), train[target].to_numpy())
    return encoder.transform(rows[["city"]].to_numpy()), encoder.get_feature_names_out(["city"])


@pytest.mark.parametrize("smooth", ["auto", 0.0, 12.5])
@pytest.mark.parametrize(("target", "given", "kind"), TARGETS)
def test_serving_equals_scikit_learn(target, given, kind, smooth):
    scaler = ss.fit(DATA, ss.Target("city", target=target, target_type=given, smooth=smooth))
    expected, names = encoded(DATA, NEW, target, kind, smooth)
    assert (scaler.output_columns, scaler.passes) == (names.tolist(), 1)
    np.testing.assert_allclose(scaler.transform(NEW[["city"]]), expected, 1e-13, 1e-11)


@pytest.mark.parametrize(("target", "given", "kind"), TARGETS[:1] + TARGETS[-2:])
def test_training_equals_scikit_learn_on_the_other_folds(target, given, kind):
    scaler = ss.fit(DATA, ss.Target("city", target=target, folds=3, fold_by="id"))
    result, folds = scaler.transform(DATA, training=True), folds_of([DATA["id"]], 3)
    assert np.bincount(folds).min() > 450
    for fold in (folds == number for number in range(3)):
        expected, names = encoded(DATA.filter(~fold), DATA.filter(fold), target, kind, "auto")
        np.testing.assert_allclose(result.filter(fold)[names.tolist()], expected, 1e-13, 1e-11)


def test_a_random_target_does_not_leak():
    random = np.random.default_rng(0)
    data = pl.DataFrame(
        {
            "c": random.integers(0, 5000, 20_000),
            "x": random.random(20_000),
            "y": random.random(20_000),
        }
    )
    scaler = ss.fit(data, ss.Target("c", target="y"))
    served, trained = (scaler.transform(data, training=t) for t in (False, True))
    assert served.select(pl.corr("c", "y")).item() > 0.4
    assert abs(trained.select(pl.corr("c", "y")).item()) < 0.03


def test_training_values_are_the_same_by_every_route(tmp_path, cli):
    lake, steps = (
        lake_of(tmp_path / "lake", DATA, 3),
        [ss.Target("city", target="real"), ss.Log("id")],
    )
    ss.fit(lake, steps).save("saved")
    scaler, data = ss.load("saved"), pl.read_parquet(lake)
    expected = scaler.transform(data, training=True)
    assert not expected.equals(scaler.transform(data, training=False))
    scaler.write(lake, "out", training=True)
    assert cli("transform", "saved", lake, "-o", "typed", "--training")[0] == 0
    recast = data.cast({"id": pl.Float64, "city": pl.Categorical, "two": pl.Int8})
    for result in (
        pl.read_parquet("out"),
        pl.read_parquet("typed"),
        scaler.transform(lake, training=True).collect(),
        pl.concat(scaler.batches(lake, 99, columns=["city"], training=True)),
        pl.from_pandas(scaler.transform(data.drop("real").to_pandas(), training=True)),
        scaler.select("city").transform(recast[::-1, ::-1], training=True)[::-1],
    ):
        assert_frame_equal(result[["city"]], expected[["city"]], check_exact=True)
    with pytest.raises(ss.WriteError, match="other options"):
        scaler.write(lake, "out", training=False, mode="resume")


def test_later_steps_fit_on_the_training_values():
    scaler = ss.fit(DATA, [ss.Target("city", target="real"), ss.Standard()])
    result = scaler.transform(DATA, training=True)
    assert result["city"].mean() == pytest.approx(0, abs=1e-8) and result["real"].equals(
        DATA["real"]
    )
    assert result["city"].std(ddof=0) == pytest.approx(1)


@pytest.mark.parametrize("target", ["real", "three"])
def test_update_and_merge_give_the_training_values_of_one_fit(target, tmp_path):
    step, both = ss.Target("city", target=target), pl.concat([DATA, NEW])
    ss.fit(DATA, step).save(tmp_path / "saved")
    old, expected = ss.load(tmp_path / "saved"), ss.fit(both, step).transform(both, training=True)
    for grown in (old.update(NEW), old.merge(ss.fit(NEW, step))):
        assert_frame_equal(grown.transform(both, training=True), expected, rel_tol=1e-12)


def test_rows_with_no_target_teach_nothing():
    gappy = pl.concat([DATA, NEW.with_columns(real=None, word=None)], how="vertical_relaxed")
    for target in ("real", "word"):
        one, other = (ss.fit(data, ss.Target("city", target=target)) for data in (DATA, gappy))
        assert_frame_equal(*(x.transform(NEW[["city"]]) for x in (one, other)), rel_tol=1e-12)


@pytest.mark.parametrize("options", [{}, {"fold_by": "city"}])
def test_a_coarse_fold_key_is_named(options):
    with pytest.warns(ss.StreamscaleWarning, match="lies in one fold.*fold_by"):
        ss.fit(DATA[["city", "real"]], ss.Target("city", target="real", **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "three", "target_type": "binary"}, "has 3 classes"),
        ({"target": "word", "target_type": "continuous"}, "not numbers"),
        ({"target": "rael"}, "Did you mean 'real'"),
        ({"target": "real", "fold_by": "real"}, "would leak"),
        ({"target": "none"}, "no values to learn from"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        fit(DATA.with_columns(none=None), ss.Target("city", **options))


def test_murmur_equals_the_reference():
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("aé数\0 "), n)) for n in random.integers(0, 150, 500)]
    assert murmur3(pl.Series(texts)[3:]).tolist() == list(map(mmh3.hash, texts[3:]))


def test_folds_never_change():
    """A saved scaler would leak if a later release put a row in another fold."""
    columns = [pl.Series([0, 1, None, 2.5, 7, 8], strict=False), pl.Series([*"abc", None, "", "é"])]
    assert folds_of(columns, 100).tolist() == [48, 74, 58, 68, 6, 24]
