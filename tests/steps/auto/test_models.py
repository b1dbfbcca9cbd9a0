"""`Auto` with a model: from a raw table to features."""

import json
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.support import lake_of

MODELS = ["linear", "tree", "embedding"]


def trips(rows=3000, seed=0):
    """The fare depends on a curve, a long category, an id, the hour and a gap."""
    random = np.random.default_rng(seed)
    effects = np.random.default_rng(9).normal(size=100)
    distance, zone = random.uniform(0, 6, rows), random.integers(0, 100, rows)
    driver, minutes = random.integers(0, 30, rows), random.integers(0, 500_000, rows)
    has_tip = random.random(rows) < 0.8
    fare = np.sin(distance) + effects[zone] + effects[driver] + (minutes // 60 % 24 < 6) + has_tip
    return pl.DataFrame(
        {
            "row": np.arange(rows) + seed * rows,
            "fare": fare + random.normal(0, 0.3, rows),
            "distance": distance,
            "tip": pl.Series(np.where(has_tip, random.random(rows), np.nan), nan_to_null=True),
            "zone": [f"z{n}" for n in zone],
            "driver_id": driver,
            "paid_by": random.choice(np.array(["card", "cash", None]), rows).tolist(),
            "start": minutes,
            "remark": [f"trip {seed} {n}" for n in range(rows)],
            "city": "Oslo",
            "extras": [["wifi", "pet"][: n % 3] for n in range(rows)],
            "place": [{"x": 1}] * rows,
        }
    ).with_columns(start=datetime(2024, 1, 1) + pl.duration(minutes="start"))


TRAIN, TEST = trips(), trips(500, 1)


def ready(model, data=TRAIN, before=(), **options):
    return ss.fit(data, [*before, ss.Auto(model=model, target="fare")], **options)


def notes(scaler):
    noted = scaler.params.drop_nulls("note").unique("column", keep="first")
    return dict(noted.select("column", "note").iter_rows())


def odd_rows():
    return TEST.head(3).with_columns(
        distance=pl.Series([None, np.inf, -1e300]),
        zone=pl.Series([None, "new", "z1"]),
        driver_id=pl.Series([None, 999, 1]),
        paid_by=pl.Series([None, "gold", "card"]),
        start=pl.Series([None, datetime(1900, 1, 1), datetime(2200, 1, 1)]),
        extras=pl.Series([None, ["new"], []]),
    )


@pytest.mark.parametrize(
    ("model", "learner"), [("linear", Ridge()), ("tree", HistGradientBoostingRegressor())]
)
@pytest.mark.parametrize("layout", [None, "%d/%m/%Y %H:%M"])
def test_a_model_learns_from_the_output(model, learner, layout):
    start = pl.col("start").dt.strftime(layout) if layout else "start"
    train, test = TRAIN.with_columns(start), TEST.with_columns(start)
    scaler = ready(model, train)
    features = scaler.transform(train, training=True).select(scaler.output_columns)
    learner.fit(features, train["fare"])
    assert learner.score(scaler.transform(test.drop("fare")), test["fare"]) > 0.85
    assert scaler.passes <= 3


@pytest.mark.parametrize("model", MODELS)
def test_the_output_is_the_features_and_then_the_target(model, tmp_path):
    scaler = ready(model)
    scaler.save(tmp_path / "s")
    for one in (scaler, ss.load(tmp_path / "s")):
        output = one.transform(TEST)
        assert output.columns == [*one.output_columns, "fare"]
        assert output["fare"].equals(TEST["fare"])
        assert all(dtype.is_numeric() for dtype in output.dtypes)
        row = one.transform_row(TEST.row(0, named=True))
        assert list(row.items()) == list(output.row(0, named=True).items())
    unused = ["row", "remark", "city", "place"]
    assert_frame_equal(scaler.transform(TEST.drop(unused)), output)
    columns = set(TEST.columns) - {"fare", "place"} | {"place.x"}
    dropped = set(scaler.params.filter(step="drop")["column"]) & columns
    assert dropped == {"row", "remark", "city", "place.x"}
    assert set(notes(scaler)) >= columns


@pytest.mark.parametrize("model", ["linear", "embedding"])
def test_no_input_gives_a_gap_or_a_huge_number(model):
    scaler = ready(model)
    matrix = scaler.transform(odd_rows()).select(scaler.output_columns).to_numpy()
    assert (abs(matrix) < 200).all()


def test_trees_get_numbers_as_they_are():
    output = ready("tree").transform(TEST)
    assert_frame_equal(output.select("distance", "tip"), TEST.select("distance", "tip"))
    assert output["start_hour"].to_list() == TEST["start"].dt.hour().to_list()


def test_trees_get_the_targets_mean_only_for_values_that_they_cannot_part():
    draw = np.random.default_rng(0).integers
    numbers = {f"n{levels}": draw(0, levels, len(TRAIN)) for levels in (100, 280)}
    texts = {f"t{levels}": draw(0, levels, len(TRAIN)).astype(str) for levels in (4, 5)}
    scaler = ready("tree", pl.DataFrame(numbers | texts).with_columns(TRAIN["fare"]))
    assert set(scaler.output_columns) == {*numbers, *texts, "n280_target", "t5_target"}


def test_embeddings_get_codes_for_missing_and_unseen():
    output = ready("embedding").transform(odd_rows())
    assert output["zone"].to_list() == [1, 0, 3]
    assert output["driver_id"].to_list() == [1, 0, 3]


def test_excluded_columns_pass_through_untouched():
    scaler = ready("linear", exclude=["row", "zone"])
    assert_frame_equal(scaler.transform(TEST).select("row", "zone"), TEST.select("row", "zone"))
    assert not [name for name in scaler.output_columns if name.startswith(("row", "zone"))]


def test_a_target_is_optional():
    scaler = ss.fit(TRAIN.drop("fare"), ss.Auto(model="linear"))
    assert scaler.transform(TEST.drop("fare")).columns == list(scaler.output_columns)


@pytest.mark.parametrize(
    "before",
    [[ss.Impute("tip"), ss.Log("tip")], [ss.Standard("distance")], [ss.Dates("start")]],
    ids=repr,
)
def test_it_finishes_what_earlier_steps_leave(before, tmp_path):
    scaler = ready("linear", before=before)
    scaler.save(tmp_path / "s")
    output = ss.load(tmp_path / "s").transform(TEST)
    assert_frame_equal(output, scaler.transform(TEST))
    assert abs(output.to_numpy()).max() < 20
    assert ("distance" in output) == isinstance(before[0], ss.Standard)


def test_a_partition_key_is_a_feature_and_still_names_its_folder(tmp_path):
    data = TRAIN.drop("place").with_columns(month=pl.col("start").dt.month())
    data.write_parquet(tmp_path / "lake", partition_by="month")
    scaler = ready("tree", tmp_path / "lake")
    scaler.write(tmp_path / "lake", tmp_path / "out", training=True)
    written = pl.read_parquet(tmp_path / "out", hive_partitioning=True)
    assert len(written) == len(data) and (written["month_value"] == written["month"]).all()
    assert "month" not in scaler.output_columns


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"total": pl.col("fare") * 1.25 + 3}, "'total' all but gives the target 'fare' away"),
        ({"tip": pl.col("tip").fill_null(-200)}, r"Missing\('tip', values=\[-200\]\)"),
        ({"day": pl.format("0{}/03/2024", pl.col("row") % 9 + 1)}, "cannot be told apart"),
    ],
)
def test_warnings(change, message):
    with pytest.warns(ss.StreamscaleWarning, match=message):
        ready("linear", TRAIN.with_columns(**change))


