"""`Auto(history_by=...)`."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.cli import main
from streamscale.errors import DataError, UsageError

MODELS = ["linear", "tree", "embedding"]


def series(step=timedelta(days=1), length=120, shops=3):
    random = np.random.default_rng(0)
    times = pl.Series([datetime(2024, 1, 1) + n * step for n in range(length)])
    place, shop = np.divmod(np.arange(length * shops), shops)
    price, y = random.normal(5, 1, len(shop)), random.normal(100 * shop, 1)
    return pl.DataFrame(
        {"ts": times.gather(place), "shop": shop.astype(str), "price": price, "y": y}
    )


def events(rows=3_000):
    random = np.random.default_rng(0)
    seconds = np.sort(random.integers(0, 100 * 86_400, rows))
    return pl.DataFrame(
        {
            "ts": np.datetime64("2024-01-01", "ms") + seconds.astype("m8[s]"),
            "card_id": random.integers(0, 50, rows),
            "amount": pl.Series(random.lognormal(3, 2, rows)).scatter([5, 900], None),
            "y": random.choice(["fine", "fraud"], rows, p=[0.8, 0.2]),
        }
    )


def fit(data, keys, model="tree", **more):
    return ss.fit(data, ss.Auto(model=model, target="y", history_by=keys), time="ts", **more)


def test_a_daily_series_gets_lags_and_the_same_weekday():
    data = series().filter(pl.int_range(pl.len()) != 200)
    found = fit(data, "shop").transform(data)
    expected = data.select(pl.col("y").shift(2).over("shop"))
    assert found["y_lag2_by_shop"].to_list() == expected["y"].to_list()
    earlier = data.select("shop", pl.col("ts") + timedelta(days=7), then="y")
    pairs = data.with_columns(found["y_7d_ago_by_shop"]).join(earlier, on=["shop", "ts"])
    assert len(pairs) > 300
    assert pairs["then"].to_list() == pairs["y_7d_ago_by_shop"].to_list()
    assert found["y"].equals(data["y"])


@pytest.mark.parametrize(
    ("step", "length", "delay", "names"),
    [
        (timedelta(hours=1), 400, None, ["y_1d_ago", "y_7d_ago", "y_mean_6h"]),
        (timedelta(weeks=1), 120, None, ["y_364d_ago", "y_mean_28d"]),
        (timedelta(days=1), 120, "10d", ["y_14d_ago", "y_mean_7d"]),
    ],
)
def test_lengths_follow_the_rhythm(step, length, delay, names):
    scaler = fit(series(step, length, 1), [], label_delay=delay)
    assert set(names) <= set(scaler.output_columns)
    assert any("as one series (a row every" in note for note in scaler.params["note"].drop_nulls())


def test_events_get_counts_and_scores_in_place_of_the_keys_mean():
    data = events()
    scaler = fit(data, ["card_id"], label_delay="2d")
    names = ["ts_lag1", "ts_count_7d", "amount_zscore_28d", "y_fraud_mean_7d"]
    assert {f"{name}_by_card_id" for name in names} <= set(scaler.output_columns)
    assert "target" not in scaler.params["step"]
    last = data.row(-1, named=True)
    start, end = (last["ts"] - timedelta(days=days) for days in (9, 2))
    known = data.filter(pl.col("ts").is_between(start, end, "left"), card_id=last["card_id"])
    found = scaler.transform(data)["y_fraud_mean_7d_by_card_id"][-1]
    assert found == pytest.approx((known["y"] == "fraud").mean())


@pytest.mark.parametrize("model", MODELS)
def test_no_feature_sees_a_label_before_it_is_known(model):
    data, day = events(), datetime(2024, 3, 1)
    scaler = fit(data, ["card_id"], model, label_delay="7d")
    changed = data.with_columns(y=pl.when(pl.col("ts") < day).then("y").otherwise(pl.lit("fraud")))
    one, other = (scaler.transform(x).select(scaler.output_columns) for x in (data, changed))
    is_early = data["ts"] <= day + timedelta(days=7)
    assert_frame_equal(one.filter(is_early), other.filter(is_early))
    assert not one.equals(other)
    assert model == "tree" or np.isfinite(one.to_numpy()).all()


@pytest.mark.parametrize("model", ["linear", "tree"])
def test_a_saved_scaler_serves_what_training_saw(model, tmp_path):
    data = events()
    fit(data, ["card_id"], model, label_delay="1d").save(tmp_path / "scaler")
    scaler = ss.load(tmp_path / "scaler")
    expected = scaler.transform(data).select(scaler.output_columns).row(-1, named=True)
    record = data.drop("y").row(-1, named=True)
    served = scaler.transform_row(record, history=scaler.history(data[:-1]))
    assert served == pytest.approx(expected, nan_ok=True)


def test_the_choice_depends_on_neither_order_nor_files_nor_the_cache(tmp_path):
    data = events()
    (tmp_path / "lake").mkdir()
    for n, part in enumerate(data.sample(fraction=1, shuffle=True, seed=0).iter_slices(700)):
        part.write_parquet(tmp_path / "lake" / f"{n}.parquet")
    for _ in range(2):
        scaler = fit(tmp_path / "lake", ["card_id"], cache=tmp_path / "cache")
        assert scaler.output_columns == fit(data, ["card_id"]).output_columns


def test_a_key_of_two_columns_and_a_time_that_is_an_excluded_number():
    data = series().with_columns(ts=pl.int_range(pl.len()) // 6, aisle=pl.int_range(pl.len()) % 2)
    found = fit(data, [["shop", "aisle"]], exclude=["ts"]).transform(data)
    expected = data.select(pl.col("y").shift().over("shop", "aisle"))
    assert found["y_lag1_by_shop_aisle"].to_list() == expected["y"].to_list()
    assert found["ts"].equals(data["ts"])


def test_it_follows_other_steps_and_needs_no_target():
    steps = [
        ss.Log("amount"),
        ss.Window("amount", over="3d", stats="max"),
        ss.Auto(model="linear", history_by="card_id"),
    ]
    scaler = ss.fit(events(), steps, time="ts")
    assert "amount_zscore_28d_by_card_id" in scaler.output_columns
    assert np.isfinite(scaler.transform(events()).select(scaler.output_columns).to_numpy()).all()


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_keys_that_hardly_repeat(rows):
    data = series()
    scaler = fit(data[:rows], "shop", "linear")
    assert np.isfinite(scaler.transform(data).select(scaler.output_columns).to_numpy()).all()


@pytest.mark.parametrize("model", ["linear", "tree"])
def test_a_feature_that_the_user_made_is_not_made_again(model):
    own = [ss.Lag("y", by="shop"), ss.Window("y", by="shop", over=["7d", "all"])]
    scaler = ss.fit(
        series(), [*own, ss.Auto(model=model, target="y", history_by="shop")], time="ts"
    )
    assert {"y_lag2_by_shop", "y_mean_28d_by_shop"} <= set(scaler.output_columns)


def test_a_number_that_is_fixed_for_each_key_gives_no_empty_column():
    data = events().with_columns(limit=pl.col("card_id") / 3)
    assert set(fit(data, "card_id").transform(data)["limit_zscore_28d_by_card_id"]) == {0}


def test_names_do_not_depend_on_which_class_is_commoner():
    flags = events().with_columns(pl.col("y") == "fraud")
    one, other = (fit(x, "card_id") for x in (flags, flags.with_columns(~pl.col("y"))))
    assert one.output_columns == other.output_columns


def test_months_are_features_only_once_they_have_come_round():
    assert "ts_month" not in fit(series(length=300), "shop").output_columns
    assert "ts_month" in fit(series(length=400), "shop").output_columns


@pytest.mark.parametrize(("flag", "keys"), [("shop", ["shop"]), ("", [])])
def test_the_command_line(flag, keys, tmp_path):
    series().write_parquet(source := tmp_path / "log.parquet")
    options = ["--for", "tree", "--target", "y", "--time", "ts", "--history-by", flag]
    main(["fit", str(source), "-o", str(tmp_path / "scaler"), *options])
    assert ss.load(tmp_path / "scaler").output_columns == fit(series(), keys).output_columns


def test_mistakes_are_named():
    with pytest.raises(UsageError, match=r"history_by needs .* time='ts'"):
        ss.fit(series(), ss.Auto(model="tree", history_by=[]))
    with pytest.raises(UsageError, match="history_by goes with model="):
        ss.Auto(history_by="shop")
    with pytest.raises(UsageError, match="the time or the target"):
        fit(series(), "y")
    with pytest.raises(DataError, match="no column 'shops'"):
        fit(series(), "shops")


def test_an_amount_that_is_text_gets_the_features_of_its_number():
    data = events().with_columns(pl.col("amount").round(2))
    written = data.with_columns(amount=pl.format("${}", "amount"))
    for model in MODELS:
        expected = fit(data, "card_id", model).transform(data)
        assert "amount_zscore_28d_by_card_id" in expected
        assert_frame_equal(fit(written, "card_id", model).transform(written), expected)


def test_a_time_gives_the_same_features_as_seconds_and_as_text(tmp_path):
    scaler = fit(data := events(), "card_id")
    expected = scaler.transform(data)
    seconds = data.with_columns(pl.col("ts").dt.epoch("s"))
    assert_frame_equal(fit(seconds, "card_id").transform(seconds), expected)
    data.write_csv(tmp_path / "log.csv")
    assert_frame_equal(scaler.transform(tmp_path / "log.csv").collect(), expected)


def test_a_key_of_many_whole_numbers_is_no_feature():
    data = events().rename({"card_id": "card"})
    assert "card" not in fit(data, "card").output_columns


def test_drift_sees_a_key_change_although_it_is_no_feature():
    data = events().with_columns(card_id=pl.format("c{}", "card_id"))
    scaler, key = fit(data[:2400], "card_id"), pl.col("card_id")
    assert "card_id" not in scaler.output_columns
    for new, has_drifted in [(key, 0), (key.str.to_uppercase(), 1), (pl.when(False).then(key), 1)]:
        found = scaler.drift(data[2400:].with_columns(card_id=new))
        assert found.filter(column="card_id")["drifted"].item() == has_drifted


def test_predictions_turn_back_without_the_targets_windows():
    data, auto = series(), ss.Auto(model="tree", target="y", history_by="shop")
    scaler = ss.fit(data, [ss.Standard("y"), auto], time="ts")
    found = scaler.select("y").inverse_transform(np.array([0.0, 1.0]))
    assert found == pytest.approx([data["y"].mean(), data["y"].mean() + data["y"].std(0)])


@pytest.mark.parametrize("route", ["frame", "matrix", "stream", "file"])
def test_later_rows_without_a_history_are_warned_of(route, tmp_path):
    scaler = fit((data := series())[:300], "shop")

    def transform(rows, **options):
        if route == "file":
            rows.write_parquet(tmp_path / "rows.parquet")
            return list(scaler.batches(tmp_path / "rows.parquet", 100, **options))
        if route == "stream":
            return list(scaler.transform(rows.iter_slices(30), **options))
        return (scaler.to_matrix if route == "matrix" else scaler.transform)(rows, **options)

    with pytest.warns(ss.StreamscaleWarning, match="has no history"):
        transform(data[300:])
    transform(data[300:], history=scaler.history(data[:300]))
    transform(data, **({"where": "ts > '2024-04-25'"} if route == "file" else {}))
    with pytest.raises(DataError, match="history="):
        scaler.transform(data[300:].drop("y"))
