"""A Spark DataFrame is fitted and transformed on the executors.

NumPy judges the parameters, and the same rows in a Polars frame judge the rest.
"""

import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.extend import Affine, EachColumn, stats

pytestmark = [
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas"),
    # PySpark leaves the socket of each result to the garbage collector.
    pytest.mark.filterwarnings("ignore:.*socket.socket:pytest.PytestUnraisableExceptionWarning"),
]
ROWS = 3_000


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    shop, x = random.integers(0, 300, ROWS), random.lognormal(size=ROWS)
    words = np.array(["red", "green", "late", "cheap", "box", "again", "never", "fine"])
    start = datetime(2024, 1, 1, tzinfo=UTC)
    return pl.DataFrame(
        {
            "id": np.arange(ROWS),
            "x": pl.Series(x).scatter(range(0, ROWS, 17), None).scatter([5], np.nan),
            "far": 1e9 + random.normal(size=ROWS),
            "city": pl.Series(random.choice(["St. Louis", "a`b", "Oslo"], ROWS)).scatter([3], None),
            "shop": [f"s{number}" for number in shop],
            "note": [" ".join(random.choice(words, 7)) for _ in range(ROWS)],
            "price": [f"${number:,.2f}" for number in 1000 * x],
            "at": [start + timedelta(minutes=97 * row) for row in range(ROWS)],
            "w": random.integers(0, 4, ROWS),
            "y": shop % 5 + x + random.normal(size=ROWS),
        }
    )


@pytest.fixture(scope="module")
def frame(spark, rows):
    """It has other partitions and another order than `rows`."""
    return spark.createDataFrame(rows.to_arrow()).repartition(3).cache()


def collected(frame):
    return pl.DataFrame(frame.toArrow()).sort("id")


def assert_same(found, expected, **options):
    assert_frame_equal(collected(found), expected, check_dtypes=False, **options)


def test_a_fit_agrees_with_numpy_and_brings_no_rows(frame, rows, monkeypatch):
    for way in ("toLocalIterator", "toArrow", "toPandas", "__arrow_c_stream__"):
        monkeypatch.setattr(type(frame), way, None, raising=False)
    steps = [ss.Standard("far"), ss.Log("x"), ss.Robust("x"), ss.OneHot("city")]
    scaler = ss.fit(frame, steps, where="id >= 100", weight="w")
    kept = rows.filter(pl.col("id") >= 100)
    far, x = (np.repeat(kept[name].to_numpy(), kept["w"]) for name in ("far", "x"))
    found = {row["step"]: row for row in scaler.params.to_dicts()}
    assert scaler.rows == (kept["w"] > 0).sum()
    assert found["standard"]["center"] == pytest.approx(far.mean(), abs=1e-6)
    assert found["standard"]["scale"] == pytest.approx(far.std(), rel=1e-7)
    assert found["robust"]["center"] == pytest.approx(np.nanmedian(np.log1p(x)), abs=2e-3)
    assert {"Oslo", "St. Louis", "a`b"} <= set(scaler.categories("city"))


def test_passes_may_give_the_rows_in_other_orders(spark):
    shuffled = spark.range(30_000).selectExpr("exp(id / 9000) x").orderBy("x").limit(30_000)
    shuffled = shuffled.selectExpr("x", "reflect('java.lang.Math', 'random') lot")
    scaler = ss.fit(shuffled.repartition(3, "lot"), ss.Robust("x"), exact=True)
    low, middle, high = np.quantile(np.exp(np.arange(30_000) / 9000), [0.25, 0.5, 0.75])
    assert scaler.passes > 1
    assert scaler.params.select("center", "scale").row(0) == pytest.approx(
        (middle, high - low), rel=1e-12
    )


def test_many_partitions_merge_to_the_same_bits(spark):
    """There are more than there are lanes, and some are empty."""
    many = spark.range(0, 20_000, 1, 20).where("id >= 2000").selectExpr("sqrt(id) x")
    first, second = (ss.fit(many, ss.Standard()) for _ in range(2))
    assert first.rows == 18_000 and first.params.equals(second.params)
    assert first.params["center"][0] == pytest.approx(np.sqrt(np.arange(2000, 20_000)).mean())