def test_an_update_keeps_the_choices_if_they_take_one_pass():
    plain = TRAIN.select("fare", "distance", "zone", "paid_by")
    grown = ready("tree", plain[:2000]).update(plain[2000:])
    assert_frame_equal(grown.transform(TEST), ready("tree", plain).transform(TEST))


def test_scikit_learn_trains_on_values_from_other_folds():
    features, fares = TRAIN.drop("fare", "place"), TRAIN["fare"]
    pipeline = make_pipeline(Transformer([ss.Auto(model="linear", target="fare")]), Ridge())
    assert pipeline.fit(features, fares).score(TEST.drop("fare", "place"), TEST["fare"]) > 0.85
    trained_on = pipeline[0].fit_transform(features, fares)
    assert not np.array_equal(trained_on, pipeline[0].transform(features))


def test_from_the_command_line(cli, tmp_path):
    lake = lake_of(tmp_path / "lake", TRAIN, 3)
    flags = ["--for", "linear", "--target", "fare", "--exclude", "row"]
    assert cli("scale", lake, "-o", "out", *flags, "--training", "--save", "s")[0] == 0
    expected = ready("linear", lake, exclude="row").transform(lake, training=True).collect()
    written = pl.read_parquet(tmp_path / "out", hive_partitioning=True)
    assert_frame_equal(written, expected, check_column_order=False)
    assert "most values are distinct" in json.dumps(json.loads(cli("show", "s", "--json")[1]))
    assert cli("fit", lake, "-o", "t", "--target", "fare")[0] == 2


@pytest.mark.parametrize("others", [1, 2, 60])
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_the_word_null_beside_real_gaps_is_a_gap(others, dtype):
    values = [f"v{n}" for n in range(others)] + ["null", None]
    rows = pl.DataFrame({"c": pl.Series(values * 12, dtype=dtype)})
    encoded = ss.fit(rows, ss.Auto(model="linear")).transform(rows)
    assert encoded["c_null"].to_list() == ([0] * others + [1, 1]) * 12
