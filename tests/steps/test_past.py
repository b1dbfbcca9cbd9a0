"""`Window`, `Lag`, and the time of a fit."""

import json
import pickle
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.reports.diff import Difference
from tests.support import fit

LOG = pl.DataFrame(
    {
        "t": [datetime(2024, 1, day) for day in (13, 14, 15, 16, 17, 18)],
        "k": ["a", "b", "a", "a", "b", "a"],
        "y": [1.0, 0.0, 0.0, 1.0, 1.0, 0.0],
        "x": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
        "shop": ["p", "q", "r", "p", "q", "r"],
    }
)
TARGET = ss.Target("shop", target="y")
T = pl.col("t")


def made(steps, data=LOG, **options):
    return fit(data, steps, time="t", **options).transform(data)


def test_new_columns_follow_their_own_and_are_named_as_spelt():
    steps = [
        ss.Window("x", by="k", over=["48h", timedelta(days=3), "all"], stats="sum"),
        ss.Lag("shop", by=["k", "y"]),
        ss.Lag("t", n=[1, 2]),
    ]
    result = made(steps)
    assert result.columns == [
        *("t", "t_lag1", "t_lag2", "k", "y", "x"),
        *("x_sum_48h_by_k", "x_sum_3d_by_k", "x_sum_all_by_k", "shop", "shop_lag1_by_k_y"),
    ]
    assert_frame_equal(result[LOG.columns], LOG)
    assert result["x_sum_48h_by_k"].to_list() == [0, 0, 1, 4, 0, 8]
    assert result["x_sum_all_by_k"].to_list() == [0, 0, 1, 5, 2, 13]
    assert result["shop_lag1_by_k_y"].to_list() == [None, None, None, "p", None, "r"]
    assert result["t_lag2"].to_list() == [None, None, *[172_800] * 4]


def test_by_default_numbers_are_taken_but_not_keys_targets_or_the_time():
    data = LOG.with_columns(T.dt.epoch("s"), k=pl.col("k").rank("dense"))
    scaler = fit(data, [ss.Window(), ss.Lag(by="k"), TARGET], time="t")
    assert scaler.output_columns == ["x_lag1_by_k", "x_mean_7d", "shop"]


@pytest.mark.parametrize(
    "time",
    [
        T.dt.date(),
        T.dt.cast_time_unit("ms"),
        T.dt.cast_time_unit("ns"),
        T.dt.replace_time_zone("Asia/Tokyo"),
        T.dt.strftime("%d/%m/%Y %H:%M"),
        T.dt.strftime("%Y-%m-%dT%H:%M:%S+02:00").cast(pl.Categorical),
        T.dt.epoch("s"),
        T.dt.epoch("ms") * 1.0,
        T.dt.epoch("ns"),
    ],
    ids=str,
)
def test_every_kind_of_time_gives_the_same_features(time):
    steps = [ss.Window("x", over="2d", delay="1d", stats="sum"), ss.Lag("t", by="k")]
    result = made(steps, LOG.with_columns(time))
    assert result["x_sum_2d"].to_list() == [0, 0, 1, 3, 6, 12]
    assert (result["t_lag1_by_k"] / 86_400).to_list() == [None, None, 2, 1, 3, 2]


def test_nanoseconds_keep_their_order():
    times = pl.Series(np.array([2, 1, 3]) + 1_700_000_000 * 10**9).cast(pl.Datetime("ns"))
    data = pl.DataFrame({"t": times, "x": [20, 10, 30]})
    assert made(ss.Lag("x"), data)["x_lag1"].to_list() == [10, None, 20]