@pytest.mark.parametrize(("model", "time"), [("linear", None), ("tree", "at")])
def test_auto_gives_the_features_of_a_local_fit(frame, rows, model, time):
    auto, options = ss.Auto(model=model, target="y"), {"time": time, "exclude": ["id", "w"]}
    scaler, local = ss.fit(frame, auto, **options), ss.fit(rows, auto, **options)
    assert scaler.output_columns == local.output_columns
    assert_same(scaler.transform(frame), scaler.transform(rows), check_exact=True)
    assert_frame_equal(scaler.transform(rows), local.transform(rows), abs_tol=1e-4)


def test_targets_are_out_of_fold(frame, rows):
    frame, rows = frame.drop("at"), rows.drop("at")
    scaler = ss.fit(frame, ss.Target("shop", target="y"))
    local = ss.fit(rows, ss.Target("shop", target="y"))
    trained, served = local.transform(rows), local.transform(rows, training=False)
    assert (trained["shop"] != served["shop"]).mean() > 0.9
    assert_same(scaler.transform(frame), trained)
    assert_same(scaler.transform(frame.drop("y"), training=True), trained.drop("y"))
    assert_same(scaler.transform(frame, training=False), served)
    assert_same(scaler.transform(frame.drop("y")), served.drop("y"))
    with pytest.raises(Exception, match="would be encoded by their own 'y'"):
        scaler.transform(frame.coalesce(1).withColumn("far", frame.far * 2)).collect()


def test_transform_is_lazy_and_gives_the_types_of_spark(spark, frame, rows):
    steps = [ss.OneHot("city"), ss.Ordinal("shop"), ss.Dates("at"), ss.Standard("far")]
    scaler = ss.fit(rows, [*steps, ss.Tokens("note"), ss.Hash("note", n_buckets=9)])
    scaler.transform(frame.where("raise_error('It ran.') IS NULL"))
    others = ["INTERVAL 3 MONTH AS term", "map('a', id) AS tags", "parse_json('[1]') AS json"]
    made = scaler.transform(frame.selectExpr("*", *others))
    types = dict(made.dtypes)
    assert (types["city_St. Louis"], types["shop"], types["far"]) == ("smallint", "int", "double")
    assert (types["term"], types["json"]) == ("interval month", "variant")
    assert_same(made.drop("term", "tags", "json"), scaler.transform(rows), check_exact=True)


def test_inverse(frame, rows):
    scaler = ss.fit(rows, [ss.OneHot("city"), ss.Ordinal("shop"), ss.Standard("x")])
    assert_same(scaler.inverse_transform(scaler.transform(frame)), rows)


def test_fields_of_structs_and_arrays(spark):
    device = "if(id = 0, NULL, named_struct('ram', id * 2, 'os', 'x')) device"
    nested = spark.range(0, 5, 1, 1).selectExpr("id", device, "array(id + 1.0d, 0d) v")
    made = ss.fit(nested, [ss.MinMax("device.ram"), ss.Normalize("v")]).transform(nested)
    assert collected(made).to_dict(as_series=False) == {
        "id": [0, 1, 2, 3, 4],
        "device.ram": [None, 0, pytest.approx(1 / 3), pytest.approx(2 / 3), 1],
        "device.os": [None, *"xxxx"],
        "v": [[1, 0]] * 5,
    }


def test_update_drift_and_describe(frame, rows):
    early = ss.fit(rows.head(1000), ss.Standard("y"))
    scaler = early.update(frame.where("id >= 1000"))
    assert scaler.params["scale"][0] == pytest.approx(rows["y"].to_numpy().std())
    assert scaler.drift(frame)["drifted"].to_list() == [False]
    assert scaler.drift(frame.withColumn("y", frame.y + 9))["drifted"].to_list() == [True]
    found = ss.describe(frame, "y", by="city").select("city", "mean").sort("city")
    assert_frame_equal(found, rows.group_by("city").agg(mean=pl.mean("y")).sort("city"))


def test_windows_are_refused_or_made_in_this_process(frame, rows, tmp_path):
    window = ss.Window("y", by="city", over="1d")
    with pytest.raises(ss.UsageError, match="outputs of Window or Lag"):
        ss.fit(frame, [window, ss.Standard("y_mean_1d_by_city")], time="at")
    scaler = ss.fit(frame, window, time="at")
    with pytest.raises(ss.UsageError, match="Window and Lag look across"):
        scaler.transform(frame)
    scaler.write(frame, tmp_path / "out")
    assert_frame_equal(ss.scan(tmp_path / "out").collect().sort("id"), scaler.transform(rows))


def test_the_zone_of_the_session_changes_no_hour(spark, frame, tmp_path):
    """Spark writes instants as INT96, which has no zone, and shows them in its session's."""
    frame.select("id", "at", "shop", "y").write.parquet(lake := str(tmp_path / "lake"))
    scaler = ss.fit(lake, [ss.Dates("at", parts=["hour"]), ss.Target("shop", target="y")])
    expected = scaler.transform(lake).collect().sort("id")
    assert expected["at_hour"][:3].to_list() == [0, 1, 3]
    with pytest.raises(Exception, match="'at' has a time zone"):
        scaler.transform(spark.read.parquet(lake)).collect()
    in_utc = spark.read.parquet(lake).selectExpr(
        "id", "convert_timezone('UTC', at) at", "shop", "y"
    )
    assert_same(scaler.transform(in_utc), expected, check_exact=True)
    hours = ss.fit(frame, ss.Dates("at", parts=["hour"])).transform(frame)
    assert collected(hours)["at_hour"].equals(expected["at_hour"])


def test_own_steps_and_many_keys(spark):
    class Halve(EachColumn):
        def statistics(self, x):
            return [stats.extrema(x)]

        def build(self, x, found):
            return [Affine(0, 2 * found[0].max)]

    numbers = spark.range(0, 5, 1, 1).selectExpr("id", "cast(id AS decimal(5, 2)) x")
    made = ss.fit(numbers, Halve("x")).transform(numbers)
    assert collected(made)["x"].to_list() == [0, 0.125, 0.25, 0.375, 0.5]
    with pytest.raises(ss.DataError, match="max_categories"):
        ss.fit(spark.range(0, 200_000, 1, 1), ss.OneHot("id"))


def test_an_executor_of_another_version_is_refused(frame, monkeypatch):
    monkeypatch.setattr("streamscale.io.spark.tasks.__version__", "0.0.1")
    with pytest.raises(ss.ClusterError, match=r"the driver has 0\.0\.1"):
        ss.fit(frame, ss.Standard("x"))


def test_errors_keep_their_class_and_words(frame):
    with pytest.raises(ss.DataError, match="'w' holds a negative weight"):
        ss.fit(frame.withColumn("w", frame.w - 1), ss.Standard("x"), weight="w")
    with pytest.raises(ss.DataError, match="no rows"):
        ss.fit(frame.limit(0), ss.Standard("x"))
    with pytest.raises(ss.UsageError, match="Leave out scheduler"):
        ss.fit(frame, scheduler="tcp://127.0.0.1:1")
    scaler = ss.fit(pl.DataFrame({"city": [1.0, 2.0]}), ss.Standard())
    with pytest.raises(ss.DataError, match="city"):
        scaler.transform(frame)
    with pytest.raises(ss.UsageError, match="shards would lose"):
        scaler.batches(frame, 10, shard=(0, 2))


def test_through_spark_connect(spark):
    """A process has one kind of session, so another runs some of these tests as a client."""
    pytest.importorskip("grpc")
    port = {"TEST_SPARK_CONNECT_PORT": spark.conf.get("spark.connect.grpc.binding.port")}
    chosen = "brings_no_rows or types_of_spark or structs or windows or errors"
    command = [sys.executable, "-m", "pytest", __file__, "-q", "--tb=short", "-k", chosen]
    subprocess.run(command, check=True, env=os.environ | port)