def test_a_time_in_an_unknown_unit_takes_lengths_in_that_unit():
    data = LOG.with_columns(t=pl.Series([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]))
    result = made([ss.Window("x", over=0.2, stats="sum"), ss.Lag("t")], data)
    assert result["x_sum_0.2"].to_list() == [0, 1, 3, 6, 12, 24]
    assert result["t_lag1"].to_list() == [None, *[0.1] * 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss.fit(LOG, ss.Window("x")), "Window needs to know each row's time"),
        (lambda: ss.fit(LOG, ss.Lag()), "Lag needs to know each row's time"),
        (lambda: ss.fit(LOG, TARGET, label_delay="1d"), "label_delay needs time"),
        (lambda: ss.Window(over="1mo"), "months or years"),
        (lambda: ss.Window(over="3M"), "months or years"),
        (lambda: ss.Window(over="0d"), "would hold no row"),
        (lambda: ss.Window(over=[]), "empty list"),
        (lambda: ss.Window(over=None), "takes a length of time"),
        (lambda: ss.Window(stats="median"), "not known"),
        (lambda: ss.Lag(delay="-1d"), "not negative"),
        (lambda: ss.Lag(delay=timedelta(-1)), "not negative"),
        (lambda: ss.Lag(n=0), "whole number from 1"),
        (lambda: made(ss.Window("x", over=7)), "has no unit"),
        (lambda: made(ss.Window("x", over="1ns")), "finer than the times"),
        (lambda: made(ss.Window("x", over="99999999w")), "too long"),
        (lambda: made(ss.Window("x"), LOG.with_columns(T.dt.day())), "not plainly a time"),
        (
            lambda: made(ss.Window("x"), LOG.with_columns(T.dt.strftime("%Y%m%d%H").cast(int))),
            "not plainly a time",
        ),
        (lambda: made([ss.Lag("x"), ss.Window("x_lag1")]), "what the lag step makes"),
        (lambda: made([TARGET, ss.Lag("shop")]), "what the target step makes"),
        (lambda: made([ss.Window("y", stats="zscore"), TARGET]), "would leak into 'y_zscore_7d'"),
        (lambda: made([ss.Lag("x", by="y"), TARGET]), "would leak into 'x_lag1_by_y'"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(ss.UsageError, match=message):
        call()


@pytest.mark.parametrize(
    ("time", "message"),
    [
        (T.dt.time(), "time needs dates"),
        (pl.col("shop"), "No known format"),
        (pl.lit("01/02/2024"), "Day and month"),
        (pl.Series(["2024-01-01 10:00Z", "2024-01-01 11:00"] * 3), "Only some"),
    ],
    ids=str,
)
def test_a_column_that_is_no_time_is_refused(time, message):
    with pytest.raises(ss.DataError, match=message):
        fit(LOG.with_columns(t=time), ss.Lag("x"), time="t")


@pytest.mark.parametrize(
    "layout", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y at %H", "%d/%m/%Y %R %Z", "%FT%T%:z", "%s"]
)
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_dates_step_says_how_the_time_is_written(layout, is_stream, tmp_path):
    times = [datetime(2024, month, day) for month, day in [(1, 2), (2, 1), (1, 3), (3, 1), (1, 9)]]
    texts = pl.Series(times).dt.replace_time_zone("UTC").dt.to_string(layout)
    log = pl.DataFrame({"t": texts, "x": [1.0, 4.0, 2.0, 5.0, 3.0]})
    steps = [ss.Lag("x"), ss.Dates("t", parts="month", format=layout)]
    fit(iter([log]) if is_stream else log, steps, time="t").save(tmp_path / "scaler")
    made = ss.load(tmp_path / "scaler").transform(log)
    assert made["x_lag1"].to_list() == [None, 3, 1, 4, 2]
    assert made["t_month"].to_list() == [1, 2, 1, 3, 1]


@pytest.mark.parametrize("layout", ["%d %B %y", "%d/%m/%y", "%D"])
def test_a_declared_time_with_short_years_keeps_its_order(layout):
    texts = pl.Series([date(year, 2, 1) for year in range(1967, 1971)]).dt.to_string(layout)
    log = pl.DataFrame({"t": texts, "x": [0.0, 1.0, 2.0, 3.0]})
    steps = [ss.Lag("x"), ss.Dates("t", format=layout)]
    assert fit(log, steps, time="t").transform(log)["x_lag1"].to_list() == [None, 0, 1, 2]
    with pytest.raises(ss.DataError, match="its last_year"):
        fit(iter([log]), steps, time="t")


def test_a_declared_time_may_have_offsets_or_no_values():
    steps = [ss.Lag("x"), ss.Dates("t", format="%d/%m/%Y")]
    for texts, lags in [
        (["01/02/2024 10:00 +0000", "01/02/2024 11:00 +0500"], [1, None]),
        (["NA", ""], [None, None]),
    ]:
        log = pl.DataFrame({"t": texts, "x": [0.0, 1.0]})
        assert fit(log, steps, time="t").transform(log)["x_lag1"].to_list() == lags
    with pytest.raises(ss.DataError, match="does not read all"):
        fit(log.with_columns(t=pl.lit("soon")), steps, time="t")


@pytest.mark.parametrize(
    ("fitted", "later"),
    [(T, T.dt.replace_time_zone("UTC")), (T.dt.day(), T.dt.day() / 2), (T.dt.day(), T)],
    ids=str,
)
def test_later_times_of_another_kind_are_refused(fitted, later):
    scaler = fit(LOG.with_columns(fitted), ss.Lag("x"), time="t")
    with pytest.raises(ss.DataError, match="Column 't'"):
        scaler.transform(LOG.with_columns(later))


@pytest.mark.parametrize("last", [TARGET, ss.Auto(model="tree", target="y")], ids=repr)
def test_the_past_of_a_target_waits_for_its_label(last):
    steps = [
        ss.Window("y", "x", over="all", stats="sum", delay="1d"),
        ss.Lag("y", delay="3d"),
        last,
    ]
    scaler = fit(LOG, steps, time="t", label_delay="2d")
    result = scaler.transform(LOG)
    assert result["y_sum_all"].to_list() == [0, 0, 0, 1, 1, 1]
    assert result["x_sum_all"].to_list() == [0, 0, 1, 3, 7, 15]
    assert result["y_lag1"].to_list() == [None, None, None, None, 1, 0]
    assert {"y_sum_all", "y_lag1"} <= {*scaler.output_columns}
    assert "y" not in scaler.output_columns
    assert "adds y_sum_all, with a delay of 1d; waits for label_delay" in scaler.params["note"]


def test_what_shares_a_column_with_the_target_waits_too():
    steps = [ss.Derive(twice="y * 2"), ss.Lag("twice"), TARGET]
    assert made(steps, label_delay="2d")["twice_lag1"].to_list() == [None, None, None, 2, 0, 0]
    steps = [ss.Lag("x"), ss.Derive(big="x > 3"), ss.Target("shop", target="big")]
    assert made(steps, label_delay="2d")["x_lag1"].to_list() == [None, None, None, 1, 2, 4]


def test_data_without_the_target_keeps_its_past_in_place():
    scaler = fit(LOG, [ss.Lag("y"), ss.Standard("y"), TARGET], time="t")
    history, last = scaler.history(LOG[:5]), LOG[5:]
    served = scaler.transform(last.drop("y"), history=history)
    assert served.columns == ["t", "k", "y_lag1", "x", "shop"]
    assert_frame_equal(served, scaler.transform(LOG, training=False)[5:].drop("y"))


def test_a_label_is_refused_if_its_past_does_not_wait():
    with pytest.warns(ss.StreamscaleWarning, match="No step names a target"):
        hasty = ss.fit(LOG, ss.Lag("y", delay="1d"), time="t", label_delay="2d")
    with pytest.raises(ss.UsageError, match=r"leak into 'y_lag1'.*delay of at least"):
        next(iter(hasty.batches(LOG, 6, label="y")))
    patient = fit(LOG, ss.Lag("y", delay="2d"), time="t", label_delay="2d")
    [(features, labels)] = patient.batches(LOG, 6, columns=["y"], label="y")
    assert_allclose(features, [[np.nan]] * 3 + [[1], [0], [0]])
    assert_allclose(labels, LOG["y"])


@pytest.mark.parametrize("columns", [(), ("x_lag1",), (cs.contains("lag"),)], ids=str)
def test_later_steps_take_the_new_columns(columns):
    steps = [ss.Lag("x"), ss.Impute(*columns, strategy="mean"), ss.Standard(*columns)]
    filled = np.array([6.2, 1, 2, 4, 8, 16])
    assert_allclose(made(steps)["x_lag1"], (filled - filled.mean()) / filled.std())


@pytest.mark.parametrize("auto", [ss.Auto(), ss.Auto(model="linear")], ids=repr)
def test_auto_takes_the_new_columns(auto):
    scaler = fit(LOG, [ss.Lag("x", "shop"), auto], time="t")
    treated = scaler.params.filter(pl.col("step") != "lag")["column"]
    assert {"x", "x_lag1", "shop_lag1"} <= {*treated}


def test_earlier_steps_change_what_is_looked_back_on():
    steps = [ss.Missing("x", "k", values=[2, "b"]), ss.MaxAbs("x"), ss.Lag("x", by="k")]
    data = LOG.with_columns(k=pl.Series(["a", "b", None, "a", "b", "a"]))
    assert (made(steps, data)["x_lag1_by_k"] * 32).to_list() == [None, None, None, 1, 4, 8]


def test_select_and_drop_go_by_the_column_that_is_looked_back_on():
    steps = [ss.Window("x", by="k", stats="zscore"), ss.Lag("t", "y"), ss.OneHot("k"), ss.Dates()]
    scaler = fit(LOG, steps, time="t")
    whole = scaler.transform(LOG)
    for part in (scaler.select("x"), scaler.drop("t", "k", "y")):
        assert (part.input_columns, part.output_columns) == (["t", "k", "x"], ["x_zscore_7d_by_k"])
        assert_frame_equal(part.transform(LOG)[part.output_columns], whole[part.output_columns])
    assert scaler.select("k").transform_row({"k": "a"}) == {"k_a": 1, "k_b": 0}
    assert fit(LOG, [ss.Lag("x"), ss.MaxAbs("y")], time="t").drop("x").input_columns == ["y"]


def test_the_inverse_drops_the_new_columns():
    steps = [ss.Window("x", by="k", stats="zscore"), ss.Lag("t"), ss.Impute("t_lag1")]
    scaler = fit(LOG, [*steps, ss.Standard(), ss.OneHot("k")], time="t")
    assert_frame_equal(scaler.inverse_transform(scaler.transform(LOG)), LOG)


def test_scalers_merge_only_with_equal_clocks():
    steps = [ss.Lag("y"), ss.Standard("x")]
    first = fit(LOG[:3], steps, time="t", label_delay="1d")
    merged = first.merge(fit(LOG[3:], steps, time="t", label_delay="24h"))
    assert_frame_equal(merged.transform(LOG), made(steps, label_delay="1d"))
    other = fit(LOG[3:], steps, time="t", label_delay="2d")
    with pytest.raises(ss.UsageError, match=r"times differ.*label_delay='1d'.*label_delay='2d'"):
        first.merge(other)
    changes = Difference.of(first._fit, other._fit).changes
    assert [(x.column, x.new) for x in changes if x.what == "time"] == [
        ("t", "time='t', label_delay='2d'")
    ]
    with pytest.raises(ss.UsageError, match="times differ"):
        fit(LOG, ss.Standard("x")).merge(fit(LOG, ss.Standard("x"), time="t"))


def test_the_time_may_be_a_partition_key(tmp_path):
    LOG.with_columns(T.dt.date()).write_parquet(tmp_path / "lake", partition_by="t")
    scaler = fit(tmp_path / "lake", ss.Lag("x", delay="1d"), time="t")
    assert scaler.transform(tmp_path / "lake").collect()["x_lag1"].to_list() == [
        *(None, None, 1, 2, 4, 8)
    ]
    record = {"t": date(2024, 1, 19), "x": 0.0}
    assert scaler.transform_row(record, history=scaler.history(tmp_path / "lake"))["x_lag1"] == 16


def test_a_recipe_on_the_command_line(tmp_path, capsys):
    from streamscale.cli import main

    LOG.write_csv(tmp_path / "log.csv")
    (tmp_path / "steps.toml").write_text(
        """step = [
            {kind = "window", columns = ["y"], by = "k", over = ["3d", "all"], stats = ["sum"]},
            {kind = "lag", columns = ["x"], n = [1, 2]},
            {kind = "target", columns = ["shop"], target = "y"},
        ]"""
    )
    flags = ["--time", "t", "--label-delay", "1d", "--recipe", tmp_path / "steps.toml", "--json"]
    main(list(map(str, ["fit", tmp_path / "log.csv", "-o", tmp_path / "s", *flags])))
    facts = json.loads(capsys.readouterr().out)
    assert (facts["time"], facts["label_delay"]) == ("t", "1d")
    result = ss.load(tmp_path / "s").transform(tmp_path / "log.csv").collect()
    assert result["y_sum_all_by_k"].to_list() == [0, 0, 1, 1, 0, 2]
    assert result["x_lag2"].to_list() == [None, None, 1, 2, 4, 8]


def test_a_transformer_sees_the_rows_that_it_was_fitted_on():
    from streamscale.sklearn import Transformer

    rows, y = LOG.drop("y").to_pandas(), LOG["y"].to_numpy()
    steps = [ss.Lag("y", "x"), ss.Target("shop", target="y")]
    transformer = Transformer(steps, time="t", label_delay="1d").set_output(transform="pandas")

    train = transformer.fit_transform(rows[:4], y[:4])
    both = pd.concat([train, transformer.transform(rows[4:])])
    assert list(both) == list(transformer.get_feature_names_out())
    assert list(both) == ["t", "k", "x", "x_lag1", "shop", "y_lag1"]
    assert_allclose(both["x_lag1"], [np.nan, 1, 2, 4, 8, 16])
    assert_allclose(both["y_lag1"], [np.nan, np.nan, 1, 0, 0, 1])
    assert_allclose(transformer.transform(rows[:4])["y_lag1"], train["y_lag1"])
    with pytest.raises(ss.UsageError, match="TimeSeriesSplit"):
        transformer.transform(rows[2:])


@pytest.mark.parametrize("sparse_output", [False, True])
def test_each_split_by_time_gets_the_features_of_the_whole_log(sparse_output):
    from sklearn.model_selection import TimeSeriesSplit

    from streamscale.sklearn import Transformer

    random = np.random.default_rng(0)
    days, y = np.sort(random.integers(0, 9, 60)), random.random(60)  # Splits fall within a day.
    rows = pl.DataFrame({"day": days, "shop": random.choice(["p", "q"], 60)})
    steps = [ss.Window("y", over=3, stats="sum"), ss.Target("shop", target="y")]
    expected = np.array([y[(day - 4 <= days) & (days < day - 1)].sum() for day in days])
    for train, test in TimeSeriesSplit(3, test_size=3).split(y):
        transformer = Transformer(steps, time="day", label_delay=1, sparse_output=sparse_output)
        first = transformer.fit_transform(rows[train], y[train])
        later = pickle.loads(pickle.dumps(transformer)).transform(rows[test])
        assert list(transformer.get_feature_names_out()) == ["day", "shop", "y_sum_3"]
        for found, chosen in ((first, train), (later, test)):
            assert_allclose((found.toarray() if sparse_output else found)[:, 2], expected[chosen])


def test_a_target_and_a_lag_each_keep_their_time_without_the_other():
    scaler = fit(LOG, [ss.Lag("x"), TARGET], time="t")
    whole = scaler.transform(LOG)
    for name, output in (("x", "shop"), ("shop", "x_lag1")):
        part = pickle.loads(pickle.dumps(scaler.drop(name)))
        assert_frame_equal(part.transform(LOG)[[output]], whole[[output]])
